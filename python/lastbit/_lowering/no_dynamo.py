"""Keeps PyTorch's shape functions from importing Dynamo.

They import it only to switch it off. That takes seconds, and it imports Triton, after which a test
can no longer choose Triton's interpreter through the environment.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch

CACHE = "__dynamo_disable"
MODULES = ("torch._refs", "torch._refs.nn.functional", "torch._refs.special", "torch._refs.linalg")


@functools.cache
def guarded_functions() -> list[Any]:
    """What PyTorch's guard wraps, inside the decorators of its reference functions."""
    seen: set[Any] = set()
    pending = [value for name in MODULES for value in vars(importlib.import_module(name)).values()]
    while pending:
        if inspect.isfunction(function := pending.pop()) and function not in seen:
            seen.add(function)
            pending += [cell.cell_contents for cell in function.__closure__ or ()]
    guard = torch._compile._disable_dynamo(len).__code__
    return [inspect.getclosurevars(function).nonlocals["fn"] for function in seen if function.__code__ is guard]


@contextlib.contextmanager
def without_dynamo() -> Iterator[None]:
    """Lends each guarded function itself as its Dynamo-free version, unless Dynamo is loaded anyway."""
    lent = [] if "torch._dynamo" in sys.modules else [f for f in guarded_functions() if CACHE not in f.__dict__]
    for function in lent:
        function.__dict__[CACHE] = function
    try:
        yield
    finally:
        for function in lent:
            function.__dict__.pop(CACHE, None)
