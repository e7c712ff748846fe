"""Models from transformers, timm and Google's .npz files. No tensor is skipped in silence."""

import math
import re
from collections import Counter
from typing import Any, NamedTuple

from vitscale.config.schema import Loss
from vitscale.console import counted, log
from vitscale.errors import UserError, first_few
from vitscale.models.classifier import Classifier
from vitscale.models.config import ResNetConfig, ViTConfig
from vitscale.models.kinds import model_type
from vitscale.storage.locations import Location
from vitscale.weights.description import HUB, ModelInfo
from vitscale.weights.families import google, huggingface, timm
from vitscale.weights.families.reading import Reading, Tensors
from vitscale.weights.files import from_hub, read_settings, read_stored


class Imported(NamedTuple):
    model: Classifier
    info: ModelInfo
    fingerprint: str


def import_weights(where: str, quietly: bool = False) -> Imported:
    on_hub = where.startswith(HUB)
    place = from_hub(where.removeprefix(HUB)) if on_hub else Location.of(where)
    title, folder = where if on_hub else str(place), place if place.is_folder() else place.parent
    tensors, fingerprint = read_stored(place)
    try:
        if place.name.lower().endswith(".npz"):
            reading = google.of_google(tensors)
        elif "model_type" in (config := read_settings(folder / "config.json")):
            processor = read_settings(folder / "preprocessor_config.json")
            reading = huggingface.of_transformers(tensors, config, processor)
        else:
            reading = timm.of_timm(tensors, config)
        model = _model(reading)
    except KeyError as error:
        raise UserError(f"{title} is not a ViT: it has no {error}.") from None
    except (
        ValueError,
        TypeError,
        IndexError,
        RuntimeError,
        ArithmeticError,
        AttributeError,
    ) as error:
        raise UserError(f"{title} is not a model that vitscale can load: {error}") from None

    shape = model.config
    # Names that match no dataset's, so that accuracy is never computed on a guessed alignment.
    classes = reading.classes or [f"LABEL_{n}" for n in range(shape.classes)]
    if len(classes) != shape.classes:
        raise UserError(f"{title} names {len(classes)} classes, but has {shape.classes} outputs.")
    if not quietly:
        head = counted(shape.classes, "output") if shape.classes else "no head"
        count = f"{len(tensors) - len(reading.unused)} of the" if reading.unused else "all"
        size = "{}x{} px".format(*shape.resolution)
        log.info(
            "Loaded %s %d tensors of %s: %s at %s, %s",
            *(count, len(tensors), title, shape.name, size, head),
        )
        if reading.unused:
            log.info(
                "Left out what its own library does not use: %s", first_few(list(reading.unused))
            )
        for warning in reading.warnings:
            log.warning("%s %s", title, warning)
        if shape.classes and not reading.tensors["head.weight"].any():
            log.warning("The head of %s is all zeros: it cannot classify until fine-tuned.", title)
    loss: Loss = "sigmoid" if reading.sigmoid else "softmax"
    info = ModelInfo(
        architecture=shape, preprocessing=reading.preprocessing, loss=loss, classes=classes
    )
    return Imported(model.eval(), info, fingerprint)


def _model(reading: Reading) -> Classifier:
    tensors = reading.tensors
    stated = {
        "classes": len(tensors.get("head.weight", ())),
        "pre_logits": "pre_logits.fc.weight" in tensors,
        **reading.architecture,
    }
    config = _resnet(tensors, stated) if "stem.conv.weight" in tensors else _vit(tensors, stated)
    expected = model_type(config).shell(config).state_dict()
    both = expected.keys() & tensors.keys()
    problems = {
        "it also has": tensors.keys() - both,
        "it lacks": expected.keys() - both,
        "the shape does not fit in": {n for n in both if tensors[n].shape != expected[n].shape},
    }
    if found := [
        f"{words} {first_few(sorted(names), 3)}" for words, names in problems.items() if names
    ]:
        raise ValueError("; ".join(found))
    return model_type(config).from_weights(config, {n: t.contiguous() for n, t in tensors.items()})


def _vit(tensors: Tensors, stated: dict[str, Any]) -> ViTConfig:
    width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
    stem = _convolutional(tensors, "patch_embed.backbone.")
    patch *= 2 << len(stem["stages"]) if stem else 1
    has_token = "cls_token" in tensors
    side = patch * math.isqrt(tensors["pos_embed"].shape[1] - has_token)
    depth = len({name.split(".")[1] for name in tensors if name.startswith("blocks.")})
    if (promised := stated.pop("depth", None)) not in (None, depth):
        raise ValueError(f"its config.json has {promised} blocks, and its weights have {depth}")
    return ViTConfig(
        patch=patch,
        width=width,
        depth=depth,
        mlp=len(tensors["blocks.0.mlp.fc1.weight"]),
        pool="token" if has_token else "mean",
        qk_norm="blocks.0.attn.q_norm.bias" in tensors,
        **{"resolution": (side, side), **stem, **stated},
    )


def _resnet(tensors: Tensors, stated: dict[str, Any]) -> ResNetConfig:
    return ResNetConfig(
        **{"resolution": (224, 224), "stages": (), **_convolutional(tensors, ""), **stated}
    )


def _convolutional(tensors: Tensors, prefix: str) -> dict[str, Any]:
    """The stages and channels of the ResNet under `prefix`, if there is one."""
    unit = re.compile(re.escape(prefix) + r"stages\.(\d+)\.blocks\.\d+\.conv1\.weight")
    units = Counter(int(match[1]) for match in map(unit.fullmatch, tensors) if match)
    if not units:
        return {}
    stages = tuple(count for _, count in sorted(units.items()))
    return {"stages": stages, "channels": len(tensors[f"{prefix}stem.conv.weight"])}
