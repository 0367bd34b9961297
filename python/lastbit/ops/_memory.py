"""Tells the kernels where a tensor's memory is, and allocates their results in the caller's kind."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lastbit._adapters import framework_of
from lastbit.ops import cuda


class Description(NamedTuple):
    dtype: str
    shape: Sequence[int]
    strides: Sequence[int]
    address: int
    stream: tuple[int, int] | None
    """The CUDA device and the handle of its current stream."""
    host_build: bool
    owner: Any
    """Keeps the memory alive."""


class _NumPy:
    @staticmethod
    def describe(array: Any, writing: bool) -> Description:
        if not array.dtype.isnative or any(stride % (array.itemsize or 1) for stride in array.strides):
            if writing:
                raise ValueError(f"out needs native byte order and whole strides, not {array.dtype}, {array.strides}")
            array = array.astype(array.dtype.newbyteorder("="))
        if writing and not array.flags.writeable:
            raise ValueError("out is read-only")
        strides = [stride // (array.itemsize or 1) for stride in array.strides]
        return Description(array.dtype.name, array.shape, strides, array.ctypes.data, None, cuda.on_host.get(), array)

    @staticmethod
    def empty(like: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
        slowest_first, back = _order(strides)
        return np.empty([shape[axis] for axis in slowest_first], like.dtype.newbyteorder("=")).transpose(back)


class _Torch:
    @staticmethod
    def describe(tensor: Any, writing: bool) -> Description:
        torch = sys.modules["torch"]
        if tensor.layout != torch.strided or not (tensor.is_cpu or tensor.is_cuda):
            raise ValueError(f"the kernels take strided CPU or CUDA tensors, not {tensor.layout} on {tensor.device}")
        if tensor.is_neg():
            if writing:
                raise ValueError("out is a negated view")
            tensor = tensor.resolve_neg()
        if writing:
            torch.autograd.graph.increment_version(tensor)
        stream = None
        if tensor.is_cuda:
            cuda.load_nvrtc()
            stream = tensor.device.index, torch.cuda.current_stream(tensor.device).cuda_stream
        dtype = str(tensor.dtype).removeprefix("torch.")
        return Description(dtype, tensor.shape, tensor.stride(), tensor.data_ptr(), stream, cuda.on_host.get(), tensor)

    @staticmethod
    def empty(like: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
        return like.new_empty_strided(shape, strides)


class _Paddle:
    @staticmethod
    def describe(tensor: Any, writing: bool) -> Description:
        place, stream = tensor.place, None
        if place.is_gpu_place():
            cuda.load_nvrtc()
            current = sys.modules["paddle"].device.current_stream(f"gpu:{place.gpu_device_id()}")
            stream = place.gpu_device_id(), current.stream_base.cuda_stream
        elif not place.is_cpu_place():
            raise ValueError(f"the kernels take CPU or CUDA tensors, not one on {place}")
        dtype = str(tensor.dtype).removeprefix("paddle.")
        address = 0 if 0 in tensor.shape else tensor.data_ptr()
        return Description(dtype, tensor.shape, tensor.strides, address, stream, cuda.on_host.get(), tensor)

    @staticmethod
    def empty(like: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
        slowest_first, back = _order(strides)
        dense = sys.modules["paddle"].empty([shape[axis] for axis in slowest_first], like.dtype, device=like.place)
        return dense if back == sorted(back) else dense.transpose(back)


_Framework = type[_NumPy | _Torch | _Paddle]


def _order(strides: Sequence[int]) -> tuple[list[int], list[int]]:
    """The axes from the slowest to the fastest, and the permutation that undoes that."""
    slowest_first = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    return slowest_first, [slowest_first.index(axis) for axis in range(len(strides))]


def _view(tensor: Any) -> tuple[_Framework, Any]:
    """The tensor, or a view of its memory, in one of the three frameworks."""
    match framework_of(tensor):
        case "torch":
            return _Torch, tensor
        case "paddle":
            return _Paddle, tensor
        case None:
            raise TypeError(f"expected a PyTorch, Paddle, NumPy or DLPack tensor, not {type(tensor).__name__}")
    if isinstance(tensor, np.ndarray):
        return _NumPy, tensor
    try:
        return _NumPy, np.from_dlpack(tensor)
    except (BufferError, RuntimeError):
        # NumPy imports neither bfloat16 nor device memory.
        if importlib.util.find_spec("torch") is None:
            raise
        return _Torch, importlib.import_module("torch").from_dlpack(tensor)


def describe(tensor: Any, writing: bool = False) -> Description:
    framework, view = _view(tensor)
    return framework.describe(view, writing)


def describe_optional(tensor: Any) -> Description | None:
    return None if tensor is None else describe(tensor)


def needs_autograd(operator: str, out: Any, x: Any, *others: Any) -> bool:
    if framework_of(x) != "torch" or not sys.modules["torch"].is_grad_enabled():
        return False
    needed = any(getattr(tensor, "requires_grad", False) for tensor in (x, out, *others))
    if needed and out is not None:
        raise ValueError(f"{operator}: out= cannot be differentiated, but an argument requires a gradient")
    return needed


class Outputs:
    """The results of one call. The first is `out`, if that is given."""

    def __init__(self, x: Any, out: Any) -> None:
        self._x, self._out = x, out
        self._described: list[Description] = []

    def allocate(self, shape: Sequence[int], strides: Sequence[int]) -> Description:
        if self._out is not None and not self._described:
            self._described.append(describe(self._out, writing=True))
        else:
            framework, view = _view(self._x)
            self._described.append(framework.describe(framework.empty(view, shape, strides), False))
        return self._described[-1]

    def all(self) -> list[Any]:
        results = [described.owner for described in self._described]
        if framework_of(self._x) == "numpy" and not isinstance(self._x, np.ndarray):
            # Only the array API says how to make another library's tensor.
            namespace = getattr(self._x, "__array_namespace__", None)
            results = [namespace().from_dlpack(result) for result in results] if namespace else results
        return results if self._out is None else [self._out, *results[1:]]

    def only(self) -> Any:
        (result,) = self.all()
        return result
