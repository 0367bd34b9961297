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

from lastbit._call.autotuning import replaced, run_untuned
from lastbit._call.patches import Patches, patch_methods, patched
from lastbit._triton import gpus
from lastbit._triton.arguments import tensors_in
from lastbit._triton.state import INDUCTOR, STATE, Log

Run = Callable[..., Any]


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
    if not (hasattr(tuner.fn, "__getitem__") and is_for_cpu(args, keywords)):
        return usual(tuner, *args, **keywords)
    # The numbers of warps and stages change no emulated result.
    distinct = list({repr(config.kwargs): config for config in reversed(tuner.configs)}.values())
    distinct.sort(key=tuner.configs.index)
    log = STATE.log or Log()
    wanted = distinct[min(log.variant.configuration, len(distinct) - 1)]
    with replaced(tuner, configs=sorted(tuner.configs, key=lambda config: config is not wanted)):
        launched = run_untuned(tuner, usual, *args, **keywords)
    if len(distinct) > 1:
        log.tuners[id(tuner)] = len(distinct), ", ".join(f"{name}={x}" for name, x in tuner.best_config.kwargs.items())
    return launched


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


def patch_triton(undo: contextlib.ExitStack) -> None:
    kernels = [(JITFunction, "run", run_compiled), (InterpretedFunction, "run", run_interpreted)]
    patch_methods(undo, [*kernels, (Autotuner, "run", run_tuner)])
    if driver._active is None and not has_driver():
        undo.enter_context(patched(driver, "_active", gpus.DRIVER))


def patch_inductor(undo: contextlib.ExitStack) -> None:
    tuner = importlib.import_module(INDUCTOR).CachingAutotuner
    patch_methods(undo, [(tuner, "run", run_inductors), (tuner, "precompile", precompile_inductors)])
    # It would warn that there is no driver for the CPU.
    undo.enter_context(patched(sys.modules[INDUCTOR].triton_helpers, "set_driver_to_cpu", lambda: None))


TRITONS, INDUCTORS = Patches(patch_triton), Patches(patch_inductor)


@contextlib.contextmanager
def installed(is_asked_for: bool) -> Iterator[None]:
    """Where Triton has a backend for the CPU, that is the kernel under test, unless emulation is asked for."""
    if "cpu" in backends and not is_asked_for:
        yield
        return
    config = sys.modules.get("torch._inductor.config")
    has_inductor = INDUCTOR in sys.modules or getattr(config, "cpu_backend", None) == "triton"
    with TRITONS, INDUCTORS if has_inductor else contextlib.nullcontext():
        yield
