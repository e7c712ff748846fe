"""Turns a table of any common shape into rows of a file and its labels."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from data_prep.spelling import split_spellings, split_word
from vitscale.console import counted, log
from vitscale.data.class_list import class_name
from vitscale.data.images import IMAGE_NAME
from vitscale.errors import UserError, first_few

FILE_HEADINGS = (
    *("filename", "filepath", "file", "path", "imagepath", "imagename", "image", "img"),
    *("imageid", "name", "id"),
)
LABEL_HEADINGS = (
    *("label", "labels", "class", "classname", "category", "synset", "wnid", "target"),
    *("classes", "labelname", "categoryname", "tags", "classid", "categoryid", "labelid"),
)
_SPLIT_HEADINGS = ("split", "partition", "subset", "set", "dataset", "usage", "phase", "fold")
_FLAG_HEADINGS = {
    "istrain": ("test", "train"),
    "istraining": ("test", "train"),
    "istrainingimage": ("test", "train"),
    "isval": ("train", "val"),
    "isvalid": ("train", "val"),
    "istest": ("train", "test"),
}
_FLAG_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "false", "no", "n", ""), False),
}
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?")
_TITLE_ROWS, _SAMPLED_ROWS = 10, 20_000


class Row(NamedTuple):
    path: str
    # A cell that may hold several labels, or separate ones, or None in a list of files.
    labels: str | tuple[str, ...] | None
    split: str | None = None  # As the table spells it.
    scope: str = ""  # The folder of the source that the file must be in.


def plain_heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def file_key(path: str) -> str:
    """What a table's cell and the file that it names have in common."""
    name = class_name(path).replace("\\", "/").rpartition("/")[2].casefold()
    return name.rpartition(".")[0] if IMAGE_NAME.fullmatch(name) else name


def _flag(cell: str) -> bool | None:
    """What a cell of a one-hot table says, or None if it is no such cell. -1 is a no."""
    if (flag := _FLAG_WORDS.get(cell.lower())) is not None:
        return flag
    try:
        return {1.0: True, 0.0: False, -1.0: False}.get(float(cell.replace(",", ".")))
    except ValueError:
        return None


class Table:
    """`images` has the `file_key` of each image of the source. They tell the column of files."""

    def __init__(
        self, title: str, rows: list[list[str]], images: Collection[str], separator: str = ","
    ) -> None:
        self._title, self._images, self._separator = title, images, separator
        self._headings: list[str] = []
        self._rows = [
            row for row in rows if not row[0].startswith("#") or self._names_image(row[0])
        ]
        self._file = self._find_headings(rows)
        width = Counter(map(len, self._rows[:_SAMPLED_ROWS])).most_common(1)
        self._width = len(self._headings) or (width[0][0] if width else 0)
        sample = self._rows[:: 1 + len(self._rows) // _SAMPLED_ROWS]
        self._sample = [r for r in sample if self._names_image(self._cell(r, self._file))] or sample

    def rows(self, columns: Sequence[str] = ()) -> list[Row]:
        """`columns` are those of --label-column."""
        rows = [row for row in self._rows if self._cell(row, self._file)]
        chosen = [self._column(name) for name in columns]
        place, splits = self._splits(rows, chosen)
        others = [
            n for n in range(self._width) if n not in (self._file, place) and self._has_data(n)
        ]
        labels: Sequence[str | tuple[str, ...] | None]
        if not (chosen or self._headings) and place is None and self._is_ragged(rows):
            tails = ([cell for cell in row[self._file + 1 :] if cell] for row in rows)
            labels = [" ".join(t) if self._separator == " " else tuple(t) for t in tails]
        elif not (chosen := chosen or self._label_columns(others)):
            labels = [None] * len(rows)
        elif len(chosen) == 1:
            labels = [self._cell(row, chosen[0]) for row in rows]
        elif all(map(self._is_binary, chosen)) and self._headings:
            labels = [
                tuple(self._headings[n] for n in chosen if self._says_yes(row, n)) for row in rows
            ]
            if blank := labels.count(()):
                log.warning(
                    "%s has no class for %s, which will be left out. To keep them, add a column "
                    "for a class such as none.",
                    *(self._title, counted(blank, "file")),
                )
        else:
            labels = [tuple(filter(None, (self._cell(row, n) for n in chosen))) for row in rows]
        cells = zip(rows, labels, splits, strict=True)
        return [Row(row[self._file], x, split) for row, x, split in cells if x or x is None]

    def _find_headings(self, rows: list[list[str]]) -> int:
        """Drop the title and the headings from the rows, and return the column of files."""
        sample = self._rows[:: 1 + len(self._rows) // _SAMPLED_ROWS]
        scores = [self._score(sample, n) for n in range(max(map(len, sample), default=1))]
        best = max(range(len(scores)), key=scores.__getitem__)
        for number, row in enumerate(rows[:_TITLE_ROWS]):
            plain = list(map(plain_heading, row))
            named = [plain.index(word) for word in FILE_HEADINGS if word in plain]
            is_wide = sum(map(bool, row)) > 1 or len(scores) == 1
            if row[0].startswith("#") and len(row) != len(scores):
                continue  # A comment.
            if (
                is_wide
                and (named or set(plain) & set(LABEL_HEADINGS))
                and self._may_head(row, best)
            ):
                self._headings, self._rows = [c.lstrip("# ") for c in row], rows[number + 1 :]
                if self._lacks_first_heading(row, best):
                    self._headings.insert(0, "")
                    return 0
                fitting = [n for n in named if n < len(scores) and any(scores[n])]
                return (fitting or ([best] if any(scores[best]) else named or [best]))[0]
        top = self._rows[:_TITLE_ROWS]
        first = next(
            (n for n, row in enumerate(top) if self._names_image(self._cell(row, best))), 0
        )
        if first and self._may_head(row := top[first - 1], best):
            self._rows = self._rows[first:]
            is_title = sum(map(bool, row)) < sum(map(bool, self._rows[0])) - 1 or not any(row[1:])
            self._headings = [] if is_title else [""] * self._lacks_first_heading(row, best) + row
        return best

    def _lacks_first_heading(self, headings: list[str], file_column: int) -> bool:
        """R and CelebA write none above the names of the rows."""
        widths = {len(row) for row in self._rows[:_TITLE_ROWS] if row[-1]}
        is_named = plain_heading(headings[0]) in FILE_HEADINGS
        return file_column == 0 and not is_named and widths == {len(headings) + 1}

    def _score(self, sample: list[list[str]], column: int) -> tuple[bool, int]:
        cells = {self._cell(row, column) for row in sample}
        has_extensions = 2 * sum(bool(IMAGE_NAME.fullmatch(cell)) for cell in cells) >= len(cells)
        count = sum(map(self._names_image, cells))
        return has_extensions and bool(count or not self._images), count

    def _may_head(self, row: list[str], column: int) -> bool:
        cell = self._cell(row, column)
        return not (self._names_image(cell) or IMAGE_NAME.fullmatch(cell) or re.search(r"\d", cell))

    def _names_image(self, cell: str) -> bool:
        return file_key(cell) in self._images

    def _label_columns(self, others: list[int]) -> list[int]:
        plain = list(map(plain_heading, self._headings))
        if named := [
            plain.index(w) for w in LABEL_HEADINGS if w in plain and plain.index(w) != self._file
        ]:
            return named[:1]
        others = [n for n in others if n > self._file or not self._counts_rows(n, others)]
        if len(others) < 2:
            return others
        binary = [n for n in others if self._is_binary(n)]
        if self._headings and len(binary) > 1 and 2 * len(binary) > len(others):
            if rest := [self._headings[n] for n in others if n not in binary]:
                log.warning(
                    "%s is read as having a column for each class, without %s. If that is wrong, "
                    "name the labels' column with --label-column.",
                    *(self._title, first_few(rest)),
                )
            return binary
        words = [n for n in others if not all(map(_NUMBER.fullmatch, filter(None, self._cells(n))))]
        # After a space, a number may as well be a part of the name, as in Boeing 707.
        may_go_on = self._separator == " " and words == others[-2:-1]
        if not self._headings and len(words) == 1 and not may_go_on:
            return words
        if not self._headings and len(words) < 2 and len(binary) < len(others):
            log.warning(
                "%s has several columns, and column %d is taken for the labels. Name that or "
                "another with --label-column.",
                *(self._title, (words or others)[0] + 1),
            )
            return (words or others)[:1]
        shown = first_few(self._headings or self._rows[len(self._rows) // 2], 12)
        raise UserError(
            f"It is unclear which column of {self._title} holds the labels: {shown}.\n"
            "Name it with --label-column, by its heading or its number. A table with a column "
            "for each class needs their names as headings."
        )

    def _splits(
        self, rows: list[list[str]], chosen: list[int]
    ) -> tuple[int | None, Sequence[str | None]]:
        """The column that puts the files into splits, if there is one, and each row's split."""
        for column, heading in enumerate(map(plain_heading, self._headings)):
            if heading in _FLAG_HEADINGS and self._is_binary(column):
                flags = (self._says_yes(row, column) for row in rows)
                return column, [_FLAG_HEADINGS[heading][flag] for flag in flags]
            if heading in _SPLIT_HEADINGS and column != self._file:
                cells = [self._cell(row, column).lower() for row in rows]
                if any(map(split_word, set(cells))):
                    return column, [cell or None for cell in cells]
                if heading in _SPLIT_HEADINGS[:2] and len(set(cells)) > 1:
                    log.warning(
                        "The column %s of %s is ignored, as it says %s and not train, val or test.",
                        *(self._headings[column], self._title, first_few(sorted(set(cells)))),
                    )
        for column in sorted(set(range(self._width)) - {self._file, *chosen}):
            words = set(self._cells(column)) - {""}
            is_label = plain_heading(self._cell(self._headings, column)) in LABEL_HEADINGS
            if 1 < len(words) < 10 and len(split_spellings(words)) == len(words) and not is_label:
                return column, [self._cell(row, column).lower() or None for row in rows]
        return None, [None] * len(rows)

    def _column(self, name: str) -> int:
        plain = list(map(plain_heading, self._headings))
        if name in self._headings:
            return self._headings.index(name)
        if plain_heading(name) in plain:
            return plain.index(plain_heading(name))
        if name.isdecimal() and 0 < int(name) <= self._width:
            return int(name) - 1
        known = first_few(self._headings, 12) or f"numbered from 1 to {self._width}"
        raise UserError(f"{self._title} has no column {name}. Its columns are {known}.")

    def _is_ragged(self, rows: list[list[str]]) -> bool:
        """Whether each file is followed by its labels, or its label's words, however many."""
        named = (row for row in rows if self._names_image(row[self._file]))
        return self._file == 0 and len({sum(map(bool, row)) for row in named} - {1}) > 1

    def _counts_rows(self, column: int, others: list[int]) -> bool:
        """As the index does that pandas writes."""
        cells = self._cells(column)
        return len(others) > 1 and all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)

    def _has_data(self, column: int) -> bool:
        return any(self._cells(column)) or bool(self._cell(self._headings, column))

    def _is_binary(self, column: int) -> bool:
        """A few slips do not change what a column is, and `_says_yes` reports them."""
        cells = self._cells(column)
        return sum(_flag(cell) is not None for cell in cells) >= 0.8 * len(cells)

    def _says_yes(self, row: list[str], column: int) -> bool:
        if (flag := _flag(cell := self._cell(row, column))) is None:
            raise UserError(
                f"{self._title} has {cell!r} for {row[self._file]} under {self._headings[column]}, "
                "where 0 or 1 belongs. Correct it, or name the labels' columns with --label-column."
            )
        return flag

    def _cells(self, column: int) -> list[str]:
        return [self._cell(row, column) for row in self._sample]

    @staticmethod
    def _cell(row: list[str], column: int) -> str:
        return row[column] if column < len(row) else ""
