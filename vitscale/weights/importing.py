"""Models from transformers, timm and Google's .npz files. No tensor is skipped in silence."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NamedTuple

from pydantic import ValidationError

from vitscale.config.schema import Loss
from vitscale.console import counted, log
from vitscale.errors import UserError, first_few
from vitscale.models.classifier import Classifier
from vitscale.models.config import ResNetConfig, ViTConfig
from vitscale.models.kinds import model_type
from vitscale.storage.locations import Location
from vitscale.weights.description import HUB, MASK_TOKEN, ModelInfo
from vitscale.weights.families import google
from vitscale.weights.families.hf import exchange as hf
from vitscale.weights.families.hf.vit import mae_decoder
from vitscale.weights.families.reading import (
    SUPPORTED,
    Reading,
    Settings,
    Tensors,
    UnsupportedError,
    check_channels,
    patch_size,
)
from vitscale.weights.families.timm import exchange as timm
from vitscale.weights.files import read_settings, read_stored
from vitscale.weights.hub import from_hub

# What DistributedDataParallel, torch.compile, Lightning and transformers put into tensors' names.
_WRAPPERS = re.compile(r"^((module|model|timm_model|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
_PARTS = {
    r"text_|(.*/)?txt/": "the text tower",
    r"decoder": "the decoder",
    r"opt/": "the optimizer's state",
}


class Imported(NamedTuple):
    model: Classifier
    info: ModelInfo
    fingerprint: str
    objective: Mapping[str, Any] = MappingProxyType({})  # An MAE's decoder, or a mask token.


def import_weights(where: str, quietly: bool = False) -> Imported:
    on_hub = where.startswith(HUB)
    title = where if on_hub else str(Location.of(where))
    with _explained(title):
        place = from_hub(where.removeprefix(HUB), _config) if on_hub else Location.of(where)
        folder = place if place.is_folder() else place.parent
        config = {} if place.name.lower().endswith(".npz") else _config(folder)
        tensors, fingerprint = read_stored(place)
        reading = _reading(_unwrapped(tensors), config, folder)
        model = _model(reading)
        decoder, objective = mae_decoder(_unwrapped(tensors), config)
        masks = [t for name, t in tensors.items() if name.endswith("embeddings.mask_token")]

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
            log.info("Left out what the image model does not use: %s", _named(reading.unused))
        for warning in reading.warnings:
            log.warning("%s %s", title, warning)
        if shape.classes and not reading.tensors["head.weight"].any():
            log.warning("The head of %s is all zeros: it cannot classify until fine-tuned.", title)
    # The softmax of one output is always 1.
    loss: Loss = "sigmoid" if reading.sigmoid or shape.classes == 1 else "softmax"
    info = ModelInfo(
        architecture=shape,
        preprocessing=reading.preprocessing,
        loss=loss,
        classes=classes,
        objective=objective,
    )
    layers = {MASK_TOKEN: masks[0].flatten()} if masks else decoder
    return Imported(model.eval(), info, fingerprint, layers)


@contextmanager
def _explained(title: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise UserError(f"{title} is not a ViT: it has no {error}.\n{SUPPORTED}") from None
    except (
        ValueError,
        TypeError,
        IndexError,
        RuntimeError,
        ArithmeticError,
        AttributeError,
    ) as error:
        families = f"\n{SUPPORTED}" if isinstance(error, UnsupportedError) else ""
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise UserError(
            f"{title} is not a model that vitscale can load: {cause}.{families}"
        ) from None


def _config(folder: Location) -> Settings:
    """The folder's config.json, once it is known to be of a supported model."""
    config = read_settings(folder / "config.json")
    if _is_of_transformers(config):
        hf.family_of(config)
    elif config:
        timm.stated(config)
    return config


def _is_of_transformers(config: Settings) -> bool:
    return config.get("model_type", "timm_wrapper") != "timm_wrapper"


def _unwrapped(tensors: Tensors) -> Tensors:
    plain = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}
    if len(plain) < len(tensors):
        raise ValueError("it has several copies of a tensor, under different prefixes")
    return plain


def _reading(tensors: Tensors, config: Settings, folder: Location) -> Reading:
    if any("/" in name for name in tensors):
        return google.of_google(tensors)
    guessed = None if config else hf.guessed_config(tensors)
    if not _is_of_transformers(guessed or config):
        return timm.of_timm(tensors, config)
    of_both_towers = read_settings(folder / "processor_config.json").get("image_processor")
    processor = of_both_towers or read_settings(folder / "preprocessor_config.json")
    reading = hf.of_transformers(tensors, guessed or config, processor)
    if not guessed:
        return reading
    assumed = "a {model_type} model with {num_attention_heads} heads".format(**guessed)
    warning = f"has no config.json: assuming {assumed}, and transformers' defaults."
    return reading._replace(warnings=[warning, *reading.warnings])


def _named(unused: Sequence[str]) -> str:
    """Every tensor, or the part of the model that it belongs to."""
    parts = defaultdict(list)
    for name in unused:
        part = next((words for start, words in _PARTS.items() if re.match(start, name)), name)
        parts[part].append(name)
    return ", ".join(
        part if names == [part] else f"{part} ({counted(len(names), 'tensor')}, as {min(names)})"
        for part, names in parts.items()
    )


def _model(reading: Reading) -> Classifier:
    tensors = reading.tensors
    stated = {
        "classes": len(tensors.get("head.weight", ())),
        "pre_logits": "pre_logits.fc.weight" in tensors,
        **{key: value for key, value in reading.architecture.items() if value is not None},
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
    """What the config does not state, the tensors tell."""
    (width, channels), patch = tensors["patch_embed.proj.weight"].shape[:2], patch_size(tensors)
    if not (stem := _convolutional(tensors, "patch_embed.backbone.")):
        check_channels(channels)
    depth = len({name.split(".")[1] for name in tensors if name.startswith("blocks.")})
    if (promised := stated.pop("depth", depth)) != depth:
        raise ValueError(f"its config.json has {promised} blocks, and its weights have {depth}")
    has_token, no_key_bias = "cls_token" in tensors, "blocks.0.attn.q_bias" in tensors
    found: Settings = {
        "mlp": tensors["blocks.0.mlp.fc2.weight"].shape[1],
        "pool": "attention" if "attn_pool.latent" in tensors else "token" if has_token else "mean",
        "registers": tensors["reg_token"].shape[1] if "reg_token" in tensors else 0,
        "qk_norm": "blocks.0.attn.q_norm.bias" in tensors,
        "pre_norm": "norm_pre.weight" in tensors,
        "patch_bias": "patch_embed.proj.bias" in tensors,
        "qkv_bias": "blocks.0.attn.qkv.bias" in tensors or no_key_bias,
        "key_bias": not no_key_bias,
        "proj_bias": "blocks.0.attn.proj.bias" in tensors,
        "mlp_bias": "blocks.0.mlp.fc1.bias" in tensors,
        **stem,
        **stated,
    }
    if has_token and found["pool"] in ("mean", "attention"):
        found["class_token"] = True
    if "resolution" not in found:
        found["resolution"] = (patch * math.isqrt(tensors["pos_embed"].shape[1] - has_token),) * 2
    return ViTConfig(patch=patch, width=width, depth=depth, **found)


def _resnet(tensors: Tensors, stated: dict[str, Any]) -> ResNetConfig:
    check_channels(tensors["stem.conv.weight"].shape[1])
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
