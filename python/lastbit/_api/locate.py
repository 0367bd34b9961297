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
    """Judges each module of `port` against its partner in `original`, on the same inputs.

    Args:
        port: A PyTorch module or a Paddle layer, in any dtype and on any device; or a folder of dumps.
        original: The PyTorch module that says what is right.
        inputs: A tuple of arguments, or a dict of keyword arguments, for both models. A dump may hold them.
        grad: Also judge each module's gradients.
        kwargs: Keyword arguments for both models.
        mapping: From paths in the port to paths in the original, where pairing needs help.
        explain: How many of the passing modules that differ most get their rounding explained.
        only: Judge only the port's modules whose paths match, as in "layers.7*", and those below them.
        skip: Do not judge those.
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
    """Judges the PyTorch operators that run in the block against the truth, each distinct call once.

    Every call is checked for overflow and NaN. `model` gives the modules their names. The result is complete once the
    block has ended.
    """
    result = ModelResult(_noun="distinct call")
    with running_models(), importlib.import_module("lastbit._models.watching").watching(model, result):
        yield result
    result._announce()
