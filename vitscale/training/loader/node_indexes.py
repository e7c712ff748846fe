"""Reads a job's indexes from storage once, and gives each node one copy of them."""

import itertools
import os
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from vitscale.data.index_store import HeldIndexes, read_index
from vitscale.data.manifest import Shard
from vitscale.distributed.group import Group
from vitscale.errors import VitscaleError
from vitscale.training.job import Job

_SHARDS_A_ROUND = 512  # Which the ranks fetch between them, and then pass to each other.
_PARALLEL_REQUESTS = 32


@contextmanager
def held_indexes(job: Job, group: Group) -> Iterator[HeldIndexes]:
    """Keeps the job's indexes in one file on each node.

    Collective. The file loses its name at once, so it cannot outlive a killed job.
    """
    world = group.world
    shards = list({shard.index_sha256: shard for shard in job.sampling.shards}.values())
    starts = itertools.accumulate((shard.index_bytes for shard in shards), initial=0)
    offsets = dict(zip((shard.index_sha256 for shard in shards), starts, strict=False))
    token = group.on_leader(lambda: uuid.uuid4().hex)
    path = Path(tempfile.gettempdir(), f"vitscale-indexes-{token}-{socket.gethostname()}")
    read = partial(read_index, job.dataset.root, cache=job.sampling.cache)

    with ExitStack() as stack:
        files: list[IO[bytes]] = []
        try:
            group.on_each_rank(
                _on_disk(lambda: files.append(stack.enter_context(_open_shared(path))))
            )
        finally:
            path.unlink(missing_ok=True)
        (file,) = files

        def fetch(mine: list[Shard]) -> dict[str, bytes]:
            with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
                return dict(zip((s.index_sha256 for s in mine), pool.map(read, mine), strict=True))

        def store(parts: list[dict[str, bytes]]) -> None:
            for part in parts if file.writable() else ():
                for checksum, data in part.items():
                    file.seek(offsets[checksum])
                    file.write(data)
            file.flush()

        for first in range(0, len(shards), _SHARDS_A_ROUND):
            mine = shards[first : first + _SHARDS_A_ROUND][world.rank :: world.size]
            group.on_each_rank(_on_disk(partial(store, group.on_each_rank(partial(fetch, mine)))))
        yield HeldIndexes(f"/proc/{os.getpid()}/fd/{file.fileno()}", offsets)


def _open_shared(path: Path) -> IO[bytes]:
    """Opens the node's file. The first rank to come writes it, and the others only read."""
    try:
        return path.open("xb")
    except FileExistsError:
        return path.open("rb")


def _on_disk(action: Callable[[], None]) -> Callable[[], None]:
    def guarded() -> None:
        try:
            action()
        except OSError as error:
            raise VitscaleError(
                f"Cannot keep the dataset's indexes in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a local folder that has room."
            ) from None

    return guarded
