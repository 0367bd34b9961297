"""The functions that are replaced during an audit. Outside a test each does what it always does."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from types import BuiltinFunctionType, ClassMethodDescriptorType, FunctionType
from typing import Any, cast

import numpy as np
import torch
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.testing._comparison import NumberPair, TensorLikePair

from lastbit._audit import readings, rewriting
from lastbit._audit.assertions import WATCHERS, Closeness, Watcher
from lastbit._audit.callees import on_call
from lastbit._audit.calls import recorded
from lastbit._audit.recorder import Recorder, never_compile
from lastbit._audit.statements import Role, is_pytorchs, role_in, users_frame
from lastbit._call.patches import patched

# How a function stands in for a class method, and for `__new__`, that are written in C.
BINDINGS: dict[type, Any] = {ClassMethodDescriptorType: classmethod, BuiltinFunctionType: staticmethod}


def asserting(watcher: Watcher, run: Callable[[], Any], first: Any, second: Any, closeness: Closeness) -> Any:
    """`run` raises, or returns False, unless the two are close."""
    __tracebackhide__ = True
    held = False
    try:
        with watcher.recorder.paused():
            result = run()
        held = result is None or bool(result)
        return result
    finally:
        watcher.note_close(first, second, closeness, held)


def on_close(watcher: Watcher, original: Any, pair: Any, actual: Any, expected: Any) -> Any:
    __tracebackhide__ = True
    run = functools.partial(original, pair, actual, expected)
    return asserting(watcher, run, actual, expected, Closeness(pair.atol, pair.rtol))


def on_numpy(watcher: Watcher, original: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    run, name = functools.partial(original, *args, **kwargs), original.__name__
    caller = sys._getframe(2)
    if caller is not users_frame(caller) or not (name.startswith("assert") or role_in(caller) is Role.REQUIRED):
        return run()
    try:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        first, second, *_ = (given := bound.arguments).values()
        atol = 1.5 * 10.0 ** -given["decimal"] if "decimal" in given else float(given.get("atol", 0))
        closeness = Closeness(atol, float(given.get("rtol", 0)), "atol" in given)
    except (TypeError, ValueError):
        return run()
    has_arrays = any(isinstance(x, (np.ndarray, torch.Tensor)) for x in (first, second))
    return asserting(watcher, run, first, second, closeness) if has_arrays else run()


def on_item(watcher: Watcher, original: Any, tensor: torch.Tensor) -> Any:
    __tracebackhide__ = True
    number, frame = original(tensor), users_frame(sys._getframe())
    return number if is_pytorchs(sys._getframe(), frame) else watcher.follow(tensor, number, frame)


def on_escape(watcher: Watcher, original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    watcher.note_escape(tensor)
    return original(tensor, *args, **kwargs)


def on_forward(watcher: Watcher, original: Any, kind: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    run = functools.partial(original, kind, *args, **kwargs)
    return recorded(watcher.recorder, kind.apply, (args, kwargs), run, is_function=True)


def on_backward(watcher: Watcher, original: Any, context: Any, *args: Any) -> Any:
    __tracebackhide__ = True
    run, recorder = functools.partial(original, context, *args), watcher.recorder
    forward = recorder.forwards.get(context)
    fields = {"forward": forward} if forward else {"obstacle": "its forward pass was not recorded"}
    return recorded(recorder, type(context), (args, {}), run, **fields)


def on_launch(watcher: Watcher, original: Any, kernel: Any, grid: Any) -> Any:
    """A library may put its Triton kernels in the place of ATen's."""
    watcher.recorder.tape.launches += 1
    return Launch(watcher.recorder, original(kernel, grid))


@dataclass(frozen=True)
class Launch:
    """What Triton does to compile, tune or emulate a kernel is no part of the test."""

    recorder: Recorder
    run: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self.recorder.pauses += 1
        try:
            return self.run(*map(readings.plain, args), **{name: readings.plain(x) for name, x in kwargs.items()})
        finally:
            self.recorder.pauses -= 1


def on_new(watcher: Watcher, original: Any, kind: type, *args: Any, **kwargs: Any) -> Any:
    """Under a dispatch mode, PyTorch cannot make a subclass's tensor from another."""
    __tracebackhide__ = True
    with contextlib.nullcontext() if kind is torch.Tensor else watcher.recorder.paused():
        return original(kind, *args, **kwargs)


def on_numbers(watcher: Watcher, original: Any, pair: Any, actual: Any, expected: Any, **kwargs: Any) -> Any:
    """It knows no subclass of a number."""
    __tracebackhide__ = True
    return original(pair, readings.plain(actual), readings.plain(expected), **kwargs)


def replace(undo: ExitStack, owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """During a test, `hook` gets the watcher and the original first."""
    original = inspect.getattr_static(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_compiling() or not WATCHERS or WATCHERS[-1].recorder.pauses:
            return original(*args, **kwargs)
        return hook(WATCHERS[-1], original, *args, **kwargs)

    never_compile(cast(FunctionType, replacement).__code__)
    binding = BINDINGS.get(type(original))
    undo.enter_context(patched(owner, name, binding(replacement) if binding else replacement))


def install(undo: ExitStack) -> None:
    """For the whole run, since a test module may import these by name."""
    for name in ("assert_allclose", "assert_array_equal", "assert_array_almost_equal"):
        original = getattr(np.testing, name)
        # A conftest.py may have imported it by name.
        for module in [own for own in list(sys.modules.values()) if getattr(own, "__dict__", {}).get(name) is original]:
            replace(undo, module, name, on_numpy)
    replace(undo, np, "allclose", on_numpy)
    replace(undo, TensorLikePair, "_compare_values", on_close)
    replace(undo, NumberPair, "__init__", on_numbers)
    # `Function.apply` ends in this one. It may itself be in a variable already.
    replace(undo, _SingleLevelFunction, "apply", on_forward)
    replace(undo, BackwardCFunction, "apply", on_backward)


@contextlib.contextmanager
def watching(watcher: Watcher, test: Any) -> Iterator[None]:
    with ExitStack() as undo:
        replace(undo, torch.Tensor, "item", on_item)
        replace(undo, torch.Tensor, "__new__", on_new)
        for name in ("numpy", "tolist"):
            replace(undo, torch.Tensor, name, on_escape)
        if (triton := sys.modules.get("triton.runtime.jit")) is not None:
            replace(undo, triton.KernelInterface, "__getitem__", on_launch)
        if isinstance(test, FunctionType):
            with watcher.recorder.noting():
                undo.enter_context(rewriting.hooked(test, on_call))
        WATCHERS.append(watcher)
        undo.callback(WATCHERS.pop)
        with watcher.recorder:
            yield
