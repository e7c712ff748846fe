"""What a shard's samples are called. The index does not say, so this walks the tar."""

import itertools
import json
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from vitscale.data.index import unpack_index
from vitscale.data.manifest import Shard
from vitscale.errors import DamagedFileError
from vitscale.storage.locations import Location

_MAX_JSON_BYTES = 1_000_000


class Name(NamedTuple):
    """A sample's key, and the name of its source file."""

    key: str  # WebDataset's.
    source: str  # The file that was sharded, or else the image's name in the tar.


def sample_names(root: Location, shard: Shard) -> Iterator[Name]:
    """The names of a shard's samples, in the order of its index."""
    indexed = {
        entry.offset for entry in unpack_index((root / shard.index).read(), shard.max_labels)
    }
    with suppress(tarfile.TarError), tarfile.open(fileobj=shard.tar(root).open(), mode="r:") as tar:
        for key, group in itertools.groupby(filter(tarfile.TarInfo.isfile, tar), key=_key):
            members = list(group)
            for image in (member for member in members if member.offset_data in indexed):
                indexed.remove(image.offset_data)
                yield Name(key, _source(tar, members) or image.name)
    if indexed:
        raise DamagedFileError(f"{shard.tar(root)} is damaged. Run: vitscale verify {root}")


def _key(member: tarfile.TarInfo) -> str:
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _source(tar: tarfile.TarFile, members: list[tarfile.TarInfo]) -> str | None:
    for member in members:
        if member.name.endswith(".json") and (file := tar.extractfile(member)):
            with suppress(ValueError, KeyError, TypeError):  # Adopted shards hold anything.
                return str(json.loads(file.read(_MAX_JSON_BYTES))["source"])
    return None
