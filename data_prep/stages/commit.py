"""Stage 5, one task: total the shards and the files left out, and publish the splits."""

from collections import Counter
from collections.abc import Iterator

from data_prep import attempts
from data_prep.shard_job import ShardJob, is_shard_file, unpublished_files
from data_prep.stages.append import check_unchanged, publish_append
from data_prep.stages.check import OVERLAP, LeftOut, read_report
from data_prep.stages.plan import ShardPlan
from data_prep.stages.publish import discard_work, new_split, publish
from data_prep.stages.write import read_receipt
from vitscale.console import counted, log
from vitscale.data.manifest import Manifest
from vitscale.errors import UserError


def commit(job: ShardJob, plan: ShardPlan) -> Manifest:
    attempts.own_attempt(job, plan.key)
    existing = check_unchanged(job, plan.comparison) if plan.comparison else job.existing()
    splits = {}
    for name, planned in plan.splits.items():
        found = [read_receipt(job, shard) for shard in plan.shards if shard.split == name]
        receipts = [receipt for receipt in found if receipt]
        if len(receipts) < len(found):
            raise UserError(f"Some shards of {name} were not written. Run this command again.")
        splits[name] = new_split(receipts, planned.class_counts, planned.duplicates, shuffled=True)
        current = {file for shard in splits[name].shards for file in (shard.path, shard.index)}
        # Leftovers of an attempt that was cut short.
        for file in unpublished_files(job.root, existing, name):
            if is_shard_file(name, file) and f"{name}/{file}" not in current:
                (job.root / name / file).remove()

    rejected = (file for name in plan.reports for file in read_report(job, name).rejected)
    matched: Counter[str] = Counter()
    excluded = _excluded(job, plan, matched)
    if plan.comparison and existing:
        manifest = publish_append(job, plan, existing, splits, rejected, excluded)
    else:
        attempts.record(job, publishing=list(splits))
        manifest = publish(
            job, plan.classes, plan.too_small, splits, rejected, excluded, plan.intensity
        )
    if job.exclude:
        copies, originals = counted(matched.total(), "file"), counted(len(matched), "image")
        log.info("Overlap: %s left out as copies of %s of --exclude.", copies, originals)
    discard_work(job)
    return manifest


def _excluded(job: ShardJob, plan: ShardPlan, matched: Counter[str]) -> Iterator[LeftOut]:
    too_small = set(plan.too_small)
    for report in (read_report(job, name) for name in plan.reports):
        matched.update(file.detail for file in report.excluded if file.reason == OVERLAP)
        yield from report.excluded
        for part in report.parts if too_small else ():
            for file, group in part.files:
                split, names = part.groups[group]
                if too_small.issuperset(names):
                    yield LeftOut(split, file, "class too small", names[0])
