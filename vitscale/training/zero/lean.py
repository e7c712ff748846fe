"""ZeRO-1 and ZeRO-2 with little host work: our reduction and update, on DeepSpeed's shards.

DeepSpeed slices each gradient for each rank in Python, all-reduces it, and waits for the device
several times a step. Here each parameter group is one bucket. DeepSpeed divides a group evenly
among the ranks, so one reduce-scatter gives every rank exactly its shard of the gradient, and it
runs while the backward pass goes on. The host waits once, for the gradient's norm.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._utils import _flatten_dense_tensors

# The older names warn in each call, and older releases of PyTorch lack the newer ones.
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_IN_FLIGHT = 2  # Enough to keep the network busy. Each holds a copy of its bucket.


@dataclass
class _Bucket:
    parameters: list[Tensor]
    weights: Tensor  # What the model computes with: the parameters end to end, then padding.
    padding: Tensor
    master: Tensor  # This rank's shard of `weights` in fp32, which the optimizer updates.
    layers: list[int]  # Of each parameter.
    local_sum: Tensor | None = None  # Under ZeRO-1, the whole gradient of earlier micro-batches.


class LeanZero:
    """Takes over the end of `engine.backward`, and `engine.step`. Sums are in fp32.

    `pool` adds a scalar on the device up over the ranks, and returns it on the host. `clock` is
    told the name of each part of a step as it ends.
    """

    def __init__(
        self,
        engine: Any,
        traffic: torch.dtype,
        pool: Callable[[Tensor], float],
        clock: Callable[[str], None],
    ) -> None:
        self._engine, self._traffic, self._pool, self._clock = engine, traffic, pool, clock
        self._zero = zero = engine.optimizer
        self._group = zero.dp_process_group
        self._ranks = self._group.size()
        self._reduces_each_pass = engine.zero_optimization_stage() == 2

        # Every rank must send in the same order: that in which the backward pass fills them.
        buckets = [_bucket(zero, number) for number in range(len(zero.bit16_groups))]
        self._buckets = sorted(buckets, key=lambda bucket: -min(bucket.layers))
        if buckets[0].weights.dtype == torch.float32:  # The weights can be their own masters.
            for bucket in buckets:
                bucket.master.data = bucket.weights.data.chunk(self._ranks)[self._group.rank()]
            zero._link_all_hp_params()
        self._unsent = deque(self._buckets)
        self._in_flight: deque[tuple[Any, _Bucket, Tensor]] = deque()

        for hook in zero._grad_acc_hooks:
            hook.remove()
        # A bucket is complete after its lowest layer, and layer 0 only as the pass ends.
        zero._grad_acc_hooks = [  # DeepSpeed removes these when the engine is destroyed.
            parameter.register_post_accumulate_grad_hook(self._send_complete_buckets)
            for bucket in self._buckets
            for parameter, layer in zip(bucket.parameters, bucket.layers, strict=True)
            if layer == min(bucket.layers) > 0
        ]
        engine.enable_backward_allreduce = False
        zero.backward_epilogue, zero.step = self._finish_backward, self._update
        zero.zero_grad = lambda *_, **__: None  # Each gradient is freed as it is sent.

    def _send_complete_buckets(self, _: Tensor) -> None:
        while self._unsent and all(each.grad is not None for each in self._unsent[0].parameters):
            self._send(self._unsent.popleft())

    def _finish_backward(self) -> None:
        while self._unsent:
            self._send(self._unsent.popleft())
        self._unsent.extend(self._buckets)
        self._clock("backward")
        while self._in_flight:
            self._receive()
        self._clock("communication")

    def _send(self, bucket: _Bucket) -> None:
        gradients = [  # A parameter that the loss does not depend on has none.
            torch.zeros_like(parameter) if (grad := parameter.grad) is None else grad
            for parameter in bucket.parameters
        ]
        gradient = _flatten_dense_tensors([*gradients, bucket.padding])
        for parameter in bucket.parameters:
            parameter.grad = None

        gradient, bucket.local_sum = _added(bucket.local_sum, gradient), None
        if not (self._reduces_each_pass or self._engine.is_gradient_accumulation_boundary()):
            bucket.local_sum = gradient.float()
        elif self._ranks == 1:
            bucket.master.grad = _added(bucket.master.grad, gradient).float()
        else:
            if len(self._in_flight) == _IN_FLIGHT:
                self._receive()
            total = torch.empty_like(bucket.master, dtype=self._traffic)
            work = _reduce_scatter(
                total, gradient.to(self._traffic), group=self._group, async_op=True
            )
            self._in_flight.append((work, bucket, total))

    def _receive(self) -> None:
        work, bucket, total = self._in_flight.popleft()
        work.wait()  # With NCCL it is the GPU's stream that waits, and not the host.
        bucket.master.grad = _added(bucket.master.grad, total).float()

    @torch.no_grad()
    def _update(self) -> None:
        zero, masters = self._zero, [bucket.master for bucket in self._buckets]
        gradients: Any = [master.grad for master in masters]
        scale = self._ranks * zero.loss_scale
        squares = torch.stack([gradient.dot(gradient) for gradient in gradients]).sum()
        zero._global_grad_norm = norm = math.sqrt(self._pool(squares)) / scale
        zero.overflow = not math.isfinite(norm)
        zero.loss_scaler.update_scale(zero.overflow)
        if not zero.overflow:
            if zero.clip_grad:
                scale *= max(1, (norm + 1e-6) / zero.clip_grad)
            if scale != 1:
                torch._foreach_mul_(gradients, 1 / scale)
            zero.optimizer.step()
        for master in masters:
            master.grad = None
        if not zero.overflow:
            self._share_weights(masters)

    def _share_weights(self, masters: list[Tensor]) -> None:
        """In one collective, since nothing hides it and each would pass through every rank."""
        weights = [bucket.weights for bucket in self._buckets]
        if self._ranks == 1:
            torch._foreach_copy_(weights, masters)
            return
        mine = torch.cat(masters).to(weights[0].dtype)
        self._clock("update")
        _all_gather(everyones := mine.new_empty(self._ranks * len(mine)), mine, group=self._group)
        torch.split_with_sizes_copy(
            everyones.view(self._ranks, -1),
            [master.numel() for master in masters],
            dim=1,
            out=[flat.view(self._ranks, -1) for flat in weights],
        )
        self._clock("communication")


def _bucket(zero: Any, number: int) -> _Bucket:
    parameters: Sequence[Tensor] = zero.bit16_groups[number]
    weights = zero.bit16_groups_flat[number]
    return _Bucket(
        parameters=list(parameters),
        weights=weights,
        padding=weights.new_zeros(len(weights) - sum(each.numel() for each in parameters)),
        master=zero.single_partition_of_fp32_groups[number],
        layers=zero.optimizer.param_groups[number]["layers"],
    )


def _added(total: Tensor | None, more: Tensor) -> Tensor:
    return more if total is None else total.add_(more)
