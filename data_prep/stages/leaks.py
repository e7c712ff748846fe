"""Keeps a dataset's held-out images, their copies and their groups apart from its training images.

Where two images clash, the training one is left out. A stored image always stays, since runs may
have used it, so a new held-out image gives way to a stored training image.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from data_prep.ambiguity import shard_command
from data_prep.exclusions import IN_EXCLUDED_SET, read_exclusions
from data_prep.record import first_val_per_class
from data_prep.shard_job import VAL, ShardJob
from data_prep.stages.check import LeftOut
from vitscale.console import counted, log
from vitscale.data.copies import Signed, copies_among, is_costly_to_sign, stored_images
from vitscale.data.manifest import Dataset, is_held_out
from vitscale.data.reader import SplitReader
from vitscale.data.signatures import NO_GROUP
from vitscale.errors import UserError

IN_HELD_OUT, IN_HELD_OUT_GROUP = "in a held-out split", "in a held-out group"
IN_TRAINING, IN_TRAINING_GROUP = "in a training split", "in a training group"


class NewImages(Protocol):
    """The numbered images that a command is about to add."""

    skipped: set[int]  # Those that are not to be added after all.

    def signed(self, held_out: bool) -> Signed:
        """The images of the held-out splits, or of the others, without any that are skipped."""

    def stored_groups(self, held_out: bool) -> set[int]:
        """The groups of the images that the held-out splits, or the others, already have."""

    def origin(self, number: int) -> tuple[str, str]:
        """An image's split and file."""


def leave_out_leaks(job: ShardJob, new: NewImages, exclusions: list[str]) -> list[LeftOut]:
    """Skip the images that would leak. `exclusions` are those in the job's work folder."""
    existing, left_out = job.existing(), list[LeftOut]()
    training, held_out = new.signed(held_out=False), new.signed(held_out=True)

    def leave_out(found: dict[int, int], reason: str, detail: Callable[[int], str]) -> None:
        left_out.extend(LeftOut(*new.origin(n), reason, detail(found[n])) for n in found)
        new.skipped.update(found)

    remembered = existing.exclusions if existing else []
    added = [checksum for checksum in exclusions if checksum not in remembered]
    for folder, checksums in ((job.root, remembered), (job.work, added)):
        if checksums:
            names, excluded = read_exclusions(folder, checksums)
            leave_out(copies_among(training, excluded), IN_EXCLUDED_SET, names.__getitem__)
    if added and not job.keep_copies:
        _refuse_stored_copies(job, read_exclusions(job.work, added)[1])

    for split, reader in _stored_splits(job):
        # --keep-copies is for published splits, and not for one that was drawn from train.
        if job.keep_copies and not (split == VAL and first_val_per_class(existing)):
            continue
        images, copy_reason, group_reason = held_out, IN_TRAINING, IN_TRAINING_GROUP
        if is_held_out(split):
            images, copy_reason, group_reason = training, IN_HELD_OUT, IN_HELD_OUT_GROUP
        stored = stored_images(reader)
        copies = copies_among(images, stored)
        if existing and existing.splits[split].grouped:
            groups = _groups_of(stored) if _groups_of(images) else {}
        else:  # Its images that have come again reveal their groups.
            groups = _groups_of(images, only=copies)
            groups |= dict.fromkeys(new.stored_groups(is_held_out(split)), 0)
        leave_out(copies, copy_reason, lambda _: split)  # noqa: B023
        leave_out(_members(images, groups), group_reason, lambda _: split)  # noqa: B023

    if not job.keep_copies:
        leave_out(copies_among(training, held_out), IN_HELD_OUT, lambda n: new.origin(n)[1])
        members = _members(training, _groups_of(held_out))
        leave_out(members, IN_HELD_OUT_GROUP, lambda n: new.origin(n)[1])
    _report(job, left_out)
    return sorted(left_out)


def linked_to_stored_training(job: ShardJob, new: NewImages) -> set[int]:
    """The new images that have a copy or their group in a training split.

    They cannot be held out.
    """
    existing, images = job.existing(), new.signed(held_out=False)
    linked = set(_members(images, dict.fromkeys(new.stored_groups(held_out=False), 0)))
    for split, reader in _stored_splits(job):
        if not is_held_out(split):
            stored = stored_images(reader)
            linked.update(copies_among(images, stored))
            if existing and existing.splits[split].grouped and _groups_of(images):
                linked.update(_members(images, _groups_of(stored)))
    return linked


def _stored_splits(job: ShardJob) -> Iterator[tuple[str, SplitReader]]:
    if existing := job.existing():
        dataset = Dataset(job.root, existing)
        yield from ((split, SplitReader(dataset, split)) for split in existing.splits)


def _groups_of(images: Signed, only: dict[int, int] | None = None) -> dict[int, int]:
    """Each group, with the number of one of its images."""
    groups: dict[int, int] = {}
    for numbers, signatures in images.batches():
        rows = np.flatnonzero(signatures["group"] != NO_GROUP)
        for group, number in zip(
            signatures["group"][rows].tolist(), numbers[rows].tolist(), strict=True
        ):
            if only is None or number in only:
                groups.setdefault(group, number)
    return groups


def _members(images: Signed, groups: dict[int, int]) -> dict[int, int]:
    """Each image that is in one of the groups, with the image that `groups` has for it."""
    return {
        number: groups[group]
        for numbers, signatures in (images.batches() if groups else ())
        for number, group in zip(numbers.tolist(), signatures["group"].tolist(), strict=True)
        if group in groups
    }


def _refuse_stored_copies(job: ShardJob, excluded: Signed) -> None:
    for split, reader in _stored_splits(job):
        stored = stored_images(reader, exact=is_costly_to_sign(reader))
        if not is_held_out(split) and (copies := copies_among(stored, excluded)):
            again = ShardJob(source=job.dataset, dataset=f"{job.root.url}-2", exclude=job.exclude)
            raise UserError(
                f"The {split} split already has {counted(len(copies), 'copy', 'copies')} of images "
                f"that --exclude names, and stored images stay. To make a dataset without them:\n"
                f"  {shard_command(again)}"
            )


def _report(job: ShardJob, left_out: list[LeftOut]) -> None:
    if job.exclude:
        matched = [file.detail for file in left_out if file.reason == IN_EXCLUDED_SET]
        copies, originals = counted(len(matched), "file"), counted(len(set(matched)), "image")
        log.info("Overlap: %s left out as copies of %s of --exclude.", copies, originals)
    if count := sum(file.reason in (IN_TRAINING, IN_TRAINING_GROUP) for file in left_out):
        log.warning(
            "%s left out, since a training split already has their copies or their groups. To keep "
            "a held-out split whole, shard it first or together with train, or add --keep-copies.",
            counted(count, "held-out image is", "held-out images are"),
        )
