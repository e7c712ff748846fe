"""Stage 5 of an append: writes the dataset's next version. Nothing of an earlier one changes."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable

from data_prep import attempts
from data_prep.shard_job import EXCLUDED, REJECTS, ShardJob, content_key
from data_prep.stages.check import LeftOut
from data_prep.stages.compare import Comparison
from data_prep.stages.plan import ShardPlan
from data_prep.top_files import write_list
from vitscale.console import counted, log
from vitscale.data.index import with_more_labels
from vitscale.data.index_store import read_index
from vitscale.data.manifest import Dataset, Manifest, Split, version_folder
from vitscale.errors import UserError, first_few
from vitscale.storage.locations import Location


def check_unchanged(job: ShardJob, comparison: Comparison) -> Manifest:
    """The jobs of a SLURM chain hold no lock between them."""
    manifest = Dataset.open(job.root).manifest
    if content_key(manifest.model_dump()) != comparison.base:
        raise UserError(f"{job.root} has changed meanwhile. Run this command again.")
    return manifest


def publish_append(
    job: ShardJob,
    plan: ShardPlan,
    before: Manifest,
    splits: dict[str, Split],
    rejected: Iterable[LeftOut],
    excluded: Iterable[LeftOut],
) -> Manifest:
    """`splits` has the new shards. Discarding the work afterwards updates timm's description."""
    comparison, root = plan.comparison, job.root
    assert comparison
    if not (splits or comparison.relabelled):
        unusable = sum(1 for _ in rejected)
        note = f" It also has {counted(unusable, 'file')} that cannot be used." * bool(unusable)
        log.info("%s already has every image of the source, and is unchanged.%s", root, note)
        return before

    attempts.record(job, appending="not yet")
    manifest = before.with_classes(plan.classes).model_copy(deep=True)
    manifest.appends += 1
    manifest.intensity = manifest.intensity or plan.intensity
    _relabel(root, manifest, comparison)
    for name, new in splits.items():
        old = manifest.splits.get(name)
        manifest.splits[name] = _joined(job, old, new) if old else new
    left_out = itertools.chain(excluded, comparison.excluded)
    rejections = write_list(root / REJECTS, before, map(LeftOut._asdict, rejected))
    exclusions = write_list(root / EXCLUDED, before, map(LeftOut._asdict, left_out))
    for name, split in manifest.splits.items():
        split.duplicates += comparison.duplicates.get(name, 0)
        split.rejected = dict(Counter(split.rejected) + rejections[name])
        split.excluded = dict(Counter(split.excluded) + exclusions[name])
    before.write(version_folder(root, before.appends))
    attempts.record(job, appending=content_key(manifest.model_dump()))
    manifest.write(root)
    _report(splits, comparison, plan.classes[len(before.classes) :])
    return manifest


def _relabel(root: Location, manifest: Manifest, comparison: Comparison) -> None:
    """Such a shard gets a new index. Its tar and its old index stay, for earlier runs."""
    numbers = {name: number for number, name in enumerate(manifest.classes)}
    ordered = sorted(comparison.relabelled, key=lambda each: (each.split, each.shard))
    for (name, number), changes in itertools.groupby(
        ordered, lambda each: (each.split, each.shard)
    ):
        split = manifest.splits[name]
        shard = split.shards[number]
        gained = {change.place: [numbers[each] for each in change.labels] for change in changes}
        for label in itertools.chain(*gained.values()):
            split.class_counts[label] += 1
        index = with_more_labels(read_index(root, shard), shard.max_labels, gained)
        file = version_folder(root, manifest.appends) / f"{name}-{number:06d}.idx"
        file.write(index.tobytes())
        shard.index, shard.max_labels = (
            file.url.removeprefix(f"{root.url}/"),
            index["labels"].shape[1],
        )
        shard.index_sha256 = hashlib.sha256(index.tobytes()).hexdigest()


def _joined(job: ShardJob, old: Split, new: Split) -> Split:
    _, median, greatest = old.short_sides
    if new.short_sides[2] > greatest == median or (job.short_side or greatest) < greatest:
        log.warning(
            "The new images are stored with short sides of up to %d px, and the earlier ones of up "
            "to %d. Copies are found only if every command has the same --short-side.",
            *(new.short_sides[2], greatest),
        )

    def spread(one: tuple[int, int, int], other: tuple[int, int, int]) -> tuple[int, int, int]:
        larger = one if old.samples >= new.samples else other
        return min(one[0], other[0]), larger[1], max(one[2], other[2])

    changes = {
        "samples": old.samples + new.samples,
        "duplicates": old.duplicates + new.duplicates,
        "short_sides": spread(old.short_sides, new.short_sides),
        "long_sides": spread(old.long_sides, new.long_sides),
        "class_counts": [a + b for a, b in zip(old.class_counts, new.class_counts, strict=True)],
        "shards": old.shards + new.shards,
        "appended": [*old.appended, new.samples],
    }
    return old.model_copy(update=changes)


def _report(splits: dict[str, Split], comparison: Comparison, classes: list[str]) -> None:
    for name, split in splits.items():
        log.info("Appended %s to %s.", counted(split.samples, "sample"), name)
    if classes:
        log.info("Added %s: %s", counted(len(classes), "class", "classes"), first_few(classes))
    if count := sum(comparison.duplicates.values()):
        log.info("The dataset already had %s.", counted(count, "file"))
    if count := len(comparison.excluded):
        log.info("Left out %s that a held-out split has.", counted(count, "file"))
    if count := len(comparison.relabelled):
        log.warning("Copies in other classes have added labels to %s.", counted(count, "sample"))
