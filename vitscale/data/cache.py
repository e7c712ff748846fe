"""A size-capped copy of remote shards on a node's disk, shared by the node's ranks.

A cached shard is a sparse file, filled in at the same offsets as ranges are fetched. Whether a
sample is there is told by its checksum, so processes need no locks, and a torn write is a miss.

Every epoch reads everything once in a new order, so no eviction policy could beat keeping a
fixed set. The set is the first shards that fit, which also enforces the cap without counting.
"""

import hashlib
import itertools
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vitscale.data.manifest import Shard
from vitscale.errors import UserError, VitscaleError
from vitscale.storage.locations import Location


class ShardCache:
    """A node's cache of the first shards that fit within `limit` bytes."""

    def __init__(self, root: Location, shards: Sequence[Shard], folder: str, limit: int) -> None:
        self._root, self._folder = root, Path(folder).expanduser().absolute() / "vitscale-shards"
        totals = itertools.accumulate(shard.bytes + shard.index_bytes for shard in shards)
        fitting = {
            s.sha256: total for s, total in zip(shards, totals, strict=True) if total <= limit
        }
        self._held, self._spare = set(fitting), limit - max(fitting.values(), default=0)
        self.held_share = (limit - self._spare) / sum(s.bytes + s.index_bytes for s in shards)

    def holds(self, shard: Shard) -> bool:
        return shard.sha256 in self._held

    def make_room(self) -> None:
        """Delete what other jobs cached, oldest first, as far as this job's shards need."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            others = {
                file: file.stat()
                for file in self._folder.iterdir()
                if re.fullmatch(r"[0-9a-f]{64}", file.stem) and file.stem not in self._held
            }
            used = 0
            for file in sorted(others, key=lambda file: -others[file].st_mtime):
                used += 512 * others[file].st_blocks
                if used > self._spare:
                    file.unlink(missing_ok=True)
        except OSError as error:
            raise UserError(f"Cannot use data.cache_dir: {error}") from None

    def index(self, shard: Shard) -> bytes:
        file = self._folder / f"{shard.sha256}.idx"
        with suppress(OSError):
            if hashlib.sha256(data := file.read_bytes()).hexdigest() == shard.index_sha256:
                return data
        data = shard.index_file(self._root).read()
        with suppress(VitscaleError):  # A full disk only makes the cache miss.
            Location.of(file).write(data)
        return data

    def read(self, shard: Shard, start: int, end: int) -> bytes:
        """What the cache has of a range. The rest comes back as zeros, or not at all."""
        with suppress(OSError), (self._folder / f"{shard.sha256}.tar").open("rb") as file:
            return os.pread(file.fileno(), end - start, start)
        return b""

    def fetch(self, shard: Shard, start: int, end: int) -> bytes:
        """Read a range from the dataset, and keep it."""
        data = shard.tar(self._root).read(start, end)
        with suppress(OSError):
            file = os.open(self._folder / f"{shard.sha256}.tar", os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                os.pwrite(file, data, start)
            finally:
                os.close(file)
        return data
