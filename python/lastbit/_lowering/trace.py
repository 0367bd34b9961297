"""The ATen calls that a function made.

A tensor is recorded as a view of a numbered storage. So views need no rules, and in-place calls and
`as_strided` mean what they mean in PyTorch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lastbit._lowering.eager import EAGER
from lastbit._lowering.higher_order import is_higher_order
from lastbit._lowering.no_dynamo import without_dynamo

ALIASES = frozenset({"_unsafe_view", "lift_fresh", "unsafe_split", "unsafe_split_with_sizes"})
EMPTY = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted")


class Unsupported(Exception):
    """Something that has no formula. The message names it."""


class RandomOperator(Unsupported):
    """An operator that draws random numbers."""


class Interceptor(TorchDispatchMode):
    """Its `__torch_dispatch__` gets ATen calls alone, also from inside `flex_attention`, `cond` and the loops."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()  # type: ignore[no-untyped-call]
        if (own := vars(cls).get("__torch_dispatch__")) is None:
            return

        def dispatch(self: Interceptor, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if is_higher_order(op):
                return self.higher_order(op, args, kwargs or {})
            return own(self, op, types, args, kwargs)

        cls.__torch_dispatch__ = dispatch  # type: ignore[method-assign,assignment]

    def higher_order(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An operator that takes functions and has no plain form. Its steps stay unseen."""
        return op(*args, **kwargs)

    def __enter__(self) -> Any:
        EAGER.__enter__()
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        try:
            super().__exit__(*error)  # type: ignore[no-untyped-call]
        finally:
            EAGER.__exit__()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Skipping imports Dynamo, which takes seconds.
        return False


class View(NamedTuple):
    storage: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    # PyTorch conjugates and negates lazily.
    is_conj: bool = False
    is_neg: bool = False


class Origin(NamedTuple):
    """Where the user's code makes a call, as "file.py:42", and its names there for the call's numbers."""

    source: str | None = None
    names: tuple[tuple[float, str], ...] = ()


NOWHERE = Origin()


class Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: Any
    backward: bool
    origin: Origin = NOWHERE


@dataclass(frozen=True)
class Trace:
    inputs: tuple[View, ...]
    # Weights, closures and integers that do not depend on the inputs: each a whole storage, flat.
    captured: tuple[View, ...]
    calls: tuple[Call, ...]
    outputs: tuple[View, ...]
    # The inputs that it writes to, and those whose values it is specialised on.
    written: frozenset[int]
    pinned: frozenset[int]
    captured_values: list[torch.Tensor] = field(compare=False)
    # The indices of each selection among floats that it is specialised on, by its place among the selections.
    choices: dict[int, torch.Tensor] = field(compare=False)
    # Whether it calls `torch.empty` or a relative.
    allocates: bool = field(compare=False)
    # How many calls refuse some values, up to the last one that other float inputs could give such values.
    range_checks: int = field(compare=False)


def is_whole(dtype: torch.dtype) -> bool:
    """Whether a formula holds its elements as integers. A packed pair of floats is a byte."""
    return not (dtype.is_floating_point or dtype.is_complex) or str(dtype).endswith("_x2")


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill a stretch of memory, each once."""
    span = 1
    for stride, size in sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size != 1):
        if stride != span:
            return 0 in shape
        span *= size
    return True


def each(kind: type | tuple[type, ...], convert: Callable[[Any], Any], value: Any) -> Any:
    """Converts every `kind` in nested sequences, which become tuples."""
    if isinstance(value, (list, tuple)) and not isinstance(value, kind):
        return tuple([item if type(item) is int else each(kind, convert, item) for item in value])
    return convert(value) if isinstance(value, kind) else value


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value if type(item) is not int for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


class Traits(NamedTuple):
    is_view: bool
    is_random: bool
    # The position and name of each argument that it writes to.
    writes: tuple[tuple[int, str], ...]
    # Its result, or the shape of it, is a Python value that depends on its arguments' values.
    reads_values: bool


@functools.cache
def traits(op: Any) -> Traits:
    name, arguments = op.overloadpacket.__name__, enumerate(op._schema.arguments)
    return Traits(
        is_view=op.is_view or torch.Tag.inplace_view in op.tags or name in ALIASES,
        is_random=torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name,
        writes=tuple((nth, a.name) for nth, a in arguments if a.alias_info is not None and a.alias_info.is_write),
        reads_values=bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))
        or name == "_unique",
    )


def shaped(op: Any, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device) -> Any:
    """The call's results with the right shapes, strides and dtypes, and no contents."""
    originals = {}

    def on_meta(tensor: torch.Tensor) -> torch.Tensor:
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(twin)] = (twin, tensor)
        return twin

    def uninitialised(twin: torch.Tensor) -> torch.Tensor:
        if id(twin) in originals:
            return originals[id(twin)][1]
        return torch.empty_strided(twin.shape, twin.stride(), dtype=twin.dtype, device=kwargs.get("device") or device)

    meta_kwargs = {name: "meta" if name == "device" else each(torch.Tensor, on_meta, v) for name, v in kwargs.items()}
    try:
        with without_dynamo():
            result = op(*each(torch.Tensor, on_meta, args), **meta_kwargs)
    except Exception as error:
        raise Unsupported(f"{op} cannot be traced without its values") from error
    results = each(torch.Tensor, uninitialised, result)
    return list(results) if isinstance(result, list) else results
