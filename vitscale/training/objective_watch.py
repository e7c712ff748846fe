"""Finds the mistakes in a running objective that would otherwise pass in silence."""

from collections.abc import Iterator
from numbers import Number

import numpy as np
from torch import Tensor, nn

from vitscale.console import log
from vitscale.errors import UserError, first_few
from vitscale.training.objective import Objective
from vitscale.training.replicated import check_forms, forms, objective_state
from vitscale.training.zero.engine import Engine


class ObjectiveWatch:
    def __init__(self, objective: Objective, engine: Engine, is_leader: bool) -> None:
        self._objective, self._engine, self._is_leader = objective, engine, is_leader
        self._name = type(objective).__name__
        self._forms, self._is_first_step = forms(objective_state(objective)), True
        self._numbers = _numbers(objective) if is_leader else None

    def stepped(self, should_drop_patches: bool) -> None:
        """For after each step that was applied."""
        if self._is_first_step:
            self._is_first_step = False
            check_forms(objective_state(self._objective), self._forms)
            self._check_tensors()
            if should_drop_patches and not self._engine.has_dropped_patches:
                raise UserError(
                    f"{self._name} ignores train.patch_drop. Pass keep=batch.keep to the model, "
                    "or set train.patch_drop=0."
                )
        if self._numbers is not None and (now := _numbers(self._objective)) != self._numbers:
            log.warning(
                "%s changes %s, which a resume would lose. Keep it as a tensor in `saved`, or "
                "compute it from batch.step.",
                *(self._name, first_few(sorted(dict(now.items() ^ self._numbers.items())))),
            )
            self._numbers = None

    def _check_tensors(self) -> None:
        objective, model = self._objective, self._engine.model
        in_model = set(map(id, _tensors(model)))
        held = {
            name: [each for each in _tensors(value) if id(each) not in in_model]
            for name, value in vars(objective).items()
        }
        if untrained := [name for name in held if any(map(_has_gradient, held[name]))]:
            raise UserError(
                f"{self._name}'s {first_few(untrained)} gets gradients, but no optimizer sees it. "
                "To train it, put it under model.objective in build_model. Otherwise call "
                "requires_grad_(False) on it."
            )
        declared = {*objective.saved, *objective.constant}
        if self._is_leader and (lost := [n for n in held if held[n] and n not in declared]):
            log.warning(
                "%s holds tensors in %s, which checkpoints leave out. List each such attribute in "
                "`saved`, or in `constant` if it never changes.",
                *(self._name, first_few(lost)),
            )


def _numbers(objective: Objective) -> dict[str, object]:
    return {
        name: value.tobytes() if isinstance(value, np.ndarray) else repr(value)
        for name, value in vars(objective).items()
        if isinstance(value, Number | np.ndarray)
    }


def _has_gradient(tensor: Tensor) -> bool:
    return tensor.is_leaf and tensor.grad is not None


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, nn.Module):
        yield from (*value.parameters(), *value.buffers())
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)
