"""Runs Triton kernels on CPU tensors. `docs/triton.md` gives the method. This file imports no framework."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager

from lastbit._triton.state import INDUCTOR, Log, logging_to

OLDEST_TRITON = (3, 6)


def can_emulate() -> bool:
    """Whether Triton is loaded, and new enough."""
    version = getattr(sys.modules.get("triton"), "__version__", "0.0")
    return tuple(map(int, version.split(".")[:2])) >= OLDEST_TRITON


def launchers() -> set[str]:
    """The loaded modules that launch kernels. One that a kernel loads itself is emulated only from its next run on."""
    return sys.modules.keys() & {"triton", INDUCTOR}


def launching_on_cpu(is_asked_for: bool = False) -> AbstractContextManager[None]:
    """Emulates the launches on CPU tensors, where it can. Those on a GPU's tensors go to the GPU."""
    if not can_emulate():
        return contextlib.nullcontext()
    hooks: AbstractContextManager[None] = importlib.import_module("lastbit._triton.hooks").installed(is_asked_for)
    return hooks


@contextlib.contextmanager
def running_models() -> Iterator[None]:
    """For runs of whole models. A fault does not end them, since each module is then judged by itself."""
    with launching_on_cpu(), logging_to(Log(keeps_faults=True)):
        yield
