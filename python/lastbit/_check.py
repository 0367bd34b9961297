"""`check`, `assert_accurate` and `compare`."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lastbit import _native
from lastbit._arguments import Arguments
from lastbit._problem import native, prepare
from lastbit._results import Metrics, Result, metrics_of, result_of


@dataclass
class Session:
    """What the pytest plugin sets and collects."""

    strict: bool = False
    listeners: list[Callable[[dict[str, Any], _native.Problem, bool], None]] = field(default_factory=list)


SESSION = Session()


def check(
    candidate: Callable[..., Any],
    reference: Callable[..., Any] | str,
    inputs: Any,
    grad: bool = False,
    strict: bool = False,
    precision: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    hold: str | Sequence[str] = (),
    reruns: bool = True,
) -> Result:
    """Judges `candidate(*inputs, **kwargs)` against the true result of `reference`.

    Args:
        candidate: The kernel. It gets copies of the inputs, and may be called again with other values
            and a wider dtype; it may refuse those by raising.
        reference: A PyTorch function or module, or the name of a built-in operator.
        inputs: A tuple of arguments, or a dict of keyword arguments. Tensors may be nested in lists.
        grad: Also judge the gradient of each float input and parameter.
        strict: Fail `rounded` too.
        precision: The format that intermediates may be rounded to, if not the narrowest in the call.
        kwargs: Keyword arguments for both functions.
        hold: The names of inputs that keep their values in every rerun.
        reruns: With False the candidate is called once, and only those outputs are judged.
    """
    strict = strict or SESSION.strict
    problem, runner = prepare(candidate, reference, Arguments.of(inputs, kwargs), grad, precision)
    problem.hold([hold] if isinstance(hold, str) else hold, reference)
    text, message = problem.native.judge(runner(problem.native.inputs), runner if reruns else None)
    record = json.loads(text)
    if (
        runner.framework != "torch"
        and callable(reference)
        and (record["verdict"], record["basis"]) == ("wrong", "formula")
    ):
        message += f"\n  the reference was taken for PyTorch code, where {runner.framework} may have other defaults"
    for listener in SESSION.listeners:
        listener({**record, "device": runner.device(0)}, problem.native, strict)
    return result_of(record, message, strict)


def assert_accurate(
    candidate: Callable[..., Any],
    reference: Callable[..., Any] | str,
    inputs: Any,
    grad: bool = False,
    strict: bool = False,
    precision: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    hold: str | Sequence[str] = (),
    reruns: bool = True,
) -> Result:
    """Like `check`, but raises AssertionError unless the candidate passes."""
    __tracebackhide__ = True
    result = check(candidate, reference, inputs, grad, strict, precision, kwargs=kwargs, hold=hold, reruns=reruns)
    if not result.passed:
        raise AssertionError(result)
    return result


def compare(actual: Any, expected: Any, *, rule: str = "npu-verifier", truth: Any = None) -> Metrics:
    """How two tensors of one shape differ, and whether they pass an acceptance rule.

    A rule that weighs one side's error against the other's needs `truth` too.
    """
    return metrics_of(_native.compare(native(actual), native(expected), None if truth is None else native(truth), rule))
