"""The keys that a spec file may hold. The JSON Schema for editors comes from these classes."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Union, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from stepmark.suite.errors import nearest
from stepmark.suite.spec.layers import ACTIVATIONS, LAYERS
from stepmark.suite.spec.network import LOSSES
from stepmark.suite.spec.optimizers import OPTIMIZERS, SCHEDULES
from stepmark.suite.spec.weights import INITIALISERS

MAX_LAYERS = 1000
MAX_ROWS = 10_000_000
MAX_STEPS = 1_000_000_000
METRICS = ("mse", "mae", "relative_l2", "accuracy", "cross_entropy", "residual")


def one_of(names: Sequence[str]) -> Any:
    def check(name: str) -> str:
        if name not in names:
            raise ValueError(f"unknown name {name!r}; {nearest(name, names)}")
        return name

    return Annotated[str, AfterValidator(check), Field(json_schema_extra={"enum": list(names)})]


def _whole(value: Any) -> Any:
    """TOML reads 1e4 as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _one_or_list(item: Any, repeat: int = 1, **limits: int) -> Any:
    def listed(value: Any) -> Any:
        return value if isinstance(value, list) else [value] * repeat

    widen = BeforeValidator(listed, json_schema_input_type=item | list[item])
    return Annotated[list[item], Field(min_length=repeat, **limits), widen]  # type: ignore[call-overload]


def _number_or_text(value: Any) -> Any:
    return repr(value) if type(value) in (int, float) else value


Count = Annotated[int, Field(ge=1, le=MAX_STEPS), BeforeValidator(_whole)]
Rows = Annotated[int, Field(ge=1, le=MAX_ROWS), BeforeValidator(_whole)]
Margin = Annotated[int, Field(ge=0, le=1000)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, BeforeValidator(_number_or_text, json_schema_input_type=str | float)]
Bounds = Annotated[list[Text], Field(min_length=2, max_length=2)]
Sizes: Any = _one_or_list(Count, 2, max_length=2)
Margins: Any = _one_or_list(Margin, 2, max_length=2)
Formulas: Any = _one_or_list(Text, max_length=64)
Names: Any = _one_or_list(str)
Faces: Any = _one_or_list(dict[str, Text], max_length=64)
Activation: Any = one_of(ACTIVATIONS)
Loss: Any = one_of(LOSSES)
Metric: Any = one_of(METRICS)
InitialiserName: Any = one_of(INITIALISERS)
Optimizer: Any = one_of(tuple(OPTIMIZERS))
Schedule: Any = one_of(tuple(SCHEDULES))


class SpecTable(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}; {nearest(key, cls.model_fields)}")
        return table


class Choice(SpecTable):
    """A table that takes exactly one of its keys."""

    @model_validator(mode="after")
    def _one_key(self) -> Any:
        if len(self.model_fields_set) != 1:
            raise ValueError(f"give exactly one of {', '.join(type(self).model_fields)}")
        return self


class Noise(Choice):
    normal: Positive | None = Field(None, description="A standard deviation")
    uniform: Bounds | None = None


class Input(Noise):
    even: Bounds | None = None


class Initialiser(Noise):
    name: InitialiserName | None = None
    truncated_normal: Positive | None = Field(None, description="A standard deviation; cut at two of them")
    constant: float | None = None


def _short_for(key: str, table: Any, short: Any) -> Any:
    def expand(value: Any) -> Any:
        return value if isinstance(value, dict) else {key: value}

    return Annotated[table, BeforeValidator(expand, json_schema_input_type=short | table)]


Init: Any = _short_for("name", Initialiser, InitialiserName)
InputRange: Any = _short_for("uniform", Input, Bounds)


class LinearTable(SpecTable):
    type: Literal["linear"]
    out: Count
    bias: bool = True


class Conv2dTable(SpecTable):
    type: Literal["conv2d"]
    out: Count
    kernel: Sizes
    stride: Sizes = [1, 1]
    padding: Margins = [0, 0]
    dilation: Sizes = [1, 1]
    groups: Count = 1
    bias: bool = True


class Pool2dTable(SpecTable):
    type: Literal["max_pool2d", "avg_pool2d"]
    kernel: Sizes
    stride: Sizes | None = Field(None, description="By default, the kernel")
    padding: Margins = [0, 0]


class BatchNormTable(SpecTable):
    type: Literal["batch_norm"]
    eps: Annotated[float, Field(gt=0, le=1)] = 1e-5
    momentum: Annotated[float, Field(ge=0, le=1)] = 0.1


class LayerNormTable(SpecTable):
    type: Literal["layer_norm"]
    eps: Positive = 1e-5


class DropoutTable(SpecTable):
    type: Literal["dropout"]
    p: Fraction = 0.5


class LeakyReluTable(SpecTable):
    type: Literal["leaky_relu"]
    slope: Fraction = 0.01


class EluTable(SpecTable):
    type: Literal["elu"]
    alpha: Positive = 1.0


class ResidualTable(SpecTable):
    type: Literal["residual"]
    layers: Annotated[list["AnyLayer"], Field(min_length=1, max_length=MAX_LAYERS)]


_WITH_SETTINGS = (
    *(LinearTable, Conv2dTable, Pool2dTable, BatchNormTable, LayerNormTable),
    *(DropoutTable, LeakyReluTable, EluTable, ResidualTable),
)
_DESCRIBED = {name for table in _WITH_SETTINGS for name in get_args(table.__annotations__["type"])}
PlainType: Any = Literal[tuple(name for name in LAYERS if name not in _DESCRIBED)]


class PlainTable(SpecTable):
    type: PlainType


AnyLayer: Any = Annotated[Union[(*_WITH_SETTINGS, PlainTable)], Field(discriminator="type")]


class ModelTable(SpecTable):
    mlp: Annotated[list[Count], Field(min_length=2, max_length=MAX_LAYERS // 2)] | None = None
    activation: Activation | None = None
    layers: Annotated[list[AnyLayer], Field(min_length=1, max_length=MAX_LAYERS)] | None = None
    init: Init = Field("default", validate_default=True)
    bias_init: Init | None = None
    pytorch: str | None = Field(None, description="FILE.py:NAME or package.module:NAME of a torch.nn.Module")
    args: dict[str, Any] = Field({}, description="The keyword arguments that NAME is called with")
    weights: str | None = Field(None, description="The first weights: a state_dict, as .pt or .safetensors")


class FormulaDataTable(SpecTable):
    inputs: Annotated[dict[str, InputRange], Field(min_length=1)]
    outputs: Annotated[dict[str, Text], Field(min_length=1)]
    samples: Rows
    noise: Noise | None = None
    standardize: bool = False


class RandomRows(SpecTable):
    x: Annotated[list[Count], Field(min_length=1, max_length=7, description="The shape of one row")]
    classes: Annotated[int, Field(ge=2, le=MAX_STEPS)] | None = None
    tokens: Count | None = Field(None, description="x is then whole numbers below this")
    rows: Annotated[Rows, Field(ge=2)] | None = Field(None, description="By default, four batches")


class RandomDataTable(SpecTable):
    random: RandomRows


class StoredDataTable(SpecTable):
    dataset: str | None = None
    file: str | None = None
    inputs: Names | None = None
    exclude: Names | None = Field(None, description="Columns to leave out; the others are the inputs")
    targets: Names | None = None
    decimal: Literal[".", ","] | None = None
    test_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    standardize: bool = False
    pad: Margin = 0
    channels: Annotated[int, Field(ge=1, le=64)] | None = None


class Condition(SpecTable):
    at: Faces | None = None
    periodic: str | None = Field(None, description="A variable at whose two ends the residual must be equal")
    residual: Formulas
    points: Rows | None = None
    weight: Positive = 1.0


class EquationTable(SpecTable):
    domain: Annotated[dict[str, Bounds], Field(min_length=1, max_length=4)]
    unknowns: Names
    constants: dict[str, Text] = {}
    residuals: Formulas
    weights: list[Positive] | None = Field(None, description="One for each residual")
    points: Rows
    residual_domain: dict[str, Bounds] = {}
    transform: dict[str, Text] = {}
    exact: dict[str, Text] | None = None
    reference: str | None = Field(None, description="A table or .npz file with the solution")
    decimal: Literal[".", ","] | None = None
    conditions: Annotated[list[Condition], Field(max_length=256)] = []


class StageTable(SpecTable):
    optimizer: Optimizer
    steps: Count | None = None
    epochs: Count | None = None
    batch: Count | None = None
    lr: Positive | None = None
    momentum: Fraction = 0.0
    nesterov: bool = False
    weight_decay: NotNegative | None = None
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    eps: Positive = 1e-8
    schedule: Schedule = "constant"
    gamma: Annotated[float, Field(gt=0, le=1)] | None = None
    step_size: Count | None = None
    min_lr: NotNegative = 0.0
    redraw_every: Count | None = None


def _data_table(table: Any) -> Any:
    """Picks the kind of [data] first, so that an error speaks of that kind's keys alone."""
    keys = set(table) if isinstance(table, dict) else set()
    if "random" in keys:
        for key in sorted(keys - {"random"}):
            raise ValueError(f"{key!r} has no meaning beside `random`")
        return RandomDataTable.model_validate(table)
    formulas = not keys & {"file", "dataset"} and keys & {"outputs", "samples", "noise"}
    return (FormulaDataTable if formulas else StoredDataTable).model_validate(table)


DataTable = FormulaDataTable | RandomDataTable | StoredDataTable


class SpecFile(SpecTable):
    """A stepmark spec."""

    description: str = ""
    extends: str | None = Field(None, description="A spec file, or a reference model's name")
    loss: Loss | None = None
    model: ModelTable
    data: Annotated[DataTable, BeforeValidator(_data_table, json_schema_input_type=DataTable)] | None = None
    equation: EquationTable | None = None
    train: Annotated[list[StageTable], Field(min_length=1, max_length=64)]
    target: dict[Metric, NotNegative] = {}
    full: dict[str, Any] = Field({}, description="Merged into the spec under --full")


def json_schema() -> dict[str, Any]:
    schema = SpecFile.model_json_schema()
    # A file that extends another holds only what differs, so only array items have required keys.
    for table in (schema, *(schema["$defs"][name] for name in ("FormulaDataTable", "EquationTable"))):
        table.pop("required", None)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
