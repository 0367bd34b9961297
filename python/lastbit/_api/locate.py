"""`locate` and `watch`. They import PyTorch when they are called."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lastbit._call.arguments import Arguments
from lastbit._call.faults import raising_faults
from lastbit._call.gradients import names_in
from lastbit._models.results import ModelResult
from lastbit._triton import running_models


def locate(
    port: Any,
    original: Any,
    inputs: Any = None,
    grad: bool = False,
    kwargs: Mapping[str, Any] | None = None,
    *,
    mapping: Mapping[str, str] | None = None,
    explain: int = 0,
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    precision: Any = None,
) -> ModelResult:
    """Finds the faulty modules of a model. It judges each module of `port` against its partner in `original`.

    Both models are left as they were. A temporary folder takes about three times the activations of one forward pass;
    `TMPDIR` moves it. A port under `torch.compile` is judged in eager mode and then compiled, which resets the
    compiler.

    Args:
        port: A PyTorch module or a Paddle layer, in any dtype and on any device. Or a folder of dumps.
        original: The PyTorch module that says what is right. It must have plain weights.
        inputs: A tuple of arguments, or a dict of keyword arguments. Each model gets copies, in its own framework and
            dtype and on its device. Leave them out if a dump holds them.
        grad: Also judge the gradients of each module's inputs and weights.
        kwargs: Keyword arguments for both models.
        mapping: From paths in the port to paths in the original, such as `{"h.0.attn": "layers.0.self_attn"}`. It
            covers the modules below those too. Others are paired by name, else by weights, else by order and shapes.
        explain: Find the rounding plans of this many passing modules: those that differ most, one of each class.
        only: Judge only the port's modules whose paths end in these patterns, such as "layers.7*", and those below.
        skip: Do not judge the modules whose paths end in these patterns, nor those below.
        precision: The scheme that the port quantises by, such as "int8", or a format that it may round to.
    """
    __tracebackhide__ = True
    arguments = None if inputs is None and kwargs is None else Arguments.of(() if inputs is None else inputs, kwargs)
    locating = importlib.import_module("lastbit._models.locating")
    with raising_faults(), running_models():
        scheme = None if precision is None else getattr(precision, "__name__", str(precision))
        selection = locating.Selection(names_in(only or ()), names_in(skip or ()))
        request = locating.Request(bool(grad), mapping or {}, int(explain), selection, scheme)
        result: ModelResult = locating.locate(port, original, arguments, request)
    result._announce()
    return result


@contextlib.contextmanager
def watch(model: Any) -> Iterator[ModelResult]:
    """Judges the PyTorch operators that run in the `with` block: forward, backward and in an optimizer's step.

    Every call is checked for where infinity or NaN begins. Each distinct call, by operator, shapes, strides and dtypes,
    is also judged once against the truth. No call is run again, so the block's results stay as they are. The result is
    complete once the block has ended.

    A mask's `-inf` is no fault, nor is a gradient that overflows if a `GradScaler` then skips the step. A compiled
    model runs in eager mode.

    Args:
        model: The PyTorch module, which gives the parts their names.
    """
    result = ModelResult(_noun="distinct call")
    with running_models(), importlib.import_module("lastbit._models.watching").watching(model, result):
        yield result
    result._announce()
