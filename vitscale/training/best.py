"""Which metrics a run will log, and which of its checkpoints is the best."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from vitscale.config.metrics import METRICS, metric_logged_as
from vitscale.console import log
from vitscale.data.multi_label import is_multi_label
from vitscale.errors import UserError, did_you_mean
from vitscale.runs.copies import publish_best
from vitscale.training.data.sampling import TEST
from vitscale.weights.description import Progress

if TYPE_CHECKING:
    from vitscale.training.job import Job

NO_BEST = dict.fromkeys(("best_top1", "best_value", "best_step"))


def validates_multi_label(job: Job) -> bool:
    return is_multi_label(job.dataset, job.recipe.eval.multi_label)


def best_metric(job: Job) -> str:
    by_knn = job.recipe.knn.data and not job.sampling.val_split
    return job.recipe.train.best_metric or ("knn_top1" if by_knn else f"val_{_usual_metric(job)}")


def _usual_metric(job: Job) -> str:
    """A run that an earlier release began goes on choosing by top-1."""
    return "map" if validates_multi_label(job) and job.run_version > 1 else "top1"


def evaluated_metrics(job: Job) -> list[str]:
    """The built-in ones that the job's evaluations log, with the usual choice first."""
    weights = ["val_average_"] * bool(job.recipe.train.average) + ["val_"]
    multi_label = validates_multi_label(job)
    names = [name for name, each in METRICS.items() if multi_label or not each.multi_label_only]
    names.sort(key=_usual_metric(job).__ne__)
    scores = [prefix + name for name in names for prefix in weights]
    shots = [f"fewshot_{n}" for n in reversed(job.probe.shots)] if job.probe else []
    neighbours = ["knn_top1"] * bool(job.neighbours)
    return [*(scores if job.sampling.val_split else ()), *neighbours, *shots]


def unnamed_test_split(job: Job, metric: str) -> str | None:
    """If the metric is of a test split that the recipe does not name, the key that would."""
    for name, task in {"fewshot": job.probe, "knn": job.neighbours}.items():
        if metric.startswith(f"{name}_"):
            is_unnamed = task and task.split == TEST and not getattr(job.recipe, name).split
            return f"{name}.split" if is_unnamed else None
    return "data.val_split" if job.sampling.falls_back_on_test else None


def how_to_choose(job: Job, key: str) -> str:
    """`key` is what `unnamed_test_split` returned."""
    other = "Add data.holdout=0.02 to choose on training images that are set aside"
    if key != "data.val_split":
        other = "Shard that dataset with --val-per-class to choose on validation images"
    elif job.parent:
        other = "Fork a run that has data.holdout to choose on images that are set aside"
    return f"{other}, or add {key}={TEST} to choose on the test split."


def check_best_metric(job: Job) -> None:
    train = job.recipe.train
    if not (key := train.best_metric):
        if train.best_goal:
            raise UserError("train.best_goal is for train.best_metric. Set both, or neither.")
        return
    if key.startswith("eval_") and job.recipe.eval.evaluator:
        if not train.best_goal:
            raise UserError(f"Set train.best_goal=max or train.best_goal=min, for {key}.")
    elif key not in (logged := evaluated_metrics(job)):
        remedy = did_you_mean(key if "val_" in key else f"val_{key}", logged)
        if key.startswith("fewshot"):
            remedy = " Set fewshot.data and fewshot.shots."
        elif key.startswith("knn"):
            remedy = " Set knn.data."
        elif key.startswith("eval_"):
            remedy = " Set eval.evaluator."
        elif not job.sampling.val_split:
            remedy = " The run does not validate. Set data.val_split or data.holdout."
        elif key.startswith("val_average_") and not train.average:
            remedy = " Set train.average."
        choices = f" It has {', '.join(logged)}." if logged else ""
        raise UserError(
            f"train.best_metric is {key}, which this run's evaluations would not log."
            f"{remedy}{choices}"
        )
    if split_key := unnamed_test_split(job, key):
        raise UserError(
            f"train.best_metric={key} would choose a checkpoint on the test split, whose score "
            f"would then be too good. {how_to_choose(job, split_key)}"
        )


def note_if_best(progress: Progress, row: Mapping[str, float], job: Job) -> None:
    """Of equal scores, the earliest stays the best."""
    key = best_metric(job)
    if not math.isfinite(value := row.get(key, math.nan)) or unnamed_test_split(job, key):
        return
    sign = 1 if (job.recipe.train.best_goal or metric_logged_as(key).goal) == "max" else -1
    if progress.best_value is None or sign * value > sign * progress.best_value:
        progress.best_value, progress.best_step = value, progress.step
        progress.best_top1 = row.get("val_top1")


def settle_best(progress: Progress, job: Job) -> Progress:
    """For the lock's holder, once a checkpoint is loaded: brings best/ into line with it.

    Returns the progress, without a best that cannot be compared with later scores or is lost.
    """
    key, identity = best_metric(job), _identity(job)
    forgotten = progress.model_copy(update=NO_BEST)
    is_comparable = progress.best_metric == key and progress.validated_on in (None, identity)
    if identity and (not is_comparable or unnamed_test_split(job, progress.best_metric)):
        if progress.best_step:
            log.info("The validation has changed. The best checkpoint is chosen anew, by %s.", key)
        progress = forgotten
    if not job.recipe.train.keep_best:
        publish_best(job.run, forgotten)
    elif not publish_best(job.run, progress) and progress.best_step:
        log.info("The checkpoint at step %d is gone. The best is chosen anew.", progress.best_step)
        progress = forgotten
    return progress.model_copy(
        update={"best_metric": key, "validated_on": identity} if identity else {}
    )


def _identity(job: Job) -> str | None:
    """Values of the metric can be compared as long as this stays the same."""
    recipe, key = job.recipe, best_metric(job)
    parts: list[object] = [job.validation_identity]
    if key.startswith("fewshot_") and (probe := job.probe):
        images = probe.dataset.fingerprint(probe.split)
        parts = [images, f"crop {job.model.preprocessing.crop}", f"{probe.seeds} seeds"]
    elif key == "knn_top1" and (task := job.neighbours):
        sizes = f"{task.images} images, {recipe.knn.k} of {task.train_images} neighbours"
        parts = [
            task.dataset.fingerprint(task.split),
            sizes,
            f"crop {job.model.preprocessing.crop}",
        ]
    elif key.startswith("eval_"):
        parts += [recipe.eval.evaluator, *sorted(recipe.evaluator.items())]
    elif key != "val_top1" and validates_multi_label(job):
        parts.append("multi-label")
    if key.startswith("val_") and not key.endswith(("_top1", "_top5")):
        parts.append(recipe.train.head_activation)
    if recipe.train.best_goal not in (None, metric_logged_as(key).goal):
        parts.append(recipe.train.best_goal)
    return ", ".join(map(str, filter(None, parts))) or None
