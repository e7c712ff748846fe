"""Keeps the text of the files in a source that may say which images are held out."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from data_prep.spelling import is_image_folder, split_word, words_of
from vitscale.data.images import MAX_BYTES
from vitscale.errors import UserError
from vitscale.storage.locations import Location

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_LIST_SUFFIXES = (*_TABLE_SUFFIXES, ".txt", ".lst", ".list", ".json", ".mat")
_LIST_FOLDERS = ("meta", "annotations", "labels", "splits", "lists")
_MAX_FILES, _MAX_IN_A_FOLDER = 200, 30  # More are annotations of single images.
_KEPT_BYTES = 100_000


class SideTexts:
    """The text of a source's files that may list splits."""

    def __init__(self) -> None:
        self.texts: dict[str, str | None] = {}  # By path. None for a file that is no text.
        self._counts: Counter[str] = Counter()

    def add(self, path: str, size: int, content: Callable[[], IO[bytes]]) -> None:
        """Keep a file's start and end, which show each split of a table that is sorted."""
        if not path.lower().endswith(_LIST_SUFFIXES) or len(self.texts) >= _MAX_FILES:
            return
        folder, _, name = path.rpartition("/")
        has_room = self._counts[folder] < _MAX_IN_A_FOLDER and 0 < size <= MAX_BYTES
        if has_room and _may_list_splits(name, is_at_top=not folder):
            self._counts[folder] += 1
            file = content()
            data = file.read(_KEPT_BYTES)
            file.seek(max(len(data), size - _KEPT_BYTES))
            data += file.read(_KEPT_BYTES)
            self.texts[path] = None if b"\0" in data[:200] else data.decode(errors="replace")

    def add_beside(self, source: Location) -> None:
        """Add the files beside the source.

        Many datasets keep all images in a folder called images, and their lists beside it.
        """
        if source.is_local and is_image_folder(source.name):
            with suppress(UserError):  # The folder above may be someone else's.
                self._add_folder(source.parent)
            for folder in filter(Location.is_folder, (source.parent / n for n in _LIST_FOLDERS)):
                self._add_folder(folder)

    def _add_folder(self, folder: Location) -> None:
        for name, size in folder.entries().items():
            self.add(str(folder / name), size or 0, (folder / name).open)


def _may_list_splits(name: str, is_at_top: bool) -> bool:
    """Whether a file may list splits, going by its name.

    A table may have a column of splits. So may JSON, unless it lies among the images.
    """
    words = words_of(name)
    is_named = any(split_word(word) or word.startswith(("split", "partition")) for word in words)
    suffixes = (*_TABLE_SUFFIXES, ".json") if is_at_top else _TABLE_SUFFIXES
    return is_named or name.lower().endswith(suffixes)
