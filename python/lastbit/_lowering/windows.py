"""Rules for convolution, pooling and interpolation, which PyTorch does not decompose, or not backwards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lastbit._lowering.reductions import with_bias
from lastbit._lowering.table import RULES, Rule, along, rule
from lastbit._lowering.trace import View
from lastbit._native import Term

Axis = tuple[int, int, Sequence[int] | None]


def per_axis(values: Sequence[int] | int, rank: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def settings_of(x: Term, given: dict[str, Any]) -> tuple[list[int], list[int], list[int], int]:
    stride, padding, dilation = (per_axis(given[name], len(x.shape) - 2) for name in ("stride", "padding", "dilation"))
    return stride, padding, dilation, given["groups"]


@rule("convolution", "_convolution")
def convolution(x: Term, weight: Term, bias: Term | None, transposed: bool, out: View, **given: Any) -> Term:
    y = x.convolution(weight, settings_of(x, given), out.shape[2:], transposed)
    terms = x.shape[1] // given["groups"] * math.prod(weight.shape[2:])
    return y if bias is None else with_bias(y, along(bias, 1, len(x.shape)), terms)


@rule("convolution_backward")
def convolution_backward(x: Term, input: Term, weight: Term, transposed: bool, **given: Any) -> list[Term]:
    settings, (source, result) = settings_of(x, given), (x, input) if transposed else (input, x)
    return [
        x.convolution(weight, settings, input.shape[2:], not transposed),
        source.convolution_weight_gradient(result, settings, weight.shape[2:]),
        x.reduce("sum", [0, *range(2, len(x.shape))]),
    ]


def axes_of(source: Sequence[int], pooled: Sequence[int], rank: int, given: dict[str, Any]) -> list[Axis]:
    sliding: list[Any] = [None] * rank
    if "kernel_size" in given:
        parts = (
            given["kernel_size"],
            given["stride"] or given["kernel_size"],
            given["padding"],
            given.get("dilation", 1),
        )
        sliding = list(zip(*(per_axis(part, rank) for part in parts), strict=True))
    return list(zip(source[-rank:], pooled[-rank:], sliding, strict=True))


def pooling_rules(rank: int) -> dict[str, Rule]:
    def divisors(given: dict[str, Any]) -> tuple[bool, float | None]:
        return given.get("count_include_pad", False), given.get("divisor_override")

    def average(x: Term, out: View, **given: Any) -> Term:
        return x.average_pool(axes_of(x.shape, out.shape, rank, given), *divisors(given))

    def average_backward(x: Term, out: View, **given: Any) -> Term:
        return x.average_pool_backward(axes_of(out.shape, x.shape, rank, given), *divisors(given))

    def maximum(x: Term, out: View, **given: Any) -> list[Term]:
        return x.max_pool(axes_of(x.shape, out.shape, rank, given))

    def maximum_backward(x: Term, self: Term, **given: Any) -> Term:
        return x.max_pool_backward(self, axes_of(self.shape, x.shape, rank, given))

    rules: dict[str, Rule] = {}
    for name in (f"avg_pool{rank}d", f"_adaptive_avg_pool{rank}d"):
        rules[name], rules[f"{name}_backward"] = average, average_backward
    for name in (f"max_pool{rank}d_with_indices", f"adaptive_max_pool{rank}d"):
        rules[name], rules[f"{name}_backward"] = maximum, maximum_backward
    return rules


RULES.update(pooling_rules(2) | pooling_rules(3))


def interpolation_rules(name: str, mode: str, rank: int) -> dict[str, Rule]:
    scales = ["scales"] if rank == 1 else [f"scales_{axis}" for axis in "dhw"[-rank:]]

    def resample(x: Term, out: View, backward: bool, given: dict[str, Any]) -> Term:
        for axis, scale in reversed(list(enumerate(scales, 2))):
            x = x.resample(axis, out.shape[axis], mode, given[scale], given.get("align_corners", False), backward)
        return x

    return {
        f"{name}{rank}d.default": lambda x, out, **given: resample(x, out, False, given),
        f"{name}{rank}d_backward": lambda x, out, **given: resample(x, out, True, given),
    }


for name, mode, ranks in (
    ("upsample_nearest", "nearest", (1, 2, 3)),
    ("_upsample_nearest_exact", "nearest_exact", (1, 2, 3)),
    ("upsample_linear", "linear", (1,)),
    ("upsample_bilinear", "linear", (2,)),
    ("upsample_trilinear", "linear", (3,)),
    ("upsample_bicubic", "cubic", (2,)),
):
    for rank in ranks:
        RULES.update(interpolation_rules(name, mode, rank))
