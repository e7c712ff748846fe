"""Marks the functions that a training step runs through torch.compile."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")
_compilers: list[Callable[..., Any]] = []  # The last is in force.


def compiled(function: Callable[P, T]) -> Callable[P, T]:
    """A decorator: the function is compiled in the steps of a run that compiles, and nowhere else.

    Each new shape or Python number among its arguments is compiled anew, so pass a number that
    changes from step to step as a tensor.
    """

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling() or not _compilers:
            return function(*args, **kwargs)
        return _compilers[-1](function, *args, **kwargs)

    return run


@contextmanager
def compiling_with(compiler: Callable[..., Any]) -> Iterator[None]:
    """Within this context, a marked function runs as `compiler(function, *args, **kwargs)`."""
    _compilers.append(compiler)
    try:
        yield
    finally:
        _compilers.pop()
