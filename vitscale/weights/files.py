"""Reads other libraries' files of tensors."""

import hashlib
import io
import json
import re
import zipfile
import zlib
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch

from vitscale.errors import UserError, first_few
from vitscale.storage.locations import Location
from vitscale.weights.description import PICKLES
from vitscale.weights.families.reading import Tensors
from vitscale.weights.pickles import unpickled_tensors


class Stored(NamedTuple):
    """The tensors of a file or a folder, and a hash of its bytes."""

    tensors: Tensors
    fingerprint: str


def read_stored(place: Location) -> Stored:
    """Reads a safetensors, .npz or PyTorch file, or a folder's weights with all their shards."""
    tensors, digest = {}, hashlib.sha256()
    for file in _files_in(place) if place.is_folder() else [place]:
        data = file.read()
        digest.update(data)
        tensors.update(_parse(file, data))
    return Stored(tensors, digest.hexdigest()[:16])


def _files_in(folder: Location) -> list[Location]:
    """A folder's usual weight files, or else those of its only variant, such as fp16."""
    names = list(folder.entries())
    for usual, endings in (("model.safetensors", ".safetensors"), ("pytorch_model.bin", PICKLES)):
        variants = defaultdict(list)
        for name in names:
            if name.lower().endswith(endings):
                variants[re.sub(r"-\d+-of-\d+", "", name)].append(name)
        if usual in names:
            return [folder / usual]
        if usual in variants or len(variants) == 1:
            return [folder / name for name in variants.get(usual) or variants.popitem()[1]]
        if variants:
            raise UserError(
                f"{folder} has several sets of weights: {first_few(variants)}. Name one."
            )
    raise UserError(f"{folder} has no model.safetensors or pytorch_model.bin.")


def read_settings(file: Location) -> dict[str, Any]:
    """A JSON object, or nothing if the file is not there."""
    try:
        return dict(json.loads(file.read())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is not a JSON object: {error}") from None


def _parse(file: Location, data: bytes) -> Tensors:
    is_npz = file.name.lower().endswith(".npz")
    if file.name.lower().endswith(PICKLES) or (data.startswith(b"PK\x03\x04") and not is_npz):
        return unpickled_tensors(file, data)
    try:
        if is_npz:
            with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as arrays:
                return {name: _from_numpy(arrays[name]) for name in arrays.files}
        return safetensors.torch.load(data)
    except (
        safetensors.SafetensorError,
        zipfile.BadZipFile,
        zlib.error,
        ValueError,
        TypeError,
    ) as error:
        kind = ".npz file of numbers" if is_npz else "safetensors file"
        raise UserError(f"{file} is truncated, or is not a {kind}: {error}") from None


def _from_numpy(array: np.ndarray) -> torch.Tensor:
    """NumPy has no bfloat16, and saves JAX's as pairs of bytes."""
    if array.dtype == np.dtype("V2"):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
