"""Runs a model that is not trained, such as a teacher, beside one that is."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def computing_in(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Its weights stay fp32, and its products are in the student's precision."""
    is_reduced = dtype != torch.float32
    with torch.no_grad(), torch.autocast(device.type, dtype if is_reduced else None, is_reduced):
        yield
