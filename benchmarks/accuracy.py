"""Wall time to the accuracy that a tuned timm reaches, with the `tiny` architecture.

IMAGES holds train/ and test/, as CIFAR-10 does. Each time is that of a whole process: imports,
training and one pass over the test split. If our median accuracy is below the peer's, all our runs
are repeated with more epochs. Each side has ten tuning trials, which `--tune` runs with seed 0. The
comparison leaves that seed out.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import harness

from data_prep.pipeline import shard
from data_prep.shard_job import ShardJob
from vitscale.config.recipes import load_recipe
from vitscale.data.manifest import Dataset, Manifest
from vitscale.runs.tracking import code_version
from vitscale.storage.locations import Location

HERE = Path(__file__).parent
_FAST = "--momentum 0.9 --schedule linear --warmup 0.05 --clip 1"  # As in tiny_fast.
# Each list begins with its best trial on CIFAR-10.
PEER_TRIALS = [
    f"{_FAST} --lr 7e-3 --epochs 1.5 --patch_drop 0.25",
    "--lr 5e-3",
    f"{_FAST} --lr 7e-3",
    f"{_FAST} --lr 8e-3 --epochs 1.15 --batch 256",
    f"{_FAST} --lr 8e-3 --epochs 1.4 --batch 256 --patch_drop 0.25",
    f"{_FAST} --lr 8e-3 --epochs 1.75 --batch 256 --patch_drop 0.5",
    f"{_FAST} --lr 7e-4 --epochs 1.25 --optimizer adamw",
    f"{_FAST} --lr 7e-3 --epochs 1.35",
    f"{_FAST} --lr 6e-3 --epochs 1.4 --momentum 0.85 --ns_steps 4",
    f"{_FAST} --lr 6e-3 --epochs 1.55 --momentum 0.8 --batch 192 --patch_drop 0.25",
]
_PLAIN = "momentum=0.9 batch_size=128 patch_drop=0"
# Changes to the recipe's `train` section. The last nine follow the peer's first nine.
OUR_TRIALS = [
    "",
    f"{_PLAIN} lr=7e-3 epochs=1.5 patch_drop=0.25",
    f"{_PLAIN} lr=5e-3 epochs=1 momentum=0.95 schedule=cosine warmup_fraction=0.1 clip=0",
    f"{_PLAIN} lr=7e-3 epochs=1",
    f"{_PLAIN} lr=8e-3 epochs=1.15 batch_size=256",
    f"{_PLAIN} lr=8e-3 epochs=1.4 batch_size=256 patch_drop=0.25",
    f"{_PLAIN} lr=8e-3 epochs=1.75 batch_size=256 patch_drop=0.5",
    f"{_PLAIN} lr=7e-4 epochs=1.25 optimizer=adamw",
    f"{_PLAIN} lr=7e-3 epochs=1.35",
    f"{_PLAIN} lr=6e-3 epochs=1.4 momentum=0.85",
]
LENGTHENING, MOST_LENGTHENINGS = 1.15, 6


class Result(NamedTuple):
    top1: float
    seconds: float

    @property
    def merit(self) -> float:
        """In these runs, a tenth more time is worth about a point of accuracy."""
        return self.top1 - 0.1 * math.log(self.seconds)


class Contest:
    def __init__(self, images: Path, folder: Path, recipe: str) -> None:
        self.folder, self.recipe, self.data = folder, recipe, folder / "data"
        if not Manifest.is_in(Location.of(self.data)):
            shard(ShardJob(source=str(images), dataset=str(self.data)), workers=2)
        self.test = Dataset.open(str(self.data)).held_out_split()
        if not self.test:
            sys.exit(f"{images} must hold train/ and test/")

    def peer(self, trial: str, seed: int) -> Result:
        words = [HERE / "timm_cifar.py", self.data, self.test, *trial.split(), f"--seed={seed}"]
        name = f"timm-{zlib.crc32(trial.encode()):08x}-seed{seed}"
        return self._timed(name, lambda: float(_python(*words)))

    def ours(self, trial: str, seed: int, lengthenings: int = 0) -> Result:
        changes = dict(word.split("=") for word in trial.split())
        changes["micro_batch_size"] = "256"
        settings = [f"train.{key}={value}" for key, value in changes.items()]
        recipe = load_recipe(self.recipe, settings)
        epochs = recipe.train.epochs * LENGTHENING**lengthenings
        version = zlib.crc32(f"{code_version()} {recipe}".encode())  # --keep must not mix them.
        name = f"{Path(self.recipe).stem}-{version:08x}-epochs{epochs:g}-seed{seed}"
        settings += [f"train.epochs={epochs}", f"seed={seed}"]
        return self._timed(name, partial(self._train, self.folder / name, settings))

    def _train(self, run: Path, changes: list[str]) -> float:
        Location.of(run).remove()  # A resumed run would have a head start.
        settings = [*changes, f"data.root={self.data}", f"run.dir={run}"]
        settings += ["eval.every=1000000", "tracking.enabled=false"]
        _python("-m", "vitscale", "pretrain", self.recipe, *settings, "--devices=1")
        return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["val_top1"]

    def _timed(self, name: str, run: Callable[[], float]) -> Result:
        record = self.folder / f"{name}.json"
        if not record.exists():
            started = time.perf_counter()
            record.write_text(json.dumps([run(), time.perf_counter() - started]))
        result = Result(*json.loads(record.read_text()))
        print(f"{name}: {result.top1:.2%} in {result.seconds:.0f} s", file=sys.stderr, flush=True)
        return result


def _python(*words: object) -> str:
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(HERE.parent)}
    environment["OMP_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
    # The peer gets the allocator settings that vitscale makes for itself on a CPU.
    environment |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def median(results: list[Result]) -> Result:
    return Result(*map(statistics.median, zip(*results, strict=True)))


def tuned(contest: Contest) -> tuple[str, str]:
    """The peer's best trial, and ours."""
    merits = [
        (contest.peer(theirs, 0).merit, contest.ours(ours, 0).merit)
        for theirs, ours in zip(PEER_TRIALS, OUR_TRIALS, strict=True)
    ]
    theirs, ours = (side.index(max(side)) for side in zip(*merits, strict=True))
    print(f"The best trials are timm's {theirs + 1} and our {ours + 1}.", file=sys.stderr)
    return PEER_TRIALS[theirs], OUR_TRIALS[ours]


def compare(contest: Contest, peer_trial: str, our_trial: str, seeds: range) -> list[harness.Row]:
    pairs = [(contest.peer(peer_trial, seed), contest.ours(our_trial, seed)) for seed in seeds]
    peer, ours = (median(list(side)) for side in zip(*pairs, strict=True))
    lengthenings = 0
    while ours.top1 < peer.top1:
        if (lengthenings := lengthenings + 1) > MOST_LENGTHENINGS:
            sys.exit(f"{contest.recipe} did not reach {peer.top1:.2%}")
        ours = median([contest.ours(our_trial, seed, lengthenings) for seed in seeds])
    length = f"{LENGTHENING**lengthenings:.2f} times the recipe's epochs"
    return [
        harness.limit_row(f"seconds, with {length}", ours.seconds, peer.seconds),
        harness.rate_row("top-1", ours.top1, peer.top1),
    ]


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--recipe", default="tiny_faster")
    parser.add_argument("--tune", action="store_true", help="run both sides' trials again")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="keep finished runs here, and go on from them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(options.images, options.keep or Path(scratch), options.recipe)
        trials = tuned(contest) if options.tune else (PEER_TRIALS[0], OUR_TRIALS[0])
        harness.show(compare(contest, *trials, range(1, 1 + options.seeds)), options.json)
