"""Cheaper early steps: smaller images, or only some of their patches. A function of the step."""

import itertools
from typing import NamedTuple

from vitscale.config.schema import TrainSettings
from vitscale.errors import UserError
from vitscale.models.config import Architecture

_GROWING_PHASES = 3  # Few, since each starts the loader afresh and is compiled anew.


class Phase(NamedTuple):
    """Consecutive steps whose images have the same size, and the same number of patches kept."""

    steps: range  # Counted from 0.
    resolution: tuple[int, int]
    patches: int
    kept: int
    flops: float  # Of the model's two passes over an image, without what an objective adds.


def phase_at(phases: list[Phase], step: int) -> Phase:
    """The phase of a step, which is counted from 1."""
    return next(phase for phase in phases if step - 1 in phase.steps)


def check_phases(train: TrainSettings, model: Architecture) -> None:
    if train.patch_drop and model.kind != "vit":
        raise UserError("train.patch_drop drops a ViT's tokens, and a ResNet has none.")
    start = train.start_resolution or model.resolution
    if any(first > last for first, last in zip(start, model.resolution, strict=True)):
        raise UserError("train.start_resolution is larger than model.resolution.")
    if start != model.resolution and train.full_from == 1:
        raise UserError("With train.full_from=1 the images would never reach model.resolution.")
    try:
        model.at(start)
    except ValueError as error:
        raise UserError(f"train.start_resolution: {error}") from None


def phases(train: TrainSettings, model: Architecture, steps: int) -> list[Phase]:
    check_phases(train, model)
    start = train.start_resolution or model.resolution
    unit, cheap_steps = model.step if model.kind == "vit" else 1, round(train.full_from * steps)
    count = _GROWING_PHASES if start != model.resolution else int(train.patch_drop > 0)
    edges = [cheap_steps * n // count for n in range(count + 1)] if count else [0]
    found = []
    for n, (begin, end) in enumerate(itertools.pairwise([*edges, steps])):
        grown = n / count if count else 1
        sides = zip(start, model.resolution, strict=True)
        height, width = (first + unit * int(grown * (last - first) / unit) for first, last in sides)
        shape = model.at((height, width))
        patches = shape.patches if shape.kind == "vit" else 1
        kept = max(1, round(patches * (1 - train.patch_drop))) if n < count else patches
        whole = 6 * sum(c.weights * c.pixels for c in shape.convolutions)  # A ResNet sees it all.
        flops = whole + (shape.training_flops - whole) * kept / patches
        found.append(Phase(range(begin, end), (height, width), patches, kept, flops))
    return [phase for phase in found if phase.steps]
