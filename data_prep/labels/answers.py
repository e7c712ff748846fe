"""Reads the columns of a table that say yes or no, and stops at a value that may be either."""

from typing import Any, Literal

from data_prep.ambiguity import AmbiguousError
from data_prep.labels.tables import Table, cell_of
from data_prep.labels.values import BLANK, NO_LABELS, SKIP, ValueMap, mapping, plain_number
from data_prep.shard_job import ShardJob
from vitscale.data.sources.webdatasets import MISSING
from vitscale.errors import first_few

Answer = Literal["yes", "no", "-1", "blank"]
_ANSWERS: dict[str, Answer] = {
    **dict.fromkeys(("1", "true", "yes", "y", "x", "present", "positive"), "yes"),
    **dict.fromkeys(("0", "false", "no", "n", "absent", "negative"), "no"),
    "-1": "-1",
    "": "blank",
}


def answer_of(cell: str) -> Answer | None:
    """What a cell of a yes-or-no column says, or None if it is no such cell."""
    return _ANSWERS.get(plain_number(cell.lower().replace(",", ".")))


def holds_answers(table: Table, column: int) -> bool:
    """Whether a column holds yes and no, but for a few slips that `read_answers` reports."""
    values = table.values(column)
    odd = sum(n for v, n in values.items() if not (answer_of(v) or MISSING.fullmatch(v)))
    return odd <= 0.05 * (values.total() - values[""])


def read_answers(job: ShardJob, table: Table, columns: list[int]) -> dict[str, bool | None]:
    """Whether each value in these columns is a yes, or None if its images are to be skipped."""
    stated = ValueMap(job)
    kinds = {cell: answer_of(cell) for column in columns for cell in table.values(column)}
    noes = set(kinds.values()) - {"yes", None}
    answers: dict[str, bool | None] = {}
    for cell, kind in kinds.items():
        # -1 and an empty cell mean no only where nothing else does.
        is_only_no = noes == {kind}
        if cell in stated and not (is_only_no and kind == "blank"):
            if stated[cell] == SKIP:
                answers[cell] = None
            elif meant := "no" if stated[cell] == NO_LABELS else answer_of(stated[cell]):
                answers[cell] = meant == "yes"
        elif kind in ("yes", "no") or is_only_no:
            answers[cell] = kind == "yes"
    if unclear := sorted(kinds.keys() - answers.keys(), reverse=True):
        raise _unclear_values(job, table, unclear, columns)
    return answers


def _unclear_values(
    job: ShardJob, table: Table, values: list[str], columns: list[int]
) -> AmbiguousError:
    row, column = next((r, n) for r in table.rows for n in columns if cell_of(r, n) == values[0])
    written = [value for value in values if value] or values
    meanings = {
        "If that means no": "no",
        "If it means yes": "yes",
        "To leave those images out": SKIP,
    }
    readings: dict[str, Any] = {}
    for description, meaning in meanings.items():
        each = dict.fromkeys(values, "no") | dict.fromkeys(written, meaning)
        readings |= mapping(job, description, each)
    if not any(answer_of(cell) for n in columns for cell in table.values(n) if cell):
        readings = {}  # The table has words of its own for yes and no.
        for value in written[:3]:
            each = dict.fromkeys(values, "no") | {value: "yes"}
            readings |= mapping(job, f"If {value} means yes", each)
    shown = first_few(value or BLANK for value in values)
    return table.ambiguity(
        job,
        f"Beside yes and no, {table.title} has {shown}, "
        f"as for {row[table.file]} under {table.name(column)}.",
        readings,
    )
