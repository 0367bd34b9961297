"""One launch on the CPU."""

from __future__ import annotations

import functools
import linecache
import os
import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import triton

from lastbit._triton import gpus
from lastbit._triton.arguments import Memory, tensors_in
from lastbit._triton.frontend import Compiled, kernel_for
from lastbit._triton.state import STATE, KernelFault, Log, Variant

# CUDA's limits.
MAX_GRID = ((1 << 31) - 1, (1 << 16) - 1, (1 << 16) - 1)
# Compiling takes about as long for each character of the IR as this many element operations do.
WORK_PER_CHARACTER = 1 << 12


class Launched:
    """What a launch or a warm-up returns. Code reads such figures to choose a grid, which changes no result."""

    n_regs, n_spills = 32, 0

    def __init__(self, kernel: Compiled, run: Callable[[Sequence[Any], Any], None]) -> None:
        self.kernel, self.run, self.name = kernel, run, kernel.name
        self.metadata = SimpleNamespace(**vars(kernel.options), shared=1024, name=self.name)

    def _init_handles(self) -> None:
        """Triton loads the binary here."""

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return lambda *args, stream=None: self.run(args, grid)

    @functools.cached_property
    def asm(self) -> Any:
        """The real compiler's output, which needs no GPU."""
        return triton.compile(self.kernel.source, gpus.current().target, vars(self.kernel.options)).asm


def grid_of(grid: Any, arguments: dict[str, Any]) -> tuple[int, ...]:
    sizes = (*map(int, grid(arguments) if callable(grid) else grid), 1, 1)[:3]
    if any(not 0 <= size <= most for size, most in zip(sizes, MAX_GRID, strict=True)):
        raise RuntimeError(f"a GPU refuses the grid {sizes}: its sizes must lie between 0 and {MAX_GRID}")
    return sizes


def with_text(message: str, line: str) -> str:
    path, _, number = line.rpartition(":")
    return f"{message}\n    {linecache.getline(path, int(number)).strip()}".rstrip()


def note_faults(report: dict[str, Any], log: Log) -> None:
    __tracebackhide__ = True
    for kind, line, message in report["faults"]:
        log.faults.setdefault((kind, line), message)
        if kind != "unwritten" and not log.keeps_faults:
            raise KernelFault(kind, os.path.basename(line), with_text(message, line))
        # Many kernels load such memory and then drop it.
        if kind == "unwritten" and report["stores_nan"] and log is not STATE.log:
            path, _, number = line.rpartition(":")
            warnings.warn_explicit(
                f"unwritten: {message}, and the kernel stores NaN", RuntimeWarning, path, int(number)
            )


def execute(kernel: Compiled, kinds: Sequence[Any], arguments: dict[str, Any], grid: Any) -> None:
    __tracebackhide__ = True
    log, place = STATE.log or Log(), (STATE.gpu, grid_of(grid, arguments))
    pairs = list(zip(kinds, arguments.values(), strict=False))
    tensors = [(name, tensor) for name, value in arguments.items() for tensor in tensors_in(value)]

    def run(variant: Variant, twins: Any) -> tuple[dict[str, Any], Memory]:
        with torch._C.DisableTorchFunction():
            memory = Memory(tensors, twins)
            words = [word for kind, value in pairs for word in memory.words(kind, value)]
            return kernel.native.launch(place, words, (memory.storages, memory.find), variant), memory

    exact = None if log.twins is None else run(log.variant, log.twins)[0]
    report, memory = run(log.variant._replace(rounding_at=None), None)
    log.gpu, log.kernels[kernel] = STATE.gpu, None
    log.uses_tf32 |= report["uses_tf32"]
    log.work += report["work"] * (1 if exact is None else 3) + WORK_PER_CHARACTER * kernel.size
    log.scalars |= {value for value in arguments.values() if type(value) is float}
    if exact is not None:
        log.twins.note_launch([tensor for tensor, _ in memory.held], exact["hides_rounding"])
        log.rounding_lines |= dict.fromkeys(exact["rounding_lines"])
        log.overflows |= dict.fromkeys(exact["overflows"])
    elif report["printed"] and (log is not STATE.log or log.is_first):
        print(*report["printed"], sep="\n")
    note_faults(report, log)


def launch(function: Any, args: Sequence[Any], keywords: dict[str, Any], grid: Any, warmup: bool) -> Launched:
    __tracebackhide__ = True
    kernel, arguments, kinds = kernel_for(function, args, keywords, STATE.log.variant.edit if STATE.log else ())
    for hook in function.pre_run_hooks:
        hook(*args, **keywords)
    if not warmup:
        execute(kernel, kinds, arguments, grid)
    return Launched(kernel, lambda own, grid: execute(kernel, kinds, dict(zip(arguments, own, strict=False)), grid))
