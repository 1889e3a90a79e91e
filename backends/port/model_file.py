"""The whole of model.py: the cells, and the Model that ties, freezes and scales around them."""

from collections import defaultdict

import numpy as np

from stepmark.backends.port import copied_functions
from stepmark.backends.port.call_tree import Call, CallTree
from stepmark.backends.port.cell_classes import CellClasses
from stepmark.backends.port.instances import Instance, instance_tree
from stepmark.backends.port.op_spelling import constant_code
from stepmark.backends.port.places import Places
from stepmark.backends.port.text.identifiers import Place, reach
from stepmark.backends.port.text.marked_settings import with_values
from stepmark.backends.port.text.source_layout import INDENT, laid_out
from stepmark.suite.aliases import Array
from stepmark.suite.spec.captured import Weight
from stepmark.suite.spec.problem import Problem

_HEAD = '''"""A PyTorch module in MindSpore, as `stepmark port` wrote it.

    model = Model()
    ms.load_param_into_net(model, ms.load_checkpoint("model.ckpt"))
    y = model(x)  # x: {data_type}, [batch, {shape}]

A cell starts in evaluation mode. Call `model.set_train()` before training.
"""'''
_SETTLE_NUMPY = '''def settle_numpy():
    """Under NumPy 2, a process's first product fails in PyNative mode, and later ones work."""
    with suppress(SystemError), redirect_stderr(io.StringIO()):
        one = ms.Tensor([1.0], ms.float32)
        (one * one).asnumpy()'''
_COPIED = "# What MindSpore lacks, or computes otherwise than PyTorch."


def _freezing(root: Instance) -> list[str]:
    """For mindspore.nn's layers, whose constructors can't. A cell with no trained weight takes one loop."""
    lines, covered = [], list[Place]()
    for place, instance in root.descendants():
        if any(place[: len(outer)] == outer for outer in covered):
            continue
        inside = [
            (each, part, weight)
            for _, each in instance.descendants()
            for part, weight in each.weights.items()
        ]
        frozen = [
            (each, part)
            for each, part, weight in inside
            if each.native and not weight.trained and not str(part[-1]).startswith("moving_")
        ]
        if len(frozen) > 2 and not any(weight.trained for *_, weight in inside):
            lines += [
                f"for weight in {reach(place)}.get_parameters():",
                f"{INDENT}weight.requires_grad = False",
            ]
            covered.append(place)
        else:
            lines += [
                f"{reach(place + part)}.requires_grad = False" for each, part in frozen if each is instance
            ]
    return lines


class ModelFile:
    def __init__(self, problem: Problem) -> None:
        network = problem.spec.module
        assert network
        tree = CallTree(network)
        self._root = root = instance_tree(tree, problem.weights)
        self._holders: dict[Weight, list[Place]] = defaultdict(list)
        self.places = Places({}, {}, {})
        self._collect(tree)
        self._constructor = [*self._ties(), *_freezing(root)]
        forward = self._forward(problem)
        classes = CellClasses(root)
        lines = ["def __init__(self):", *(INDENT + line for line in ("settle_numpy()", "super().__init__()"))]
        lines += [INDENT + line for line in self._constructor]
        lines += ["", "def construct(self, x):", *(INDENT + line for line in forward)] if forward else []
        model = "\n".join([f"class Model({classes.top}):", *(INDENT + line for line in lines)])
        cells = f"{laid_out(classes.source)}\n\n\n{laid_out(with_values(model))}\n\n\n{_SETTLE_NUMPY}"
        imports, copied = copied_functions.needed_by(cells)
        shape = ", ".join(map(str, network.in_shape))
        scaled_type = problem.input_scaling.mean.dtype if problem.input_scaling else "float32"
        head = _HEAD.format(data_type="int64" if network.takes_tokens else scaled_type, shape=shape)
        self.source = f"{head}\n\n{imports}\n\n\n{cells}\n" + (
            f"\n\n{_COPIED}\n\n{copied}\n" if copied else ""
        )

    def _collect(self, tree: CallTree) -> None:
        by_path = {}
        for place, instance in self._root.descendants():
            by_path[instance.path] = place, instance
            for part, weight in instance.weights.items():
                self._holders[weight].append(place + part)
            self.places.tables.update({place + part: values for part, values in instance.tables.items()})
        self.places.weights.update({weight.name: places[0] for weight, places in self._holders.items()})

        def visit(call: Call) -> None:
            place, instance = by_path[call.path]
            for step, written in zip(call.steps, tree.method(call).call.steps, strict=True):
                if isinstance(step, Call):
                    visit(step)
                elif step.calls:
                    self.places.layers[step.name] = by_path[step.calls[0][0]][0]
                elif written in instance.functional:
                    self.places.layers[step.name] = place + instance.functional[written]
                elif step.type == "dropout":
                    is_inner = instance.submodule.torch_class == "LSTM"
                    self.places.layers[step.name] = (*place, "dropout_op") if is_inner else place

        visit(tree.roots[0])

    def _ties(self) -> list[str]:
        ties = [
            f"{reach(other)} = {reach(first)}" for first, *rest in self._holders.values() for other in rest
        ]
        return ["# Tied weights", *ties, "self.update_parameters_name()"] if ties else []

    def _constant(self, wish: str, values: Array) -> str:
        code, stored = constant_code(values, f"ms.{values.dtype}")
        name = self._root.scope.take(wish)
        self._constructor.append(f"self.{name} = {code}")
        if stored:
            self.places.tables[name,] = values
        return f"self.{name}"

    def _forward(self, problem: Problem) -> list[str]:
        """Nothing, where the module's own does it all."""
        before, after = [], []
        if scaling := problem.input_scaling:
            mean, deviation = (self._constant(f"input_{part}", each) for part, each in vars(scaling).items())
            scaled = f"(x - {mean}) / {deviation}"
            before.append(f"x = ({scaled}).astype(ms.float32)" if scaling.is_float64 else f"x = {scaled}")
        if scaling := problem.output_scaling:
            mean, deviation = (self._constant(f"output_{part}", each) for part, each in vars(scaling).items())
            after.append(f"y = y{'.astype(ms.float64)' if scaling.is_float64 else ''} * {deviation} + {mean}")
        if self.places.tables:
            name = self._root.scope.take("nan_until_loaded")
            self.places.tables[name,] = np.zeros(1, np.float32)
            self._constructor += [
                "# The checkpoint holds tables that the model needs, and sets this to 0.",
                f"self.{name} = ms.Parameter(ms.Tensor([nan], ms.float32), requires_grad=False)",
            ]
            after.append(f"y = y + self.{name}")
        return [*before, "y = super().construct(x)", *after, "return y"] if before or after else []
