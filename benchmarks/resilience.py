"""What being unkillable costs: resuming far into a run, an epoch from S3, and a ViT-L/16 save.

It needs `minio` on the PATH and 12 GB of memory.
"""

import hashlib
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import harness
import numpy as np
import psutil

from data_prep.pipeline import shard
from data_prep.shard_job import ShardJob
from pretrain.pretraining import resolve_job
from vitscale.config.recipes import load_recipe
from vitscale.data.index import record_type
from vitscale.data.manifest import Dataset, Manifest, Shard
from vitscale.storage.locations import Location

COUNT = 3418  # 4,096 shards of this many samples are 14 million.


def peak_megabytes(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def relabelled(root: str, original: Shard, label: int) -> Shard:
    """The same tar under an index of its own."""
    records = np.fromfile(Path(root, original.index), record_type(original.max_labels))
    records["labels"] = label
    records.tofile(Path(root, name := f"{label}.idx"))
    checksum = hashlib.sha256(records.tobytes()).hexdigest()
    return original.model_copy(update={"index": name, "index_sha256": checksum})


def resume(root: str) -> list[harness.Row]:
    """One of 32 ranks, with 2 workers, from reading the recipe to holding a batch of 128.

    It reads all of the indexes itself, where a job's ranks would share that work.
    """
    import torch

    from vitscale.distributed.group import Group
    from vitscale.distributed.world import World
    from vitscale.training.loader.batches import training_batches
    from vitscale.training.startup import with_node_data

    me, started = psutil.Process(), time.perf_counter()
    imports = peak_megabytes(me)
    job = resolve_job(
        load_recipe("l16_i21k", [f"data.root={root}", f"run.dir={root}/run"]), ranks=32
    )
    group = Group(World(), torch.device("cpu"), 600)
    with (
        with_node_data(job, group) as job,
        closing(training_batches(job, 250_000, 0, 2, group.device)) as batches,
    ):
        next(batches)
        seconds = time.perf_counter() - started
        worker = max(map(peak_megabytes, me.children()))
    return [
        harness.limit_row("resume at step 250,000 of 14M samples: seconds to a batch", seconds, 5),
        harness.limit_row("  peak MB of a loader worker", worker, 300),
        harness.limit_row(
            f"  peak MB of the rank, above the {imports:.0f} of importing torch",
            peak_megabytes(me) - imports,
            300,
        ),
    ]


def s3_epoch(source: Path, folder: Path) -> list[harness.Row]:
    import torch
    from s3_proxy import proxied_s3

    from vitscale.training.loader.batches import training_batches

    with proxied_s3(folder) as received:
        manifest = shard(ShardJob(source=str(source), dataset="s3://lab/data"), workers=2)
        settings = ["data.root=s3://lab/data", "train.batch_size=256", "train.epochs=1"]
        job = resolve_job(
            load_recipe("s16_plain_i1k", [*settings, f"run.dir={folder}/run"]), ranks=8
        )
        received.value = 0
        for rank in range(8):
            for _ in training_batches(job, 0, rank, 0, torch.device("cpu")):
                pass
        epochs = job.steps * 256 / job.samples
        share = received.value / epochs / manifest.splits["train"].bytes
    return [
        harness.limit_row("an epoch from S3 on 8 ranks: bytes received / dataset's", share, 1.2)
    ]


def save(root: str) -> list[harness.Row]:
    import torch

    from vitscale.distributed.group import Group
    from vitscale.distributed.world import World
    from vitscale.models.vit import ViT
    from vitscale.training.checkpoint.saving import Checkpoints
    from vitscale.training.engine.zero import ZeroEngine
    from vitscale.weights.description import Progress

    job = resolve_job(
        load_recipe("l16_i21k", [f"data.root={root}", f"run.dir={root}/run"]), ranks=1
    )
    group, model = Group(World(), torch.device("cpu"), 3600), ViT(job.model.architecture)
    state = ZeroEngine(model, job.objective, job, group).state
    checkpoints, rows = Checkpoints(job, state, group, before_write=lambda: None), []
    checkpoints.reserve_memory()
    for step, name in enumerate(("first", "second"), 1):
        started = time.perf_counter()
        checkpoints.save(Progress(step=step))
        returned = time.perf_counter()
        blocked = returned - started
        marker = Path(root, f"run/checkpoints/step-{step:08d}/model.json")
        while not (marker.exists() or checkpoints.failed):
            before = time.perf_counter()
            time.sleep(0.005)
            blocked += max(0, time.perf_counter() - before - 0.01)  # The writer held the GIL.
        checkpoints.wait()
        writing = time.perf_counter() - returned
        title = f"{name} L/16 save: seconds blocked (limit: a quarter of the write's {writing:.1f})"
        rows.append(harness.limit_row(title, blocked, writing / 4))
    return rows


if __name__ == "__main__":
    options = harness.parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        source = harness.write_repeated(options.images, COUNT, Path(name, "source"))
        # A manifest of ImageNet-21k's size, all of whose entries point to one real shard.
        root = f"{name}/data"
        shard(ShardJob(source=str(source), dataset=root, shard_bytes=10**9), workers=2)
        split = Dataset.open(root).split("train")
        classes = [f"n{number:08d}" for number in range(21_841)]
        shards = [relabelled(root, split.shards[0], label) for label in range(4096)]
        large = {"samples": 4096 * COUNT, "shards": shards}
        large["class_counts"] = [641] * len(classes)
        splits = {"train": split.model_copy(update=large)}
        Manifest(classes=classes, dropped_classes=[], splits=splits).write(Location.of(root))

        rows = []
        for part, *arguments in (
            (resume, root),
            (s3_epoch, source, Path(name, "s3")),
            (save, root),
        ):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                rows += fresh.submit(part, *arguments).result()
    harness.show(rows, options.json)
