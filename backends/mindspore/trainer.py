"""What MindSpore's two modes share: the tensors, the optimizer's state, and programs bound to them."""

from collections.abc import Callable, Mapping
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor
from mindspore.ops import assign

from stepmark.backends.mindspore import ops, updates
from stepmark.backends.mindspore.one_layer import rendered_layer
from stepmark.backends.mindspore.ops import to_numpy
from stepmark.suite.adapter import LayerCall
from stepmark.suite.aliases import Array, Arrays, Shape
from stepmark.suite.measure.layer_functions import RenderedLayers
from stepmark.suite.programs import Program, probe_program
from stepmark.suite.records.results import Choices
from stepmark.suite.rendering import render
from stepmark.suite.spec.formula import parts
from stepmark.suite.spec.optimizers import Stage
from stepmark.suite.spec.problem import Problem
from stepmark.suite.spec.weights import unflatten


def variable(name: str, value: Array, trained: bool = False) -> Parameter:
    return Parameter(Tensor(value), name=name, requires_grad=trained)


def fill(parameter: Parameter, value: Array) -> None:
    """In place: a graph that has run goes on using the old memory after `set_data`."""
    assign(parameter, Tensor(np.array(value, np.float32)))


def row_numbers(rows: Array | None) -> Tensor | None:
    return None if rows is None else Tensor(rows.astype(np.int32))


def variables(shapes: Mapping[str, Shape], trained: bool = False) -> dict[str, Parameter]:
    return {name: variable(name, np.zeros(shape, np.float32), trained) for name, shape in shapes.items()}


class Trainer:
    steps_per_call = 1
    step_rounds_as_gradient = True
    _loss_and_gradients: Callable[[Tensor, Tensor], Any]

    def __init__(self, problem: Problem, tensors: dict[str, Parameter] | None = None) -> None:
        """`tensors` are those of mindspore.nn cells, which then hold the masks too."""
        self._spec, network = problem.spec, problem.spec.network
        self._tensors = tensors or variables(network.parameters, trained=True) | variables(network.statistics)
        self._weights = tuple(self._tensors[name] for name in network.parameters)
        self._dropout: dict[str, Parameter] = {}
        for layer in () if tensors else network.of_type("dropout"):
            self._dropout |= variables({f"{layer.name}.mask": (self._spec.largest_batch, *layer.out_shape)})
        if self._dropout:
            self._dropout["native_dropout"] = variable("native_dropout", np.ones((), np.float32))
        self._slots: dict[str, Parameter] = {}
        self._seed = 1
        self._layers = RenderedLayers(ops.target())
        self._stages: dict[Stage, tuple[dict[str, Parameter], updates.Update]] = {}
        data = problem.training_rows()
        self._x = variable("x", data.x)
        # Labels must be int32.
        y = data.y.astype(np.int32) if self._spec.loss == "cross_entropy" else data.y
        self._y = self._x if self._spec.equation else variable("y", y)
        self.choices: Choices = {"optimizer": updates.NOTE}
        formulas = (
            [f for term in self._spec.equation.terms for f in term.residuals] if self._spec.equation else []
        )
        if network.of_type("tanh") or any(
            part[0] == "tanh" for formula in formulas for part in parts(formula)
        ):
            self.choices["tanh"] = ops.TANH_NOTE

    def _bound(self, program: Program) -> Callable[[Tensor, Tensor], Any]:
        """The program as a function of x and y."""
        function = render(program, ops.target(self._seed))
        held = self._tensors | self._dropout
        others = tuple(held[name] for name in program.inputs if name not in ("x", "y"))
        takes_y = "y" in program.inputs

        # A program's first input is x, and its last is y if it has one.
        def call(x: Tensor, y: Tensor) -> Any:
            return function(x, *others, y) if takes_y else function(x, *others)

        return call

    def _differentiated(self, program: Program) -> Callable[[Tensor, Tensor], Any]:
        """A loss program as a function of x and y that also gives the weights' gradients."""
        function = self._bound(program)

        def loss(x: Tensor, y: Tensor) -> Tensor:
            return function(x, y)[0]

        return ms.value_and_grad(loss, None, self._weights)

    def _batch(self, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        return (self._x, self._y) if rows is None else (self._x.gather(rows, 0), self._y.gather(rows, 0))

    def begin(self, stage: Stage) -> None:
        self._stage, self._slots = stage, {}
        if stage.searches_line:
            return
        if stage not in self._stages:
            shapes = self._spec.network.parameters
            slots = variables(
                {f"{name}.{slot}": shape for name, shape in shapes.items() for slot in stage.slots}
            )
            by_slot = {slot: [slots[f"{name}.{slot}"] for name in shapes] for slot in stage.slots}
            self._stages[stage] = slots, updates.UPDATES[stage.optimizer](stage, self._weights, by_slot)
        self._slots, self._update = self._stages[stage]

    def get_state(self) -> Arrays:
        return {name: to_numpy(tensor) for name, tensor in (self._tensors | self._slots).items()}

    def set_state(self, state: Arrays, step: int) -> None:
        for name, tensor in (self._tensors | self._slots).items():
            fill(tensor, state[name])

    def set_points(self, points: Array) -> None:
        fill(self._x, points)

    def set_masks(self, masks: Arrays | None) -> None:
        for layer in self._spec.network.of_type("dropout"):
            mask = self._dropout[f"{layer.name}.mask"]
            fill(mask, masks[layer.name] if masks else np.zeros(mask.shape))
            fill(self._dropout["native_dropout"], np.array(masks is None))

    def gradient(self, parameters: Array, rows: Array | None) -> tuple[float, Array]:
        for name, value in unflatten(parameters, self._spec.network.parameters).items():
            fill(self._tensors[name], value)
        loss, gradients = self._loss_and_gradients(*self._batch(row_numbers(rows)))
        return float(to_numpy(loss)), np.concatenate([each.asnumpy().ravel() for each in gradients])

    def layer(self, call: LayerCall) -> Arrays:
        return rendered_layer(self._layers, call)

    def _prober(
        self, wrap: Callable[[Any], Any] = lambda function: function
    ) -> Callable[[Array | None], Arrays]:
        program = probe_program(self._spec)
        function = wrap(self._bound(program))

        def probe(rows: Array | None) -> Arrays:
            found = function(*self._batch(row_numbers(rows)))
            return dict(zip(program.outputs, map(to_numpy, found), strict=True))

        return probe
