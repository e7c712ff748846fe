"""Training steps, from the loader to the optimizer, as the loop and `bench` take them."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from vitscale.data.demand import core_seconds
from vitscale.data.order import generator
from vitscale.distributed.group import Group
from vitscale.training.cost.meter import Meter
from vitscale.training.engine.gathered_weights import gathered_weights
from vitscale.training.engine.zero import DTYPES, Engine
from vitscale.training.job import Job
from vitscale.training.loader.batches import training_batches
from vitscale.training.objective import (
    AppliedStep,
    LossFunction,
    Objective,
    as_objective,
    has_after_step,
)
from vitscale.training.objective_watch import ObjectiveWatch
from vitscale.training.optim.schedule import learning_rate, weight_decay
from vitscale.training.outcomes import Means, checked_outcome
from vitscale.training.phases import Phase

_BEST_UTILISATION = 0.6  # The loader is sized for a GPU that does this well.


class Step(NamedTuple):
    loss: torch.Tensor  # This rank's.
    lr: float
    damaged: list[str]  # Where this rank's damaged samples are stored.
    damaged_count: int  # On all ranks.
    news: np.ndarray  # A row from each rank.


class Steps:
    """All ranks must call alike."""

    def __init__(
        self,
        job: Job,
        engine: Engine,
        objective: Objective | LossFunction,
        group: Group,
        steps_done: int,
    ) -> None:
        self._job, self._engine, self._group, self._device = job, engine, group, group.device
        self._objective = as_objective(objective, job.setup)
        self._watch = ObjectiveWatch(self._objective, engine)
        self._metrics, self._statistics = Means(), Means()
        self.meter = Meter(group, job.recipe.train.batch_size, DTYPES[engine.precision])
        world, self._first = group.world, steps_done + 1
        self.cores_needed = self._loader_cores()
        self.workers = world.loader_workers(
            group.device.type, job.recipe.data.workers, self.cores_needed + 1
        )
        self._batches = training_batches(job, steps_done, world.rank, self.workers, group.device)

    @property
    def image_seconds(self) -> float:
        """The least that the device could take for an image, in the run's cheapest phase."""
        flops = min(map(self._job.cost.flops, self._job.phases))
        return flops / (_BEST_UTILISATION * self.meter.peak_flops)

    def take(self, step: int, news: Callable[[], Sequence[float]]) -> Step:
        """`news` is asked for after the backward pass, and reaches all ranks at no extra cost."""
        job, damaged = self._job, list[str]()
        lr = learning_rate(step, job.steps, job.warmup_steps, job.recipe.train)
        decay = weight_decay(step, job.steps, job.recipe.train)
        self._engine.schedule(self._objective.rate_factors(step, job.steps), decay)
        self._metrics, self._statistics = Means(), Means()
        loss = self._engine.step(self._losses(step, damaged), lr, lambda: [len(damaged), *news()])
        if self._engine.step_was_applied:
            self._after_step(step)
        if step == self._first and self._device.type == "cuda":
            # A full collection walks all that was imported and compiled, while every rank waits.
            gc.collect()
            gc.freeze()
        rows = self._engine.all_news
        return Step(loss, lr, damaged, int(rows[:, 0].sum()), rows[:, 1:])

    def report(self, step: int, loss: torch.Tensor) -> dict[str, float]:
        """The last step's loss and metrics over all ranks, and the speed since the last report."""
        means = self._metrics.over_ranks(self._group.world.size)
        metrics = {f"train_{name}": mean.item() for name, mean in means.items()}
        return self.meter.read(step, loss, self._job.cost.flops(self._phase(step))) | metrics

    def check_state(self) -> None:
        """Refuses an objective that has changed something which a checkpoint would leave out."""
        self._watch.check_unsaved()

    def close(self) -> None:
        self._batches.close()
        gc.unfreeze()

    def _losses(self, step: int, damaged: list[str]) -> Iterator[torch.Tensor]:
        for _ in range(self._job.accumulation):
            batch = self.meter.wait_for(self._batches)._replace(step=step, steps=self._job.steps)
            self._engine.clock("data")
            damaged.extend(batch.damaged.values())
            # Dropout follows the position too, so there is no generator state to save.
            rng = generator(self._job.recipe.seed, "dropout", batch.positions.start)
            seed = rng.getrandbits(63)
            torch.default_generator.manual_seed(seed)
            if self._device.type == "cuda":
                torch.cuda.manual_seed(seed)
            outcome = checked_outcome(self._objective.loss(self._engine, batch))
            self._metrics.add(outcome.metrics)
            self._statistics.add(outcome.statistics)
            self._engine.clock("forward")
            yield outcome.loss

    def _after_step(self, step: int) -> None:
        job, objective = self._job, self._objective
        if has_after_step(objective):
            statistics = self._statistics.over_ranks(self._group.world.size)
            with torch.no_grad(), gathered_weights(self._engine) as weights:
                objective.after_step(AppliedStep(step, job.steps, statistics, weights))
            self._engine.clock("update")
        phase = self._phase(step)
        self._watch.stepped(bool(job.recipe.plugin("objective")) and phase.kept < phase.patches)

    def _phase(self, step: int) -> Phase:
        return next(phase for phase in self._job.phases if step - 1 in phase.steps)

    def _loader_cores(self) -> int:
        job, model = self._job, self._job.model.architecture
        share = job.recipe.train.batch_size // job.ranks
        step_seconds = max(share * self.image_seconds, job.layout.host_seconds(job.cost.blocks))
        views, filter = job.objective.extra_views(), job.model.preprocessing.filter
        augment = job.recipe.augment
        decoding = core_seconds(job.sampling.sample_bytes, model.resolution, augment, views, filter)
        return math.ceil(share * decoding / step_seconds)
