"""A checked, frozen model description. Workers read it, so it needs only NumPy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Arrays: TypeAlias = dict[str, Array]
Shape: TypeAlias = tuple[int, ...]
Pair: TypeAlias = tuple[int, int]
Interval: TypeAlias = tuple[float, float]
# A parsed formula: ("number", 2.0), ("name", "x"), ("diff", formula, "x", "t") or (operation, *formulas).
Formula: TypeAlias = tuple[Any, ...]

ACTIVATIONS = ("relu", "leaky_relu", "tanh", "sigmoid", "gelu", "silu", "elu", "softplus", "sin")
LAYER_TYPES = (
    *("linear", "conv2d", "max_pool2d", "avg_pool2d", "global_avg_pool2d", "flatten"),
    *("batch_norm", "layer_norm", "dropout", "residual", *ACTIVATIONS),
)
LOSSES = ("mse", "mae", "cross_entropy")


@dataclass(frozen=True)
class Distribution:
    """`scale` is a standard deviation or a constant, `bounds` a range; named initialisers need neither."""

    kind: str
    scale: float = 0.0
    bounds: Interval = (0.0, 0.0)


@dataclass(frozen=True)
class Layer:
    """One layer with its sizes worked out. Shapes leave out the batch axis."""

    type: str
    position: str  # counted from 1; "5.2" is the second layer in the residual block at 5
    in_shape: Shape
    out_shape: Shape
    bias: bool = True
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    eps: float = 1e-5
    momentum: float = 0.1
    p: float = 0.5
    slope: float = 0.01
    alpha: float = 1.0
    layers: tuple[Layer, ...] = ()

    @property
    def name(self) -> str:
        return f"layer{self.position}"

    @property
    def parameters(self) -> dict[str, Shape]:
        """Trained arrays by their backend-neutral names, in PyTorch's layout."""
        weight: Shape
        if self.type == "linear":
            weight, bias = (self.out_shape[0], self.in_shape[0]), self.out_shape
        elif self.type == "conv2d":
            bias = self.out_shape[:1]
            weight = (*bias, self.in_shape[0] // self.groups, *self.kernel)
        elif self.type in ("batch_norm", "layer_norm"):
            weight = bias = self.in_shape[:1] if self.type == "batch_norm" else self.in_shape
        else:
            return {}
        return {f"{self.name}.weight": weight} | ({f"{self.name}.bias": bias} if self.bias else {})

    @property
    def statistics(self) -> dict[str, Shape]:
        names = ("running_mean", "running_var") if self.type == "batch_norm" else ()
        return {f"{self.name}.{name}": self.in_shape[:1] for name in names}


def walk(layers: tuple[Layer, ...]) -> Iterator[Layer]:
    """Every layer in the order that outputs are computed: a residual block follows its own layers."""
    for layer in layers:
        yield from walk(layer.layers)
        yield layer


@dataclass(frozen=True)
class Network:
    layers: tuple[Layer, ...]
    init: Distribution
    bias_init: Distribution

    def __iter__(self) -> Iterator[Layer]:
        return walk(self.layers)

    @property
    def in_shape(self) -> Shape:
        return self.layers[0].in_shape

    @property
    def parameters(self) -> dict[str, Shape]:
        return {name: shape for layer in self for name, shape in layer.parameters.items()}

    @property
    def statistics(self) -> dict[str, Shape]:
        return {name: shape for layer in self for name, shape in layer.statistics.items()}

    @property
    def size(self) -> int:
        return sum(prod(shape) for shape in self.parameters.values())

    @property
    def multiplications(self) -> int:
        """Multiplications by a weight in the forward pass of one row."""
        return sum(
            prod(layer.out_shape) * prod(layer.parameters[f"{layer.name}.weight"][1:])
            for layer in self.of_type("linear", "conv2d")
        )

    def of_type(self, *types: str) -> list[Layer]:
        return [layer for layer in self if layer.type in types]


@dataclass(frozen=True)
class Stage:
    optimizer: Literal["sgd", "adam", "adamw", "lbfgs", "ssbfgs"]
    steps: int
    batch: int | None = None  # None: every row or point in each step
    lr: float = 1e-3
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    schedule: Literal["constant", "step", "exponential", "cosine"] = "constant"
    gamma: float = 0.1
    step_size: int = 1
    min_lr: float = 0.0
    redraw_every: int | None = None

    @property
    def searches_line(self) -> bool:
        return self.optimizer in ("lbfgs", "ssbfgs")

    @property
    def slots(self) -> tuple[str, ...]:
        """The arrays that the optimizer keeps for each parameter, by PyTorch's names."""
        if self.optimizer in ("adam", "adamw"):
            return ("exp_avg", "exp_avg_sq")
        return ("momentum_buffer",) if self.momentum else ()


@dataclass(frozen=True)
class Term:
    """Formulas that should be zero on some points: the equation itself, or one condition."""

    label: str
    residuals: tuple[Formula, ...]
    weights: tuple[float, ...]
    # The boxes that points are drawn in, each with its count. A face has one interval of no width.
    regions: tuple[tuple[tuple[Interval, ...], int], ...]
    periodic: bool = False  # two opposite faces, and it is the formulas' difference that should be zero

    @property
    def points(self) -> int:
        return sum(count for _, count in self.regions)


@dataclass(frozen=True, eq=False)
class Samples:
    """Rows of inputs and what belongs to them: columns of targets, or class numbers."""

    x: Array
    y: Array


@dataclass(frozen=True)
class Equation:
    variables: tuple[str, ...]
    domain: tuple[Interval, ...]
    unknowns: tuple[str, ...]
    transform: tuple[Formula, ...]  # one for each unknown, in which the unknowns mean the network's outputs
    terms: tuple[Term, ...]  # the equation, then its conditions
    exact: tuple[Formula, ...] | None = None
    reference: Samples | None = None

    @property
    def spans(self) -> list[tuple[Term, slice]]:
        """Each term, with its rows among all the points."""
        ends = accumulate(term.points for term in self.terms)
        return [(term, slice(end - term.points, end)) for term, end in zip(self.terms, ends, strict=True)]

    @property
    def training_rows(self) -> int:
        return sum(term.points for term in self.terms)

    @property
    def residuals(self) -> dict[str, Formula]:
        """The equation's own, by the names that they have as outputs."""
        formulas = self.terms[0].residuals
        if len(formulas) == 1:
            return {"residual": formulas[0]}
        return {f"residual_{number}": formula for number, formula in enumerate(formulas, 1)}


@dataclass(frozen=True)
class FormulaData:
    inputs: Mapping[str, Distribution]
    outputs: Mapping[str, Formula]
    samples: int
    noise: Distribution | None = None

    @property
    def training_rows(self) -> int:
        return self.samples


@dataclass(frozen=True, eq=False)
class StoredData:
    """A table, an .npz file or a named data set. Images stay uint8 until a worker needs them."""

    source: str
    train: Samples
    test: Samples | None = None  # None: split `test_fraction` off by the seed
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()  # target columns, or classes in the order of their numbers
    test_fraction: float = 0.2
    pad: int = 0
    channels: int | None = None

    @property
    def training_rows(self) -> int:
        rows = len(self.train.x)
        return rows if self.test else rows - max(1, round(rows * self.test_fraction))


@dataclass(frozen=True)
class Spec:
    name: str
    description: str
    network: Network
    loss: str
    data: FormulaData | StoredData | Equation
    stages: tuple[Stage, ...]
    target: Mapping[str, float]
    standardize: bool = False
    full: bool = False
    hash: str = ""  # of everything that decides what is computed, the data included
    variant: Mapping[str, Any] = field(default_factory=dict)

    @property
    def equation(self) -> Equation | None:
        return self.data if isinstance(self.data, Equation) else None

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    def rows_per_step(self, stage: int = 0) -> int:
        return self.stages[stage].batch or self.data.training_rows

    @property
    def largest_batch(self) -> int:
        return max(map(self.rows_per_step, range(len(self.stages))))

    @property
    def work_per_step(self) -> int:
        """Multiplications in a step's forward pass: a model's size, for choices that must be repeatable."""
        return self.rows_per_step() * self.network.multiplications

    @property
    def metric(self) -> str:
        """The metric that progress is shown in: the target's, or else the usual one."""
        if self.target:
            return next(iter(self.target))
        if self.equation:
            return "relative_l2" if self.equation.exact or self.equation.reference else "residual"
        return "accuracy" if self.loss == "cross_entropy" else "mse"

    def meets_target(self, metrics: Mapping[str, float]) -> bool:
        return all(
            name in metrics and (metrics[name] >= bound if name == "accuracy" else metrics[name] <= bound)
            for name, bound in self.target.items()
        )
