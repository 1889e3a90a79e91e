"""The records in results.json. Raw samples are kept, so that every statistic can be computed again."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

FORMAT = 1
Choices: TypeAlias = dict[str, bool | int | str]
# Why a check could not be made: a package is missing, the case is out of its reach, or it raised or crashed.
Cause: TypeAlias = Literal["not_installed", "unsupported", "broke"]


@dataclass
class Machine:
    processor: str
    cores: int  # those that this process may use, within a container's limit
    memory_bytes: int
    system: str
    hostname: str


@dataclass
class LayerRow:
    position: str
    type: str
    shape: list[int]
    parameters: int


@dataclass
class Model:
    """What a report needs to know about a spec."""

    name: str
    description: str
    data: str
    full: bool
    loss: str
    metric: str  # the one in each cell's history
    target: dict[str, float]  # accuracy is a lower bound; every other metric is an upper bound
    steps: int
    input_shape: list[int]
    layers: list[LayerRow]
    random_data: bool = False  # made-up rows, on which metrics mean nothing


@dataclass
class Check:
    """The worst case of one compared quantity, against the float64 reference."""

    quantity: str  # "output", "loss", "gradient", "weight", "exp_avg", "running_var", "u_xx", ...
    layer: str | None  # a layer's position
    where: str  # in words: "update 1, layer 3 weight"
    error: float | None  # None: not a finite number
    rounding: float  # the most that rounding explains

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.rounding


@dataclass
class Parity:
    status: Literal["ok", "mismatch", "unchecked"] = "unchecked"
    reason: str | None = None
    checks: list[Check] = field(default_factory=list)
    seconds: float | None = None  # spent on this cell's checks
    cause: Cause | None = None  # where it is unchecked


@dataclass
class Onnx:
    status: Literal["ok", "mismatch", "failed"]
    path: str | None = None  # relative to the results folder
    max_error: float | None = None  # as a fraction of the output's scale
    reason: str | None = None
    size_bytes: int | None = None
    opset: int | None = None
    provider: str | None = None  # the ONNX Runtime provider that really ran
    batch_sizes: list[int] = field(default_factory=list)
    repairs: list[str] = field(default_factory=list)
    cause: Cause | None = None  # where it failed
    allowed_error: float | None = None  # what rounding explains where `max_error` was found


@dataclass
class Inference:
    runtime: str  # the backend's name for its own forward pass, or "onnxruntime"
    provider: str  # "cpu", "gpu", or the ONNX Runtime provider that really ran
    batch: int
    seconds: list[float]  # one figure for each call
    form: str | None = None  # which form of the model ran, in words
    threads: int | None = None


@dataclass
class Progress:
    """One point of a learning curve."""

    step: int
    seconds: float  # training time so far, without compiling and evaluating
    loss: float  # the mean over the steps since the previous point
    metric: float | None  # `Model.metric` on data that was not trained on


@dataclass
class Round:
    """What one process measured. Cells whose rounds share an id took turns in it."""

    id: str
    steps_per_block: int
    step_seconds: list[float]  # the mean of each block


@dataclass
class Cell:
    model: str
    variant: dict[str, Any]
    backend: str
    mode: str
    device: str
    seed: int
    spec_hash: str
    machine: str
    threads: int | None = None
    stock: bool = False  # whether it ran without stepmark's environment settings for speed
    status: Literal["ok", "unsupported", "failed", "timeout"] = "ok"
    reason: str | None = None
    diverged_at_step: int | None = None  # set where the cell failed because its loss was not finite
    device_name: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    choices: Choices = field(default_factory=dict)
    first_losses: list[float] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)  # the rounds' blocks, less the extreme rounds'
    steps_per_block: int | None = None  # in the first round
    compile_seconds: float | None = None
    peak_memory_bytes: int | None = None
    peak_device_memory_bytes: int | None = None
    parity: Parity = field(default_factory=Parity)
    # Only the cell that trains to the end has the rest.
    metrics: dict[str, float] | None = None
    residuals: dict[str, float] = field(default_factory=dict)  # of an equation and each of its conditions
    target_met: bool | None = None
    seconds_to_target: float | None = None
    train_seconds: float | None = None
    history: list[Progress] = field(default_factory=list)
    picture: dict[str, Any] | None = None
    onnx: Onnx | None = None
    inference: list[Inference] = field(default_factory=list)
    weights: str | None = None  # relative to the results folder, as is the log
    log: str | None = None

    @property
    def title(self) -> str:
        """The model's name with a sweep's values."""
        values = ", ".join(f"{key}={value}" for key, value in self.variant.items())
        return f"{self.model} [{values}]" if values else self.model

    @property
    def worst_residual(self) -> str | None:
        """The equation or condition that is met least well."""
        return max(self.residuals, key=self.residuals.__getitem__, default=None)

    @property
    def has_raw_residual(self) -> bool:
        """Without `residuals`, a `residual` is unscaled and leaves the conditions out."""
        return "residual" in (self.metrics or {}) and not self.residuals

    @property
    def key(self) -> tuple[str, str, str, str, int]:
        return (self.title, self.backend, self.mode, self.device, self.seed)


@dataclass
class BackendRatio:
    """The first backend's step time over the second's, from all seeds' rounds."""

    model: str
    variant: dict[str, Any]
    mode: str
    device: str
    backends: tuple[str, str]
    ratio: float
    interval: tuple[float, float]  # 95%
    rounds: int


@dataclass
class Results:
    format: int = FORMAT
    stepmark: str = ""
    created: str = ""  # ISO 8601, with the time zone
    command: list[str] = field(default_factory=list)  # the arguments that repeat the run
    machines: dict[str, Machine] = field(default_factory=dict)
    models: dict[str, Model] = field(default_factory=dict)  # by spec hash
    cells: list[Cell] = field(default_factory=list)
    comparisons: list[BackendRatio] = field(default_factory=list)
    complete: bool = True  # False until the run has ended by itself
