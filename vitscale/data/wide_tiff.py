"""Decodes the TIFFs that Pillow cannot open: those of 64-bit floats, or float or signed colours."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import cv2
import numpy as np
from PIL import Image
from PIL import TiffImagePlugin as tiff

VALUES = "vitscale values"  # The key of the pixels in `Image.info`.
_GREY, _RGB = (1, 1), (2, 3)  # The photometric interpretation, and the number of bands.


def tiff_pages(data: bytes) -> Iterator[tiff.ImageFileDirectory_v2]:
    """The tags of each page. A damaged file raises an error of any type."""
    header = data[: 16 if data[2:4] in (b"+\0", b"\0+") else 8]
    file, offset, seen = io.BytesIO(data), tiff.ImageFileDirectory_v2(header).next, {0}
    while offset not in seen:
        seen.add(offset)
        tags = tiff.ImageFileDirectory_v2(header)
        file.seek(offset)
        tags.load(file)
        yield tags
        offset = tags.next


def open_wide_tiff(data: bytes, max_pixels: int) -> Image.Image | None:
    """An image of the mean band that carries all its VALUES, or None for any other file."""
    try:
        tags = next(tiff_pages(data))
        bands = tags.get(tiff.PHOTOMETRIC_INTERPRETATION), tags.get(tiff.SAMPLESPERPIXEL, 1)
        is_small = tags[tiff.IMAGEWIDTH] * tags[tiff.IMAGELENGTH] <= max_pixels
        if not (is_small and bands in (_GREY, _RGB)) or has_planes(tags):
            return None
        values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    except Exception:  # Both libraries raise many types.
        return None
    if values is None or values.dtype == np.uint8:
        return None
    image = Image.fromarray(np.atleast_3d(values).mean(2, dtype=np.float32))
    image.info[VALUES] = values if values.ndim == 2 else np.ascontiguousarray(values[..., ::-1])
    return image


def has_planes(tags: Mapping[int, Any]) -> bool:
    """Whether the bands are stored one after another, which OpenCV misreads beyond 8 bits."""
    return bool(tags.get(tiff.PLANAR_CONFIGURATION) == 2 and tags.get(tiff.SAMPLESPERPIXEL, 1) > 1)
