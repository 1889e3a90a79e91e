"""A failed check in words, with where to look."""

import numpy as np

from stepmark.suite.records.results import Check
from stepmark.suite.spec.optimizers import Stage

AGREED = "forward pass and gradients agree"
OWN_RATE_HINT = "each single update agrees, so look at how a call gives each of its steps its own rate"
BATCH_HINT = "the forward pass alone agrees, so look at how the step takes its batch"
STATISTICS_HINT = f"{AGREED}, so look at the running statistics"
DROPOUT_HINT = "everything agrees under given masks, so look at the native dropout"
HANDING_ON_HINT = "each single update agrees, so look at what one step hands to the next"


def describe(check: Check) -> str:
    if check.error is None:
        return check.where if check.quantity == "shape" else f"{check.where}: not a finite number"
    sizes = f"off by {check.error:.1e}, rounding explains {check.rounding:.1e}"
    return f"{check.where}: {sizes.replace('e-0', 'e-')}"


def capture_reason(check: Check) -> str:
    cause = "a custom autograd.Function's backward or a tensor hook"
    if check.quantity != "gradient":
        cause = "code that runs differently while it is traced, or in float64,"
    return f"stepmark's capture differs from the module at {describe(check)}; {cause} is the usual cause"


def _stride_words(stride: float) -> str:
    if stride == 0:
        return "no weight moves"
    if abs(stride - 1) >= 0.01:
        return f"every weight moves {stride:.5g} times as far as it should"
    percent = np.format_float_positional(100 * abs(stride - 1), 2, fractional=False, trim="-")
    return f"every weight moves {percent}% {'further' if stride > 1 else 'less far'} than it should"


def optimizer_hint(stage: Stage, step: int, rows: int | None, stride: float | None) -> str:
    suspect = "how the step treats a short batch" if (rows or 0) < (stage.batch or 0) else "the optimizer"
    if stride is None:
        return f"{AGREED}, so look at {suspect}"
    schedule = " and the schedule" if stride and step and stage.schedule != "constant" else ""
    return f"{AGREED} but {_stride_words(stride)}, so look at {suspect}{schedule}"
