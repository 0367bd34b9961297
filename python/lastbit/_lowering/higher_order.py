"""PyTorch's operators that take functions, as plain Python that a trace and autograd can follow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from lastbit._lowering.flex import flex_attention

Function = Callable[..., Any]


def one_branch(pred: Any, true_fn: Function, false_fn: Function, operands: Sequence[Any]) -> Any:
    return (true_fn if pred else false_fn)(*operands)


# A trace has its own `cond`, since it must also hold for other values of the predicate.
COND: ContextVar[Function] = ContextVar("cond", default=one_branch)


def stacked(results: Sequence[Any]) -> Any:
    return tree_map(lambda *steps: None if steps[0] is None else torch.stack(steps), *results)


def scan(combine_fn: Function, init: Sequence[Any], xs: Sequence[Any], additional_inputs: Sequence[Any]) -> Any:
    carry, outputs = list(init), []
    for step in zip(*(x.unbind() for x in xs), strict=True):
        leaves, structure = tree_flatten(combine_fn(*carry, *step, *additional_inputs))
        carry = leaves[: len(init)]
        outputs.append(leaves[len(init) :])
    return tree_unflatten([*carry, *stacked(outputs)], structure)


def associative_scan(combine_fn: Function, xs: Sequence[Any], additional_inputs: Sequence[Any]) -> Any:
    """`combine_fn` is pointwise. Each round doubles the number of elements that a result covers."""
    length, reach = len(xs[0]), 1
    while True:
        earlier, later = [x[: length - reach] for x in xs], [x[reach:] for x in xs]
        leaves, structure = tree_flatten(combine_fn(*earlier, *later, *additional_inputs))
        xs = [torch.cat([x[:reach], combined]) for x, combined in zip(xs, leaves, strict=True)]
        reach *= 2
        if reach >= length:
            return tree_unflatten(xs, structure)


def while_loop(
    cond_fn: Function, body_fn: Function, carried_inputs: Sequence[Any], additional_inputs: Sequence[Any]
) -> Any:
    carried = tuple(x.clone() if torch.is_tensor(x) else x for x in carried_inputs)
    while cond_fn(*tree_leaves(carried), *additional_inputs):
        carried = body_fn(*tree_leaves(carried), *additional_inputs)
    return carried


def map_rows(f: Function, xs: Sequence[Any], pos_args: Sequence[Any]) -> Any:
    return stacked([f(*row, *pos_args) for row in zip(*(x.unbind() for x in xs), strict=True)])


# By the operator's name in `torch.ops.higher_order`.
PLAIN_FORMS: dict[str, Function] = {
    "flex_attention": flex_attention,
    "cond": lambda *args, **kwargs: COND.get()(*args, **kwargs),
    "scan": scan,
    "associative_scan": associative_scan,
    "while_loop": while_loop,
    "map_impl": map_rows,
}


def is_higher_order(op: Any) -> bool:
    return isinstance(op, HigherOrderOperator)


class Unrolling(TorchFunctionMode):
    """Runs those operators in their plain forms. A function mode acts before autograd, so gradients come for free."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_higher_order(func) and func.name() in PLAIN_FORMS:
            with self:
                return PLAIN_FORMS[func.name()](*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))
