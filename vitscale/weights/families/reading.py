"""What the families share: the result of reading their weights, and their common conventions.

Tensors get our names, which are timm's. A name that is not known stays as it is, for the caller to
refuse. Settings that make no sense raise Python's own errors, for `import_weights` to report.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitscale.data.preprocessing import Preprocessing
from vitscale.weights.description import ModelInfo

Tensors = dict[str, Tensor]
Settings = dict[str, Any]

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Reading(NamedTuple):
    tensors: Tensors
    architecture: Settings
    preprocessing: Preprocessing
    classes: list[str] | None = None
    sigmoid: bool = False
    warnings: Sequence[str] = ()  # Each follows the name of the weights.
    unused: Sequence[str] = ()  # Tensors that their own library does not use either.


def class_names(labels: Settings | list[Any] | None) -> list[str]:
    """From a list, or from a table by output."""
    if isinstance(labels, dict):
        if labels.keys() != set(map(str, range(len(labels)))):
            raise ValueError("its labels are not numbered from 0 without gaps")
        labels = [labels[str(number)] for number in range(len(labels))]
    return list(map(str, labels or ()))


def is_sigmoid(config: Settings) -> bool:
    return config.get("problem_type") == "multi_label_classification"


def activation_of(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise ValueError(f"its activation is {name}")
    return _ACTIVATIONS[name]


def as_pair(size: int | list[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def problem_type(info: ModelInfo) -> str:
    return f"{'multi' if info.loss == 'sigmoid' else 'single'}_label_classification"


def renamed(name: str, table: dict[str, str]) -> str:
    for old, new in table.items():
        pattern = re.escape(old).replace(r"\{\}", r"(\d+)")
        if match := re.fullmatch(pattern + r"(\.weight|\.bias|)", name):
            return new.format(match[1]) + match.groups()[-1]
    return name


def with_fused_qkv(tensors: Tensors) -> Tensors:
    """Each block's separate query, key and value as one qkv."""
    parts: dict[str, Tensors] = defaultdict(dict)
    for name in list(tensors):
        if match := re.fullmatch(r"(blocks\.\d+\.attn\.)([qkv])(\.\w+)", name):
            parts[f"{match[1]}qkv{match[3]}"][match[2]] = tensors.pop(name)
    fused = {name: torch.cat([p[x] for x in "qkv" if x in p]) for name, p in parts.items()}
    return tensors | fused
