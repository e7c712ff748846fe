"""An image, lit where the model's output attends to it."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from PIL import Image

from vitscale.data.loader import Normalise
from vitscale.data.transforms import EvalTransform
from vitscale.errors import UserError
from vitscale.evaluation.predict.predictor import read_image
from vitscale.models.classifier import Classifier
from vitscale.models.vit import ViT
from vitscale.storage.locations import Location
from vitscale.tools.report.attention import summarise
from vitscale.weights.description import ModelInfo

NO_ATTENTION = "A ResNet has no attention to show."
_LEAST_SIDE, _DIMMEST = 224, 0.1


def side_by_side(pixels: np.ndarray, rollout: torch.Tensor) -> Image.Image:
    """The image as the model saw it, and beside it the same, dimmed where rollout is low."""
    zoom = -(-_LEAST_SIDE // min(pixels.shape[:2]))
    image = pixels.repeat(zoom, 0).repeat(zoom, 1)
    share = Image.fromarray((rollout / rollout.max()).float().cpu().numpy())
    light = np.asarray(share.resize(image.shape[1::-1], Image.Resampling.BILINEAR))
    lit = image * (_DIMMEST + (1 - _DIMMEST) * light[..., None])
    return Image.fromarray(np.hstack([image, lit.round().astype(np.uint8)]))


def in_a_row(pictures: list[Image.Image]) -> Image.Image:
    """Joins pictures side by side.

    Each is enlarged to the size of the first, or more, with its pixels kept sharp.
    """
    zoom = -(-_LEAST_SIDE // min(pictures[0].size))
    size = zoom * pictures[0].width, zoom * pictures[0].height
    enlarged = [np.asarray(each.resize(size, Image.Resampling.NEAREST)) for each in pictures]
    return Image.fromarray(np.hstack(enlarged))


def encoded(image: Image.Image, format: str = "PNG") -> bytes:
    image.save(file := io.BytesIO(), format, quality=90)
    return file.getvalue()


def with_overlays(
    results: Iterable[dict[str, Any]],
    model: Classifier,
    info: ModelInfo,
    images: Sequence[str],
    folder: str,
) -> Iterator[dict[str, Any]]:
    """`predict`'s results, each with the `attention` file written for it. None is overwritten."""
    if not isinstance(model, ViT):
        raise UserError(f"{NO_ATTENTION} Leave out --attention.")
    place, device = Location.of(folder), next(model.parameters()).device
    taken, normalise = set(place.entries()), Normalise(info.preprocessing, device)
    for name, result in zip(images, results, strict=True):
        if "error" not in result:
            pixels = EvalTransform.of(info).apply(read_image(name, info.preprocessing.intensity))
            rollout = summarise(model, normalise(torch.tensor(pixels[None], device=device))).rollout
            stem = re.sub(r"[^\w.-]+", "_", PurePosixPath(result["image"]).stem)[:60]
            suffixes = itertools.chain([""], (f"-{n}" for n in itertools.count(2)))
            file = next(f for s in suffixes if (f := f"{stem}-attention{s}.png") not in taken)
            taken.add(file)
            (place / file).write(encoded(side_by_side(pixels, rollout[0])))
            result = {**result, "attention": str(place / file)}
        yield result
