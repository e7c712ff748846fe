"""RandAugment in two variants: the ViT authors', and timm's `rand-mM-mstd0.5-inc1`.

They share their operations, which take uint8 RGB pixels, and differ in what a magnitude means.
Neither is torchvision's. Distances that the ViT authors give in pixels at 224 px scale with the
image.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import cv2
import numpy as np

Pixels = np.ndarray
# It takes the pixels, the strength (magnitude / 10), and the generator.
Operation = Callable[[Pixels, float, random.Random], Pixels]
_GREY = 128
_LEVELS = np.arange(256)
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
_FILTERS = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC}
_MAGNITUDE_NOISE = NormalDist(0, 0.5)


def vit_randaugment(pixels: Pixels, ops: int, magnitude: float, rng: random.Random) -> Pixels:
    for _ in range(ops):
        pixels = _one_of(VIT_OPERATIONS, rng)(pixels, magnitude / 10, rng)
    return pixels


def timm_randaugment(
    pixels: Pixels,
    ops: int,
    magnitude: float,
    rng: random.Random,
    filter: str,
    mean: Sequence[float],
) -> Pixels:
    """Apply timm's RandAugment.

    Each operation is applied half of the time, at a magnitude of its own.
    """
    operations = timm_operations(filter, tuple(mean))
    for _ in range(ops):
        operation = _one_of(operations, rng)
        if rng.random() < 0.5:
            # Python promises the same `random()` in every version, but not the same `gauss`.
            noisy = magnitude + _MAGNITUDE_NOISE.inv_cdf(rng.random() or 0.5)
            pixels = operation(pixels, min(max(noisy, 0), 10) / 10, rng)
    return pixels


def autocontrast(pixels: Pixels) -> Pixels:
    def stretch(counts: np.ndarray) -> np.ndarray:
        low, high = np.flatnonzero(counts)[[0, -1]]
        return (_LEVELS - low) * 255 // (high - low) if high > low else _LEVELS

    return _map_by_histogram(pixels, stretch)


def equalize(pixels: Pixels) -> Pixels:
    def flatten(counts: np.ndarray) -> np.ndarray:
        step = counts[counts > 0][:-1].sum() // 255
        return (counts.cumsum() - counts + step // 2) // step if step else _LEVELS

    return _map_by_histogram(pixels, flatten)


def posterize(pixels: Pixels, bits: int) -> Pixels:
    dropped = max(0, 8 - bits)
    return _map(pixels, _LEVELS >> dropped << dropped)


def solarize(pixels: Pixels, threshold: int) -> Pixels:
    return _map(pixels, np.where(threshold > _LEVELS, _LEVELS, 255 - _LEVELS))


def solarize_add(pixels: Pixels, amount: int) -> Pixels:
    return _map(pixels, np.where(_LEVELS < 128, _LEVELS + amount, _LEVELS))


def color(pixels: Pixels, factor: float) -> Pixels:
    grey = cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return cv2.addWeighted(pixels, factor, grey, 1 - factor, 0)


def contrast(pixels: Pixels, factor: float) -> Pixels:
    mean = round(cv2.mean(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))[0])
    return _map(pixels, mean + factor * (_LEVELS - mean))


def brightness(pixels: Pixels, factor: float) -> Pixels:
    return _map(pixels, factor * _LEVELS)


def sharpness(pixels: Pixels, factor: float) -> Pixels:
    smooth = pixels.copy()
    smooth[1:-1, 1:-1] = cv2.filter2D(pixels, -1, _SMOOTH)[1:-1, 1:-1]
    return cv2.addWeighted(pixels, factor, smooth, 1 - factor, 0)


def cutout(pixels: Pixels, strength: float, rng: random.Random) -> Pixels:
    reach = round(40 / 224 * min(pixels.shape[:2]) * strength)
    y, x = (int(rng.random() * side) for side in pixels.shape[:2])
    pixels = pixels.copy()
    pixels[max(0, y - reach) : y + reach, max(0, x - reach) : x + reach] = _GREY
    return pixels


@dataclass(frozen=True)
class Warps:
    """The geometric operations, each of which goes either way."""

    filter: str
    fill: tuple[int, ...]
    reach: float  # The fraction of a side that a translation covers at full strength.

    def rotate(self, pixels: Pixels, strength: float, rng: random.Random) -> Pixels:
        centre = (pixels.shape[1] - 1) / 2, (pixels.shape[0] - 1) / 2
        degrees = _random_sign(30 * strength, rng)
        return self._warp(pixels, cv2.getRotationMatrix2D(centre, degrees, 1))

    def shear_x(self, pixels: Pixels, strength: float, rng: random.Random) -> Pixels:
        return self._warp(pixels, [[1, _random_sign(0.3 * strength, rng), 0], [0, 1, 0]])

    def shear_y(self, pixels: Pixels, strength: float, rng: random.Random) -> Pixels:
        return self._warp(pixels, [[1, 0, 0], [_random_sign(0.3 * strength, rng), 1, 0]])

    def translate_x(self, pixels: Pixels, strength: float, rng: random.Random) -> Pixels:
        distance = _random_sign(self.reach * pixels.shape[1] * strength, rng)
        return self._warp(pixels, [[1, 0, distance], [0, 1, 0]])

    def translate_y(self, pixels: Pixels, strength: float, rng: random.Random) -> Pixels:
        distance = _random_sign(self.reach * pixels.shape[0] * strength, rng)
        return self._warp(pixels, [[1, 0, 0], [0, 1, distance]])

    def operations(self) -> dict[str, Operation]:
        warps = self.rotate, self.shear_x, self.shear_y, self.translate_x, self.translate_y
        return {warp.__name__: warp for warp in warps}

    def _warp(self, pixels: Pixels, matrix: np.ndarray | list[list[float]]) -> Pixels:
        return cv2.warpAffine(
            pixels,
            np.asarray(matrix, np.float64),
            (pixels.shape[1], pixels.shape[0]),
            flags=_FILTERS[self.filter],
            borderValue=self.fill,
        )


# A run's random draws depend on the order of these tables.
VIT_OPERATIONS: dict[str, Operation] = {
    "autocontrast": lambda pixels, s, rng: autocontrast(pixels),
    "equalize": lambda pixels, s, rng: equalize(pixels),
    "invert": lambda pixels, s, rng: 255 - pixels,
    "posterize": lambda pixels, s, rng: posterize(pixels, int(4 * s)),
    "solarize": lambda pixels, s, rng: solarize(pixels, int(256 * s)),
    "solarize_add": lambda pixels, s, rng: solarize_add(pixels, int(110 * s)),
    "color": lambda pixels, s, rng: color(pixels, 0.1 + 1.8 * s),
    "contrast": lambda pixels, s, rng: contrast(pixels, 0.1 + 1.8 * s),
    "brightness": lambda pixels, s, rng: brightness(pixels, 0.1 + 1.8 * s),
    "sharpness": lambda pixels, s, rng: sharpness(pixels, 0.1 + 1.8 * s),
    **Warps("nearest", (_GREY,) * 3, 100 / 224).operations(),
    "cutout": cutout,
}


@cache
def timm_operations(filter: str, mean: tuple[float, ...]) -> dict[str, Operation]:
    """The operations of timm's variant.

    Each changes an image more as its strength rises. The mean colour fills what warps leave.
    """
    same = ("autocontrast", "equalize", "invert", "solarize_add")
    return {
        **{name: VIT_OPERATIONS[name] for name in same},
        "posterize": lambda pixels, s, rng: posterize(pixels, 4 - int(4 * s)),
        "solarize": lambda pixels, s, rng: solarize(pixels, 256 - int(256 * s)),
        "color": lambda pixels, s, rng: color(pixels, 1 + _random_sign(0.9 * s, rng)),
        "contrast": lambda pixels, s, rng: contrast(pixels, 1 + _random_sign(0.9 * s, rng)),
        "brightness": lambda pixels, s, rng: brightness(pixels, 1 + _random_sign(0.9 * s, rng)),
        "sharpness": lambda pixels, s, rng: sharpness(pixels, 1 + _random_sign(0.9 * s, rng)),
        **Warps(filter, tuple(round(255 * each) for each in mean), 0.45).operations(),
    }


def _one_of(operations: dict[str, Operation], rng: random.Random) -> Operation:
    return list(operations.values())[int(rng.random() * len(operations))]


def _random_sign(amount: float, rng: random.Random) -> float:
    return amount if rng.random() < 0.5 else -amount


def _map(pixels: Pixels, table: np.ndarray) -> Pixels:
    return cv2.LUT(pixels, table.clip(0, 255).astype(np.uint8))


def _map_by_histogram(pixels: Pixels, table_for: Callable[[np.ndarray], np.ndarray]) -> Pixels:
    histograms = (cv2.calcHist([pixels], [channel], None, [256], [0, 256]) for channel in range(3))
    tables = [table_for(counts.ravel().astype(np.int64)) for counts in histograms]
    return _map(pixels, np.stack(tables, axis=-1)[None])
