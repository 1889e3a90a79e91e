"""Compiled mode: gathering, forward pass, backward pass and update as one graph that takes no arguments.

The parameters and each optimizer slot are one flat buffer. A plan's rows and rates wait in tables on the
device, and the step finds its own line by a counter, so Python does nothing between two steps.
"""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np
import torch
from torch import Tensor

from stepmark.backends.pytorch import graphs, ops
from stepmark.backends.pytorch.arrays import fill, to_numpy
from stepmark.backends.pytorch.graphs import Call, Tensors
from stepmark.backends.pytorch.layers import OneLayer
from stepmark.backends.pytorch.updates import UPDATES
from stepmark.suite.adapter import LONGEST_PLAN, Plan
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.programs import Program, loss_program, network_program, probe_program
from stepmark.suite.records.results import Choices
from stepmark.suite.rendering import render
from stepmark.suite.spec import Spec
from stepmark.suite.spec.captured import CapturedLayer
from stepmark.suite.spec.optimizers import Stage
from stepmark.suite.spec.problem import Problem
from stepmark.suite.spec.weights import flatten, unflatten
from stepmark.suite.training.schedules import update_terms

_ROW_TABLE = 2**20
STEPS_PER_CUDA_GRAPH = 8
UNFUSED_FROM_SIZE = 1e6
# Op by op, an update in parts of this many weights keeps its temporaries in the cache.
_UPDATE_PART = 2**18


def _why_unfused(spec: Spec, on_gpu: bool, channels_last: bool) -> str | None:
    if spec.network.of_type("lstm", "gru"):
        return "Inductor fails on the library's recurrent kernels, or unrolls them"
    if any(isinstance(pool, CapturedLayer) and pool.attrs[3] for pool in spec.network.of_type("avg_pool")):
        return "Inductor can give an average pool with ceil_mode a wrong gradient"
    if on_gpu:
        return None
    if channels_last:  # with no norm layer to fuse
        return "the library's own kernels are faster here"
    if (
        spec.network.of_type("convolution", "transposed_convolution")
        and spec.network.size >= UNFUSED_FROM_SIZE
    ):
        return "a large convolutional module keeps the library's kernels, for a sharper parity check"
    return None


class Compiled:
    def __init__(self, problem: Problem, device: torch.device) -> None:
        graphs.require_compiler(device)
        spec = self._spec = problem.spec
        self._device, self._on_gpu = device, device.type == "cuda"
        self._shapes = spec.network.parameters
        # On a CPU, the library's channels-last batch norm is slow and sums so loosely that parity fails.
        normalises = not self._on_gpu and bool(spec.network.of_type("batch_norm", "layer_norm"))
        self._channels_last = bool(spec.network.of_type("conv2d")) and not normalises
        why_unfused = _why_unfused(spec, self._on_gpu, self._channels_last)
        self._fused = not why_unfused
        self.step_rounds_as_gradient = not self._fused
        self.layer = OneLayer(False, device, channels_last=self._channels_last)
        self.steps_per_call = STEPS_PER_CUDA_GRAPH if self._on_gpu else 1
        self._loss, self._network = self._function(loss_program(spec)), self._function(network_program(spec))
        self._calls: dict[object, Call] = {}
        self._stages: dict[Stage, Tensors] = {}

        data, zeros = problem.training_rows(), partial(torch.zeros, device=device)
        self._model = {"parameters": zeros(spec.network.size), "x": self._placed(torch.from_numpy(data.x))}
        self._model |= {name: zeros(shape) for name, shape in spec.network.statistics.items()}
        if not spec.equation:
            self._model["y"] = torch.from_numpy(data.y).to(device)
        for layer in spec.network.of_type("dropout"):
            self._model |= {
                f"{layer.name}.mask": zeros(spec.largest_batch, *layer.out_shape),
                "native_dropout": zeros(()) + 1,
            }

        self.choices: Choices = {
            "graph": f"none: {why_unfused}" if why_unfused else "the whole step, by Inductor",
            "flat_parameters": True,
            "channels_last": self._channels_last,
        }
        if self._on_gpu:
            self.choices |= {"cuda_graph": True, "steps_per_call": self.steps_per_call}
        elif self._fused:
            self.choices["cpp_wrapper"] = True
        if spec.equation:
            self.choices["derivatives"] = "Taylor mode, one pass for all points"

    def _placed(self, x: Tensor) -> Tensor:
        """Images are kept as [rows, height, width, channels], so that gathered rows are channels-last."""
        return (x.permute(0, 2, 3, 1) if self._channels_last else x).to(self._device).contiguous()

    def _function(self, program: Program) -> Callable[[Tensors, Tensor | None], tuple[Tensor, ...]]:
        function = render(program, ops.target(self._device))

        def call(t: Tensors, rows: Tensor | None) -> tuple[Tensor, ...]:
            parts = t["parameters"].split([prod(shape) for shape in self._shapes.values()])
            t = t | {
                name: part.view(shape)
                for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
            }
            if rows is not None:
                t |= {name: t[name].index_select(0, rows) for name in ("x", "y")}
            if self._channels_last:
                t["x"] = t["x"].permute(0, 3, 1, 2)
            return function(*(t[name] for name in program.inputs))

        return call

    def _loss_and_gradient(self, t: Tensors, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        parameters = t["parameters"].detach().requires_grad_()
        (loss,) = self._loss(t | {"parameters": parameters}, rows)
        return loss.detach().reshape(1), *torch.autograd.grad(loss, parameters)

    def _step(self, stage: Stage, batch: int | None, t: Tensors) -> None:
        line = t["line"]
        rows = t["rows"].index_select(0, line)[0, :batch] if batch else None
        loss, gradient = self._loss_and_gradient(t, rows)
        update, terms = UPDATES[stage.optimizer], t["terms"].index_select(0, line)[0].unbind()
        if self._fused or self._on_gpu or len(gradient) <= _UPDATE_PART:
            update(stage, t, gradient, *terms)
        else:
            for part in (
                slice(start, start + _UPDATE_PART) for start in range(0, len(gradient), _UPDATE_PART)
            ):
                update(
                    stage,
                    {name: t[name][part] for name in ("parameters", *stage.slots)},
                    gradient[part],
                    *terms,
                )
        t["losses"].index_copy_(0, line, loss)
        line.add_(1)

    def _write_gradient(self, t: Tensors) -> None:
        t["gradient"].copy_(torch.cat(self._loss_and_gradient(t, None)))

    def _call(self, key: object, function: Callable[[Tensors], None], fused: bool, repeats: int = 1) -> Call:
        if key not in self._calls:
            self._calls[key] = graphs.compiled(function, self._t) if fused else partial(function, self._t)
        if self._on_gpu and (key, repeats) not in self._calls:
            self._calls[key, repeats] = graphs.captured(self._calls[key], self._t, repeats)
        return self._calls[(key, repeats) if self._on_gpu else key]

    def begin(self, stage: Stage) -> None:
        if stage not in self._stages:
            size, zeros = self._spec.network.size, partial(torch.zeros, device=self._device)
            lines = min(max(_ROW_TABLE // (stage.batch or 1), 2 * self.steps_per_call), LONGEST_PLAN)
            own = {"line": zeros(1, dtype=torch.int64), "terms": zeros(lines, 3), "losses": zeros(lines)}
            own |= {slot: zeros(size) for slot in stage.slots}
            if stage.batch:
                own["rows"] = zeros(lines, stage.batch, dtype=torch.int64)
            self._stages[stage] = self._model | (
                {"gradient": zeros(1 + size)} if stage.searches_line else own
            )
        self._stage, self._t = stage, self._stages[stage]

    def run(self, plan: Plan) -> Array:
        t, stage, losses = self._t, self._stage, []
        batch = None if plan.rows is None else plan.rows.shape[1]
        # A short batch comes once an epoch, which would not repay a second compilation.
        call = partial(
            self._call,
            (stage, batch),
            partial(self._step, stage, batch),
            self._fused and batch == stage.batch,
        )
        terms, lines = update_terms(stage, plan), len(t["losses"])
        for start in range(0, len(terms), lines):
            count = min(lines, len(terms) - start)
            fill(t["terms"][:count], terms[start : start + count])
            if plan.rows is not None:
                fill(t["rows"][:count, :batch], plan.rows[start : start + count])
            t["line"].zero_()
            for repeats, calls in zip(
                (self.steps_per_call, 1), divmod(count, self.steps_per_call), strict=True
            ):
                step = call(repeats) if calls else None
                for _ in range(calls):
                    step()  # type: ignore[misc]
            losses.append(to_numpy(t["losses"][:count]))
        return np.concatenate(losses)

    def _rows(self, rows: Array | None) -> Tensor | None:
        return None if rows is None else torch.tensor(rows, device=self._device)

    def gradient(self, parameters: Array, rows: Array | None) -> tuple[float, Array]:
        fill(self._t["parameters"], parameters)
        if self._stage.searches_line:
            self._call(self._stage, self._write_gradient, self._fused)()
            both = to_numpy(self._t["gradient"])
        else:
            both = to_numpy(torch.cat(self._loss_and_gradient(self._t, self._rows(rows))))
        return float(both[0]), both[1:]

    def _buffers(self) -> dict[str, Tensor]:
        """The flat buffers, by the suffix of the names that they hold."""
        return {"": self._t["parameters"]} | {f".{slot}": self._t[slot] for slot in self._stage.slots}

    def get_state(self) -> Arrays:
        state = {name: to_numpy(self._t[name]) for name in self._spec.network.statistics}
        for suffix, buffer in self._buffers().items():
            state |= unflatten(to_numpy(buffer), self._shapes, suffix)
        return state

    def set_state(self, state: Arrays, step: int) -> None:
        for name in self._spec.network.statistics:
            fill(self._t[name], state[name])
        for suffix, buffer in self._buffers().items():
            fill(buffer, flatten(state, self._shapes, suffix))

    def set_points(self, points: Array) -> None:
        fill(self._model["x"], points)

    def set_masks(self, masks: Arrays | None) -> None:
        for layer in self._spec.network.of_type("dropout"):
            self._model["native_dropout"].fill_(masks is None)
            fill(self._model[f"{layer.name}.mask"], masks[layer.name] if masks else np.zeros(()))

    def reseed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def predict(self, x: Array) -> Array:
        return to_numpy(self._network(self._model | {"x": self._placed(torch.tensor(x))}, None)[0])

    def probe(self, rows: Array | None) -> Arrays:
        program = probe_program(self._spec)
        found = self._function(program)(self._model, self._rows(rows))
        return dict(zip(program.outputs, map(to_numpy, found), strict=True))
