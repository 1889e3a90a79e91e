"""A backend in a package of its own: one linear layer, trained by plain SGD in NumPy."""

import numpy as np
import toy_faults

from stepmark.backends.registry import Backend
from stepmark.suite import timing
from stepmark.suite.errors import Unsupported

BACKEND = Backend(runtime="toy_backend:Toy", package="numpy", install="pip install numpy")
WEIGHT, BIAS = "layer1.weight", "layer1.bias"


def forward(weights, x):
    return x @ weights[WEIGHT].T + weights[BIAS]


class Toy:
    device_name = None

    def __init__(self, setup):
        if setup.device != "cpu":
            raise Unsupported("the toy has no GPU")
        self.versions, self._mode = {"toy": "1.0"}, setup.mode
        # Nobody reads the toy's times.
        timing.WARM_UP_SECONDS = timing.BLOCK_SECONDS = timing.INFERENCE_SECONDS = 0.001

    def adapter(self, problem):
        spec = problem.spec
        plain = all(stage.optimizer == "sgd" and not stage.slots for stage in spec.stages)
        if spec.equation or spec.standardize or len(spec.network.layers) > 1 or not plain:
            raise Unsupported("the toy knows one linear layer and plain SGD")
        return Linear(problem, toy_faults.Faults(self._mode, problem.seed))

    def evaluator(self, program, weights):
        return lambda x: {"y": forward(weights, x)}

    def export(self, program, weights, x, path):
        toy_faults.on_export()
        from onnx import TensorProto, helper, numpy_helper, save

        ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None])] for name in "xy"]
        arrays = [numpy_helper.from_array(array, name) for name, array in weights.items()]
        node = helper.make_node("Gemm", ["x", WEIGHT, BIAS], ["y"], transB=1)
        graph = helper.make_graph([node], "toy", *ends, arrays)
        save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)]), path)
        return {}

    def profile(self, run):
        return {}

    def reset_peak_device_memory(self):
        pass

    def peak_device_memory(self):
        return None


class Linear:
    steps_per_call = 1

    def __init__(self, problem, faults):
        self.choices, self._data, self._faults = {}, problem.training_rows(), faults

    def _batch(self, rows):
        return (self._data.x, self._data.y) if rows is None else (self._data.x[rows], self._data.y[rows])

    def _slopes(self, rows):
        x, y = self._batch(rows)
        error = forward(self._state, x) - y
        slope = 2 * error / error.size
        return np.mean(error**2), {WEIGHT: slope.T @ x, BIAS: slope.sum(0)}

    def run(self, plan):
        losses = []
        for number, rate in enumerate(plan.rates.tolist()):
            loss, slopes = self._slopes(None if plan.rows is None else plan.rows[number])
            self._state = {name: array - rate * slopes[name] for name, array in self._state.items()}
            losses.append(loss)
        return np.array(losses)

    def gradient(self, parameters, rows):
        shape = self._state[WEIGHT].shape
        self._state = {WEIGHT: parameters[: -shape[0]].reshape(shape), BIAS: parameters[-shape[0] :]}
        loss, slopes = self._slopes(rows)
        return float(loss), np.concatenate([slope.ravel() for slope in slopes.values()])

    def get_state(self):
        return {name: array.copy() for name, array in self._state.items()}

    def set_state(self, state, step):
        self._state = {name: array.copy() for name, array in state.items()}

    def predict(self, x):
        self._faults.on_scoring()
        return forward(self._state, x)

    def probe(self, rows):
        return {"layer1.output": forward(self._state, self._batch(rows)[0])}

    def _nothing(self, _):
        pass

    begin = set_points = set_masks = reseed = _nothing
