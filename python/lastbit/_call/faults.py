"""Device faults, such as an illegal memory access. After one the device does no more work, so it is no refusal."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from lastbit import _native


class DeviceFault(BaseException):
    """Like Ctrl-C, it passes every handler that takes an exception for a refusal, in Python and in Rust."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error, self.places = error, list[str]()

    def __str__(self) -> str:
        return ": ".join([*self.places, str(self.error)])


@contextlib.contextmanager
def noticing_faults(place: str | None = None) -> Iterator[None]:
    """Goes around code that uses a device. `place` says what that code does, as in "in a rerun"."""
    try:
        try:
            yield
        except Exception as error:
            if any(_native.is_device_fault(str(own)) for own in (error, error.__cause__) if own is not None):
                raise DeviceFault(error) from error
            raise
    except DeviceFault as fault:
        fault.places[:0] = [place] if place else []
        raise


@contextlib.contextmanager
def raising_faults() -> Iterator[None]:
    """Goes around a public function, whose caller gets an ordinary exception."""
    try:
        yield
    except DeviceFault as fault:
        if fault.places:
            raise RuntimeError(str(fault)) from fault.error
        raise fault.error from fault.error.__cause__
