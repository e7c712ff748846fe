"""The evaluations during a run: held-out accuracy, also of the averaged weights, and few-shot."""

from collections.abc import Callable
from dataclasses import dataclass

from vitscale.data.workers import Workers
from vitscale.distributed.world import World
from vitscale.errors import Stopped
from vitscale.evaluation.accuracy import judge
from vitscale.evaluation.fewshot.scoring import score_fewshot
from vitscale.evaluation.inference import Inference
from vitscale.training.job import Job
from vitscale.training.zero.engine import Engine
from vitscale.training.zero.state import TrainingState
from vitscale.weights.description import Progress


@dataclass(frozen=True)
class Validation:
    job: Job
    engine: Engine
    state: TrainingState
    world: World
    workers: int | Workers

    def is_due(self, step: int) -> bool:
        return self._validates_at(step) or self._probes_at(step)

    def run(self, progress: Progress, between_batches: Callable[[], None]) -> dict[str, float]:
        """The metrics that are due. If `between_batches` raises Stopped, those finished by then."""
        job, engine, row = self.job, self.engine, dict[str, float]()
        sizes = job.micro_batch_size, self.workers
        inference = Inference(engine, job.model, self.world, engine.device, *sizes, between_batches)
        engine.deepspeed.eval()
        try:
            if self._validates_at(progress.step):
                row |= self._accuracy(inference, "val_")
                if engine.step_was_applied and row["val_top1"] > (progress.best_top1 or 0):
                    progress.best_top1, progress.best_step = row["val_top1"], progress.step
                if job.recipe.train.average:
                    with self.state.averaged():
                        row |= self._accuracy(inference, "val_average_")
            if job.probe and self._probes_at(progress.step):
                for shots, scores in score_fewshot(inference, job.probe).items():
                    row |= {f"fewshot_{shots}": scores.mean, f"fewshot_{shots}_std": scores.std}
        except Stopped:
            pass  # The loop finds the request too, and saves.
        return row

    def _accuracy(self, inference: Inference, prefix: str) -> dict[str, float]:
        scores = judge(inference, self.job.validation_samples()).scores()
        return {prefix + name: value for name, value in scores.items()}

    def _validates_at(self, step: int) -> bool:
        job = self.job
        return bool(job.val_split) and (step == job.steps or step % job.validate_every == 0)

    def _probes_at(self, step: int) -> bool:
        job = self.job
        every = job.recipe.fewshot.every or job.validate_every
        return bool(job.probe) and (step == job.steps or step % every == 0)
