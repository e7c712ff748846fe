"""Wall time to the accuracy that timm reaches in six epochs, with the `tiny` architecture.

IMAGES holds train/ and test/, as CIFAR-10 does. The peer's rate is the best of three. Each time is
that of a whole process: imports, training and one pass over the test split. A run of ours that
ends below the peer's median accuracy is repeated a quarter longer, and both times count.
"""

import json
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
PEER_EPOCHS = 6


class Result(NamedTuple):
    top1: float
    seconds: float


class Contest:
    def __init__(self, images: Path, folder: Path, recipe: str) -> None:
        self.folder, self.recipe, self.data = folder, recipe, folder / "data"
        if not Manifest.is_in(Location.of(self.data)):
            shard(ShardJob(source=str(images), dataset=str(self.data)), workers=2)
        self.test = Dataset.open(str(self.data)).held_out_split()
        if not self.test:
            sys.exit(f"{images} must hold train/ and test/")

    def peer(self, lr: float, seed: int) -> Result:
        words = [HERE / "timm_cifar.py", self.data, self.test, lr, seed, PEER_EPOCHS]
        return self._timed(f"timm-lr{lr:g}-seed{seed}", lambda: float(_python(*words)))

    def ours(self, seed: int, attempt: int) -> Result:
        recipe = load_recipe(self.recipe)
        epochs = recipe.train.epochs * 1.25**attempt
        version = zlib.crc32(f"{code_version()} {recipe}".encode())  # --keep must not mix them.
        name = f"{Path(self.recipe).stem}-{version:08x}-epochs{epochs:g}-seed{seed}"
        return self._timed(name, partial(self._train, self.folder / name, seed, epochs))

    def _train(self, run: Path, seed: int, epochs: float) -> float:
        Location.of(run).remove()  # A resumed run would have a head start.
        settings = [f"data.root={self.data}", f"run.dir={run}", f"seed={seed}"]
        settings += [f"train.epochs={epochs}", "eval.every=1000000", "tracking.enabled=false"]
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


def compare(contest: Contest, rates: list[float], seeds: range) -> list[harness.Row]:
    search = {lr: contest.peer(lr, seeds[0]) for lr in rates}
    best = max(search, key=lambda lr: search[lr].top1)
    if best in (min(rates), max(rates)):
        print(f"The peer's best rate, {best:g}, is at an end of --rates.", file=sys.stderr)
    peer, ours = [], []
    for seed in seeds:
        peer.append(search[best] if seed == seeds[0] else contest.peer(best, seed))
        ours.append([contest.ours(seed, attempt=0)])
    target = statistics.median(result.top1 for result in peer)
    for seed, attempts in zip(seeds, ours, strict=True):
        while attempts[-1].top1 < target:
            if len(attempts) == 6:
                sys.exit(f"Seed {seed} did not reach {target:.2%}")
            attempts.append(contest.ours(seed, len(attempts)))
    seconds = statistics.median(sum(result.seconds for result in attempts) for attempts in ours)
    return [
        harness.limit_row(
            f"seconds to {target:.2%}", seconds, statistics.median(r.seconds for r in peer)
        ),
        harness.rate_row("top-1 reached", statistics.median(a[-1].top1 for a in ours), target),
    ]


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--recipe", default="tiny_fast")
    parser.add_argument("--rates", type=float, nargs="+", default=[2.5e-4, 5e-4, 1e-3])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="keep finished runs here, and go on from them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(options.images, options.keep or Path(scratch), options.recipe)
        harness.show(compare(contest, options.rates, range(options.seeds)), options.json)
