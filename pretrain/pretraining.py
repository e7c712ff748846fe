"""The pretraining job: a fresh model, and the objective that the recipe names."""

from dataclasses import fields
from typing import Any

from vitscale.config.model_settings import TransferSettings
from vitscale.config.schema import Recipe
from vitscale.data.preprocessing import Preprocessing
from vitscale.distributed.signals import StopRequest
from vitscale.errors import UserError
from vitscale.models.config import Architecture, ResNetConfig, ViTConfig, usual_mlp
from vitscale.training.datasets import open_dataset
from vitscale.training.job import Job, Trainer
from vitscale.training.objective import Setup, new_objective, objective_class
from vitscale.weights.description import ModelInfo


def architecture(recipe: Recipe, classes: int) -> Architecture:
    """The model that the recipe describes, once its objective has accepted it."""
    model = _described(recipe, classes)
    new_objective(Setup(recipe, model)).check()
    return model


def _described(recipe: Recipe, classes: int) -> Architecture:
    # The second is in the config.yaml of runs of version 1.
    unset = TransferSettings(), TransferSettings(interpolation="bilinear")
    if recipe.init or recipe.transfer not in unset:
        raise UserError("init and transfer.* belong to fine-tuning. Use: vitscale finetune")
    stated = {"resolution": (224, 224), **recipe.model.architecture()}
    has_head = objective_class(recipe).uses_labels
    stated["classes"] = classes if has_head else 0
    try:
        return _resnet(stated) if stated.get("kind") == "resnet" else _vit(stated, has_head)
    except ValueError as error:
        raise UserError(str(error)) from None


def _vit(stated: dict[str, Any], has_head: bool) -> ViTConfig:
    if missing := [key for key in ("patch", "width", "depth", "heads") if key not in stated]:
        raise UserError(
            "The recipe does not say which model to pretrain. Set model.name, such as B/16, or "
            f"else {', '.join(f'model.{key}' for key in missing)}.\n"
            "If it is a fine-tuning recipe, use: vitscale finetune"
        )
    mlp = usual_mlp(stated["width"], stated.get("activation"))
    return ViTConfig(**{"mlp": mlp, "pre_logits": has_head, **stated})


def _resnet(stated: dict[str, Any]) -> ResNetConfig:
    known = {field.name for field in fields(ResNetConfig)}
    if foreign := [f"model.{key}" for key, value in stated.items() if value and key not in known]:
        raise UserError(
            f"A ResNet has no {' or '.join(foreign)}. Its size is set by model.stages and "
            "model.channels; set the others to null, or a rate to 0."
        )
    return ResNetConfig(**{key: value for key, value in stated.items() if key in known})


def resolve_job(recipe: Recipe, ranks: int) -> Job:
    """Resolve and check the job. This is quick, and writes nothing."""
    _described(recipe, classes=1)  # Its mistakes are reported even before there is a dataset.
    dataset = open_dataset(recipe)
    shape = architecture(recipe, len(dataset.classes))
    model = ModelInfo(
        architecture=shape,
        preprocessing=Preprocessing(crop=recipe.eval.crop, intensity=dataset.manifest.intensity),
        loss=recipe.train.activation,
        classes=dataset.classes if shape.classes else [],
    )
    return Job("pretrain", recipe, dataset, model, ranks).checked()


def run(job: Job, stop: StopRequest | None = None, trainer: Trainer | None = None) -> None:
    from vitscale.models.kinds import model_type
    from vitscale.training.session import train_objective

    shape = job.model.architecture
    train_objective(job, lambda: model_type(shape)(shape, job.head_bias), stop, trainer)
