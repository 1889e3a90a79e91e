"""The design as the tree shows it: which way imports go, what a worker loads, and what a name means."""

import ast
import subprocess
import sys
import tomllib
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
WORKER_HALF = [
    *("suite.aliases", "suite.errors", "suite.files", "suite.timing", "suite.records", "suite.graph"),
    *("suite.spec", "suite.programs", "suite.rendering", "suite.adapter", "suite.training", "suite.measure"),
]
# Each part may import those before it, and no other.
PARTS = [
    *WORKER_HALF,
    *("suite.data", "suite.loading", "suite.stats", "suite.storage"),
    *("backends.process", "backends.registry", "backends.session", "backends.exporter"),
    *("backends.float32_rounding", "backends.user_code"),
    *("backends.user_module", "backends.capture"),
    *("backends.pytorch", "backends.mindspore", "backends.port", "backends.onnx", "backends.reference"),
    *("backends.worker_only", "backends.launch"),
    *("reports.text", "reports.analysis", "reports.render"),
    *("settings", "runs", "cluster", "runner"),
    *("gate.pairs", "gate.specs", "gate.pytest_files", "gate.calibration", "gate.compare"),
    *("api", "pytest_plugin", "cli", "__main__"),
]
FRAMEWORKS = {
    "torch": ("user_module", "capture", "pytorch", "reference"),
    "mindspore": ("mindspore", "port"),
    "onnxruntime": ("onnx",),
}
# Each backend has its own of these, which implement one protocol.
PER_BACKEND = {"Compiled", "Eager", "compiled", "eager", "layers", "ops", "profiling", "runtime", "updates"}
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    .removeprefix("stepmark.")
    .removesuffix(".__init__"): path
    for top in ("suite", "backends", "reports", "stepmark")
    for path in sorted((ROOT / top).rglob("*.py"))
    if path.parent != ROOT / "suite" / "models"  # reference models are written as a user's are
}
TREES = {name: ast.parse(path.read_text()) for name, path in SOURCES.items()}


def imported(name):
    """Also what is imported inside functions, or only for type checking."""
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner.removeprefix("stepmark.") in SOURCES else node.module


def own_imports(name):
    return {module.removeprefix("stepmark.") for module in imported(name) if module.startswith("stepmark.")}


def rank(name):
    [place] = [place for place, part in enumerate(PARTS) if f"{name}.".startswith(f"{part}.")]
    return place


def test_imports_go_one_way():
    modules = [name for name in SOURCES if name not in ("__init__", "suite", "backends", "reports", "gate")]
    assert not [
        f"{name} -> {other}" for name in modules for other in own_imports(name) if rank(other) > rank(name)
    ]
    TopologicalSorter({name: own_imports(name) for name in modules}).prepare()


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_framework_is_imported_in_its_own_folders_alone(framework):
    users = {name for name in SOURCES if any(module.split(".")[0] == framework for module in imported(name))}
    assert {tuple(name.split(".")[:2]) for name in users} == {("backends", f) for f in FRAMEWORKS[framework]}


def test_the_workers_half_loads_with_numpy_alone():
    modules = [name for name in SOURCES if any(f"{name}.".startswith(f"{part}.") for part in WORKER_HALF)]
    modules += ["backends.session", "backends.exporter", "backends.process.serving"]
    script = (
        "import sys; before = set(sys.modules)\n"
        + "".join(f"import stepmark.{name}\n" for name in modules)
        + "new = (n for n in set(sys.modules) - before if getattr(sys.modules[n], '__file__', None))\n"
        + "print(*sorted({name.split('.')[0] for name in new} - sys.stdlib_module_names))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["numpy", "stepmark"]


def test_no_folder_is_crowded():
    folders = {path.parent for path in [*SOURCES.values(), *(ROOT / "tests").rglob("*.py")]}
    assert not [folder for folder in folders if len(list(folder.glob("[!_]*.py"))) > 12]


def test_a_name_has_one_meaning():
    homes = defaultdict(list)
    for module, tree in TREES.items():
        classes = [node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
        for name in [*classes, *[SOURCES[module].stem] * (SOURCES[module].stem != "__init__")]:
            homes[name].append(module)
    assert {name: found for name, found in homes.items() if len(found) > 1 and name not in PER_BACKEND} == {}


def test_every_folder_is_packaged():
    packaged = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {f"stepmark.{name}" for name, path in SOURCES.items() if path.stem == "__init__"}
    assert set(packaged) == folders - {"stepmark.__init__"} | {"stepmark"}
