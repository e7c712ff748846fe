"""Reads the small tables that users type or export: label files and class lists."""

import csv
import io
import json
import statistics
from collections import Counter

from vitscale.errors import UserError
from vitscale.storage.locations import Location

MAX_BYTES = 1_000_000_000
_SEPARATORS = "\t;,| "


def check_size(size: int, title: str) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{title} is too large for a table: the limit is 1 GB.")


def read_bytes(file: Location) -> bytes:
    check_size(size := file.size(), str(file))
    return file.read(0, size) if size else b""  # A pipe has no size, and so is not waited for.


def decode(data: bytes, title: str) -> str:
    """Decode UTF-8, or the UTF-16 that Excel calls Unicode Text."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise UserError(f"{title} is not UTF-8 text. Save it as CSV UTF-8.") from None


def read_text(file: Location) -> str:
    check_size(file.size(), str(file))
    return decode(file.read(), str(file))


def find_separator(text: str, title: str) -> str:
    """A table's separator: the one that gives the most even rows, or else comes first in them."""
    ranks = {}
    for separator in _SEPARATORS:
        rows = cut_rows(text[:100_000], separator, title)
        rows = [row for row in rows if not row[0].startswith("#")] or rows
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if 2 * widths.total() > len(rows):
            first_cell = statistics.median(len(row[0]) for row in rows)
            evenness = max(widths.values()) / len(rows)
            ranks[separator] = (separator == "\t", separator != " ", evenness, -first_cell)
    return max(ranks, key=ranks.__getitem__, default="\t")


def cut_rows(text: str, separator: str, title: str) -> list[list[str]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        rows = [cells for row in reader if any(cells := [cell.strip() for cell in row])]
    except csv.Error as error:
        raise UserError(f"{title}, line {reader.line_num}: {error}.") from None
    # A space at the end of a line begins no further cell.
    return [row[:-1] if separator == " " and not row[-1] else row for row in rows]
