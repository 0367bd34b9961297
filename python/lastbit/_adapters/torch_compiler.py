"""Keeps a kernel under `torch.compile` compiled.

After eight compilations of one function PyTorch runs it eagerly, and a wrong compilation would pass unseen.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

LIMITS = ("recompile_limit", "accumulated_recompile_limit")
# Their names in PyTorch 2.5 and 2.6.
OLDER_LIMITS = ("cache_size_limit", "accumulated_cache_size_limit")
LIMIT_REACHED = re.compile(r"(recompile|cache.size).limit (exceeded|reached)")


@dataclass
class Fallbacks:
    """How often PyTorch had reached a limit when the last kernel ran."""

    count: int = 0


SEEN = Fallbacks()


def undo_fallbacks(dynamo: Any) -> None:
    """A function that reached the limit in the caller's own code stays eager until the compiler is reset."""
    reasons = dynamo.utils.counters.get("unimplemented", {})
    count = sum(times for reason, times in reasons.items() if LIMIT_REACHED.search(reason))
    if count not in (0, SEEN.count):
        torch.compiler.reset()
    SEEN.count = count


@contextlib.contextmanager
def always_compiling() -> Iterator[None]:
    # Until Dynamo is loaded nothing is compiled, and loading it takes seconds.
    if (dynamo := sys.modules.get("torch._dynamo")) is None:
        yield
        return
    undo_fallbacks(dynamo)
    names = LIMITS if hasattr(dynamo.config, LIMITS[0]) else OLDER_LIMITS
    with dynamo.config.patch(dict.fromkeys(names, sys.maxsize)):
        yield
