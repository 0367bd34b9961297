"""Which inputs of an assertion may get other values, and what keeps its kernel from being called again."""

from __future__ import annotations

from collections.abc import Collection

from lastbit._audit.replay import Program
from lastbit._audit.sides import Sides, by_aten
from lastbit._audit.tape import Call, Ref, Tape, Value, ancestry
from lastbit._call.arguments import positional_names

# A tensor that is made from random numbers by these alone can hold any values.
FREE = frozenset({"_to_copy", "clone", "copy", "mul", "div", "add", "sub", "neg"})


def is_free(value: Value) -> bool:
    """Whether the test gave it no structure that the kernel may rely on, such as rows that sum to one."""

    def keeps_freedom(own: Value) -> bool:
        return own.source in ("drawn", "outside") if own.step is None else own.step.name.removesuffix("_") in FREE

    return value.cover.dtype.is_floating_point and all(map(keeps_freedom, ancestry([value], by_aten)))


def is_alike_throughout(value: Value) -> bool:
    """For a free value: whether one distribution gave all its elements."""
    return all(len(by_aten(own)) <= 1 for own in ancestry([value], by_aten))


def names_of(sides: Sides) -> list[str]:
    """For each of the reference's leaves, what a call that gets it calls it."""
    known: dict[Value, str] = {}
    for call in (*sides.calls, *sorted(sides.references_calls, key=lambda call: call.time)):
        for name, ref in {
            **dict(zip(parameters_of(call), call.args, strict=False)),
            **call.kwargs,
            **call.state,
        }.items():
            if isinstance(ref, Ref) and name not in known.values():
                known.setdefault(ref.value, name)
    return [known.get(sides.shared.get(leaf, leaf), f"input_{nth}") for nth, leaf in enumerate(sides.reference.leaves)]


def parameters_of(call: Call) -> list[str]:
    """Of a `Function`, without its context."""
    if call.is_function:
        return list(positional_names(call.op.__self__.forward))[1:]
    return [] if call.backward else list(positional_names(call.op))


def out_of_reach(kernel: Program, tape: Tape) -> set[Value]:
    """A module may have packed its weights, and a function may find a tensor elsewhere than in its arguments."""
    found: set[Value] = set()
    for call in (step for step in kernel.steps if isinstance(step, Call)):
        read = {own for step in tape.steps[call.time + 1 : call.end] for own in step.reads if own.time <= call.time}
        saved = {own for own in read if call.forward is not None and own.time > call.forward.time}
        found |= {ref.value for ref in call.state.values()} | ancestry(read - saved - set(call.reads), by_aten).keys()
    return found


def varied_inputs(sides: Sides, tape: Tape) -> set[Value]:
    """The reference's leaves to which both sides would follow other values, and to which no other leaf is tied."""
    kernel = sides.kernel
    leaves = {*sides.reference.leaves, *kernel.leaves}
    needed = leaves | {own for step in kernel.steps for own in step.reads}
    sources = {leaf: (ancestry([leaf], by_aten).keys() - {leaf}) & needed for leaf in leaves}
    tied = {own for leaf, found in sources.items() if found for own in (leaf, *found)}
    reached = set(kernel.leaves) - out_of_reach(kernel, tape) - tied
    # Equal contents of two computed values may be a matter of these inputs.
    alike = (leaf for leaf, twin in sides.shared.items() if twin is leaf or leaf.step is twin.step is None)
    return {leaf for leaf in alike if sides.shared[leaf] in reached and leaf not in tied and is_free(leaf)}


def reads_by(side: Program, sides: Sides, inputs: Collection[Value], tape: Tape) -> list[Ref]:
    """What Python read of the inputs before a side's last step, and may have used in that side as a constant."""
    is_kernel, end = side is sides.kernel, max((step.time for step in side.steps), default=0)
    around = {call for step in side.steps for call in step.around()}

    def stays_inside(call: Call) -> bool:
        """What a helper or another call with tensor results reads steers nothing. A repeated call reads again."""
        return call in tape.helpers or (call not in around and bool(call.results or call.writes))

    reads = [
        ref
        for time, ref, call in tape.reads
        if time <= end and ref.value not in tape.measured
        if call is None or not any(map(stays_inside, (call, *call.around())))
    ]
    if not reads:
        return []
    following, others = set(inputs), set() if is_kernel else set(sides.kernel.steps)
    for step in tape.steps[:end]:
        if not (isinstance(step, Call) or step in others or following.isdisjoint(step.reads)):
            following.update((ref.value for ref in step.results if ref), (value for _, value in step.writes))
    results = {ref.value for call in sides.calls for ref in call.results if ref}
    return [ref for ref in reads if ref.value in following and ref.value not in results]


def obstacle_to_reruns(sides: Sides, varied: Collection[Value], tape: Tape) -> str | None:
    if own := next((step.obstacle for step in sides.kernel.steps if step.obstacle), None):
        return own
    if any(call.autocast for call in sides.calls):
        return "it ran under autocast"
    if not varied:
        return "it has no input of plain random floats"
    if any(reads_by(side, sides, varied, tape) for side in (sides.reference, sides.kernel)):
        return "Python read values of its inputs, and other values could take another path"
    if any(leaf not in sides.shared and leaf.calls for leaf in sides.reference.leaves):
        return "the reference uses a result that was written unseen"
    return None
