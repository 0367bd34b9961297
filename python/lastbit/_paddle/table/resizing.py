"""Padding, interpolation, sampling and pixel shuffles."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from lastbit._paddle.row import Function, Row, channels_first, listed, require, under
from lastbit._paddle.table.windows import adaptive_avg_pool, per_axis
from lastbit._paddle.values import between, numbers, within


def pad(x: Any, pad: Any, mode: str, value: Any, data_format: str | None, pad_from_left_axis: bool = True) -> Any:
    require(x.is_floating_point() or value % 1 == 0, "a fraction in an integer tensor")
    if len(pad) == 2 * (x.ndim - 2):
        return channels_first(lambda x: F.pad(x, pad, mode, value if mode == "constant" else None), x, data_format)
    require(mode == "constant", "this number of paddings")
    if len(pad) == 2 * x.ndim and pad_from_left_axis:
        pad = [side for axis in reversed(range(x.ndim)) for side in pad[2 * axis : 2 * axis + 2]]
    return F.pad(x, pad, value=value)


def from_corner(x: Any, axis: int, size: int, ratio: float) -> Any:
    """Linear interpolation with `align_mode=1`: output `i` lies at input `i * ratio`."""
    lower = np.minimum(np.arange(size) * ratio, x.shape[axis] - 1).astype(np.int64)
    upper = np.minimum(lower + 1, x.shape[axis] - 1)
    wide = torch.promote_types(x.dtype, torch.float32)
    share = (torch.arange(size, dtype=wide) * ratio - torch.as_tensor(lower)).reshape(-1, *[1] * (x.ndim - axis - 1))
    below, above = (x.index_select(axis, torch.as_tensor(places)) for places in (lower, upper))
    return (below * (1 - share) + above * share).to(x.dtype)


def nearest(x: Any, axis: int, size: int, ratio: float) -> Any:
    places = np.floor(np.arange(size) * ratio + 1e-9)
    in_float32 = np.floor(np.arange(size, dtype=np.float32) * np.float32(ratio))
    in_float64 = np.floor(np.arange(size) * ratio)
    require((places == in_float32).all() and (places == in_float64).all(), "a pixel that rounding decides")
    return x.index_select(axis, torch.as_tensor(np.minimum(places, x.shape[axis] - 1).astype(np.int64)))


def resize(x: Any, size: Any, scale_factor: Any, mode: str, align_corners: bool, align_mode: int) -> Any:
    rank, given = x.ndim - 2, x.shape[2:]
    scales = None if scale_factor is None else [float(scale) for scale in per_axis(scale_factor, rank)]
    if scales is None:
        sizes = per_axis(size, rank)
        ratios = [old / new for old, new in zip(given, sizes, strict=True)]
    else:
        sizes = [math.floor(old * scale) for old, scale in zip(given, scales, strict=True)]
        ratios = [1 / scale for scale in scales]
        keeps_size = any(old == new and scale != 1 for old, new, scale in zip(given, sizes, scales, strict=True))
        require(align_corners or not keeps_size, "a scale_factor too near 1 to change the size")
    if mode == "area":
        return adaptive_avg_pool(x, sizes)
    if mode == "nearest" or (mode.endswith("linear") and align_mode == 1 and not align_corners):
        for axis, (new, ratio) in enumerate(zip(sizes, ratios, strict=True), 2):
            x = (nearest if mode == "nearest" else from_corner)(x, axis, new, ratio)
        return x
    return F.interpolate(x, None if scales else sizes, scales, mode, align_corners)


def interpolate(
    x: Any, size: Any, scale_factor: Any, mode: str, align_corners: bool, align_mode: int, data_format: str | None
) -> Any:
    require(x.is_floating_point(), "an integer tensor")
    return channels_first(
        lambda x: resize(x, size, scale_factor, mode.lower(), align_corners, align_mode), x, data_format
    )


def shuffle(function: Function, x: Any, factor: int, data_format: str) -> Any:
    return channels_first(lambda x: function(x, factor), x, data_format)


def unshuffled(x: Any, factor: int) -> Any:
    """PyTorch's own leaves an empty tensor in its old shape."""
    batch, channels, height, width = x.shape
    blocks = x.reshape(batch, channels, height // factor, factor, width // factor, factor)
    return blocks.permute(0, 1, 3, 5, 2, 4).flatten(1, 3)


def factors(value: Any, call: Any) -> None:
    if getattr(value, "size", None) == 1:
        value.stand_for(2)
    else:
        numbers(lambda _, count: listed(2, count))(value, call)


INTERPOLATE = Row(interpolate, size=between(2, 24), scale_factor=factors)

ROWS = under(
    "nn.functional",
    {
        "pad": Row(pad, pad=between(0, 2)),
        "zeropad2d": Row(
            lambda x, padding, data_format: pad(x, padding, "constant", 0, data_format), padding=between(0, 2)
        ),
        "interpolate": INTERPOLATE,
        "upsample": INTERPOLATE,
        "grid_sample": Row(
            lambda x, grid, mode, padding_mode, align_corners: F.grid_sample(
                x, grid, mode, padding_mode, align_corners
            ),
            grid=within(-1.5, 1.5),
        ),
        "affine_grid": Row(
            lambda theta, out_shape, align_corners: F.affine_grid(theta, list(out_shape), align_corners),
            out_shape=numbers(lambda call, count: [call.theta.shape[0], *range(2, count + 1)]),
        ),
        "pixel_shuffle": Row(
            lambda x, upscale_factor, data_format: shuffle(F.pixel_shuffle, x, upscale_factor, data_format)
        ),
        "pixel_unshuffle": Row(
            lambda x, downscale_factor, data_format: shuffle(unshuffled, x, downscale_factor, data_format)
        ),
        "channel_shuffle": Row(lambda x, groups, data_format: shuffle(F.channel_shuffle, x, groups, data_format)),
    },
)
