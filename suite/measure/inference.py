"""A trained model's forward pass, and the one way in which it and its ONNX file are timed."""

from collections.abc import Callable
from functools import partial

from stepmark.suite.adapter import Runtime, Setup
from stepmark.suite.aliases import Array, Arrays
from stepmark.suite.measure.exports import float64_ends
from stepmark.suite.programs import model_program
from stepmark.suite.records.results import Inference
from stepmark.suite.spec.problem import Problem
from stepmark.suite.timing import latencies


def forward_pass(runtime: Runtime, problem: Problem, weights: Arrays) -> Callable[[Array], Array]:
    """All that the ONNX file does, from its `x` to its `y`, under a framework."""
    evaluate, ends = runtime.evaluator(model_program(problem), weights), float64_ends(problem)
    return lambda x: ends.leave(evaluate(ends.enter(x))["y"])


def time_calls(
    forward: Callable[[Array], Array],
    batches: list[Array],
    *,
    runtime: str,
    provider: str,
    form: str,
    threads: int,
) -> list[Inference]:
    """Every runtime is timed alike: from a NumPy array in the user's units to another."""
    return [
        Inference(runtime, provider, len(x), latencies(partial(forward, x)), form, threads) for x in batches
    ]


def time_forward_pass(
    runtime: Runtime, setup: Setup, problem: Problem, weights: Arrays, batches: list[Array]
) -> list[Inference]:
    # A backend from another package need not say what its evaluator runs.
    form = getattr(runtime, "evaluator_form", "the backend's evaluator")
    forward = forward_pass(runtime, problem, weights)
    return time_calls(
        forward, batches, runtime=setup.backend, provider=setup.device, form=form, threads=setup.threads
    )
