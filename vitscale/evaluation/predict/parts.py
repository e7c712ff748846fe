"""Divides the images into parts. Each is named by a hash of what it holds, and labelled once.

A part ends at a name with a certain hash. A file that is added or changed between two attempts
therefore alters its own part, and seldom another.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vitscale.errors import DamagedFileError
from vitscale.evaluation.parts import PartWriter
from vitscale.evaluation.predict.inputs import Entry
from vitscale.evaluation.predict.predictor import Prediction
from vitscale.storage.locations import Location

LEAST, MEAN, MOST = 512, 1024, 1536  # A part's images.


class Part(NamedTuple):
    """Consecutive images that are labelled and stored together."""

    name: str
    size: int
    left: int  # The images that are still to be labelled.
    is_stamped: bool  # Whether a change to any of them would change its name.


def divided(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    part: list[Entry] = []
    for entry in entries:
        part.append(entry)
        ends = zlib.crc32(entry.name.encode(errors="surrogatepass")) % (MEAN - LEAST) == 0
        if len(part) == MOST or (ends and len(part) >= LEAST):
            yield part
            part = []
    if part:
        yield part


@dataclass(frozen=True)
class PartStore:
    """Stores a part's entries, and then its predictions. Each is one file, written in one step."""

    folder: Location

    def planned(
        self, entries: Iterable[Entry], settings: str, writer: PartWriter
    ) -> Iterator[Part]:
        present = self.folder.entries()
        for each in divided(entries):
            listed = json.dumps(each).encode()
            name = hashlib.sha256(settings.encode() + listed).hexdigest()[:24]
            part = Part(name, len(each), len(each), all(entry.stamp for entry in each))
            if f"{name}.files" not in present:
                writer.write(self.folder / f"{name}.files", listed)
            if f"{name}.labels" in present:
                part = part._replace(left=part.size - len(self.reusable(part, each)))
            yield part

    def reusable(self, part: Part, entries: Sequence[Entry]) -> dict[int, Prediction]:
        """The stored predictions that are still valid, by row.

        A failure is no result, and a file with no stamp may have changed unseen.
        """
        if not self.labels(part).exists():
            return {}
        pairs = enumerate(zip(entries, self.predictions(part), strict=True))
        return {row: found for row, (entry, found) in pairs if entry.stamp and not found.error}

    def entries(self, part: Part) -> list[Entry]:
        return [Entry(*each) for each in self._read(f"{part.name}.files")]

    def labels(self, part: Part) -> Location:
        return self.folder / f"{part.name}.labels"

    def predictions(self, part: Part) -> list[Prediction]:
        return [Prediction(*each) for each in self._read(f"{part.name}.labels")]

    def keep_only(self, parts: Sequence[Part]) -> None:
        names = {part.name for part in parts}
        for name in self.folder.entries():
            if name.partition(".")[0] not in names:
                (self.folder / name).remove()

    def _read(self, name: str) -> list[list]:
        try:
            return json.loads((self.folder / name).read())
        except ValueError:
            (self.folder / name).remove()
            raise DamagedFileError(
                f"{self.folder / name} was damaged. Run the command again to make it anew."
            ) from None
