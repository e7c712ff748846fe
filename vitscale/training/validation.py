"""The evaluations during a run: held-out accuracy, also of the averaged weights, few-shot,
and the user's evaluator.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from vitscale.config.plugins import Plugin
from vitscale.console import log
from vitscale.data.reader import SplitReader
from vitscale.data.workers import Workers
from vitscale.distributed.world import World
from vitscale.errors import Stopped, VitscaleError
from vitscale.evaluation.accuracy import judge
from vitscale.evaluation.fewshot.scoring import score_fewshot
from vitscale.evaluation.inference import Inference
from vitscale.training.job import Job
from vitscale.training.outcomes import METRIC_NAME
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
        evaluates = bool(self.job.recipe.eval.evaluator) and self._is_time(step)
        return evaluates or self._validates_at(step) or self._probes_at(step)

    def run(self, progress: Progress, between_batches: Callable[[], None]) -> dict[str, float]:
        """The metrics that are due. If `between_batches` raises Stopped, those finished by then."""
        job, engine, row = self.job, self.engine, dict[str, float]()
        inference = self._inference(between_batches)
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
            if (evaluator := job.recipe.plugin("evaluator")) and self._is_time(progress.step):
                row |= _evaluated(evaluator, inference, job.evaluator_samples())
        except Stopped:
            pass  # The loop finds the request too, and saves.
        return row

    def try_evaluator(self, between_batches: Callable[[], None]) -> None:
        """Before training, so that a mistake in it costs no steps."""
        if evaluator := self.job.recipe.plugin("evaluator"):
            inference, samples = self._inference(between_batches), self.job.evaluator_samples()
            try:
                _evaluated(evaluator, inference, samples)
            except VitscaleError:
                raise
            except Exception as error:
                raise evaluator.failure("fails on the untrained model", error) from None

    def _inference(self, between_batches: Callable[[], None]) -> Inference:
        job, engine = self.job, self.engine
        engine.eval()
        sizes = job.micro_batch_size, self.workers
        return Inference(engine, job.model, self.world, engine.device, *sizes, between_batches)

    def _accuracy(self, inference: Inference, prefix: str) -> dict[str, float]:
        scores = judge(inference, self.job.validation_samples()).scores()
        return {prefix + name: value for name, value in scores.items()}

    def _is_time(self, step: int) -> bool:
        return step == self.job.steps or step % self.job.validate_every == 0

    def _validates_at(self, step: int) -> bool:
        return bool(self.job.val_split) and self._is_time(step)

    def _probes_at(self, step: int) -> bool:
        job = self.job
        every = job.recipe.fewshot.every or job.validate_every
        return bool(job.probe) and (step == job.steps or step % every == 0)


def _evaluated(evaluator: Plugin, inference: Inference, samples: SplitReader) -> dict[str, float]:
    """A result that cannot be trusted is left out, and does not end the run."""
    with torch.no_grad():
        returned = evaluator(inference, samples)
    try:
        scores = {f"eval_{name}": float(value) for name, value in sorted(returned.items())}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        scores = None
    everyones: list[Any] = [None] * inference.world.size
    dist.all_gather_object(everyones, scores)
    if None in everyones or scores is None or not all(map(METRIC_NAME.fullmatch, scores)):
        problem = "must return a dict from names (letters, digits and underscores) to numbers"
    elif any(not _are_close(scores, others) for others in everyones):
        problem = "gives each rank another result. Add up the ranks' totals with inference.summed"
    else:
        return scores
    if inference.world.is_leader:
        log.warning("Nothing is logged for %s, which %s.", evaluator, problem)
    return {}


def _are_close(one: dict[str, float], other: dict[str, float]) -> bool:
    return one.keys() == other.keys() and np.allclose(
        list(one.values()), list(other.values()), rtol=1e-5, equal_nan=True
    )
