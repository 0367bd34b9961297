"""Pairs a kernel's weights with the reference's."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lastbit._call.counterparts import Counterparts, equal_places, native_parts, owners_of_call
from lastbit._call.effects import same_bits
from lastbit._call.layers import is_layer, weights_of
from lastbit._call.modules import TURN, Borrowed, is_module
from lastbit._call.reach import Reach, plain_name, reach_of
from lastbit._call.runner import Runner
from lastbit._call.signature import Role, Signature
from lastbit._native import Tensor


class Pairs(NamedTuple):
    """The fields of a `Runner` with these names."""

    state: dict[str, int]
    transposed: frozenset[str]
    counterparts: Counterparts
    reached: list[Borrowed]


def is_plain_module(function: Any) -> bool:
    """Whether it is a module or a Paddle layer, and no wrapper from `torch.compile`."""
    return is_layer(function) or (is_module(function) and not hasattr(function, "_orig_mod"))


def borrowed(
    reach: Reach, function: Any, signature: Signature, counterparts: Counterparts, remembers: bool
) -> list[Borrowed]:
    """The modules within reach, but for the function itself and its arguments, which a runner always puts back."""
    known = {id(function), *(id(value) for _, value in signature.arguments.objects())}
    used = {*(id(weight.root) for weight in counterparts.candidates), *map(id, owners_of_call(function))}
    return [Borrowed([root], remembers, id(root) not in used) for root in reach.modules if id(root) not in known]


@dataclass(frozen=True)
class Pairing:
    signature: Signature
    inputs: Sequence[Tensor]
    reference: Runner | None
    check_dtype: bool

    def pairs(self, kernel: Callable[..., Any], framework: str) -> Pairs:
        signature, own = self.signature, weights_of(kernel)
        places = signature.places(Role.WEIGHT)
        # The kernel's first run settles the pairs of the other weights.
        passed = [
            n for n in places if is_layer(kernel) or not (signature.slots[n].is_captured or n in signature.updated)
        ]
        state, transposed = self.by_value(own, passed, is_layer(kernel))
        counterparts, reached = Counterparts(), []
        if signature.has_state and framework == "torch":
            reach = reach_of(kernel, signature.arguments.objects(signature.parameters))
            paired = {id(own[name]) for name in state}
            counterparts = self.counterparts(kernel, reach, set(places) - set(state.values()), paired)
            reached = borrowed(reach, kernel, signature, counterparts, remembers=not signature.is_stateful)
        are_modules = is_plain_module(kernel) and self.reference and is_plain_module(self.reference.function)
        for place in sorted(set(passed) & set(signature.leaves or ()) - set(state.values())):
            slot = signature.slots[place]
            if not signature.has_state or (
                are_modules and not (slot.is_captured or counterparts.leaves(signature, [place]))
            ):
                raise ValueError(
                    f"the candidate has no parameter equal to the reference's {slot.name!r}, so their gradients "
                    "cannot be compared: build both modules after the same seed, or load one's state_dict into the "
                    "other"
                )
        return Pairs(state, transposed, counterparts, reached)

    def by_value(
        self, state: Mapping[str, Any], places: Collection[int], is_paddles: bool
    ) -> tuple[dict[str, int], frozenset[str]]:
        """Pairs a module's state with the inputs in `places` by value, and among equals by name.

        Also gives the names of those that are equal only when transposed, as a Paddle layer's may be.
        """
        slots, shared, transposed = self.signature.slots, {}, set()
        free = {slots[index].name: index for index in places}
        # A buffer that has the name of an updated one is no partner for another weight.
        updated = {slots[n].name.rpartition(".")[2] for n in self.signature.updated if n not in places}
        state = {n: x for n, x in state.items() if plain_name(n) in free or n.rpartition(".")[2] not in updated}
        for name, value in sorted(state.items(), key=lambda item: plain_name(item[0]) not in free) if free else ():
            forms = list(map(native_parts, [value, value.T] if is_paddles and value.ndim == 2 else [value]))
            for theirs, ours in itertools.product(sorted(free, key=lambda other: other != plain_name(name)), forms):
                other = self.inputs[free[theirs]]
                is_exact = self.check_dtype or is_paddles
                if ours.shape == other.shape and same_bits(ours, other if is_exact else other.cast(ours.dtype)):
                    shared[name] = free.pop(theirs)
                    transposed |= set() if ours is forms[0] else {name}
                    break
        return shared, frozenset(transposed)

    def counterparts(
        self, kernel: Callable[..., Any], reach: Reach, places: set[int], paired: set[int]
    ) -> Counterparts:
        """For the inputs in `places`. `paired` has the `id` of each of the kernel's tensors that is taken."""
        signature, inputs = self.signature, {place: self.inputs[place] for place in sorted(places)}
        weights = [weight for weight in reach.weights if id(weight.tensor) not in paired]
        with TURN.lock:
            candidates = equal_places(weights, inputs, self.check_dtype)
            derived = [w.tensor for w in weights if candidates and w not in candidates and not w.tensor.is_leaf]
        judged = {*(signature.leaves or ()), *signature.updated}
        offers = [[place for place in own if place in judged] for own in candidates.values()]
        is_ambiguous = any(len(own) > 1 for own in offers) or sum(map(len, offers)) > len(set().union(*offers))
        expected = self.reference_results() if is_ambiguous else {}
        called = set(map(id, owners_of_call(kernel)))
        return Counterparts(candidates, {n: x.dtype for n, x in inputs.items()}, derived, expected, called, paired)

    def reference_results(self) -> dict[int, Tensor]:
        """The new value or the gradient of each input that has one."""
        leaves = self.signature.leaves or ()
        places = (*self.signature.updated, *leaves)
        # Not every operator runs in 16 bits.
        with contextlib.suppress(RuntimeError, TypeError):
            if self.reference is not None:
                results = replace(self.reference, once=True)(self.inputs)
                return dict(zip(places, results[len(results) - len(places) - len(leaves) :], strict=False))
        return {}
