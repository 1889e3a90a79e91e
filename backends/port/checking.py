"""Holds a written port to the float64 reference, after loading it as a user would."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, ops

from stepmark.backends.mindspore.layers import LOSSES
from stepmark.backends.mindspore.ops import constant, to_numpy
from stepmark.backends.port.places import Places
from stepmark.backends.port.saving import assign, loaded_model, part
from stepmark.suite.adapter import LayerCall
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.graph.nodes import Constant
from stepmark.suite.measure import parity
from stepmark.suite.measure.exports import Expectation, distance
from stepmark.suite.measure.layer_cases import GRADIENT, LayeredReference, checked_state, held
from stepmark.suite.measure.layer_examiner import DROPOUT_VALUES
from stepmark.suite.records.results import Check
from stepmark.suite.spec.captured import CapturedLayer, Weight
from stepmark.suite.spec.problem import Problem


def _fault(quantity: str, words: str) -> Check:
    return Check(quantity, None, words, 1.0, 0.0)


def _replaying(masks: list[Array]) -> Callable[[Tensor], tuple[Tensor, None]]:
    """Takes the place of the kernel in an nn.Dropout."""
    return lambda x: (x * Tensor(masks.pop(0).ravel()[: x.size].reshape(x.shape)), None)


class _PortCheck:
    def __init__(self, problem: Problem, folder: Path, places: Places) -> None:
        self._problem, self._network, self._places = problem, problem.spec.network, places
        self._model, self._strays = loaded_model(folder)
        self._weights = {name: part(self._model, place) for name, place in places.weights.items()}
        self._shapes = self._network.parameters | self._network.statistics
        self._state = checked_state(problem)

    def checkpoint(self) -> Iterator[Check]:
        for name in self._strays:
            yield _fault("checkpoint", f"the checkpoint, {name}: is not in both it and the model")
        trained = {id(weight) for weight in self._model.trainable_params()}
        for name, weight in self._weights.items():
            error = distance(to_numpy(weight).ravel(), self._problem.weights[name].ravel()).max(initial=0)
            yield Check("checkpoint", None, f"the checkpoint, {name}", float(error), 0.0)
            if (id(weight) in trained) != (name in self._network.parameters):
                yield _fault("frozen", f"{name}: is trained in only one of the module and the port")

    def evaluation(self, expected: Expectation) -> Iterator[Check]:
        """With the checkpoint's own weights, and any scaling."""
        model = self._model.set_train(False)

        @ms.jit
        def compiled(x: Tensor) -> Tensor:
            return model(x)

        whole, rounding = expected.outputs["y"], expected.rounding["y"]
        batches = {**expected.smaller_batches, len(whole): expected.outputs}
        runs = [(model, "", size) for size in sorted(batches)] + [
            (compiled, " under jit", sorted(batches)[:2][-1])
        ]
        for run, how, size in runs:
            allowed = np.broadcast_to(rounding, whole.shape)[:size]
            found, wanted = to_numpy(run(Tensor(expected.x[:size]))), batches[size]["y"]
            if found.shape == wanted.shape:  # equal infinities agree
                found, wanted = distance(found, wanted), np.zeros(wanted.shape)
            where = f"evaluation mode{how}, the output at batch size {size}"
            exact = parity.Expected({"y": wanted}, {"y": allowed})
            yield parity.measured("prediction", None, where, found, exact, "y")

    def dropout(self) -> Iterator[Check]:
        for layer in self._network.of_type("dropout"):
            cell, ones = part(self._model, self._places.layers[layer.name]), np.ones((2, DROPOUT_VALUES))
            after = np.stack([to_numpy(cell.set_train()(constant(row))) for row in ones])
            yield from parity.dropout_checks(layer, ones, after)

    def _differentiate(
        self, forward: Callable[[], tuple[Tensor, Tensor]], by: Mapping[str, Parameter]
    ) -> tuple[Array, Arrays]:
        """`forward` gives a number and the output. Returns that number, and all else that is compared."""
        (number, y), gradients = ms.value_and_grad(forward, None, tuple(by.values()), has_aux=True)()
        found = {
            name + GRADIENT: to_numpy(gradient).reshape(self._shapes.get(name, gradient.shape))
            for name, gradient in zip(by, gradients, strict=True)
        }
        return to_numpy(number), found | {"y": to_numpy(y)}

    def _statistics(self, names: Mapping[str, object]) -> Arrays:
        return {name: to_numpy(self._weights[name]) for name in names if name in self._weights}

    def _layer(self, call: LayerCall) -> Arrays:
        layer = call.layer
        assert isinstance(layer, CapturedLayer)
        cell, operand = part(self._model, self._places.layers[layer.name]), layer.operands[0]
        for weight in layer.weights:
            assign(self._weights[weight.name], call.given[weight.name])
        given = dict(self._weights)
        if isinstance(operand, str):
            name = f"{operand}.output"
            x = given[name] = Parameter(constant(call.given[name]), name, requires_grad=name in call.wanted)
        else:
            assert isinstance(operand, Weight | Constant)
            x = given[operand.name] if isinstance(operand, Weight) else constant(operand.values)
        if call.upstream is None:
            return {"y": to_numpy(cell(x))} | self._statistics(layer.statistics)
        upstream = Tensor(call.upstream)

        def weighted() -> tuple[Tensor, Tensor]:
            y = cell(x)
            return (y * upstream if y.shape == upstream.shape else y).sum(), y

        _, found = self._differentiate(weighted, {name: given[name] for name in call.wanted})
        return found | self._statistics(layer.statistics)

    def layers(self, reference: LayeredReference) -> Iterator[Check]:
        self._model.set_train()
        for case in reference.layers:
            layer = self._network.in_mode(case.training).layers[case.index]
            if case.training and layer.name in self._places.layers and layer.type != "dropout":
                found = self._layer(case.call(self._network, self._state, {}))
                yield from held(found, case.expected, self._network, "layer by layer", layer)

    def training(self, reference: LayeredReference) -> list[Check]:
        spec, model, batch = self._problem.spec, self._model.set_train(), reference.stages[0].full
        for name, weight in self._weights.items():
            assign(weight, self._state[name])
        waiting = defaultdict(list)
        for name, mask in parity.dropout_masks(self._problem).items():
            waiting[self._places.layers[name]].append(mask)
        for place, masks in waiting.items():
            part(model, place).dropout = _replaying(masks)
        rows = self._problem.training_rows(slice(None) if batch.rows is None else batch.rows)
        classifies, criterion = spec.loss == "cross_entropy", LOSSES[spec.loss]()
        target = Tensor(rows.y.astype(np.int32).ravel() if classifies else rows.y)

        top_class: Any = type(model).__base__

        def forward() -> tuple[Tensor, Tensor]:
            # The reference's rows are scaled already, so Model's own scaling is passed over.
            y = scores = top_class.construct(model, Tensor(rows.x))
            if classifies:
                scores = ops.movedim(y, spec.class_axis, -1).reshape((-1, y.shape[spec.class_axis]))
            return criterion(scores, target), y

        loss, found = self._differentiate(forward, {n: self._weights[n] for n in self._network.parameters})
        found |= {"loss": loss} | self._statistics(self._network.statistics)
        return held(found, batch.expected, self._network, "the whole model in training mode")


def check(
    problem: Problem, folder: Path, places: Places, reference: LayeredReference, expected: Expectation
) -> list[Check]:
    """Those that can name a layer come first."""
    port = _PortCheck(problem, folder, places)
    if parity.failure(loaded := list(port.checkpoint())):
        return loaded
    evaluation = list(port.evaluation(expected))  # before any weight is changed
    return [*loaded, *port.dropout(), *port.layers(reference), *port.training(reference), *evaluation]
