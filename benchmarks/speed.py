"""stepmark's step time beside that of hand-written loops, with the same threads and variables.

python benchmarks/speed.py [--backend pytorch] [--mode compiled] [--models cnn pinn-ode]
"""

from dataclasses import replace

from turns import Comparison, Side, cell, measure, parser, print_comparisons, save

from stepmark.suite.adapter import MODES
from stepmark.suite.loading.sampling import draw
from stepmark.suite.loading.spec_files import default_suite
from stepmark.suite.loading.specs import load_spec
from stepmark.suite.records.machine import has_avx512
from stepmark.suite.spec.problem import Problem

# The variables that MindSpore's cells get, and so their peers too: the value, and the stock one.
SETTINGS = {"ONEDNN_MAX_CPU_ISA": ("AVX2", "ALL"), "MS_DEV_HOST_BLOCKING_RUN": ("1", "0")}


def against_handwritten(problem: Problem, ours: Side) -> Comparison:
    return Comparison(problem, (ours, replace(ours, handwritten=True)))


def with_and_without(problem: Problem, variable: str) -> Comparison:
    ours = cell(problem, "mindspore", "compiled", "cpu")
    on, off = (replace(ours, variables=((variable, value),)) for value in SETTINGS[variable])
    return Comparison(problem, (on, off))


def main() -> None:
    flags = parser(__doc__, default_suite(), seconds=1.0)
    flags.add_argument("--mode", nargs="+", choices=MODES, default=["compiled", "eager"])
    options = flags.parse_args()
    problems = [draw(load_spec(name), 0) for name in options.models]
    tables = {}

    def run(title: str, names: tuple[str, str], comparisons: list[Comparison]) -> None:
        measure(comparisons, options.rounds, options.seconds)
        print_comparisons(title, names, comparisons)
        tables[title] = comparisons
        save(options.json, tables)

    for mode in options.mode:
        for backend in options.backend:
            peer = "jit" if (backend, mode) == ("mindspore", "compiled") else "eager"
            run(
                f"{backend} {mode} against hand-written {peer}, on the {options.device.upper()}",
                ("stepmark", "Hand-written"),
                [against_handwritten(one, cell(one, backend, mode, options.device)) for one in problems],
            )
    convolutional = [one for one in problems if one.spec.network.of_type("conv2d")]
    if (
        convolutional
        and "mindspore" in options.backend
        and "compiled" in options.mode
        and options.device == "cpu"
    ):
        for variable, (value, _) in SETTINGS.items():
            title = f"mindspore compiled with {variable}={value} against without"
            run(title, ("With", "Without"), [with_and_without(one, variable) for one in convolutional])
        if not has_avx512():
            print("This processor has no AVX-512, so ONEDNN_MAX_CPU_ISA should change nothing here.")


if __name__ == "__main__":
    main()
