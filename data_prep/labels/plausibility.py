"""Stops labels that are evidently no classes, such as measurements or marks for a missing value."""

import re
from collections import Counter
from collections.abc import Collection

from data_prep.ambiguity import AmbiguousError
from data_prep.labels.cells import find_separator, separator_readings
from data_prep.shard_job import ShardJob
from vitscale.console import log
from vitscale.data.class_list import WORDNET_ID
from vitscale.errors import UserError, first_few

_FRACTION = re.compile(r"[-+]?(\d*[.,]\d*[1-9]\d*(e[-+]?\d+)?|\d+e-\d+)", re.IGNORECASE)
_FEWEST_SINGLES = 5


def refuse_measurements(labels: Collection[str], title: str) -> None:
    fractions = sorted(label for label in labels if _FRACTION.fullmatch(label))
    numbers = len(fractions) + sum(label.lstrip("-").isdecimal() for label in labels)
    if fractions and 2 * numbers > len(labels):
        raise UserError(
            f"The labels of {title}, such as {first_few(fractions, 3)}, are measurements and not "
            "classes.\nName another column with --label-column, or if each value is a class, list "
            "them in a file for --classes."
        )


def are_nearly_all_single(counts: Counter[str]) -> bool:
    """Whether nearly every image has a class of its own, as with ids and captions."""
    singles = [name for name, count in counts.items() if count == 1]
    is_most = len(singles) >= max(_FEWEST_SINGLES, 0.9 * len(counts))
    return is_most and not all(map(WORDNET_ID.match, singles))


def warn_of_one_class(counts: Counter[str]) -> None:
    if len(counts) == 1:
        log.warning("Every training image has the same class, %s.", first_few(counts))


def check_shard_labels(job: ShardJob, counts: Counter[str]) -> None:
    """For shards, whose labels are known only once they are read. `counts` is of train."""
    if job.unlabelled:
        return
    refuse_measurements(counts, job.source)
    if job.label_separator is None and (found := find_separator(set(counts), set())):
        evidence = f"Labels of {job.source} such as {first_few(map(repr, found.cells), 2)}"
        raise AmbiguousError(
            job, f"{evidence} may each hold several.", separator_readings(found.separator)
        )
    if are_nearly_all_single(counts):
        log.warning("Nearly every image has a class of its own, such as %s.", first_few(counts, 3))
    warn_of_one_class(counts)
