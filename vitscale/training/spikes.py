"""Loss spikes: finding them, and answering them as the recipe says.

Only the global batch's loss and gradient norm are read, and the baseline is saved with the run, so
every layout and every resume finds the same spikes.
"""

import math
from dataclasses import dataclass

from vitscale.training.job import Job
from vitscale.training.journal import Journal
from vitscale.training.zero.engine import Engine
from vitscale.weights.description import Progress

Baseline = dict[str, float]

_LEARNING_STEPS = 20  # A baseline judges nothing until it has seen this many.
_MEMORY_STEPS = 50
_CALM_STEPS = 20  # A spike is over after this many ordinary steps.
_LEAST_LOSS_RISE = 0.05  # Of the highest mean loss that the run has had.
_LEAST_NORM_RISE = math.log(4)
_PULL = 3  # In standard deviations: the most that one step counts for in the baseline.


@dataclass
class RollBack(Exception):
    """Ends the loop, so that it starts again from before this step."""

    spike: int


def is_spike(baseline: Baseline, loss: float, norm: float, threshold: float) -> bool:
    if baseline.get("steps", 0) < _LEARNING_STEPS:
        return False
    return any(
        value - baseline[name] > max(threshold * baseline[f"{name}_variance"] ** 0.5, least)
        for name, value, least in _signals(baseline, loss, norm)
    )


def updated(baseline: Baseline, loss: float, norm: float) -> Baseline:
    """Moving means and variances. A spike hardly moves them, but a lasting change does in time."""
    steps = baseline.get("steps", 0) + 1
    new, weight = {**baseline, "steps": steps}, 1 / min(steps, _MEMORY_STEPS)
    for name, value, least in _signals(baseline, loss, norm):
        mean, variance = baseline.get(name, value), baseline.get(f"{name}_variance", 0)
        reach = max(_PULL * variance**0.5, least / 2) if steps > _LEARNING_STEPS else math.inf
        change = max(-reach, min(value - mean, reach))
        new[name] = mean + weight * change
        new[f"{name}_variance"] = (1 - weight) * (variance + weight * change**2)
    new["highest_loss"] = max(baseline.get("highest_loss", 0), abs(new["loss"]))
    return new


def _signals(baseline: Baseline, loss: float, norm: float) -> list[tuple[str, float, float]]:
    """Each has a name, a value, and the least rise that matters however steady it has been."""
    return [
        ("loss", loss, _LEAST_LOSS_RISE * baseline.get("highest_loss", 0)),
        ("log_norm", math.log(norm + 1e-30), _LEAST_NORM_RISE),
    ]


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
            progress.spike_baseline = {}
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
