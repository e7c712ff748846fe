"""The tensors in a file of `torch.save`, read with torch's `weights_only`, which runs no code."""

import io
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from vitscale.errors import UserError, escaped
from vitscale.storage.locations import Location
from vitscale.weights.families.reading import Tensors


class _NoAttributes(dict[str, Any]):
    def update(self, *state: Any, **more: Any) -> None:
        """Discards the state of a pickled object, whatever its form."""


class _StandIn:
    """Takes the place of each class or function that a checkpoint names and torch does not allow.

    Checkpoints hold their program's arguments, paths and NumPy numbers beside the weights. Each
    becomes an empty mapping, the only kind of object that torch lets a subclass of dict fill.
    """

    def __new__(cls, *arguments: Any) -> Any:
        mapping: OrderedDict[Any, Any] = OrderedDict()
        mapping.__dict__ = _NoAttributes()
        return mapping


def unpickled_tensors(file: Location, data: bytes) -> Tensors:
    """The tensors in a file's nested dicts and lists, each named by the keys that lead to it."""
    try:
        names = []
        if zipfile.is_zipfile(io.BytesIO(data)):  # Before torch 1.6, they were not archives.
            names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        with torch.serialization.safe_globals([(_StandIn, name) for name in names]):
            content = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        tensors = dict(_tensors_in(content, ""))
    except Exception as error:  # A damaged pickle can raise anything.
        raise _refusal(file, _cause(error)) from None
    if not tensors:
        raise _refusal(file, "it holds no dict of tensors")
    return tensors


def _tensors_in(content: object, prefix: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield prefix.removesuffix("."), content.detach()
    elif isinstance(content, dict | list | tuple):
        for key, value in content.items() if isinstance(content, dict) else enumerate(content):
            yield from _tensors_in(value, f"{prefix}{key}.")


def _cause(error: Exception) -> str:
    """An error's first sentence, without torch's advice to turn `weights_only` off."""
    text = str(error.__context__ or error).strip() or "it ends too soon"
    return escaped(re.split(r"\.\s|\n", text)[0].removesuffix("."))


def _refusal(file: Location, cause: str) -> UserError:
    return UserError(
        f"{file} cannot be read with torch's weights_only, which runs no code: {cause}.\n"
        "If it is not truncated, have the program that made it save only the tensors, with "
        "torch.save(model.state_dict(), FILE)."
    )
