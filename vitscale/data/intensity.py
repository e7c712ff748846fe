"""Brings float, signed, 16-bit and 32-bit pixels to 8 bits, by one range for a whole dataset."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageOps
from PIL.TiffImagePlugin import SAMPLEFORMAT

from vitscale.data.images import (
    TIFF_REMEDY,
    BadImageError,
    decoding_failure,
    has_deep_colours,
    to_rgb,
)
from vitscale.data.wide_tiff import VALUES, has_planes
from vitscale.errors import UserError

Intensity = tuple[float, float]  # The values that become black and white.
SIXTEEN_BITS = (0.0, 65535.0)
FEW_LEVELS = 16  # An image that is left with no more has lost its detail.
ALL_LEVELS = 256
_SAMPLED_PIXELS = 4096


class Depth(NamedTuple):
    """The values of an image that is deeper than 8 bits."""

    span: Intensity  # The lowest and the highest.
    bulk: Intensity | None  # Without outliers such as a no-data value. None if it has few values.
    is_16_bit: bool  # Whether they are unsigned 16-bit.


def parse_intensity(text: str) -> Intensity:
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        low = high = math.nan
    if not (low < high and math.isfinite(high - low)):
        raise UserError(
            f"--intensity takes LOW,HIGH with the lower value first, such as 0,4095, not {text!r}."
        )
    return low, high


def intensity_text(intensity: Intensity) -> str:
    """A range as --intensity takes it."""
    return ",".join(repr(value).removesuffix(".0") for value in intensity)


def deep_values(image: Image.Image) -> np.ndarray | None:
    """The upright pixels in the file's own number type, or None if that is unsigned 8-bit."""
    if VALUES in image.info:
        return np.asarray(image.info[VALUES])
    tags = getattr(image, "tag_v2", {})
    is_signed = 2 in tags.get(SAMPLEFORMAT, ())
    try:
        if image.mode in ("RGB", "RGBA"):
            return _sixteen_bit_colours(image)
        if image.mode[0] not in "IF" and not (image.mode == "L" and is_signed):
            return None
        values = np.asarray(ImageOps.exif_transpose(image))
    except BadImageError:
        raise
    except Exception as error:  # Pillow's decoders raise many types.
        raise decoding_failure(error) from None
    if image.mode == "L":
        return values.view(np.int8)
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return values.astype(np.uint16)
    return values.view(np.uint32) if image.mode == "I" and tags and not is_signed else values


def value_range(values: np.ndarray) -> Intensity:
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    if not finite.size:
        raise BadImageError("corrupt", "no pixel is a finite number")
    return float(finite.min()), float(finite.max())


def depth_of(values: np.ndarray) -> Depth:
    colours = values[..., :3] if values.ndim == 3 else values
    distinct = np.unique(_sampled(colours))
    distinct = distinct[np.isfinite(distinct)]
    outliers = 1 + len(distinct) // 100
    bulk = None
    if len(distinct) > FEW_LEVELS:
        bulk = float(distinct[outliers]), float(distinct[-1 - outliers])
    return Depth(value_range(colours), bulk, values.dtype == np.uint16)


def scaled(values: np.ndarray, intensity: Intensity) -> Image.Image:
    """Scale the range to 8 bits. Values outside the range are clipped, and NaN is black."""
    low, high = intensity
    shares = values.astype(np.float64)
    shares -= low
    shares *= 255 / (high - low or 1)
    pixels = np.nan_to_num(shares, copy=False).clip(0, 255, out=shares).round().astype(np.uint8)
    if values.ndim == 3 and values.shape[2] == 4:
        pixels[..., 3] = values[..., 3] >> 8  # Opacity has a scale of its own.
    return Image.fromarray(pixels)


def levels_kept(values: np.ndarray, pixels: np.ndarray) -> int:
    """How many levels 8 bits leave an image, or ALL_LEVELS if it had hardly any more."""
    before, after = (len(np.unique(_sampled(each))) for each in (values, pixels))
    return after if before >= 2 * after else ALL_LEVELS


def to_8_bits(image: Image.Image, intensity: Intensity | None) -> tuple[Image.Image, int | None]:
    """An image as 8-bit RGB, with `levels_kept` if it was deeper.

    Only 16-bit images need no range.
    """
    values = deep_values(image)
    if values is None:
        return to_rgb(image), None
    if intensity is None and values.dtype != np.uint16:
        raise BadImageError(
            "no intensity range",
            f"its pixels are {values.dtype}, from {intensity_text(value_range(values))}; "
            "--intensity says which values are black and white",
        )
    rgb = to_rgb(scaled(values, intensity) if intensity else image)
    return rgb, levels_kept(values, np.asarray(rgb))


def _sampled(values: np.ndarray) -> np.ndarray:
    step = max(1, math.isqrt(values.shape[0] * values.shape[1] // _SAMPLED_PIXELS))
    return values[::step, ::step]


def _sixteen_bit_colours(image: Image.Image) -> np.ndarray | None:
    """An image's 16-bit colour values, or None if it has none.

    Pillow keeps only their upper 8 bits, so OpenCV reads the file while it is still open.
    """
    file = getattr(image, "fp", None)
    if not (file and has_deep_colours(image)):
        return None
    if has_planes(getattr(image, "tag_v2", {})):
        raise BadImageError("unreadable", TIFF_REMEDY)
    file.seek(0)
    values = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise OSError("its 16-bit colours cannot be decoded")
    if values.ndim == 2:
        return values
    has_opacity = values.shape[2] == 4 and image.has_transparency_data
    return values[..., [2, 1, 0, 3] if has_opacity else [2, 1, 0]]
