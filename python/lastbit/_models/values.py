"""The tensors of a recorded call. They lie on disk, so memory does not grow with a model's depth."""

from __future__ import annotations

import copy
import dataclasses
import enum
import math
import sys
import weakref
import zlib
from collections import UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from lastbit import _adapters
from lastbit._adapters import torch_adapter
from lastbit._models.rows import Rows
from lastbit._models.subclasses import is_wrapper, unwrapped
from lastbit._native import Tensor

# Joins an object, such as a cache, to its attributes in a tensor's name. Plain containers are joined by dots.
INSIDE = "/"

# No score survives the addition of this, so a tensor that holds it is a mask.
MASKED = -9e3

# Elements that `distance` widens at a time.
PIECE = 1 << 20


class Laid(NamedTuple):
    """Where a tensor in the original's layout comes from: the port's, one for each of its steps."""

    rows: Rows
    steps: tuple[Stored, ...]


@dataclass(eq=False)
class Stored:
    """One tensor at one moment. A tensor that is passed along unchanged stays the same `Stored`."""

    dtype: torch.dtype | None
    shape: tuple[int, ...]
    # Gives a private copy on the CPU. Without a dtype, which is for tensors that are not judged, the tensor itself.
    load: Callable[[], Any]
    device: str = "cpu"
    requires_grad: bool = False
    # It comes from a parameter or a float input, unlike a mask or a table of positions.
    is_activation: bool = False
    # Of the memory that held it during the run.
    addresses: set[int] = field(default_factory=set)
    # For a tensor that the port has only in another layout, or only as two terms of a sum.
    laid: Laid | None = None
    terms: tuple[Stored, ...] = ()

    @property
    def is_derived(self) -> bool:
        return bool(self.laid or self.terms)

    @property
    def rows(self) -> Rows | None:
        return self.terms[0].rows if self.terms else self.laid and self.laid.rows

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.is_floating_point


def is_state(value: Any) -> bool:
    """Whether it is an object that a call may fill with tensors, such as a cache."""
    kind = type(value)
    if callable(value) or isinstance(value, enum.Enum) or not getattr(value, "__dict__", None):
        return False
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names and kind is not SimpleNamespace
    return not (is_standard or any(base.__name__.endswith("Config") for base in kind.__mro__))


def mapped(
    value: Any, convert: Callable[[str, Any], Any], name: str = "", states: bool = True, outer: tuple[Any, ...] = ()
) -> Any:
    """A copy of a structure with `convert(name, tensor)` for each tensor. Without `states`, caches stay themselves."""
    if value is None or isinstance(value, (int, float, str, torch.dtype, torch.device)):
        return value
    if isinstance(value, (Stored, torch.Tensor)) or _adapters.framework_of(value) == "paddle":
        return convert(name, value)
    if any(value is known for known in outer):
        return value

    def part(key: Any, item: Any, joint: str = ".") -> Any:
        return mapped(item, convert, f"{name}{joint}{key}" if name else str(key), states, (*outer, value))

    if isinstance(value, (tuple, list)):
        items = [part(nth, item) for nth, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapping: Any = copy.copy(value) if isinstance(value, (dict, UserDict)) else {}
        for key, item in list(value.items()):
            mapping[key] = part(key, item)
        return mapping
    is_record = isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value)
    if not is_state(value) or not (states or is_record):
        return value
    twin = copy.copy(value)
    vars(twin).update({key: part(key, item, "." if is_record else INSIDE) for key, item in vars(value).items()})
    return twin


def found(value: Any, name: str = "") -> dict[str, Any]:
    """Each tensor in a structure, by name."""
    tensors: dict[str, Any] = {}
    mapped(value, tensors.setdefault, name)
    return tensors


def viewed(tensor: Tensor) -> torch.Tensor:
    return torch_adapter.from_native(tensor, "cpu")


def on_host(tensor: Any) -> torch.Tensor:
    """Either framework's tensor as one of PyTorch on the CPU, which may share its memory."""
    return unwrapped(tensor).detach().cpu() if isinstance(tensor, torch.Tensor) else viewed(_adapters.to_native(tensor))


def address(tensor: Any) -> int:
    """What the views of a tensor have in common. 0 for a tensor without plain memory."""
    is_plain = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not is_wrapper(tensor)
    return int(tensor.untyped_storage()._cdata) if is_plain else 0


class Store:
    """Keeps tensors in a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.count = folder, 0
        self.known: dict[int, tuple[weakref.ref[Any], int, int | None, Stored]] = {}

    def put(self, name: str, tensor: Any) -> Stored:
        # A raw pointer's write is not counted as a version. A cache is too large to read at every call.
        stored = self.earlier(tensor, check_values=INSIDE not in name)
        if stored is None:
            stored = self.written(tensor)
            self.remember(tensor, stored)
        return stored

    def earlier(self, tensor: Any, check_values: bool) -> Stored | None:
        if id(tensor) not in self.known:
            return None
        reference, version, digest, stored = self.known[id(tensor)]
        is_same = reference() is tensor and version == version_of(tensor)
        return stored if is_same and (not check_values or digest == digest_of(tensor, stored)) else None

    def remember(self, tensor: Any, stored: Stored) -> None:
        stored.addresses.add(address(tensor))
        self.known[id(tensor)] = (weakref.ref(tensor), version_of(tensor), digest_of(tensor, stored), stored)

    def written(self, tensor: Any) -> Stored:
        try:
            native = _adapters.to_native(unwrapped(tensor))
        except (TypeError, ValueError, RuntimeError):
            return Stored(None, (), lambda: tensor)
        adapter, self.count = _adapters.adapter_of(tensor), self.count + 1
        path, dtype, shape, strides = (
            self.folder / str(self.count),
            getattr(torch, native.dtype),
            native.shape,
            native.strides,
        )
        np.asarray(native).tofile(path)
        size = path.stat().st_size // native.itemsize

        def load() -> torch.Tensor:
            if 0 in shape:
                return torch.empty(shape, dtype=dtype)
            return torch.from_file(str(path), shared=False, size=size, dtype=dtype).as_strided(shape, strides)

        return Stored(dtype, shape, load, adapter.device(tensor), adapter.is_marked(tensor))


def version_of(tensor: Any) -> int:
    is_counted = not (isinstance(tensor, torch.Tensor) and tensor.is_inference())
    return _adapters.adapter_of(tensor).version(tensor) if is_counted else 0


def digest_of(tensor: Any, stored: Stored) -> int | None:
    if stored.dtype is None or is_wrapper(tensor):
        return None
    return zlib.crc32(np.asarray(_adapters.to_native(tensor)).data)


def saturated(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The tensor in another dtype, where what is finite stays finite."""
    cast = tensor.to(dtype)
    if dtype == tensor.dtype or not (dtype.is_floating_point and tensor.is_floating_point()) or dtype.itemsize == 1:
        return cast
    largest = torch.finfo(dtype).max
    return torch.where(tensor.isfinite(), cast.clamp(-largest, largest), cast)


def is_mask(tensor: torch.Tensor) -> bool:
    if tensor.dtype == torch.bool or not tensor.is_floating_point() or tensor.numel() == 0:
        return tensor.dtype == torch.bool
    values = tensor.float()
    return bool(values.min() <= MASKED and ((values <= MASKED) | (values == 0)).all())


def is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether the values are equal, NaN included."""
    if first.shape != second.shape:
        return False
    if first.dtype != second.dtype or first.element_size() == 1:
        first, second = first.double(), second.double()
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def distance(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference over the norm of `expected`. Infinite where only one is not finite."""
    if is_same(actual, expected):
        return 0.0
    if actual.shape != expected.shape:
        return math.inf
    error = size = 0.0
    for ours, theirs in zip(actual.reshape(-1).split(PIECE), expected.reshape(-1).split(PIECE), strict=True):
        ours, theirs = ours.double(), theirs.double()
        agree = (ours == theirs) | (ours.isnan() & theirs.isnan())
        error += float((ours - theirs).masked_fill(agree, 0).square().sum())
        size += float(theirs.masked_fill(agree & ~(theirs.abs() < -MASKED), 0).nan_to_num(0, 0, 0).square().sum())
    return math.sqrt(error / (size or error or 1)) if math.isfinite(error) else math.inf


def broken_elements(actual: torch.Tensor, expected: torch.Tensor) -> int:
    """How many elements are NaN or infinite where the expected ones are ordinary numbers."""
    if not actual.is_floating_point() or actual.shape != expected.shape:
        return 0
    actual, expected = (x.float() if x.element_size() == 1 else x for x in (actual, expected))
    if bool(actual.isfinite().all()):
        return 0
    is_masked = (actual == -math.inf) & (expected <= torch.finfo(expected.dtype).min / 2)
    return int((~actual.isfinite() & expected.isfinite() & ~is_masked).sum())
