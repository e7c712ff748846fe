"""A split as a webdataset pipeline, for users' own loops."""

import hashlib
import random
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import webdataset
from PIL import Image

from vitscale.data.images import open_image, to_rgb
from vitscale.data.index import unpack_index
from vitscale.data.manifest import Dataset, Shard
from vitscale.data.transforms import decode
from vitscale.errors import DamagedFileError
from vitscale.storage.locations import Location


def stream(dataset: Dataset, split: str, shuffle: int, seed: int | None) -> webdataset.FluidWrapper:
    """Each rank and loader worker takes its own shards, so together they give each sample once."""
    stages = [webdataset.split_by_node, webdataset.split_by_worker]
    if shuffle:
        stages.append(partial(_shuffled, seed))
    stages.append(partial(_samples, dataset.root))
    if shuffle:
        stages.append(webdataset.shuffle(shuffle, initial=shuffle, seed=seed))
    pipeline = webdataset.FluidWrapper(dataset.split(split).shards).compose(*stages).map(_decoded)
    pipeline.classes = dataset.classes
    return pipeline


def _shuffled(seed: int | None, shards: Iterable[Shard]) -> list[Shard]:
    listed = list(shards)
    return random.Random(seed).sample(listed, len(listed))


def _samples(root: Location, shards: Iterable[Shard]) -> Iterator[dict[str, Any]]:
    """The index, and not the tar, says which samples count and how their classes are numbered."""
    for shard in shards:
        index, tar = (root / shard.index).read(), shard.tar(root)
        entries = unpack_index(index, shard.max_labels)
        damage = DamagedFileError(f"{tar} or its index is damaged. Run: vitscale verify {root}")
        if hashlib.sha256(index).hexdigest() != shard.index_sha256:
            raise damage
        file = tar.open(0, shard.bytes)
        for number, entry in enumerate(entries):
            file.seek(entry.offset)
            if zlib.crc32(image := file.read(entry.size)) != entry.crc:
                raise damage
            yield {
                "__key__": f"{tar.name}/{number}",
                "image": (image, entry.odd),
                "cls": entry.labels[0],
                "labels": entry.labels,
            }


def _decoded(sample: dict[str, Any]) -> dict[str, Any]:
    """After the shuffle buffer, which then holds only compressed images."""
    data, is_odd = sample["image"]
    image = to_rgb(open_image(data)) if is_odd else Image.fromarray(decode(data))
    return {**sample, "image": image}
