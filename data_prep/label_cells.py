"""Tells a cell with several labels, such as `red round`, from one like `red fox`."""

import ast
import re
from collections.abc import Collection

from data_prep.webdatasets import hot_places, is_multi_hot
from vitscale.console import log
from vitscale.errors import some

NO_SEPARATOR = "none"
_KAGGLE_BOXES = re.compile(r"(n\d{8})( \d+){4}.*")  # LOC_val_solution.csv: the class, then boxes.


def split_cells(
    cells: Collection[str], classes: Collection[str], separator: str | None, title: str
) -> dict[str, tuple[str, ...]]:
    """The labels in each cell. `classes` are those that are known, and are never cut."""
    lists = {cell: found for cell in cells if (found := _literal_list(cell)) is not None}
    if is_multi_hot(list(lists.values())):
        lists = {cell: list(hot_places(values)) for cell, values in lists.items()}
    plain = {cell: _KAGGLE_BOXES.sub(r"\1", cell) for cell in cells if cell not in lists}
    known = set(classes)
    if separator is None:
        separator = _evident_separator(set(plain.values()) - known, known, title)
    labels = {cell: tuple(map(str, values)) for cell, values in lists.items()}
    for cell, text in plain.items():
        is_whole = separator == NO_SEPARATOR or text in known
        labels[cell] = (text,) if is_whole else _parts(text, separator)
    return labels


def _evident_separator(cells: set[str], known: set[str], title: str) -> str:
    for separator in "|;, ":
        cut = {cell: _parts(cell, separator) for cell in sorted(cells) if separator in cell}
        if not cut:
            continue
        parts = {part for each in cut.values() for part in each}
        if separator == "|" or parts <= known or all(map(str.isdecimal, parts)):
            return separator
        alone = (cells | known) - cut.keys()
        option = f"--label-separator '{separator}'"
        if 2 * sum(alone.issuperset(each) for each in cut.values()) > len(cut):
            log.warning(
                "Cells of %s such as %s are read as several labels. Add %s if that is right, or "
                "--label-separator none if not.",
                *(title, some(map(repr, cut), 2), option),
            )
            return separator
        # Names share a word now and then. Lists use the same few again and again.
        uses = sum(map(len, cut.values()))
        if separator == ";" or uses >= (2.5 if separator == " " else 1.5) * len(parts):
            log.warning(
                "Cells of %s such as %s are each read as one label. Add %s if they are several, "
                "or --label-separator none if not.",
                *(title, some(map(repr, cut), 2), option),
            )
            break
    return NO_SEPARATOR


def _parts(cell: str, separator: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, cell.split(separator))))


def _literal_list(cell: str) -> list[object] | None:
    """As JSON, pandas and NumPy write a list into a cell."""
    if not (cell.startswith("[") and cell.endswith("]")) or len(cell) > 100_000:
        return None
    if re.fullmatch(r"\[[\d\s.,]*\]", cell):
        return (
            [int(number) for number in re.findall(r"(\d+)(?:\.0*)?", cell)]
            if not re.search(r"\.\d*[1-9]", cell)
            else None
        )
    try:
        text = re.sub(r"'\s+'", "', '", cell) if "," not in cell else cell
        values = ast.literal_eval(
            re.sub(r"(?<=[\[ ])(true|false)(?=[,\]])", lambda m: m[0].title(), text)
        )
    except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        return None
    return values if isinstance(values, list) else None
