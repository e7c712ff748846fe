"""How the time and memory of finding copies grow from 100,000 to 1,000,000 signatures.

One in 28 is held out, as 500,000 are of ImageNet-21k's 14 million. The signatures are those of
random crops of IMAGES, whose patterns are blended in threes to make as many as are needed. One
held-out image in ten has a copy, whose pattern correlates with its own by about 0.99.
"""

import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

import harness
import numpy as np

from vitscale.data.copies import Batch, Signed, copies_among
from vitscale.data.signatures import SIGNATURE, Thumbnail, sign
from vitscale.data.transforms import decode

IMAGENET_21K = 14_000_000
SHARD = 8192


def crops(images: Path) -> np.ndarray:
    rng, thumbnails = np.random.default_rng(0), []
    for _, data in harness.repeated(images, 200):
        pixels = decode(data, shrink=2)
        for _ in range(25):
            height, width = (rng.integers(side // 3, side) for side in pixels.shape[:2])
            top, left = (
                rng.integers(pixels.shape[0] - height),
                rng.integers(pixels.shape[1] - width),
            )
            thumbnails.append(Thumbnail.of(pixels[top : top + height, left : left + width], data))
    return sign(thumbnails)["pattern"]


def signatures_of(patterns: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """All have one mean colour, which leaves the patterns to tell them apart."""
    signatures = np.zeros(len(patterns), SIGNATURE)
    norms = np.linalg.norm(patterns, axis=1, keepdims=True)
    signatures["pattern"] = np.rint(127 * patterns / np.maximum(norms, 1))
    signatures["mark"] = rng.integers(2**63, size=len(patterns))
    return signatures


def blends(patterns: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    def shard(size: int) -> np.ndarray:
        parts = patterns[rng.integers(len(patterns), size=(3, size))]
        return signatures_of(parts.sum(0, dtype=np.float32), rng)

    return np.concatenate([shard(min(SHARD, count - at)) for at in range(0, count, SHARD)])


def as_shards(signatures: np.ndarray) -> Signed:
    def batches() -> Iterator[Batch]:
        for start in range(0, len(signatures), SHARD):
            some = signatures[start : start + SHARD]
            yield start + np.arange(len(some)), some

    return Signed(batches)


def measure(patterns: np.ndarray, count: int) -> tuple[float, float, float]:
    """CPU seconds, peak megabytes, and the share of the copies that were found."""
    rng = np.random.default_rng(count)
    held_out, training = blends(patterns, count // 28, rng), blends(patterns, count, rng)
    copied = held_out["pattern"][: len(held_out) // 10]
    training[: len(copied)] = signatures_of(copied + rng.normal(0, 1.8, copied.shape), rng)
    tracemalloc.start()
    started = time.process_time()
    found = copies_among(as_shards(training), as_shards(held_out))
    seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 1e6, np.mean([found.get(n) == n for n in range(len(copied))]).item()


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--count", type=int, default=100_000, help="the smaller of the two sizes")
    options = parser.parse_args()
    sizes, patterns = (options.count, 10 * options.count), crops(options.images)
    small, large = (measure(patterns, count) for count in sizes)
    further = (IMAGENET_21K - sizes[1]) / (sizes[1] - sizes[0])
    seconds, peak = (large[n] + further * (large[n] - small[n]) for n in (0, 1))
    rows = [
        harness.limit_row("CPU seconds at the smaller size", small[0], sizes[0] * 25e-6),
        harness.limit_row("for 10 times the images (limit: 13 times)", large[0], 13 * small[0]),
        harness.limit_row("extrapolated to 14 million", seconds, 600),
        harness.limit_row("peak MB at the smaller size", small[1], 1000),
        harness.limit_row("peak MB at the larger size", large[1], 1000),
        harness.limit_row("peak MB, extrapolated to 14 million", peak, 1000),
        harness.rate_row("share of copies found at the larger size", large[2], 0.99),
    ]
    harness.show(rows, options.json)
