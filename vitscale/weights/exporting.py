"""Folders that transformers, timm and onnxruntime load with no custom code."""

import json
from dataclasses import replace
from typing import Literal, get_args

import safetensors.torch

from vitscale.console import log
from vitscale.errors import UserError, first_few
from vitscale.models.classifier import Classifier
from vitscale.models.config import Architecture
from vitscale.storage.locations import Location
from vitscale.weights.description import ModelInfo
from vitscale.weights.families import onnx
from vitscale.weights.families.hf import exchange as hf
from vitscale.weights.families.reading import Tensors
from vitscale.weights.families.timm import exchange as timm
from vitscale.weights.families.writing import InexpressibleError, Written, plainest

Format = Literal["hf", "timm", "onnx"]
_LIBRARIES = {"hf": "transformers", "timm": "timm", "onnx": "onnx"}


def export(
    model: Classifier,
    info: ModelInfo,
    destination: str | Location,
    format: Format,
    head: bool = True,
) -> None:
    """Without a head, transformers keeps a pre-logits layer as its pooler."""
    if format not in get_args(Format):
        raise UserError(f"The formats are {', '.join(get_args(Format))}, not {format!r}.")
    folder = Location.of(destination)
    if folder.entries() or (folder.exists() and not folder.is_folder()):
        raise UserError(f"{folder} is not empty. Choose a new folder.")
    shape, tensors = plainest(model, info.architecture)
    if not head:
        shape, info = replace(shape, classes=0), info.model_copy(update={"classes": []})

    if format == "onnx":
        shape = _without_pooler(shape)
        kept = {name: tensors[name] for name in model.shell(shape).state_dict()}
        onnx.write_graph(model.from_weights(shape, kept).eval(), folder)
        documents, usage = onnx.documents(info), onnx.USAGE
    else:
        shape, (stored, documents, usage) = _for_library(format, shape, tensors, info)
        stored = {name: tensor.contiguous().clone() for name, tensor in stored.items()}
        (folder / "model.safetensors").write(safetensors.torch.save(stored, {"format": "pt"}))
    if dropped := sorted(tensors.keys() - model.shell(shape).state_dict().keys()):
        log.info("Left out: %s", first_few(dropped))
    (folder / "README.md").write(_card(shape, info, format, usage).encode())
    for name, content in documents.items():
        (folder / name).write(json.dumps(content, indent=1).encode())
    log.info("Exported %s at %dx%d px to %s", shape.name, *shape.resolution, folder)


def _without_pooler(shape: Architecture) -> Architecture:
    return shape if shape.classes else replace(shape, pre_logits=False)


def _for_library(
    format: Format, shape: Architecture, tensors: Tensors, info: ModelInfo
) -> tuple[Architecture, Written]:
    """The architecture that is written, and its files."""
    for candidate in (shape, _without_pooler(shape)) if format == "hf" else ():
        if written := hf.written(candidate, tensors, info):
            return candidate, written
    shape = _without_pooler(shape)
    try:
        written = timm.written(shape, tensors, info)
    except InexpressibleError as error:
        libraries = "timm cannot" if format == "timm" else "Neither transformers nor timm can"
        raise UserError(f"{libraries} express {error}. --format onnx takes any model.") from None
    if format == "timm":
        return shape, written
    log.warning(
        "transformers has no class of its own for this model. It loads the export as a "
        "TimmWrapper, for which timm must be installed."
    )
    written.documents["config.json"]["model_type"] = "timm_wrapper"
    usage = hf.CLASSIFIER_USAGE if shape.classes else hf.BACKBONE_USAGE.format("")
    return shape, written._replace(usage=usage)


def _card(shape: Architecture, info: ModelInfo, format: Format, usage: str) -> str:
    task, outputs = "image-feature-extraction", "It has no head."
    if shape.classes:
        task, names = "image-classification", "labels" if format == "onnx" else "config"
        outputs = f"Apply a {info.loss} to its {shape.classes:,} outputs, which {names}.json names."
    kind = "Vision Transformer (arXiv 2010.11929)" if shape.kind == "vit" else "BiT ResNet"
    return (
        f"---\nlibrary_name: {_LIBRARIES[format]}\npipeline_tag: {task}\n---\n\n"
        f"# {shape.name}\n\nA {kind} with {shape.parameters:,} parameters, exported by vitscale.\n"
        f"It takes {shape.resolution[0]}x{shape.resolution[1]} px images. {outputs}\n\n"
        f"```python\n{usage}\n```\n"
    )
