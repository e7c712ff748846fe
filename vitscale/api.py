"""vitscale from Python. docs/python.md has examples."""

from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import numpy as np
import torch
from PIL import Image

from vitscale.data.images import BadImageError
from vitscale.data.loader import Normalise
from vitscale.data.manifest import Dataset
from vitscale.data.reader import SplitReader
from vitscale.data.transforms import EvalTransform, decode
from vitscale.errors import DamagedFileError, UserError, VitscaleError
from vitscale.models.classifier import Classifier
from vitscale.models.positions import Interpolation
from vitscale.models.resize import with_resolution
from vitscale.prediction import as_trained
from vitscale.storage import Location
from vitscale.weights.description import ModelInfo
from vitscale.weights.loading import load_model

if TYPE_CHECKING:
    from webdataset import FluidWrapper

__all__ = [
    "Images",
    "Loaded",
    "Preprocess",
    "UserError",
    "VitscaleError",
    "load",
    "open_dataset",
    "open_webdataset",
]

Size = int | tuple[int, int]  # A side, or a height and a width.


@dataclass(frozen=True)
class Preprocess:
    """From a Pillow image to the (3, height, width) tensor that a model takes."""

    info: ModelInfo

    def __call__(self, image: Image.Image) -> torch.Tensor:
        try:
            rgb = as_trained(image, self.info.preprocessing.intensity, "An image")
            pixels = torch.tensor(EvalTransform.of(self.info).apply(rgb))
        except BadImageError as error:
            raise UserError(f"The image cannot be used: {error}") from None
        return Normalise(self.info.preprocessing, pixels.device)(pixels[None])[0]


class Loaded(NamedTuple):
    model: Classifier  # A torch.nn.Module.
    preprocess: Preprocess
    classes: list[str]  # The names of its outputs.

    def at(self, resolution: Size, interpolation: Interpolation = "bilinear") -> "Loaded":
        """At another resolution. All weights but the positions are shared with this model."""
        if interpolation not in get_args(Interpolation):
            raise UserError(f"The interpolation is bilinear or bicubic, not {interpolation!r}.")
        info = self.preprocess.info.at(resolution)
        model = with_resolution(self.model, info.architecture.resolution, interpolation)
        return Loaded(model, Preprocess(info), self.classes)


def load(weights: str | PathLike[str], resolution: Size | None = None) -> Loaded:
    """Anything that the commands take as WEIGHTS, in fp32, on the CPU and in evaluation mode."""
    model, info = load_model(weights, resolution)
    return Loaded(model, Preprocess(info), info.classes)


class Images(torch.utils.data.Dataset[tuple[Any, int]]):
    """A split, as (image, class number) by index. Of several labels, it gives the lowest."""

    def __init__(
        self, dataset: Dataset, split: str, transform: Callable[[Image.Image], Any] | None
    ) -> None:
        self.classes, self.transform = dataset.classes, transform
        self._reader = SplitReader(dataset, split)

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indexes: list[int]) -> list[tuple[Any, int]]:
        """A DataLoader asks for a batch at once, and neighbours then share a read."""
        numbers, found = [range(len(self))[index] for index in indexes], []
        for number, sample in zip(numbers, self._reader.read(np.array(numbers)), strict=True):
            if sample is None:
                raise DamagedFileError(f"{self._reader.describe(number)} is damaged.")
            image = Image.fromarray(decode(sample.image))
            found.append((self.transform(image) if self.transform else image, sample.labels[0]))
        return found


def open_dataset(
    root: str | PathLike[str],
    split: str = "train",
    transform: Callable[[Image.Image], Any] | None = None,
) -> Images:
    """What `vitscale shard` or `vitscale index` wrote, as a torch dataset."""
    return Images(Dataset.open(Location.of(root)), split, transform)


def open_webdataset(
    root: str | PathLike[str], split: str = "train", shuffle: int = 0, seed: int | None = None
) -> "FluidWrapper":
    """A split as a webdataset pipeline, which streams whole shards from a disk or a URL.

    A sample has `image` (Pillow, RGB), `cls` (its lowest class number), `labels` and `__key__`.
    `shuffle` is the size of the shuffle buffer; above 0 the order of the shards is shuffled too.
    """
    from vitscale.data.streaming import stream

    return stream(Dataset.open(Location.of(root)), split, shuffle, seed)
