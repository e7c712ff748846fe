"""--val-per-class: chooses the images to hold out, without parting copies or a group."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from data_prep.record import first_val_per_class
from data_prep.shard_job import TRAIN, VAL, ShardJob, content_key
from data_prep.stages.check import LeftOut
from data_prep.stages.leaks import IN_HELD_OUT, linked_to_stored_training
from data_prep.stages.merge import Sample, Tables, is_absent
from vitscale.data.copies import Signed, copies_among
from vitscale.data.multi_label import has_many_labels

_NO_CLASS = ("",)  # Images that show no class are held out like a class of their own.

Walk = Callable[[], Iterator[Sample]]


def hold_out(
    job: ShardJob, tables: Tables, classes: list[str], without: set[str]
) -> tuple[set[int], list[LeftOut]]:
    """The numbers of the samples for val, and their copies, which `tables` then skips."""
    wanted = _wanted(job, classes)
    if not wanted:
        return set(), []

    def walk() -> Iterator[Sample]:
        return (sample for sample in tables.samples(without) if sample.split == TRAIN)

    training = tables.signed(held_out=False)
    barred = linked_to_stored_training(job, tables)
    while True:
        picks = (pick_groups if tables.has_groups else pick_images)(walk, wanted, barred, job.seed)
        held = np.array([number for sample in picks for number in sample.numbers], np.int64)
        copies = copies_among(_among(training, held, False), _among(training, held, True))
        duplicated = [s for s in walk() if s.numbers[0] in copies] if copies else []
        # A class must not lose its last training images for being copies.
        gone = {sample.numbers[0] for sample in (*picks, *duplicated)}
        trained = (
            {n for s in walk() if s.numbers[0] not in gone for n in s.labels}
            if duplicated
            else set()
        )
        stranded = [s.numbers[0] for s in duplicated if not trained.issuperset(s.labels)]
        if not stranded:
            break
        barred.update(stranded, (copies[number] for number in stranded))

    chosen, left_out = {sample.numbers[0] for sample in picks}, []
    for sample in duplicated:
        if job.keep_copies and not sample.groups:
            chosen.add(sample.numbers[0])
            continue
        original = tables.origin(copies[sample.numbers[0]])[1]
        left_out += [LeftOut(*tables.origin(n), IN_HELD_OUT, original) for n in sample.numbers]
        tables.skipped.update(sample.numbers)
    return chosen, sorted(left_out)


def pick_images(walk: Walk, wanted: Mapping[str, int], barred: set[int], seed: int) -> list[Sample]:
    """Pick images of each class, evenly along the order, leaving at least one to train on.

    Taking the first few would leave the early training shards short of the small classes. Images
    with several labels stay in train, unless the dataset is multi-label. Then an image is taken
    when any of its labels asks for it, and counts for all of them.
    """
    sole, every, trained = Counter[str](), Counter[str](), set[str]()
    images = labels = duplicates = 0
    for sample in walk():
        names = sample.labels or _NO_CLASS
        images, labels = images + 1, labels + len(names)
        duplicates += len(sample.frames) - 1
        if barred and not barred.isdisjoint(sample.numbers):
            trained.update(names)
        else:
            every.update(names)
            sole[names[0]] += len(names) == 1
    is_multi_label = _NO_CLASS[0] in every or has_many_labels(images, labels, duplicates)
    left = every if is_multi_label else sole
    spare = {n: count if n in trained else count - 1 for n, count in left.items()}
    missing = {n: min(wanted.get(n, 0), count) for n, count in spare.items()}

    picks = []
    for sample in walk():
        names = sample.labels or _NO_CLASS
        if (len(names) > 1 and not is_multi_label) or (barred and barred & set(sample.numbers)):
            continue
        chance = int(sample.key[-12:], 16) / 16**12
        # Knuth's selection sampling.
        is_wanted = any(chance * left[name] < missing[name] for name in names)
        taken = is_wanted and all(left[name] > 1 or name in trained for name in names)
        for name in names:
            left[name] -= 1
            if taken:
                missing[name] -= 1
        if taken:
            picks.append(sample)
        else:
            trained.update(names)
    return picks


def pick_groups(walk: Walk, wanted: Mapping[str, int], barred: set[int], seed: int) -> list[Sample]:
    """Pick whole groups, in a random order, to come as near as they can to each class's number."""
    unit_of = _units(walk)
    counts, total, stays = defaultdict[int, Counter[str]](Counter), Counter[str](), set[int]()
    for sample in walk():
        counts[unit_of(sample)].update(sample.labels or _NO_CLASS)
        total.update(sample.labels or _NO_CLASS)
        if barred.intersection(sample.numbers):
            stays.add(unit_of(sample))
    free = sorted(counts.keys() - stays, key=lambda unit: content_key([seed, unit]))
    taken, held = set[int](), Counter[str]()

    def missing(name: str) -> int:
        return wanted.get(name, 0) - held[name]

    def fits(unit: Counter[str]) -> bool:
        return all(count <= missing(name) for name, count in unit.items())

    def helps(unit: Counter[str]) -> bool:
        gain = sum(abs(missing(name)) - abs(missing(name) - n) for name, n in unit.items())
        return gain > 0 or any(missing(name) > 0 and not held[name] for name in unit)

    for order, suits in ((free, fits), (sorted(free, key=lambda u: counts[u].total()), helps)):
        for unit in order:
            leaves_some = all(held[name] + n < total[name] for name, n in counts[unit].items())
            if unit not in taken and leaves_some and suits(counts[unit]):
                taken.add(unit)
                held.update(counts[unit])
    return [sample for sample in walk() if unit_of(sample) in taken]


def _units(walk: Walk) -> Callable[[Sample], int]:
    """What goes to one side as a whole: an image, a group, or the groups that share an image."""
    parents: dict[int, int] = {}

    def root(group: int) -> int:
        while group in parents:
            parents[group] = parents.get(parents[group], parents[group])
            group = parents[group]
        return group

    for sample in walk():
        if len(roots := {root(group) for group in sample.groups}) > 1:
            parents.update(dict.fromkeys(roots - {min(roots)}, min(roots)))
    return lambda sample: root(sample.groups[0]) if sample.groups else int(sample.key, 16)


def _wanted(job: ShardJob, classes: list[str]) -> dict[str, int]:
    """The number of images to hold out of each class.

    An append that states no number fills up the classes that have fewer than the first one.
    """
    existing = job.existing()
    if job.val_per_class or not existing:
        return dict.fromkeys([*classes, *_NO_CLASS], job.val_per_class)
    per_class, val = first_val_per_class(existing), existing.splits.get(VAL)
    stored = dict(zip(existing.classes, val.class_counts, strict=True)) if val else {}
    return {name: per_class - n for name in classes if (n := stored.get(name, 0)) < per_class}


def _among(images: Signed, numbers: np.ndarray, inside: bool) -> Signed:
    """The images that have these numbers, or the others."""
    ordered = np.sort(numbers)

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for own, signatures in images.batches():
            rows = is_absent(own, ordered) != inside
            yield own[rows], signatures[rows]

    return images._replace(batches=batches)
