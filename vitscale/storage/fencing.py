"""Fenced writes, for `shard`, `predict` and `embed`: a superseded job writes nothing more.

A job that was suspended may wake at any point, after a later one has taken over its work. So it
checks its right to write before each file, and on a disk again just before the file appears.
"""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from vitscale.storage.locations import Location, MissingFileError, partial_name


@dataclass(frozen=True)
class FencingToken:
    """The right to write. It belongs to the job that last put its value into the file."""

    file: Location
    value: str = field(default_factory=lambda: uuid.uuid4().hex)

    def take(self) -> None:
        self.file.write(self.value.encode())

    def is_held(self) -> bool:
        try:
            return self.file.read() == self.value.encode()
        except MissingFileError:
            return False


@dataclass(frozen=True, repr=False)
class Fenced(Location):
    """A file or folder in which each write calls `check`, which raises if the right is lost."""

    check: Callable[[], object]

    def __truediv__(self, name: str) -> Location:
        return Fenced(f"{self.url}/{name}", self.check)

    def write(self, data: bytes | bytearray) -> None:
        self.check()
        if not self.is_local:
            super().write(data)
            return
        partial = self.parent / partial_name()
        try:
            partial.write(data)
            self.check()
            self.take(Path(partial.url))
        except MissingFileError:
            self.check()  # The job that took over may have deleted the partial file.
            raise
        finally:
            Path(partial.url).unlink(missing_ok=True)
