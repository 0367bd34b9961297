"""Sends Triton's launches on CPU tensors to the emulator. Triton has no hook for that, so its `run` is replaced."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from triton.backends import backends
from triton.language import core
from triton.runtime import Autotuner, JITFunction, driver
from triton.runtime.interpreter import InterpretedFunction

from lastbit._call.autotuning import run_untuned
from lastbit._call.patches import Patches, patched
from lastbit._triton import gpus
from lastbit._triton.arguments import tensors_in

Run = Callable[..., Any]
INDUCTOR = "torch._inductor.runtime.triton_heuristics"


def launch(*args: Any) -> Any:
    """The emulator is loaded by the first launch, so that nothing else depends on the inside of Triton's front end."""
    __tracebackhide__ = True
    return importlib.import_module("lastbit._triton.launching").launch(*args)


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
    """Once Triton's interpreter has run, the language stays its own, and nothing can be compiled in this process."""
    __tracebackhide__ = True
    if core.is_builtin(core.load):
        return run_compiled(function, usual, *args, grid=grid, warmup=warmup, **keywords)
    for tensor in tensors_in([*args, *keywords.values()]):
        if tensor.dtype == torch.bfloat16 or (tensor.is_floating_point() and tensor.itemsize == 1):
            raise RuntimeError(f"Triton's interpreter gives wrong results in {tensor.dtype}: unset TRITON_INTERPRET")
    return usual(function, *args, grid=grid, warmup=warmup, **keywords)


def run_tuner(tuner: Any, usual: Run, /, *args: Any, **keywords: Any) -> Any:
    __tracebackhide__ = True
    is_emulated = hasattr(tuner.fn, "__getitem__") and is_for_cpu(args, keywords)
    return run_untuned(tuner, usual, *args, **keywords) if is_emulated else usual(tuner, *args, **keywords)


def precompile_inductors(tuner: Any, usual: Run, /, *args: Any, **keywords: Any) -> Any:
    """A kernel for the CPU has no binary to load."""
    return None if tuner.device_props.type == "cpu" else usual(tuner, *args, **keywords)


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


@functools.cache
def has_driver() -> bool:
    return any(backend.driver.is_active() for backend in backends.values())


def patch_methods(undo: contextlib.ExitStack, methods: list[tuple[type, str, Run]]) -> None:
    for owner, name, method in methods:
        undo.enter_context(patched(owner, name, functools.partialmethod(method, getattr(owner, name))))


def patch_triton(undo: contextlib.ExitStack) -> None:
    kernels = [(JITFunction, "run", run_compiled), (InterpretedFunction, "run", run_interpreted)]
    patch_methods(undo, [*kernels, (Autotuner, "run", run_tuner)])
    if driver._active is None and not has_driver():
        undo.enter_context(patched(driver, "_active", gpus.DRIVER))


def patch_inductor(undo: contextlib.ExitStack) -> None:
    tuner = importlib.import_module(INDUCTOR).CachingAutotuner
    patch_methods(undo, [(tuner, "run", run_inductors), (tuner, "precompile", precompile_inductors)])


TRITONS, INDUCTORS = Patches(patch_triton), Patches(patch_inductor)


@contextlib.contextmanager
def installed() -> Iterator[None]:
    config = sys.modules.get("torch._inductor.config")
    with TRITONS, INDUCTORS if getattr(config, "cpu_backend", None) == "triton" else contextlib.nullcontext():
        yield
