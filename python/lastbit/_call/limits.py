"""The user's limits of time and memory, for all that happens inside one public function, and its progress bar."""

from __future__ import annotations

import contextlib
import math
import numbers
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from lastbit import _native
from lastbit._call.progress import Progress


class OutOfTime(BaseException):
    """It passes every handler of the user's errors, since it is none."""


class CoreLimits(NamedTuple):
    """The fields of the binding's `Supervision`."""

    time: float | None
    elapsed: float
    memory: int | None
    show: Callable[[int, int, str], None] | None


@dataclass(frozen=True)
class Limits:
    # In seconds and in bytes.
    time: float | None = None
    memory: int | None = None
    progress: Progress = field(default_factory=Progress)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.progress.start

    @property
    def is_out_of_time(self) -> bool:
        return self.time is not None and self.elapsed > self.time


CURRENT: ContextVar[Limits | None] = ContextVar("limits", default=None)


def is_positive(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) > 0


@contextlib.contextmanager
def limited(time_limit: float | None, memory_limit: int | str | None) -> Iterator[Limits]:
    if time_limit is not None and not is_positive(time_limit):
        raise ValueError(f"time_limit is {time_limit!r}; it must be a number of seconds above zero")
    try:
        memory = _native.parse_size(memory_limit) if isinstance(memory_limit, str) else memory_limit
    except ValueError as error:
        raise ValueError(f"memory_limit is {memory_limit!r}: {error}") from None
    if memory is not None and not (is_positive(memory) and math.isfinite(memory)):
        raise ValueError(f'memory_limit is {memory_limit!r}; it must be a number of bytes, or text such as "8G"')
    with Progress() as progress:
        limits = Limits(time_limit and float(time_limit), memory and min(int(memory), 1 << 62), progress)
        outer = CURRENT.set(limits)
        try:
            yield limits
        finally:
            CURRENT.reset(outer)


def pause(doing: str) -> None:
    """Lets long work in Python show its progress, and end at the time limit."""
    if (limits := CURRENT.get()) is not None:
        limits.progress.show(0, 1, doing)
        if limits.is_out_of_time:
            raise OutOfTime


def for_core() -> CoreLimits:
    limits = CURRENT.get() or Limits()
    return CoreLimits(
        limits.time, limits.elapsed, limits.memory, limits.progress.show if limits.progress.is_seen else None
    )
