"""The training loop of every stage."""

import signal
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from vitscale.data.workers import Workers
from vitscale.distributed.group import Group
from vitscale.distributed.signals import StopRequest, Watchdog
from vitscale.errors import Stopped
from vitscale.runs.retention import is_milestone
from vitscale.training.best import note_if_best
from vitscale.training.checkpoint.saving import Checkpoints
from vitscale.training.engine.state import TrainingState
from vitscale.training.engine.zero import Engine
from vitscale.training.guards import Guards
from vitscale.training.job import Job
from vitscale.training.journal import Journal
from vitscale.training.objective import LossFunction, Objective
from vitscale.training.profiler import Profiler
from vitscale.training.spikes import SpikeWatch
from vitscale.training.steps import Steps
from vitscale.training.validation import Validation
from vitscale.weights.description import Progress


@dataclass
class Loop:
    job: Job
    engine: Engine
    state: TrainingState
    objective: Objective | LossFunction
    group: Group
    checkpoints: Checkpoints
    journal: Journal
    stop: StopRequest
    watchdog: Watchdog

    def run(self, progress: Progress) -> None:
        job, train, engine = self.job, self.job.recipe.train, self.engine
        world, device = self.group.world, self.group.device
        guards = Guards(job, progress, world.is_leader)
        spikes = SpikeWatch(job, progress, engine, self.journal)
        saved_step, saved_at, save_due = progress.step, time.monotonic(), False

        with ExitStack() as stack:
            steps = Steps(job, engine, self.objective, self.group, progress.step)
            stack.callback(steps.close)
            self.journal.advise(steps, world, device.type)
            # Without a backward pass, the device takes images three times as fast.
            count = world.loader_workers(device.type, job.recipe.data.workers, 3 * steps.workers)
            workers = stack.enter_context(closing(Workers(count)))
            validation = Validation(job, engine, self.state, world, workers)
            if not progress.step:
                self.journal.record_start(validation.before_training(self.watchdog.feed))
            elif validation.is_due(progress.step):
                self._complete_validation(validation, progress)
            profiler = Profiler(job.run.root, train.profile * world.is_leader, device)
            stack.callback(profiler.close)

            steps.meter.restart(progress.step)
            for step in range(progress.step + 1, job.steps + 1):
                loss, lr, damaged, damaged_count, news = steps.take(
                    step, partial(self._news, saved_at)
                )
                progress.step, last = step, step == job.steps
                self.watchdog.feed()
                self.journal.stepped()
                profiler.stepped(step)

                guards.name_damaged(damaged)
                stop_signal, overdue = self._agree_on(news)
                scaling = engine.precision == "fp16"
                guards.check(engine.step_was_applied, damaged_count, scaling, engine.declined)
                spiked = spikes.check()
                if engine.step_was_applied:
                    self.checkpoints.confirm()
                    if train.average:
                        self.state.update_average(train.average, step - progress.skipped_steps)

                validate = validation.is_due(step)
                if validate or spiked or last or step == 1 or step % train.log_every == 0:
                    row = {"step": step, **steps.report(step, loss), **self._row(progress, lr)}
                    row["spikes"] = spikes.count
                    if validate:
                        # Only a step that is saved can be validated after a resume.
                        may_stop = engine.step_was_applied and not last
                        with suppress(Stopped):  # The request is found again below.
                            row |= validation.run(step, partial(self._between_batches, may_stop))
                        if engine.step_was_applied or last:
                            note_if_best(progress, row, job)
                        news = self.group.gather(self._news(saved_at)).numpy()
                        stop_signal, _ = self._agree_on(news)
                        steps.meter.restart(step)
                    self.journal.record(row)

                on_schedule = train.checkpoint_every and step % train.checkpoint_every == 0
                is_best = train.keep_best and progress.best_step == step
                save_due |= bool(on_schedule or overdue or is_best or stop_signal or last)
                save_due |= is_milestone(step, job.steps, train)
                # After a skipped step the weights are suspect: wait for one that works.
                if save_due and (engine.step_was_applied or last):
                    self.group.on_each_rank(steps.check_state)
                    self.checkpoints.save(progress)
                    saved_step, saved_at, save_due = step, time.monotonic(), False
                if stop_signal and saved_step == step and not last:
                    self.checkpoints.wait()
                    raise Stopped(
                        f"Stopped by {signal.Signals(stop_signal).name} and saved at step {step} "
                        f"of {job.steps}. Run the same command to resume."
                    )
        self.watchdog.feed()
        self.checkpoints.save_final(progress)

    def _complete_validation(self, validation: Validation, progress: Progress) -> None:
        """Of the step that the run resumes from, if a stop cut it short."""
        if self.group.on_leader(lambda: self.journal.lacks_scores(progress.step)):
            scores = validation.run(progress.step, partial(self._between_batches, True))
            note_if_best(progress, scores, self.job)
            if progress.best_step == progress.step:
                self.checkpoints.note_best(progress)
            self.group.on_leader(lambda: self.journal.add_scores(scores))

    def _news(self, saved_at: float) -> list[float]:
        """What single ranks know: a signal, a save overdue by the clock, a failure to write."""
        minutes = self.job.recipe.train.checkpoint_minutes
        overdue = minutes is not None and time.monotonic() - saved_at > 60 * minutes
        return [self.stop.signal, overdue, self.checkpoints.failed or self.journal.lock_is_lost]

    def _agree_on(self, news: np.ndarray) -> tuple[int, bool]:
        """The signal and whether a save is overdue. Any rank's failure is raised on all."""
        stop_signal, overdue, failed = news.max(0)
        if failed:
            self.group.on_each_rank(self.checkpoints.wait)
            self.group.on_leader(self.journal.before_write)
        return int(stop_signal), bool(overdue)

    def _row(self, progress: Progress, lr: float) -> dict[str, float]:
        return {
            "epoch": self.job.images_after(progress.step) / self.job.samples,
            "lr": lr,
            "grad_norm": self.engine.grad_norm,
            "skipped_steps": progress.skipped_steps,
            "damaged_samples": progress.damaged_samples,
        }

    def _between_batches(self, may_stop: bool) -> None:
        self.watchdog.feed()
        if may_stop and self.group.gather([self.stop.signal]).any():
            raise Stopped("Stopped during a validation. Run the same command to resume.")
