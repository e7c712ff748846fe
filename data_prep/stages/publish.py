"""Writes a dataset's top-level files. The manifest goes last: it makes new splits readable."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from data_prep import attempts
from data_prep.preview import contact_sheet
from data_prep.shard_job import EXCLUDED, PREVIEW, REJECTS, ShardJob, write_json
from data_prep.stages.check import LeftOut
from data_prep.stages.write import Receipt
from vitscale.data.intensity import Intensity
from vitscale.data.manifest import Dataset, Manifest, Split
from vitscale.errors import UserError
from vitscale.storage.locations import Location

TIMM_INFO = "_info.json"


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
    rejections = _write_list(job.root / REJECTS, manifest, rejected)
    exclusions = _write_list(job.root / EXCLUDED, manifest, excluded)
    is_first = not manifest.splits
    for name, split in splits.items():
        counts = {"rejected": dict(rejections[name]), "excluded": dict(exclusions[name])}
        manifest.splits[name] = split.model_copy(update=counts)
    if is_first:
        (job.root / PREVIEW).write(contact_sheet(Dataset(job.root, manifest), next(iter(splits))))
    _write_timm_info(job.root, manifest)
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


def _write_list(
    file: Location, earlier: Manifest, files: Iterable[LeftOut]
) -> dict[str, Counter[str]]:
    """Add to the earlier splits' lines, and count the new ones by split and reason."""
    text, reasons = bytearray(), defaultdict[str, Counter[str]](Counter)
    for line in file.read().splitlines(keepends=True) if earlier.splits and file.exists() else ():
        if json.loads(line)["split"] in earlier.splits:
            text += line
    for left_out in files:
        text += json.dumps(left_out._asdict()).encode() + b"\n"
        reasons[left_out.split][left_out.reason] += 1
    file.write(text)
    return reasons


def _write_timm_info(root: Location, manifest: Manifest) -> None:
    """timm opens only shards inside the folder. An _info.json that is not ours is left alone."""
    file = root / TIMM_INFO
    if file.exists() and not file.read(0, 100).startswith(b'{"writer": "vitscale"'):
        return
    splits = {
        name: {
            "name": name,
            "num_samples": split.samples,
            "filenames": [shard.path for shard in split.shards],
            "shard_lengths": [shard.samples for shard in split.shards],
        }
        for name, split in manifest.splits.items()
        if all(shard.tar(root) == root / shard.path for shard in split.shards)
    }
    write_json(file, {"writer": "vitscale", "splits": splits})
