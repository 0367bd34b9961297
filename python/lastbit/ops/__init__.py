"""p-norm, adaptive average pooling and GroupNorm: accurate by default, bit-for-bit with PyTorch on request.

Each operator takes float16, bfloat16, float32 or float64 tensors on the CPU or on CUDA, and returns the kind of
tensor that `x` is. With PyTorch tensors the forward operators are differentiable.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from lastbit._native import ops as _kernels
from lastbit.ops import cuda
from lastbit.ops._memory import Outputs, describe, describe_optional, needs_autograd
from lastbit.ops._mode import compatible_mode, is_compatible

__all__ = [
    "adaptive_avg_pool2d",
    "adaptive_avg_pool2d_backward",
    "compatible_mode",
    "cuda",
    "group_norm",
    "group_norm_backward",
    "is_compatible",
    "p_norm",
    "p_norm_backward",
]

Dims = int | Sequence[int] | None


def p_norm(
    x: Any, p: float, dim: Dims = None, keepdim: bool = False, compatible: bool | None = None, *, out: Any = None
) -> Any:
    """`sum(abs(x) ** p) ** (1 / p)` over the axes `dim`, or over all, like `torch.linalg.vector_norm`.

    The norm is the same in both modes. `compatible` selects the backward pass that autograd will use. `keepdim` keeps
    the summed axes, and `out` receives the result.
    """
    if needs_autograd("p_norm", out, x):
        from lastbit.ops import _autograd

        return _autograd.p_norm((p_norm, p_norm_backward), x, p, dim, keepdim, is_compatible(compatible))
    outputs = Outputs(x, out)
    _kernels.p_norm(outputs.allocate, describe(x), (p, _axes(dim), bool(keepdim)))
    return outputs.only()


def p_norm_backward(
    grad: Any,
    x: Any,
    norm: Any,
    p: float,
    dim: Dims = None,
    keepdim: bool = False,
    compatible: bool | None = None,
    *,
    out: Any = None,
) -> Any:
    """The gradient of `x`, given `norm = p_norm(x, p, dim, keepdim)` and its gradient.

    Only the compatible mode uses the values of `norm`. The default mode recomputes it without rounding.
    """
    outputs, attributes = Outputs(x, out), (p, _axes(dim), bool(keepdim))
    _kernels.p_norm_backward(
        outputs.allocate, describe(grad), describe(x), describe(norm), attributes, is_compatible(compatible)
    )
    return outputs.only()


def adaptive_avg_pool2d(
    x: Any, output_size: int | Sequence[int | None], compatible: bool | None = None, *, out: Any = None
) -> Any:
    """Averages `[N, C, H, W]` or `[C, H, W]` to `output_size`, in which `None` keeps the size of `x`.

    `compatible` overrides the mode in force, and `out` receives the result.
    """
    if needs_autograd("adaptive_avg_pool2d", out, x):
        from lastbit.ops import _autograd

        return _autograd.adaptive_avg_pool2d(
            (adaptive_avg_pool2d, adaptive_avg_pool2d_backward), x, output_size, is_compatible(compatible)
        )
    outputs, described = Outputs(x, out), describe(x)
    size = _height_and_width(output_size, described.shape)
    _kernels.adaptive_avg_pool2d(outputs.allocate, described, size, is_compatible(compatible))
    return outputs.only()


def adaptive_avg_pool2d_backward(grad: Any, x: Any, compatible: bool | None = None, *, out: Any = None) -> Any:
    """The gradient of `x`, given that of its pooling. Only the shape and the layout of `x` are used."""
    outputs = Outputs(x, out)
    _kernels.adaptive_avg_pool2d_backward(outputs.allocate, describe(grad), describe(x), is_compatible(compatible))
    return outputs.only()


def group_norm(
    x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> Any:
    """Normalises `[N, C, ...]` over groups of channels, like `torch.nn.functional.group_norm`.

    Args:
        x: The input, channels first or last in memory.
        num_groups: Must divide the channels.
        weight: A factor for each channel.
        bias: An addend for each channel.
        eps: Added to the variance.
        out: A tensor that receives the result.
    """
    if needs_autograd("group_norm", out, x, weight, bias):
        from lastbit.ops import _autograd

        return _autograd.group_norm((group_norm, group_norm_backward), x, num_groups, weight, bias, eps)
    outputs = Outputs(x, out)
    _kernels.group_norm(
        outputs.allocate, describe(x), describe_optional(weight), describe_optional(bias), num_groups, eps
    )
    return outputs.only()


def group_norm_backward(
    grad: Any, x: Any, num_groups: int, weight: Any = None, eps: float = 1e-5, *, out: Any = None
) -> tuple[Any, Any, Any]:
    """The gradients of `x`, the weight and the bias, given that of the result. `out` receives the first."""
    outputs = Outputs(x, out)
    _kernels.group_norm_backward(
        outputs.allocate, describe(grad), describe(x), describe_optional(weight), num_groups, eps
    )
    of_x, of_weight, of_bias = outputs.all()
    return of_x, of_weight, of_bias


def _axes(dim: Dims) -> list[int]:
    if dim is None:
        return []
    return list(dim) if isinstance(dim, Sequence) else [operator.index(dim)]


def _height_and_width(output_size: int | Sequence[int | None], shape: Sequence[int]) -> tuple[int, int]:
    sizes = output_size if isinstance(output_size, Sequence) else (output_size, output_size)
    if len(sizes) != 2:
        raise ValueError(f"adaptive_avg_pool2d: the output size needs a height and a width, but is {output_size}")
    # The kernel reports a tensor with too few axes.
    height, width = (1, 1, *shape)[-2:]
    return height if sizes[0] is None else sizes[0], width if sizes[1] is None else sizes[1]
