"""The two training stages, and which of them a recipe is for."""

from collections.abc import Callable
from typing import NamedTuple

from finetune import finetuning
from pretrain import pretraining
from vitscale.config.schema import Recipe
from vitscale.runs.folder import RunFolder
from vitscale.storage.locations import Location
from vitscale.training.job import Job
from vitscale.training.objective import learns_labels


class Stage(NamedTuple):
    name: str
    resolve_job: Callable[[Recipe, int], Job]  # For that many ranks.
    run: Callable[..., None]


PRETRAIN = Stage("pretrain", pretraining.resolve_job, pretraining.run)
FINETUNE = Stage("finetune", finetuning.resolve_job, finetuning.run)
STAGES = {stage.name: stage for stage in (PRETRAIN, FINETUNE)}


def stage_of(recipe: Recipe) -> Stage:
    """For commands that take either kind. Fine-tuning trains the model of `init` on labels."""
    if not recipe.init and (recipe.model.name or recipe.model.width):
        return PRETRAIN
    if recipe.fork:  # Its own record first, since its parent may have gone.
        runs = RunFolder.of_recipe(recipe), RunFolder.of_fork(Location.of(recipe.fork))
        if record := next(filter(None, (run and run.record() for run in runs)), None):
            return STAGES[record.setting("stage")]
    if recipe.model.pre_logits:  # Which fine-tuning says with transfer.head.
        return PRETRAIN
    return FINETUNE if learns_labels(recipe) else PRETRAIN
