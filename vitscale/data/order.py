"""The order of training samples, as a pure function of the seed and a position.

Positions count through all epochs. Step s trains on positions [s * batch, (s + 1) * batch), unless
a fork or a rollback has moved them.
Nothing here knows of ranks or workers, and there is no state to save.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

MAX_BLOCK = 32
_LANE = 8  # The samples that a step takes from one block, when the order has lanes.
_LEAST_BATCH_FOR_LANES = 1024  # A smaller one makes few requests, on any useful number of ranks.


def generator(seed: int, purpose: str, position: int) -> random.Random:
    """Random numbers that belong to one position, whichever process asks."""
    return random.Random(f"{seed}/{purpose}/{position}")


def uniform(seed: int, purpose: str, positions: range, count: int) -> np.ndarray:
    """`count` numbers in [0, 1) for each position, the same however the positions are batched."""
    bits = np.random.PCG64([seed, *purpose.encode()])
    bits.advance(positions.start * count)
    return (bits.random_raw((len(positions), count)) >> 11) / 2**53


class Window(NamedTuple):
    """Consecutive steps that take their samples from the same blocks."""

    steps: int
    batch_size: int

    @property
    def size(self) -> int:
        return self.steps * self.batch_size

    def slots(self, positions: np.ndarray) -> np.ndarray:
        """Where positions fall when each lane's block is laid after the last."""
        window, inside = np.divmod(positions, self.size)
        step, place = np.divmod(inside, self.batch_size)
        lane, in_lane = 2 * (place // (2 * _LANE)) + place % 2, place // 2 % _LANE
        return window * self.size + (lane * self.steps + step) * _LANE + in_lane


@dataclass(frozen=True)
class SampleOrder:
    """Visits each sample once an epoch, in shuffled blocks of neighbours.

    Shards are shuffled already, so a block is a random sample that costs one read. Each epoch
    moves the block boundaries and permutes the blocks. Even and odd positions walk through
    different blocks, so the two samples that mixup pairs are not neighbours on disk.

    A large batch is spread over so many ranks that each takes only part of a block. With a
    `window`, the batch is therefore divided into lanes, two for each 16 positions, and a lane takes
    a window's steps to get through one block. However many ranks there are, down to 16 positions
    each, a block then belongs to one of them and is read once.
    """

    size: int
    seed: int
    block: int
    window: Window | None = None

    @classmethod
    def for_training(
        cls, size: int, seed: int, batch_size: int, shuffled: bool = True, lanes: bool = False
    ) -> "SampleOrder":
        """The order with blocks small enough that a batch spans 8 of them and an epoch 256.

        In adopted shards that are sorted by class, a block is no random sample: it is one image.
        """
        block = min(MAX_BLOCK, batch_size // 8, size // 256) if shuffled else 1
        fits = block == MAX_BLOCK and batch_size >= _LEAST_BATCH_FOR_LANES and batch_size % 16 == 0
        window = Window(MAX_BLOCK // _LANE, batch_size) if lanes and fits else None
        return cls(size, seed, max(1, block), window)

    def __call__(self, positions: range) -> np.ndarray:
        """The numbers of the samples at these positions."""
        return self.at(np.arange(positions.start, positions.stop))

    def at(self, positions: np.ndarray, block_by_block: bool = False) -> np.ndarray:
        """The samples at an array of positions.

        With `block_by_block`, consecutive positions are those of one block.
        """
        epochs, within = np.divmod(positions, self.size)
        samples = np.empty_like(within)
        for epoch in np.unique(epochs).tolist():
            (shift, blocks), slots = _shuffles(self)(epoch), within[epochs == epoch]
            slots = slots if block_by_block else self._slots(epoch, slots)
            block, offset = np.divmod(slots, self.block)
            samples[epochs == epoch] = (shift + blocks[block] * self.block + offset) % self.size
        return samples

    def _slots(self, epoch: int, within: np.ndarray) -> np.ndarray:
        """Where positions `within` an epoch fall among its shuffled blocks, laid end to end."""
        if self.window is None:
            return _alternating(within, self.size)
        # Whole windows take the first blocks. What the epoch has before and after takes the rest.
        before = min(self.size, -epoch * self.size % self.window.size)
        laned = (self.size - before) // self.window.size * self.window.size
        in_lanes = self.window.slots(within - before)
        outside_lanes = np.where(within >= before, within - laned, within)
        rest = laned + _alternating(outside_lanes, self.size - laned)
        return np.where((before <= within) & (within < before + laned), in_lanes, rest)


def _alternating(numbers: np.ndarray, count: int) -> np.ndarray:
    """Interleave the two halves of `count`.

    Even numbers walk through the first half of `count`, and odd ones through the second.
    """
    return numbers // 2 + (numbers % 2) * ((count + 1) // 2)


@lru_cache(maxsize=64)
def _shuffles(order: SampleOrder) -> Callable[[int], tuple[int, np.ndarray]]:
    """An order's cached shuffles, by epoch.

    Each dataset of a mix remembers its own latest epochs.
    """
    return lru_cache(maxsize=2)(partial(_shuffle, order))


def _shuffle(order: SampleOrder, epoch: int) -> tuple[int, np.ndarray]:
    """Where an epoch's first block starts, and its block permutation. A short block goes last."""
    whole = order.size // order.block
    # NumPy promises the same raw bits in every version, but not the same `permutation`.
    bits = np.random.PCG64([order.seed, epoch]).random_raw(whole + 1)
    return int(bits[-1]) % order.size, np.append(np.argsort(bits[:-1], kind="stable"), whole)


def stored_order(positions: range) -> np.ndarray:
    """The order for evaluation: position p is sample p."""
    return np.arange(positions.start, positions.stop)


def micro_batches(
    step: int,
    batch_size: int,
    micro: int,
    rank: int,
    ranks: int,
    offset: int = 0,
    side_by_side: bool = False,
) -> list[range]:
    """The positions that one rank trains on in a step (counted from 0), by micro-batch.

    They are consecutive, or with `side_by_side` the ranks' simultaneous micro-batches are.
    """
    count, first = batch_size // (ranks * micro), offset + step * batch_size
    numbers = (
        turn * ranks + rank if side_by_side else rank * count + turn for turn in range(count)
    )
    return [range(first + n * micro, first + (n + 1) * micro) for n in numbers]


def in_groups(positions: range, size: int) -> range:
    """Widens a range to whole groups of `size` positions."""
    return range(positions.start - positions.start % size, positions.stop + -positions.stop % size)


def evaluation_batches(size: int, batch_size: int, rank: int, ranks: int) -> list[range]:
    """One rank's share of a split. All ranks get equally many batches; late ones may be empty."""
    return [
        range(min(start, size), min(start + batch_size, size))
        for start in (turn + rank * batch_size for turn in range(0, size, ranks * batch_size))
    ]
