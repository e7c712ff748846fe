"""Where readers find the shards' indexes. Each is checked against the manifest first."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, Any

from vitscale.data.cache import ShardCache
from vitscale.data.manifest import Shard
from vitscale.errors import DamagedFileError
from vitscale.storage.locations import Location

_RECENT = 256


def read_index(root: Location, shard: Shard, cache: ShardCache | None = None) -> bytes:
    file = shard.index_file(root)
    data = cache.index(shard) if cache and cache.holds(shard) else file.read()
    if hashlib.sha256(data).hexdigest() != shard.index_sha256:
        raise DamagedFileError(
            f"{file} is damaged or has been replaced, so its labels cannot be trusted. "
            f"Run: vitscale verify {root}"
        )
    return data


def read_signatures(root: Location, shard: Shard) -> bytes:
    file = root / str(shard.signatures)
    if hashlib.sha256(data := file.read()).hexdigest() != shard.signatures_sha256:
        raise DamagedFileError(
            f"{file} is damaged or has been replaced. Run: vitscale verify {root}"
        )
    return data


class RecentIndexes:
    """Reads an index when it is first needed, and keeps the latest few hundred."""

    def __init__(
        self, root: Location, shards: Sequence[Shard], cache: ShardCache | None = None
    ) -> None:
        self._source = root, shards, cache
        self._whole = lru_cache(_RECENT)(lambda number: read_index(root, shards[number], cache))
        self._numbers = {shard.index: number for number, shard in enumerate(shards)}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._source

    def read(self, shard: Shard, start: int, end: int) -> bytes:
        return self._whole(self._numbers[shard.index])[start:end]


@dataclass(frozen=True)
class HeldIndexes:
    """A job's indexes, end to end in one file that all processes of a node read."""

    path: str
    offsets: dict[str, int]  # By the index's checksum.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.offsets)

    def read(self, shard: Shard, start: int, end: int) -> bytes:
        return os.pread(self._file.fileno(), end - start, self.offsets[shard.index_sha256] + start)

    @cached_property
    def _file(self) -> IO[bytes]:
        return Path(self.path).open("rb", buffering=0)
