"""Finds the column of a table that puts its images into splits."""

from collections.abc import Collection, Sequence

from data_prep.ambiguity import AmbiguousError
from data_prep.labels.answers import holds_answers, read_answers
from data_prep.labels.tables import LABEL_HEADINGS, Table
from data_prep.labels.values import BLANK, SKIP, ValueMap, mapping
from data_prep.shard_job import NONE, TRAIN, VAL, ShardJob
from data_prep.sources.webdatasets import MISSING
from data_prep.spelling import TEST, VALIDATION, split_spellings, split_word

SPLIT_HEADINGS = ("split", "partition", "subset", "set", "dataset", "usage", "phase", "fold")


def find_splits(
    job: ShardJob, table: Table, taken: Collection[int | None]
) -> tuple[int | None, Sequence[str | None]]:
    """The column that puts the files into splits, if there is one, and each row's split.

    The columns that are `taken` have other roles. A row that is to be left out has SKIP.
    """
    stated = ValueMap(job, of_splits=True)
    for column in sorted(set(range(table.width)) - {table.file, *taken}):
        heading, values = table.heading(column), table.values(column)
        word = heading.removeprefix("is")
        named = split_spellings([word]).get(word)
        # Alone, valid may be said of the row, and train may be a class.
        is_doubtful = heading == "valid" or (heading == TRAIN and not job.label_columns)
        if named and not is_doubtful and holds_answers(table, column):
            yes = VAL if named in VALIDATION else named
            splits = {True: yes, False: TEST if yes == TRAIN else TRAIN, None: SKIP}
            answers = read_answers(job, table, [column])
            return column, [splits[answers[cell]] for cell in table.cells(column)]
        words = {stated[cell] for cell in values if cell and not MISSING.fullmatch(cell)}
        if heading in SPLIT_HEADINGS:
            is_split = any(map(split_word, words))
        else:
            is_split = heading not in LABEL_HEADINGS and 1 < len(words) < 10
            is_split = is_split and len(split_spellings(values)) == len(words)
        if is_split:
            meanings = {cell: _split_of(job, table, cell, column) for cell in values}
            return column, [meanings[cell] for cell in table.cells(column)]
        if heading in SPLIT_HEADINGS[:2] and len(words) > 1 and not job.split_lists:
            raise _unclear_splits(job, table, column)
    return None, [None] * len(table.rows)


def _split_of(job: ShardJob, table: Table, cell: str, column: int) -> str:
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
