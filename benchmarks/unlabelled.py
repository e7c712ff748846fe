"""Ways to use unlabelled images, at equal time on one core, each followed by a tenth of the labels.

IMAGES is CIFAR-10, with train/ and test/. A short trial finds each method's speed, and with it the
steps that fill the time. From scratch, that time goes to more epochs on the labelled images.
"""

import os
import sys
import tempfile
from pathlib import Path

import harness

from vitscale import api

METHODS = {
    "masked patches": ["tiny_masked"],
    "MAE": ["tiny_mae"],
    "DINOv2": ["tiny_dino"],
    "distillation": [
        "tiny_distill",
        "objective.teacher=hf://facebook/dinov2-small",
        "objective.teacher_resolution=56",
        "train.batch_size=32",
    ],
}
QUIET = ["tracking.enabled=false", "eval.every=1000000"]
LABELLED = ["tiny_fast", "data.subset=0.1", *QUIET]
TUNING_STEPS, TRIAL_STEPS = 400, 15


def measure(images: Path, folder: Path, seconds: float) -> list[harness.Row]:
    data = api.shard(images, folder / "data", workers=1)

    def steps_for(name: str, words: list[str]) -> int:
        short = f"train.steps={TRIAL_STEPS + 6}", "train.log_every=5"
        trial = api.pretrain(*words, *short, data=data, run=folder / f"{name} trial", quiet=True)
        first, last = trial.metrics[1], trial.metrics[-2]
        return round(seconds * (last["step"] - first["step"]) / (last["time"] - first["time"]))

    steps = TUNING_STEPS + steps_for("scratch", LABELLED)
    scratch = api.pretrain(
        *LABELLED, f"train.steps={steps}", data=data, run=folder / "scratch", quiet=True
    )
    rows, baseline = [], 100 * scratch.metrics[-1]["val_top1"]
    for name, words in METHODS.items():
        length = f"train.steps={steps_for(name, [*words, *QUIET])}"
        run = api.pretrain(*words, *QUIET, length, data=data, run=folder / name, quiet=True)
        tuning = f"train.steps={TUNING_STEPS}", f"init={folder / name}"
        tuned = api.finetune(
            *LABELLED, *tuning, data=data, run=folder / f"{name} tuned", quiet=True
        )
        row = harness.rate_row(
            f"% after {name} / from scratch", 100 * tuned.metrics[-1]["val_top1"], baseline
        )
        took = run.metrics[-1]["time"] - run.metrics[0]["time"]
        rows.append(row | {"epochs": run.metrics[-1]["epoch"], "seconds": took})
        print(rows[-1], file=sys.stderr)
    return rows


if __name__ == "__main__":
    arguments = harness.parser(__doc__)
    arguments.add_argument("--seconds", type=float, default=150, help="of each pretraining run")
    options = arguments.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        harness.show(
            measure(options.images.resolve(), Path(scratch), options.seconds), options.json
        )
