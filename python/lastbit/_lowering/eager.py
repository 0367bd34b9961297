"""Keeps PyTorch's compiler out of code that lastbit traces, watches, or runs as a reference.

`flex_attention`, `cond` and the loops call `torch.compile` even in eager mode, and PyTorch has no switch for that.
Under a dispatch mode the compiler gives up on a function for good, so a kernel that shares it would no longer be
compiled. So for a while `torch.compile` is replaced, and gives those callers the operators' plain forms.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from lastbit._lowering.higher_order import Unrolling

FLEX = "torch.nn.attention.flex_attention"
LOOPS = ("cond", "scan", "associative_scan", "while_loop", "map")
# The modules whose functions PyTorch compiles on the way to an operator that has a plain form.
WRAPPERS = frozenset({FLEX, *(f"torch._higher_order_ops.{name}" for name in LOOPS)})


def is_wrapper(function: Any) -> bool:
    return inspect.isfunction(function) and function.__module__ in WRAPPERS and "<locals>" in function.__qualname__


def unrolled(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with Unrolling():
        return function(*args, **kwargs)


class Eager:
    """A context for the whole process. It may be entered again, and from several threads."""

    def __init__(self) -> None:
        self.lock, self.depth, self.undo = threading.RLock(), 0, contextlib.ExitStack()
        self.has_stance = False

    def __enter__(self) -> None:
        with self.lock:
            if self.depth == 0:
                self.replace(torch, "compile", self.compile)
                # It refuses gradients on a CPU, which the plain form has.
                self.replace(sys.modules.get(FLEX), "_validate_device", lambda *_: None)
                self.stop_compiled_functions()
            self.depth += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.depth -= 1
            if self.depth == 0:
                self.has_stance = False
                self.undo.close()

    def replace(self, module: Any, name: str, function: Callable[..., Any]) -> None:
        """`function` gets the original first."""
        if (original := getattr(module, name, None)) is not None:
            self.undo.callback(setattr, module, name, original)
            setattr(module, name, functools.partial(function, original))

    def stop_compiled_functions(self) -> None:
        # Until Dynamo is loaded there are none, and loading it takes seconds.
        if "torch._dynamo" in sys.modules and not self.has_stance and hasattr(torch.compiler, "set_stance"):
            # Inside a compiled function PyTorch refuses.
            with contextlib.suppress(RuntimeError):
                self.undo.push(torch.compiler.set_stance("force_eager"))
                self.has_stance = True

    def compile(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.depth and args and is_wrapper(args[0]):
            return functools.partial(unrolled, args[0])
        compiled = original(*args, **kwargs)
        with self.lock:
            if self.depth:
                self.stop_compiled_functions()
        return compiled


EAGER = Eager()
