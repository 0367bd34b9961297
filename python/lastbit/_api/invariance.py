"""`invariance`. It imports PyTorch when it is called."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lastbit._call import limits
from lastbit._call.arguments import Arguments
from lastbit._call.faults import raising_faults
from lastbit._call.gradients import names_in
from lastbit._invariance.results import InvarianceResult
from lastbit._triton import launching_on_cpu


def invariance(
    function: Callable[..., Any],
    inputs: Any,
    sequence: int | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    hold: str | Sequence[str] = (),
    max_batch: int | None = None,
    seconds: float = 20,
) -> InvarianceResult:
    """Finds out whether a row's bits depend on the batch around it, and at which sizes. It needs no reference.

    Args:
        function: A function of PyTorch, NumPy, JAX or Paddle tensors, or a PyTorch module. It runs without autograd.
        inputs: One example, as a tuple of arguments or a dict of keyword arguments. Axis 0 of the first tensor is the
            batch. Other tensors of that length grow with it, if the function accepts that.
        sequence: The tokens' axis in the first tensor. A token's result must then be the same in every prefix that has
            it. With 0 the batch is axis 1, or there is none if the tensor has two axes.
        kwargs: Keyword arguments.
        hold: The names of tensors that are no part of the batch, though their sizes would fit.
        max_batch: The largest batch to try, at any cost. By default up to 4097, as time and memory allow.
        seconds: About how long to search. Batches of up to 257 tokens are tried however long they take.
    """
    __tracebackhide__ = True
    if not callable(function):
        raise TypeError(f"invariance needs a function or a module, not {type(function).__name__}")
    if max_batch is not None and not (isinstance(max_batch, int) and max_batch > 1):
        raise ValueError(f"max_batch must be a whole number, 2 or more, not {max_batch!r}")
    if not limits.is_positive(seconds):
        raise ValueError(f"seconds must be a number above zero, not {seconds!r}")
    search = importlib.import_module("lastbit._invariance.search")
    with raising_faults(), launching_on_cpu():
        result: InvarianceResult = search.invariance(
            function, Arguments.of(inputs, kwargs), sequence, names_in(hold), max_batch, seconds
        )
    return result
