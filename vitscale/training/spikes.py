"""Watches each step for a loss spike, and answers it as the recipe says."""

import math
from dataclasses import dataclass

from vitscale.errors import UnhealthyRunError
from vitscale.training.callbacks.spike_baseline import (
    Baseline,
    is_spike,
    unsettled,
    unwatched,
    updated,
    watched,
    with_ordinary_loss,
)
from vitscale.training.engine.zero import Engine
from vitscale.training.job import Job
from vitscale.training.journal import Journal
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
        self._settings, self._rollbacks = job.recipe.spikes, job.data_position.rollbacks
        self._phase_ends = [phase.steps.stop for phase in job.phases]
        self._tag()
        if self._settings.action == "skip":
            engine.decline_steps(self._is_spike)

    @property
    def count(self) -> int:
        return len(self._progress.spikes) + len(self._rollbacks)

    @property
    def _has_rollbacks_left(self) -> bool:
        return len(self._rollbacks) < self._settings.max_rollbacks

    def check(self) -> bool:
        """For after each step. Returns whether it began a spike, or raises RollBack."""
        progress, loss, norm = self._progress, self._engine.loss, self._engine.grad_norm
        step, baseline, begins = progress.step, progress.spike_baseline, False
        if math.isfinite(loss + norm):
            progress.spike_baseline = updated(baseline, loss, norm)
            if self._is_spike(loss, norm, baseline):
                progress.spike_baseline |= {"last_spike": step, "watched_votes": 0}
                begins = step - baseline.get("last_spike", -math.inf) > _CALM_STEPS
            else:
                progress.spike_baseline = with_ordinary_loss(progress.spike_baseline, loss)
        if step in self._phase_ends[:-1]:  # Other images give another loss.
            progress.spike_baseline = unsettled(progress.spike_baseline)
        if begins:
            self._answer(
                f"Loss spike at step {step}: the loss is {loss:.4g} and the gradient norm "
                f"{norm:.3g}, after about {baseline['loss']:.4g} and "
                f"{math.exp(baseline['log_norm']):.3g}."
            )
        if "watched_step" in progress.spike_baseline:
            self._await_recovery(loss)
        return begins

    def _is_spike(self, loss: float, norm: float, baseline: Baseline | None = None) -> bool:
        known = self._progress.spike_baseline if baseline is None else baseline
        return is_spike(known, loss, norm, self._settings.threshold)

    def _answer(self, finding: str) -> None:
        action, progress = self._settings.action, self._progress
        if action == "rollback" and not self._has_rollbacks_left:
            answer = "The run has used up spikes.max_rollbacks, and goes on."
        elif action == "rollback":
            self._journal.warn(finding)
            raise RollBack(progress.step)
        elif action == "auto" and progress.step in self._rollbacks:
            answer = "Other batches gave one at this step too, so the run goes on."
        elif action == "auto":
            outcome = "go back" if self._has_rollbacks_left else "stop"
            answer = f"The run will {outcome} unless the loss recovers."
            progress.spike_baseline = watched(progress.spike_baseline, progress.step)
        elif action == "skip":
            answer = "Such steps are skipped."
        else:
            answer = "The last checkpoint from before it is kept, for fork=."
        self._journal.warn(f"{finding} {answer}")
        progress.spikes = [*progress.spikes, progress.step]
        self._tag()

    def _await_recovery(self, loss: float) -> None:
        """Judges when the spike is over, or its phase: by the later half of the steps since."""
        progress = self._progress
        step, state = progress.step, dict(progress.spike_baseline)
        spike, latest = int(state["watched_step"]), int(state["last_spike"])
        end = min(latest + _CALM_STEPS, *(end for end in self._phase_ends if end >= step))
        if step > (latest + end) // 2:
            state["watched_votes"] += 1 if loss <= state["watched_level"] else -1
        progress.spike_baseline = state if step < end else unwatched(state)
        has_recovered = end > latest and state["watched_votes"] >= 0
        if step < end or has_recovered or not self._settings.may_roll_back:
            return
        finding = f"The loss has not recovered from the spike at step {spike}."
        if self._has_rollbacks_left:
            self._journal.warn(finding)
            raise RollBack(spike)
        # The end of a phase may leave too few steps to end a run on.
        if self._settings.action == "auto" and end == latest + _CALM_STEPS:
            raise UnhealthyRunError(
                f"{finding} The run has used up its spikes.max_rollbacks.\n"
                "Fork it from before that step with a lower train.lr. Or add "
                f"spikes.max_rollbacks={len(self._rollbacks) + 1} to go back once more, or "
                "spikes.action=warn to go on as it is."
            )

    def _tag(self) -> None:
        if steps := sorted([*self._progress.spikes, *self._rollbacks])[-100:]:
            self._journal.tag("vitscale.spikes", ", ".join(map(str, steps)))
