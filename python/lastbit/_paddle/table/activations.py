"""Activation functions."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional as F

from lastbit._paddle.row import Row, cast, channels_first, require, unary, under
from lastbit._paddle.values import finite


def gelu(x: Any, approximate: Any) -> Any:
    return F.gelu(x, approximate="tanh" if approximate in (True, "tanh") else "none")


def maxout(x: Any, groups: int, axis: int) -> Any:
    return x.unflatten(axis, (-1, groups)).max(axis % x.ndim + 1).values


def prelu(x: Any, weight: Any, data_format: str) -> Any:
    if weight.numel() == 1:
        return torch.where(x > 0, x, x * weight.reshape(()))
    return channels_first(lambda x: F.prelu(x, weight), x, data_format)


def rrelu(x: Any, lower: float, upper: float, training: bool) -> Any:
    require(not training, "training")
    return F.leaky_relu(x, (lower + upper) / 2)


def swiglu(x: Any, y: Any) -> Any:
    gate, value = x.chunk(2, -1) if y is None else (x, y)
    return F.silu(gate) * value


ROWS = under(
    "nn.functional",
    {
        **{name: unary(getattr(F, name)) for name in ("relu", "relu6", "silu", "mish", "hardswish", "softsign")},
        "sigmoid": unary(torch.sigmoid),
        "swish": unary(F.silu),
        "log_sigmoid": unary(F.logsigmoid),
        "tanhshrink": unary(F.tanhshrink),
        "gelu": Row(gelu),
        "elu": Row(lambda x, alpha: F.elu(x, alpha)),
        "celu": Row(lambda x, alpha: F.celu(x, alpha)),
        "selu": Row(lambda x, scale, alpha: scale * F.elu(x, alpha)),
        "leaky_relu": Row(lambda x, negative_slope: F.leaky_relu(x, negative_slope)),
        "prelu": Row(prelu),
        "rrelu": Row(rrelu),
        "hardtanh": Row(lambda x, min, max: F.hardtanh(x, min, max)),
        "hardsigmoid": Row(lambda x, slope, offset: F.hardtanh(x * slope + offset, 0, 1)),
        "hardshrink": Row(lambda x, threshold: F.hardshrink(x, threshold)),
        "softshrink": Row(lambda x, threshold: F.softshrink(x, threshold)),
        "softplus": Row(lambda x, beta, threshold: F.softplus(x, beta, threshold)),
        "thresholded_relu": Row(lambda x, threshold, value: F.threshold(x, threshold, value), x=finite),
        "glu": Row(lambda x, axis: F.glu(x, axis)),
        "maxout": Row(maxout, x=finite),
        "softmax": Row(lambda x, axis, dtype: cast(x, dtype).softmax(axis)),
        "log_softmax": Row(lambda x, axis, dtype: cast(x, dtype).log_softmax(axis)),
    },
) | {"incubate.nn.functional.swiglu": Row(swiglu)}
