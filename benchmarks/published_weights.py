"""Ports two published models with their weights, and compares the ports' top predictions with the originals'.

python benchmarks/published_weights.py [--folder DIR]

It needs what `modules.py --install` puts into DIR, and downloads the models from Hugging Face.
"""

import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import numpy as np
from modules import PUBLIC, ROOT, command, run_port, write_spec

TOP = 5
SENTENCES = (
    "The bridge was closed for the winter, so the trucks had to take the long road around the",
    "To boil an egg, first fill a small pot with water and then put it on the stove until it",
    "She opened the letter, read it twice, and then called her brother to tell him that the house was",
    "In the second half of the game the visitors scored three times, and the crowd went home in a",
)
LENGTH = 16


def pictures() -> Any:
    """Crops of the photograph that Matplotlib ships, scaled as for ImageNet."""
    from matplotlib import cbook, image

    photo = image.imread(cbook.get_sample_data("grace_hopper.jpg")) / 255
    crops = [
        photo[top::step, left::step][:224, :224]
        for top, left, step in ((0, 30, 2), (150, 0, 2), (100, 150, 1), (370, 150, 1))
    ]
    return (
        ((np.stack(crops) - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))
        .transpose(0, 3, 1, 2)
        .astype(np.float32)
    )


def sentences() -> Any:
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(list(SENTENCES))["input_ids"]
    return np.array([row[:LENGTH] for row in tokens])


MODELS = {
    "microsoft/resnet-50": (
        "AutoModelForImageClassification",
        {"x": [3, 224, 224], "classes": 1000},
        pictures,
    ),
    "distilbert/distilgpt2": (
        "AutoModelForCausalLM",
        {"x": [LENGTH], "tokens": 50257, "classes": 50257},
        sentences,
    ),
}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "modules")
    given = parser.parse_args()
    sys.path.append(str(given.folder / "packages"))
    import torch
    from public_models import published

    for name in given.models:
        kind, data, inputs = MODELS[name]
        folder = given.folder.resolve() / name.partition("/")[2]
        spec = write_spec(folder, (f"{PUBLIC}:published", {"kind": kind, "name": name}, data))
        if not (folder / "port" / "model.py").exists():
            command(folder, "-m", "stepmark", "port", spec, "--out", folder / "port").check_returncode()
        with torch.no_grad():
            original = published(kind, name)(torch.from_numpy(x := inputs())).logits.numpy()
        port = run_port(folder, x)
        same = (np.argsort(-original)[..., :TOP] == np.argsort(-port)[..., :TOP]).all(-1)
        print(
            f"{name}: the same top {TOP}, in order, in {same.sum()} of {same.size} predictions; "
            f"logits differ by at most {np.abs(original - port).max():.1e} in {np.abs(original).max():.0f}"
        )


if __name__ == "__main__":
    main()
