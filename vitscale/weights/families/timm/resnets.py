"""Imports and exports timm's BiT ResNets, and the ResNets of its hybrids."""

import re

from vitscale.models.config import RESNETS, Architecture, ResNetConfig
from vitscale.models.resnet import Style
from vitscale.weights.families.reading import Settings, Tensors, without
from vitscale.weights.families.writing import Expressible

# An architecture's stages cannot be changed by its arguments.
HYBRIDS: dict[tuple[int, ...], str] = {
    (2, 2, 2, 2): "vit_small_r26_s32_224",
    (3, 4, 9): "vit_base_r50_s16_224",
    (3, 4, 6, 3): "vit_large_r50_s32_224",
}
_BIT = {RESNETS[50]: (50, 1), RESNETS[101]: (101, 1), RESNETS[152]: (152, 2)}
_TIMMS_EPSILON = 1e-8


def from_timm_bit(tensors: Tensors) -> Tensors:
    """Converts timm's BiT tensors, whose head is a 1x1 convolution."""
    heads = {n.replace(".fc.", "."): t for n, t in tensors.items() if n.startswith("head.fc.")}
    body = {name: tensor for name, tensor in tensors.items() if not name.startswith("head.fc.")}
    return body | {name: t.flatten(1) if t.ndim > 1 else t for name, t in heads.items()}


def expressible(shape: ResNetConfig) -> Expressible:
    """The ResNets that timm can express.

    Its group norms always have 32 groups. It can leave out an architecture's last stages.
    """
    stages = [whole[:count] for whole in _BIT for count in range(1, 5)]
    return {"stages": stages, "channels": range(32, shape.channels + 1, 32)}


def exported(shape: ResNetConfig, tensors: Tensors) -> tuple[Tensors, str, Settings]:
    count = len(shape.stages)
    depth, factor = next(known for whole, known in _BIT.items() if whole[:count] == shape.stages)
    kept, root = without(tensors, r"(head|pre_logits)\.")[0], shape.channels // factor
    if shape.classes:
        kept["head.fc.weight"] = tensors["head.weight"][..., None, None]
        kept["head.fc.bias"] = tensors["head.bias"]
    arguments = {"stem_chs": root, "channels": [4 * root << stage for stage in range(count)]}
    return kept, f"resnetv2_{depth}x{factor}_bit", arguments


def with_timms_standardisation(shape: Architecture, tensors: Tensors) -> Tensors:
    """Rescales each filter so that timm's epsilon shrinks it just as much as Google's does."""
    if shape.epsilons == "timm":
        return tensors
    style, tensors = Style.of(shape), dict(tensors)
    for name in filter(re.compile(r".*\.conv\d?\.weight").fullmatch, list(tensors)):
        weight = tensors[name].double()
        variance = weight.var((1, 2, 3), correction=0, keepdim=True)
        divisor = (variance + style.variance_eps).sqrt() + style.std_eps
        tensors[name] = (weight * (_TIMMS_EPSILON / (divisor**2 - variance)).sqrt()).float()
    return tensors
