"""What a table's single values mean: yes and no, whole numbers, and what --map-value states."""

import re
from typing import Literal

from data_prep.ambiguity import Readings
from data_prep.shard_job import ShardJob
from data_prep.spelling import split_word

BLANK, SKIP = "blank", "skip"  # As --map-value spells an empty cell, and leaving an image out.
Answer = Literal["yes", "no", "-1", "blank"]
_ANSWERS: dict[str, Answer] = {
    **dict.fromkeys(("1", "true", "yes", "y", "x", "present", "positive"), "yes"),
    **dict.fromkeys(("0", "false", "no", "n", "absent", "negative"), "no"),
    "-1": "-1",
    "": "blank",
}
_WHOLE_FLOAT = re.compile(r"(0|-?[1-9]\d*)(\.0+)?(e[-+]00)?", re.IGNORECASE)


def plain_number(value: str) -> str:
    """1.0 as 1. Other values stay as they are."""
    found = _WHOLE_FLOAT.fullmatch(value)
    return found[1] if found else value


def answer_of(cell: str) -> Answer | None:
    """What a cell of a yes-or-no column says, or None if it is no such cell."""
    return _ANSWERS.get(plain_number(cell.lower().replace(",", ".")))


class ValueMap:
    """What --map-value states for the column of splits, or else for the labels."""

    def __init__(self, job: ShardJob, of_splits: bool = False) -> None:
        self._meanings = {}
        for each in job.value_maps:
            value, _, meaning = each.rpartition("=")
            if bool(split_word(meaning) == meaning and meaning != value) == of_splits:
                self._meanings["" if value == BLANK else plain_number(value)] = meaning

    def __contains__(self, value: str) -> bool:
        return plain_number(value) in self._meanings

    def __getitem__(self, value: str) -> str:
        return self._meanings.get(plain_number(value), value)


def mapping(job: ShardJob, description: str, meanings: dict[str, str]) -> Readings:
    """The reading that adds these meanings to the job's."""
    added = (f"{plain_number(value) or BLANK}={meaning}" for value, meaning in meanings.items())
    return {description: {"value_maps": (*job.value_maps, *dict.fromkeys(added))}}
