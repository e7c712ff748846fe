"""What the trainer, its callbacks and checkpoints know of an engine."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from vitscale.models.classifier import Classifier
from vitscale.weights.description import Progress

NamedWeights = Callable[[], Iterator[tuple[str, Tensor]]]


class StepResult(NamedTuple):
    """An optimizer step's outcome, which is the same on every rank."""

    loss: float
    grad_norm: float
    finite: bool
    applied: bool
    rank_flags: dict[str, np.ndarray]


class EngineState(Protocol):
    """All the tensors that the next step depends on, each whole and by name. Collective."""

    kinds: dict[str, list[str]]  # The names of the weights, of each optimizer state, and so on.
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, torch.dtype]  # Of those that are not stored in fp32.

    def get(self, kind: str, name: str) -> Tensor: ...

    def set(self, kind: str, name: str, value: Tensor) -> None: ...

    def broadcast(self, value: Tensor, rank: int) -> Tensor:
        """That rank's value, on the device."""

    def loss_scaler(self) -> dict[str, float]:
        """The state of fp16's dynamic loss scale, if there is one."""

    def restore_counters(self, progress: Progress) -> None:
        """Sets the optimizer's step count, and the loss scale."""

    def update_average(self, decay: float, steps: int) -> None:
        """Updates the average of the weights, after the run's `steps`th applied step."""

    def averaged(self) -> AbstractContextManager[None]:
        """A context in which the model computes with the averaged weights."""


class Engine(Protocol):
    """Runs a model on all ranks, and turns losses into updates. Collective."""

    model: Classifier
    device: torch.device
    precision: str  # "fp32", "bf16" or "fp16",
    dtype: torch.dtype  # and its type.
    has_dropped_patches: bool  # Whether any call has had `keep`.
    mark_end_of: Callable[[str], None]  # Told as each part of a step ends, for `vitscale bench`.

    @property
    def state(self) -> EngineState: ...

    @property
    def compiles(self) -> bool: ...

    def __call__(self, images: Tensor, **options: Any) -> Tensor:
        """The model's forward pass, in the training precision."""

    def training(self) -> AbstractContextManager[None]:
        """The context of one step: its forward and backward passes, and `step`."""

    def backward(self, loss: Tensor) -> None:
        """Adds a micro-batch's gradient to the step's."""

    def step(
        self,
        lr: float,
        rate_factors: Mapping[str, float],
        weight_decay: float | None,
        rank_flags: Mapping[str, float],
    ) -> StepResult:
        """Updates the weights, unless the loss or the gradient is not finite on some rank.

        A `weight_decay` of None leaves it as it is. The `rank_flags` travel with the gradient's
        norm, and the result has every rank's.
        """

    def skip_steps_if(self, is_bad: Callable[[float, float], bool]) -> None:
        """Makes each later step change nothing if `is_bad` of its loss and its gradient's norm."""

    def gathered_weights(self) -> AbstractContextManager[NamedWeights]:
        """Gives an objective the fp32 weights between steps."""

    def eval(self) -> None:
        """Puts the model in evaluation mode until the next step."""

    def close(self) -> None: ...
