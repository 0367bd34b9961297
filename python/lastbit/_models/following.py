"""Runs the original in the port's footsteps.

Wherever a call has a partner, its arguments and results are replaced by the port's. So no error is inherited, and what
the port chose, such as a router's experts, holds for what follows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from lastbit._call.arguments import Arguments
from lastbit._lowering.trace import Interceptor, tensors_in
from lastbit._models import pairing
from lastbit._models.calls import AFTER, RETURNED, Call, Recording, by_path
from lastbit._models.layouts import Layouts, padding_mask
from lastbit._models.sides import Model, Side, is_within
from lastbit._models.values import (
    INSIDE,
    Store,
    Stored,
    address,
    broken_elements,
    found,
    is_mask,
    is_same,
    mapped,
    on_host,
    saturated,
)


@dataclass(eq=False)
class Pair:
    """One call in both models."""

    port: Call
    original: Call
    # From the names of the original's tensors to the port's.
    inputs: dict[str, str]
    outputs: dict[str, str] = field(default_factory=dict)
    children: list[Pair] = field(default_factory=list)
    parent: Pair | None = None
    # The same module gives a result of another shape.
    is_misshapen: bool = False

    @property
    def root(self) -> Pair:
        return self if self.parent is None else self.parent.root

    @property
    def reads(self) -> set[int]:
        """The addresses that the original's call reads, outside the pairs inside it."""
        inner, waiting, reads = {child.original for child in self.children}, [self.original], set()
        while waiting:
            reads |= (call := waiting.pop()).reads
            waiting += [child for child in call.children if child not in inner]
        return reads

    @property
    def has_other_layout(self) -> bool:
        return any(x.is_derived for x in (*self.port.inputs.values(), *self.port.outputs.values()))

    def walk(self) -> Iterator[Pair]:
        """Each pair after those inside it."""
        for child in self.children:
            yield from child.walk()
        yield self

    def given(self) -> Iterator[tuple[str, Stored, Stored]]:
        """The original's name for each paired input, the port's tensor and the original's."""
        return ((name, self.port.inputs[own], self.original.inputs[name]) for name, own in self.inputs.items())

    def results(self) -> Iterator[tuple[str, Stored, Stored]]:
        return ((name, self.port.outputs[own], self.original.outputs[name]) for name, own in self.outputs.items())


class Reads(Interceptor):
    """Notes the memory that each module's own code reads, and which tensors are activations."""

    def __init__(self, stack: list[Call], activations: set[int]) -> None:
        super().__init__()
        self.stack, self.activations, self.is_paused = stack, activations, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.overloadpacket.__name__
        if not self.is_paused:
            takes_no_values = name.startswith("new_") or name.endswith("_like")
            read = set() if takes_no_values else set(map(address, tensors_in((args, tuple((kwargs or {}).values())))))
            self.stack[-1].reads |= read
            mark = self.activations.add if read & self.activations else self.activations.discard
            for tensor in tensors_in(result):
                mark(address(tensor))
        return result


class Following(Recording):
    def __init__(self, model: Model, store: Store, port: Call, partners: pairing.Partners) -> None:
        self.port, self.partners, self.theirs = port, partners, by_path(port)
        super().__init__(model, store, {path: self.theirs.get(own, []) for path, own in partners.of.items()})
        self.reads = Reads(self.stack, {address(model.weights[name]) for name in model.parameters})
        # The calls that have a partner so far, and the port's calls that are taken.
        self.pairs: dict[Call, Pair] = {}
        self.taken: set[Call] = set()
        self.layouts = Layouts(partners, padding_mask(partners.called[1][""][0].inputs))
        # The arguments of the running calls, as their callers hold them.
        self.held: dict[Call, dict[str, Any]] = {}
        self.carried: set[Stored] = set()

    def follow(self, arguments: Arguments, grad: bool) -> Pair:
        given = found((arguments.args, arguments.kwargs)).values()
        self.reads.activations |= {address(x) for x in given if x.is_floating_point() and not is_mask(x)}
        # A weight whose cast is cached would not be read.
        torch.clear_autocast_cache()
        with self.reads:
            root = self.run(arguments, grad)
        return self.tree(root, self.pairs[root])

    def tree(self, call: Call, pair: Pair) -> Pair:
        for child in call.children:
            inner = self.pairs.get(child)
            if inner is None or any(inner.port.overlaps(other.port) for other in pair.children):
                self.tree(child, pair)
            else:
                inner.parent = pair
                pair.children.append(self.tree(child, inner))
        return pair

    def handle(self, path: str, run: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def resumed(*args: Any, **kwargs: Any) -> Any:
            self.reads.is_paused = False
            try:
                return run(*args, **kwargs)
            finally:
                self.reads.is_paused = True

        self.reads.is_paused = True
        try:
            return super().handle(path, resumed, args, kwargs)
        finally:
            self.reads.is_paused = False

    def put(self, name: str, tensor: Any) -> Stored:
        stored = super().put(name, tensor)
        stored.is_activation |= address(tensor) in self.reads.activations
        return stored

    def partner(self, call: Call) -> Call | None:
        outer = next((self.pairs[outer].port for outer in reversed(self.stack) if outer in self.pairs), None)
        if outer is None:
            return Call.of_steps([self.port])
        calls = self.theirs.get(self.partners.of[call.path], []) if call.path in self.partners.of else []
        count = len(self.partners.called[1].get(call.path, []))
        inside = [[x for x in calls if step.holds(x) and x not in self.taken] for step in outer.steps]
        if not all(inside):
            return None
        if count <= 1:
            return Call.of_steps([x for own in inside for x in own])
        # Where one side calls a module more often in each step, which call is which is not known.
        return Call.of_steps([own[0] for own in inside]) if len(calls) == count * len(inside) else None

    def entering(self, call: Call, arguments: dict[str, Any]) -> dict[str, Any]:
        if (port := self.partner(call)) is None:
            return arguments
        self.taken.update(port.steps)
        inputs, port.inputs = self.layouts.paired(port.path, [x.inputs for x in port.steps], call.inputs)
        pair = Pair(port, call, inputs)
        needed = {name for name, x in call.inputs.items() if x.is_activation and x.is_float and INSIDE not in name}
        if needed - pair.inputs.keys() and not (self.port in port.steps or port.obstacle):
            return arguments
        self.pairs[call], self.held[call] = pair, arguments
        result: dict[str, Any] = self.replaced(arguments, "", pair.given())
        return result

    def leaving(self, call: Call, result: Any) -> Any:
        # A carried sum was written to an argument of a module inside it, and not by the original itself.
        for key in [key for key in call.changed if call.outputs.get(key + AFTER) in self.carried]:
            del call.changed[key], call.outputs[key + AFTER]
        if (pair := self.pairs.get(call)) is None:
            return result
        port, arguments = pair.port, self.held.pop(call)
        pair.outputs, port.outputs = self.layouts.paired(port.path, [x.outputs for x in port.steps], call.outputs)
        first = next((name for name in call.outputs if not name.endswith(AFTER)), None)
        is_comparable = first in pair.outputs or (first is None and call.outputs.keys() <= pair.outputs.keys())
        shared = (name for name in call.outputs.keys() & pair.port.outputs.keys() if INSIDE not in name)
        has_other_shapes = any(call.outputs[name].shape != pair.port.outputs[name].shape for name in shared)
        pair.is_misshapen = has_other_shapes and self.has_same_form(pair)
        if not (is_comparable or pair.is_misshapen or self.port in port.steps or port.error or port.obstacle):
            del self.pairs[call]
            return result
        if (name := self.layouts.carried(port, call, pair.inputs, pair.outputs)) is not None:
            tensor, values = arguments[name], port.outputs[pair.outputs[name + AFTER]].load()
            if not broken_elements(values, on_host(tensor)):
                tensor.data.copy_(saturated(values, tensor.dtype))
            self.store.remember(tensor, call.outputs[name + AFTER])
            self.carried.add(call.outputs[name + AFTER])
        return self.replaced(result, RETURNED, pair.results())

    def has_same_form(self, pair: Pair) -> bool:
        """Whether both modules are of one class, with weights and inputs of the same shapes."""

        def form(side: Side, call: Call) -> tuple[Any, ...]:
            weights = (tuple(x.shape) for name, x in side.weights.items() if is_within(name, call.path))
            return side.kinds.get(call.path), sorted(weights), [x.shape for x in call.inputs.values()]

        # A rank may hold only a part of a result.
        is_whole = len(pair.port.steps) == 1 and not pair.port.is_distributed
        return is_whole and form(self.partners.port, pair.port) == form(self.model, pair.original)

    def replaced(self, value: Any, prefix: str, pairs: Iterator[tuple[str, Stored, Stored]]) -> Any:
        """The structure with the port's values. The new tensors count as the ones that they replace."""
        partners = {name: (ours, theirs) for name, ours, theirs in pairs}
        made: dict[tuple[Stored, int], Any] = {}

        def convert(name: str, tensor: Any) -> Any:
            if name not in partners:
                return tensor
            ours, theirs = partners[name]
            if (ours, id(tensor)) not in made:
                values, own = ours.load(), on_host(tensor)
                if is_same(values, own) or broken_elements(values, own):
                    return tensor
                twin = torch.empty_like(tensor).copy_(saturated(values, tensor.dtype))
                twin = made[ours, id(tensor)] = self.model.tracked(twin) if tensor.requires_grad else twin
                (self.reads.activations.add if theirs.is_activation else self.reads.activations.discard)(address(twin))
                self.store.remember(twin, theirs)
            return made[ours, id(tensor)]

        twin = mapped(value, convert, prefix, states=False)
        return twin if made else value
