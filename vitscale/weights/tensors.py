"""Checksummed safetensors files of whole fp32 tensors."""

import hashlib
import json
import math

import safetensors.torch
import torch
from torch import Tensor

from vitscale.errors import DamagedFileError
from vitscale.storage.locations import Location, MissingFileError
from vitscale.weights.description import TensorFile


class TensorBuffer:
    """A safetensors file in memory, whose tensors are filled in place.

    `safetensors.torch.save` copies its input twice while it holds the interpreter lock, which
    would stall training from a background thread. This needs no copy and can be used again.
    """

    def __init__(self, kind: str, name: str, shapes: dict[str, tuple[int, ...]]) -> None:
        self.kind, self.name = kind, name
        entries, size = {}, 0
        for tensor, shape in shapes.items():
            start, size = size, size + 4 * math.prod(shape)
            entries[tensor] = {"dtype": "F32", "shape": shape, "data_offsets": [start, size]}
        header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
        header += b" " * (-len(header) % 8)
        header = len(header).to_bytes(8, "little") + header
        self.data = bytearray(len(header) + size)
        self.data[: len(header)] = header
        values = torch.frombuffer(self.data, dtype=torch.float32, offset=len(header))
        pieces = values.split([math.prod(shape) for shape in shapes.values()])
        self.tensors = {n: piece.view(shapes[n]) for n, piece in zip(shapes, pieces, strict=True)}

    def write(self, folder: Location) -> TensorFile:
        (folder / self.name).write(self.data)
        digest = hashlib.sha256(self.data).hexdigest()
        return TensorFile(name=self.name, kind=self.kind, tensors=list(self.tensors), sha256=digest)


def read_tensors(folder: Location, file: TensorFile) -> dict[str, Tensor]:
    try:
        data = (folder / file.name).read()
    except MissingFileError:
        raise DamagedFileError(f"{folder / file.name} is missing.") from None
    if hashlib.sha256(data).hexdigest() != file.sha256:
        raise DamagedFileError(f"{folder / file.name} is damaged: its checksum has changed.")
    return safetensors.torch.load(data)
