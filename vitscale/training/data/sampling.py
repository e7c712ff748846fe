"""Which samples a recipe trains and validates on, in what order, and the readers for them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vitscale.config.data_settings import DataSettings
from vitscale.data.balance import BalancedOrder, with_negatives
from vitscale.data.cache import ShardCache
from vitscale.data.index_store import HeldIndexes
from vitscale.data.manifest import Dataset, Shard
from vitscale.data.mixture import MixedOrder, MixedReader, Order, whole_weights
from vitscale.data.order import SampleOrder, generator
from vitscale.data.reader import SplitReader
from vitscale.data.repeats import RepeatedOrder
from vitscale.errors import UserError
from vitscale.training.data.datasets import Mixed, check_labels, mixed_with


@dataclass(frozen=True)
class Sampling:
    """A run's training and validation samples, with their order and their readers."""

    settings: DataSettings
    dataset: Dataset
    seed: int
    uses_labels: bool  # Whether the objective does.
    indexes: HeldIndexes | None = None
    unscored: tuple[int, ...] = ()  # Images of the holdout that have a copy among the others.

    @property
    def mixed(self) -> tuple[Mixed, ...]:
        return mixed_with(self.dataset)

    @cached_property
    def sources(self) -> list[tuple[int, bool, float]]:
        """Each dataset's samples, whether its shards are shuffled, and its share of a batch."""
        data = self.settings
        total = data.weight + sum(each.weight for each in self.mixed)
        own = (
            sum(map(len, self._parts[0])),
            self.dataset.split(data.train_split).shuffled,
            data.weight / total,
        )
        return [own, *((m.split.samples, m.split.shuffled, m.weight / total) for m in self.mixed)]

    @cached_property
    def sample_bytes(self) -> float:
        splits = self.dataset.split(self.settings.train_split), *(m.split for m in self.mixed)
        shares = zip(splits, self.sources, strict=True)
        return sum(share * split.bytes / split.samples for split, (*_, share) in shares)

    @cached_property
    def max_labels(self) -> int:
        """The most labels of any image that is trained on."""
        splits = self.dataset.split(self.settings.train_split), *(m.split for m in self.mixed)
        return max(shard.max_labels for split in splits for shard in split.shards)

    def order(self, batch_size: int, lanes: bool) -> Order:
        if (repeats := self.settings.repeats) > 1:
            return RepeatedOrder(
                self._order(batch_size // repeats, lanes=False), batch_size, repeats
            )
        return self._order(batch_size, lanes)

    def _order(self, batch_size: int, lanes: bool) -> Order:
        if self.settings.balance:
            return self._balanced_order()
        if self.mixed:
            return MixedOrder.for_training(self.sources, self.seed, batch_size, lanes)
        ((size, shuffled, _),) = self.sources
        return SampleOrder.for_training(size, self.seed, batch_size, shuffled, lanes)

    @property
    def identity(self) -> dict[str, Any]:
        """The part of the experiment that decides the sequence of samples."""
        data, weights = self.settings, whole_weights([share for *_, share in self.sources])
        mix = [
            f"{each.dataset.fingerprint(each.split_name)} at {weight / sum(weights):.6f}"
            for each, weight in zip(self.mixed, weights[1:], strict=True)
        ]
        return {
            "dataset": self.dataset.fingerprint(data.train_split),
            "data.mix": ", ".join(mix) or None,
            "data.holdout": data.holdout,
            "data.subset": data.subset,
            "data.balance": data.balance,
            "data.repeats": data.repeats,
            "seed": self.seed,
        }

    def training_reader(self) -> SplitReader | MixedReader:
        if not self.mixed:
            return self.training_readers()[0]
        numbers = {name: number for number, name in enumerate(self.dataset.classes)}
        others = ([numbers[name] for name in each.dataset.classes] for each in self.mixed)
        return MixedReader(self.training_readers(), [range(len(self.dataset.classes)), *others])

    def held_out_reader(self) -> SplitReader:
        split = self.held_out_split
        assert split
        # The node has the shards and indexes only of what is validated on.
        cache, indexes = (self.cache, self.indexes) if self.val_split else (None, None)
        only: Any = self._parts[1] if self.settings.holdout else None
        if self.unscored:
            numbers = SplitReader(self.dataset, split, only=only).own_numbers()
            only = np.flatnonzero(~np.isin(numbers, [-1, *self.unscored]))
        return SplitReader(self.dataset, split, cache, only, indexes)

    @property
    def val_split(self) -> str | None:
        """The split that accuracy is measured on."""
        return self.held_out_split if self.uses_labels else None

    @property
    def shards(self) -> list[Shard]:
        """The shards that are trained on, and then those that are validated on."""
        splits = dict.fromkeys(filter(None, (self.settings.train_split, self.val_split)))
        first, *rest = map(self.dataset.split, splits)
        ordered = (first, *(each.split for each in self.mixed), *rest)
        return [shard for split in ordered for shard in split.shards]

    @cached_property
    def cache(self) -> ShardCache | None:
        data = self.settings
        if data.cache_dir is None:
            return None
        limit = round(data.cache_gb * 1e9)
        return ShardCache(self.dataset.root, self.shards, data.cache_dir, limit)

    def check(self) -> None:
        data = self.settings
        if data.holdout and data.val_split:
            raise UserError(
                "Both data.holdout and data.val_split say what to validate on. Keep one: "
                "add data.holdout=0 to use the split."
            )
        if data.balance and len(self.dataset.classes) < 2:
            raise UserError(f"data.balance needs several classes, and {self.dataset.root} has one.")
        if self.uses_labels:
            check_labels(self.dataset)

    def _balanced_order(self) -> Order:
        """A class-balanced order.

        Each dataset of a mix is balanced within itself, and so keeps its weight.
        """
        orders = []
        for number, reader in enumerate(self.training_readers()):
            seed = generator(self.seed, "mix", number).getrandbits(63)
            labelled = with_negatives(*reader.labelled(), len(reader))
            orders.append(BalancedOrder.of(*labelled, seed, self.settings.balance))
        weights = whole_weights([share for *_, share in self.sources])
        return MixedOrder(tuple(orders), weights) if self.mixed else orders[0]

    def training_readers(self) -> list[SplitReader]:
        split = self.settings.train_split
        own = SplitReader(self.dataset, split, self.cache, self._parts[0], self.indexes)
        return [own] + [
            SplitReader(each.dataset, each.split_name, self.cache, indexes=self.indexes)
            for each in self.mixed
        ]

    @cached_property
    def _parts(self) -> tuple[list[range], list[range]]:
        """The ranges that are trained on, and those that are held out.

        Each append is divided on its own, so that it moves no earlier image in or out.
        """
        data = self.settings
        first, *later = self.dataset.split(data.train_split).parts
        divided = [parts_of_train(first, data), *(_divided(size, data) for size in later)]
        return [trained for trained, _ in divided], [held for _, held in divided]

    @property
    def named_split(self) -> str | None:
        """The split that the recipe says to evaluate on. A holdout is of the training split."""
        data = self.settings
        return data.val_split or (data.train_split if data.holdout else None)

    @property
    def held_out_split(self) -> str | None:
        """The split that has the images to evaluate on."""
        usual = self.dataset.held_out_split()
        return self.named_split or (None if usual == self.settings.train_split else usual)


def parts_of_train(samples: int, data: DataSettings) -> tuple[range, range]:
    """What is trained on, and what is held out. Each subset contains the smaller ones."""
    trained, held = _divided(samples, data)
    if not trained:
        raise UserError(f"data.holdout={data.holdout} leaves no image to train on.")
    return trained, held


def _divided(samples: int, data: DataSettings) -> tuple[range, range]:
    rest = samples - math.ceil(round(data.holdout * samples, 6))
    return range(min(rest, max(1, round(data.subset * rest)))), range(rest, samples)
