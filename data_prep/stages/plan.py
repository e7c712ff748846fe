"""Stage 3, one task: settle the classes, keep the splits apart, and deal samples to shards."""

import re
from collections import Counter

from pydantic import BaseModel

from data_prep import record
from data_prep.ambiguity import AmbiguousError
from data_prep.attempts import Writer
from data_prep.labels.plausibility import check_shard_labels
from data_prep.pixel_survey import review_pixels
from data_prep.shard_job import VAL, ShardJob, content_key, read_json, write_json
from data_prep.space import TAR_BYTES_A_SAMPLE
from data_prep.stages.check import LeftOut, read_report, report_names
from data_prep.stages.compare import Comparison, compare
from data_prep.stages.holdout import hold_out
from data_prep.stages.leaks import leave_out_leaks
from data_prep.stages.merge import MAX_COPIES, Frame, Sample, Tables
from data_prep.stages.rejects import refuse_mostly_rejected
from data_prep.stages.scan import Scan
from vitscale.console import log
from vitscale.data.intensity import Intensity
from vitscale.data.manifest import Command, Manifest
from vitscale.errors import UserError
from vitscale.storage.locations import Location


class PlannedShard(BaseModel):
    """A shard that is to be written."""

    split: str
    name: str
    key: str  # Of its list of samples in `specs/`.
    samples: int


class PlannedSplit(BaseModel):
    """The totals of a split that is to be written."""

    class_counts: list[int]
    duplicates: int = 0
    negatives: int = 0
    grouped: bool = False


class ShardPlan(BaseModel):
    """The plan stage's result: the classes, the splits and the shards to write."""

    base: str  # A key of the dataset as it was planned for.
    command: Command
    exclusions: list[str]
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
        return content_key([self.classes, shards, self.base, self.command.model_dump()])

    @classmethod
    def read(cls, job: ShardJob) -> "ShardPlan":
        return cls(**read_json(job.work / "plan.json"))


def dataset_key(manifest: Manifest | None) -> str:
    return content_key(manifest and manifest.model_dump())


def read_left_out(job: ShardJob) -> list[LeftOut]:
    """The files that the plan leaves out to keep the splits apart."""
    return [LeftOut(*fields) for fields in read_json(job.work / "left-out.json")]


def plan_shards(writer: Writer, scan: Scan) -> ShardPlan:
    job, existing = writer.job, writer.job.existing()
    reports = report_names(job, scan)
    tables, splits = Tables(job, reports), scan.layout.split_names
    rejected = (file for name in reports for file in read_report(job, name).rejected)
    refuse_mostly_rejected(job, tables.usable, tables.unusable, rejected)
    found = {
        split: {n for s, names in tables.placements if s == split for n in names}
        for split in splits
    }
    if scan.labelled_shards:  # Other sources' classes were known, and checked, at the scan.
        scan.numbering.check(job, found)
    classes = scan.numbering.ordered(set().union(*found.values()))
    files = (f for name in reports for part in read_report(job, name).parts for f, _ in part.files)
    intensity = tables.scaling = review_pixels(job, scan.layout, scan.scaling, tables.pixels, files)

    comparison = compare(job, existing, tables) if existing and job.append else None
    if existing and comparison:
        _refuse_unlike_append(job, existing, tables, comparison)
    left_out = leave_out_leaks(job, tables, scan.exclusions)
    too_small = _small_classes(job, tables, splits[0], classes)
    classes = [name for name in classes if name not in too_small]
    held: set[int] = set()
    written = list(splits)
    if record.makes_val(job, splits):
        held, copies = hold_out(job, tables, classes, too_small)
        left_out += copies
        written.append(VAL)

    options = record.recorded_options(job)
    plan = ShardPlan(
        base=dataset_key(existing),
        command=Command(
            splits=written,
            options=options,
            inputs=scan.content,
            unlisted=sorted(tables.unlisted),
            found_groups=scan.layout.group_pattern,
        ),
        exclusions=scan.exclusions,
        reports=reports,
        parts=tables.parts,
        classes=classes,
        too_small=sorted(too_small),
        intensity=intensity or scan.source_intensity,
        comparison=comparison,
    )
    planners = {s: _ShardPlanner(writer, s, plan, _next_shard(existing, s)) for s in written}
    for sample in tables.samples(without=too_small):
        planners[VAL if held and sample.numbers[0] in held else sample.split].add(sample)
    for split, planner in planners.items():
        planner.flush()
        if planner.has_samples:
            plan.splits[split] = planner.totals
        elif job.append and (tables.usable[split] or split not in splits):
            continue  # The dataset has all that the source can give it.
        elif split not in splits:
            raise UserError(
                "--val-per-class cannot hold out any image, since each class has only one image, "
                "copies of one, or one group. Check the groups, or leave out --val-per-class."
            )
        elif split == splits[0]:
            raise UserError(_why_empty(job, reports, left_out, split))
        elif split not in scan.layout.classless:
            log.warning("%s", _why_empty(job, reports, left_out, split))
    numbering = scan.numbering
    if (
        numbering.numbered
        and splits[0] in plan.splits
        and not (numbering.classes or numbering.label_names)
    ):
        counts = Counter(dict(zip(classes, plan.splits[splits[0]].class_counts, strict=True)))
        check_shard_labels(job, +counts)
    writer.write_json(job.work / "left-out.json", left_out)
    writer.write_json(job.work / "plan.json", plan.model_dump())
    writer.record(plan=plan.key)
    return plan


def _refuse_unlike_append(
    job: ShardJob, existing: Manifest, tables: Tables, comparison: Comparison
) -> None:
    """Stop if an append evidently lacks an option that the dataset cannot supply."""
    earlier = record.last_command(job)
    for option, kind, value in (
        ("labels", "a label file", "LABEL_FILE"),
        ("split_lists", "a split list", ("LIST_FILE",)),
    ):
        is_missing = earlier and option in earlier.options and not getattr(job, option)
        if is_missing and comparison.duplicates:
            evidence = (
                f"{job.root} has some of these images already, and they were read with {kind}. "
                "Without it, the images that it leaves out of training would be added."
            )
            raise AmbiguousError(job, evidence, {"To read them as before": {option: value}})
    sides = [split.short_sides for split in existing.splits.values()]
    greatest = max(side for *_, side in sides)
    may_be_shrunk = not earlier and any(median == greatest for _, median, _ in sides)
    if may_be_shrunk and not job.short_side and tables.short_side > greatest:
        evidence = (
            f"Most images in {job.root} have a short side of {greatest} px and none has more, but "
            f"the new ones have up to {tables.short_side}. The release that made it did not record "
            "--short-side."
        )
        readings = {
            "To shrink the new images likewise": {"short_side": greatest},
            "To keep their size": {"short_side": tables.short_side},
        }
        raise AmbiguousError(job, evidence, readings)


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


class _ShardPlanner:
    """Collects one split's samples, and writes a shard's list whenever it has enough."""

    def __init__(self, writer: Writer, split: str, plan: ShardPlan, first: int) -> None:
        self._writer, self._job, self._split, self._plan = writer, writer.job, split, plan
        self._parts_key = content_key(plan.parts)
        self._numbers = {name: number for number, name in enumerate(plan.classes)}
        self._samples: list[tuple[str, list[int], list[Frame]]] = []
        self._bytes, self._count, self._files = 0, first, 0
        self.has_samples = False
        self.totals = PlannedSplit(class_counts=[0] * len(plan.classes))

    def add(self, sample: Sample) -> None:
        labels = sorted(self._numbers[name] for name in sample.labels)
        self._samples.append((sample.key, labels, sample.frames))
        self._bytes += sample.frames[0][2] + TAR_BYTES_A_SAMPLE
        if len(sample.frames) > 1:
            self.totals.duplicates += len(sample.frames) - 1
        if not labels:
            self.totals.negatives += 1
        if sample.groups and not self.totals.grouped:
            self.totals.grouped = True
        for label in labels:
            self.totals.class_counts[label] += 1
        self._files += len(sample.frames)
        is_full = self._bytes >= self._job.shard_bytes or self._files >= MAX_COPIES
        if is_full or len(self._samples) >= self._job.shard_samples:
            self.flush()

    def flush(self) -> None:
        if self._samples:
            key = content_key([self._parts_key, self._plan.intensity, self._samples])
            name = f"{self._split}-{self._count:06d}"
            self._writer.check()
            write_json(self._job.work / "specs" / key, self._samples)
            shard = PlannedShard(split=self._split, name=name, key=key, samples=len(self._samples))
            self._plan.shards.append(shard)
            self._samples, self._bytes, self._count = [], 0, self._count + 1
            self._files, self.has_samples = 0, True


def _why_empty(job: ShardJob, reports: list[str], left_out: list[LeftOut], split: str) -> str:
    reasons = Counter(file.reason for file in left_out if file.split == split)
    example = None
    for report in (read_report(job, name) for name in reports):
        reasons.update(f.reason for f in (*report.rejected, *report.excluded) if f.split == split)
        example = example or next((f for f in report.rejected if f.split == split), None)
    listed = ", ".join(f"{count} {reason}" for reason, count in reasons.most_common())
    detail = f"\nFor example, {example.explanation}" if example else ""
    why = f": {listed}" if listed else ""
    return f"{Location.of(job.source)} has no usable image for the {split} split{why}.{detail}"
