"""Turns cells into labels, and tells one with several, such as `red round`, from `red fox`."""

import ast
import json
import re
import unicodedata
from contextlib import suppress
from typing import NamedTuple

from data_prep.ambiguity import AmbiguousError, Readings
from data_prep.labels.tables import Row
from data_prep.labels.values import NO_LABELS, SKIP, ValueMap, blank_readings, mapping, plain_number
from data_prep.shard_job import NONE, ShardJob
from data_prep.spelling import means_no_label
from vitscale.console import log
from vitscale.data.class_list import class_name
from vitscale.data.sources.webdatasets import MISSING, hot_places, is_multi_hot
from vitscale.errors import UserError, first_few

_FEW_WORDS = 60
_MAX_LIST_LENGTH = 1_000_000
_KAGGLE_BOXES = re.compile(r"(n\d{8})( \d+){4}.*")  # LOC_val_solution.csv: the class, then boxes.
_PERHAPS_MISSING = re.compile(r"NA|None|NONE|na|[Nn]\.[Aa]\.?|\\N|\?+|-+")


class Separator(NamedTuple):
    """A character that seems to stand between the labels in a cell."""

    separator: str
    is_evident: bool
    cells: list[str]  # Those that have it.


class Cells:
    """The labels in the cells of some tables. `classes` are the dataset's, if they are fixed."""

    def __init__(self, job: ShardJob, title: str, classes: list[str] | None) -> None:
        self._job, self._title, self._classes = job, title, classes or []
        self._known, self._stated = set(self._classes), ValueMap(job)

    def read(self, rows: list[Row]) -> list[Row]:
        """The rows with a tuple of class names, or None, in place of each cell."""
        files = {row.labels: row.path for row in reversed(rows) if isinstance(row.labels, str)}
        parts = self._split(files)
        found = {part: files[cell] for cell in parts for part in parts[cell]}
        meanings = self._meanings(found)
        labels: dict[str, tuple[str, ...] | None] = {}
        for cell, each in parts.items():
            meant = [meanings[part] for part in each]
            is_missing = SKIP in meant or (bool(meant) and not any(meant))
            labels[cell] = None if is_missing else tuple(x for x in meant if x and x != NO_LABELS)
        rows = [
            r._replace(labels=labels[r.labels]) if isinstance(r.labels, str) else r for r in rows
        ]
        is_multi_label = any(len(each or ()) > 1 for each in labels.values())
        if is_multi_label and "" in files and "" not in self._stated:
            raise AmbiguousError(
                self._job,
                f"{self._title} gives some images several labels, and an empty cell to others, "
                f"such as {files['']}.",
                blank_readings(self._job),
            )
        names = self._class_names({label for row in rows for label in row.labels or ()})
        return [r._replace(labels=r.labels and tuple(names[x] for x in r.labels)) for r in rows]

    def _split(self, files: dict[str, str]) -> dict[str, tuple[str, ...]]:
        """Cut each cell into its values. `files` has an image for each cell."""
        whole = {c for c in files if c in self._known or c in self._stated or MISSING.fullmatch(c)}
        lists = {c: each for c in files.keys() - whole if (each := _listed(c)) is not None}
        for cell, values in lists.items():
            if any(isinstance(value, list | dict) for value in values):
                raise UserError(
                    f"{self._title} has {cell[:100]} for {files[cell]}, which is no label and no "
                    "list of labels. Name another column with --label-column."
                )
        if is_multi_hot([values for values in lists.values() if values]):
            lists = {cell: list(hot_places(values) or ()) for cell, values in lists.items()}
        plain = {cell: _KAGGLE_BOXES.sub(r"\1", cell) for cell in files.keys() - lists - whole}
        separator = self._job.label_separator
        if separator is None and (found := find_separator(set(plain.values()), self._known)):
            if not found.is_evident:
                examples = (f"{files.get(c, 'one')} is {c!r}" for c in found.cells)
                evidence = f"The cells of {self._title} may hold several labels: "
                readings = separator_readings(found.separator)
                raise AmbiguousError(self._job, f"{evidence}{first_few(examples, 3)}.", readings)
            separator = found.separator
        return {
            **{cell: (cell,) for cell in whole},
            **{cell: tuple(map(str, values)) for cell, values in lists.items()},
            **{cell: cut_cell(text, separator) or ("",) for cell, text in plain.items()},
        }

    def _meanings(self, files: dict[str, str]) -> dict[str, str]:
        """The label that each value stands for, or "" if it is missing."""
        job, stated = self._job, self._stated
        unstated = sorted(v for v in files if v not in stated and v not in self._known)
        meanings = {v: "" if MISSING.fullmatch(v) else _tidy(v) for v in unstated}
        has_zero = any(plain_number(value) == "0" for value in files)
        for value, label in meanings.items():
            is_mark = _PERHAPS_MISSING.fullmatch(label) or (label == "-1" and has_zero)
            if is_mark or means_no_label(label):
                raise AmbiguousError(
                    job,
                    f"{self._title} has {value} for {files[value]}, which may mean no label.",
                    {
                        **mapping(job, "To leave such images out", {value: SKIP}),
                        **mapping(job, "If it is a class", {value: label}),
                    },
                )
            if any(unicodedata.category(letter) == "Cc" for letter in label):
                raise UserError(f"The label {label!r} in {self._title} has a control character.")
        seen = {_comparison_key(label): label for label in sorted(set(meanings.values()))}
        usual = {value: seen[_comparison_key(label)] for value, label in meanings.items()}
        variants = {value: usual[value] for value in meanings if usual[value] != meanings[value]}
        if variants:
            variant = min(variants)
            raise AmbiguousError(
                job,
                f"{self._title} has the labels {variant!r} and {variants[variant]!r}.",
                {
                    **mapping(job, "If they are one class", variants),
                    **mapping(
                        job, "If they are two", {value: meanings[value] for value in variants}
                    ),
                },
            )
        return {value: meanings.get(value, stated[value]) for value in files}

    def _class_names(self, labels: set[str]) -> dict[str, str]:
        """The class name for each label.

        Numbers that are not the names of classes are positions in the list, as in val.txt.
        """
        classes, numbers = self._classes, {int(label) for label in labels if label.isdecimal()}
        if not (classes and 2 * len(numbers) > len(labels)) or self._known & labels:
            return {label: class_name(label) for label in labels}
        if min(numbers) != 0 or max(numbers) >= len(classes):
            raise UserError(
                f"The labels in {self._title} are the numbers {min(numbers)} to {max(numbers)}, "
                f"and the dataset has {len(classes)} classes. Number them from 0, or write their "
                "names."
            )
        log.info("Reading the numbers in %s as classes: 0 is %s.", self._title, classes[0])
        return {x: classes[int(x)] if x.isdecimal() else x for x in labels}


def find_separator(cells: set[str], known: set[str]) -> Separator | None:
    """The separator that seems to stand between labels. `known` are the names of classes."""
    for separator in "|;, ":
        cut = {cell: cut_cell(cell, separator) for cell in sorted(cells) if separator in cell}
        if not cut:
            continue
        parts = {part for each in cut.values() for part in each}
        sizes = list(map(len, cut.values()))
        are_numbers = all(map(str.isdecimal, parts))
        may_be_fractions = are_numbers and separator == "," and set(sizes) == {2}
        if separator == "|" or parts <= known or are_numbers:
            return Separator(separator, not may_be_fractions, list(cut))
        alone = (cells | known) - cut.keys()
        if 2 * sum(alone.issuperset(each) for each in cut.values()) > len(cut):
            return Separator(separator, separator != " ", list(cut))
        # Names share words too, but in a fixed form. Lists have any number of the same few.
        are_reused = len(cut) > len(parts) or 1.5 * len(parts) <= sum(sizes) <= _FEW_WORDS
        if separator == ";" or (are_reused and (len(set(sizes)) > 1 or parts & alone)):
            return Separator(separator, False, list(cut))
    for separator in "+/&":  # Names have these too, so only the parts can suggest a list.
        cut = {cell: cut_cell(cell, separator) for cell in sorted(cells) if separator in cell}
        alone = cells | known
        lists = [cell for cell in cut if cut[cell][1:] and alone.issuperset(cut[cell])]
        if 2 * len(lists) > len(cut):
            return Separator(separator, False, lists)
    return None


def separator_readings(separator: str) -> Readings:
    return {
        "If they hold several labels": {"label_separator": separator},
        "If each is one label": {"label_separator": NONE},
    }


def cut_cell(cell: str, separator: str | None) -> tuple[str, ...]:
    if separator in (None, NONE):
        return (cell,)
    return tuple(filter(None, map(str.strip, cell.split(separator))))


def _tidy(label: str) -> str:
    """One spelling for what looks or counts the same."""
    return plain_number(class_name(label).replace("\N{NO-BREAK SPACE}", " "))


def _comparison_key(label: str) -> str:
    """What two spellings of one label have in common, such as `Cat.` and `cat`, or 07 and 7."""
    plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
    plain = {"true": "1", "false": "0"}.get(plain, plain)
    return plain.lstrip("0") or "0" if plain.isdecimal() else " ".join(plain.split())


def _listed(cell: str) -> list[object] | None:
    """The values of a cell that holds a list, or else None.

    It reads lists as JSON, Python and NumPy write them, and an object with only a list in it.
    """
    if cell[:1] + cell[-1:] not in ("[]", "{}", "()") or len(cell) > _MAX_LIST_LENGTH:
        return None
    # NumPy puts no commas in it.
    text = cell if "," in cell else re.sub(r"(?<=['\d.])\s+(?=['\d])", ", ", cell)
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            value = parse(cell if parse is json.loads else text)
            if isinstance(value, dict):
                value = next(iter(value.values())) if len(value) == 1 else [value]
                return value if isinstance(value, list) else [{"": value}]
            if isinstance(value, list | tuple | set):
                return [int(v) if isinstance(v, float) and v.is_integer() else v for v in value]
    return None
