"""The planted faults, the small models that they are planted in, and the workers that host them."""

import re
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from stepmark.backends.process.calls import ByName
from stepmark.backends.session import Session
from stepmark.runs.parity_judge import Judge
from stepmark.runs.pool import WorkerPool
from stepmark.settings.options import Options
from stepmark.suite.adapter import Setup
from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.specs import build_spec, load_spec


def _layers(*layers):
    """A number is a linear layer's width, and a word is a type."""
    short = {int: lambda out: {"type": "linear", "out": out}, str: lambda kind: {"type": kind}, dict: dict}
    return {"layers": [short[type(layer)](layer) for layer in layers]}


def _fit(layers, **stage):
    # Three full batches and a short one.
    data = {"inputs": {"a": [-2, 2], "b": [-2, 2]}, "outputs": {"y": "a * sin(b)"}, "samples": 56}
    batch = {} if stage["optimizer"] == "lbfgs" else {"batch": 16}
    return {"loss": "mse", "model": layers, "data": data, "train": [{"steps": 40} | batch | stage]}


def _classify(layers, **stage):
    data = {"dataset": "fashion-mnist-sample"}
    return {"loss": "cross_entropy", "model": layers, "data": data, "train": [{"steps": 4} | stage]}


def _solve(layers, *later, **stage):
    equation = {"domain": {"x": [0, 3]}, "unknowns": ["u"], "residuals": ["u_xx + u - x"], "points": 24}
    return {"model": layers, "equation": equation, "train": [MOMENTUM | {"steps": 4} | stage, *later]}


MOMENTUM = {"optimizer": "sgd", "lr": 0.01, "momentum": 0.9}
MLP = _layers(8, "gelu", 8, "leaky_relu", "layer_norm", 1)
NORMED = _layers(8, "batch_norm", "tanh", 1)
CONV, POOL = {"type": "conv2d", "out": 4, "kernel": 3}, {"type": "max_pool2d", "kernel": 2}
MODELS = {
    "mlp": _fit(MLP, optimizer="adam"),
    "adamw": _fit(MLP, optimizer="adamw", weight_decay=0.01),
    "slow-sgd": _fit(MLP, optimizer="sgd", lr=1e-7),
    "stepped": _fit(MLP, **MOMENTUM, schedule="step", step_size=25, gamma=0.5),
    "long": _fit(MLP, optimizer="adam", steps=10_000),
    "cosine": _fit(_layers(8, "tanh", 1), optimizer="adam", schedule="cosine", steps=10_000),
    "kinked": _fit(_layers(16, "relu", 16, "relu", 1), **MOMENTUM, steps=200),
    "lbfgs": _fit(MLP, optimizer="lbfgs"),
    "nesterov": _fit(MLP, **MOMENTUM, nesterov=True),
    "normed": _fit(NORMED, **MOMENTUM, weight_decay=1e-4),
    "dropout": _fit(_layers(16, "tanh", {"type": "dropout", "p": 0.25}, 1), **MOMENTUM),
    "saturated": _fit(_layers(8, "tanh", 1) | {"init": {"normal": 2}}, **MOMENTUM),
    "pooled": _classify(_layers(CONV, POOL, "global_avg_pool2d", "flatten", 10), **MOMENTUM, batch=4),
    "uneven": _classify(
        _layers(POOL, CONV | {"padding": [1, 0]}, "global_avg_pool2d", "flatten", 10), **MOMENTUM, batch=4
    ),
    "ties": _classify(
        _layers(CONV, "relu", POOL, CONV, "relu", POOL, "flatten", 10), optimizer="adam", batch=64
    ),
    "waves": _solve(_layers(8, "sin", 1)),
    "tanh-pinn": _solve(_layers(8, "tanh", 1)),
    "redrawn": _solve(_layers(8, "sin", 1), redraw_every=2),
    "redrawn-search": _solve(_layers(8, "sin", 1), {"optimizer": "ssbfgs", "steps": 4, "redraw_every": 2}),
    "normed-pinn": _solve(_layers(8, "tanh", "layer_norm", 1)),
}


@dataclass(frozen=True)
class Fault:
    """`place` and `hint` are patterns for what the message must say."""

    name: str
    cell: str
    model: str
    planter: str
    place: str
    hint: str

    def is_placed_by(self, reason):
        return bool(re.fullmatch(f"{self.cell}, {self.place}: [^;]+; .*{self.hint}.*", reason or ""))


def _faults(cell, *rows):
    return [Fault(name, cell, model, f"planters.{planter}", *said) for name, model, planter, *said in rows]


OPTIMIZER = "look at the optimizer"
DROPOUT = "look at the native dropout"
CUT = rf"moves 0\.0(1|099)\d* times as far as it should, so {OPTIMIZER}"
HANDED_ON = "look at what one step hands to the next"
OWN_RATE = "look at how a call gives each of its steps its own rate"
POINTS = "look at how set_points replaces them"
# fmt: off
FAULTS = [
    *_faults(
        "mindspore eager",
        ("`nn.Adam`'s eps", "mlp-function", "mindspore:Adam.plant",
         r"update 1 \(gradients shrunk to near eps\), layer \d (weight|bias)",
         f"forward pass and gradients agree, so {OPTIMIZER}"),
        ("`nn.AdamWeightDecay` for AdamW", "adamw", "mindspore:AdamWeightDecay.plant",
         "update 1, layer 1 weight", OPTIMIZER),
        ("`nn.Momentum` ignores Nesterov", "nesterov", "mindspore:Momentum.plant",
         "update 1, layer 1 weight", f"moves 0.52632 times as far as it should, so {OPTIMIZER}"),
        ("`nn.Momentum`'s decay skips gamma", "normed", "mindspore:Momentum.plant",
         "update 1, layer 2 weight", OPTIMIZER),
        ("`mint.optim.Adam` updates nothing", "mlp", "mindspore:MintAdam.plant",
         "update 1, layer 1 weight", f"no weight moves, so {OPTIMIZER}"),
        ("Nested eager derivatives", "waves", "mindspore:NestedDerivatives.plant",
         "update 1, layer 3 weight gradient", "backward pass from the loss to layer 3"),
        ("`nn.GELU`'s tanh form", "mlp", "mindspore:default_gelu",
         "update 1, layer 2 output", "look at this gelu layer"),
        ("`nn.LeakyReLU`'s slope", "mlp", "mindspore:default_leaky_relu",
         "update 1, layer 4 output", "look at this leaky_relu layer"),
        ("`nn.LayerNorm`'s eps", "mlp", "mindspore:default_layer_norm",
         "update 1, layer 5 output", "look at this layer_norm layer"),
        ("BatchNorm's momentum", "normed", "mindspore:pytorchs_momentum",
         "update 1, layer 2 running_mean", "look at the running statistics"),
        ("Cells left in evaluation mode", "normed", "mindspore:never_set_to_train",
         "update 1, layer 2 output", "look at this batch_norm layer"),
        ("Batch statistics in evaluation mode", "normed", "mindspore:batch_statistics_in_evaluation",
         "evaluation mode, prediction", r"look at layer 2 \(batch_norm\) in evaluation mode"),
    ),
    *_faults(
        "mindspore compiled",
        ("Native tanh near ±5", "saturated", "mindspore:native_tanh",
         r"update \d+, layer 2 output", "look at this tanh layer"),
        ("A pool's stride of 1", "pooled", "mindspore:default_pool_stride",
         "update 1, layer 2 output", "look at this max_pool2d layer"),
        ("A convolution padded \"same\"", "pooled", "mindspore:default_padding",
         "update 1, layer 1 output", "look at this conv2d layer"),
        ("A convolution with no bias", "pooled", "mindspore:default_no_bias",
         "update 1, layer 1 output", "look at this conv2d layer"),
        ("Tanh's derivative rule 0.1% off", "tanh-pinn", "planting:tanh_slope",
         "update 1, u_xx in the equation", "look at the derivatives and the formula"),
        ("One batch for all steps of a call", "saturated", "planting:FirstBatchOfEachCall.plant",
         "update 2 of an unbroken run, loss", HANDED_ON),
        ("One rate for all 8 steps of a call", "cosine", "planting:FirstRateOfEachCall.plant",
         r"update 2 \(inside a call of several\), layer 1 weight", OWN_RATE),
        ("`set_points` works only once, under self-scaled BFGS", "redrawn-search",
         "planting:PointsTakenOnce.plant", r"stage 2, update 1 \(on redrawn points\), loss", POINTS),
    ),
    *_faults(
        "pytorch eager",
        ("A sum for a mean", "mlp", "pytorch:summed_loss", "update 1, loss", "look at the loss"),
        ("A transposed square weight", "mlp", "pytorch:transposed_weight",
         "update 1, layer 3 output", "look at this linear layer"),
        ("A gradient 0.1% off, under Adam", "mlp", "pytorch:linear_gradient",
         "update 1, layer 3 weight gradient", "backward pass from layer 5 to layer 3"),
        ("A gradient 0.1% off, under SGD at 1e-7", "slow-sgd", "pytorch:linear_gradient",
         r"update \d+ \(at a magnified rate\), layer 3 weight gradient",
         "backward pass from layer 5 to layer 3"),
        ("A gradient 0.1% off, under L-BFGS", "lbfgs", "pytorch:linear_gradient",
         "update 1, layer 3 weight gradient", "backward pass from layer 5 to layer 3"),
        ("A gradient 0.1% off, below ReLU and max-pool ties", "ties", "pytorch:first_convolution_gradient",
         r"update \d.*, layer 1 weight gradient", "backward pass from layer 4 to layer 1"),
        ("`cnn`'s first gradient 0.1% off", "cnn", "pytorch:first_convolution_gradient",
         r"update \d.*, layer 1 weight gradient", "backward pass from layer 3 to layer 1"),
        ("`nn.LayerNorm`'s third derivative", "normed-pinn", "pytorch:native_layer_norm",
         "update 1, layer 1 weight gradient", "backward pass from layer 3 to layer 1"),
        ("Adam's decay for AdamW's", "adamw", "pytorch:coupled_decay", "update 1, layer 1 weight", OPTIMIZER),
        ("A schedule one step late", "stepped", "planting:LateSchedule.plant",
         "update 26, layer 1 weight", f"moves 2 times as far as it should, so {OPTIMIZER} and the schedule"),
        ("A rate cut to 1% from step 50 on, with no schedule", "long", "planting:RateCut.plant",
         "update 51, layer 1 weight", CUT),
        ("The same from step 8,765 on", "long", "planting:LateRateCut.plant",
         "update 8766, layer 1 weight", CUT),
        ("The same for steps 20 to 22", "long", "planting:BriefRateCut.plant",
         "update 22 of an unbroken run, loss", HANDED_ON),
        ("The same after 50 steps by the adapter's own count", "kinked", "planting:RateCutByOwnCount.plant",
         "update 52 of an unbroken run, loss", HANDED_ON),
        ("A rate 0.1% too high", "nesterov", "planting:RateSlightlyHigh.plant",
         "update 1, layer 1 weight", f"moves 0.1% further than it should, so {OPTIMIZER}"),
        ("The mean rate for all steps of a call", "cosine", "planting:MeanRateOfEachPlan.plant",
         r"update 2 \(inside a call of several\), loss", OWN_RATE),
        ("`set_points` does nothing", "redrawn", "planting:PointsIgnored.plant",
         r"update 4 \(on redrawn points\), loss", POINTS),
        ("A dropped short batch", "mlp", "planting:DroppedShortBatch.plant",
         r"update 4 \(a short batch\), layer 1 weight",
         "no weight moves, so look at how the step treats a short"),
        ("Row numbers off by one", "mlp", "planting:ShiftedRows.plant",
         "update 1, loss", "look at how the step takes its batch"),
        ("A weight that is NaN", "mlp", "planting:NotANumber.plant", "update 1, layer 3 bias", OPTIMIZER),
        ("Dropout keeps p", "dropout", "pytorch:dropout_keeps_p", "layer 3 dropout keep rate", DROPOUT),
        ("Dropout does not scale", "dropout", "pytorch:dropout_unscaled", "layer 3 dropout scaling", DROPOUT),
        ("Dropout repeats its mask", "dropout", "pytorch:dropout_frozen",
         "layer 3 dropout mask renewal", DROPOUT),
        ("Dropout reseeded at each step", "dropout", "planting:ReseededEachStep.plant",
         "dropout mask renewal between steps", DROPOUT),
        ("Dropout in evaluation mode", "dropout", "pytorch:dropout_in_evaluation",
         "evaluation mode, prediction", r"look at layer 3 \(dropout\) in evaluation mode"),
    ),
    *_faults(
        "pytorch compiled",
        ("Adam's bias correction stuck at step 1", "mlp-function", "planting:bias_correction_stuck",
         "update 2, layer 1 weight", OPTIMIZER),
    ),
]
# fmt: on
CONTROLS = list(dict.fromkeys((fault.cell, fault.model) for fault in FAULTS))


@cache
def problem_of(model):
    return draw(build_spec(model, MODELS[model]) if model in MODELS else load_spec(model), 0)


@contextmanager
def planted(worker, planter, setup):
    try:
        if planter:
            worker.call(ByName("planters.planting:plant"), planter, setup)
        yield
    finally:
        worker.call(ByName("planters.planting:undo"))


class Bench(WorkerPool):
    """One worker for each backend and mode. The reference has its own, which no fault reaches."""

    def __init__(self):
        super().__init__(Options(environment={"PYTHONPATH": str(Path(__file__).parent)}))
        self._hosts = {}
        self.judge = cache(lambda problem: Judge(self, problem))

    @contextmanager
    def session(self, cell, problem, planter=None):
        """Yields the session and its Setup."""
        setup = Setup(*cell.split(), "cpu", 1)
        if cell not in self._hosts or not self._hosts[cell].alive:
            self._hosts[cell] = self.start(setup)
        with planted(self._hosts[cell], planter, setup):
            yield self._hosts[cell].create(Session, problem, setup), setup

    def parity(self, cell, problem, planter=None, thorough=False):
        """As `stepmark run` judges a cell or, if `thorough`, as `stepmark parity` does."""
        with self.session(cell, problem, planter) as (session, setup):
            return self.judge(problem).judge(session, setup, session.call(Session.first_losses), thorough)
