"""Decides for each call that a test makes whether it goes on the tape."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType
from typing import Any, cast

import numpy as np
import torch

from lastbit._audit import readings, rewriting
from lastbit._audit.assertions import WATCHERS, Watcher
from lastbit._audit.calls import recorded
from lastbit._audit.tape import Site

# A call into these is no kernel's.
UNRECORDED_PACKAGES = frozenset({*sys.stdlib_module_names, "torch", "numpy", "pytest", "_pytest"})
# These trace the test's code or call it many times, and make assertions of their own.
UNRECORDED = (
    "lastbit",
    *(f"torch.{name}" for name in ("autograd.gradcheck", "jit", "export", "onnx", "fx", "library", "_dynamo")),
    "torch.testing._internal.optests",
)
# What `torch.compile` notes on the function that it returns.
COMPILED = "_torchdynamo_orig_callable"
# With a reading, these give a reading.
NUMERIC = frozenset(map(id, (float, math.sqrt, math.log, math.log10, math.fabs)))


@functools.cache
def is_plumbing(module: str) -> bool:
    return module.partition(".")[0] in UNRECORDED_PACKAGES and not module.startswith(UNRECORDED)


def module_of(function: Any) -> str:
    """A method belongs to the module of its object's class, unless it is written in Python."""
    if type(function) not in (FunctionType, MethodType, BuiltinFunctionType):
        return str(type(function).__module__)
    return str(function.__module__ or type(getattr(function, "__self__", None)).__module__)


def takes_readings(function: Any, watcher: Watcher) -> bool:
    """Other code gets plain numbers, since it may look at their types."""
    path = getattr(getattr(function, "__code__", None), "co_filename", "")
    is_builtin = any(function is own for own in (abs, max, min))
    return is_builtin or watcher.owns(path) or module_of(function).startswith(("unittest.case", "pytest", "_pytest"))


def is_layer(function: Any) -> bool:
    is_forward = type(function) is MethodType and function.__name__ == "forward"
    return isinstance(function.__self__ if is_forward else function, torch.nn.Module)


def on_call(function: Any, /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """What a test's `function(*args, **kwargs)` becomes. Most calls get no frame of lastbit's around them."""
    if not callable(function):
        return function  # type: ignore[no-any-return]
    run = functools.partial(function, *args, **kwargs)
    if not WATCHERS:
        return run
    # This takes a partial function apart.
    function, args, kwargs, watcher = run.func, run.args, run.keywords, WATCHERS[-1]
    if id(function) in NUMERIC and len(args) == 1 and not kwargs:
        if isinstance(args[0], readings.Reading):
            return functools.partial(readings.applied, function, args[0])
        if function is float and type(args[0]) is torch.Tensor:
            return functools.partial(watcher.follow, args[0], run(), sys._getframe(1))
    has_readings = any(isinstance(x, readings.Reading) for x in (*args, *kwargs.values()))
    if has_readings and not takes_readings(function, watcher):
        plain = {name: readings.plain(x) for name, x in kwargs.items()}
        run = functools.partial(function, *map(readings.plain, args), **plain)
    module, is_compiled = module_of(function), type(function) is FunctionType and COMPILED in vars(function)
    if not (is_compiled or is_layer(function)):
        if is_plumbing(module) or (type(function) is MethodType and isinstance(function.__self__, torch.Tensor)):
            return run
        if module.startswith(UNRECORDED) and type(function) in (FunctionType, MethodType):
            return functools.partial(unrecorded_call, watcher, run)
    return as_recorded(watcher, run, sys._getframe(1)) if watcher.recorder.is_on else run


def as_recorded(watcher: Watcher, run: functools.partial[Any], frame: FrameType) -> Callable[[], Any]:
    function, args, kwargs = run.func, run.args, run.keywords
    owner, inner = (function.__self__, function.__func__) if type(function) is MethodType else (None, function)
    if isinstance(function, type) or isinstance(owner, type):
        return run
    fields: dict[str, Any] = {"site": Site(frame.f_code.co_filename, frame.f_lineno)}
    is_python = type(inner) is FunctionType and not is_layer(function)
    if is_python and watcher.owns(inner.__code__.co_filename):
        with watcher.recorder.noting():
            hooked = rewriting.hooked_copy(cast(FunctionType, inner), on_call)
            run = functools.partial(hooked if owner is None else MethodType(hooked, owner), *args, **kwargs)
    elif owner is not None and not is_layer(function):
        fields["obstacle"] = f"{type(owner).__name__}.{function.__name__} may change its object"
    run = functools.partial(recorded, watcher.recorder, function, (args, kwargs), run, **fields)
    may_measure = is_python and sum(isinstance(x, (torch.Tensor, np.ndarray)) for x in args) == 2
    return functools.partial(measuring, watcher, function, (args, kwargs), run) if may_measure else run


def measuring(watcher: Watcher, function: Any, arguments: Any, run: Callable[[], Any]) -> Any:
    """A function of two tensors may be a helper that compares them outside PyTorch."""
    __tracebackhide__ = True
    tape, seen = watcher.recorder.tape, watcher.noticed
    reads, launches, result = len(tape.reads), tape.launches, run()
    has_left = len(tape.reads) > reads or any(isinstance(x, np.ndarray) for x in arguments[0])
    if not has_left or seen != watcher.noticed or launches != tape.launches or isinstance(result, readings.Reading):
        return result
    return watcher.follow_helper(function, arguments, result, sys._getframe(1))


def unrecorded_call(watcher: Watcher, run: Callable[[], Any]) -> Any:
    __tracebackhide__ = True
    with watcher.recorder.paused():
        return run()
