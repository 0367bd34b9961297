"""New tensors."""

from __future__ import annotations

import math
from typing import Any

import torch

from lastbit._paddle.row import Function, Row, dtype_of, listed, require
from lastbit._paddle.values import number


def full(shape: Any, fill_value: Any, dtype: Any) -> Any:
    require(isinstance(fill_value, (int, float)), "this kind of fill_value")
    if dtype is None:
        require(type(fill_value) is not int, "the dtype that an integer fill_value implies")
    kind = dtype_of(dtype, torch.bool if isinstance(fill_value, bool) else torch.float32)
    if kind.is_floating_point or kind.is_complex:
        return torch.full((), fill_value, dtype=torch.float64).to(kind).expand(listed(shape))
    limits = None if kind == torch.bool else torch.iinfo(kind)
    require(limits is None or limits.min <= fill_value <= limits.max, "a fill_value that the dtype cannot hold")
    return torch.full(listed(shape), fill_value, dtype=kind)


def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Any:
    return full(list(x.shape), fill_value, dtype or str(x.dtype).removeprefix("torch."))


def arange(start: Any, end: Any, step: Any, dtype: Any) -> Any:
    start, end = (0, start) if end is None else (start, end)
    require(not any(map(torch.is_tensor, (start, end, step))), "tensors for the bounds")
    is_whole = all(isinstance(value, int) for value in (start, end, step))
    kind = dtype_of(dtype, torch.int64 if is_whole else torch.float32)
    require(kind.is_floating_point or is_whole, "fractions with an integer dtype")
    steps = (end - start) / step
    is_exact = all(value * 1024 % 1 == 0 for value in (start, end, step))
    require(is_exact or abs(steps - round(steps)) > 1e-3, "a length that rounding decides")
    if is_exact or steps <= 0:
        return torch.arange(start, end if steps > 0 else start, step, dtype=kind)
    # Adding up the steps is a right way to do it, and has rounding errors of its own.
    terms = (torch.full([count], value, dtype=kind) for count, value in ((1, start), (math.floor(steps), step)))
    return torch.cat(list(terms)).cumsum(0)


def linspace(start: Any, stop: Any, num: int, dtype: Any) -> Any:
    kind = dtype_of(dtype, torch.float32)
    require(kind.is_floating_point, "an integer dtype")
    # The ends are rounded to the dtype, so their rounding errors are part of the budget.
    first, last = (torch.full((), value, dtype=torch.float64).to(kind) for value in (start, stop))
    return first + torch.arange(num, dtype=kind) * ((last - first) / max(num - 1, 1))


def frequencies(cycles: Function) -> Row:
    return Row(lambda n, d, dtype: cycles(n).to(dtype_of(dtype, torch.float32)) / (n * d))


def eye(num_rows: int, num_columns: int | None, dtype: Any) -> Any:
    return torch.eye(num_rows, num_rows if num_columns is None else num_columns, dtype=dtype_of(dtype))


def vander(x: Any, n: int | None, increasing: bool) -> Any:
    count = len(x) if n is None else n
    require(count > 0 and (x.is_floating_point() or count < 9), "no columns, or powers that overflow")
    powers = torch.stack([x**power for power in range(count)], -1)
    return powers if increasing else powers.flip(-1)


def triangle(function: Function) -> Row:
    return Row(
        lambda row, col, offset, dtype: function(row, row if col is None else col, offset, dtype=dtype_of(dtype))
    )


three = number(lambda _: 3)

ROWS = {
    "full": Row(full, fill_value=three),
    "zeros": Row(lambda shape, dtype: full(shape, 0.0, dtype)),
    "ones": Row(lambda shape, dtype: full(shape, 1.0, dtype)),
    "full_like": Row(full_like, fill_value=three),
    "zeros_like": Row(lambda x, dtype: full_like(x, 0, dtype)),
    "ones_like": Row(lambda x, dtype: full_like(x, 1, dtype)),
    "Tensor.fill_": Row(lambda x, value: full_like(x, value)),
    "Tensor.zero_": Row(lambda x: full_like(x, 0)),
    "arange": Row(arange),
    "linspace": Row(linspace, start=number(lambda _: -1), stop=three, num=number(lambda _: 7)),
    "fft.fftfreq": frequencies(lambda n: (torch.arange(n) + n // 2) % n - n // 2),
    "fft.rfftfreq": frequencies(lambda n: torch.arange(n // 2 + 1)),
    "eye": Row(eye, num_rows=three, num_columns=three),
    "tril_indices": triangle(torch.tril_indices),
    "triu_indices": triangle(torch.triu_indices),
    "vander": Row(vander),
}
