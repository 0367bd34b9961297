"""The CUDA kernels. The operators use them by themselves for CUDA tensors; this is for checking them."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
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
    """Prefers the newest NVRTC of NVIDIA's wheels: the system's loader does not look in site-packages."""
    spec = importlib.util.find_spec("nvidia")
    folders = map(Path, (spec and spec.submodule_search_locations) or ())
    libraries = [library for folder in folders for library in folder.glob("*/lib/libnvrtc.so.*")]
    for library in sorted(libraries, key=lambda library: library.name)[-1:]:
        # NVRTC opens its builtins by name, so they must be loaded too.
        for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
        _kernels.prefer_nvrtc(str(library))
