"""Tells the kernel's side of an assertion from the reference's, and cuts both at the inputs that they share."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import torch

from lastbit._audit.measures import Pair, peeled
from lastbit._audit.replay import Program, contents, tensor_of
from lastbit._audit.tape import Call, Ref, Step, Value, ancestry, aten_step, same_bytes, same_layout

NO_ANCESTRY = (
    "the expected tensor is not computed from the kernel's inputs by steps that lastbit can follow: "
    "it is a constant, was loaded, or went through NumPy or other code outside PyTorch"
)
REFERENCE_WORDS = re.compile(r"(?<![a-z])(ref|reference|expected|naive|golden|baseline|oracle)(?![a-z])")


@dataclass(frozen=True)
class Sides:
    got: Ref
    expected: Ref
    kernel: Program
    reference: Program
    # For each of the reference's leaves that the kernel got too, the kernel's own value of it.
    shared: dict[Value, Value]
    # The outermost calls that have a part in the kernel's result, and none in the reference's.
    calls: tuple[Call, ...]

    @property
    def references_calls(self) -> set[Call]:
        """Those that have a part in the reference's result, and none in the kernel's."""
        own, others = (
            {call for step in side.steps for call in step.around()} for side in (self.reference, self.kernel)
        )
        return own - others


def by_aten(value: Value) -> list[Value]:
    return step.reads if (step := aten_step(value)) is not None else []


def calls_behind(expected: Ref) -> set[Call]:
    """Those with a part in computing it. None of them is the kernel's call."""
    steps = {step for value in ancestry([expected.value], by_aten) if (step := aten_step(value)) and step.reads}
    return {call for step in steps for call in step.around()}


def kernel_program(got: Ref, others: set[Call], stops: Collection[Value]) -> Program:
    """It makes the outermost calls again, and so follows the kernel's own branches."""

    def program(may_call: bool) -> Program:
        def maker(value: Value) -> Step | None:
            calls = (call for call in value.calls[::-1] if call not in others)
            usable = (call for call in calls if may_call or call.is_function or call.backward or not has_gradient(call))
            return None if value in stops else next(usable, None) or value.step

        return Program.of([got], maker)

    whole = program(may_call=True)
    # A backward pass reads what its forward pass left inside a call.
    return program(may_call=False) if any(step.backward for step in whole.steps) else whole


def has_gradient(call: Call) -> bool:
    return any(ref is not None and ref.requires_grad for ref in call.results)


def outermost(steps: Iterable[Step], others: set[Call]) -> tuple[Call, ...]:
    chains = ([own for own in (step, *step.around()) if isinstance(own, Call) and own not in others] for step in steps)
    return tuple(dict.fromkeys(chain[-1] for chain in chains if chain))


def values_behind(got: Ref, others: set[Call]) -> dict[Value, None]:
    """All that may have a part in it. A call may have read any of its arguments."""

    def sources(value: Value) -> Iterator[Value]:
        for step in filter(None, (value.step, *value.calls)):
            for own in (step, *step.around()):
                yield from own.reads if own not in others else ()

    return ancestry([got.value], sources)


def twin_of(value: Value, among: Iterable[Value]) -> Value | None:
    """A value that was made apart from this one with the same contents, as from the same seed."""
    if (content := value.content) is None:
        return None
    for other in among:
        if other.content is not None and same_layout(other.cover, value.cover) and same_bytes(other.content, content):
            elements = content.view(-1, value.cover.dtype.itemsize)
            # Zeros are equal by chance.
            return other if value.source == "drawn" or not (elements == elements[:1]).all() else None
    return None


def split(got: Ref, expected: Ref, is_open: set[Call]) -> Sides:
    others = calls_behind(expected) | is_open
    behind = values_behind(got, others)
    own = ancestry([expected.value], by_aten)
    inputs = [value for value in behind if value not in own and value.content is not None and value is not got.value]
    inputs = [value for value in inputs if all(call in others for call in value.calls)]
    shared: dict[Value, Value] = {}

    def maker(value: Value) -> Step | None:
        is_result = value is expected.value or bool(value.calls)
        if twin := value if value in behind else None if is_result else twin_of(value, inputs):
            shared[value] = twin
        return None if value in shared else aten_step(value)

    reference = Program.of([expected], maker)
    kernel = kernel_program(got, others, set(shared.values()))
    return Sides(got, expected, kernel, reference, shared, outermost(kernel.steps, others))


def agrees(a: torch.Tensor, b: torch.Tensor) -> bool:
    """But for the order of atomic additions."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if same_bytes(*(x.resolve_conj().resolve_neg().reshape(-1).contiguous().view(torch.uint8) for x in (a, b))):
        return True
    if not a.is_floating_point():
        return False
    unit, a, b = torch.finfo(a.dtype).eps, a.cpu().double(), b.cpu().double()
    is_finite = a.isfinite() & b.isfinite()
    rest_is_same = torch.equal(a[~is_finite].nan_to_num(1.0), b[~is_finite].nan_to_num(1.0))
    return rest_is_same and bool((a - b)[is_finite].norm() <= unit * b[is_finite].norm())


def obstacle_in(sides: Sides) -> str | None:
    """Why this is not the reference. A complete one gives the expected tensor again."""
    reference = sides.reference
    if not sides.shared:
        return NO_ANCESTRY
    if opaque := next((step for step in reference.steps if step.is_opaque), None):
        return f"both sides are kernels: the expected tensor comes from {opaque.op}, which has no formula"
    unseen = (leaf for leaf in reference.leaves if leaf.calls and leaf not in sides.shared and leaf.source != "drawn")
    if own := next((leaf for leaf in unseen if set(leaf.calls).isdisjoint(sides.calls)), None):
        return f"both sides are kernels: the expected tensor comes from {own.calls[-1].name}, whose steps are unseen"
    if sides.got.value in sides.shared and sides.got.value is not sides.expected.value:
        return "one side is computed from the other, so there is no kernel beside a reference"
    again = reference.run({leaf: contents(leaf) for leaf in reference.leaves}, {})[0]
    if not agrees(again, tensor_of(sides.expected)):
        return "both sides are kernels: PyTorch's own operators do not give the expected tensor"
    return None


def reference_score(sides: Sides, test_file: str) -> tuple[int, ...]:
    """Where both sides are made of PyTorch's operators, the higher one is the reference."""
    steps = [step for step in sides.reference.steps if step.reads]
    is_named = is_named_reference(sides.references_calls)
    files = [(step.origin.source or test_file).rpartition(":")[0] or test_file for step in steps]
    is_in_test = all(name == test_file for name in files)
    sizes = (
        ref.view.dtype.itemsize for step in steps for ref in step.results if ref and ref.view.dtype.is_floating_point
    )
    return is_named, sides.expected.view.dtype.itemsize, is_in_test, max(sizes, default=0)


def is_named_reference(calls: Iterable[Call]) -> bool:
    names = (re.sub(r"(?<=[a-z])(?=[A-Z])", "_", call.name.rpartition(">.")[2]).lower() for call in calls)
    return any(map(REFERENCE_WORDS.search, names))


def is_copy(pair: Pair) -> bool:
    first, second = (peeled(ref, past_calls=True) for ref in pair)
    if first.value is not second.value or not same_layout(first.view, second.view):
        return False
    source = tensor_of(first)
    return all(agrees(source.to(own.device, own.dtype).reshape(own.shape), own) for own in map(tensor_of, pair))


def sides_of(pair: Pair, is_open: set[Call], test_file: str) -> Sides | str:
    """Or why neither side is a reference."""
    first, second = pair
    if first.count != second.count or not math.prod(first.view.shape):
        return "one side is broadcast, so it is no reference for each element"
    # By custom the expected tensor comes second.
    orders = [split(first, second, is_open), split(second, first, is_open)]
    orders.sort(key=lambda sides: (bool(sides.shared), *reference_score(sides, test_file)), reverse=True)
    obstacles = []
    for sides in orders:
        if (obstacle := obstacle_in(sides)) is None:
            if is_named_reference(sides.calls) and not is_named_reference(sides.references_calls):
                return "the reference is not made of PyTorch's operators, so it has no formula"
            return sides
        obstacles.append(obstacle)
    first_inputs, second_inputs = (values_behind(ref, is_open).keys() for ref in pair)
    if obstacles[0] == NO_ANCESTRY and first_inputs & second_inputs:
        functions = [
            {call.name for call in sides.kernel.steps if getattr(call, "is_function", False)} for sides in orders
        ]
        is_itself = functions[0] == functions[1] != set()
        return "both sides are kernels: " + ("it is compared with itself" if is_itself else "neither has a formula")
    return obstacles[0]
