"""Counts the samples that cannot be read, and ends a run that has too many."""

from collections.abc import Mapping

from vitscale.console import log
from vitscale.data.loader import Batch
from vitscale.errors import UnhealthyRunError
from vitscale.training.callback import Callback, Step

_MOST_NAMED = 20


class DamagedSamples(Callback):
    """Counts the samples that the loader has replaced. Each rank names the first few of its own."""

    def __init__(self) -> None:
        self._named: set[str] = set()
        self._count = 0  # On this rank, in this step.

    def pre_forward(self, batch: Batch) -> None:
        self._count += len(batch.damaged)
        for place in batch.damaged.values():
            if len(self._named) < _MOST_NAMED and place not in self._named:
                self._named.add(place)
                log.warning("Damaged, and replaced by another: %s", place)

    def rank_flags(self) -> Mapping[str, float]:
        count, self._count = self._count, 0
        return {"damaged_samples": count}

    def post_step(self, step: Step) -> None:
        job, progress = self.trainer.job, self.trainer.progress
        progress.damaged_samples += int(step.rank_flags["damaged_samples"].sum())
        # Judged over at least an epoch, so that one early find does not end the run.
        seen = max(job.samples, job.images_after(step.number))
        if progress.damaged_samples > job.recipe.data.max_damaged * seen:
            raise UnhealthyRunError(
                f"{progress.damaged_samples} samples were damaged, which is more than "
                f"data.max_damaged={job.recipe.data.max_damaged} allows.\n"
                f"Find the damaged shards with: vitscale verify {job.dataset.root}"
            )

    def metrics(self, step: Step) -> Mapping[str, float]:
        return {"damaged_samples": self.trainer.progress.damaged_samples}
