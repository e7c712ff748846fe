"""Loss spikes on CIFAR-10: false alarms in the recipes, and a rollback after a planted batch.

IMAGES has train/ and test/. The two slowest recipes run for one epoch. It takes about 40
minutes of one core.
"""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
from torch import Tensor

from vitscale import api

BATCH, PLANTED_STEP = 128, 520


class Planted(api.Supervised):
    """With `planted`, one batch has wrong labels and 10,000 times the weight."""

    def __init__(self, setup: api.Setup, planted: bool = False) -> None:
        super().__init__(setup)
        self.step = PLANTED_STEP if planted else None

    def loss(self, model: api.Model, batch: api.Batch) -> Tensor:
        if 1 + batch.positions.start // BATCH != self.step:
            return super().loss(model, batch)
        return 1e4 * super().loss(model, batch._replace(labels=(batch.labels + 1) % 10))


def measure(images: Path, folder: Path) -> list[harness.Row]:
    data = api.shard(images, folder / "data", exist_ok=True)
    common = "tracking.enabled=false", "train.log_every=1"

    def pretrain(name: str, recipe: str, *settings: str) -> api.TrainedRun:
        return api.pretrain(recipe, *common, *settings, data=data, run=folder / name, quiet=True)

    def paper() -> dict[str, api.TrainedRun]:
        tiny = pretrain("tiny", "tiny")
        places = {"init": tiny, "data": data, "run": folder / "tiny_finetune"}
        return {
            "tiny": tiny,
            "tiny_finetune": api.finetune(
                "tiny_finetune", *common, "train.epochs=1", **places, quiet=True
            ),
        }

    def others() -> dict[str, api.TrainedRun]:
        # Clipping alone would disarm the planted batch.
        unclipped = "tiny_fast", "train.clip=0", "train.objective=spikes:Planted"
        runs = {"clean": pretrain("clean", *unclipped, "train.keep_every=480")}
        planted = "objective.planted=true", f"fork={folder}/clean/checkpoints/step-00000480"
        for action in ("warn", "rollback"):  # The learning rate and the data are the clean run's.
            runs[action] = pretrain(action, *unclipped, *planted, f"spikes.action={action}")
        runs["tiny_masked"] = pretrain("tiny_masked", "tiny_masked", "train.epochs=1")
        return runs | {name: pretrain(name, name) for name in ("tiny_fast", "micro")}

    with ThreadPoolExecutor(2) as pool:
        halves = [pool.submit(half) for half in (paper, others)]
    runs = halves[0].result() | halves[1].result()
    wrecked, mended = runs.pop("warn"), runs.pop("rollback")
    found = next((row["step"] for row in wrecked.metrics if row["spikes"]), float("inf"))
    return [
        *(
            harness.limit_row(f"1 + false alarms in {name}", 1 + run.metrics[-1]["spikes"], 1)
            for name, run in runs.items()
        ),
        harness.limit_row("steps until the spike is found", found - PLANTED_STEP + 1, 20),
        harness.rate_row("top-1 after a rollback / clean", mended.top1, runs["clean"].top1),
        harness.rate_row("top-1 after a rollback / with none", mended.top1, wrecked.top1),
    ]


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--keep", type=Path, help="keep the runs in this folder")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        harness.show(
            measure(options.images, (options.keep or Path(scratch)).resolve()), options.json
        )
