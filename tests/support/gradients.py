"""Compares two runs tensor by tensor, since a loss within 2% passes with a broken optimizer.

    train(small(dataset, "fp32", *RECORDED))
    train(small(dataset, "bf16", *RECORDED, "train.precision=bf16"))
    assert_learns_alike("bf16", "fp32")

A run's gradients are the optimizer's first moments in its first checkpoint, and its updates are the
changes of its weights, and of the objective's saved state, from there to its last checkpoint.
"""

import math
import re
from pathlib import Path
from typing import NamedTuple

from tests.support.runs import stored

# Not after the first step, whose gradient ends at a head that starts at zero.
GRADIENT_STEP = 2
RECORDED = [f"train.checkpoint_every={GRADIENT_STEP}", "train.keep_checkpoints=100"]
MOMENTS = ("exp_avg", "momentum_buffer")


class Learning(NamedTuple):
    """Tensors by name."""

    gradients: dict
    updates: dict

    @classmethod
    def of(cls, run):
        if isinstance(run, cls):
            return run
        first, *_, last = sorted(Path(str(run), "checkpoints").glob("step-*"))
        before, after = stored(first), stored(last)
        return cls(
            {name: tensor for (kind, name), tensor in before.items() if kind in MOMENTS},
            {
                name: after[kind, name] - tensor
                for (kind, name), tensor in before.items()
                if kind in ("model", "objective")
            },
        )


def relative_errors(run, reference):
    """Each tensor's distance from the reference's, over the norm of that. Either is a run's folder,
    or a `Learning`."""
    found, expected = Learning.of(run), Learning.of(reference)
    assert found.gradients.keys() == expected.gradients.keys()
    assert found.updates.keys() == expected.updates.keys()
    for tensors in expected:
        assert sum(bool(each.any()) for each in tensors.values()) > len(tensors) / 2, "mostly zero"

    def update_error(name):
        # Adam makes full steps of rounding errors where the gradient is zero, as a key's bias has.
        # A teacher's tensor has the student's name after `state.ATTRIBUTE.`.
        gradient = expected.gradients.get(re.sub(r"^state\.\w+\.", "", name))
        counts = 1 if gradient is None else gradient.abs() >= 1e-3 * gradient.abs().mean()
        return _relative_error(counts * found.updates[name], counts * expected.updates[name])

    return Learning(
        {name: _relative_error(found.gradients[name], g) for name, g in expected.gradients.items()},
        {name: update_error(name) for name in expected.updates},
    )


def assert_learns_alike(run, reference, gradients=0.05, updates=0.1, ignore=()):
    """The tolerances are of `relative_errors`, and by default suit bf16 beside fp32. Tensors whose
    names end as in `ignore` are left out, which is for those whose true gradient is zero."""
    errors = relative_errors(run, reference)._asdict()
    beyond = {
        f"{kind} of {name}": float(f"{error:.3g}")
        for kind, tolerance in {"gradients": gradients, "updates": updates}.items()
        for name, error in errors[kind].items()
        if not error <= tolerance and not name.endswith(tuple(ignore))
    }
    assert not beyond, f"Relative errors above {gradients} and {updates}: {beyond}"


def _relative_error(found, expected):
    distance, size = (each.double().norm().item() for each in (found - expected, expected))
    return distance / size if size else math.inf if distance else 0.0
