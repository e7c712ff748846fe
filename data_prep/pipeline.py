"""The five stages of sharding, in one process pool or one SLURM job at a time."""

from functools import partial

from data_prep import attempts
from data_prep.pool import run_tasks
from data_prep.shard_job import ShardJob
from data_prep.sources.source import Source
from data_prep.stages.check import map_task, report_names
from data_prep.stages.commit import commit
from data_prep.stages.plan import ShardPlan, plan_shards
from data_prep.stages.publish import discard_work
from data_prep.stages.scan import Scan, inputs_key, scan
from data_prep.stages.write import write_shard
from vitscale.data.manifest import Manifest
from vitscale.errors import UserError

STAGES = ("scan", "check", "plan", "write", "commit")
ARRAY_STAGES = ("check", "write")


def shard(job: ShardJob, workers: int = 1) -> Manifest:
    """The result does not depend on `workers`, and a rerun does only what is missing."""
    Source(job.source)  # A mistyped one is refused before anything is written.
    with attempts.locked(job) as check_lock:
        if attempts.finish_published(job, partial(inputs_key, job)):
            return Manifest.read(job.root)
        resuming = job.work.exists() or attempts.read_attempt(job)
        try:
            for stage in STAGES:
                check_lock()
                _run(job, stage, workers)
                if stage == "scan":  # The same source, with other options, replaces an attempt.
                    source = attempts.Attempt.of(job).source
                    attempts.discard_others(job, lambda other: other.source == source)  # noqa: B023
        except UserError:
            check_lock()
            if attempts.read_attempt(job):
                attempts.own_attempt(job)
            # A refused append leaves no trace. Other work is kept if a rerun would be glad of it.
            parts = (job.work / "parts").entries()
            if job.append or not (resuming or any(name.endswith(".bin") for name in parts)):
                discard_work(job)
            raise
    return Manifest.read(job.root)


def run_stage(job: ShardJob, stage: str, workers: int, share: int = 0, shares: int = 1) -> None:
    """Of an array stage's tasks, this runs every `shares`-th, starting at `share`."""
    if stage in ARRAY_STAGES:
        _run(job, stage, workers, share, shares)
        return
    with attempts.locked(job, wait=True):
        is_done = attempts.finish_published(job, partial(inputs_key, job))
        if not (is_done and stage == STAGES[-1]):
            _run(job, stage, workers)


def _run(job: ShardJob, stage: str, workers: int, share: int = 0, shares: int = 1) -> None:
    if stage != "scan":
        attempts.own_attempt(job)
    if stage == "scan":
        scan(job)
    elif stage == "check":
        listing = Scan.read(job)
        sizes = {n: task.bytes for n, task in enumerate(listing.tasks) if n % shares == share}
        task = partial(_check, job, listing, report_names(job, listing))
        run_tasks(stage, task, sizes, workers, in_bytes=True)
    elif stage == "plan":
        plan_shards(job, Scan.read(job))
    elif stage == "write":
        plan = ShardPlan.read(job)
        sizes = {n: shard.samples for n, shard in enumerate(plan.shards) if n % shares == share}
        run_tasks(stage, partial(_write, job, plan, plan.key), sizes, workers)
    else:
        commit(job, ShardPlan.read(job))


def _check(job: ShardJob, listing: Scan, names: list[str], number: int) -> None:
    attempts.own_attempt(job)
    map_task(job, listing, number, names[number])


def _write(job: ShardJob, plan: ShardPlan, key: str, number: int) -> None:
    attempts.own_attempt(job, key)
    write_shard(job, plan.parts, plan.shards[number], plan.intensity)
