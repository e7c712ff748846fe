"""Sharding as a chain of SLURM jobs, two of which are arrays."""

from dataclasses import replace

from data_prep.pipeline import ARRAY_STAGES, STAGES
from data_prep.shard_job import TRAIN, ShardJob
from data_prep.sources.source import Source
from launch.slurm import sbatch
from vitscale.errors import UserError


def stage_script(job: ShardJob, stage: str, site: sbatch.Site, tasks: int, workers: int) -> str:
    settings = job.model_dump_json(exclude_defaults=True)
    command = " ".join(sbatch.shell_words([*sbatch.VITSCALE, "shard-stage", stage, settings]))
    options: dict[str, object] = {"ntasks": 1, "mem-per-cpu": "4G", "requeue": True}
    if stage in ARRAY_STAGES:
        options |= {"array": f"0-{tasks - 1}", "cpus-per-task": workers, "mem-per-cpu": "1500M"}
        options["output"] = f"{sbatch.FOLDER}/%x-%A_%a.out"
        command += f' \\\n    --workers {workers} --shares {tasks} --share "$SLURM_ARRAY_TASK_ID"'
    return site.script(f"shard-{stage}", options, command)


def scripts(job: ShardJob, site: sbatch.Site, tasks: int, workers: int) -> list[str]:
    """The scripts as they would be submitted, less each one's dependency on the one before."""
    return [stage_script(job, stage, site, tasks, workers) for stage in STAGES]


def submit_chain(job: ShardJob, site: sbatch.Site, tasks: int, workers: int) -> str:
    """Submit a job for each stage. Returns the id of the last job, for others to wait on."""
    if job.exist_ok:
        raise UserError("--exist-ok may leave no job to wait for, so it cannot go with --slurm.")
    if not site.after:
        Source(job.source)
    job.check_free([job.split or TRAIN])
    after = site.after
    for stage in STAGES:
        script = stage_script(job, stage, replace(site, after=after), tasks, workers)
        after = [sbatch.submit(f"shard-{stage}", script)]
    return after[0]
