"""The pretraining job: a fresh model, and a supervised or masked-patch objective."""

from dataclasses import fields
from typing import Any

from vitscale.config.schema import Recipe, TransferSettings
from vitscale.data.preprocessing import Preprocessing
from vitscale.distributed.signals import StopRequest
from vitscale.errors import UserError
from vitscale.models.config import Architecture, ResNetConfig, ViTConfig
from vitscale.training.job import Job, Trainer, open_dataset
from vitscale.weights.description import ModelInfo


def architecture(recipe: Recipe, classes: int) -> Architecture:
    if recipe.init or recipe.transfer != TransferSettings():
        raise UserError("init and transfer.* belong to fine-tuning. Use: vitscale finetune")
    stated = {"resolution": (224, 224), **recipe.model.architecture()}
    supervised = recipe.train.objective == "supervised"
    stated["classes"] = classes if supervised else 0
    try:
        model = _resnet(stated) if stated.get("kind") == "resnet" else _vit(stated, supervised)
    except ValueError as error:
        raise UserError(str(error)) from None
    if not supervised:
        _check_masking(recipe, model)
    return model


def _vit(stated: dict[str, Any], supervised: bool) -> ViTConfig:
    if missing := [key for key in ("patch", "width", "depth", "heads") if key not in stated]:
        raise UserError(
            "The recipe does not say which model to pretrain. Set model.name, such as B/16, or "
            f"else {', '.join(f'model.{key}' for key in missing)}.\n"
            "If it is a fine-tuning recipe, use: vitscale finetune"
        )
    return ViTConfig(**{"mlp": 4 * stated["width"], "pre_logits": supervised, **stated})


def _resnet(stated: dict[str, Any]) -> ResNetConfig:
    known = {field.name for field in fields(ResNetConfig)}
    if foreign := [f"model.{key}" for key, value in stated.items() if value and key not in known]:
        raise UserError(
            f"A ResNet has no {' or '.join(foreign)}. Its size is set by model.stages and "
            "model.channels; set the others to null, or a rate to 0."
        )
    return ResNetConfig(**{key: value for key, value in stated.items() if key in known})


def _check_masking(recipe: Recipe, model: Architecture) -> None:
    augment, train = recipe.augment, recipe.train
    if model.kind != "vit" or model.stages or model.step != model.patch:
        raise UserError(
            "Masked patch prediction needs a plain ViT: convolutions and overlapping patches "
            "would see the pixels that are meant to be hidden."
        )
    unused = {
        "augment.mixup": augment.mixup,
        "augment.cutmix": augment.cutmix,
        "train.label_smoothing": train.label_smoothing,
        "train.patch_drop": train.patch_drop,
        "model.pre_logits": model.pre_logits,
        "data.holdout": recipe.data.holdout,
        "data.val_split": recipe.data.val_split,
    }
    if found := [key for key, value in unused.items() if value]:
        raise UserError(
            f"Masked patch prediction sees every patch and no label, so {' and '.join(found)} "
            "cannot apply. Remove that from the recipe."
        )


def resolve_job(recipe: Recipe, ranks: int) -> Job:
    """Resolve and check the job. This is quick, and writes nothing."""
    architecture(recipe, classes=1)  # Its mistakes are reported even before there is a dataset.
    dataset = open_dataset(recipe)
    shape = architecture(recipe, len(dataset.classes))
    model = ModelInfo(
        architecture=shape,
        preprocessing=Preprocessing(crop=recipe.eval.crop, intensity=dataset.manifest.intensity),
        loss=recipe.train.loss,
        classes=dataset.classes if shape.classes else [],
    )
    return Job("pretrain", recipe, dataset, model, ranks).checked()


def run(job: Job, stop: StopRequest | None = None, trainer: Trainer | None = None) -> None:
    from pretrain.masked_patch import MaskedViT, masked_patch_prediction
    from vitscale.models.kinds import model_type
    from vitscale.training.objective import classification
    from vitscale.training.session import train

    shape, settings, trainer = job.model.architecture, job.recipe.train, trainer or train
    if settings.objective == "masked_patch":
        assert shape.kind == "vit"
        objective = masked_patch_prediction(shape, job.model.preprocessing, job.recipe.seed)
        trainer(job, lambda: MaskedViT(shape), objective, stop)
    else:
        objective = classification(settings.loss, settings.label_smoothing)
        trainer(job, lambda: model_type(shape)(shape, job.head_bias), objective, stop)
