"""Writes predictions as CSV, JSON Lines or parquet, with one row for each image."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vitscale.errors import UserError

if TYPE_CHECKING:
    from vitscale.evaluation.predict.predictor import Prediction

Row = list[Any]
Writer = Callable[[Path, list[str], Iterator[Row]], None]

LABEL_SEPARATOR = "|"
_ROW_GROUP = 8192
_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    "|nov(ember)?|dec(ember)?)"
)
# A spreadsheet runs a formula, and turns 007 into 7, 1e3 into 1000, and 3-9 or SEPT2 into a date.
_CHANGED_BY_SPREADSHEETS = re.compile(
    r"\s*[=+\-@#'\uff1d\uff0b\uff0d\uff20]|[\t\r\n]"
    r"|(?!(0|[1-9]\d{0,10})\Z)[\s.$€£¥(]*\d[\d\s.,:/%€)-]*(e[+-]?\d+|[ap]m)?\Z"
    rf"|(true|false|(?=.*\d)[\d ./-]*{_MONTH}[\d ,./-]*)\Z",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Columns:
    """The columns of a table of predictions: their names, and each prediction's row."""

    classes: Sequence[str]
    top: int
    has_labels: bool  # All the classes that reach a threshold.

    @property
    def names(self) -> list[str]:
        further = [f"_{n}" for n in range(2, self.top + 1)]
        guesses = [f"{name}{n}" for n in ("", *further) for name in ("label", "probability")]
        return ["file", *guesses, "labels"] if self.has_labels else ["file", *guesses]

    def row(self, found: Prediction) -> Row:
        row: Row = [as_utf8(found.name)]
        for output, probability in zip(
            found.outputs[: self.top], found.probabilities, strict=False
        ):
            row += self.classes[output], float(f"{probability:.7g}")  # All that fp32 holds.
        if self.has_labels:
            row.append([self.classes[output] for output in found.outputs[: found.passing]])
        return row


def as_utf8(text: str) -> str:
    """Spells out the bytes of a file name that are not UTF-8, as in caf\\xe9.jpg."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def as_text(cell: str) -> str:
    """The cell, with an apostrophe before it if a spreadsheet would otherwise change it."""
    return f"'{cell}" if _CHANGED_BY_SPREADSHEETS.match(cell) else cell


def write_csv(path: Path, names: list[str], rows: Iterator[Row]) -> None:
    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return value
        return as_text(value if isinstance(value, str) else LABEL_SEPARATOR.join(value))

    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(",".join(names) + "\n")
        # In quotes, a name stays whole in a spreadsheet that also splits at semicolons or tabs.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows(map(cell, row) for row in rows)


def write_json_lines(path: Path, names: list[str], rows: Iterator[Row]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows)


def write_parquet(path: Path, names: list[str], rows: Iterator[Row]) -> None:
    import pyarrow
    import pyarrow.parquet

    text = pyarrow.string()
    kinds = {"probability": pyarrow.float32(), "labels": pyarrow.list_(text)}
    schema = pyarrow.schema((name, kinds.get(name.partition("_")[0], text)) for name in names)
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while group := list(itertools.islice(rows, _ROW_GROUP)):
            writer.write_table(pyarrow.table(list(zip(*group, strict=True)), schema=schema))


_WRITERS: dict[str, Writer] = {
    "csv": write_csv,
    "jsonl": write_json_lines,
    "parquet": write_parquet,
}


def writer_for(name: str) -> Writer:
    stem, _, extension = name.rpartition(".")
    if not stem or extension.lower() not in _WRITERS:
        raise UserError(f"--out takes a file name that ends in .csv, .jsonl or .parquet: {name}")
    return _WRITERS[extension.lower()]


def write_unreadable(path: Path, predictions: Iterable[Prediction]) -> None:
    rows = ([as_utf8(each.name), as_utf8(each.error)] for each in predictions if each.error)
    write_csv(path, ["file", "error"], rows)
