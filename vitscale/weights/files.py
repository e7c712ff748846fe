"""Reads other libraries' files of tensors. Nothing is ever unpickled."""

import hashlib
import io
import json
import re
import zipfile
import zlib
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch

from vitscale.errors import UserError
from vitscale.storage.locations import Location
from vitscale.weights.families.reading import Tensors

_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


class Stored(NamedTuple):
    tensors: Tensors
    fingerprint: str


def from_hub(name: str) -> Location:
    """Download owner/name or owner/name@revision to Hugging Face's cache."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    repository, _, revision = name.partition("@")
    wanted = ["config.json", "preprocessor_config.json", "model*.safetensors"]
    disable_progress_bars()
    try:
        return Location.of(
            snapshot_download(repository, revision=revision or None, allow_patterns=wanted)
        )
    except Exception as error:  # Its errors come from several libraries.
        cause = str(error).partition("\n")[0]
        raise UserError(f"Cannot get {name} from the Hugging Face hub: {cause}") from None


def read_stored(place: Location) -> Stored:
    """A safetensors or .npz file, or a folder's model.safetensors or its shards, in fp32."""
    files = [place]
    if place.is_folder():
        present = list(place.entries())
        names = [name for name in present if re.fullmatch(r"model-\d+-of-\d+\.safetensors", name)]
        names = ["model.safetensors"] if "model.safetensors" in present else names
        if not names:
            raise UserError(
                f"{place} has no model.safetensors. Pickled weights, such as pytorch_model.bin, "
                "can run code and are never loaded: convert them to safetensors."
            )
        files = [place / name for name in names]
    tensors, digest = {}, hashlib.sha256()
    for file in files:
        data = b"" if file.name.lower().endswith(_PICKLES) else file.read()
        digest.update(data)
        tensors.update({name: tensor.float() for name, tensor in _parse(file, data).items()})
    return Stored(tensors, digest.hexdigest()[:16])


def read_settings(file: Location) -> dict[str, Any]:
    """A JSON object, or nothing if the file is not there."""
    try:
        return dict(json.loads(file.read())) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is not a JSON object: {error}") from None


def _parse(file: Location, data: bytes) -> Tensors:
    is_npz = file.name.lower().endswith(".npz")
    if file.name.lower().endswith(_PICKLES) or (data.startswith(b"PK\x03\x04") and not is_npz):
        raise UserError(
            f"{file} is a pickle, which can run code and is never loaded. Use safetensors."
        )
    try:
        if is_npz:
            with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as arrays:
                return {name: torch.from_numpy(arrays[name]) for name in arrays.files}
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
