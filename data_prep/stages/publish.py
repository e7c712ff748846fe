"""Writes a dataset's top-level files. The manifest goes last: it makes new splits readable."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from data_prep import attempts
from data_prep.preview import contact_sheet
from data_prep.shard_job import EXCLUDED, PREVIEW, REJECTS, ShardJob
from data_prep.stages.check import LeftOut
from data_prep.stages.write import Receipt
from data_prep.top_files import write_list, write_timm_info
from vitscale.data.intensity import Intensity
from vitscale.data.manifest import Dataset, Manifest, Split
from vitscale.errors import UserError


def new_split(
    receipts: Sequence[Receipt], class_counts: list[int], duplicates: int, shuffled: bool
) -> Split:
    """`publish` fills in what was left out."""
    return Split(
        samples=sum(receipt.shard.samples for receipt in receipts),
        duplicates=duplicates,
        rejected={},
        excluded={},
        shuffled=shuffled,
        short_sides=_spread([receipt.short_sides for receipt in receipts]),
        long_sides=_spread([receipt.long_sides for receipt in receipts]),
        class_counts=class_counts,
        shards=[receipt.shard for receipt in receipts],
    )


def publish(
    job: ShardJob,
    classes: list[str],
    dropped_classes: list[str],
    splits: dict[str, Split],
    rejected: Iterable[LeftOut],
    excluded: Iterable[LeftOut],
    intensity: Intensity | None = None,
) -> Manifest:
    job.check_free(list(splits), copying=False)
    manifest = job.existing() or Manifest(
        classes=classes, dropped_classes=dropped_classes, splits={}
    )
    if manifest.classes != classes or (intensity and manifest.intensity not in (None, intensity)):
        raise UserError(f"{job.root} has gained a split meanwhile. Run this command again.")
    manifest.intensity = manifest.intensity or intensity
    rejections = write_list(job.root / REJECTS, manifest, map(LeftOut._asdict, rejected))
    exclusions = write_list(job.root / EXCLUDED, manifest, map(LeftOut._asdict, excluded))
    is_first = not manifest.splits
    for name, split in splits.items():
        counts = {"rejected": dict(rejections[name]), "excluded": dict(exclusions[name])}
        manifest.splits[name] = split.model_copy(update=counts)
    if is_first:
        (job.root / PREVIEW).write(contact_sheet(Dataset(job.root, manifest), next(iter(splits))))
    write_timm_info(job.root, manifest)
    manifest.write(job.root)
    return manifest


def discard_work(job: ShardJob) -> None:
    attempts.discard(job, attempts.read_attempt(job) or attempts.Attempt.of(job))


def _spread(counters: list[Counter[int]]) -> tuple[int, int, int]:
    total: Counter[int] = Counter()
    for counter in counters:
        total.update(counter)
    sides = sorted(total)
    middle = np.searchsorted(np.cumsum([total[side] for side in sides]), total.total() / 2)
    return sides[0], sides[middle], sides[-1]
