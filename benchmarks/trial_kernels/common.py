"""The case record and the few helpers that every topic uses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

LOG2E = 1.4426950408889634
Grad = tuple[str, ...] | Literal[False]


@dataclass(frozen=True)
class Case:
    """One kernel and its reference. `bug` is None for a right kernel."""

    name: str
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    inputs: Callable[[], tuple[Tensor, ...]]
    grad: Grad = False
    bug: str | None = None


def family(
    name: str,
    body: Callable[..., Any],
    reference: Callable[..., Any],
    inputs: Callable[[], tuple[Tensor, ...]],
    grad: Grad = False,
    **bugs: str,
) -> list[Case]:
    """Give the right kernel, and a wrong one for each of `bugs`. `body` takes the bug's key first, or ""."""

    def build(flaw: str) -> Case:
        def kernel(*args: Tensor) -> Any:
            assert next(a for a in args if a.is_floating_point()).dtype == torch.bfloat16
            return body(flaw, *args)

        return Case(f"{name}_{flaw}" if flaw else name, kernel, reference, inputs, grad, bugs.get(flaw))

    return [build(flaw) for flaw in ("", *bugs)]


def draw(*shape: int, std: float = 1.0, mean: float = 0.0) -> Tensor:
    return (torch.randn(shape) * std + mean).bfloat16()


def weight(*shape: int) -> Tensor:
    """A matrix, outputs by inputs, that keeps the size of what it multiplies."""
    return draw(*shape, std=shape[-1] ** -0.5)


def rounded(x: Tensor) -> Tensor:
    """Store as bfloat16, and load again as float32."""
    return x.bfloat16().float()


def dot(a: Tensor, b: Tensor) -> Tensor:
    """A tensor core product: bfloat16 operands and a float32 accumulator."""
    return rounded(a) @ rounded(b)


def exp(x: Tensor) -> Tensor:
    return torch.exp2(x * LOG2E)


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + exp(-x))


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


def tiled_sum(x: Tensor, tile: int = 256) -> Tensor:
    """Sum the last axis tile by tile, and keep it."""
    return sum(part.sum(-1, keepdim=True) for part in x.split(tile, -1))


def call(module: torch.nn.Module, parameters: dict[str, Tensor], *args: Tensor) -> Any:
    return torch.func.functional_call(module, parameters, args)
