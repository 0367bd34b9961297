"""The tensors that a function holds in place of the reference's weights, where they cannot be passed to it.

Equal values make a tensor a candidate. A kernel may reach several candidates, such as the reference's own module, so
its first run settles which one it uses.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lastbit import _adapters
from lastbit._call.modules import contents_of, is_module, torch_weights
from lastbit._call.placement import bits
from lastbit._call.reach import Weight
from lastbit._call.signature import Signature, Slot
from lastbit._native import Tensor

# How well a candidate matches a weight, the best first.
SAME_TENSOR, SAME_NAME, SAME_LAST_NAME, SAME_VALUES = range(4)

NO_PARAMETER = "the kernel has no parameter equal to it"
NO_GRADIENT = "the kernel gives its own parameter no gradient that autograd can see"
NO_BUFFER = "the kernel has no buffer of that name and value"
NOT_KEPT = "the kernel does not keep it up to date"


def rank(slot: Slot, candidate: Weight) -> int:
    if slot.weight is None:
        return SAME_VALUES
    matches = (
        candidate.tensor is slot.weight.tensor,
        candidate.name == slot.weight.name,
        candidate.key == slot.weight.key,
    )
    return [*matches, True].index(True)


def native_parts(tensor: Any) -> Tensor:
    return _adapters.to_native(tensor).parts()


def distance(ours: Tensor, theirs: Tensor | None) -> float:
    if theirs is None or ours.shape != theirs.shape:
        return math.inf
    first, second = (bits(x.cast("float64")).view("f8") for x in (ours, theirs))
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.abs(first - second).sum(), nan=math.inf))


def equal_places(weights: Sequence[Weight], inputs: Mapping[int, Tensor], check_dtype: bool) -> dict[Weight, list[int]]:
    """For each weight that equals some of the inputs, their places."""

    def digest(tensor: Tensor) -> bytes:
        return hashlib.sha1(bits(tensor).tobytes(), usedforsecurity=False).digest()

    @functools.cache
    def by_digest(shape: tuple[int, ...], dtype: str) -> dict[bytes, list[int]]:
        found = defaultdict(list)
        for place, x in inputs.items():
            if x.shape == shape and (x.dtype == dtype or (not check_dtype and x.is_float and "float" in dtype)):
                found[digest(x.cast(dtype))].append(place)
        return found

    found = {}
    for weight in weights:
        parts = _adapters.to_parts(weight.tensor.detach())
        kind = tuple(parts.shape), str(parts.dtype).removeprefix("torch.")
        # An unrelated weight of another shape is never read.
        if by_digest(*kind) and (places := by_digest(*kind).get(digest(native_parts(parts)))):
            found[weight] = places
    return found


def owners_of_call(function: Any) -> Iterator[Any]:
    """The module that a function is, or is a method of."""
    while isinstance(function, functools.partial):
        function = function.func
    function = inspect.unwrap(function) if inspect.isroutine(function) else function
    return filter(is_module, (function, getattr(function, "__self__", None)))


@dataclass
class Counterparts:
    # Each candidate, with the places of the inputs that it equals.
    candidates: Mapping[Weight, Sequence[int]] = field(default_factory=dict)
    # The dtype of each of those inputs in the caller's call. None for the reference, which gets the inputs themselves.
    dtypes: Mapping[int, str] | None = None
    # Other tensors that were computed from weights before the call. Their history is not the call's to use up.
    derived: Sequence[Any] = ()
    # The reference's result for some inputs: the gradient, or else the new value. It tells equal candidates apart.
    expected: Mapping[int, Tensor] = field(default_factory=dict)
    # The `id` of each module that was called, and of each tensor that is paired in another way.
    called: set[int] = field(default_factory=set)
    paired: Collection[int] = ()
    # What the first run settles, by the input's place: its candidate, or why it has none.
    gradients: dict[int, Weight | str] | None = None
    buffers: dict[int, Weight | str] | None = None

    @classmethod
    def of_reference(cls, signature: Signature) -> Counterparts:
        own = {n: slot.weight for n, slot in enumerate(signature.slots) if slot.is_captured and slot.weight}
        return cls({weight: [place] for place, weight in own.items()}, gradients=dict(own), buffers=dict(own))

    @property
    def places(self) -> set[int]:
        return {places[0] for places in self.candidates.values()}

    def stand_in(self, weight: Weight, place: int, values: Any) -> Any:
        own = weight.tensor
        is_usual = self.dtypes is not None and str(values.dtype) == f"torch.{self.dtypes[place]}"
        values = _adapters.named("torch").from_parts(values) if own.is_complex() else values
        if self.dtypes is None:
            return values.detach()
        return torch_weights().copy_like(own, values, own.dtype if is_usual else values.dtype)

    @contextlib.contextmanager
    def holding(self, tensors: Sequence[Any], signature: Signature) -> Iterator[None]:
        """The candidates have the values of `tensors` for one pass, forward and backward."""
        with contextlib.ExitStack() as stack:
            for weight, (place, *_) in self.candidates.items():
                values = self.stand_in(weight, place, tensors[place])
                stack.enter_context(torch_weights().holding(weight.tensor, values))
                if weight.is_buffer:
                    stack.callback(weight.owner._buffers.__setitem__, weight.key, weight.tensor)
            for tensor in self.derived if signature.leaves else ():
                stack.enter_context(torch_weights().holding(tensor, tensor.detach()))
            if self.candidates and self.buffers is None and (signature.leaves or signature.updated):
                modules = {id(m): m for w in self.candidates for m in (w.root, w.owner) if m is not None}
                stack.enter_context(torch_weights().noting_calls(modules.values(), self.called))
            yield

    def was_called(self, weight: Weight) -> bool:
        return id(weight.root) in self.called or id(weight.owner) in self.called

    def matched(
        self, signature: Signature, places: Collection[int], results: Mapping[Weight, Any], worst_rank: int
    ) -> dict[int, Weight]:
        """Pairs inputs with those candidates that are among `results`: by name, and then by the nearest result."""
        pairs = [(rank(signature.slots[n], w), n, w) for w in results for n in self.candidates[w] if n in places]
        found: dict[int, Weight] = {}
        for wanted in range(worst_rank + 1):
            taken = set(found.values())
            free = [(n, w) for own, n, w in pairs if own == wanted and n not in found and w not in taken]
            if len(free) > min(len({n for n, _ in free}), len({w for _, w in free})):
                values = {w: native_parts(results[w]) for w in {w for _, w in free}}
                free.sort(key=lambda pair: distance(values[pair[1]], self.expected.get(pair[0])))
            for place, weight in free:
                if place not in found and weight not in taken:
                    found[place] = weight
                    taken.add(weight)
        return found

    def reasons(
        self, places: Collection[int], has_candidate: Callable[[int, Weight], bool], *both: str
    ) -> dict[int, str]:
        offered = {n for w, own in self.candidates.items() for n in own if n in places and has_candidate(n, w)}
        return {place: both[place in offered] for place in places}

    def settle_buffers(self, signature: Signature, places: Collection[int], tensors: Sequence[Any]) -> None:
        """After a forward pass. A module that ran and left its buffer as it was has failed to update it."""

        def is_changed(weight: Weight) -> bool:
            now, place = weight.current(), self.candidates[weight][0]
            before = self.stand_in(weight, place, tensors[place])
            return now is not None and not torch_weights().same_values(now, before)

        changed = {w: w.current() for w in self.candidates if places and is_changed(w)}
        found = self.matched(signature, places, changed, SAME_LAST_NAME)
        # These keep a state in a way of their own.
        other_ways = {id(w.root) for w in changed.keys() - set(found.values())}
        running = {id(w.owner) for w in found.values()}

        def is_due(weight: Weight) -> bool:
            is_counter = weight.tensor.numel() == 1 and not weight.tensor.is_floating_point()
            is_cache = weight.key in getattr(weight.owner, "_non_persistent_buffers_set", ())
            has_run = self.was_called(weight) or id(weight.owner) in running
            return weight.is_buffer and has_run and not (is_counter or is_cache or id(weight.root) in other_ways)

        idle = {w: w.tensor for w in self.candidates if places and w not in changed and is_due(w)}
        found |= self.matched(signature, set(places) - found.keys(), idle, SAME_LAST_NAME)
        reasons = self.reasons(places, lambda n, w: rank(signature.slots[n], w) < SAME_VALUES, NO_BUFFER, NOT_KEPT)
        self.buffers = {**reasons, **found}

    def leaves(self, signature: Signature, places: Collection[int]) -> list[Weight]:
        """The candidates whose gradients may be those of the inputs. A batch norm's buffers must get none."""

        def may_be(weight: Weight, slot: Slot) -> bool:
            return not weight.is_buffer or (slot.weight is not None and slot.weight.is_buffer)

        pairs = self.candidates.items()
        return [w for w, own in pairs if any(n in places and may_be(w, signature.slots[n]) for n in own)]

    def settle_gradients(
        self, signature: Signature, places: Collection[int], gradients: Mapping[Weight, Any], outputs: Sequence[Any]
    ) -> None:
        """After a backward pass. A missing gradient is a fault only where nothing can have hidden it."""
        found = self.matched(signature, places, {w: g for w, g in gradients.items() if g is not None}, SAME_VALUES)
        missing = [weight for weight, gradient in gradients.items() if gradient is None]
        graph, has_own_backward = torch_weights().graph_of(outputs) if missing else (set(), False)
        known = {*self.paired, *(id(weight.tensor) for weight in self.candidates)}

        @functools.cache
        def may_keep_copies(root_id: int) -> bool:
            root = next(weight.root for weight in missing if id(weight.root) == root_id)
            held = (x for module in root.modules() for x in contents_of(module))
            return any(_adapters.framework_of(x) and id(x) not in known for x in held)

        def is_due(weight: Weight) -> bool:
            is_in_sight = self.was_called(weight) and not has_own_backward and not may_keep_copies(id(weight.root))
            return id(weight.tensor) in graph or is_in_sight

        idle = {weight: weight.tensor for weight in missing if is_due(weight)}
        found |= self.matched(signature, set(places) - found.keys(), idle, SAME_VALUES)
        taken = set(found.values())
        self.gradients = {
            **self.reasons(places, lambda _, w: w in gradients and w not in taken, NO_PARAMETER, NO_GRADIENT),
            **found,
        }
