"""Class-balanced sampling, as a pure function of the seed and a position."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vitscale.data.order import generator

_ROUNDS = 6


@dataclass(frozen=True, eq=False)
class BalancedOrder:
    """A class-balanced order of samples.

    In each period, which is about an epoch long, each class has its quota of positions. The
    positions are shuffled anew in each period. A class goes through all of its samples, in a new
    order each time, before it repeats one in a later period. A sample with several labels belongs
    to each of its classes.
    """

    size: int  # The samples.
    key: int
    members: np.ndarray  # The numbers of the samples, class after class.
    counts: np.ndarray  # These two are for each class that has a sample.
    quotas: np.ndarray
    window: None = None

    @classmethod
    def of(cls, samples: np.ndarray, labels: np.ndarray, seed: int, balance: float) -> Self:
        """The order for some labelled samples.

        `samples[i]` has `labels[i]`. A quota grows as the count to the power 1 - `balance`.
        """
        size, counts = int(samples.max()) + 1, np.bincount(labels)
        counts = counts[counts > 0]
        weights = counts ** (1.0 - balance)
        quotas = np.rint(size * weights / weights.sum()).astype(np.int64).clip(1)
        members = samples[np.lexsort((samples, labels))].astype(np.min_scalar_type(size))
        return cls(size, generator(seed, "balance", 0).getrandbits(64), members, counts, quotas)

    def __call__(self, positions: range) -> np.ndarray:
        return self.at(np.arange(positions.start, positions.stop))

    def at(self, positions: np.ndarray, block_by_block: bool = False) -> np.ndarray:
        """The samples at these positions.

        There are no blocks: neighbours on disk are of different classes.
        """
        ends, firsts = np.cumsum(self.quotas), np.cumsum(self.counts) - self.counts
        periods, within = np.divmod(positions, ends[-1])
        key = np.full(len(positions), self.key, np.uint64)
        slots = permuted(within, np.full_like(within, ends[-1]), _hashed(key, periods))
        classes = np.searchsorted(ends, slots, side="right")
        turns = (periods + 1) * self.quotas[classes] + slots - ends[classes]  # Its class's own.
        passes, places = np.divmod(turns, self.counts[classes])
        places = permuted(places, self.counts[classes], _hashed(_hashed(~key, classes), passes))
        return self.members[firsts[classes] + places].astype(np.int64)


def with_negatives(
    samples: np.ndarray, labels: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of a sample and a label. Those of the `size` that have none form a last class."""
    negatives = np.flatnonzero(np.bincount(samples, minlength=size) == 0)
    last = np.full(len(negatives), labels.max(initial=-1) + 1)
    return np.concatenate([samples, negatives]), np.concatenate([labels, last])


def permuted(numbers: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each number's place in the permutation of its size that its key picks, which is not stored.

    This is a Feistel network on a grid that just covers the size. A number that lands beyond the
    size goes through it again, which is called cycle walking.
    """
    columns = np.ceil(np.sqrt(sizes)).astype(np.int64)
    moduli, cell = (-(-sizes // columns), columns), list(np.divmod(numbers, columns))
    for turn in range(_ROUNDS):
        side = turn % 2
        noise = (_hashed(keys, _ROUNDS * cell[1 - side] + turn) >> np.uint64(2)).astype(np.int64)
        cell[side] = (cell[side] + noise) % moduli[side]
    places = cell[0] * columns + cell[1]
    if (beyond := places >= sizes).any():
        places[beyond] = permuted(places[beyond], sizes[beyond], keys[beyond])
    return places


def _hashed(keys: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's output number `numbers + 1`, from the state `keys`."""
    bits = keys + (numbers + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)
