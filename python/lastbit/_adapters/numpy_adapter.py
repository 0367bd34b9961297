"""NumPy arrays, with `ml_dtypes` or `en_dtypes` for narrow floats, and whatever speaks DLPack."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from lastbit._adapters import View, dlpack, named
from lastbit._native import Tensor

NARROWS_INT64 = False


def to_native(tensor: Any, dtype: str | None = None) -> Tensor:
    """`dtype` names the real type of an array that only carries its bits."""
    array = dlpack.readable(tensor)
    if not isinstance(array, np.ndarray):
        return named("torch").to_native(array)
    if not has_whole_strides(array) or any(stride < 0 for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    strides = [stride // array.itemsize for stride in array.strides]
    if array.flags.c_contiguous:
        elements = array.reshape(-1)
    else:
        reach = 1 + sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True))
        elements = as_strided(array.view(f"V{array.itemsize}"), (reach,), (array.itemsize,))
    return Tensor(np.ascontiguousarray(elements).view(np.uint8), dtype or array.dtype.name, array.shape, strides)


def has_whole_strides(array: Any) -> bool:
    return array.dtype.isnative and not any(stride % array.itemsize for stride in array.strides)


def from_native(tensor: Tensor, device: str = "cpu", carrier: str | None = None) -> Any:
    """With `carrier`, the bits come in an array of that dtype."""
    name = carrier or tensor.dtype
    package = "en_dtypes" if name == "hifloat8" else "numpy" if hasattr(np, name) or name == "bool" else "ml_dtypes"
    dtype = np.dtype(name if package == "numpy" else getattr(importlib.import_module(package), name))
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    return np.ndarray(tensor.shape, dtype, np.array(tensor), strides=[s * dtype.itemsize for s in tensor.strides])


def device(tensor: Any) -> str:
    return "cpu"


def root_of(array: Any) -> Any:
    """The array that owns a view's memory."""
    root, base = array, array.base
    while base is not None:
        root = base if isinstance(base, np.ndarray) and base.flags.forc else root
        base = getattr(base, "base", None)
    return root


def lacks_tf32(device: str) -> bool:
    return device.startswith("cpu")


def locate(tensor: Any) -> tuple[Hashable, View] | None:
    array = dlpack.readable(tensor)
    if not isinstance(array, np.ndarray) or array.size == 0 or not has_whole_strides(array):
        return None
    start, size = root_of(array).ctypes.data, array.itemsize
    offset, rest = divmod(array.ctypes.data - start, size)
    view = View(array.shape, tuple(stride // size for stride in array.strides), offset)
    return ((start, rest), view) if view.span().start >= 0 else None


def extent(tensor: Any) -> int:
    array = dlpack.readable(tensor)
    root = root_of(array)
    misalignment = (array.ctypes.data - root.ctypes.data) % array.itemsize
    return int((root.nbytes - misalignment) // array.itemsize) if root.flags.forc else 0


def memory(tensor: Any, span: range) -> Tensor:
    array, place = dlpack.readable(tensor), locate(tensor)
    assert place is not None
    return to_native(view(array, View((len(span),), (1,), span.start - place[1].offset)))


def view(base: Any, view: View) -> Any:
    size = base.itemsize
    first = as_strided(base.view(f"u{size}"), (2,), (view.offset * size,))[1:]
    return as_strided(first, view.shape, [stride * size for stride in view.strides]).view(base.dtype)


def detached(tensor: Any) -> Any:
    return tensor


def packed(tensor: Any) -> Any:
    return np.array(tensor, order="C")


def is_marked(tensor: Any) -> bool:
    return False


def version(tensor: Any) -> int:
    return 0


def running(devices: Sequence[str], as_kernel: bool) -> AbstractContextManager[None]:
    return np.errstate(all="ignore")


def run(forward: Callable[[], Any], autograd: bool) -> Any:
    return forward()


def differentiate(
    forward: Callable[[], list[Any]], leaves: Sequence[Any], upstream: Sequence[Any | None]
) -> tuple[list[Any], list[Any | None]]:
    raise TypeError("NumPy has no gradients: use PyTorch or Paddle tensors, or judge the backward kernel by itself")


def to_parts(tensor: Any) -> Any:
    array = np.asarray(dlpack.readable(tensor))
    return array[..., None].view(array.real.dtype)


def from_parts(parts: Any) -> Any:
    return parts.view(np.result_type(parts.dtype, 1j))[..., 0]


def zeros_like(tensor: Any) -> Any:
    return np.zeros_like(tensor)


def tracked(leaf: Any) -> Any:
    return leaf
