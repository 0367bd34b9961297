"""Convolutions, pooling and other sliding windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from lastbit._paddle.row import Function, Row, channels_first, is_channels_last, listed, require, under, whole
from lastbit._paddle.values import Slot, between, distinct_places, filled, positive, untied

Pairs = list[tuple[int, int]]


def per_axis(value: Any, rank: int) -> list[int]:
    values = listed(value, rank)
    require(len(values) == rank, "a list of another length than the spatial axes")
    return values


def padding_of(padding: Any, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int], layout: str) -> Pairs:
    """What goes before and after each spatial axis, from any of Paddle's ways to say it."""
    rank = len(sizes)
    if isinstance(padding, str):
        is_same = {"SAME": True, "VALID": False}[padding.upper()]
        totals = [
            max((-(-size // stride) - 1) * stride + span - size, 0) * is_same
            for size, span, stride in zip(sizes, spans, strides, strict=True)
        ]
        return [(total // 2, total - total // 2) for total in totals]
    values = listed(padding, rank)
    if isinstance(values[0], (list, tuple)):
        return [(before, after) for before, after in (values[1:-1] if is_channels_last(layout) else values[2:])]
    if len(values) == 2 * rank:
        return list(zip(values[::2], values[1::2], strict=True))
    return [(value, value) for value in per_axis(values, rank)]


def padded(x: Any, pairs: Pairs, value: float = 0) -> Any:
    return F.pad(x, [side for pair in reversed(pairs) for side in pair], value=value)


def with_layout(function: Function) -> Function:
    return lambda x, data_format, *args: channels_first(lambda x: function(x, data_format, *args), x, data_format)


@with_layout
def convolve(x: Any, layout: str, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    rank = x.ndim - 2
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    require(not isinstance(padding, str) or max(dilation) == 1 or padding.upper() != "SAME", "SAME with a dilation")
    pairs = padding_of(padding, x.shape[2:], weight.shape[2:], stride, layout)
    return getattr(F, f"conv{rank}d")(padded(x, pairs), weight, bias, stride, 0, dilation, groups)


@with_layout
def spread(x: Any, layout: str, weight: Any, bias: Any, stride: Any, padding: Any, *rest: Any) -> Any:
    (output_padding, dilation, groups, output_size), rank = rest, x.ndim - 2
    require(not isinstance(padding, str) or padding.upper() != "SAME", "SAME")
    stride, dilation, extra = (per_axis(value, rank) for value in (stride, dilation, output_padding))
    pairs = padding_of(padding, x.shape[2:], weight.shape[2:], stride, layout)
    full = getattr(F, f"conv_transpose{rank}d")(x, weight, None, stride, 0, 0, groups, dilation)
    if output_size is not None:
        require(all(isinstance(size, int) for size in listed(output_size)), "a tensor for output_size")
        wanted = zip(per_axis(output_size, rank), full.shape[2:], pairs, strict=True)
        extra = [size - reach + sum(pair) for size, reach, pair in wanted]
    result = padded(full, [(-before, more - after) for (before, after), more in zip(pairs, extra, strict=True)])
    return result if bias is None else result + bias.reshape(-1, *[1] * rank)


def pooled(
    kind: str, x: Any, layout: str, kernel: Any, stride: Any, padding: Any, ceil_mode: bool, **options: Any
) -> Any:
    rank = x.ndim - 2
    kernel = per_axis(kernel, rank)
    stride = kernel if stride is None else per_axis(stride, rank)
    pairs = padding_of(padding, x.shape[2:], kernel, stride, layout)
    for size, span, step, (before, after) in zip(x.shape[2:], kernel, stride, pairs, strict=True):
        room = size + before + after - span
        last = (math.ceil if ceil_mode else math.floor)(room / step) * step
        require(room >= 0 and before < span and last < size + before, "a window that holds no element")
        require(last <= room or not options.get("count_include_pad"), "exclusive=False on a window beyond the padding")
    pool = getattr(F, f"{kind}_pool{rank}d")
    if all(before == after <= span // 2 for (before, after), span in zip(pairs, kernel, strict=True)):
        return pool(x, kernel, stride, [before for before, _ in pairs], ceil_mode=ceil_mode, **options)
    require(not options.get("return_indices"), "indices with uneven or wide padding")
    result = pool(padded(x, pairs, -math.inf if kind == "max" else 0), kernel, stride, ceil_mode=ceil_mode, **options)
    if kind == "max" or options["count_include_pad"] or options.get("divisor_override"):
        return result
    return result / pool(padded(torch.ones_like(x), pairs), kernel, stride, ceil_mode=ceil_mode)


def avg_pool(
    x: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    exclusive: bool,
    divisor_override: Any = None,
    data_format: str = "NCL",
) -> Any:
    require(divisor_override is None or divisor_override % 1 == 0, "a fractional divisor")
    options = {"divisor_override": int(divisor_override)} if divisor_override else {"count_include_pad": not exclusive}
    options.setdefault("count_include_pad", False)
    settings = (data_format, kernel_size, stride, padding, ceil_mode)
    return channels_first(lambda x: pooled("avg", x, *settings, **options), x, data_format)


def with_mask(result: Any) -> Any:
    return result[0], result[1].int()


def max_pool(
    x: Any, kernel_size: Any, stride: Any, padding: Any, return_mask: bool, ceil_mode: bool, data_format: str = "NCL"
) -> Any:
    settings = (data_format, kernel_size, stride, padding, ceil_mode)
    if return_mask:
        require(not is_channels_last(data_format), "a mask with the channels last")
        return with_mask(pooled("max", x, *settings, return_indices=True))
    return channels_first(lambda x: pooled("max", x, *settings), x, data_format)


def lp_pool(
    x: Any, norm_type: float, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool, data_format: str
) -> Any:
    require(0 < norm_type < math.inf, "this norm_type")
    if x.ndim == 3:
        require(isinstance(padding, int) and not is_channels_last(data_format), "this padding or layout")
        kernel_size, stride = [1, *listed(kernel_size)], stride and [1, *listed(stride)]
        return lp_pool(x.unsqueeze(2), norm_type, kernel_size, stride, [0, padding], ceil_mode, "NCHW").squeeze(2)
    return avg_pool(x**norm_type, kernel_size, stride, padding, ceil_mode, True, 1, data_format) ** (1 / norm_type)


def adaptive_avg_pool(x: Any, output_size: Any, data_format: str | None = None) -> Any:
    pool = getattr(F, f"adaptive_avg_pool{x.ndim - 2}d")
    return channels_first(lambda x: pool(x, per_axis(output_size, x.ndim - 2)), x, data_format)


def adaptive_max_pool(x: Any, output_size: Any, return_mask: bool) -> Any:
    result = getattr(F, f"adaptive_max_pool{x.ndim - 2}d")(x, per_axis(output_size, x.ndim - 2), True)
    return with_mask(result) if return_mask else result[0]


def untied_for_mask(value: Any, call: Any) -> None:
    if call.return_mask:
        untied(value, call)


def max_unpool(
    x: Any, indices: Any, kernel_size: Any, stride: Any, padding: Any, data_format: str, output_size: Any
) -> Any:
    require(not is_channels_last(data_format), "the channels last")
    sizes = unpooled_sizes(x.shape, kernel_size, stride, padding, output_size)
    zeros = x.new_zeros(*x.shape[:2], math.prod(sizes))
    return zeros.scatter(2, whole(indices).flatten(2), x.flatten(2)).unflatten(2, sizes)


def unpooled_sizes(shape: Sequence[int], kernel_size: Any, stride: Any, padding: Any, output_size: Any) -> list[int]:
    rank = len(shape) - 2
    if output_size is not None:
        require(all(isinstance(size, int) for size in listed(output_size)), "a tensor for output_size")
        return list(output_size[-rank:])
    settings = (per_axis(value, rank) for value in (kernel_size, stride or kernel_size, padding))
    return [(size - 1) * step + span - 2 * side for size, span, step, side in zip(shape[2:], *settings, strict=True)]


def unpooled_places(slot: Slot, call: Any) -> Any:
    limit = math.prod(unpooled_sizes(slot.shape, call.kernel_size, call.stride, call.padding, call.output_size))
    planes = [distinct_places(slot, math.prod(slot.shape[2:]), limit) for _ in range(math.prod(slot.shape[:2]))]
    return np.reshape(planes, slot.shape)


def unfold(x: Any, kernel_sizes: Any, strides: Any, paddings: Any, dilations: Any) -> Any:
    return F.unfold(x, kernel_sizes, dilations, tuple(per_axis(paddings, 2)), strides)


def fold(x: Any, output_sizes: Any, kernel_sizes: Any, strides: Any, paddings: Any, dilations: Any) -> Any:
    return F.fold(x, output_sizes, kernel_sizes, dilations, tuple(per_axis(paddings, 2)), strides)


FOR_EVERY_RANK = {
    "conv{}d": Row(
        lambda x, weight, bias, stride, padding, dilation, groups, data_format: convolve(
            x, data_format, weight, bias, stride, padding, dilation, groups
        )
    ),
    "conv{}d_transpose": Row(
        lambda x, weight, bias, stride, padding, output_padding, dilation, groups, output_size, data_format: spread(
            x, data_format, weight, bias, stride, padding, output_padding, dilation, groups, output_size
        )
    ),
    "avg_pool{}d": Row(avg_pool),
    "max_pool{}d": Row(max_pool, x=untied_for_mask),
    "max_unpool{}d": Row(max_unpool, indices=filled(unpooled_places)),
    "adaptive_avg_pool{}d": Row(adaptive_avg_pool, output_size=between(1, 4)),
    "adaptive_max_pool{}d": Row(adaptive_max_pool, x=untied_for_mask),
}

ROWS = under(
    "nn.functional",
    {
        **{name.format(rank): row for name, row in FOR_EVERY_RANK.items() for rank in (1, 2, 3)},
        "lp_pool1d": Row(lp_pool, x=positive),
        "lp_pool2d": Row(lp_pool, x=positive),
        "unfold": Row(unfold),
        "fold": Row(fold),
    },
)
