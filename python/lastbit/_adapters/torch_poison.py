"""Fills what `torch.empty` returns, so that memory which a kernel never writes cannot hold a right result.

The two allocating operators get a kernel under a dispatch key that PyTorch leaves unused, and that only the thread
under test turns on. Unlike a dispatch mode, that reaches into custom operators and C++ extensions, and changes neither
the algorithms that PyTorch picks nor what `torch.compile` compiles.
"""

from __future__ import annotations

import contextlib
import functools
import math
from contextlib import AbstractContextManager
from typing import Any

import torch

KEY_NAME = "TESTING_ONLY_GenericMode"
INTERNALS: Any = torch._C
OPERATORS: Any = torch._ops
KEY = INTERNALS._dispatch_key_parse(KEY_NAME)
ONLY_KEY = INTERNALS.DispatchKeySet(KEY)
# NaNs that no arithmetic makes from numbers, so that an emulated kernel's read of them can be told from any other.
MARKED_NANS = {
    torch.float16: 0x7E2D,
    torch.bfloat16: 0x7FDA,
    torch.float32: 0x7FC5A5A5,
    torch.float64: 0x7FF8B4B4A0000000,
}
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def poison_of(dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    # Negated or incremented, this is still no plausible count or index.
    return True if dtype == torch.bool else torch.iinfo(dtype).max - 36


def poison_bits(dtype: torch.dtype) -> int | None:
    """None where the poison is a value that results may have too."""
    return int(poison_of(dtype)) if dtype in (torch.int32, torch.int64) else MARKED_NANS.get(dtype)


def poison(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in MARKED_NANS:
        tensor.detach().view(INTEGERS[tensor.itemsize]).fill_(MARKED_NANS[tensor.dtype])
        return tensor
    # Packed and quantised dtypes cannot be filled.
    with contextlib.suppress(RuntimeError, TypeError):
        tensor.fill_(poison_of(tensor.dtype))
    return tensor


def allocate(op: Any, *args: Any, **kwargs: Any) -> Any:
    with INTERNALS._ExcludeDispatchKeyGuard(ONLY_KEY):
        tensor = op(*args, **kwargs)
        # A compiler that is tracing must not record the fill.
        is_real = tensor.layout == torch.strided and not tensor.is_meta and not INTERNALS._len_torch_dispatch_stack()
        return poison(tensor) if is_real else tensor


@functools.cache
def libraries() -> tuple[torch.library.Library, ...]:
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, KEY_NAME)
    for op in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
        aten.impl(op, functools.partial(allocate, op), KEY_NAME)
    # Higher-order operators, such as `cond`, are dispatched in Python, where that fallback does not reach.
    OPERATORS._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(KEY)
    for higher_order in OPERATORS._higher_order_ops.values():
        higher_order.fallthrough(KEY)
    return others, aten


def poisoning() -> AbstractContextManager[None]:
    libraries()
    guard: AbstractContextManager[None] = INTERNALS._IncludeDispatchKeyGuard(KEY)
    return guard
