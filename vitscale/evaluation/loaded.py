"""A model with its preprocessing and class names, for users' own code."""

from dataclasses import dataclass
from typing import NamedTuple, get_args

import torch
from PIL import Image

from vitscale.data.files import as_trained
from vitscale.data.images import BadImageError
from vitscale.data.loader import Normalise
from vitscale.data.transforms import EvalTransform
from vitscale.errors import UserError
from vitscale.models.classifier import Classifier
from vitscale.models.config import Interpolation
from vitscale.models.resize import with_resolution
from vitscale.weights.description import ModelInfo

Size = int | tuple[int, int]  # A side, or a height and a width.


@dataclass(frozen=True)
class Preprocess:
    """Turns a Pillow image into the (3, height, width) tensor that a model takes."""

    info: ModelInfo

    def __call__(self, image: Image.Image) -> torch.Tensor:
        if self.info.unknown_pixels:
            raise UserError(self.info.unknown_pixels)
        try:
            intensity = self.info.preprocessing.intensity
            rgb = as_trained(image, intensity, is_stated=bool(intensity))
            pixels = torch.tensor(EvalTransform.of(self.info).apply(rgb))
        except BadImageError as error:
            remedy = ""
            if "--intensity" in error.detail:
                remedy = ". In Python, set preprocess.info.preprocessing.intensity = (LOW, HIGH)."
            raise UserError(f"The image cannot be used: {error}{remedy}") from None
        return Normalise(self.info.preprocessing, pixels.device)(pixels[None])[0]


class Loaded(NamedTuple):
    """A model with its preprocessing and its class names."""

    model: Classifier  # A torch.nn.Module.
    preprocess: Preprocess
    classes: list[str]  # The names of its outputs.

    def at(self, resolution: Size, interpolation: Interpolation | None = None) -> "Loaded":
        """This model at another resolution. All weights but the positions are shared with it."""
        if interpolation not in (None, *get_args(Interpolation)):
            known = ", ".join(get_args(Interpolation))
            raise UserError(f"The interpolation is one of {known}, not {interpolation!r}.")
        info = self.preprocess.info.at(resolution)
        model = with_resolution(self.model, info.architecture.resolution, interpolation)
        info = info.model_copy(update={"architecture": model.config})
        return Loaded(model, Preprocess(info), self.classes)
