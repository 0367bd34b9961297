"""Keeps PyTorch's shape functions from importing Dynamo.

They import it only to switch it off. That takes seconds, and it imports Triton, after which a test
can no longer choose Triton's interpreter through the environment.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

CACHE = "__dynamo_disable"


@functools.cache
def guarded_functions() -> list[Any]:
    guard = torch._compile._disable_dynamo(len).__code__
    guards = (item for item in gc.get_objects() if type(item) is types.FunctionType and item.__code__ is guard)
    cells = ((item.__closure__ or ())[guard.co_freevars.index("fn")] for item in guards)
    return [cell.cell_contents for cell in cells if type(cell.cell_contents) is types.FunctionType]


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
