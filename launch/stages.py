"""The two training stages, and which of them a recipe is for."""

from collections.abc import Callable
from typing import NamedTuple

from finetune import finetuning
from pretrain import pretraining
from vitscale.config.schema import Recipe
from vitscale.training.job import Job


class Stage(NamedTuple):
    name: str
    resolve_job: Callable[[Recipe, int], Job]  # For that many ranks.
    run: Callable[..., None]


PRETRAIN = Stage("pretrain", pretraining.resolve_job, pretraining.run)
FINETUNE = Stage("finetune", finetuning.resolve_job, finetuning.run)
STAGES = {stage.name: stage for stage in (PRETRAIN, FINETUNE)}


def stage_of(recipe: Recipe) -> Stage:
    """For commands that take either kind. A fine-tuning recipe takes its model from `init`."""
    names_a_model = recipe.model.name or recipe.model.width
    return PRETRAIN if names_a_model and not recipe.init else FINETUNE
