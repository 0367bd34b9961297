"""Chooses between the accurate and the compatible mode."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lastbit._native import ops as _kernels

_selected: ContextVar[bool | None] = ContextVar("lastbit.ops.compatible", default=None)


@contextmanager
def compatible_mode(enabled: bool = True) -> Iterator[None]:
    """Sets the mode for this thread or task, and restores the old one on leaving."""
    token = _selected.set(enabled)
    try:
        yield
    finally:
        _selected.reset(token)


def is_compatible(argument: bool | None = None) -> bool:
    """The mode in force: the argument, else `compatible_mode`, else `FLAGS_use_accuracy_compatible_kernel`."""
    chosen = _selected.get() if argument is None else argument
    return _kernels.compatible_by_environment() if chosen is None else bool(chosen)
