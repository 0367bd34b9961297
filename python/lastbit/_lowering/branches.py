"""`torch.cond` for a predicate that changes with a float input: both branches, and a choice between their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from lastbit._lowering.trace import Unsupported, tensors_in


class Gate(TorchFunctionMode):
    """Lets gradients leave a branch only if it is taken. The other branch may give NaN, even times zero."""

    def __init__(self, is_taken: torch.Tensor) -> None:
        super().__init__()
        self.is_taken = is_taken
        # By `id`, each tensor that the branch has met, and what the branch uses in its place.
        self.inside: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def gated(self, x: torch.Tensor) -> torch.Tensor:
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        if id(x) not in self.inside:
            inner = torch.where(self.is_taken, x, x.detach())
            self.inside |= {id(x): (x, inner), id(inner): (inner, inner)}
        return self.inside[id(x)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Weights and other captured tensors enter here.
        args, kwargs = tree_map_only(torch.Tensor, self.gated, (args, kwargs or {}))
        result = func(*args, **kwargs)
        self.inside |= {id(y): (y, y) for y in tensors_in(result)}
        return result


def results_of(branch: Callable[..., Any], operands: Sequence[Any], is_taken: torch.Tensor) -> tuple[list[Any], Any]:
    gate = Gate(is_taken)
    operands = tree_map_only(torch.Tensor, gate.gated, operands)
    try:
        with gate:
            return tree_flatten(branch(*operands))
    except Unsupported:
        raise
    except Exception as error:
        # It may be the branch that these inputs do not take.
        raise Unsupported(f"a branch of torch.cond raises {type(error).__name__} on these inputs") from error


def both_branches(
    pred: torch.Tensor, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    pred = pred.reshape(()).bool()
    (first, structure), (second, other) = results_of(true_fn, operands, pred), results_of(false_fn, operands, ~pred)

    def chosen(a: Any, b: Any) -> Any:
        if torch.is_tensor(a) and torch.is_tensor(b):
            if (a.shape, a.dtype) == (b.shape, b.dtype):
                return torch.where(pred, a, b)
        elif type(a) is type(b) and a == b:
            return a
        raise Unsupported("the branches of torch.cond give different shapes, dtypes or Python values")

    if structure != other:
        raise Unsupported("the branches of torch.cond give different numbers of results")
    return tree_unflatten(list(map(chosen, first, second)), structure)
