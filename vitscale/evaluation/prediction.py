"""Labels for image files."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from vitscale.console import log
from vitscale.console.redaction import redact
from vitscale.data.images import MAX_BYTES, BadImageError, open_image
from vitscale.data.intensity import FEW_LEVELS, Intensity, to_8_bits
from vitscale.data.loader import Normalise
from vitscale.data.transforms import EvalTransform
from vitscale.errors import UserError
from vitscale.models.classifier import Classifier
from vitscale.storage.locations import Location
from vitscale.weights.description import ModelInfo

_BATCH = 32


@torch.no_grad()
def predict(
    model: Classifier, info: ModelInfo, images: Sequence[str], top: int = 5
) -> Iterator[dict[str, Any]]:
    """For each file, its `image` and either `predictions` or the `error` that it caused."""
    device = next(model.parameters()).device
    info.outputs_for([])  # Refuses a model with no head.
    transform, normalise = EvalTransform.of(info), Normalise(info.preprocessing, device)
    remaining = iter(images)
    while names := list(itertools.islice(remaining, _BATCH)):
        results: list[dict[str, Any]] = [{"image": redact(name)} for name in names]
        pixels = []
        for name, result in zip(names, results, strict=True):
            try:
                pixels.append(transform.apply(read_image(name, info.preprocessing.intensity)))
            except (UserError, BadImageError) as error:
                result["error"] = str(error)
        if pixels:
            logits = model(normalise(torch.from_numpy(np.stack(pixels)).to(device)))
            readable = (result for result in results if "error" not in result)
            for result, best in zip(readable, best_labels(logits, info, top), strict=True):
                result["predictions"] = best
        yield from results


def read_image(name: str, intensity: Intensity | None = None) -> Image.Image:
    return as_trained(open_image(Location.of(name).read(0, MAX_BYTES + 1)), intensity, name)


def as_trained(image: Image.Image, intensity: Intensity | None, name: str) -> Image.Image:
    """In 8-bit RGB, as `shard` stored the training images."""
    rgb, levels = to_8_bits(image, intensity)
    if levels and levels <= FEW_LEVELS:
        log.warning(
            "%s keeps only %d of 256 levels, as it uses little of the model's intensity range.",
            *(name, levels),
        )
    return rgb


def best_labels(logits: torch.Tensor, info: ModelInfo, top: int) -> list[list[dict[str, Any]]]:
    scores = logits.sigmoid() if info.loss == "sigmoid" else logits.softmax(1)
    best = logits.topk(min(top, len(info.classes))).indices
    return [
        [{"label": info.classes[n], "probability": row[n].item()} for n in outputs]
        for outputs, row in zip(best.tolist(), scores.cpu(), strict=True)
    ]
