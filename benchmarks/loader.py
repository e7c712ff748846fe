"""Shards to uint8 training batches at 224 px on one core, beside timm and NVIDIA DALI.

DALI's CPU pipeline needs no GPU: pip install nvidia-dali-cuda130
"""

import importlib.util
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import fsspec
import harness
import numpy as np
import timm.data
import torch
import webdataset
from s3_proxy import proxied_s3

from data_prep.pipeline import shard
from data_prep.shard_job import ShardJob
from vitscale.config.data_settings import AugmentSettings
from vitscale.data.feed import Feed
from vitscale.data.manifest import Dataset
from vitscale.data.order import SampleOrder
from vitscale.data.reader import SplitReader
from vitscale.data.transforms import TrainTransform
from vitscale.data.workers import host_batches

BATCH, COUNT = 128, 1024


def ours(root: str, randaugment: bool, epochs: int = 1) -> int:
    augment = AugmentSettings(randaugment_ops=2 * randaugment)
    reader = SplitReader(Dataset.open(root), "train")
    feed = Feed(reader, SampleOrder(len(reader), 0, 32), TrainTransform((224, 224), augment, 0))
    spans = (range(start, start + BATCH) for start in range(0, epochs * COUNT, BATCH))
    return sum(len(batch.images) for batch in host_batches(feed, spans, BATCH, workers=0))


def with_timm(root: str, randaugment: bool) -> int:
    transform = timm.data.create_transform(
        224,
        is_training=True,
        use_prefetcher=True,  # uint8 out
        scale=(0.05, 1),
        interpolation="bilinear",
        color_jitter=None,
        auto_augment="rand-m10-n2-p1" if randaugment else None,
    )
    tars = sorted(map(str, Path(root).glob("train/*.tar")))
    samples = webdataset.WebDataset(tars, shardshuffle=False).decode("pil").to_tuple("jpg", "cls")
    images = (transform(image) for image, _ in samples)
    return sum(len(np.stack(list(itertools.islice(images, BATCH)))) for _ in range(COUNT // BATCH))


def dali_pipelines(root: str) -> list[Callable[[], int]]:
    """Its two ways to crop, each with and without antialiasing and the fast inverse DCT."""
    from nvidia import dali

    tars = sorted(map(str, Path(root).glob("train/*.tar")))
    crop = {"random_area": [0.05, 1], "random_aspect_ratio": [3 / 4, 4 / 3]}

    # With no prefetching, a pipeline takes no time from the next contender.
    @dali.pipeline_def(
        batch_size=BATCH, num_threads=1, device_id=None, exec_async=False, exec_pipelined=False
    )
    def pipeline(decodes_crop: bool, exact: bool) -> tuple[object, object]:
        jpegs, labels = dali.fn.readers.webdataset(paths=tars, ext=["jpg", "cls"])
        if decodes_crop:
            images = dali.fn.decoders.image_random_crop(jpegs, use_fast_idct=not exact, **crop)
            images = dali.fn.resize(images, size=(224, 224), antialias=exact)
        else:
            images = dali.fn.decoders.image(jpegs, use_fast_idct=not exact)
            images = dali.fn.random_resized_crop(images, size=(224, 224), antialias=exact, **crop)
        return dali.fn.flip(images, horizontal=dali.fn.random.coin_flip()), labels

    def epoch(built: "dali.Pipeline") -> int:
        return sum(len(built.run()[0]) for _ in range(COUNT // BATCH))

    return [partial(epoch, pipeline(*ways)) for ways in itertools.product((True, False), repeat=2)]


if __name__ == "__main__":
    options = harness.parser(__doc__).parse_args()
    torch.set_num_threads(1)
    first, *others = sorted(os.sched_getaffinity(0))
    shards, rows = {"original JPEGs": None, "short side 256": 256}, []
    if not (has_dali := all(map(importlib.util.find_spec, ("nvidia", "nvidia.dali")))):
        print("DALI is not installed, so there are no rows for it.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        if has_s3 := shutil.which("minio"):
            os.sched_setaffinity(0, others or [first])  # The server is not part of the loader.
            stack.enter_context(proxied_s3(Path(folder, "s3"), delay_seconds=0.03))
        else:
            print("minio is not on the PATH, so there are no rows for S3.", file=sys.stderr)
        os.sched_setaffinity(0, [first])
        source = harness.write_repeated(options.images, COUNT, Path(folder, "source"))
        for side in shards.values():
            shard(ShardJob(source=str(source), dataset=f"{folder}/{side}", short_side=side))
        for name, *case in (
            *((name, f"{folder}/{side}", False) for name, side in shards.items()),
            ("short side 256, RandAugment", f"{folder}/256", True),
        ):
            rates = harness.alternate(partial(ours, *case), partial(with_timm, *case), rounds=15)
            rows.append(harness.rate_row(f"{name}, beside timm", *rates))
        for name, side in shards.items() if has_dali else ():
            pipelines = dali_pipelines(root := f"{folder}/{side}")
            rates = harness.alternate(*pipelines, rounds=2)
            fastest = pipelines[rates.index(max(rates))]
            rates = harness.alternate(partial(ours, root, False), fastest, rounds=15)
            rows.append(harness.rate_row(f"{name}, beside DALI", *rates))
        for name, side in shards.items() if has_s3 else ():
            local, remote = f"{folder}/{side}", f"s3://lab/{side}"
            fsspec.filesystem("s3").put(local, remote, recursive=True)
            # Many epochs, since a run pays only once for opening the dataset and filling its queue.
            both = (partial(ours, at, False, epochs=32 if side else 8) for at in (remote, local))
            rates = harness.alternate(*both, rounds=7)
            rows.append(harness.rate_row(f"{name}, S3 at +30 ms beside our own disk", *rates))
    harness.show(rows, options.json)
