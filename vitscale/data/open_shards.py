"""Keeps shards on a file system open, since on NFS or Lustre each `open` is a request."""

import os
import resource
import weakref
from contextlib import suppress
from typing import Any

from vitscale.storage.locations import Location

_MAX_OPEN_FILES = 1024


class OpenShards:
    """Reads ranges of shards through file descriptors that it keeps.

    The first files that are read stay open. As with the cache, recency would predict nothing.
    """

    def __init__(self) -> None:
        self._max_open = min(_MAX_OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)
        self._descriptors: dict[str, int] = {}
        weakref.finalize(self, _close_all, self._descriptors)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def read(self, file: Location, start: int, end: int) -> bytes:
        held = self._descriptors
        if file.is_local and (file.url in held or len(held) < self._max_open):
            with suppress(OSError):  # Location meets the same, and names it.
                if file.url not in held:
                    descriptor = os.open(file.url, os.O_RDONLY)
                    if held.setdefault(file.url, descriptor) != descriptor:  # Another thread won.
                        os.close(descriptor)
                if len(data := os.pread(held[file.url], end - start, start)) == end - start:
                    return data
        return file.read(start, end)


def _close_all(descriptors: dict[str, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
