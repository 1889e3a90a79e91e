"""Tries the parts of PyTorch that stepmark relies on and that any release may change."""

from collections.abc import Callable
from importlib import import_module

import torch

from stepmark.backends.pytorch import graphs
from stepmark.suite.errors import Unsupported


def _add_one(tensors: graphs.Tensors) -> None:
    tensors["count"].add_(1)


def _counts(make_call: Callable[[graphs.Tensors], graphs.Call]) -> bool:
    tensors = {"count": torch.zeros(1)}
    make_call(tensors)()
    return tensors["count"].item() == 1


def _traces() -> bool:
    return _counts(lambda tensors: lambda: graphs.traced(_add_one, tensors)(*tensors.values()))


def _compiles() -> bool:
    graphs.require_compiler(torch.device("cpu"))
    return _counts(lambda tensors: graphs.compiled(_add_one, tensors))


def _gives_a_rate() -> bool:
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.zeros(1)], lr=1.0), 2, 0.5)
    scheduler.last_epoch = 4
    return scheduler._get_closed_form_lr() == [0.25]


CALLS: dict[str, Callable[[], object]] = {
    "import torch._dynamo": lambda: import_module("torch._dynamo"),
    "make_fx(_allow_non_fake_inputs=True)": _traces,
    "torch._inductor.compile, with our options": _compiles,
    "LRScheduler._get_closed_form_lr": _gives_a_rate,
}


def try_all() -> dict[str, str | None]:
    """For each call, what is wrong with it."""

    def fault(call: Callable[[], object]) -> str | None:
        try:
            cause = None if call() else "it gives a wrong result"
        except Unsupported as error:
            return f"not tried: {error}"
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        return cause and f"torch {torch.__version__} breaks it ({cause}); install another version"

    graphs.prepare_cache()
    return {name: fault(call) for name, call in CALLS.items()}
