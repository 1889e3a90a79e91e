"""Takes public models through `stepmark run` and `stepmark port`, and prints a table of what held.

python benchmarks/modules.py [MODEL...] [--set named|families] [--folder DIR] [--install]

--install puts torchvision and transformers into DIR first. Each model's outcome is kept in DIR, and a later
run does only what is missing there. Every cell runs on one thread, so several such runs can go side by side.
"""

import json
import os
import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import numpy as np

from stepmark.suite.storage.results_file import read_results

ROOT = Path(__file__).resolve().parents[1]
PUBLIC, SAMPLES = ROOT / "benchmarks" / "public_models.py", ROOT / "tests" / "support" / "sample_modules.py"
# A model's code, its arguments, and its [data] random.
Model = tuple[str, dict[str, Any], dict[str, Any]]
ALONE = """
import sys
sys.modules.update(torch=None, stepmark=None)
import mindspore as ms, numpy as np, model
x = np.load(sys.argv[1])
net = model.Model()
assert not any(ms.load_param_into_net(net, ms.load_checkpoint("model.ckpt")))
np.save(sys.argv[2], net(ms.Tensor(x)).asnumpy())
"""


def vision(name: str, size: int = 64, **settings: Any) -> tuple[str, Model]:
    return name, (
        f"{PUBLIC}:vision",
        {"name": name, "size": size, **settings},
        {"x": [3, size, size], "classes": 10},
    )


SETS: dict[str, dict[str, Model]] = {
    "named": {
        **dict(map(vision, ("resnet18", "mobilenet_v2", "mobilenet_v3_small", "shufflenet_v2_x0_5"))),
        **dict(map(vision, ("densenet121", "efficientnet_b0", "convnext_tiny"))),
        **dict([vision("vit_b_32", image_size=64)]),
        "gpt2": (f"{PUBLIC}:gpt2", {}, {"x": [32], "tokens": 500, "classes": 500}),
        "bert": (f"{PUBLIC}:bert", {}, {"x": [32], "tokens": 500, "classes": 10}),
        "unet": (f"{SAMPLES}:UNet", {"width": 16}, {"x": [1, 64, 64], "classes": 3}),
        "lstm": (f"{SAMPLES}:Recurrent", {"width": 64}, {"x": [20, 3], "classes": 3}),
    },
    # The smallest model of each of torchvision's other families of classifiers.
    "families": {
        **dict(
            map(vision, ("alexnet", "efficientnet_v2_s", "mnasnet0_5", "regnet_y_400mf", "resnext50_32x4d"))
        ),
        **dict(map(vision, ("squeezenet1_1", "swin_t", "swin_v2_t", "vgg11", "wide_resnet50_2"))),
        **dict([vision("googlenet", init_weights=True), vision("inception_v3", 299, init_weights=True)]),
        **dict([vision("maxvit_t", 224)]),
    },
}


def _inline(table: dict[str, Any]) -> str:
    return "{ " + ", ".join(f"{key} = {json.dumps(value)}" for key, value in table.items()) + " }"


def write_spec(folder: Path, model: Model) -> Path:
    code, arguments, data = model
    batch = 4 if data["x"][-1] < 100 else 2
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / f"{folder.name}.toml").write_text(
        f'loss = "cross_entropy"\n[model]\npytorch = "{code}"\nargs = {_inline(arguments)}\n'
        f"[data]\nrandom = {_inline(data)}\n"
        f'[[train]]\noptimizer = "adamw"\nlr = 1e-4\nbatch = {batch}\nsteps = 4\n'
    )
    return path


def install(folder: Path) -> None:
    """Without their dependencies, where those would replace PyTorch."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(folder / "packages")]
    subprocess.run([*pip, "--no-deps", "torchvision"], check=True)
    subprocess.run([*pip, "transformers"], check=True)


def command(folder: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
    paths = [str(folder.parent / "packages"), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "GLOG_v": "3"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    with (folder / "log.txt").open("a") as log:
        log.write(done.stdout)
    return done


def run_port(folder: Path, x: Any) -> Any:
    """The port's output in a process that can import neither stepmark nor PyTorch, or None if it fails."""
    np.save(folder / "x.npy", x)
    done = command(folder / "port", "-c", ALONE, folder / "x.npy", folder / "y.npy")
    return None if done.returncode else np.load(folder / "y.npy")


def trained(folder: Path, spec: Path) -> dict[str, str]:
    options = ("--threads", 1, "--processes", 1, "--no-inference", "--out", folder / "run")
    done = command(folder, "-m", "stepmark", "run", spec, *options)
    if not (folder / "run" / "results.json").exists():
        return {"Parity": f"refused: {done.stdout.strip().splitlines()[-1].strip()}"}
    results = read_results(folder / "run")
    (model,), cells = results.models.values(), results.cells
    agree = sum(cell.status == cell.parity.status == "ok" for cell in cells)
    return {
        "Parameters": f"{sum(layer.parameters for layer in model.layers) / 1e6:.2f} M",
        "Parity": f"{agree} of {len(cells)}",
        "ONNX": f"{sum(cell.onnx.status == 'ok' for cell in cells if cell.onnx)} of 2",
    }


def ported(folder: Path, spec: Path, data: dict[str, Any]) -> dict[str, str]:
    if command(folder, "-m", "stepmark", "port", spec, "--out", folder / "port").returncode:
        return {"Port": "fails"}
    y = run_port(folder, np.ones((3, *data["x"]), np.int64 if "tokens" in data else np.float32))
    lines = len((folder / "port" / "model.py").read_text().splitlines())
    return {
        "Port": f"agrees; {lines} lines" if y is not None and np.isfinite(y).all() else "does not run alone"
    }


def outcome(folder: Path, model: Model) -> dict[str, str]:
    spec, found = write_spec(folder, model), {"Model": folder.name}
    for part, make in (
        ("run", lambda: trained(folder, spec)),
        ("port", lambda: ported(folder, spec, model[2])),
    ):
        if not (kept := folder / f"{part}.json").exists():
            kept.write_text(json.dumps(make()))
        found |= json.loads(kept.read_text())
    return found


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--set", choices=SETS, default="named")
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "modules")
    parser.add_argument("--install", action="store_true")
    given = parser.parse_args()
    if given.install:
        install(given.folder)
    columns = ("Model", "Parameters", "Parity", "ONNX", "Port")
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name in given.models or SETS[given.set]:
        found = outcome(given.folder.resolve() / name, (SETS["named"] | SETS["families"])[name])
        print(f"| {' | '.join(found.get(column, '') for column in columns)} |", flush=True)


if __name__ == "__main__":
    main()
