"""Accounts for every column of a label table, and stops where one could change the labels."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from data_prep.ambiguity import AmbiguousError, Readings
from data_prep.groups import check_group_columns
from data_prep.labels.tables import LABEL_HEADINGS, NUMBER, Row, Table, cell_of
from data_prep.labels.values import BLANK, SKIP, ValueMap, answer_of, mapping
from data_prep.shard_job import NONE, TRAIN, VAL, ShardJob
from data_prep.sources.webdatasets import MISSING
from data_prep.spelling import TEST, VALIDATION, is_generic, split_spellings, split_word
from vitscale.errors import UserError, first_few

_SPLIT_HEADINGS = ("split", "partition", "subset", "set", "dataset", "usage", "phase", "fold")
_MAX_READINGS = 6
_MANY_VALUES = 50  # A column of text with more is no column of classes beside the labels.
_SAMPLED_ROWS = 5000

Labels = Sequence[str | tuple[str, ...] | None]


class Columns:
    """The roles of a table's columns: the files, the splits, the groups, the labels, and notes."""

    def __init__(self, job: ShardJob, table: Table, has_labels: bool = True) -> None:
        """Without `has_labels`, only the files and the splits are read."""
        self._job, self._table = job, table
        stated = list(map(table.column, job.label_columns)) if has_labels else []
        self._group = self._stated(job.group_column) if has_labels else None
        self._present = self._stated(job.present_column) if has_labels else None
        split, self._splits = self._find_splits(stated)
        taken = (table.file, split, self._group, self._present)
        others = [n for n in range(table.width) if n not in taken and self._has_data(n)]
        self._others = [n for n in others if n in stated or not self._counts_rows(n, others)]
        self._is_ragged = has_labels and not stated and split is None and self._has_ragged_rows()
        self.labels = stated  # The columns that hold them.
        if has_labels and not (stated or self._is_ragged):
            self.labels = self._find_labels()
        if self.labels:
            self._check_other_columns()

    @property
    def gives_labels(self) -> bool:
        return bool(self.labels) or self._is_ragged

    def rows(self) -> list[Row]:
        """Those that name an image, and then one for each file that the source lacks."""
        table = self._table
        groups = [""] * len(table.rows) if self._group is None else table.cells(self._group)
        cells = zip(table.cells(table.file), self._read_labels(), self._splits, groups, strict=True)
        rows = [
            Row(path, labels, split, None if MISSING.fullmatch(group) else group or None)
            for path, labels, split, group in cells
            if split != SKIP
        ]
        for row in table.absent:  # Their numbers still show where the numbering starts.
            label = cell_of(row, self.labels[0]) if len(self.labels) == 1 else ""
            rows.append(Row(row[table.file], label if label.isdecimal() else None))
        return rows

    def _read_labels(self) -> Labels:
        table, columns = self._table, self.labels
        if self._is_ragged:
            tails = ([cell for cell in row[1:] if cell] for row in table.rows)
            return [" ".join(t) if table.separator == " " else _as_list(t) for t in tails]
        if not columns:
            return [None] * len(table.rows)
        if len(columns) > 1 and table.headings and self._are_answers(columns):
            return self._read_class_columns()
        if len(columns) > 1:
            return [_as_list([cell_of(row, n) for n in columns]) for row in table.rows]
        cells = table.cells(columns[0])
        if table.headings and columns[0] == table.width - 1:  # The writer may not have quoted it.
            cells = [table.separator.join(filter(None, r[columns[0] :])) for r in table.rows]
        if self._present is None:
            return cells
        answers = self._answers([self._present])
        applies = (answers[cell] for cell in table.cells(self._present))
        return [
            None if yes is None else c if yes else () for c, yes in zip(cells, applies, strict=True)
        ]

    def _read_class_columns(self) -> Labels:
        table, answers = self._table, self._answers(self.labels)
        names = [table.headings[n] for n in self.labels]
        labels: list[tuple[str, ...] | None] = []
        for row in table.rows:
            said = [answers[cell_of(row, n)] for n in self.labels]
            found = tuple(name for name, yes in zip(names, said, strict=True) if yes)
            labels.append(None if None in said else found)
        has_only_ticks = {cell for cell in answers if answers[cell] is False} == {""}
        is_single_label = all(len(each or ()) < 2 for each in labels)
        if has_only_ticks and is_single_label and "" not in ValueMap(self._job):
            return [each or None for each in labels]  # A row without its tick is not yet labelled.
        return labels

    def _answers(self, columns: list[int]) -> dict[str, bool | None]:
        """Whether each of their values is a yes, or None if it is to be skipped."""
        table, stated = self._table, ValueMap(self._job)
        kinds = {cell: answer_of(cell) for n in columns for cell in table.values(n)}
        noes = set(kinds.values()) - {"yes", None}
        # -1 and an empty cell mean no only where nothing else does.
        plain = ("yes", "no", *(noes if len(noes) == 1 else ()))
        unclear = [
            cell
            for cell in sorted(kinds, reverse=True)
            if (cell not in stated and kinds[cell] not in plain)
            or not (stated[cell] == SKIP or answer_of(stated[cell]))
        ]
        if unclear:
            raise self._unclear_values(unclear, columns)
        return {c: None if stated[c] == SKIP else answer_of(stated[c]) == "yes" for c in kinds}

    def _unclear_values(self, values: list[str], columns: list[int]) -> AmbiguousError:
        table = self._table
        row, column = next(
            (r, n) for r in table.rows for n in columns if cell_of(r, n) == values[0]
        )
        written = [value for value in values if value] or values
        meanings = {
            "If that means no": "no",
            "If it means yes": "yes",
            "To leave those images out": SKIP,
        }
        readings: dict[str, Any] = {}
        for description, meaning in meanings.items():
            each = dict.fromkeys(values, "no") | dict.fromkeys(written, meaning)
            readings |= mapping(self._job, description, each)
        shown = first_few(value or BLANK for value in values)
        return self._ambiguous(
            f"Beside yes and no, {table.title} has {shown}, "
            f"as for {row[table.file]} under {table.name(column)}.",
            readings,
        )

    def _find_labels(self) -> list[int]:
        table, others = self._table, self._others
        if len(others) < 2:
            return others
        varied = [n for n in others if len(table.values(n)) > 1]
        words = [n for n in varied if not self._holds_numbers(n) and not self._is_flag(n)]
        named = [n for word in LABEL_HEADINGS for n in others if table.heading(n) == word]
        flags = [n for n in others if self._is_flag(n)]
        # After a space, a number may as well be a part of the name, as in Boeing 707.
        may_go_on = table.separator == " " and words == others[-2:-1]
        is_lone = len(words) == 1 and not may_go_on and (words == varied or not table.headings)
        if likely := named[:1] or (words if is_lone else []):
            rivals = [n for n in varied if n not in likely and not self._is_note(n, likely[0])]
            if not rivals:
                return likely
            raise self._unclear_columns(likely, rivals, flags)
        if table.headings and flags == others:
            if classes := self._classes_among(flags):
                raise self._unclear_columns([], [], classes, flags)
            return flags
        rivals = [*words, *(n for n in varied or others if n not in words)]
        raise self._unclear_columns([], rivals, self._classes_among(flags), flags)

    def _is_note(self, column: int, label: int) -> bool:
        """Whether a column is one of ids, measurements or free text, or renames the labels."""
        table, values = self._table, self._table.values(column)
        pairs = set(zip(table.cells(column), table.cells(label), strict=True))
        if self._varies_within_files(column) and self._is_flag(column):
            return False
        if len(pairs) == len(values) == len(table.values(label)):
            return True
        is_telling = table.heading(column) in (*LABEL_HEADINGS, *_SPLIT_HEADINGS)
        if is_telling or self._is_flag(column) or self._varies_within_files(column):
            return False
        written = Counter({v: n for v, n in values.items() if v and not MISSING.fullmatch(v)})
        has_digits = all(any(map(str.isdecimal, value)) for value in written)
        return has_digits or len(written) >= min(_MANY_VALUES, 0.9 * written.total())

    def _classes_among(self, flags: list[int]) -> list[int]:
        """Those of the yes-or-no columns that seem to be the classes, if the rest seem not to."""
        table = self._table
        named = [n for n in flags if not _is_bookkeeping(cell_of(table.headings, n))]
        if len(flags) > len(named) > 1:
            return named
        rows = table.rows[:: 1 + len(table.rows) // _SAMPLED_ROWS]
        yes = np.array([[answer_of(cell_of(row, n)) == "yes" for row in rows] for n in flags], int)
        if not flags or yes.sum(0).max() < 2:
            return []
        # Three or more neighbours of which exactly one applies to each image are a whole set.
        for start in range(len(flags)):
            whole = np.flatnonzero((yes[start:].cumsum(0) == 1).all(1))
            if len(whole) and whole[0] >= 2:
                return flags[start : start + whole[-1] + 1]
        return []

    def _unclear_columns(
        self, likely: list[int], rivals: list[int], *class_columns: list[int]
    ) -> AmbiguousError:
        table, readings = self._table, dict[str, Any]()
        flags = [n for n in rivals if likely and self._is_flag(n) and self._present is None]
        for flag in flags[:2]:
            readings[f"If a row's label applies only where {table.name(flag)} says yes"] = {
                "label_columns": (table.name(likely[0]),),
                "present_column": table.name(flag),
            }
        for columns in (each for each in class_columns if len(each) > 1 and table.headings):
            names = tuple(map(table.name, columns))
            readings[f"If the classes are {first_few(names, 12)}"] = {"label_columns": names}
            rivals = [n for n in rivals if n not in columns]
        for column in [*likely, *rivals][:_MAX_READINGS]:
            first = table.rows[0]
            example = f"{first[table.file]} is {cell_of(first, column)!r}"
            changes: dict[str, Any] = {"label_columns": (table.name(column),)}
            if self._presence_flags([column]):
                changes["present_column"] = NONE
            readings[f"If column {table.name(column)} has the labels, so that {example}"] = changes
        problem = f"It is unclear which columns of {table.title} hold the labels."
        if likely:
            unread = first_few(map(table.name, flags or rivals))
            problem = (
                f"The labels of {table.title} seem to be in column {table.name(likely[0])}, but "
                f"{unread} could change them."
            )
        return self._ambiguous(problem, readings)

    def _check_other_columns(self) -> None:
        """What must be asked even where the labels' column is stated."""
        job, table = self._job, self._table
        if self.labels[-1] != table.width - 1 or len(self.labels) > 1:
            for row in (row for row in table.rows if any(row[table.width :])):
                raise UserError(
                    f"The row of {row[table.file]} in {table.title} has more cells than there are "
                    f"headings. Put quotes around a value that has {table.separator!r} in it."
                )
        if flags := self._presence_flags(self.labels):
            name = table.name(flags[0])
            raise self._ambiguous(
                f"The rows of one image in {table.title} differ in {name}.",
                {
                    f"If a label applies only where {name} says yes": {"present_column": name},
                    "If every row's label applies": {"present_column": NONE},
                },
            )
        if job.val_per_class:
            rows = list({row[table.file]: row for row in table.rows}.values())
            unread = [n for n in self._others if n not in self.labels]
            columns = {table.name(n): [cell_of(row, n) for row in rows] for n in unread}
            check_group_columns(job, table.title, columns)

    def _presence_flags(self, labels: list[int]) -> list[int]:
        """The columns that may say whether a row's label applies, unless that is stated."""
        if self._job.present_column or len(labels) > 1:
            return []
        others = (n for n in self._others if n not in labels)
        return [n for n in others if self._is_flag(n) and self._varies_within_files(n)]

    def _find_splits(self, labels: list[int]) -> tuple[int | None, Sequence[str | None]]:
        """The column that puts the files into splits, if there is one, and each row's split."""
        table, stated = self._table, ValueMap(self._job, of_splits=True)
        for column in sorted(set(range(table.width)) - {table.file, self._group, *labels}):
            heading, values = table.heading(column), table.values(column)
            named = split_word(heading.removeprefix("is")) if heading.startswith("is") else None
            if named and self._is_flag(column):
                yes = VAL if named in VALIDATION else named
                splits = {True: yes, False: TEST if yes == TRAIN else TRAIN, None: SKIP}
                answers = self._answers([column])
                return column, [splits[answers[cell]] for cell in table.cells(column)]
            words = {stated[cell] for cell in values if cell and not MISSING.fullmatch(cell)}
            if heading in _SPLIT_HEADINGS:
                is_split = any(map(split_word, words))
            else:
                is_split = heading not in LABEL_HEADINGS and 1 < len(words) < 10
                is_split = is_split and len(split_spellings(values)) == len(words)
            if is_split:
                meanings = {cell: self._split_of(cell, column) for cell in values}
                return column, [meanings[cell] for cell in table.cells(column)]
            if heading in _SPLIT_HEADINGS[:2] and len(words) > 1 and not self._job.split_lists:
                raise self._unclear_splits(column)
        return None, [None] * len(table.rows)

    def _split_of(self, cell: str, column: int) -> str:
        job, table = self._job, self._table
        if split_word(meaning := ValueMap(job, of_splits=True)[cell]):
            return meaning.lower()
        if cell in ValueMap(job):
            return ValueMap(job)[cell]
        readings = {
            **mapping(job, "To leave those images out", {cell: SKIP}),
            **mapping(job, "To train on them", {cell: TRAIN}),
            **mapping(job, "To test on them", {cell: TEST}),
            **(mapping(job, "If it is a split of its own", {cell: cell}) if cell else {}),
        }
        problem = f"The column {table.name(column)} of {table.title} has {cell or BLANK!r}"
        raise self._ambiguous(f"{problem} among its splits.", readings)

    def _unclear_splits(self, column: int) -> AmbiguousError:
        table = self._table
        train, *others = (value for value, _ in table.values(column).most_common())
        held_out = dict(zip(sorted(others), (VAL, TEST), strict=False))
        meanings = dict.fromkeys([train, *others[:20]], TRAIN) | held_out
        told = ", ".join(f"{value} is {split}" for value, split in meanings.items())
        return self._ambiguous(
            f"The column {table.name(column)} of {table.title} does not say train, val or test.",
            {
                **mapping(self._job, f"If {told}", meanings),
                "To ignore it": {"split_lists": (NONE,)},
            },
        )

    def _ambiguous(self, problem: str, readings: Readings) -> AmbiguousError:
        return AmbiguousError(self._job, f"{problem}\n{self._table.first_rows()}", readings)

    def _stated(self, name: str | None) -> int | None:
        return None if name is None or name == NONE else self._table.column(name)

    def _has_ragged_rows(self) -> bool:
        """Whether each file is followed by its labels, or its label's words, however many."""
        table = self._table
        widths = {sum(map(bool, row)) for row in table.rows} - {1}
        return not table.headings and table.file == 0 and len(widths) > 1

    def _counts_rows(self, column: int, others: list[int]) -> bool:
        """As the index does that pandas writes."""
        table, values = self._table, self._table.values(column)
        is_unnamed = bool(table.headings) and table.heading(column) in ("", "unnamed0", "index")
        may_count = is_unnamed or (column < table.file and len(others) > 1)
        is_label = table.heading(column) in LABEL_HEADINGS
        is_distinct = len(values) == len(table.rows)
        return may_count and is_distinct and not is_label and all(map(str.isdecimal, values))

    def _varies_within_files(self, column: int) -> bool:
        table = self._table
        pairs = set(zip(table.cells(table.file), table.cells(column), strict=True))
        return len(pairs) > len(table.values(table.file))

    def _has_data(self, column: int) -> bool:
        return any(self._table.values(column)) or bool(self._table.heading(column))

    def _holds_numbers(self, column: int) -> bool:
        values = self._table.values(column)
        return all(NUMBER.fullmatch(v) or MISSING.fullmatch(v) for v in values if v)

    def _is_flag(self, column: int) -> bool:
        """Whether it holds yes and no. A few slips, which `_answers` finds, are allowed."""
        values = self._table.values(column)
        odd = sum(n for v, n in values.items() if not (answer_of(v) or MISSING.fullmatch(v)))
        return odd <= 0.05 * (values.total() - values[""])

    def _are_answers(self, columns: list[int]) -> bool:
        """As opposed to columns that each hold a label."""
        values = {cell for column in columns for cell in self._table.values(column)}
        has_few = len(values) < 8 and any(answer_of(cell) == "yes" for cell in values)
        return has_few or all(map(self._is_flag, columns))


def _is_bookkeeping(heading: str) -> bool:
    """Such as fold_0 or score_weight. A class may be called train, or mask."""
    return (
        heading.lower().endswith("weight")
        or (is_generic(heading) and not heading.isalpha())
        or (split_spellings([heading]).get(heading, TRAIN) != TRAIN)
    )


def _as_list(cells: list[str]) -> str:
    """Several cells as one."""
    return json.dumps(written) if (written := [cell for cell in cells if cell]) else ""
