"""The [[train]] tables as stages."""

from math import ceil, prod

from stepmark.suite.errors import InputError
from stepmark.suite.loading.schema import MAX_STEPS, StageTable
from stepmark.suite.spec.captured import CapturedLayer
from stepmark.suite.spec.layers import Layer
from stepmark.suite.spec.network import Network
from stepmark.suite.spec.optimizers import OPTIMIZERS, SCHEDULES, Stage

MAX_HESSIAN_BYTES = 2**30
MAX_ACTIVATIONS = 2**31
VIEWS = ("reshape", "permute", "expand", "slice", "detach")  # captured ops that only rearrange values


def stage(table: StageTable, key: str, network: Network, rows: int, is_equation: bool) -> Stage:
    given = table.model_fields_set
    optimizer, schedule = OPTIMIZERS[table.optimizer], SCHEDULES[table.schedule]
    allowed = {*optimizer.keys, *schedule.keys}
    for name in sorted(given - allowed - {"optimizer", "steps", "epochs", "redraw_every"}):
        scheduling = any(name in each.keys for each in SCHEDULES.values())
        owner = f"the {table.schedule} schedule" if scheduling else table.optimizer
        raise InputError(f"{key}.{name}: has no meaning for {owner}")
    if schedule.needs and schedule.needs not in given:
        raise InputError(f"{key}.{schedule.needs}: missing; the {table.schedule} schedule needs it")
    if (table.steps is None) == (table.epochs is None):
        raise InputError(f"{key}: give either steps or epochs")
    if table.nesterov and not table.momentum:
        raise InputError(f"{key}.nesterov: needs a momentum above 0")
    if is_equation and table.batch:
        raise InputError(f"{key}.batch: an equation trains on all its points; set equation.points instead")
    if table.redraw_every and not is_equation:
        raise InputError(f"{key}.redraw_every: only an equation has points to redraw")

    batch = table.batch if table.batch and table.batch < rows else None
    steps = table.steps or (table.epochs or 0) * ceil(rows / (batch or rows))
    if steps > MAX_STEPS:
        raise InputError(f"{key}: comes to {steps:,} steps; the limit is {MAX_STEPS:,}")
    settings = table.model_dump(exclude_none=True, exclude={"epochs"})
    settings |= {"steps": steps, "batch": batch, "betas": tuple(table.betas)}
    settings.setdefault("weight_decay", optimizer.weight_decay)
    built = Stage(**settings)
    _check_fit(built, key, network, rows)
    return built


def _values_per_row(layer: Layer) -> int:
    if isinstance(layer, CapturedLayer) and (layer.type in VIEWS or min(layer.shape, default=0) >= 0):
        return 0
    return prod(layer.out_shape)


def _values_per_channel(layer: Layer) -> int:
    """In a batch of one row. A module may have folded other axes into the batch's."""
    shape = layer.shape if isinstance(layer, CapturedLayer) else (1, *layer.out_shape)
    return abs(prod(shape) // shape[1])


def _check_fit(stage: Stage, key: str, network: Network, rows: int) -> None:
    batch = stage.batch or rows
    if stage.optimizer == "ssbfgs" and 8 * network.size**2 > MAX_HESSIAN_BYTES:
        raise InputError(
            f"{key}.optimizer: ssbfgs keeps a dense Hessian, which for {network.size:,} parameters takes "
            f"{8 * network.size**2 / 2**30:,.1f} GiB; the limit is 1 GiB. Use lbfgs, or a smaller network"
        )
    if stage.searches_line and any(layer.p for layer in network.of_type("dropout")):
        raise InputError(
            f"{key}.optimizer: {stage.optimizer} needs the same loss twice, which dropout prevents"
        )
    if (held := batch * sum(map(_values_per_row, network))) > MAX_ACTIVATIONS:
        raise InputError(
            f"{key}: one step over {batch:,} rows holds {held:,} values; the limit is {MAX_ACTIVATIONS:,}. "
            "Use a smaller batch, or fewer points"
        )
    for layer in network.of_type("batch_norm"):
        if 1 in (batch, rows % batch) and _values_per_channel(layer) == 1:
            raise InputError(
                f"{key}.batch: {rows:,} rows in batches of {batch} leave a batch of one row, which "
                f"layer {layer.position} (batch_norm) can't normalise; choose another batch size"
            )
