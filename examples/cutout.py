"""An image transform: augment.transform=examples.cutout:cutout transform.side=0.25

Loader workers import this file, and they start sooner if it does not import torch.
"""

from random import Random

import numpy as np

from vitscale.config.setting import Share


def cutout(pixels: np.ndarray, rng: Random, side: Share = 0.25) -> np.ndarray:
    """Paints a random rectangle grey. `side` is its size as a fraction of the image's."""
    height, width = (round(side * size) for size in pixels.shape[:2])
    top, left = rng.randint(0, pixels.shape[0] - height), rng.randint(0, pixels.shape[1] - width)
    pixels[top : top + height, left : left + width] = 128
    return pixels
