"""Stage 3, one task: settle the classes, hold out validation images, and deal samples to shards."""

import re
from collections import Counter

from pydantic import BaseModel

from data_prep import attempts
from data_prep.labels.plausibility import check_shard_labels
from data_prep.pixel_survey import review_pixels
from data_prep.shard_job import TRAIN, VAL, ShardJob, content_key, read_json, write_json
from data_prep.space import TAR_BYTES_A_SAMPLE
from data_prep.stages.check import read_report, report_names
from data_prep.stages.compare import Comparison, compare
from data_prep.stages.merge import MAX_COPIES, Frame, Sample, Tables
from data_prep.stages.scan import Scan
from vitscale.console import counted, log
from vitscale.data.intensity import Intensity
from vitscale.data.manifest import Manifest
from vitscale.data.multi_label import has_many_labels
from vitscale.errors import UserError
from vitscale.storage.locations import Location


class PlannedShard(BaseModel):
    split: str
    name: str
    key: str  # Of its list of samples in `specs/`.
    samples: int


class PlannedSplit(BaseModel):
    class_counts: list[int]
    duplicates: int = 0


class ShardPlan(BaseModel):
    reports: list[str]
    parts: list[str]
    classes: list[str]
    too_small: list[str]  # The classes that --min-per-class removed.
    splits: dict[str, PlannedSplit] = {}
    shards: list[PlannedShard] = []
    intensity: Intensity | None = None
    comparison: Comparison | None = None  # In an append.

    @property
    def key(self) -> str:
        shards = [(shard.name, shard.key) for shard in self.shards]
        return content_key([self.classes, shards, self.comparison and self.comparison.base])

    @classmethod
    def read(cls, job: ShardJob) -> "ShardPlan":
        return cls(**read_json(job.work / "plan.json"))


def plan_shards(job: ShardJob, scan: Scan) -> ShardPlan:
    reports = report_names(job, scan)
    tables, splits = Tables(job, reports), scan.layout.split_names
    found = {
        split: {n for s, names in tables.groups if s == split for n in names} for split in splits
    }
    if scan.labelled_shards:  # Other sources' classes were known, and checked, at the scan.
        scan.numbering.check(job, found)
    classes = scan.numbering.ordered(set().union(*found.values()))
    too_small = _small_classes(job, tables, splits[0], classes)
    classes = [name for name in classes if name not in too_small]

    plan = ShardPlan(
        reports=reports, parts=tables.parts, classes=classes, too_small=sorted(too_small)
    )
    files = (f for name in reports for part in read_report(job, name).parts for f, _ in part.files)
    plan.intensity = review_pixels(job, scan.layout, scan.scaling, tables.pixels, files)
    plan.intensity = plan.intensity or scan.source_intensity
    existing = job.existing() if job.append else None
    plan.comparison = compare(job, existing, tables) if existing else None
    dealers = {
        split: _Dealer(job, split, plan, _next_shard(existing, split))
        for split in splits + [VAL] * bool(job.val_per_class)
    }
    had = {split for split, _ in tables.known}
    holdout = _Holdout(job.val_per_class, tables, too_small) if job.val_per_class else None
    for sample in tables.samples(without=too_small):
        dealers[VAL if holdout and holdout.takes(sample) else sample.split].add(sample)
    if tables.leaked:
        images = counted(tables.leaked, "training image")
        log.warning("A held-out split has exact copies of %s. --exclude would remove them.", images)
    for split, dealer in dealers.items():
        dealer.flush()
        if any(dealer.totals.class_counts):
            plan.splits[split] = dealer.totals
        elif split in had or (had and split not in splits):
            continue  # The dataset has all that the source gives it.
        elif split == splits[0]:
            raise UserError(_why_empty(job, reports, split))
        elif split not in scan.layout.classless:  # The scan has warned of those.
            log.warning("%s", _why_empty(job, reports, split))
    numbering = scan.numbering
    if numbering.numbered and not (numbering.classes or numbering.label_names):
        counts = Counter(dict(zip(classes, plan.splits[splits[0]].class_counts, strict=True)))
        check_shard_labels(job, +counts)
    write_json(job.work / "plan.json", plan.model_dump())
    attempts.record(job, plan=plan.key)
    return plan


def _next_shard(existing: Manifest | None, split: str) -> int:
    shards = existing.splits[split].shards if existing and split in existing.splits else []
    names = (re.fullmatch(rf"{split}/{split}-(\d{{6}})\.tar", shard.path) for shard in shards)
    return max((int(name[1]) + 1 for name in names if name), default=0)


def _small_classes(job: ShardJob, tables: Tables, split: str, classes: list[str]) -> set[str]:
    if not job.min_per_class:
        return set()
    counts = Counter(
        n for sample in tables.samples() if sample.split == split for n in sample.labels
    )
    if counts and max(counts.values()) < job.min_per_class:
        raise UserError(
            f"No class has --min-per-class {job.min_per_class} images. "
            f"The largest has {max(counts.values())}."
        )
    return {name for name in classes if counts[name] < job.min_per_class}


class _Holdout:
    """Picks images of each class evenly along the order, leaving at least one to train on.

    Taking the first few would leave the early training shards short of the small classes. Images
    with several labels stay in train, unless the dataset is multi-label. Then an image is taken
    when any of its labels asks for it, and counts for all of them.
    """

    def __init__(self, per_class: int, tables: Tables, without: set[str]) -> None:
        sole, every, images, duplicates = Counter[str](), Counter[str](), 0, 0
        for sample in (each for each in tables.samples(without) if each.split == TRAIN):
            every.update(sample.labels)
            sole[sample.labels[0]] += len(sample.labels) == 1
            images, duplicates = images + 1, duplicates + len(sample.frames) - 1
        self._is_multi_label = has_many_labels(images, every.total(), duplicates)
        self._left = every if self._is_multi_label else sole
        self._wanted = {name: min(per_class, count - 1) for name, count in self._left.items()}
        self._trained: set[str] = set()

    def takes(self, sample: Sample) -> bool:
        names, left = sample.labels, self._left
        if sample.split != TRAIN or (len(names) > 1 and not self._is_multi_label):
            return False
        chance = int(sample.key[-12:], 16) / 16**12
        # Knuth's selection sampling.
        is_wanted = any(chance * left[name] < self._wanted[name] for name in names)
        taken = is_wanted and all(left[name] > 1 or name in self._trained for name in names)
        for name in names:
            left[name] -= 1
            self._wanted[name] -= taken
        if not taken:
            self._trained.update(names)
        return taken


class _Dealer:
    """Collects one split's samples, and writes a shard's list whenever it has enough."""

    def __init__(self, job: ShardJob, split: str, plan: ShardPlan, first: int) -> None:
        self._job, self._split, self._plan = job, split, plan
        self._parts_key = content_key(plan.parts)
        self._numbers = {name: number for number, name in enumerate(plan.classes)}
        self._samples: list[tuple[str, list[int], list[Frame]]] = []
        self._bytes, self._count, self._files = 0, first, 0
        self.totals = PlannedSplit(class_counts=[0] * len(plan.classes))

    def add(self, sample: Sample) -> None:
        labels = sorted(self._numbers[name] for name in sample.labels)
        self._samples.append((sample.key, labels, sample.frames))
        self._bytes += sample.frames[0][2] + TAR_BYTES_A_SAMPLE
        if len(sample.frames) > 1:
            self.totals.duplicates += len(sample.frames) - 1
        for label in labels:
            self.totals.class_counts[label] += 1
        self._files += len(sample.frames)
        is_full = self._bytes >= self._job.shard_bytes or self._files >= MAX_COPIES
        if is_full or len(self._samples) >= self._job.shard_samples:
            self.flush()

    def flush(self) -> None:
        if self._samples:
            key, name = (
                content_key([self._parts_key, self._samples]),
                f"{self._split}-{self._count:06d}",
            )
            write_json(self._job.work / "specs" / key, self._samples)
            shard = PlannedShard(split=self._split, name=name, key=key, samples=len(self._samples))
            self._plan.shards.append(shard)
            self._samples, self._bytes, self._count = [], 0, self._count + 1
            self._files = 0


def _why_empty(job: ShardJob, reports: list[str], split: str) -> str:
    reasons: Counter[str] = Counter()
    for report in (read_report(job, name) for name in reports):
        reasons.update(f.reason for f in (*report.rejected, *report.excluded) if f.split == split)
    listed = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
    why = f": {listed}" if listed else ""
    return f"{Location.of(job.source)} has no usable image for the {split} split{why}."
