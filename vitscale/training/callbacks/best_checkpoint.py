"""Keeps the checkpoint with the best score, and its weights in best/."""

import math
from collections.abc import Mapping

from vitscale.config.metrics import metric_logged_as
from vitscale.console import log
from vitscale.runs.copies import publish_best
from vitscale.training.best import best_metric, conditions, unnamed_test_split
from vitscale.training.callback import Callback, Step
from vitscale.training.checkpoint.loading import NO_BEST
from vitscale.weights.description import Progress


class BestCheckpoint(Callback):
    """Notes the best score in the run's progress. Of equal scores, the earliest stays the best."""

    def pre_train(self) -> None:
        trainer, job = self.trainer, self.trainer.job
        self._metric, self._can_be_saved = best_metric(job), True
        self._is_on_test = bool(unnamed_test_split(job, self._metric))
        trainer.progress = trainer.group.on_leader(self._reconciled)

    def post_step(self, step: Step) -> None:
        self._can_be_saved = step.applied or step.is_last

    def log_metrics(self, row: Mapping[str, float]) -> None:
        trainer, train = self.trainer, self.trainer.job.recipe.train
        progress, value = trainer.progress, row.get(self._metric, math.nan)
        if not (progress.step and self._can_be_saved and math.isfinite(value)) or self._is_on_test:
            return
        sign = 1 if (train.best_goal or metric_logged_as(self._metric).goal) == "max" else -1
        if progress.best_value is not None and sign * value <= sign * progress.best_value:
            return
        progress.best_value, progress.best_step = value, progress.step
        progress.best_top1 = row.get("val_top1")
        if trainer.checkpoints.saved_step == progress.step:  # A stop put its evaluation off.
            trainer.checkpoints.note_best(progress)
        elif train.keep_best:
            trainer.request_checkpoint()

    def _reconciled(self) -> Progress:
        """Brings best/ into line with the checkpoint that was loaded.

        Returns the progress, without a best that cannot be compared with later scores or is lost.
        """
        job, progress, metric = self.trainer.job, self.trainer.progress, self._metric
        now, forgotten = conditions(job, metric), progress.model_copy(update=NO_BEST)
        is_comparable = progress.best_metric == metric and progress.validated_on in (None, now)
        if now and (self._is_on_test or not is_comparable):
            if progress.best_step:
                log.info(
                    "The validation has changed. The best checkpoint is chosen anew, by %s.", metric
                )
            progress = forgotten
        if not job.recipe.train.keep_best:
            publish_best(job.run, forgotten)
        elif not publish_best(job.run, progress) and progress.best_step:
            log.info(
                "The checkpoint at step %d is gone. The best is chosen anew.", progress.best_step
            )
            progress = forgotten
        if not now:
            return progress
        return progress.model_copy(update={"best_metric": metric, "validated_on": now})
