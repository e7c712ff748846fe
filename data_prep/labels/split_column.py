"""Finds the column of a table that puts its images into splits."""

import re
from collections.abc import Collection, Sequence

from data_prep.ambiguity import AmbiguousError
from data_prep.labels.answers import holds_answers, read_answers
from data_prep.labels.tables import LABEL_HEADINGS, Table, cell_of, plain_heading
from data_prep.labels.values import BLANK, SKIP, ValueMap, mapping
from data_prep.shard_job import NONE, TRAIN, VAL, ShardJob
from data_prep.spelling import TEST, VALIDATION, split_spellings, split_word
from vitscale.data.sources.webdatasets import MISSING

SPLIT_HEADINGS = ("split", "partition", "subset", "set", "dataset", "usage", "phase", "fold")
_FLAG_PREFIX = re.compile(r"(?i)^(is[-_ ]?|used?[-_ ])?((in|for)[-_ ])?")


def find_splits(
    job: ShardJob, table: Table, taken: Collection[int | None]
) -> tuple[Collection[int], Sequence[str | None]]:
    """The columns that put the files into splits, and each row's split.

    The columns that are `taken` have other roles. A row that is to be left out has SKIP.
    """
    stated, flags = ValueMap(job, of_splits=True), dict[int, str]()
    for column in sorted(set(range(table.width)) - {table.file, *taken}):
        heading, values = table.heading(column), table.values(column)
        word = plain_heading(_FLAG_PREFIX.sub("", cell_of(table.headings, column)))
        named = split_spellings([word]).get(word)
        # Alone, valid may be said of the row, and train may be a class.
        is_doubtful = heading == "valid" or (heading == TRAIN and not job.label_columns)
        if named and not is_doubtful and holds_answers(table, column):
            flags[column] = VAL if named in VALIDATION else named
            continue
        words = {stated[cell] for cell in values if cell and not MISSING.fullmatch(cell)}
        says_split = bool(re.search("split|partition", heading))
        if says_split or heading in SPLIT_HEADINGS:
            is_split = any(map(split_word, words))
        else:
            is_split = heading not in LABEL_HEADINGS and len(words) < 10
            is_split = is_split and len(set(split_spellings(values).values())) > 1
        if is_split:
            meanings = {cell: _split_of(job, table, cell, column) for cell in values}
            return [column], [meanings[cell] for cell in table.cells(column)]
        if says_split and len(words) > 1 and not job.split_lists:
            raise _unclear_splits(job, table, column)
    return flags, _flagged_splits(job, table, flags) if flags else [None] * len(table.rows)


def _flagged_splits(job: ShardJob, table: Table, flags: dict[int, str]) -> list[str]:
    """Each row's split, from yes-or-no columns.

    `flags` has the split for which each of some columns, such as is_test, says yes or no.
    """
    answers = {column: read_answers(job, table, [column]) for column in flags}
    rest = next((split for split in (TRAIN, TEST) if split not in flags.values()), SKIP)
    splits = []
    for row in table.rows:
        said = {column: answers[column][cell_of(row, column)] for column in flags}
        chosen = sorted((flags[n] for n in flags if said[n]), key=TRAIN.__eq__)
        splits.append(SKIP if None in said.values() else [*chosen, rest][0])
    return splits


def _split_of(job: ShardJob, table: Table, cell: str, column: int) -> str:
    if split_word(meaning := ValueMap(job, of_splits=True)[cell]):
        return meaning.lower()
    if cell in (stated := ValueMap(job)):
        return stated[cell]
    readings = {
        **mapping(job, "To leave those images out", {cell: SKIP}),
        **mapping(job, "To train on them", {cell: TRAIN}),
        **mapping(job, "To test on them", {cell: TEST}),
        **(mapping(job, "If it is a split of its own", {cell: cell}) if cell else {}),
    }
    problem = f"The column {table.name(column)} of {table.title} has {cell or BLANK!r}"
    raise table.ambiguity(job, f"{problem} among its splits.", readings)


def _unclear_splits(job: ShardJob, table: Table, column: int) -> AmbiguousError:
    train, *others = (value for value, _ in table.values(column).most_common())
    held_out = dict(zip(sorted(others), (VAL, TEST), strict=False))
    meanings = dict.fromkeys([train, *others[:20]], TRAIN) | held_out
    told = ", ".join(f"{value} is {split}" for value, split in meanings.items())
    return table.ambiguity(
        job,
        f"The column {table.name(column)} of {table.title} does not say train, val or test.",
        {
            **mapping(job, f"If {told}", meanings),
            "To ignore it": {"split_lists": (NONE,)},
        },
    )
