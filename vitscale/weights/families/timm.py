"""timm's ViTs, in and out, and its hybrids and BiT ResNets, in."""

import math
import re
from typing import Any

from vitscale.data.preprocessing import Preprocessing
from vitscale.models.config import SIZES, ViTConfig
from vitscale.weights.description import ModelInfo
from vitscale.weights.families.reading import (
    Reading,
    Settings,
    Tensors,
    activation_of,
    as_pair,
    class_names,
    is_sigmoid,
    problem_type,
)

_USUAL_HEADS = {size["width"]: size["heads"] for size in SIZES.values()}
# timm's models that have a plain ViT's tensors, and compute something else with them.
_LOOKALIKES = "quickgelu|siglip|rope|relpos|base_patch16_gap"


def from_timm_bit(tensors: Tensors) -> Tensors:
    """timm's head is a 1x1 convolution."""
    heads = {n.replace(".fc.", "."): t for n, t in tensors.items() if n.startswith("head.fc.")}
    body = {name: tensor for name, tensor in tensors.items() if not name.startswith("head.fc.")}
    return body | {name: t.flatten(1) if t.ndim > 1 else t for name, t in heads.items()}


def of_timm(tensors: Tensors, config: Settings) -> Reading:
    pixels = config.get("pretrained_cfg", config)
    stated = {key: pixels[key] for key in ("mean", "std") if key in pixels}
    stated["crop"] = None if pixels.get("crop_mode") == "squash" else pixels.get("crop_pct")
    stated["filter"] = "bicubic" if pixels.get("interpolation") == "bicubic" else "bilinear"
    architecture: Settings = {}
    assumed = "pixels in [-1, 1]"
    if any("stem.conv." in name for name in tensors):
        architecture["epsilons"] = "timm"
    if "input_size" in pixels:
        architecture["resolution"] = as_pair(pixels["input_size"][1:])
    if "stem.conv.weight" in tensors:
        name = config.get("architecture", "resnetv2__bit")
        if not re.fullmatch(r"resnetv2_.*_bit", name):
            raise ValueError(f"its architecture is {name}")
        tensors = from_timm_bit(tensors)
    else:
        architecture |= _timm_vit(tensors, config)
        assumed = f"{architecture['heads']} heads, exact GELU and {assumed}"
    warnings = [] if config else [f"has no config.json: assuming {assumed}."]
    preprocessing, classes = (
        Preprocessing.model_validate(stated),
        class_names(config.get("label_names")),
    )
    return Reading(tensors, architecture, preprocessing, classes, is_sigmoid(config), warnings)


def _timm_vit(tensors: Tensors, config: Settings) -> Settings:
    name, given = config.get("architecture", "vit_"), config.get("model_args", {})
    if not re.match(r"(vit|deit)_", name) or re.search(_LOOKALIKES, name):
        raise ValueError(f"its architecture is {name}")
    width = tensors["patch_embed.proj.weight"].shape[0]
    if "num_heads" not in given and width not in _USUAL_HEADS:
        raise ValueError("give its number of heads in config.json, as model_args.num_heads")
    pool = given.get("global_pool", config.get("global_pool"))
    if pool not in (None, "token" if "cls_token" in tensors else "avg"):
        raise ValueError(f"it pools by {pool}")
    return {
        "depth": given.get("depth"),
        "heads": given.get("num_heads") or _USUAL_HEADS[width],
        "activation": activation_of(given.get("act_layer", "gelu")),
    }


def export_settings(shape: ViTConfig, info: ModelInfo) -> dict[str, Any]:
    pixels = info.preprocessing
    ratio = shape.mlp / shape.width
    arguments = {
        "img_size": shape.resolution,
        "patch_size": shape.patch,
        "embed_dim": shape.width,
        "depth": shape.depth,
        "num_heads": shape.heads,
        # timm rounds the product down.
        "mlp_ratio": ratio
        if int(ratio * shape.width) == shape.mlp
        else math.nextafter(ratio, math.inf),
        "act_layer": shape.activation,
        "class_token": shape.pool == "token",
        "global_pool": "token" if shape.pool == "token" else "avg",
        "fc_norm": False,
        "qk_norm": shape.qk_norm,
    }
    data = {
        "input_size": [3, *shape.resolution],
        "fixed_input_size": True,
        "mean": pixels.mean,
        "std": pixels.std,
        "interpolation": pixels.filter,
        "crop_pct": pixels.crop or 1.0,
        "crop_mode": "center" if pixels.crop else "squash",
        "num_classes": shape.classes,
        "first_conv": "patch_embed.proj",
        "classifier": "head",
    }
    config = {
        "architecture": "vit_base_patch16_224",  # Only a starting point for model_args.
        "num_classes": shape.classes,
        "label_names": info.classes,
        "problem_type": problem_type(info),  # timm ignores it, and importing reads it.
        "model_args": arguments,
        "pretrained_cfg": data,
    }
    return {"config.json": config}
