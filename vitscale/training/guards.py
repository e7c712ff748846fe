"""Ends a run that has gone wrong before it wastes more of the cluster."""

from vitscale.console import log
from vitscale.errors import UnhealthyRunError
from vitscale.training.job import Job
from vitscale.training.resume import fork_command
from vitscale.weights.description import Progress

_NAMED_SAMPLES = 20
_SPIKE_TO_DIVERGENCE_STEPS = 1000  # A spike this shortly before is taken to be its beginning.


class Guards:
    """Counts skipped steps and damaged samples in `progress`. All ranks judge alike."""

    def __init__(self, job: Job, progress: Progress, is_leader: bool) -> None:
        self._job, self._progress, self._is_leader = job, progress, is_leader
        self._skipped_in_a_row = 0
        self._named: set[str] = set()

    def name_damaged(self, places: list[str]) -> None:
        for place in places:
            if len(self._named) < _NAMED_SAMPLES and place not in self._named:
                self._named.add(place)
                log.warning("Damaged, and replaced by another: %s", place)

    def check(
        self, applied: bool, damaged: int, loss_scaling: bool, is_spike: bool = False
    ) -> None:
        job, progress = self._job, self._progress
        progress.damaged_samples += damaged
        progress.skipped_steps += not applied
        is_finite = applied or is_spike
        self._skipped_in_a_row = 0 if is_finite else self._skipped_in_a_row + 1
        # In fp16 a few overflows are how the loss scale is found.
        if not is_finite and self._is_leader and not loss_scaling:
            log.warning("Step %d was skipped: its loss or gradient is not finite.", progress.step)
        if self._skipped_in_a_row >= job.recipe.train.max_skipped_steps:
            raise UnhealthyRunError(
                f"The run has diverged: the {self._skipped_in_a_row} steps up to {progress.step} "
                "had no finite gradient. Its checkpoints are from before that.\n"
                "Try a lower train.lr, a longer warm-up, train.clip=1, or bf16 in place of fp16. "
                + self._way_back()
            )
        # Judged over at least an epoch, so that one early find does not end the run.
        seen = max(job.samples, job.images_after(progress.step))
        if progress.damaged_samples > job.recipe.data.max_damaged * seen:
            raise UnhealthyRunError(
                f"{progress.damaged_samples} samples were damaged, which is more than "
                f"data.max_damaged={job.recipe.data.max_damaged} allows.\n"
                f"Find the damaged shards with: vitscale verify {job.dataset.root}"
            )

    def _way_back(self) -> str:
        job, progress = self._job, self._progress
        trouble = progress.step - self._skipped_in_a_row
        if progress.spikes and trouble - progress.spikes[-1] < _SPIKE_TO_DIVERGENCE_STEPS:
            trouble = progress.spikes[-1]
        lower = {"train.lr": job.recipe.train.lr / 2}
        for step in (trouble - job.recipe.spikes.window, trouble) if self._is_leader else ():
            if command := fork_command(job, step, lower):
                return f"To go on from before it with other settings, fork the run:\n  {command}"
        return "Start again with them in another run.dir."
