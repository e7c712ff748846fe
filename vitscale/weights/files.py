"""Reads other libraries' files of tensors. Nothing is ever unpickled."""

import hashlib
import io
import json
import re
import shlex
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

_CONVERSION = (
    "import sys, torch, safetensors.torch as st; "
    'parts = [torch.load(f, "cpu", weights_only=True) for f in sys.argv[2:]]; '
    "st.save_file({n: t.contiguous().clone() for p in parts "
    'for n, t in p.get("state_dict", p.get("model", p)).items()}, sys.argv[1])'
)


class Stored(NamedTuple):
    tensors: Tensors
    fingerprint: str


def read_stored(place: Location) -> Stored:
    """A safetensors or .npz file, or a folder's model.safetensors or its shards, in fp32."""
    tensors, digest = {}, hashlib.sha256()
    for file in _files_in(place) if place.is_folder() else [place]:
        data = b"" if file.name.lower().endswith(PICKLES) else file.read()
        digest.update(data)
        tensors.update({name: tensor.float() for name, tensor in _parse(file, data).items()})
    return Stored(tensors, digest.hexdigest()[:16])


def _files_in(folder: Location) -> list[Location]:
    """The usual files if they are there, or else those of the only variant, such as fp16."""
    variants = defaultdict(list)
    for name in folder.entries():
        if name.lower().endswith(".safetensors"):
            variants[re.sub(r"-\d+-of-\d+", "", name)].append(name)
    if len(variants) > 1 and "model.safetensors" not in variants:
        raise UserError(f"{folder} has several sets of weights: {first_few(variants)}. Name one.")
    if not variants:
        pickles = [name for name in folder.entries() if name.lower().endswith(PICKLES)]
        models = [name for name in pickles if name.startswith("pytorch_model")] or pickles
        if models:
            raise _refusal_of_pickles([folder / name for name in models])
        raise UserError(f"{folder} has no model.safetensors.")
    names = variants.get("model.safetensors") or next(iter(variants.values()))
    return [folder / n for n in (["model.safetensors"] if "model.safetensors" in names else names)]


def _refusal_of_pickles(files: list[Location]) -> UserError:
    """`files` are one pickle, or its shards."""
    files = files if "-of-" in files[0].name else files[:1]
    folder, stem = files[0].parent, files[0].name.rpartition(".")[0] or files[0].name
    stems = ["model"] * stem.startswith("pytorch_model") + [stem]
    stems += (f"{stem}-{n}" for n in range(2, 3 + len(folder.entries())))
    target = next(file for s in stems if not (file := folder / f"{s}.safetensors").exists())
    command = shlex.join(["python", "-c", _CONVERSION, str(target), *map(str, files)])
    return UserError(
        f"{files[0]} is a pickle, which can run code and is never loaded. If you trust it, convert "
        f"it with this command, and then use {target}:\n  {command}"
    )


def read_settings(file: Location) -> dict[str, Any]:
    """A JSON object, or nothing if the file is not there."""
    try:
        return dict(json.loads(file.read())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is not a JSON object: {error}") from None


def _parse(file: Location, data: bytes) -> Tensors:
    is_npz = file.name.lower().endswith(".npz")
    if file.name.lower().endswith(PICKLES) or (data.startswith(b"PK\x03\x04") and not is_npz):
        raise _refusal_of_pickles([file])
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
