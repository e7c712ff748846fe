"""Counts what all ranks' loaders ask of a store that pretends to hold ImageNet-21k."""

import hashlib
import zlib
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

import fsspec
import harness  # noqa: F401
import numpy as np
import torch

from pretrain.pretraining import architecture
from vitscale.config.recipes import load_recipe
from vitscale.data.index import record_type
from vitscale.data.manifest import Dataset, Manifest, Shard, Split
from vitscale.data.preprocessing import Preprocessing
from vitscale.data.reads import Fetcher, tasks
from vitscale.distributed.group import Group
from vitscale.distributed.world import World
from vitscale.storage.locations import Location
from vitscale.training.job import Job
from vitscale.training.loader.batches import loaded_spans, training_feed
from vitscale.training.startup import with_node_data
from vitscale.weights.description import ModelInfo

SHARDS, SAMPLES, CLASSES = 6168, 2302, 21_841  # Shards of 256 MB.
IMAGE_BYTES, STORED_BYTES = 108_000, 111_104  # With the tar's headers and the other members.
STEPS = range(1000, 1008)


@cache
def first_index() -> np.ndarray:
    records = np.zeros(SAMPLES, record_type(1))
    records["offset"] = 512 + STORED_BYTES * np.arange(SAMPLES)
    records["size"], records["crc"] = IMAGE_BYTES, zlib.crc32(bytes(IMAGE_BYTES))
    return records


def index(number: int) -> bytes:
    records = first_index().copy()
    records["labels"] = number
    return records.tobytes()


class CountingStore(fsspec.AbstractFileSystem):
    """Every image is zeros."""

    protocol = "counted"
    sizes: ClassVar[list[int]] = []

    def cat_file(self, path: str, start: Any = None, end: Any = None, **_: Any) -> bytes:
        number, kind = path.rpartition("/")[2].split(".")
        data = index(int(number))[start:end] if kind == "idx" else bytes(end - start)
        self.sizes.append(len(data))
        return data


def imagenet_21k() -> Dataset:
    fsspec.register_implementation("counted", CountingStore, clobber=True)
    shards = [
        Shard(
            path=f"{number}.tar",
            index=f"{number}.idx",
            samples=SAMPLES,
            bytes=SAMPLES * STORED_BYTES,
            max_labels=1,
            sha256="",
            index_sha256=hashlib.sha256(index(number)).hexdigest(),
        )
        for number in range(SHARDS)
    ]
    train = Split.model_construct(samples=SHARDS * SAMPLES, shuffled=True, shards=shards)
    classes = list(map(str, range(CLASSES)))
    manifest = Manifest(classes=classes, dropped_classes=[], splits={"train": train})
    return Dataset(Location.of("counted://in21k"), manifest)


def job_on(dataset: Dataset, settings: list[str], ranks: int, classes: int = CLASSES) -> Job:
    recipe = load_recipe("l16_i21k", [*settings, "run.dir=null"])
    shape, pixels = architecture(recipe, classes), Preprocessing()
    model = ModelInfo(architecture=shape, preprocessing=pixels, loss="sigmoid", classes=[])
    return Job("pretrain", recipe, dataset, model, ranks)


def measure(settings: list[str]) -> dict[int, tuple[float, float]]:
    """By ranks: the requests of a step, and the bytes read over the bytes of the images used."""
    found, group = {}, Group(World(), torch.device("cpu"), 600)
    with with_node_data(job_on(imagenet_21k(), settings, 1), group) as started:
        for ranks in (8, 64, 256):
            job = replace(started, ranks=ranks)
            phase = job.phases[0]._replace(steps=STEPS)
            feed, used = training_feed(job, phase), 0
            CountingStore.sizes.clear()
            for rank in range(ranks):
                with closing(Fetcher(feed)) as fetcher:
                    for task in tasks(feed, loaded_spans(job, phase, rank)):
                        used += sum(len(sample.image) for sample in fetcher.start(task)().samples)
            found[ranks] = len(CountingStore.sizes) / len(STEPS), sum(CountingStore.sizes) / used
    return found
