"""Joins each forward operator to its backward pass in PyTorch's autograd. The mode is the forward call's.

Autograd is off inside `forward`, so from there the public operator goes straight to the kernel. The first argument
of each function is that operator and its backward operator.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

Passes = tuple[Callable[..., Any], Callable[..., Any]]


class PNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, x: torch.Tensor, *attributes: Any) -> Any:
        forward, ctx.backward_pass = passes
        norm = forward(x, *attributes)
        ctx.save_for_backward(x, norm)
        ctx.attributes = attributes
        return norm

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        x, norm = ctx.saved_tensors
        return None, ctx.backward_pass(grad, x, norm, *ctx.attributes), None, None, None, None


class AdaptiveAvgPool2d(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, x: torch.Tensor, output_size: Any, compatible: bool) -> Any:
        ctx.save_for_backward(x)
        ctx.compatible = compatible
        forward, ctx.backward_pass = passes
        return forward(x, output_size, compatible)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return None, ctx.backward_pass(grad, ctx.saved_tensors[0], ctx.compatible), None, None


class GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, x: torch.Tensor, num_groups: int, weight: Any, bias: Any, eps: float) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.num_groups, ctx.eps = num_groups, eps
        forward, ctx.backward_pass = passes
        return forward(x, num_groups, weight, bias, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        x, weight = ctx.saved_tensors
        of_x, of_weight, of_bias = ctx.backward_pass(grad, x, ctx.num_groups, weight, ctx.eps)
        gradients = (None, of_x, None, of_weight, of_bias, None)
        return tuple(each if needed else None for each, needed in zip(gradients, ctx.needs_input_grad, strict=True))


p_norm: Callable[..., Any] = PNorm.apply
adaptive_avg_pool2d: Callable[..., Any] = AdaptiveAvgPool2d.apply
group_norm: Callable[..., Any] = GroupNorm.apply
