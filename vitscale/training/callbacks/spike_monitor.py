"""Watches each step for a loss spike, and answers it as the recipe says."""

import math
from collections.abc import Mapping
from typing import Any

from vitscale.console import log
from vitscale.errors import UnhealthyRunError
from vitscale.training.callback import Callback, RollBack, Step
from vitscale.training.callbacks import spike_baseline as baselines
from vitscale.training.resume import LENGTH_KEYS

_CALM_STEPS = 20  # A spike is over after this many ordinary steps.


class SpikeMonitor(Callback):
    """Compares each step with a baseline of the recent ones, which is its saved state."""

    def __init__(self) -> None:
        self._baseline: baselines.Baseline = {}

    def state_dict(self) -> dict[str, Any]:
        return self._baseline

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._baseline = state

    def pre_train(self) -> None:
        trainer, job = self.trainer, self.trainer.job
        self._settings, self._rollbacks = job.recipe.spikes, job.data_position.rollbacks
        self._phase_ends = [phase.steps.stop for phase in job.phases]
        if job.parent and trainer.checkpoints.saved_step is None:  # The state is the parent's.
            self._baseline = baselines.unwatched(self._baseline)
            if job.parent.changes.keys() - {*LENGTH_KEYS, "train.lr"}:
                self._baseline = baselines.unsettled(self._baseline)
        if self._settings.action == "skip":
            trainer.engine.skip_steps_if(self._is_spike)
        self._tag()

    def post_step(self, step: Step) -> None:
        before, begins = self._baseline, False
        if math.isfinite(step.loss + step.grad_norm):
            is_spike = self._is_spike(step.loss, step.grad_norm)
            self._baseline = baselines.updated(before, step.loss, step.grad_norm)
            if is_spike:
                self._baseline |= {"last_spike": step.number, "watched_votes": 0}
                begins = step.number - before.get("last_spike", -math.inf) > _CALM_STEPS
            else:
                self._baseline = baselines.with_ordinary_loss(self._baseline, step.loss)
        if step.number in self._phase_ends[:-1]:  # Other images give another loss.
            self._baseline = baselines.unsettled(self._baseline)
        if begins:
            self._respond(
                step.number,
                f"Loss spike at step {step.number}: the loss is {step.loss:.4g} and the gradient "
                f"norm {step.grad_norm:.3g}, after about {before['loss']:.4g} and "
                f"{math.exp(before['log_norm']):.3g}.",
            )
        if "watched_step" in self._baseline:
            self._await_recovery(step)

    def metrics(self, step: Step) -> Mapping[str, float]:
        return {"spikes": len(self.trainer.progress.spikes) + len(self._rollbacks)}

    @property
    def _has_rollbacks_left(self) -> bool:
        return len(self._rollbacks) < self._settings.max_rollbacks

    def _is_spike(self, loss: float, norm: float) -> bool:
        return baselines.is_spike(self._baseline, loss, norm, self._settings.threshold)

    def _respond(self, step: int, finding: str) -> None:
        action, progress = self._settings.action, self.trainer.progress
        if action == "rollback" and not self._has_rollbacks_left:
            answer = "The run has used up spikes.max_rollbacks, and goes on."
        elif action == "rollback":
            self._warn(finding)
            raise RollBack(step)
        elif action == "auto" and step in self._rollbacks:
            answer = "Other batches gave one at this step too, so the run goes on."
        elif action == "auto":
            outcome = "go back" if self._has_rollbacks_left else "stop"
            answer = f"The run will {outcome} unless the loss recovers."
            self._baseline = baselines.watched(self._baseline, step)
        elif action == "skip":
            answer = "Such steps are skipped."
        else:
            answer = "The last checkpoint from before it is kept, for fork=."
        self._warn(f"{finding} {answer}")
        progress.spikes = [*progress.spikes, step]  # A save that is under way has the old list.
        self._tag()
        self.trainer.record({})

    def _await_recovery(self, step: Step) -> None:
        """Judges whether the loss has recovered, once the spike or its phase is over.

        The later half of the steps since the spike decides.
        """
        number, state = step.number, dict(self._baseline)
        spike, latest = int(state["watched_step"]), int(state["last_spike"])
        end = min(latest + _CALM_STEPS, *(end for end in self._phase_ends if end >= number))
        if number > (latest + end) // 2:
            state["watched_votes"] += 1 if step.loss <= state["watched_level"] else -1
        self._baseline = state if number < end else baselines.unwatched(state)
        has_recovered = end > latest and state["watched_votes"] >= 0
        if number < end or has_recovered or not self._settings.may_roll_back:
            return
        finding = f"The loss has not recovered from the spike at step {spike}."
        if self._has_rollbacks_left:
            self._warn(finding)
            raise RollBack(spike)
        # The end of a phase may leave too few steps to end a run on.
        if self._settings.action == "auto" and end == latest + _CALM_STEPS:
            raise UnhealthyRunError(
                f"{finding} The run has used up its spikes.max_rollbacks.\n"
                "Fork it from before that step with a lower train.lr. Or add "
                f"spikes.max_rollbacks={len(self._rollbacks) + 1} to go back once more, or "
                "spikes.action=warn to go on as it is."
            )

    def _warn(self, message: str) -> None:
        if self.trainer.group.world.is_leader:
            log.warning("%s", message)

    def _tag(self) -> None:
        if steps := sorted([*self.trainer.progress.spikes, *self._rollbacks])[-100:]:
            self.trainer.tags["vitscale.spikes"] = ", ".join(map(str, steps))
