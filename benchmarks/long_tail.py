"""Balanced accuracy on a long-tailed CIFAR-10, with and without each kind of balancing.

IMAGES has train/ and test/. The training classes shrink exponentially, in the order of their
names, from all of their images to a hundredth. The test images stay balanced. Each figure is the
mean of three seeds of the `micro` recipe. It takes about six minutes of one core.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import harness

from vitscale import api

IMBALANCE, SEEDS, STEPS = 100, (0, 1, 2), 600
METHODS = ("data.balance=0.5", "data.balance=1", "train.class_weights=balanced")


def long_tailed(images: Path, folder: Path) -> Path:
    classes = sorted(each for each in (images / "train").iterdir() if each.is_dir())
    for number, source in enumerate(classes):
        files = sorted(source.iterdir())
        kept = round(len(files) * IMBALANCE ** (-number / (len(classes) - 1)))
        (place := folder / "train" / source.name).mkdir(parents=True)
        for file in files[:kept]:
            (place / file.name).symlink_to(file)
    (folder / "test").symlink_to(images / "test")
    return folder


def measure(images: Path, folder: Path) -> list[harness.Row]:
    data = api.shard(long_tailed(images, folder / "images"), folder / "data", workers=1)

    def accuracies(method: str) -> list[float]:
        found = []
        for seed in SEEDS:
            settings = method, f"seed={seed}", f"train.steps={STEPS}", "tracking.enabled=false"
            run = api.pretrain(
                "micro", *settings, data=data, run=folder / f"{method}-{seed}", quiet=True
            )
            found.append(100 * run.metrics[-1]["val_balanced_accuracy"])
            print(f"{method}, seed {seed}: {found[-1]:.2f}%", file=sys.stderr)
        return found

    plain, rows = accuracies("data.balance=0"), []
    for method in METHODS:
        ours = accuracies(method)
        row = harness.rate_row(f"% with {method} / without", *map(statistics.mean, (ours, plain)))
        rows.append(row | {"ours_std": statistics.stdev(ours), "peer_std": statistics.stdev(plain)})
    return rows


if __name__ == "__main__":
    options = harness.parser(__doc__).parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        harness.show(measure(options.images.resolve(), Path(scratch)), options.json)
