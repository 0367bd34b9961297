"""A pair of calls as two functions of the same inputs.

The calls inside it that have partners are *pinned*: they do not run, and their recorded results are inputs. What it
hands to them is an output. So only its own code is left to judge.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lastbit._models.calls import Call
from lastbit._models.following import Pair
from lastbit._models.layouts import padding_mask
from lastbit._models.rows import Rows
from lastbit._models.sides import Autocast, Model, is_within
from lastbit._models.values import INSIDE, Stored, broken_elements, distance, saturated
from lastbit._models.weights import Weight, Weights

PORT, ORIGINAL = 0, 1
# Stands for the call itself, among the numbers of its pinned calls.
OWN = -1


@dataclass(frozen=True)
class Input:
    value: torch.Tensor
    # Where the port has it.
    device: str
    is_held: bool
    has_gradient: bool


class Output(NamedTuple):
    # The pinned call that it is handed to, or OWN.
    call: int
    # For each side.
    names: tuple[str, str]
    recorded: tuple[Stored, Stored]


def call_of(pair: Pair, side: int) -> Call:
    return pair.original if side == ORIGINAL else pair.port


def steps_of(pair: Pair, side: int) -> tuple[Call, ...]:
    return (pair.original,) if side == ORIGINAL else pair.port.steps


def running(call: Call, pinned: Collection[Call]) -> Iterator[Call]:
    """The calls that are made when it runs, in order. Nothing inside a pinned call is."""
    yield call
    for child in call.children if call not in pinned else ():
        yield from running(child, pinned)


def fresh_name(text: str, taken: Any) -> str:
    name = re.sub(r"\W", "_", text, flags=re.ASCII).strip("_")
    name = name if name[:1].isalpha() else f"module_{name}"
    return next(x for x in (name, *(f"{name}_{nth}" for nth in range(2, len(taken) + 3))) if x not in taken)


class Unit:
    def __init__(self, pair: Pair, weights: Weights, *, whole: bool = False, caches: bool = True) -> None:
        """`whole` pins nothing. Without `caches`, what it stores in one is no output."""
        self.pair, self.sides = pair, (weights.port, weights.original)
        self.original = weights.original
        self.pinned = [] if whole else [x for x in pair.children if x.port.outputs and x.original.outputs]
        # The number of the pinned pair that each recorded call belongs to.
        self.pins = {x: nth for nth, child in enumerate(self.pinned) for x in (*child.port.steps, child.original)}
        made = [[x for step in steps_of(pair, side) for x in running(step, self.pins)] for side in (PORT, ORIGINAL)]
        # For each side, the calls that really run; and all that are made inside it, by module and number.
        self.calls = [[call for call in made[side] if call not in self.pins] for side in (PORT, ORIGINAL)]
        self.inner = [numbered(x for x in made[side] if x not in steps_of(pair, side)) for side in (PORT, ORIGINAL)]
        # Whether the port's side can run again. It may need the model around it for that, as with a paged cache.
        self.can_run = weights.port.can_run and not any(call.is_distributed for call in self.calls[PORT])
        self.needs_model = False
        self.reads = set().union(*(call.reads for call in self.calls[ORIGINAL]))
        self.autocast = autocast_of(pair.port), autocast_of(pair.original)
        # The original then runs in the port's dtypes, so that it has the roundings which those call for.
        self.adapts = weights.dtypes_differ or self.autocast[PORT] != self.autocast[ORIGINAL]
        self.inputs: dict[str, Input] = {}
        self.outputs: dict[str, Output] = {}
        # For each side, the input that stands for a tensor: by its call and name, or else by its identity.
        # The original gets the sum of two where the port carries both.
        self.bound: tuple[dict[Any, tuple[str, ...]], dict[Any, tuple[str, ...]]] = ({}, {})
        # For each of the port's recorded tensors that an input holds in another layout: its rows, and its step.
        self.layouts: dict[Stored, tuple[Rows, int]] = {}
        # The port's recorded inputs were NaN or infinite, so the original's are used.
        self.is_mended = False
        # For some outputs, the elements that both sides give as zeros, since they mean nothing.
        self.ignored: dict[str, torch.Tensor] = {}
        self.add_outputs(caches)
        self.add_inputs()
        self.add_weights(weights)
        self.ignore_absent_rows()

    def label(self, call: int, name: str) -> str:
        inner = self.pinned[call].port.path if call != OWN else ""
        outer = self.pair.port.path
        return f"{inner[len(outer) :] if is_within(inner, outer) else inner}.{name}"

    def sources(self) -> Iterator[tuple[int, str, str, Stored, Stored]]:
        """What its own code gets, as the call, the port's and the original's name, and their tensors."""
        for name, ours, theirs in self.pair.given():
            yield OWN, self.pair.inputs[name], name, ours, theirs
        for nth, child in enumerate(self.pinned):
            handed = {(ours, theirs) for _, ours, theirs in child.given()}
            for name, ours, theirs in child.results():
                if (ours, theirs) not in handed:
                    yield nth, child.outputs[name], name, ours, theirs

    def add_outputs(self, caches: bool) -> None:
        """A tensor that both sides only pass along is left out."""
        known = {(ours, theirs) for *_, ours, theirs in self.sources()}
        places = [(nth, child.inputs, child.given()) for nth, child in enumerate(self.pinned)]
        for nth, names, tensors in (*places, (OWN, self.pair.outputs, self.pair.results())):
            for name, ours, theirs in tensors:
                if (ours, theirs) not in known and (caches or INSIDE not in name):
                    known.add((ours, theirs))
                    label = fresh_name(self.label(nth, name), self.outputs)
                    self.outputs[label] = Output(nth, (names[name], name), (ours, theirs))

    def add_inputs(self) -> None:
        shown = {stored for output in self.outputs.values() for stored in output.recorded}
        sources = [
            (source, bool(source[4].addresses & self.reads or shown & {*source[3:]})) for source in self.sources()
        ]
        # Other values for some inputs would not fit the tensors that only one side gets.
        is_frozen = self.has_lone_activations()
        for (call, own, name, ours, theirs), is_used in sorted(sources, key=lambda entry: not entry[1]):
            if not (is_used or ours in self.bound[PORT] or (call == OWN and INSIDE not in name)):
                continue
            is_held = is_frozen or not (is_used and theirs.is_activation)
            is_broken = ours not in self.bound[PORT] and broken_elements(ours.load(), theirs.load()) > 0
            self.is_mended |= is_broken
            for nth, term in enumerate(ours.terms or (ours,)):
                if term not in self.bound[PORT]:
                    value = term.load()
                    if is_broken:
                        value = torch.zeros_like(value) if nth else saturated(theirs.load(), value.dtype)
                    label = fresh_name(self.label(call, name) + "_residual" * nth, self.inputs)
                    self.inputs[label] = Input(value, ours.device, is_held, is_used and theirs.requires_grad)
                    self.bind(term, label)
            labels = tuple(self.bound[PORT][term][0] for term in ours.terms or (ours,))
            self.bound[PORT][ours] = self.bound[ORIGINAL][call, name] = labels
            self.bound[ORIGINAL].setdefault(theirs, labels)
            if not ours.is_derived:
                self.bound[PORT][call, own] = labels

    def bind(self, ours: Stored, label: str) -> None:
        self.bound[PORT][ours] = (label,)
        for step, piece in enumerate(ours.laid.steps) if ours.laid and ours.rows else ():
            if ours.rows and piece not in self.bound[PORT]:
                self.bound[PORT][piece], self.layouts[piece] = (label,), (ours.rows, step)

    def ignore_absent_rows(self) -> None:
        """Rows that the port does not compute, and the padding of a result that it has made from flat tokens."""
        is_token = padding_mask(self.pair.root.original.inputs) if self.layouts else None
        for label, (ours, theirs) in ((label, output.recorded) for label, output in self.outputs.items()):
            present = ours.rows.covered if ours.rows else is_token
            fits = ours.rows or (is_token is not None and theirs.shape[:2] == is_token.shape)
            if present is not None and fits and not present.all():
                width = math.prod(theirs.shape) // present.numel()
                self.ignored[label] = (~present).reshape(-1, 1).expand(-1, width).reshape(theirs.shape)

    def has_lone_activations(self) -> bool:
        paired = {stored for source in self.sources() for stored in source[3:]}
        theirs = [x for child in self.pinned for x in child.original.outputs.values()]
        theirs += self.pair.original.inputs.values()
        handed = {x for child in self.pinned for x in child.original.inputs.values()}
        handed -= set(self.pair.original.inputs.values())
        if any(x.is_activation and x.addresses & self.reads for x in theirs if x not in paired and x not in handed):
            return True
        shapes = {theirs.shape for _, _, theirs in self.pair.given() if theirs.is_activation}
        ours = list(self.pair.port.inputs.items())
        shapes |= {step.shape for _, x in ours for term in x.terms or (x,) if term.laid for step in term.laid.steps}
        for child in self.pinned:
            ours += [item for item in child.port.outputs.items() if item[1] not in child.port.steps[0].inputs.values()]
        return any(x.is_float and x.shape in shapes for name, x in ours if x not in paired and INSIDE not in name)

    def add_weights(self, weights: Weights) -> None:
        port, original = weights.port, weights.original
        inner = {child.port.path for child in self.pinned} - {call.path for call in self.calls[PORT]}
        self.candidates = [
            name
            for name in port.weights
            if is_within(name, self.pair.port.path) and not any(is_within(name, path) for path in inner)
        ]
        shown = {place for output in self.outputs.values() for place in output.recorded[ORIGINAL].addresses}
        read = set(weights.read(self.reads, self.pair.original.path))
        # A module may return a weight as it is.
        read |= set(weights.read(shown, self.pair.original.path))
        self.weights: dict[str, Weight] = {}
        weights.reached |= read
        paired = weights.paired([name for name in original.weights if name in read], self.candidates)
        paired, joints = weights.with_joints(paired, self.candidates)
        # Its gradients would be those of one rank.
        self.can_run &= not any(weight.is_shard for weight in paired)
        # The port's weights that are made of the original's, and so can be made of the inputs.
        is_torch = port.framework == "torch"
        self.joints = {name: joint for name, joint in joints.items() if joint.is_exact and is_torch}
        holders = {name: own for own, joint in self.joints.items() for name in joint.names}
        for weight in paired:
            path = self.pair.original.path
            label = fresh_name(weight.name[len(path) :] if is_within(weight.name, path) else weight.name, self.inputs)
            partner = weight.partner if weight.is_shared else None if weight.difference else holders.get(weight.name)
            own = None if partner is None else port.weights[partner]
            is_trained = isinstance(port, Model) and own is not None and port.adapter.is_marked(own)
            device = port.adapter.device(own) if isinstance(port, Model) and own is not None else "cpu"
            has_gradient = is_trained and original.weights[weight.name].requires_grad
            self.inputs[label], self.weights[label] = Input(weight.value, device, True, has_gradient), weight
        self.may_widen = not weights.are_rounded_apart(self.weights.values(), self.candidates)

    def recorded(self, label: str, side: int) -> torch.Tensor:
        """An output in the port's run, or in the original's on the port's inputs."""
        value: torch.Tensor = self.outputs[label].recorded[side].load()
        return value.masked_fill(self.ignored[label], 0) if label in self.ignored else value

    def own_difference(self) -> float:
        """Between the two sides on the port's inputs, relative to the original's output."""
        return max((distance(self.recorded(y, PORT), self.recorded(y, ORIGINAL)) for y in self.outputs), default=0.0)

    def dtype_of(self, output: Output) -> torch.dtype:
        """Both sides give an output in the wider of their dtypes, unless the original follows the port's."""
        ours, theirs = (stored.dtype for stored in output.recorded)
        assert ours is not None and theirs is not None
        if self.adapts or ours == theirs or 1 in (ours.itemsize, theirs.itemsize):
            return ours if ours.is_floating_point else theirs
        return torch.promote_types(ours, theirs)


def numbered(calls: Iterable[Call]) -> dict[tuple[str, int], Call]:
    """Each call by its module, and by how many calls of that come before."""
    counts: Counter[str] = Counter()
    places = {}
    for call in calls:
        places[call.path, counts[call.path]] = call
        counts[call.path] += 1
    return places


def autocast_of(call: Call) -> Autocast:
    """A module may turn it on itself, for all that it calls."""
    inner = {child.autocast for child in call.children}
    return call.autocast or (inner.pop() if len(inner) == 1 else None)
