"""Refuses the image files that hold more than one picture of up to three channels."""

import itertools
import warnings
from contextlib import suppress

import numpy as np
from PIL import Image
from PIL import TiffImagePlugin as tiff

from vitscale.data.images import (
    TIFF_START,
    BadImageError,
    decoding_failure,
    has_deep_colours,
    open_image,
)
from vitscale.data.wide_tiff import tiff_pages

_SUBFILE_TYPE = 254
_PREVIEW_OR_MASK = 0b101  # The bits of that tag for a page that is no picture of its own.
_COLOUR_BANDS = {2: 3, 5: 4, 6: 3, 8: 3}  # By photometric interpretation. The others have one.
_LARGEST_TILE = 2048  # A tiled pyramid with a longer side is a slide or a scene.
_MAX_PAGES = 10_000


def open_whole_image(data: bytes) -> Image.Image:
    """Open an image, but raise BadImageError where an RGB copy would lose part of the file."""
    if TIFF_START.match(data):
        _check_tiff(data)
    image = open_image(data)
    try:
        # A camera's further pictures are previews and depth maps.
        if image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False):
            raise BadImageError("several frames", "an animation; save each frame as a file")
        if image.mode in ("RGBA", "LA"):
            # Decoding closes the file, and its 16-bit colours are still to be read from it.
            _check_opacity(open_image(data) if has_deep_colours(image) else image)
    except BadImageError:
        raise
    except Exception as error:  # Pillow's decoders raise many types.
        raise decoding_failure(error) from None
    return image


def _check_tiff(data: bytes) -> None:
    pages: list[tiff.ImageFileDirectory_v2] = []
    # Opening the file says what is wrong with a damaged one.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        pages.extend(itertools.islice(tiff_pages(data), _MAX_PAGES))
    try:
        first = pages[0]
        side = max(first[tiff.IMAGEWIDTH], first[tiff.IMAGELENGTH])
        is_large = tiff.TILEWIDTH in first and side > _LARGEST_TILE
        pictures = sum(not page.get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK for page in pages)
        bands = first.get(tiff.SAMPLESPERPIXEL, 1)
        has_opacity = first.get(tiff.EXTRASAMPLES, ()) != (0,)
        most_bands = _COLOUR_BANDS.get(first.get(tiff.PHOTOMETRIC_INTERPRETATION, 1), 1)
        if has_opacity:
            most_bands += 1
        has_further_bands = bands > most_bands
    except (LookupError, TypeError):
        return
    if is_large and (len(pages) > 1 or tiff.SUBIFD in first):
        raise BadImageError("whole slide", "a slide or a map; cut it into tiles first")
    if pictures > 1:
        raise BadImageError(
            "several frames", f"a TIFF of {pictures} pages; save each page as a file"
        )
    if has_further_bands:
        raise BadImageError(
            "too many channels", f"a TIFF of {bands} bands; save one, or three as RGB"
        )


def _check_opacity(image: Image.Image) -> None:
    """Refuse an alpha channel that is really a further band.

    A cut-out is opaque where it shows anything. A band such as infrared hardly ever is.
    """
    counts = np.array(image.getchannel("A").histogram())
    is_uniform_alpha = np.count_nonzero(counts) == 1 and not counts[0]
    # Only TIFF is commonly used for bands, so only there may a few saturated pixels be excused.
    excused = 0.1 * counts[1:].sum() if image.format == "TIFF" else 0
    if counts[250:].sum() <= excused and not is_uniform_alpha:
        raise BadImageError(
            "too many channels",
            "its last channel is hardly anywhere opaque, so it is a band such as infrared and no "
            "transparency; save one band, or three as RGB",
        )
