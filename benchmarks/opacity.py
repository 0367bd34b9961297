"""Makes a PyTorch function a black box, as a compiled kernel is: no dispatch mode sees what it calls."""

import functools
from collections.abc import Callable

import torch
from torch.utils._python_dispatch import _disable_current_modes


class BlackBox(torch.autograd.Function):
    """The backward pass runs the function again, so nothing of its graph is in the caller's."""

    @staticmethod
    def forward(ctx, function, *args):
        with _disable_current_modes(), torch.enable_grad():
            ctx.function, ctx.args = function, args
            _, results = BlackBox.traced(ctx)
            outputs = [y.detach().clone() for y in (results if isinstance(results, tuple) else [results])]
        flat = results if isinstance(results, tuple) else [results]
        ctx.mark_non_differentiable(*(own for own, y in zip(outputs, flat, strict=True) if not y.requires_grad))
        return tuple(outputs) if isinstance(results, tuple) else outputs[0]

    @staticmethod
    def traced(ctx):
        wanted = ctx.needs_input_grad[1:]
        args = [x.detach().requires_grad_() if wants else x for x, wants in zip(ctx.args, wanted, strict=True)]
        return {nth: x for nth, x in enumerate(args) if wanted[nth]}, ctx.function(*args)

    @staticmethod
    def backward(ctx, *upstream):
        with _disable_current_modes(), torch.enable_grad():
            leaves, results = BlackBox.traced(ctx)
            pairs = zip(results if isinstance(results, tuple) else [results], upstream, strict=True)
            total = sum((y * g).sum() for y, g in pairs if y.requires_grad)
            found = dict(zip(leaves, torch.autograd.grad(total, [*leaves.values()], allow_unused=True), strict=True))
        return None, *(found.get(nth) for nth in range(len(ctx.args)))


def opaque(function: Callable) -> Callable:
    """For a function of positional arguments that changes none of them."""

    @functools.wraps(function)
    def kernel(*args):
        if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args):
            return BlackBox.apply(function, *args)
        with _disable_current_modes():
            return function(*args)

    return kernel


def only_bfloat16(function: Callable) -> Callable:
    """An opaque kernel that has no wider code path: it refuses a first input of any other dtype."""

    def kernel(*inputs):
        if inputs[0].dtype != torch.bfloat16:
            raise TypeError("this kernel takes only bfloat16")
        return function(*inputs)

    return opaque(kernel)
