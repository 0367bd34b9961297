"""The layouts, scalars and parameters to try, and the ways to make the call."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lastbit._call.effects import same_bits
from lastbit._call.gradients import is_wanted
from lastbit._call.modules import contents_of, is_module, state_of
from lastbit._call.problem import native
from lastbit._hunt.drafts import Change, Draft, Key, Operand, Random
from lastbit._hunt.example import Example
from lastbit._hunt.subject import called_through, surroundings


def revision(**fields: Any) -> Callable[[Draft], Draft]:
    return lambda draft: replace(draft, **fields)


def has_own_code(example: Example) -> bool:
    """Whether both sides are PyTorch functions, which can be called through another."""
    subject = example.subject
    return subject.framework == "torch" and example.survey is not None and callable(subject.reference(subject.init))


def layouts_of(example: Example, nth: int) -> Iterator[Change]:
    source = example.sources[nth]
    axes, own = tuple(range(len(source.tensor.shape))), source.operand.layout

    def change(words: str, **fields: Any) -> Change:
        def edit(operand: Operand, _: Random) -> Operand:
            return replace(operand, layout=replace(operand.layout, **fields))

        family = "offset" if "offset" in fields else "strides"
        return Change("layouts", f"{source.name} {words}", [nth], edit, families=(family,))

    if len(axes) > 1:
        yield change("is a slice of wider rows", gap=8)
        yield (
            change("is row-major", order=())
            if own.order
            else change("is transposed", order=(*axes[:-2], axes[-1], axes[-2]))
        )
    if len(axes) > 3:
        yield change("is channels last", order=(0, *axes[2:], 1))
    yield change("is every second element of its memory", step=2)
    yield change("starts one element into its memory", offset=1)
    if len(axes) > 2:
        yield change("has two outer axes swapped in memory", order=(*axes[:-3], axes[-2], axes[-3], axes[-1]))
    if len(axes) > 1:
        yield change("is a slice of rows that are one element wider", gap=1)
    # A write to such a tensor has no meaning, and the reference may ignore one that the kernel writes to.
    is_written = source.is_ignored or (example.survey is not None and nth in example.survey.written)
    if source.tensor.is_float and not (is_written or source.is_structured):
        yield change("is expanded along its first axis", expanded=(0,))


def layouts(example: Example) -> list[Change]:
    # Strides that are passed as numbers would have to follow.
    chosen = [] if example.takes_strides else range(len(example.sources))
    queues = [
        layouts_of(example, nth)
        for nth in chosen
        if not example.sources[nth].is_fixed and math.prod(example.sources[nth].tensor.shape) > 1
    ]
    subject = example.subject
    # The wrappers change the results, which the caller's `outputs` and `upstream` would no longer fit.
    is_free = is_wanted(subject.grad) and subject.outputs is None and not subject.has_own_upstream
    if is_free and has_own_code(example) and example.results and example.results[0].shape:
        wrappers = {kind: getattr(surroundings(), f"{kind}_upstream") for kind in ("transposed", "sliced", "expanded")}
        words = "the upstream gradient is {}"
        queues.append(
            Change("layouts", words.format(kind), revise=revision(through=own), families=("upstream",))
            for kind, own in wrappers.items()
        )
    return [change for row in itertools.zip_longest(*queues) for change in row if change is not None]


def other_numbers(name: str, value: Any) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        if "dim" in name or "axis" in name:
            return [other for other in (0, 1, -1, 2, -2) if other != value]
        # A negative count, and often 0, means "none".
        return [other for other in dict.fromkeys((value + 1, value - 1, 2 * value, 1)) if 0 < other != value >= 0]
    if value == 0 or abs(value) < 1e-3:
        return [math.copysign(other, value) for other in (0.01, 0.25)]
    return [value * 0.375, (math.copysign(1, value) + value) / 2 if abs(value) < 1 else value * 2.5] * math.isfinite(
        value
    )


def with_number(key: Key, value: Any, draft: Draft) -> Draft:
    return replace(draft, numbers={**draft.numbers, key: value})


def scalars(example: Example) -> list[Change]:
    sizes = {example.counts[site] for steps in example.steps for site in steps if site in example.counts}
    queues = []
    for key, value in example.numbers.items():
        name = example.name_of(key)
        others = [] if key in sizes or key in example.derived else other_numbers(name, value)
        answers = {other: example.is_unchanged_by(Draft(numbers={key: other})) for other in others}
        # One that the reference ignores may mean anything to the kernel.
        if False in answers.values():
            accepted = [other for other, answer in answers.items() if answer is not None]
            revisions = {other: functools.partial(with_number, key, other) for other in accepted}
            queues.append(
                [
                    Change("scalars", f"{name} is {other}", revise=own, families=(name,))
                    for other, own in revisions.items()
                ]
            )
    return [change for row in itertools.zip_longest(*queues) for change in row if change is not None]


def with_parameter(entry: tuple[str, str | None, float], draft: Draft) -> Draft:
    return replace(draft, parameters=(*(own for own in draft.parameters if own[0] != entry[0]), entry))


def parameters(example: Example, notes: list[str]) -> list[tuple[Change, ...]]:
    """All of them drawn afresh, then larger, then with the other sign, and then each by itself."""
    subject = example.subject
    reference: Any = subject.reference(subject.init)
    candidate: Any = subject.candidate(subject.init)
    if not (is_module(reference) and is_module(candidate)):
        return []
    ours, free, partners = state_of(reference), state_of(candidate), {}
    for name in sorted(ours, key=lambda name: name not in free):
        value = native(ours[name])
        for other in sorted(free, key=lambda other: other != name):
            theirs = native(free[other])
            if theirs.shape == value.shape and same_bits(theirs, value.cast(theirs.dtype)):
                partners[name] = other
                del free[other]
                break
    paired = {id(state_of(candidate)[other]) for other in partners.values()}
    held = (x for module in candidate.modules() for x in contents_of(module) if hasattr(x, "is_floating_point"))
    room = max((x.numel() for x in held if id(x) not in paired), default=0)
    names = [name for name, x in ours.items() if x.is_floating_point() and x.element_size() > 1 and x.numel()]
    names = [name for name in names if name in dict(reference.named_parameters()) or "running_" in name]
    # A tensor of the candidate's own may be a packed or folded copy, which would not follow.
    copied = [name for name in names if ours[name].numel() <= room]
    if copied:
        notes.append(f"not drawn afresh, since the candidate may keep its own copy: {', '.join(copied[:4])}")

    def change(name: str, words: str, factor: float) -> Change:
        words = f"the parameter {name} {words}" + ("" if name in partners else ", which the candidate does not have")
        revise = functools.partial(with_parameter, (name, partners.get(name), factor))
        return Change("parameters", words, revise=revise, families=(f"parameter {name}",))

    fresh = tuple(change(name, "is drawn afresh", 1.0) for name in names if name not in copied)
    larger = tuple(change(name, "is 4 times larger", 4.0) for name in names if name not in copied)
    signed = [name for name in names if name not in copied and "running_var" not in name]
    negated = tuple(change(name, "has the other sign", -1.0) for name in signed)
    return [own for own in (fresh, larger, negated, *((one,) for one in fresh[: 16 * (len(fresh) > 1)])) if own]


def calls(example: Example) -> list[Change]:
    subject = example.subject
    reference: Any = subject.reference(subject.init)
    is_bound = any(x.is_fixed or x.is_structured or x.operand.layout.expanded for x in example.sources)
    if not has_own_code(example) or is_bound or subject.candidate(subject.init) is reference:
        return []
    try:
        signature = subject.pose(subject.candidate(subject.init), reference, subject.arguments, False)[0].signature
    except ValueError:
        # The caller has chosen only gradients, which these calls do not judge.
        return []
    updated = frozenset(signature.output_names()[len(signature.output_names()) - len(signature.updated) :])
    if signature.unjudged | updated == set(signature.output_names()):
        return []
    # A reference that keeps a state gives another result after other calls.
    with contextlib.ExitStack() as stack:
        called = called_through(surroundings().after_other_calls, reference, stack)
        repeated = replace(subject, reference=lambda _: called)
        results = (
            repeated.answer(subject.example)
            if is_module(reference) or signature.is_stateful or updated
            else example.results
        )
    if results is None or not all(map(same_bits, results, example.results)):
        return []
    words = "it has been called before, with other values in the same tensors"
    return [Change("calls", words, revise=revision(after_other_calls=True, forward_only=True, unjudged=updated))]
