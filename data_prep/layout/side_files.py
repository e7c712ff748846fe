"""The files of a source that are no images, and what they suggest about it."""

import re
import shlex
from collections import Counter, defaultdict

from data_prep import spelling
from data_prep.layout.pattern import Folder, folder_of
from data_prep.shard_job import TRAIN
from data_prep.sources.formats import unread_format
from data_prep.sources.source import Piece
from vitscale.storage.locations import Location

_TABLE = re.compile(
    r".*\.[ct]sv|.*(label|metadata|class|annot|train|val|test|truth).*\.(txt|jsonl?|parquet)",
    re.IGNORECASE,
)
_LIST_FOLDERS = ("meta", "annotations", "labels", "splits", "lists")
_HELD_OUT_WORDS = {"test", "testing", "val", "valid", "validation"}
_MAX_NOTED = 50  # In each folder. More are annotations of single images.


class SideFiles:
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
    def paths(self) -> list[str]:
        return [piece.name for piece in self._noted]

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
        """The one that seems to hold the labels, of a split or of all, as --labels takes it."""
        tables = [
            piece.name
            for piece in self._noted
            if _TABLE.fullmatch(piece.name.rpartition("/")[2])
            and self._counts[folder_of(piece)] <= _MAX_NOTED
        ]
        names = {table.rpartition("/")[2] for table in tables}
        if not split and len(tables) > len(names) == 1:
            return shlex.quote(f"*/{names.pop()}")
        if split or len(tables) > 1:
            tables = [table for table in tables if spelling.split_word(table) == (split or TRAIN)]
        return shlex.quote(tables[0]) if len(tables) == 1 else None

    def held_out_lists(self, source: Location) -> list[str]:
        """Many datasets keep all images in one folder, and list the held-out ones beside it."""
        paths = [p.name for p in self._noted if self._counts[folder_of(p)] <= _MAX_NOTED]
        if source.is_local and spelling.is_image_folder(source.name):
            beside = (source.parent / name for name in _LIST_FOLDERS)
            paths += [str(f / name) for f in beside if f.is_folder() for name in f.entries()]
        return [
            path
            for path in paths
            if path.endswith((".txt", ".csv", ".json", ".mat"))
            and _HELD_OUT_WORDS.intersection(spelling.words_of(path.rpartition("/")[2]))
        ]
