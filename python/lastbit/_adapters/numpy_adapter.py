"""NumPy arrays, with `ml_dtypes` for bfloat16 and float8, and whatever speaks DLPack."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from lastbit._adapters import Forward
from lastbit._native import Tensor


def to_native(tensor: Any, dtype: str | None = None) -> Tensor:
    """`dtype` names the real type of an array that only carries its bits."""
    is_foreign = hasattr(tensor, "__dlpack__") and not hasattr(tensor, "__array__")
    array = np.from_dlpack(tensor) if is_foreign else np.asarray(tensor)
    if not array.dtype.isnative or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    strides = [stride // array.itemsize for stride in array.strides]
    if array.flags.c_contiguous:
        elements = array.reshape(-1)
    else:
        reach = 1 + sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True))
        elements = as_strided(array.view(f"u{array.itemsize}"), (reach,), (array.itemsize,))
    return Tensor(np.ascontiguousarray(elements).view(np.uint8), dtype or array.dtype.name, array.shape, strides)


def from_native(tensor: Tensor, device: str = "cpu", carrier: str | None = None) -> Any:
    """With `carrier`, the bits come in an array of that dtype."""
    name = carrier or tensor.dtype
    dtype = np.dtype(getattr(importlib.import_module("ml_dtypes"), name) if name.startswith(("bf", "float8")) else name)
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    return np.ndarray(tensor.shape, dtype, np.array(tensor), strides=[s * dtype.itemsize for s in tensor.strides])


def device(tensor: Any) -> str:
    return "cpu"


def run(forward: Forward) -> list[Any]:
    with np.errstate(all="ignore"):
        return forward()


def differentiate(
    forward: Forward, leaves: Sequence[Any], upstream: Sequence[Any] | None
) -> tuple[list[Any], list[Any]]:
    raise TypeError("NumPy has no gradients: use PyTorch or Paddle tensors, or judge the backward kernel by itself")


def tracked(leaf: Any) -> Any:
    return leaf
