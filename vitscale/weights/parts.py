"""Finds the image models among a file's tensors, such as a checkpoint's student and its teacher.

Every model has a first layer, and what precedes that layer's name is the model's place in the file.
"""

import re
from typing import NamedTuple

import torch

from vitscale.weights.families.hf.exchange import FAMILIES
from vitscale.weights.families.reading import Tensors

_FIRST_LAYER = re.compile(
    r"(?P<prefix>(.+\.)?)(patch_embed\.proj|(?<!patch_embed\.backbone\.)stem\.conv"
    r"|(?P<of_transformers>embeddings\.patch_embeddings?(\.projection)?))\.weight"
)
# What torch.compile, activation checkpointing and FSDP put anywhere in a name.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_\w+_wrapped_module)\.")
_ON_A_BACKBONE = ("classifier.weight", "cls_classifier.weight", "decoder.mask_token")
_AVERAGED = re.compile(r"teacher|target|ema|average", re.IGNORECASE)


class Part(NamedTuple):
    """One image model among a file's tensors."""

    prefix: str
    tensors: Tensors  # Without the prefix.
    others: list[str]  # The names of the file's other tensors.

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".") or "."


def parts_of(stored: Tensors) -> list[Part]:
    """The image models in a file.

    Teachers and averages come first. A file with no known first layer is a single part.
    """
    tensors = _renamed(stored, _WRAPPERS)
    layers = filter(None, map(_FIRST_LAYER.fullmatch, tensors))
    prefixes = list(dict.fromkeys(_prefix_of(layer, tensors) for layer in layers)) or [""]
    owners = {
        name: max(filter(name.startswith, prefixes), key=len, default=None) for name in tensors
    }
    parts = []
    for prefix in sorted(prefixes, key=lambda prefix: not _AVERAGED.search(prefix)):
        own = {n.removeprefix(prefix): t for n, t in tensors.items() if owners[n] == prefix}
        own = _renamed(own, re.compile(r"^model\."))  # transformers' DINOv3 keeps its blocks there.
        parts.append(Part(prefix, own, [name for name in tensors if owners[name] != prefix]))
    return parts


def are_copies(first: Part, second: Part) -> bool:
    return first.tensors.keys() == second.tensors.keys() and all(
        torch.equal(tensor, second.tensors[name]) for name, tensor in first.tensors.items()
    )


def _prefix_of(layer: re.Match[str], tensors: Tensors) -> str:
    """The prefix of the model that has this first layer.

    transformers keeps a classifier or a decoder beside its backbone, and not inside it.
    """
    prefix = layer["prefix"]
    for family in FAMILIES if layer["of_transformers"] else ():
        outer = prefix.removesuffix(family.prefix)
        if outer != prefix and any(outer + name in tensors for name in _ON_A_BACKBONE):
            return outer
    return prefix


def _renamed(tensors: Tensors, needless: re.Pattern[str]) -> Tensors:
    plain = {needless.sub("", name): tensor for name, tensor in tensors.items()}
    if len(plain) < len(tensors):
        raise ValueError("it has several copies of a tensor, under different prefixes")
    return plain
