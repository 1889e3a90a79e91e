"""Rebuilds the packaged Fashion-MNIST sample, and prints the checksum that suite/data/datasets.py expects.

python tools/build_sample.py
"""

import hashlib

import numpy as np

from stepmark.suite.data.datasets import SAMPLE_FILE, SAMPLE_FOLDER, load_dataset
from stepmark.suite.files import replacing
from stepmark.suite.spec.sources import Samples

SEED = 0
TRAIN_PER_CLASS = 400
TEST_PER_CLASS = 100


def draw_balanced(samples: Samples, per_class: int, generator: np.random.Generator) -> Samples:
    by_class = [
        generator.choice(np.flatnonzero(samples.y == label), per_class, replace=False)
        for label in np.unique(samples.y)
    ]
    rows = generator.permutation(np.concatenate(by_class))
    return Samples(samples.x[rows], samples.y[rows])


def main() -> None:
    whole = load_dataset("fashion-mnist")
    assert whole.test
    generator = np.random.default_rng(SEED)
    train = draw_balanced(whole.train, TRAIN_PER_CLASS, generator)
    test = draw_balanced(whole.test, TEST_PER_CLASS, generator)
    path = SAMPLE_FOLDER / SAMPLE_FILE
    with replacing(path) as draft:
        np.savez_compressed(draft, x=train.x, y=train.y, x_test=test.x, y_test=test.y)
    print(hashlib.sha256(path.read_bytes()).hexdigest())


if __name__ == "__main__":
    main()
