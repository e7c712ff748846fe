"""Folders that transformers and timm load with no custom code."""

import json
from dataclasses import replace
from typing import Literal

import safetensors.torch
import torch

from vitscale.console import log
from vitscale.errors import UserError, first_few
from vitscale.models.classifier import Classifier
from vitscale.models.config import Architecture, ViTConfig
from vitscale.models.positions import added_positions
from vitscale.storage.locations import Location
from vitscale.weights.description import ModelInfo
from vitscale.weights.families import huggingface, timm
from vitscale.weights.families.reading import Tensors

Format = Literal["hf", "timm"]
_LIBRARIES = {"hf": "transformers", "timm": "timm"}
_USAGE = {
    "classifier": "from transformers import pipeline\n\n"
    'model = pipeline("image-classification", "FOLDER")',
    "backbone": "from transformers import AutoModel\n\n"
    'model = AutoModel.from_pretrained("FOLDER"{})',
    "timm": 'import timm\n\nmodel = timm.create_model("local-dir:FOLDER", pretrained=True).eval()',
}


def export(
    model: Classifier,
    info: ModelInfo,
    destination: str | Location,
    format: Format,
    head: bool = True,
) -> None:
    """Without a head, transformers keeps a pre-logits layer as its pooler."""
    folder, tensors = Location.of(destination), model.state_dict()
    if not (head and info.classes):
        info, tensors = _without_head(info, tensors, keep_pre_logits=format == "hf")
    shape = _expressible(info.architecture, format)
    if folder.entries() or (folder.exists() and not folder.is_folder()):
        raise UserError(f"{folder} is not empty. Choose a new folder.")

    table = added_positions(shape, tensors.get("pos_embed"), shape.grid, torch.device("cpu"))
    tensors["pos_embed"] = torch.zeros(1, shape.tokens, shape.width) if table is None else table
    if format == "hf":
        tensors = huggingface.to_transformers(tensors)
    tensors = {name: tensor.float().cpu().contiguous().clone() for name, tensor in tensors.items()}
    (folder / "model.safetensors").write(safetensors.torch.save(tensors, {"format": "pt"}))
    (folder / "README.md").write(_card(info, format).encode())
    family = huggingface if format == "hf" else timm
    for name, content in family.export_settings(shape, info).items():
        (folder / name).write(json.dumps(content, indent=1).encode())
    log.info("Exported %s at %dx%d px to %s", shape.name, *shape.resolution, folder)


def _without_head(
    info: ModelInfo, tensors: Tensors, keep_pre_logits: bool
) -> tuple[ModelInfo, Tensors]:
    top = ("head.",) if keep_pre_logits else ("head.", "pre_logits.")
    if dropped := [name for name in tensors if name.startswith(top)]:
        log.info("Left out: %s", first_few(dropped))
    pre_logits = keep_pre_logits and info.architecture.pre_logits
    shape = replace(info.architecture, classes=0, pre_logits=pre_logits)
    rest = {name: tensor for name, tensor in tensors.items() if name not in dropped}
    return info.model_copy(update={"architecture": shape, "classes": []}), rest


def _expressible(shape: Architecture, format: Format) -> ViTConfig:
    if shape.kind != "vit":
        raise UserError(f"export writes plain ViTs, and {shape.name} is a ResNet.")
    inexpressible = {
        "a pre-logits layer under a head (fine-tuning drops it, and so does --no-head)": (
            shape.pre_logits and shape.classes
        ),
        "a hybrid's ResNet": shape.stages,
        "overlapping patches": shape.step != shape.patch,
        "relative positions": shape.position == "relative",
        "positions added at every layer": shape.position_at != "stem",
        "QK-norm": format == "hf" and shape.qk_norm,
        "average pooling": format == "hf" and shape.pool == "mean",
        f"a LayerNorm epsilon of {shape.norm_eps:g} (fine-tune with model.norm_eps=1e-6)": (
            format == "timm" and shape.norm_eps != 1e-6
        ),
    }
    if found := [feature for feature, present in inexpressible.items() if present]:
        raise UserError(f"The ViT of {_LIBRARIES[format]} cannot express {' or '.join(found)}.")
    return shape


def _card(info: ModelInfo, format: Format) -> str:
    shape = info.architecture
    task, usage = "image-classification", _USAGE["classifier"]
    outputs = f"Apply a {info.loss} to its {shape.classes:,} outputs, which config.json names."
    if not shape.classes:
        task, outputs = "image-feature-extraction", "It has no head."
        usage = _USAGE["backbone"].format("" if shape.pre_logits else ", add_pooling_layer=False")
    return (
        f"---\nlibrary_name: {_LIBRARIES[format]}\npipeline_tag: {task}\n---\n\n"
        f"# {shape.name}\n\n"
        f"A Vision Transformer (arXiv 2010.11929) with {shape.parameters:,} parameters, "
        f"exported by vitscale.\nIt takes {shape.resolution[0]}x{shape.resolution[1]} px images. "
        f"{outputs}\n\n```python\n{_USAGE.get(format, usage)}\n```\n"
    )
