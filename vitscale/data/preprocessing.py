"""How a model expects its images to be resized and normalised."""

from typing import Literal

from pydantic import BaseModel, Field


class Preprocessing(BaseModel):
    """Pixels in [0, 1] become (pixel - mean) / std. See EvalTransform for `crop`."""

    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    crop: float | None = None
    filter: Literal["bilinear", "bicubic"] = "bilinear"
    # The values of images deeper than 8 bits that are black and white, as in the training data.
    intensity: tuple[float, float] | None = Field(
        default=None, exclude_if=lambda value: value is None
    )
    # Whether the image loses its proportions before it is cropped, as DeiT's does in transformers.
    squash: bool = Field(default=False, exclude_if=lambda value: not value)
