"""The ViT of Hugging Face's transformers, in and out."""

from typing import Any

import numpy as np

from vitscale.console import log
from vitscale.data.preprocessing import Preprocessing
from vitscale.models.config import ViTConfig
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
    renamed,
    with_fused_qkv,
)

# Each of our prefixes and transformers' own. {} is a block's number.
_TRANSFORMERS = {
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "blocks.{}.norm1": "encoder.layer.{}.layernorm_before",
    "blocks.{}.attn.q": "encoder.layer.{}.attention.attention.query",
    "blocks.{}.attn.k": "encoder.layer.{}.attention.attention.key",
    "blocks.{}.attn.v": "encoder.layer.{}.attention.attention.value",
    "blocks.{}.attn.proj": "encoder.layer.{}.attention.output.dense",
    "blocks.{}.norm2": "encoder.layer.{}.layernorm_after",
    "blocks.{}.mlp.fc1": "encoder.layer.{}.intermediate.dense",
    "blocks.{}.mlp.fc2": "encoder.layer.{}.output.dense",
    "norm": "layernorm",
    "pre_logits.fc": "pooler.dense",
    "head": "classifier",
}
_FILTERS = {2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.


def from_transformers(tensors: Tensors) -> Tensors:
    table = {theirs: ours for ours, theirs in _TRANSFORMERS.items()}
    return with_fused_qkv({renamed(n.removeprefix("vit."), table): t for n, t in tensors.items()})


def to_transformers(tensors: Tensors) -> Tensors:
    converted = {}
    for name, tensor in tensors.items():
        parts = {name: tensor}
        if ".qkv." in name:
            parts = {name.replace("qkv", x): t for x, t in zip("qkv", tensor.chunk(3), strict=True)}
        for part, value in parts.items():
            prefix = "" if part.startswith("head.") else "vit."
            converted[prefix + renamed(part, _TRANSFORMERS)] = value
    return converted


def of_transformers(tensors: Tensors, config: Settings, processor: Settings) -> Reading:
    if config["model_type"] != "vit":
        raise ValueError(f"its model_type is {config['model_type']}")
    if config.get("pooler_act", "tanh") != "tanh":
        raise ValueError(f"its pooler_act is {config['pooler_act']}")
    resolution = as_pair(config["image_size"])
    architecture = {
        "resolution": resolution,
        "depth": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "activation": activation_of(config["hidden_act"]),
        "norm_eps": config["layer_norm_eps"],
    }
    has_head = "classifier.weight" in tensors
    unused = [name for name in tensors if has_head and "pooler." in name]
    used = from_transformers({n: t for n, t in tensors.items() if n not in unused})
    classes = class_names(config.get("id2label")) if has_head else None
    preprocessing, warnings = _processor(processor, resolution)
    return Reading(used, architecture, preprocessing, classes, is_sigmoid(config), warnings, unused)


def _processor(processor: Settings, resolution: tuple[int, int]) -> tuple[Preprocessing, list[str]]:
    warnings = [] if processor else ["has no preprocessor_config.json: assuming pixels in [-1, 1]."]
    mean, std = (processor.get(key, 0.5) for key in ("image_mean", "image_std"))
    if processor.get("do_normalize") is False:
        mean, std = 0, 1
    factor = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    mean, std = (np.broadcast_to(value, 3) / round(255 * factor, 9) for value in (mean, std))
    crop = None
    if processor.get("do_center_crop"):
        size = processor["size"] if isinstance(processor["size"], dict) else {"": processor["size"]}
        crop = min(1, min(resolution) / min(filter(None, size.values())))
        if size.get("height"):
            warnings.append("squashes an image before it crops. vitscale keeps its proportions.")
    resample = _FILTERS.get(processor.get("resample", 2), "bilinear")
    stated = {"mean": mean.tolist(), "std": std.tolist(), "crop": crop, "filter": resample}
    return Preprocessing.model_validate(stated), warnings


def export_settings(shape: ViTConfig, info: ModelInfo) -> dict[str, Any]:
    pixels = info.preprocessing
    height, width = shape.resolution
    processor: dict[str, Any] = {
        "image_processor_type": "ViTImageProcessor",
        "do_resize": True,
        "size": {"height": height, "width": width},
        "resample": 3 if pixels.filter == "bicubic" else 2,
        "do_normalize": True,
        "image_mean": pixels.mean,
        "image_std": pixels.std,
    }
    if pixels.crop:
        processor["image_processor_type"] = "BitImageProcessor"  # ViT's own is made to squash.
        processor |= {"do_center_crop": True, "crop_size": processor["size"]}
        larger = {side: round(size / pixels.crop) for side, size in processor["size"].items()}
        processor["size"] = {"shortest_edge": larger["height"]} if height == width else larger
        if height != width:
            log.warning("transformers will squash images of another shape before it crops them.")
    config: dict[str, Any] = {
        "model_type": "vit",
        "architectures": ["ViTForImageClassification" if shape.classes else "ViTModel"],
        "image_size": height if height == width else [height, width],
        "patch_size": shape.patch,
        "hidden_size": shape.width,
        "num_hidden_layers": shape.depth,
        "num_attention_heads": shape.heads,
        "intermediate_size": shape.mlp,
        "hidden_act": "gelu" if shape.activation == "gelu" else "gelu_pytorch_tanh",
        "layer_norm_eps": shape.norm_eps,
    }
    if shape.classes:
        config["problem_type"] = problem_type(info)
        config["id2label"] = dict(enumerate(info.classes))
        config["label2id"] = {name: number for number, name in enumerate(info.classes)}
    return {"preprocessor_config.json": processor, "config.json": config}
