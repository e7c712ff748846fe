"""Finds the mistakes in a running objective that would otherwise pass in silence."""

import random
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cached_property
from numbers import Number
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vitscale.errors import UserError, first_few
from vitscale.training.callback import Callback, Step
from vitscale.training.phases import phase_at
from vitscale.training.replicated import check_forms, forms, model_buffers, objective_state
from vitscale.weights.description import OBJECTIVE

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class ObjectiveChecks(Callback):
    """Checks the objective after its first step and before each save, so at no cost between."""

    def pre_train(self) -> None:
        self._objective, self._engine = self.trainer.objective, self.trainer.engine
        self._name = type(self._objective).__name__
        self._forms, self._is_checked = forms(objective_state(self._objective)), False
        self._unsaved = self._summaries()

    def post_step(self, step: Step) -> None:
        if self._is_checked or not step.applied:
            return
        self._is_checked = True
        check_forms(objective_state(self._objective), self._forms)
        self._check_gradients()
        self._check_unsaved()
        phase = phase_at(self.trainer.job.phases, step.number)
        if phase.kept < phase.patches and not self._engine.has_dropped_patches:
            raise UserError(
                f"{self._name} ignores train.patch_drop. Pass keep=batch.keep to the model, "
                "or set train.patch_drop=0."
            )

    def pre_checkpoint(self) -> None:
        self.trainer.group.on_each_rank(self._check_unsaved)

    def _check_unsaved(self) -> None:
        """Refuses a change to anything that a checkpoint leaves out, which a resume would lose."""
        now = self._summaries()
        for name in now.keys() - self._unsaved.keys():
            if isinstance(getattr(type(self._objective), name, None), cached_property):
                self._unsaved[name] = now[name]
        changed = [n for n in sorted(now | self._unsaved) if now.get(n) != self._unsaved.get(n)]
        if changed:
            raise UserError(
                f"{self._name} changes {first_few(changed)}, which checkpoints would leave out. "
                "Make each a tensor or a module in build_model, and list it in the objective's "
                "`saved`. What depends only on the step can be computed from batch.step."
            )

    def _summaries(self) -> dict[str, list[object]]:
        """Digests of the unsaved values, by attribute. The built-in objectives change none."""
        if not self._objective.setup.recipe.plugins:
            return {}
        model, held = self._engine.model, self._held()
        persistent = model_buffers(model)
        for name, buffer in model.named_buffers():
            if name.startswith(OBJECTIVE) and name not in persistent:
                held[f"model.{name}"] = [buffer]
        saved = set(map(_memory, objective_state(self._objective).values()))
        summaries = {
            name: [_summary(value) for value in values if _memory(value) not in saved]
            for name, values in held.items()
            if name not in self._objective.saved
        }
        return {name: summary for name, summary in summaries.items() if summary}

    def _held(self) -> dict[str, list[Any]]:
        """The values in each of the objective's attributes, other than the model's own."""
        objective, model = self._objective, self._engine.model
        of_classes = {
            name: value
            for kind in reversed(type(objective).__mro__)
            for name, value in vars(kind).items()
            if not name.startswith("__")
        }
        others = [objective, objective.setup, self._engine, *model.parameters(), *model.buffers()]
        return {
            name: list(_values(value, set(map(id, others)), numbers=True))
            for name, value in (of_classes | vars(objective)).items()
        }

    def _check_gradients(self) -> None:
        if untrained := [name for name, held in self._held().items() if any(map(_learns, held))]:
            raise UserError(
                f"{self._name}'s {first_few(untrained)} gets gradients, but no optimizer sees it. "
                "To train it, put it under model.objective in build_model. Otherwise call "
                "requires_grad_(False) on it."
            )


def _memory(value: object) -> int | None:
    """The address of a tensor's storage, which all of its views share."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return value.untyped_storage().data_ptr()
    return None


def _learns(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_leaf and value.grad is not None


def _values(value: object, seen: set[int], numbers: bool) -> Iterator[object]:
    """The tensors, arrays and generators in `value`, and `numbers` that no other object hides."""
    if isinstance(value, Number):
        if numbers:
            yield value
        return
    if id(value) in seen or isinstance(value, type | ModuleType | FunctionType | cached_property):
        return
    seen.add(id(value))
    parts: Any = ()
    if isinstance(value, (Tensor, np.ndarray, *_GENERATORS)):
        yield value
    elif isinstance(value, nn.Module):
        parts = [*value.parameters(), *value.buffers()]
    elif isinstance(value, list | tuple | set | deque):
        parts = value
    elif isinstance(value, Mapping):
        parts = value.values()
    else:  # A writer or a timer may count whatever it likes.
        parts, numbers = getattr(value, "__dict__", {}).values(), False
    for part in list(parts):
        yield from _values(part, seen, numbers)


def _summary(value: Any) -> object:
    """A digest that differs, all but certainly, between different values."""
    if isinstance(value, torch.Generator):
        value = value.get_state()
    if isinstance(value, Tensor) and not value.is_meta:
        dense = value.detach().to_dense().cpu().contiguous().flatten()
        return tuple(value.shape), zlib.crc32(dense.view(torch.uint8).numpy().data)
    if isinstance(value, np.ndarray):
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state())
    return value.getstate() if isinstance(value, random.Random) else repr(value)
