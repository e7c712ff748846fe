"""Gives a sweep's trials images to be ranked on that are neither trained on nor the test split."""

from collections import defaultdict
from dataclasses import replace

from vitscale.data.manifest import HELD_OUT_SPLITS, TEST, Dataset
from vitscale.errors import UserError
from vitscale.runs.folder import RunFolder
from vitscale.tools.sweep.trials import HOLDOUT, Sweep, Trial
from vitscale.training.objective import objective_class

_USUAL_SHARE, _MOST_SHARE = 0.02, 0.2
_ENOUGH_IMAGES = 300  # A small dataset gives a larger share, to come near so many.


def with_validation(sweep: Sweep) -> Sweep:
    """The sweep, with some training images held out if a dataset has no validation split."""
    undecided = defaultdict[tuple[str | None, str], list[Trial]](list)
    for trial in sweep.trials:
        data = trial.recipe.data
        if not (data.holdout or data.val_split or trial.sets(HOLDOUT)):
            undecided[data.root, data.train_split].append(trial)
    decided: dict[str, Trial] = {}
    for trials in undecided.values():
        if share := _share(sweep, trials):
            setting = f"{HOLDOUT}={share}"
            decided |= {each.name: replace(each, words=[*each.words, setting]) for each in trials}
    return replace(sweep, trials=[decided.get(trial.name, trial) for trial in sweep.trials])


def _share(sweep: Sweep, trials: list[Trial]) -> float:
    """The share that one dataset's trials hold out. Once one has begun, the others follow it."""
    present, recipe = sweep.root.entries(), trials[0].recipe
    for name in (trial.name for trial in trials if trial.name in present):
        if record := RunFolder(sweep.root / name).record():
            return float(record.setting(HOLDOUT))
    if recipe.fork or not recipe.data.root:  # A fork's parent has trained on every image.
        return 0
    try:
        dataset = Dataset.open(recipe.data.root)
        images = dataset.split(recipe.data.train_split).samples
    except UserError:  # An earlier job may be still to make it. If not, each trial says so.
        return 0
    validating = set(HELD_OUT_SPLITS) - {TEST, recipe.data.train_split}
    if validating & dataset.manifest.splits.keys() or not _ranks_on_own_images(sweep, trials):
        return 0
    return max(sweep.holdout or _USUAL_SHARE, round(min(_MOST_SHARE, _ENOUGH_IMAGES / images), 4))


def _ranks_on_own_images(sweep: Sweep, trials: list[Trial]) -> bool:
    if metric := sweep.recipe.sweep.metric or sweep.recipe.train.best_metric:
        return metric.startswith(("val_", "eval_"))
    return all(objective_class(trial.recipe).uses_labels for trial in trials)
