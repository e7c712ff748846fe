"""Starts a sweep's trials: one after another on this machine, or as a SLURM array."""

from dataclasses import replace

from launch.local import run_ranks
from launch.slurm import sbatch
from launch.slurm.container import IMAGE_VITSCALE, Container
from vitscale.console import log
from vitscale.distributed.signals import StopRequest
from vitscale.errors import Stopped, UnhealthyRunError, VitscaleError
from vitscale.tools.sweep.record import open_parent
from vitscale.tools.sweep.trials import Sweep
from vitscale.training.job import Job


def run_here(sweep: Sweep, jobs: list[Job], ranks: int) -> None:
    """Runs the unfinished trials one after another.

    Each has processes of its own, so that none inherits another's GPU memory.
    """
    stop, nested = StopRequest(), open_parent(sweep)
    for number, (trial, job) in enumerate(zip(sweep.trials, jobs, strict=True), 1):
        if job.is_finished():
            continue
        if stop.signal:
            raise Stopped("Stopped between trials. Run the same command to resume.")
        log.info("Trial %d of %d: %s", number, len(jobs), job.run.root.name)
        code = run_ranks([trial.stage, *trial.words, *nested], ranks, stop)
        if code and code != UnhealthyRunError.exit_code:  # A rate that diverges is a result.
            kind = Stopped if code == Stopped.exit_code else VitscaleError
            failure = kind(f"The sweep ended at {job.run.root.name}. The same command resumes it.")
            failure.exit_code = code
            raise failure


def table_script(
    title: str,
    sweep: Sweep,
    words: list[str],
    site: sbatch.Site,
    array: str | None,
    container: Container | None = None,
) -> str:
    """The job that ranks the trials once the array has ended, whether or not all succeeded."""
    program = IMAGE_VITSCALE if container else sbatch.VITSCALE
    command = " ".join(sbatch.shell_words([*program, "sweep", *words, "--table"]))
    if container:
        command = "\n".join([*container.shell_lines(), f'srun "${{container[@]}}" {command}'])
    # Foreign weights are read to identify them.
    memory = "12G" if any(trial.recipe.init for trial in sweep.trials) else "2G"
    options = {"ntasks": 1, "mem": memory, "dependency": f"afterany:{array}" if array else None}
    kept = [option for option in site.sbatch if "gres" not in option and "array" not in option]
    return replace(site, after=(), sbatch=kept).script(f"{title}-table", options, command)
