"""Fine-tuning on few images, with only the weights and a resolution given, against a linear probe.

IMAGES is CIFAR-10, with train/ and test/. The first images of each class are trained on, and the
first 100 test images of each are scored. --cells is the folder of Zheng et al.'s white blood cells
(github.com/zxaoyou/segmentation_WBC) that holds "Dataset 1" and its table of classes. A seeded
draw of 18 cells of each class is trained on, and the rest are scored. The files' own order would
part the cells by their stain.
"""

import csv
import json
import os
import random
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import harness

from vitscale import api
from vitscale.calls.process import run_command

WEIGHTS, RESOLUTION = "hf://facebook/dinov2-small", 56
RECIPES = ["finetune_adamw", "finetune_dinov2"]
TEST_IMAGES, TRAINING_CELLS = 100, 18  # Of each class.
QUIET = ["tracking.enabled=false", "eval.every=1000000"]
Splits = dict[str, dict[str, list[Path]]]  # The files of each split, by class.


def cifar(root: Path, per_class: int) -> Splits:
    return {
        split: {each.name: sorted(each.iterdir())[:count] for each in (root / split).iterdir()}
        for split, count in {"train": per_class, "test": TEST_IMAGES}.items()
    }


def cells(root: Path) -> Splits:
    files = defaultdict(list)
    with (root / "Class Labels of Dataset 1.csv").open() as table:
        for row in csv.DictReader(table):
            files[row["class label"]].append(root / f"Dataset 1/{int(row['image ID']):03d}.bmp")
    rng = random.Random(0)
    classes = {
        name: sorted(each, key=lambda _: rng.random())
        for name, each in files.items()
        if len(each) > TRAINING_CELLS
    }
    return {
        "train": {name: each[:TRAINING_CELLS] for name, each in classes.items()},
        "test": {name: each[TRAINING_CELLS:] for name, each in classes.items()},
    }


def measure(title: str, splits: Splits, recipes: list[str], folder: Path) -> Iterator[harness.Row]:
    for split, classes in splits.items():
        for name, files in classes.items():
            (target := folder / "images" / split / name).mkdir(parents=True)
            for file in files:
                shutil.copy(file, target)
    data = api.shard(folder / "images", folder / "data", workers=1, quiet=True)
    command = ["linear", WEIGHTS, os.fspath(data), "--split=test", f"--resolution={RESOLUTION}"]
    probe = json.loads(run_command([*command, "--json"], quiet=True).splitlines()[-1])
    for recipe in recipes:
        settings = f"model.resolution={RESOLUTION}", *QUIET
        run = api.finetune(
            recipe, *settings, init=WEIGHTS, data=data, run=folder / recipe, quiet=True
        )
        score = api.evaluate(run.weights, data, split="test", quiet=True)
        row = harness.rate_row(
            f"{title}: % after {recipe} / linear probe", 100 * score.top1, 100 * probe["top1"]
        )
        low, high = (100 * end for end in score.intervals["top1"])
        row |= {"low": low, "high": high, "steps": run.steps, "test images": score.count}
        print(row, probe, file=sys.stderr)
        yield row


if __name__ == "__main__":
    arguments = harness.parser(__doc__)
    arguments.add_argument("--cells", type=Path, help="the white blood cells' folder")
    arguments.add_argument("--per-class", type=int, nargs="*", default=[10, 100])
    arguments.add_argument("--recipes", nargs="+", default=RECIPES)
    options = arguments.parse_args()
    tasks = {"Cells": cells(options.cells)} if options.cells else {}
    tasks |= {f"CIFAR-10, {n} a class": cifar(options.images, n) for n in options.per_class}
    rows = []
    for title, splits in tasks.items():
        with tempfile.TemporaryDirectory() as scratch:
            rows += measure(title, splits, options.recipes, Path(scratch))
    harness.show(rows, options.json)
