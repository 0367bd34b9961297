"""Rules for matrix products of quantised factors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from lastbit._adapters.torch_adapter import dtype_name
from lastbit._lowering.table import RULES, rule
from lastbit._lowering.trace import Unsupported, View
from lastbit._native import Term

# How many elements share a scale of a narrow dtype. Such scales lie in tiles of 128 rows and 4 blocks.
SWIZZLED_BLOCKS = {"float8_e8m0fnu": 32, "float8_e4m3fn": 16}
WIDE_BLOCK = 128
# Values of PyTorch's `ScalingType`.
ROWWISE, SQUARE_BLOCKS = 1, 5


def elements(rows: Term, dtype: torch.dtype) -> Term:
    """The values of a factor whose last axis is summed over."""
    if not rows.is_integer:
        return rows
    if dtype_name(dtype) != "float4_e2m1fn_x2":
        return rows.convert(dtype_name(dtype), "float32")
    f, (count, pairs) = rows.builder, rows.shape
    codes = f.map("and", f.map("shift_right", rows.reshape([count, pairs, 1]), f.positions([2]) * 4), 15)
    return codes.reshape([count, 2 * pairs]).decode("e2m1")


def repeated(scales: Term, axis: int, block: int, size: int) -> Term:
    shape = [*scales.shape[: axis + 1], block, *scales.shape[axis + 1 :]]
    spread = scales.reshape([*shape[: axis + 1], 1, *shape[axis + 2 :]]).expand(shape)
    return spread.reshape([*shape[:axis], shape[axis] * block, *shape[axis + 2 :]]).slice(axis, 0, 1, size)


def block_scales(scales: Term, dtype: torch.dtype, rows: int, terms: int) -> Term:
    """A scale for each element of a factor. The scales have its rows first, unless they are swizzled."""
    if block := SWIZZLED_BLOCKS.get(dtype_name(dtype)):
        down, across = math.ceil(rows / 128), math.ceil(terms / block / 4)
        tiles = scales.reshape([down, across, 32, 4, 4]).permute([0, 3, 2, 1, 4]).reshape([128 * down, 4 * across])
        return repeated(tiles.slice(0, 0, 1, rows), 1, block, terms)
    across = math.ceil(terms / WIDE_BLOCK)
    # The scales of square blocks may be padded to a multiple of four along the sum.
    widths = (across, 4 * math.ceil(across / 4))
    if scales.shape not in ((rows, across), *((math.ceil(rows / WIDE_BLOCK), width) for width in widths)):
        raise Unsupported(f"a scaled matrix product has no formula for scales of shape {scales.shape}")
    return repeated(scales if scales.shape[0] == rows else repeated(scales, 0, WIDE_BLOCK, rows), 1, WIDE_BLOCK, terms)


def scaled_product(
    factors: Sequence[Term], scales: Sequence[Sequence[Term]], bias: Term | None, dtypes: Sequence[Any]
) -> Term:
    """`dtypes` has each factor's, and then those of each one's scales. Float32 scales have the summed axis last."""
    sides, outside = [], []
    for nth, (factor, own) in enumerate(zip(factors, scales, strict=True)):
        rows = elements(factor.swap_axes(0, 1) if nth else factor, dtypes[nth])
        for scale, dtype in zip(own, dtypes[2 + nth], strict=True):
            count = math.prod(scale.shape)
            if dtype == torch.float32 and (count == 1 or scale.shape in ((rows.shape[0],), (rows.shape[0], 1))):
                outside.append(scale.reshape([1, count] if nth else [count, 1]))
            else:
                rows = rows * block_scales(scale, dtype, *rows.shape)
        sides.append(rows)
    product = math.prod(outside, start=sides[0] @ sides[1].swap_axes(0, 1))
    return product if bias is None else product + bias


def stored(product: Term, out: View) -> Term:
    return product.quantize(dtype_name(out.dtype), None, False) if out.dtype.itemsize == 1 else product


@rule("_scaled_mm")
def scaled_mm(x: Term, mat2: Term, scale_a: Term, scale_b: Term, bias: Term | None, **given: Any) -> Term:
    if given["scale_result"] is not None and given["out"].dtype.itemsize == 1:
        raise Unsupported("_scaled_mm has no formula with scale_result, which devices apply in different ways")
    own = given["dtypes"]
    dtypes = own["x"], own["mat2"], [own["scale_a"]], [own["scale_b"]]
    if own["scale_b"] == torch.float32 and len(scale_b.shape) == 2:
        scale_b = scale_b.swap_axes(0, 1)
    return stored(scaled_product([x, mat2], [[scale_a], [scale_b]], bias, dtypes), given["out"])


def with_summed_axis_last(scale: Term, recipe: int) -> Term:
    if recipe == ROWWISE:
        return scale.reshape([math.prod(scale.shape), 1])
    return scale.swap_axes(0, 1) if recipe == SQUARE_BLOCKS else scale


@rule("_scaled_mm_v2")
def scaled_mm_v2(
    x: Term, mat2: Term, scale_a: list[Term], scale_b: list[Term], bias: Term | None, **given: Any
) -> Term:
    dtypes = [given["dtypes"][name] for name in ("x", "mat2", "scale_a", "scale_b")]
    scales = [
        list(map(with_summed_axis_last, *side)) for side in ((scale_a, given["recipe_a"]), (scale_b, given["recipe_b"]))
    ]
    return stored(scaled_product([x, mat2], scales, bias, dtypes), given["out"])


RULES["_int_mm"] = lambda x, mat2, **_: x @ mat2
RULES["_weight_int8pack_mm"] = lambda x, mat2, scales, **_: x @ elements(mat2, torch.int8).swap_axes(0, 1) * scales


def int4_places(rows: int, terms: int) -> torch.Tensor:
    """Where PyTorch's packing puts each weight, counted in nibbles.

    That depends on the processor, so the weights' own indices are packed, a digit at a time.
    """
    indices = torch.arange(rows * terms).view(rows, terms)
    sources = torch.zeros(rows * terms, dtype=torch.int64)
    for shift in range(0, (rows * terms).bit_length(), 4):
        packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu((indices >> shift & 15).int(), 1)
        sources |= torch.stack([packed & 15, packed >> 4], -1).flatten().long() << shift
    return sources.argsort().view(rows, terms)


def int4_product(places: Any, x: torch.Tensor, packed: torch.Tensor, group: int, parameters: torch.Tensor) -> Any:
    """`_weight_int4pack_mm_for_cpu`, spelt out."""
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten()[places].view(len(places), -1, group)
    scale, offset = parameters.float().transpose(0, 1).split(1, -1)
    return x.float().mm(((codes.float() - 8) * scale + offset).flatten(1).t()).to(x.dtype)
