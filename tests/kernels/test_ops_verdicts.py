"""lastbit's own verdict on its default kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import pytest
import torch
from kernel_support import DTYPES, LAYOUTS, randn

import lastbit
from lastbit import _native, ops
from lastbit._adapters import torch_adapter

DRAWS = ("normal", "uniform(0,1)", "shifted", "small", "large", "ones", "ties", "special")

pytestmark = [pytest.mark.parametrize("dtype", DTYPES, ids=str), pytest.mark.parametrize("draw", DRAWS)]


def drawn(draw: str, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    return torch_adapter.from_native(_native.draw(draw, 0, "x", torch_adapter.dtype_name(dtype), shape), "cpu")


def assert_sound(operator: Callable[..., Any], *inputs: Any) -> None:
    result = lastbit.check(operator, operator.__name__, inputs, grad=True)
    assert result.verdict == "sound", ([getattr(each, "shape", each) for each in inputs], result)


def test_p_norm(draw: str, dtype: torch.dtype) -> None:
    x = drawn(draw, dtype, [7, 3, 301])
    for p in (0, 1, 2, math.inf, -math.inf, -2, 0.5, 1.5, 2.3, 3, 20):
        for dim in (0, 2, None):
            assert_sound(ops.p_norm, x, p, dim)


def test_pooling(draw: str, dtype: torch.dtype) -> None:
    for image, size in [((7, 7), (2, 5)), ((3, 4), (8, 9)), ((50, 41), (1, 1)), ((50, 41), (2, 3))]:
        for layout in LAYOUTS:
            assert_sound(
                ops.adaptive_avg_pool2d, drawn(draw, dtype, [2, 5, *image]).contiguous(memory_format=layout), size
            )


def test_group_norm(draw: str, dtype: torch.dtype) -> None:
    for shape, groups in [([2, 6, 9, 11], 3), ([1, 3584, 4, 4], 1), ([3, 4, 1, 2], 4)]:
        for layout in LAYOUTS:
            x = drawn(draw, dtype, shape).contiguous(memory_format=layout)
            assert_sound(ops.group_norm, x, groups, randn(shape[1:2], dtype), randn(shape[1:2], dtype))
            assert_sound(ops.group_norm, x, groups)
