"""The metrics that may rank a run's checkpoints or a sweep's trials, and which of them does."""

from vitscale.config.metrics import metric_logged_as
from vitscale.data.manifest import TEST
from vitscale.errors import UserError, did_you_mean
from vitscale.evaluation.evaluators.evaluator import Evaluator
from vitscale.training.job import Job

_KEYS_OF_EVALUATORS = {
    "fewshot": "fewshot.data and fewshot.shots",
    "knn": "knn.data",
    "eval": "eval.evaluator",
}


def best_metric(job: Job) -> str:
    """The metric that chooses the best checkpoint."""
    usual = (e.prefix + e.metrics[0] for e in job.evaluators if e.chooses_best and e.metrics)
    return job.recipe.train.best_metric or next(usual, "val_top1")


def evaluated_metrics(job: Job) -> list[str]:
    """The metrics that the job's evaluators are known to log, with the usual choice first."""
    found = []
    for evaluator in job.evaluators:
        for name in evaluator.metrics or ():
            if evaluator.scores_average and job.recipe.train.average:
                found.append(f"{evaluator.prefix}average_{name}")
            found.append(evaluator.prefix + name)
    return found


def unnamed_test_split(job: Job, metric: str) -> str | None:
    """The key that would name the metric's split, if that is a test split and is not named."""
    return next((e.split_key for e in _sources(job, metric) if e.falls_back_on_test), None)


def how_to_choose(job: Job, key: str) -> str:
    """The remedies for a choice on the test split. `key` is what `unnamed_test_split` returned."""
    other = "Add data.holdout=0.02 to choose on training images that are set aside"
    if key != "data.val_split":
        other = "Shard that dataset with --val-per-class to choose on validation images"
    elif job.parent:
        other = "Fork a run that has data.holdout to choose on images that are set aside"
    return f"{other}, or add {key}={TEST} to choose on the test split."


def conditions(job: Job, metric: str) -> str | None:
    """What the metric is measured on. Its values can be compared as long as this is the same."""
    if not (sources := _sources(job, metric)):
        return None
    train, crop = job.recipe.train, job.model.preprocessing.crop
    parts = [part for evaluator in sources for part in evaluator.conditions(metric, crop)]
    if metric.startswith("val_") and not metric.endswith(("_top1", "_top5")):
        parts.append(train.head_activation)
    if train.best_goal != metric_logged_as(metric).goal:
        parts.append(train.best_goal)
    return ", ".join(map(str, filter(None, parts)))


def check_best_metric(job: Job) -> None:
    train, logged = job.recipe.train, evaluated_metrics(job)
    if not (metric := train.best_metric):
        if train.best_goal:
            raise UserError("train.best_goal is for train.best_metric. Set both, or neither.")
        return
    if any(evaluator.plugin for evaluator in _sources(job, metric)):
        if not train.best_goal:
            raise UserError(f"Set train.best_goal=max or train.best_goal=min, for {metric}.")
    elif metric not in logged:
        choices = f" It has {', '.join(logged)}." if logged else ""
        raise UserError(
            f"train.best_metric is {metric}, which this run's evaluations would not log."
            f"{_remedy(job, metric, logged)}{choices}"
        )
    if key := unnamed_test_split(job, metric):
        raise UserError(
            f"train.best_metric={metric} would choose a checkpoint on the test split, whose score "
            f"would then be too good. {how_to_choose(job, key)}"
        )


def _sources(job: Job, metric: str) -> list[Evaluator]:
    """The evaluators that may log a metric. Users' all have the same prefix."""
    return [evaluator for evaluator in job.evaluators if metric.startswith(evaluator.prefix)]


def _remedy(job: Job, metric: str, logged: list[str]) -> str:
    if keys := _KEYS_OF_EVALUATORS.get(metric.partition("_")[0]):
        return f" Set {keys}."
    if not job.sampling.val_split:
        return " The run does not validate. Set data.val_split or data.holdout."
    if metric.startswith("val_average_") and not job.recipe.train.average:
        return " Set train.average."
    return did_you_mean(metric if "val_" in metric else f"val_{metric}", logged)
