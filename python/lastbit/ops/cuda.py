"""The CUDA kernels. The operators use them by themselves for CUDA tensors; this is for checking them."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from lastbit._native import ops as _kernels

__all__ = ["compile", "host_build", "require"]

on_host: ContextVar[bool] = ContextVar("lastbit.ops.cuda.host_build", default=False)


def require(device: int = 0) -> None:
    """Raises a `RuntimeError` that says why, unless the machine has this GPU."""
    _kernels.require_gpu(device)


def compile(dtype: str, capability: int, wide_index: bool = False) -> bytes:
    """A cubin with every kernel for a dtype and a compute capability such as 80. It needs NVRTC, but no GPU."""
    load_nvrtc()
    return _kernels.compile_cuda(dtype, capability, wide_index)


@contextmanager
def host_build() -> Iterator[None]:
    """Sends CPU tensors to the CUDA kernels, built for the host by the C++ compiler (`CXX`, or `c++`). It is slow."""
    token = on_host.set(True)
    try:
        yield
    finally:
        on_host.reset(token)


@functools.cache
def load_nvrtc() -> None:
    """Loads NVRTC from NVIDIA's wheel, if there is one: the system's loader does not look in site-packages."""
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or ():
        # NVRTC opens its builtins by name, so they must be loaded too.
        for pattern in ("*/lib/libnvrtc-builtins.so.*", "*/lib/libnvrtc.so.*"):
            for library in Path(folder).glob(pattern):
                with suppress(OSError):
                    ctypes.CDLL(str(library))
