"""`hunt`: from one example call, the input that breaks a kernel. `docs/hunting.md` gives the method."""

from __future__ import annotations

import functools
import importlib.util
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from lastbit._api.mistakes import refusing_mistakes
from lastbit._call import limits
from lastbit._call.arguments import Arguments
from lastbit._call.faults import raising_faults
from lastbit._call.gradients import Grad, names_in
from lastbit._call.problem import Reference, carried_by_dlpack, framework_and_devices, native, prepare
from lastbit._call.selection import Outputs
from lastbit._hunt.attempts import Attempt, in_full
from lastbit._hunt.drafts import KINDS
from lastbit._hunt.executor import DEFAULT_TIMEOUT
from lastbit._hunt.results import Fault, Found, HuntResult, Plan, hunted, out_of_time
from lastbit._hunt.source import identifier
from lastbit._hunt.subject import Subject
from lastbit._results.outcome import Outcome
from lastbit._results.public import result_of
from lastbit._results.records import SESSION, record_of
from lastbit._worker import builtins

MAX_ELEMENTS = 1 << 18

# A longer test is left out of the printed report.
MAX_PRINTED = 3000


def ways_to_run(reference: Callable[..., Any] | str, framework: str, devices: Sequence[str]) -> list[Reference]:
    has_torch = importlib.util.find_spec("torch") is not None
    if isinstance(reference, str):
        return [Reference(builtins.kernel("torch", reference))] if has_torch else []
    device = next((device for device in devices if device != "cpu"), "cpu")
    return [*([Reference(reference)] if has_torch else []), Reference(reference, framework, [device])]


@refusing_mistakes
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
    time_limit: float | None = None,
    memory_limit: int | str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    isolate: bool = True,
) -> HuntResult:
    """Checks the example call, then looks for other calls like it on which the kernel fails.

    The arguments that are not listed here are those of `check`. A hunt goes on after a fault, and ends early after 8
    faults. If the example itself is `wrong`, it is only made smaller.

    Args:
        tries: The most calls to try. Shrinking each fault and testing its trigger take some more.
        seed: The same seed tries the same calls.
        vary: What may change: "shapes", "layouts", "values", "specials" (NaN and infinities), "scalars", "parameters",
            and "calls" (earlier calls on the same tensors). All by default.
        max_elements: How many elements a call's inputs may have. Two calls for each dimension may have 16 times as
            many, to pass the size of a tile. Above 2**31, one tensor of that size is tried.
        hold: The names of inputs that keep their values, sizes and layout.
        upstream: A gradient is used wherever its result has the example's shape. Elsewhere a random one is.
        time_limit: In seconds, for the whole hunt. At the limit it gives the faults found so far, or else `undecided`.
        timeout: A call hangs if it takes this many seconds more than 20 times the example's time, scaled by its size.
        isolate: On Linux, calls on CPU tensors run in a copy of the process, so that a crash or a hang costs one try.
            With False they run in this one, as a debugger or a kernel that counts its calls needs.
    """
    __tracebackhide__ = True
    if unknown := set(names_in(vary)) - set(KINDS):
        raise ValueError(f"vary names {unknown.pop()!r}, but the kinds are {', '.join(KINDS)}")
    for name, value in (("tries", tries), ("seed", seed), ("max_elements", max_elements)):
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"{name} must be a whole number, 0 or more, not {value!r}")
    if not limits.is_positive(timeout):
        raise ValueError(f"timeout must be a number of seconds above zero, not {timeout!r}")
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

    def announce(outcome: Outcome, arguments: Arguments) -> None:
        SESSION.announce(outcome, [tensor for _, tensor in arguments.tensors()], strict)

    def search() -> tuple[Attempt, list[Found]]:
        kernel, arguments = carried_by_dlpack(candidate, given)
        framework, devices = framework_and_devices(arguments, kernel)
        pose = functools.partial(
            prepare,
            precision=precision,
            hold=hold,
            check_dtype=check_dtype,
            state=True,
            outputs=outputs,
            upstream=upstream,
        )
        problem, runner = pose(kernel, reference, arguments, grad)
        # The first run is made here, so that its errors, and what it compiles, are the caller's.
        start = time.monotonic()
        problem, runner, first = problem.first_run(runner if reruns else replace(runner, once=True))
        first = first._replace(outputs=[y.copied() for y in first.outputs])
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
            isolates=isolate,
            timeout=timeout,
            example_seconds=time.monotonic() - start,
        )
        return hunted(subject, lambda own: in_full(own, own.example, problem, own.watched(runner), first), plan)

    try:
        with raising_faults(), limits.limited(time_limit, memory_limit):
            worst, found = search()
    except limits.OutOfTime:
        worst, found = out_of_time(time_limit), []
    except Exception as error:
        announce(Outcome.of_error(error), given)
        raise

    def fields_of(outcome: Outcome, fault: Found | None) -> dict[str, Any]:
        result = result_of(outcome, strict)
        known = {own.name: getattr(result, own.name) for own in fields(result)}
        known["verdict"] = {"crashed": "wrong", "timeout": "undecided"}.get(result.verdict, result.verdict)
        if fault is None:
            return known
        call = fault.call.arguments
        known |= {
            "inputs": dict(call.kwargs) if isinstance(inputs, Mapping) else call.args,
            "kwargs": dict(call.kwargs),
        }
        return known | {"trigger": fault.entry["trigger"], "test": fault.entry["test"]}

    shown = found[0].call.arguments if found else given
    outcome = Outcome(worst.record)
    announce(outcome, shown)
    story, tensors = worst.record["hunt"], [native(x) for _, x in shown.tensors()[:1]]
    known = fields_of(outcome, found[0] if found else None)
    if test := story.get("test"):
        known["_message"] += (
            f"\n\n{test}" if len(test) <= MAX_PRINTED else "\n  `.test` has a test that makes this call"
        )
    faults = (fields_of(Outcome(x.attempt.record).with_note(f"it fails when {x.entry['trigger']}"), x) for x in found)
    shape, dtype = (tensors[0].shape, tensors[0].dtype) if tensors else ((), "")
    record = record_of(outcome, strict, id="hunt", source="hunt", seed=seed, shape=shape, dtype=dtype)
    return HuntResult(
        **known,
        faults=tuple(Fault(**own) for own in faults),
        tried=story.get("tried", {}),
        limits=tuple(story.get("limits", ())),
        notes=tuple(story["notes"]),
        _record=record,
    )
