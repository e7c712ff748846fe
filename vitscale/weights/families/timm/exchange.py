"""Reads and writes timm's folders, whose config transformers reads as well."""

import re

from vitscale.data.preprocessing import Preprocessing
from vitscale.models.config import Architecture
from vitscale.weights.description import ModelInfo
from vitscale.weights.families.reading import (
    Reading,
    Settings,
    Tensors,
    UnsupportedError,
    as_pair,
    check_channels,
    class_names,
    is_sigmoid,
    without,
)
from vitscale.weights.families.timm import resnets, rotary, vit
from vitscale.weights.families.writing import InexpressibleError, Written, problem_type, unexpressed

_USAGE = 'import timm\n\nmodel = timm.create_model("local-dir:FOLDER", pretrained=True).eval()'


def stated(config: Settings, is_resnet: bool = False) -> Settings:
    """What the config says of the architecture. Raises ValueError if that is not supported."""
    name = config.get("architecture", "resnetv2__bit" if is_resnet else "vit_")
    given, pixels = config.get("model_args") or {}, config.get("pretrained_cfg", config)
    check_channels(given.get("in_chans", pixels.get("input_size", [3])[0]))
    size = given.get("img_size") or pixels.get("input_size", [])[1:]
    resolution = {"resolution": as_pair(size) if size else None}
    if re.fullmatch(r"resnetv2_.*_bit", name):
        return resolution
    if is_resnet:
        raise UnsupportedError(f"its architecture is {name}")
    return resolution | vit.stated(name, config)


def of_timm(tensors: Tensors, config: Settings) -> Reading:
    is_resnet, assumed = "stem.conv.weight" in tensors, "pixels in [-1, 1]"
    architecture = stated(config, is_resnet)
    tensors, unused = without(tensors, "mask_token|decoder_")
    if any("stem.conv." in name for name in tensors):
        architecture["epsilons"] = "timm"
    if is_resnet:
        tensors = resnets.from_timm_bit(tensors)
    else:
        tensors, architecture = vit.imported(tensors, architecture, config)
        gelu = "exact GELU" if architecture["activation"] == "gelu" else "SwiGLU"
        assumed = f"{architecture['heads']} heads, {gelu} and {assumed}"
    warnings = [] if config else [f"has no config.json: assuming {assumed}."]
    has_head = "head.weight" in tensors
    classes = class_names(config.get("label_names") or config.get("id2label")) if has_head else None
    pixels = _preprocessing(config.get("pretrained_cfg", config))
    return Reading(tensors, architecture, pixels, classes, is_sigmoid(config), warnings, unused)


def _preprocessing(pixels: Settings) -> Preprocessing:
    found: Settings = {key: pixels[key] for key in ("mean", "std") if key in pixels}
    found["filter"] = "bicubic" if pixels.get("interpolation") == "bicubic" else "bilinear"
    share, squashes = pixels.get("crop_pct"), pixels.get("crop_mode") == "squash"
    if share and not (squashes and share == 1):
        found |= {"crop": share, "squash": squashes}
    return Preprocessing.model_validate(found)


def written(shape: Architecture, tensors: Tensors, info: ModelInfo) -> Written:
    family = resnets if shape.kind != "vit" else rotary if shape.position == "rope" else vit
    if found := unexpressed(shape, family.expressible(shape)):
        raise InexpressibleError(" or ".join(found))
    tensors, name, arguments = family.exported(shape, tensors)
    pixels, has_resnet = info.preprocessing, bool(shape.stages)
    stem = "patch_embed.backbone.stem.conv" if has_resnet else "patch_embed.proj"
    data = {
        "input_size": [3, *shape.resolution],
        "fixed_input_size": shape.kind == "vit",
        "mean": pixels.mean,
        "std": pixels.std,
        "interpolation": pixels.filter,
        "crop_pct": pixels.crop or 1.0,
        "crop_mode": "center" if pixels.crop and not pixels.squash else "squash",
        "num_classes": shape.classes,
        "first_conv": stem if shape.kind == "vit" else "stem.conv",
        "classifier": [n.removesuffix(".bias") for n in tensors if re.fullmatch(r"head.*bias", n)],
    }
    config = {
        "architecture": name,  # Only a starting point for model_args.
        "num_classes": shape.classes,
        "label_names": info.classes,
        "problem_type": problem_type(info),  # timm ignores it, and importing reads it.
        "model_args": arguments,
        "pretrained_cfg": data,
    }
    return Written(
        resnets.with_timms_standardisation(shape, tensors), {"config.json": config}, _USAGE
    )
