"""The files of a source that are no images, and what they suggest about it."""

import re
from collections import Counter, defaultdict

from data_prep import spelling
from data_prep.layout.pattern import Folder, folder_of
from data_prep.shard_job import TRAIN
from data_prep.sources.formats import unread_format
from data_prep.sources.source import Piece

_TABLE = re.compile(
    r".*\.([ct]sv|xlsx?)"
    r"|.*(label|metadata|class|annot|train|val|test|truth).*\.(txt|jsonl?|parquet)",
    re.IGNORECASE,
)
_MAX_NOTED = 50  # In each folder. More are annotations of single images.


class SideFiles:
    """A count of a source's files that are no images, and a sample of them."""

    def __init__(self) -> None:
        self._counts: Counter[Folder] = Counter()
        self._noted: list[Piece] = []

    def __len__(self) -> int:
        return self._counts.total()

    def add(self, piece: Piece) -> None:
        self._counts[folder := folder_of(piece)] += 1
        if self._counts[folder] <= (_MAX_NOTED if len(self._noted) < 100_000 else 1):
            self._noted.append(piece)

    @property
    def pieces(self) -> list[Piece]:
        return self._noted

    def unread_format(self) -> str | None:
        """A sentence on the commonest kind of file that may hold images and is not read."""
        by_kind = defaultdict(list)
        for piece in self._noted:
            if piece.name.lower().endswith(".parquet"):
                packed = f"{piece.name} is a parquet file in an archive. Unpack it first."
                by_kind["parquet"].append(piece.note or packed)
            elif sentence := unread_format(piece.name):
                by_kind[sentence.removeprefix(piece.name)].append(sentence)
        return max(by_kind.values(), key=len)[0] if by_kind else None

    def label_file(self, split: str | None = None) -> str | None:
        """The file that seems to hold the labels, of a split or of all, as --labels takes it."""
        tables = [
            piece.name
            for piece in self._noted
            if _TABLE.fullmatch(piece.name.rpartition("/")[2]) and self.is_rare(piece.name)
        ]
        names = {table.rpartition("/")[2] for table in tables}
        if not split and len(tables) > len(names) == 1:
            return f"*/{names.pop()}"
        if split or len(tables) > 1:
            tables = [table for table in tables if spelling.split_word(table) == (split or TRAIN)]
        return tables[0] if len(tables) == 1 else None

    def is_rare(self, path: str) -> bool:
        """Whether the file is one of only a few in its folder that are no images."""
        return self._counts[tuple(path.split("/")[:-1])] <= _MAX_NOTED
