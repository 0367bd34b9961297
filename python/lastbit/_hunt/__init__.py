"""`hunt`: from one example call, the input that breaks a kernel. `docs/hunting.md` gives the method."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from lastbit._api.check import SESSION
from lastbit._api.results import result_of
from lastbit._call.arguments import Arguments
from lastbit._call.faults import raising_faults
from lastbit._call.gradients import Grad, names_in
from lastbit._call.problem import Reference, carried_by_dlpack, native, prepare, whereabouts
from lastbit._call.selection import Outputs
from lastbit._hunt.attempts import in_full
from lastbit._hunt.drafts import KINDS
from lastbit._hunt.results import HuntResult, Plan, hunted
from lastbit._hunt.source import identifier
from lastbit._hunt.subject import Subject
from lastbit._worker import builtins

MAX_ELEMENTS = 1 << 18

# A longer test is left out of the printed report.
LONGEST_PRINTED = 3000


def ways_to_run(reference: Callable[..., Any] | str, framework: str, devices: Sequence[str]) -> list[Reference]:
    has_torch = importlib.util.find_spec("torch") is not None
    if isinstance(reference, str):
        return [Reference(builtins.kernel("torch", reference))] if has_torch else []
    device = next((device for device in devices if device != "cpu"), "cpu")
    return [*([Reference(reference)] if has_torch else []), Reference(reference, framework, [device])]


def hunt(
    candidate: Callable[..., Any],
    reference: Callable[..., Any] | str,
    inputs: Any,
    grad: Grad = False,
    tries: int = 300,
    seed: int = 0,
    *,
    vary: str | Sequence[str] = KINDS,
    max_elements: int = MAX_ELEMENTS,
    strict: bool = False,
    precision: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    hold: str | Sequence[str] = (),
    check_dtype: bool = True,
    reruns: bool = True,
    outputs: Outputs = None,
    upstream: Any = None,
) -> HuntResult:
    """Checks the example, and then calls like it, until one fails. The other arguments are those of `check`.

    Args:
        tries: The most calls to try. Shrinking a failure takes some more.
        seed: The same seed tries the same calls.
        vary: What may change: "shapes", "layouts", "values", "specials" (NaN and infinities), "scalars",
            "parameters", and "calls" (earlier calls on the same tensors).
        max_elements: How many elements a call's inputs may have. Above 2**31, a tensor of that size is tried.
        upstream: A gradient is used wherever its result has the example's shape. Elsewhere a random one is.
    """
    __tracebackhide__ = True
    if unknown := set(names_in(vary)) - set(KINDS):
        raise ValueError(f"vary names {unknown.pop()!r}, but the kinds are {', '.join(KINDS)}")
    for name, value in (("tries", tries), ("seed", seed), ("max_elements", max_elements)):
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"{name} must be a whole number, 0 or more, not {value!r}")
    strict, given = strict or SESSION.strict, Arguments.of(inputs, kwargs)
    names = (
        identifier(getattr(candidate, "__name__", ""), "candidate"),
        identifier(getattr(reference, "__name__", ""), "reference"),
    )
    names = ("candidate", "reference") if names[0] == names[1] else names
    options = {"strict": strict, "precision": precision, "hold": hold, "check_dtype": check_dtype, "reruns": reruns}
    plan = Plan(
        tries,
        seed,
        names_in(vary),
        max_elements,
        (names[0], repr(reference)) if isinstance(reference, str) else names,
        options,
    )

    def announce(record: dict[str, Any], arguments: Arguments) -> None:
        for listener in SESSION.listeners:
            listener(record, [tensor for _, tensor in arguments.tensors()], strict)

    try:
        kernel, arguments = carried_by_dlpack(candidate, given)
        framework, devices = whereabouts(arguments, kernel)
        pose = functools.partial(
            prepare,
            precision=precision,
            hold=hold,
            check_dtype=check_dtype,
            state=True,
            outputs=outputs,
            upstream=upstream,
        )
        with raising_faults():
            problem, runner = pose(kernel, reference, arguments, grad)
        subject = Subject(
            arguments,
            framework,
            devices,
            lambda _: kernel,
            lambda _: reference,
            functools.partial(pose, is_variant=True, runs_on_cpu=problem.runs_on_cpu),
            lambda reference: ways_to_run(reference, framework, devices),
            grad,
            check_dtype,
            reruns,
            names_in(hold),
            outputs=outputs,
            has_own_upstream=upstream is not None,
        )
        with raising_faults():
            worst = hunted(subject, in_full(subject, subject.example, problem, runner), plan)
    except Exception as error:
        announce({"status": "error", "reason": f"{type(error).__name__}: {error}"}, given)
        raise
    failing = worst.call.arguments if worst.status == "failed" and worst.call else None
    announce(worst.record, failing or given)
    story, first = worst.record["hunt"], [native(x) for _, x in (failing or arguments).tensors()[:1]]
    message, test = "\n  ".join([worst.message, *story["summary"]]), story.get("test")
    if test:
        message += f"\n\n{test}" if len(test) <= LONGEST_PRINTED else "\n  `.test` has a test that makes this call"
    result = result_of(worst.record, message, strict)
    record = {"seed": seed, "shape": first[0].shape if first else (), "dtype": first[0].dtype if first else ""}
    return HuntResult(
        **{own.name: getattr(result, own.name) for own in fields(result)},
        inputs=failing and (dict(failing.kwargs) if isinstance(inputs, Mapping) else failing.args),
        kwargs=dict(failing.kwargs) if failing else {},
        trigger=story.get("trigger"),
        test=test,
        tried=story.get("tried", {}),
        limits=tuple(story.get("limits", ())),
        notes=tuple(story["notes"]),
        _record={**record, "weak": result.weak, "impls": {"candidate": worst.record}, "run": {"strict": strict}},
    )
