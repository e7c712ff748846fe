"""Refuses a dataset of deep images that were scaled otherwise than a model's training data."""

import math

from vitscale.data.intensity import Intensity, intensity_text
from vitscale.data.manifest import Dataset
from vitscale.errors import UserError

_TOLERANCE = 0.01  # Of the range, which is under 3 of 256 levels.


def check_range(dataset: Dataset, trained: Intensity | None) -> None:
    """Refuses a dataset whose intensity range differs from the model's.

    Only a range that `shard` took from the pixels is checked, and not one that the user gave.
    """
    stored, commands = dataset.manifest.intensity, dataset.manifest.commands
    if not (stored and trained and commands) or any(c.options.get("intensity") for c in commands):
        return
    if math.dist(stored, trained) > _TOLERANCE * (trained[1] - trained[0]):
        own, theirs = intensity_text(stored), intensity_text(trained)
        raise UserError(
            f"{dataset.root} stores the values {own} as black and white, but the model was trained "
            f"with {theirs}. Shard its source again with one of these options:\n"
            f"  --intensity {theirs}  if the values mean the same as in the training data\n"
            f"  --intensity {own}  if they are on another scale"
        )
