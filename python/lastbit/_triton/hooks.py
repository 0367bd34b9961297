"""Sends Triton's launches on CPU tensors to the emulator. Triton has no hook for that, so its `run` is replaced."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from triton.backends import backends
from triton.compiler import CompilationError
from triton.runtime import Autotuner, JITFunction, driver
from triton.runtime.interpreter import InterpretedFunction

from lastbit._call.autotuning import run_untuned
from lastbit._call.patches import Patches, patched
from lastbit._triton import gpus
from lastbit._triton.arguments import tensors_in
from lastbit._triton.launching import launch

Run = Callable[..., Any]


def is_for_cpu(args: Any, keywords: dict[str, Any]) -> bool:
    """A launch without tensors goes to a GPU if there is one."""
    places = [tensor.is_cpu for tensor in tensors_in([*args, *keywords.values()])]
    return all(places) if places else driver._active is gpus.DRIVER


def run_compiled(function: Any, usual: Run, /, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
    __tracebackhide__ = True
    if is_for_cpu(args, keywords):
        return launch(function, args, keywords, grid, warmup)
    return usual(function, *args, grid=grid, warmup=warmup, **keywords)


def run_interpreted(function: Any, usual: Run, /, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> Any:
    """Triton's interpreter gets bfloat16 and fp8 wrong. But it also runs Python that no compiler takes."""
    __tracebackhide__ = True
    with contextlib.suppress(CompilationError):
        return run_compiled(function, usual, *args, grid=grid, warmup=warmup, **keywords)
    return usual(function, *args, grid=grid, warmup=warmup, **keywords)


def run_tuner(tuner: Any, usual: Run, /, *args: Any, **keywords: Any) -> Any:
    __tracebackhide__ = True
    is_emulated = hasattr(tuner.fn, "__getitem__") and is_for_cpu(args, keywords)
    return run_untuned(tuner, usual, *args, **keywords) if is_emulated else usual(tuner, *args, **keywords)


def precompile_inductors(tuner: Any, usual: Run, /, *args: Any, **keywords: Any) -> Any:
    """There is no binary to load. `torch.compile` on a CPU makes Triton kernels only where it is told to."""
    return None if driver._active is gpus.DRIVER else usual(tuner, *args, **keywords)


def run_inductors(tuner: Any, usual: Run, /, *args: Any, stream: Any = None, **keywords: Any) -> Any:
    """Inductor's own launcher takes its grid from the configuration."""
    __tracebackhide__ = True
    if not is_for_cpu(args, keywords):
        return usual(tuner, *args, stream=stream, **keywords)
    heuristics, config, names = sys.modules[INDUCTOR], tuner.configs[0], tuner.fn.arg_names
    extra = tuner.inductor_meta.get("extra_launcher_args", ())
    given = [*(name for name in names if name not in config.kwargs), *extra]
    arguments = dict(zip(given, args, strict=False))
    grid = heuristics.GridExpr.from_meta(tuner.inductor_meta, config).eval_slow(arguments | config.kwargs)
    return launch(tuner.fn, (), {n: x for n, x in arguments.items() if n in names} | config.kwargs, grid, False)


INDUCTOR = "torch._inductor.runtime.triton_heuristics"


@functools.cache
def has_driver() -> bool:
    return any(backend.driver.is_active() for backend in backends.values())


def install(undo: contextlib.ExitStack) -> None:
    methods = [(JITFunction, "run", run_compiled), (InterpretedFunction, "run", run_interpreted)]
    methods.append((Autotuner, "run", run_tuner))
    if inductors := getattr(sys.modules.get(INDUCTOR), "CachingAutotuner", None):
        methods += [(inductors, "run", run_inductors), (inductors, "precompile", precompile_inductors)]
    for owner, name, method in methods:
        undo.enter_context(patched(owner, name, functools.partialmethod(method, getattr(owner, name))))
    if driver._active is None and not has_driver():
        undo.enter_context(patched(driver, "_active", gpus.DRIVER))


HOOKS = Patches(install)
