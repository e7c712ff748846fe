"""Joins ZeRO's parameter groups into buckets, in the order in which their gradients arrive."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _flatten_dense_tensors

_AT_THE_END = 2**31  # For a gradient that cannot be counted on before the backward pass ends.


@dataclass
class FlatGroup:
    """A parameter group, as ZeRO holds it."""

    parameters: list[Tensor]
    weights: Tensor  # What the model computes with: the parameters end to end, then padding.
    padding: Tensor
    master: Tensor  # This rank's shard of `weights` in fp32, which the optimizer updates.
    local_sum: Tensor | None = None  # Under ZeRO-1, the whole gradient of earlier micro-batches.

    @classmethod
    def of(cls, zero: Any, number: int) -> Self:
        parameters, weights = list(zero.bit16_groups[number]), zero.bit16_groups_flat[number]
        padding = weights.new_zeros(len(weights) - sum(each.numel() for each in parameters))
        return cls(parameters, weights, padding, zero.single_partition_of_fp32_groups[number])

    def take_gradient(self) -> Tensor:
        """The gradient, laid out like `weights` and with `local_sum` added.

        What it was made from is freed.
        """
        gradients = [  # A parameter that the loss does not depend on has none.
            torch.zeros_like(parameter) if (grad := parameter.grad) is None else grad
            for parameter in self.parameters
        ]
        gradient = _flatten_dense_tensors([*gradients, self.padding])
        for parameter in self.parameters:
            parameter.grad = None
        earlier, self.local_sum = self.local_sum, None
        return gradient if earlier is None else earlier.add_(gradient)


class Bucket:
    """The groups whose gradients travel in one collective.

    `last` is the parameter whose gradient completes it, or None if it must wait for the pass's end.
    """

    def __init__(self, groups: list[FlatGroup], last: Tensor | None) -> None:
        # The large ones go first, where their shards are aligned for vectorised kernels.
        self.groups, self.last = sorted(groups, key=lambda group: -len(group.weights)), last
        self._parameters = [each for group in groups for each in group.parameters]
        self._shard_sizes = [len(group.master) for group in self.groups]
        self._total: Tensor | None = None

    def is_complete(self) -> bool:
        if self.last is None or self.last.grad is None:
            return False
        return all(each.grad is not None for each in self._parameters)

    def take_gradient(self, ranks: int, dtype: torch.dtype) -> Tensor:
        """The bucket's gradient: rank 0's shard of each group, then rank 1's, and so on."""
        gradients = [group.take_gradient() for group in self.groups]
        if len(gradients) == 1:
            return gradients[0].to(dtype)
        joined = gradients[0].new_empty(ranks, sum(self._shard_sizes), dtype=dtype)
        return torch._chunk_cat(gradients, 0, ranks, out=joined).view(-1)

    def add(self, shards: Tensor) -> None:
        self._total = shards.float() if self._total is None else self._total.add_(shards)

    def hand_to_masters(self) -> Tensor:
        """Makes the step's sum the gradient of the master weights, and returns it."""
        total, self._total = self._total, None
        assert total is not None
        for group, shard in zip(self.groups, total.split(self._shard_sizes), strict=True):
            group.master.grad = shard
        return total


class Arrivals:
    """Records when each gradient arrives in a backward pass, which only the objective decides."""

    def __init__(self, groups: list[FlatGroup]) -> None:
        self._groups, self._times = groups, dict[Tensor, int]()
        self.parameters = [each for group in groups for each in group.parameters]

    def record(self, parameter: Tensor) -> None:
        """Notes that a gradient has arrived.

        It arrives in parts if the objective uses reentrant checkpointing.
        """
        self._times[parameter] = _AT_THE_END if parameter in self._times else len(self._times)

    def buckets(self, last_size: float, size: float, process_group: Any) -> list[Bucket]:
        """The buckets in the order of sending, which is rank 0's on every rank. Collective.

        Less of the pass is left to hide a later bucket, so the sizes halve towards the end.
        """
        own = [self._times.get(parameter, _AT_THE_END) for parameter in self.parameters]
        agreed = torch.tensor(own, device=self.parameters[0].device)
        dist.broadcast(agreed, src=0, group=process_group)
        times = dict(zip(self.parameters, agreed.tolist(), strict=True))

        def latest(*groups: FlatGroup) -> Tensor:
            return max(
                (each for group in groups for each in group.parameters), key=times.__getitem__
            )

        joined, room = list[list[FlatGroup]](), 0.0
        for group in sorted(self._groups, key=lambda group: -times[latest(group)]):
            if not joined or len(group.weights) > room:
                room = min(size, last_size * 2 ** len(joined))
                joined.append([])
            joined[-1].append(group)
            room -= len(group.weights)
        lasts = [latest(*groups) for groups in joined]
        return [
            Bucket(groups, None if times[last] == _AT_THE_END else last)
            for groups, last in zip(joined, lasts, strict=True)
        ][::-1]
