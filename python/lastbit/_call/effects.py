"""Finds what a reference does to its arguments, and poisons the memory that it only writes."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lastbit import _adapters, _native
from lastbit._call.omissions import grouped
from lastbit._call.placement import bits, bits_of, filled
from lastbit._call.runner import Called, Runner
from lastbit._call.signature import Role, Signature
from lastbit._native import Tensor


class Output(NamedTuple):
    dtype: str
    shape: Sequence[int]


def widened(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x.cast("float64") if x.is_float else x for x in inputs]


def same_bits(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and np.array_equal(bits(first), bits(second))


def with_results(signature: Signature, called: Called, in_place: Sequence[str]) -> Signature:
    """Adds what one run of the reference returned, and which arguments it left changed."""
    returned = tuple(name for name, _ in called.returned)
    if not signature.has_effects:
        return replace(signature, returned=returned)
    # A cache that the function fills and returns is judged once.
    values = {id(value) for _, value in called.returned}
    replaced = {name for name, x in called.after.items() if x is not called.before.get(name) and id(x) not in values}
    changed = tuple(name for name in called.after if name in replaced or name in in_place)
    echoes = {name: own for name, value in called.returned for own in changed if value is called.after[own]}
    sources = zip(signature.argument_names(), signature.placement.sources, strict=True)
    updated = signature.changing((source.input for name, source in sources if name in in_place), role=Role.UPDATED)
    return replace(updated, returned=returned, changed=changed, echoes=echoes)


def with_updates(signature: Signature, called: Called, inputs: Sequence[Tensor]) -> Signature:
    """Adds the weights that one run of the reference left with other values."""
    updated, rebuilt = [], {}
    for place, tensor in sorted(called.weights.items()):
        before, after = inputs[place], None if tensor is None else _adapters.to_native(tensor).parts()
        if after is None or (after.shape, after.dtype) != (before.shape, before.dtype):
            rebuilt[signature.slots[place].name] = "the reference gives it another shape or dtype, as it would a cache"
        elif not same_bits(before, after):
            updated.append(place)
    return replace(signature, updated=tuple(updated), skipped=(*signature.skipped, *grouped("update of", rebuilt)))


def by_running(runner: Runner, inputs: Sequence[Tensor]) -> tuple[Signature, list[Output]]:
    """The signature with the reference's results, and what its outputs are like."""
    adapter, signature = runner.adapter, runner.signature
    with runner.running():
        tensors = runner.copies(inputs)[0]
        passed = signature.placement.arguments(tensors, adapter)
        earlier = [(adapter.version(x), _adapters.to_native(x).copied()) for x in passed]
        called = runner.forward(tensors, with_weights=signature.has_state)
        # A write may leave the bits as they were, and a raw pointer's write is not counted.
        in_place = [
            name
            for (name, x), (version, values), source in zip(
                called.before.items(), earlier, signature.placement.sources, strict=True
            )
            if not same_bits(values, _adapters.to_native(_adapters.stored_parts(x)))
            or (adapter.version(x) != version and len(signature.placement.members[source.input]) == 1)
        ]
        signature = with_results(signature, called, in_place)
        signature = with_updates(signature, called, inputs) if signature.has_state else signature
        outputs = map(_adapters.to_native, replace(runner, signature=signature).outputs(called))
        return signature, [Output(y.dtype, y.shape) for y in outputs]


def opposite(tensor: Tensor) -> Any:
    return bits(tensor) ^ 1 if tensor.dtype == "bool" else ~bits(tensor)


class Trial:
    """Runs the reference with other values in one input, to see whether it reads them."""

    def __init__(self, runner: Runner, inputs: Sequence[Tensor]) -> None:
        self.runner = runner
        self.usual = self.results(inputs)

    def results(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and the argument inputs as the reference leaves them."""
        with self.runner.running():
            tensors = self.runner.copies(inputs)[0]
            outputs = self.runner.outputs(self.runner.forward(tensors))
            left = tensors[: len(self.runner.signature.placement.members)]
            return [_adapters.to_native(y).copied() for y in outputs], [_adapters.to_native(x) for x in left]

    def unread(self, inputs: Sequence[Tensor], index: int) -> Any:
        """Which elements of an input the reference overwrites without reading them; None if none."""
        given, (outputs, left) = inputs[index], self.usual

        def with_other(where: Any, values: Any) -> tuple[list[Tensor], list[Tensor]]:
            return self.results([*inputs[:index], filled(given, where, values), *inputs[index + 1 :]])

        if given.is_float:
            # A maximum or a comparison can ignore any one of these.
            others = [bits_of(value, given.dtype) for value in (math.nan, math.inf, -math.inf, 0)]
        else:
            others = [opposite(given), bits(given) ^ 1, bits(given) & 0]
        where = bits(with_other(True, others[0])[1][index]) == bits(left[index])
        where &= bits(left[index]) != others[0]
        is_unread = where.any() and all(all(map(same_bits, with_other(where, x)[0], outputs)) for x in others)
        return where if is_unread else None


def poisoned(runner: Runner, inputs: Sequence[Tensor]) -> tuple[Signature, list[Tensor]]:
    """Gives what the reference only writes values that no kernel can pass with, by leaving them or adding to them."""
    signature, inputs = runner.signature, list(inputs)
    updated = [index for index in signature.places(Role.UPDATED) if not signature.slots[index].held]
    trial = None
    for index in updated:
        # A reference that refuses other values reads them.
        with contextlib.suppress(Exception):
            trial = trial or Trial(runner, inputs)
            if (where := trial.unread(inputs, index)) is None:
                continue
            given, right = inputs[index], trial.usual[1][index]
            if not given.is_float:
                inputs[index] = filled(given, where, opposite(right))
            elif where.all():
                inputs[index] = filled(given, where, bits_of(math.nan, given.dtype))
            else:
                # The rest of a cache holds numbers, so a kernel may rely on finite ones here too.
                noise = _native.draw("uniform(1,2)", 0, "poison", given.dtype, given.shape)
                harmless = (bits(given) << 1 == 0) | (bits(given) == bits(right))
                inputs[index] = filled(given, where & harmless, bits(noise))
            if where.all():
                signature = signature.changing([index], role=Role.WRITTEN)
    return replace(signature, placement=signature.placement.guarding(signature.places(Role.WRITTEN))), inputs
