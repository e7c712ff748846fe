"""Decodes an image in full and brings it into the form that shards hold.

Stored images are upright RGB or greyscale JPEGs that libjpeg-turbo reads without a warning, or
RGB PNGs. The loader therefore needs no special cases.
"""

import io
import math
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image

from data_prep.scaling import Scaling
from vitscale.data.images import (
    BadImageError,
    bare_jpeg_size,
    check_file_size,
    decoding_failure,
    to_rgb,
)
from vitscale.data.intensity import Depth, Intensity, deep_values, depth_of, scaled
from vitscale.data.transforms import decode
from vitscale.data.whole_images import open_whole_image

MIN_SIDE = 8
_JPEG_QUALITY = 90
# libjpeg's warnings that mean lost pixels. The others, such as stray bytes, do not.
_LOST_PIXELS = ("premature end", "bad huffman", "bad arithmetic", "instead of rst")


class Decoded(NamedTuple):
    """A decoded image, and what is known about its file."""

    pixels: np.ndarray  # Upright RGB, perhaps at a half, a quarter or an eighth of the size.
    size: tuple[int, int]  # The upright width and height at full size.
    is_jpeg: bool  # Whether it is stored as one, as all lossy formats are.
    is_plain: bool  # Whether the loader's fast path reads the file's bytes as they are.
    # The range of its values, if it awaits the dataset's. `pixels` are then scaled by this one.
    span: Intensity | None = None
    depth: Depth | None = None  # If it is deeper than 8 bits.


class Checked(NamedTuple):
    """An image in the form that a shard stores."""

    data: bytes
    extension: str
    width: int
    height: int


def decode_fully(data: bytes, at_least: int | None = None, scaling: Scaling = None) -> Decoded:
    """Decode an image, or raise BadImageError.

    Every byte is read even when only `at_least` pixels a side are kept.
    """
    check_file_size(len(data))
    size = bare_jpeg_size(data, MIN_SIDE)
    if size and (pixels := _strict_decode(data, size, at_least)) is not None:
        return Decoded(pixels, size, is_jpeg=True, is_plain=True)
    image = open_whole_image(data)
    if min(image.size) < MIN_SIDE:
        raise BadImageError("too small", "{}x{}; the limit is {} px".format(*image.size, MIN_SIDE))
    is_jpeg = image.format in ("JPEG", "MPO")
    pixels = _strict_decode(data, image.size, at_least) if is_jpeg else None
    if pixels is not None and image.mode in ("RGB", "L") and _is_upright(image):
        return Decoded(pixels, image.size, is_jpeg, is_plain=True)
    if (values := deep_values(image)) is not None:
        return _from_deep(image, values, scaling)
    rgb = to_rgb(image)
    is_jpeg = is_jpeg or _is_lossy(image, data)
    return Decoded(np.asarray(rgb), rgb.size, is_jpeg, _is_plain_png(image))


def _from_deep(image: Image.Image, values: np.ndarray, scaling: Scaling) -> Decoded:
    awaits = scaling == "auto" or (scaling is None and values.dtype != np.uint16)
    depth = depth_of(values)
    span = depth.span if awaits else None
    intensity = scaling if isinstance(scaling, tuple) else span
    rgb = to_rgb(scaled(values, intensity) if intensity else image)
    pixels = np.asarray(rgb)
    # Pillow and the loader both read the upper 8 bits of a 16-bit RGB PNG.
    is_plain = not intensity and _is_plain_png(image)
    return Decoded(pixels, rgb.size, False, is_plain, span, depth)


def _is_plain_png(image: Image.Image) -> bool:
    is_rgb = (image.format, image.mode) == ("PNG", "RGB") and not image.has_transparency_data
    return is_rgb and _is_upright(image)


def _is_lossy(image: Image.Image, data: bytes) -> bool:
    """Whether an image is AVIF, HEIF or lossy WebP.

    As PNG, such an image would take several times the room and gain nothing.
    """
    if image.format != "WEBP":
        return image.format in ("AVIF", "HEIF")
    at = 12
    while (at < len(data) and data[at : at + 3] != b"VP8") or data[at : at + 4] == b"VP8X":
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        # An animation's frame holds its picture after a header of its own.
        at += 24 if data[at : at + 4] == b"ANMF" else 8 + size + size % 2
    return data[at : at + 4] == b"VP8 "


def for_storage(data: bytes, decoded: Decoded, short_side: int | None) -> Checked:
    """Shrink and encode an image for a shard.

    A plain image that need not shrink is kept byte for byte.
    """
    pixels, size, is_jpeg, is_plain, *_ = decoded
    if short_side and min(size) > short_side:
        size = round(size[0] * short_side / min(size)), round(size[1] * short_side / min(size))
        data = _encode(_shrunk(pixels, size), is_jpeg)
    elif not is_plain:
        data = _encode(pixels, is_jpeg)
    return Checked(data, "jpg" if is_jpeg else "png", *size)


def _shrunk(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Downscale with antialiasing.

    Below a factor of 2, a slight blur does that at a third of INTER_AREA's cost.
    """
    factor = pixels.shape[1] / size[0]
    if factor >= 2:
        return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    if factor > 1.15:
        side = (factor**2 - 1) / 24  # The outer weights, with a box filter's variance.
        pixels = cv2.GaussianBlur(pixels, (3, 3), (-2 * math.log(side / (1 - 2 * side))) ** -0.5)
    return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)


def _strict_decode(data: bytes, size: tuple[int, int], at_least: int | None) -> np.ndarray | None:
    """A JPEG's pixels, or None for one that only a lenient decoder reads."""
    shrink = next((n for n in (8, 4, 2) if at_least and min(size) >= n * at_least), 1)
    try:
        return decode(data, shrink, fast=at_least is not None)
    except (ValueError, KeyError) as error:
        if any(words in str(error).lower() for words in _LOST_PIXELS):
            raise decoding_failure(error) from None
        return None


def _is_upright(image: Image.Image) -> bool:
    try:
        return image.getexif().get(ExifTags.Base.Orientation) not in range(2, 9)
    except Exception:  # Viewers ignore metadata that they cannot parse.
        return True


def _encode(pixels: np.ndarray, as_jpeg: bool) -> bytes:
    if as_jpeg:
        return simplejpeg.encode_jpeg(pixels, _JPEG_QUALITY, colorsubsampling="420", fastdct=True)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()
