"""stepmark's step time beside that of hand-written loops, with the same threads and variables.

python benchmarks/speed.py [--backend pytorch] [--mode compiled] [--models cnn pinn-ode]
"""

from dataclasses import replace

from turns import Comparison, Side, cell, measure, parser, print_comparisons, save

from stepmark.suite.adapter import MODES
from stepmark.suite.drawing import draw
from stepmark.suite.loading import load_spec
from stepmark.suite.machine import has_avx512
from stepmark.suite.problem import Problem
from stepmark.suite.spec_files import default_suite

INSTRUCTIONS = "ONEDNN_MAX_CPU_ISA"
CONVOLUTION_TITLE = f"mindspore compiled with {INSTRUCTIONS}=AVX2 against without"


def against_handwritten(problem: Problem, ours: Side) -> Comparison:
    return Comparison(problem, (ours, replace(ours, handwritten=True)))


def convolution_setting(problem: Problem) -> Comparison:
    ours = cell(problem, "mindspore", "compiled", "cpu")
    limited, free = (replace(ours, variables=((INSTRUCTIONS, limit),)) for limit in ("AVX2", "ALL"))
    return Comparison(problem, (limited, free))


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
        run(CONVOLUTION_TITLE, ("With", "Without"), list(map(convolution_setting, convolutional)))
        if not has_avx512():
            print("This processor has no AVX-512, so the setting should change nothing here.")


if __name__ == "__main__":
    main()
