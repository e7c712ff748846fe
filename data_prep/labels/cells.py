"""Tells a cell with several labels, such as `red round`, from one like `red fox`."""

import ast
import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Literal, NamedTuple

from data_prep.ambiguity import Readings
from data_prep.sources.webdatasets import hot_places, is_multi_hot
from vitscale.console import log
from vitscale.errors import first_few

NO_SEPARATOR = "none"
_FEW_WORDS = 60
_MAX_LIST_LENGTH = 1_000_000
_KAGGLE_BOXES = re.compile(r"(n\d{8})( \d+){4}.*")  # LOC_val_solution.csv: the class, then boxes.


def split_cells(
    cells: Collection[str], classes: Collection[str], separator: str | None, title: str
) -> dict[str, tuple[str, ...]]:
    """The labels in each cell. `classes` are those that are known, and are never cut."""
    lists = {cell: found for cell in cells if (found := _literal_list(cell)) is not None}
    if is_multi_hot(list(lists.values())):
        lists = {cell: list(hot_places(values) or ()) for cell, values in lists.items()}
    plain = {cell: _KAGGLE_BOXES.sub(r"\1", cell) for cell in cells if cell not in lists}
    known = set(classes)
    if separator is None:
        separator = _evident_separator(set(plain.values()) - known, known, title)
    labels = {cell: tuple(map(str, values)) for cell, values in lists.items()}
    for cell, text in plain.items():
        labels[cell] = (text,) if text in known else cut_cell(text, separator)
    return labels


class Separator(NamedTuple):
    separator: str
    is_evident: bool
    cells: list[str]  # Those that have it.


def find_separator(cells: set[str], known: set[str]) -> Separator | None:
    separator, evidence, cut = _find_separator(cells, known)
    return Separator(separator, evidence == "sure", cut) if cut else None


def separator_readings(separator: str) -> Readings:
    return {
        "If they hold several labels": {"label_separator": separator},
        "If each is one label": {"label_separator": NO_SEPARATOR},
    }


def _evident_separator(cells: set[str], known: set[str], title: str) -> str:
    separator, evidence, cut = _find_separator(cells, known)
    if cut and evidence != "sure":
        _warn(title, cut, separator, is_cut=evidence == "likely")
    return NO_SEPARATOR if evidence == "possible" else separator


def _find_separator(
    cells: set[str], known: set[str]
) -> tuple[str, Literal["sure", "likely", "possible"], list[str]]:
    """With the strength of the evidence for it, and the cells that have it."""
    for separator in "|;, ":
        cut = {cell: cut_cell(cell, separator) for cell in sorted(cells) if separator in cell}
        if not cut:
            continue
        parts = {part for each in cut.values() for part in each}
        if separator == "|" or parts <= known or all(map(str.isdecimal, parts)):
            return separator, "sure", list(cut)
        alone = (cells | known) - cut.keys()
        if 2 * sum(alone.issuperset(each) for each in cut.values()) > len(cut):
            return separator, "likely", list(cut)
        # Names share words too, but in a fixed form. Lists have any number of the same few.
        sizes = list(map(len, cut.values()))
        are_reused = len(cut) > len(parts) or 1.5 * len(parts) <= sum(sizes) <= _FEW_WORDS
        if separator == ";" or (are_reused and (len(set(sizes)) > 1 or parts & alone)):
            return separator, "possible", list(cut)
    return NO_SEPARATOR, "sure", []


def _warn(title: str, cells: list[str], separator: str, is_cut: bool) -> None:
    log.warning(
        "Cells of %s such as %s are each read as %s. Add --label-separator '%s' if they hold "
        "several, or --label-separator none if not.",
        *(
            title,
            first_few(map(repr, cells), 2),
            "several labels" if is_cut else "one label",
            separator,
        ),
    )


def cut_cell(cell: str, separator: str | None) -> tuple[str, ...]:
    if separator in (None, NO_SEPARATOR):
        return (cell,)
    return tuple(filter(None, map(str.strip, cell.split(separator))))


def _literal_list(cell: str) -> list[object] | None:
    """As JSON, pandas and NumPy write a list into a cell. NumPy puts no commas in it."""
    if not (cell.startswith("[") and cell.endswith("]")) or len(cell) > _MAX_LIST_LENGTH:
        return None
    text = cell if "," in cell else re.sub(r"(?<=['\d.])\s+(?=['\d])", ", ", cell)
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            if isinstance(values := parse(cell if parse is json.loads else text), list):
                return [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]
    return None
