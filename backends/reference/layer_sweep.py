"""Each layer's own case: float32 inputs and upstream gradient, and the float64 results from exactly those.

The sweep goes forward and then back through files, so it holds one layer's arrays at a time.
"""

from dataclasses import replace
from itertools import count
from math import sqrt
from pathlib import Path

import numpy as np
import torch

from stepmark.backends.reference.kinks import is_kinked
from stepmark.backends.reference.whole_passes import WholePasses, largest_stray, narrowed, strays
from stepmark.suite.adapter import LayerCall
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.graph.ops import OPS
from stepmark.suite.measure.layer_cases import GRADIENT, LayerCase, StoredValue
from stepmark.suite.measure.layer_functions import input_names
from stepmark.suite.measure.parity import MARGIN, ROUNDOFF
from stepmark.suite.spec.network import INPUT

# The error of a result with fewer entries than this can be small by chance, so it gets more samples.
FEW_ENTRIES = 64
# One op strays by a rounding or two, while MindSpore's exp alone is off by 40.
LAYER_MARGIN = 4 * MARGIN
SUMS_OF_PRODUCTS = ("linear", "conv2d", "dense", "convolution", "transposed_convolution", "batch_matmul")
# These are defined by exp(x) - 1 and 1 + exp(x), so however small their output is, it may round as 1 does.
ROUNDING_AS_ONE = ("elu", "softplus")


class ValueFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._numbers = path, count()

    def store(self, array: Array) -> StoredValue:
        path = self.path / f"{next(self._numbers)}.npy"
        np.save(path, np.asarray(array, order="C"))
        return StoredValue(path)


def _margin(call: LayerCall, y: Array, result: Array) -> float:
    """A kernel that adds n terms one after another strays about sqrt(n) times as far as torch's trees."""
    largest = max([y, *(call.given[name] for name in input_names(call.layer))], key=np.size)
    if result.size == largest.size and (op := OPS.get(call.layer.type)) and op.meaning:
        return LAYER_MARGIN
    # A sum may leave out as little as one axis, as a norm layer's leaves out the channels.
    terms = largest.size / max(1, min((result.size, *largest.shape[1:])))
    return (MARGIN if call.layer.type in SUMS_OF_PRODUCTS else LAYER_MARGIN) + sqrt(terms) / 2


class LayerSweep:
    def __init__(self, passes: WholePasses, folder: ValueFolder) -> None:
        self._passes, self._folder, self._network = passes, folder, passes.problem.spec.network

    def _call(self, case: LayerCase) -> LayerCall:
        return case.call(self._network, self._passes.state, self._passes.masks)

    def _exact(self, call: LayerCall) -> Arrays:
        found = self._passes.layers[torch.float64](call)
        if found["y"].dtype.kind != "f":
            # A comparison with 0.1 means float32's 0.1.
            return {"y": self._passes.layers[torch.float32](call)["y"]}
        kept = {name: narrowed(found.pop(name)) for name in list(found)}
        same = [name for name in call.layer.statistics if np.array_equal(kept[name], call.given[name])]
        return {name: value for name, value in kept.items() if name not in same}

    def _allowances(self, call: LayerCall, exact: Arrays) -> Arrays:
        if exact["y"].dtype.kind != "f":
            return {"y": np.zeros(2)}
        moved = self._passes.moved
        # A kink gets the very inputs that the cell gets, so there are no ties to allow for.
        names = () if is_kinked(call.layer) else call.given

        def sample() -> Arrays:
            given = call.given | {name: moved(call.given[name]) for name in names}
            upstream = None if call.upstream is None else moved(call.upstream)
            return strays(
                self._passes.layers[torch.float32](replace(call, given=given, upstream=upstream)), exact
            )

        samples = [sample() for _ in range(6 if min(map(np.size, exact.values())) < FEW_ENTRIES else 2)]
        if call.layer.type in ROUNDING_AS_ONE:
            samples[0]["y"] = np.maximum(samples[0]["y"], ROUNDOFF)
        return {
            name: _margin(call, exact["y"], value) * largest_stray(value, [each[name] for each in samples])
            for name, value in exact.items()
        }

    def _forward(self, training: bool, rows: Array | None) -> list[LayerCase]:
        x = self._passes.problem.training_rows(slice(None) if rows is None else rows).x
        values, differentiable, cases = {f"{INPUT}.output": self._folder.store(x)}, set[str](), []
        for index, layer in enumerate(self._network.in_mode(training)):
            given = {
                name: values[name] for name in (*input_names(layer), *layer.statistics) if name in values
            }
            wanted = (*layer.parameters, *(name for name in given if name in differentiable))
            exact = self._exact(self._call(LayerCase(training, index, given)))
            results = {name: self._folder.store(value) for name, value in exact.items()}
            values |= {
                f"{layer.name}.output" if name == "y" else name: each for name, each in results.items()
            }
            if wanted and exact["y"].dtype.kind == "f" and layer.type != "detach":
                differentiable.add(f"{layer.name}.output")
            cases.append(LayerCase(training, index, given, None, wanted, results))
        return cases

    def cases(self, training: bool, rows: Array | None) -> list[LayerCase]:
        cases, layers = self._forward(training, rows), self._network.in_mode(training).layers
        upstreams: Arrays = {}
        if training:
            y = torch.tensor(cases[-1].expected["y"].load(), dtype=torch.float64, requires_grad=True)
            (gradient,) = torch.autograd.grad(self._passes.loss(y, rows), y)
            upstreams[f"{layers[-1].name}.output"] = narrowed(gradient.numpy())
        for case, layer in zip(cases[::-1], layers[::-1], strict=True):
            if (upstream := upstreams.pop(f"{layer.name}.output", None)) is None:
                call = self._call(case := replace(case, wanted=()))
                exact = {name: value.load() for name, value in case.expected.items()}
            else:
                if is_kinked(layer) and not self._passes.problem.spec.module and layer.kind.is_activation:
                    # At exactly 0, a framework's own layer may take either slope.
                    upstream = upstream * (case.given[input_names(layer)[0]].load() != 0)
                call = self._call(case := replace(case, upstream=self._folder.store(upstream)))
                exact = self._exact(call)
            for name in set(input_names(layer)).intersection(case.wanted):
                upstreams[name] = np.asarray(upstreams.get(name, np.float32(0)) + exact[name + GRADIENT])
            expected = {
                name: replace(case.expected.get(name) or self._folder.store(exact[name]), allowed=allowed)
                for name, allowed in self._allowances(call, exact).items()
            }
            cases[case.index] = replace(case, expected=expected)
        return cases
