"""The evaluations during a run: held-out metrics, also of the averaged weights, few-shot, k-NN,
the effective rank of features that are learned without labels, and the user's evaluator.
"""

from collections.abc import Callable, Iterator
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
from vitscale.errors import UserError, VitscaleError
from vitscale.evaluation.fewshot.scoring import score_fewshot
from vitscale.evaluation.inference import Inference
from vitscale.evaluation.metrics.assess import assess
from vitscale.evaluation.metrics.assessment import Assessment
from vitscale.evaluation.metrics.diagnoses import collapse
from vitscale.evaluation.metrics.intervals import logged, of_accuracy
from vitscale.evaluation.metrics.metric_intervals import intervals
from vitscale.evaluation.probes.features import effective_rank
from vitscale.evaluation.probes.knn import score_knn
from vitscale.evaluation.splits import spread
from vitscale.training.best import validates_multi_label
from vitscale.training.engine.state import TrainingState
from vitscale.training.engine.zero import DTYPES, Engine
from vitscale.training.job import Job
from vitscale.training.outcomes import METRIC_NAME
from vitscale.training.teachers import computing_in

_RANKED_IMAGES = 2048
SCORE_KEYS = ("val_", "fewshot_", "knn_", "eval_", "effective_rank")  # How their names start.


@dataclass
class Validation:
    job: Job
    engine: Engine
    state: TrainingState
    world: World
    workers: int | Workers
    has_collapsed: bool = False  # At the last validation.

    def is_due(self, step: int) -> bool:
        evaluates = bool(self.job.recipe.eval.evaluator) and self._is_time(step)
        probes = self._probes_at(step) or self._searches_at(step) or self._ranks_at(step)
        return evaluates or probes or self._validates_at(step)

    def before_training(self, between_batches: Callable[[], None]) -> dict[str, float]:
        """The measures of the starting model's features, which later ones are compared with."""
        self.try_evaluator(between_batches)
        if not (self._searches_at(0) or self._ranks_at(0)):
            return {}
        return dict(self._of_features(self._inference(between_batches), 0))

    def run(self, step: int, between_batches: Callable[[], None]) -> dict[str, float]:
        """The metrics that are due. `between_batches` may raise Stopped."""
        job, row = self.job, dict[str, float]()
        inference = self._inference(between_batches)
        if self._validates_at(step):
            found = self._assess(inference)
            row |= _prefixed("val_", found)
            self._warn_of_collapse(found, step)
            if job.recipe.train.average:
                with self.state.averaged():
                    row |= _prefixed("val_average_", self._assess(inference))
        if job.probe and self._probes_at(step):
            for shots, scores in score_fewshot(inference, job.probe).items():
                row |= logged(f"fewshot_{shots}", scores.mean, scores.interval)
                row[f"fewshot_{shots}_std"] = scores.std
        row.update(self._of_features(inference, step))
        if (evaluator := job.recipe.plugin("evaluator")) and self._is_time(step):
            row |= _evaluated(evaluator, inference, job.sampling.held_out_reader())
        return row

    def try_evaluator(self, between_batches: Callable[[], None]) -> None:
        """Before training, so that a mistake in it costs no steps."""
        if evaluator := self.job.recipe.plugin("evaluator"):
            inference, samples = (
                self._inference(between_batches),
                self.job.sampling.held_out_reader(),
            )
            try:
                scores = _evaluated(evaluator, inference, samples)
            except VitscaleError:
                raise
            except Exception as error:
                raise evaluator.failure("fails on the untrained model", error) from None
            best = self.job.recipe.train.best_metric
            if best and best.startswith("eval_") and best not in scores:
                refusal = UserError(
                    f"train.best_metric is {best}, but {evaluator} gives {', '.join(scores)}."
                )
                refusal.on_all_ranks = True
                raise refusal

    def _inference(self, between_batches: Callable[[], None]) -> Inference:
        job, engine = self.job, self.engine
        engine.eval()
        sizes = job.layout.micro_batch_size, self.workers
        model = self._result if job.objective.result else engine
        return Inference(model, job.model, self.world, engine.device, *sizes, between_batches)

    def _result(self, images: torch.Tensor, **options: Any) -> torch.Tensor:
        with computing_in(DTYPES[self.engine.precision], images.device):
            return self.state.result(images, **options)

    def _of_features(self, inference: Inference, step: int) -> Iterator[tuple[str, float]]:
        job = self.job
        if job.neighbours and self._searches_at(step):
            k = job.recipe.knn.k
            top1, count = score_knn(inference, job.neighbours, [k])
            yield from logged("knn_top1", top1[k], of_accuracy(top1[k], count)).items()
        if self._ranks_at(step):
            images = spread(job.dataset, job.recipe.data.train_split, _RANKED_IMAGES)
            yield "effective_rank", effective_rank(inference, images)

    def _assess(self, inference: Inference) -> Assessment:
        job = self.job
        return assess(
            inference, job.sampling.held_out_reader(), multi_label=validates_multi_label(job)
        )

    def _warn_of_collapse(self, found: Assessment, step: int) -> None:
        """When it begins, and at the end. Every model starts so, hence not early in the run."""
        job, is_last = self.job, step == self.job.steps
        if is_last or step > max(job.warmup_steps, job.steps // 10):
            doubt = collapse(found)
            if doubt and self.world.is_leader and (is_last or not self.has_collapsed):
                log.warning("Step %d: %s", step, doubt)
            self.has_collapsed = bool(doubt)

    def _is_time(self, step: int) -> bool:
        return step == self.job.steps or step % self.job.validate_every == 0

    def _validates_at(self, step: int) -> bool:
        return bool(self.job.sampling.val_split) and self._is_time(step)

    def _ranks_at(self, step: int) -> bool:
        return not self.job.objective.uses_labels and (
            self._is_time(step) or self._searches_at(step)
        )

    def _searches_at(self, step: int) -> bool:
        job = self.job
        every = job.recipe.knn.every or job.validate_every
        return bool(job.neighbours) and (step == job.steps or step % every == 0)

    def _probes_at(self, step: int) -> bool:
        job = self.job
        every = job.recipe.fewshot.every or job.validate_every
        return bool(job.probe) and (step == job.steps or step % every == 0)


def _prefixed(prefix: str, found: Assessment) -> dict[str, float]:
    ends, row = intervals(found), dict[str, float]()
    for name, value in found.scores().items():
        row |= logged(prefix + name, value, ends.get(name))
    return row


def _evaluated(evaluator: Plugin, inference: Inference, samples: SplitReader) -> dict[str, float]:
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
    refusal = UserError(f"{evaluator} {problem}.")
    refusal.on_all_ranks = True
    raise refusal


def _are_close(one: dict[str, float], other: dict[str, float]) -> bool:
    return one.keys() == other.keys() and np.allclose(
        list(one.values()), list(other.values()), rtol=1e-5, equal_nan=True
    )
