"""Watches each step for a loss spike, and answers it as the recipe says."""

import math
from dataclasses import dataclass

from vitscale.training.job import Job
from vitscale.training.journal import Journal
from vitscale.training.spike_baseline import Baseline, is_spike, unsettled, updated
from vitscale.training.zero.engine import Engine
from vitscale.weights.description import Progress

_CALM_STEPS = 20  # A spike is over after this many ordinary steps.


@dataclass
class RollBack(Exception):
    """Ends the loop, so that it starts again from before this step."""

    spike: int


class SpikeWatch:
    """Keeps the baseline and the spikes in `progress`. All ranks judge alike."""

    def __init__(self, job: Job, progress: Progress, engine: Engine, journal: Journal) -> None:
        self._progress, self._engine, self._journal = progress, engine, journal
        self._settings, self._rollbacks = job.recipe.spikes, job.course.rollbacks
        self._phase_ends = {phase.steps.stop for phase in job.phases[:-1]}
        self._tag()
        if self._settings.action == "skip":
            engine.decline_steps(self._is_spike)

    @property
    def count(self) -> int:
        return len(self._progress.spikes) + len(self._rollbacks)

    def check(self) -> bool:
        """For after each step. Returns whether it began a spike, or raises RollBack."""
        progress, loss, norm = self._progress, self._engine.loss, self._engine.grad_norm
        step, baseline, begins = progress.step, progress.spike_baseline, False
        if math.isfinite(loss + norm):
            progress.spike_baseline = updated(baseline, loss, norm)
            if self._is_spike(loss, norm, baseline):
                progress.spike_baseline["last_spike"] = step
                begins = step - baseline.get("last_spike", -math.inf) > _CALM_STEPS
        if step in self._phase_ends:  # Other images give another loss.
            progress.spike_baseline = unsettled(progress.spike_baseline)
        if begins:
            self._answer(
                f"Loss spike at step {step}: the loss is {loss:.4g} and the gradient norm "
                f"{norm:.3g}, after about {baseline['loss']:.4g} and "
                f"{math.exp(baseline['log_norm']):.3g}."
            )
        return begins

    def _is_spike(self, loss: float, norm: float, baseline: Baseline | None = None) -> bool:
        known = self._progress.spike_baseline if baseline is None else baseline
        return is_spike(known, loss, norm, self._settings.threshold)

    def _answer(self, finding: str) -> None:
        action, progress = self._settings.action, self._progress
        if action == "rollback" and len(self._rollbacks) < self._settings.max_rollbacks:
            self._journal.warn(finding)
            raise RollBack(progress.step)
        answers = {
            "warn": "The last checkpoint from before it is kept, for fork=.",
            "skip": "Such steps are skipped.",
            "rollback": "The run has used up spikes.max_rollbacks, and goes on.",
        }
        self._journal.warn(f"{finding} {answers[action]}")
        progress.spikes = [*progress.spikes, progress.step]
        self._tag()

    def _tag(self) -> None:
        if steps := sorted([*self._progress.spikes, *self._rollbacks])[-100:]:
            self._journal.tag("vitscale.spikes", ", ".join(map(str, steps)))
