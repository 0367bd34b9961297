"""What the judged calls leave out: weights that no input reaches, rows that are not compared, and skipped modules."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lastbit._models.following import Pair
from lastbit._models.joints import absent, joints_of
from lastbit._models.layouts import padding_mask
from lastbit._models.results import listed
from lastbit._models.sides import Side
from lastbit._models.weights import Weights, is_quantised_copy
from lastbit._results.outcome import Outcome


def place_of(path: str) -> str:
    """What a path has in common with those of the same module in other layers."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


def matches(path: str, pattern: str) -> bool:
    """A pattern may leave out the start of a path, and covers the modules below."""
    return any(fnmatch.fnmatchcase(f".{path}", f"*.{pattern}{below}") for below in ("", ".*"))


@dataclass(frozen=True)
class Selection:
    only: Sequence[str] = ()
    skip: Sequence[str] = ()

    def check(self, port: Side) -> None:
        for name, patterns in (("only", self.only), ("skip", self.skip)):
            for pattern in patterns:
                if not any(matches(path, pattern) for path in port.kinds):
                    raise ValueError(f"{name} names {pattern!r}, but the port has no such module")

    def __contains__(self, path: str) -> bool:
        is_chosen = not self.only or any(matches(path, pattern) for pattern in self.only)
        return is_chosen and not any(matches(path, pattern) for pattern in self.skip)


class Unreached:
    """The original's weights that no judged call reads, such as those of an expert that got no token."""

    def __init__(self, weights: Weights, selection: Selection) -> None:
        self.weights, original = weights, weights.original
        read, called = {id(original.weights[name]) for name in weights.reached}, weights.partners.called[1]
        self.names = [
            name
            for name, x in original.weights.items()
            if id(x) not in read and x.is_floating_point() and (weights.namesake(name) or name) in selection
            # A module that runs may keep a buffer which it has no use for.
            if name in original.parameters or name.rpartition(".")[0] not in called
        ]
        self.uncompared: list[str] = []

    def faults(self, precision: str | None) -> Iterator[tuple[str, Outcome]]:
        """By the path of the port's module."""
        weights, port, seen = self.weights, self.weights.port, set()
        # Where the port holds other layers' weights of this place as they are, it should hold this one so too.
        places = {place_of(name) for name in weights.joined}
        reshaped = {place_of(name) for name in weights.reshaped}
        for name in self.names:
            owner, partner = name.rpartition(".")[0], weights.namesake(name)
            if partner and port.weights[partner].shape == weights.original.weights[name].shape:
                weight, path = weights.compared(name, partner), partner.rpartition(".")[0]
                is_excused = weight.is_rounded or place_of(name) in reshaped
                is_excused |= bool(precision or partner in port.quantised) and is_quantised_copy(port, weight)
                said = None if is_excused else weight.difference
                is_alike = port.kinds.get(path) == weights.original.kinds[owner]
            elif place_of(name) in places and not port.is_parallel and weights.original.weights[name].ndim > 1:
                path, said, is_alike = *self.among_others(name), True
            else:
                self.uncompared.append(name)
                continue
            if said is not None and path not in seen:
                seen.add(path)
                said += ", and these inputs do not reach it"
                outcome = Outcome.of_fact("other_weights", said) if is_alike else Outcome.undecided("not_reached", said)
                yield path, outcome.with_finding("weights", said)

    def among_others(self, name: str) -> tuple[str, str | None]:
        port, path = self.weights.port, self.weights.holder(name)
        ours = {own: port.weight(own) for own in port.weights if own.startswith(path) and own not in port.quantised}
        value = self.weights.original.weight(name)
        joints = joints_of({own: x for own, x in ours.items() if x.is_floating_point()}, {name: value})
        is_lacking = absent(name, value, ours, joints).any()
        return path, f"{path or 'the model'} lacks the original's {name}" if is_lacking else None

    def obstacle(self) -> str | None:
        """Why a pass would say little: most of the model is of a kind that never ran."""
        original = self.weights.original
        places = {place_of(name) for name in self.weights.reached}
        unseen = [name for name in self.names if place_of(name) not in places]
        size, total = (sum(original.weights[x].numel() for x in names) for names in (unseen, original.weights))
        if 2 * size > total:
            modules = list(dict.fromkeys(name.rpartition(".")[0] for name in unseen))
            share = f"{size / total:.0%} of the weights ({listed(modules)})"
            return f"these inputs do not reach {share}"
        return None

    def notes(self) -> Iterator[str]:
        if compared := [name.rpartition(".")[0] or name for name in self.names if name not in self.uncompared]:
            modules = listed(list(dict.fromkeys(compared)))
            yield f"Not reached by these inputs, so only their weights were compared: {modules}."
        if self.uncompared:
            yield f"Not reached by these inputs, and without a partner to compare: {listed(self.uncompared)}."


def result_obstacle(root: Pair) -> str | None:
    """Why the model's result cannot be held to the original's as it is."""
    results = [theirs for _, _, theirs in root.results()]
    if results and all(0 in x.shape for x in results):
        return "the model's result is empty, so any model would pass"
    for name, ours, theirs in root.results():
        if ours.rows is not None and len(theirs.shape) > 2 and theirs.shape[0] * theirs.shape[1] == ours.rows.total:
            covered, mask = ours.rows.covered.reshape(theirs.shape[:2]), padding_mask(root.original.inputs)
            is_token = mask if mask is not None and mask.shape == covered.shape else torch.ones_like(covered)
            # A server computes the logits of each sequence's last tokens only.
            is_passed_over = is_token & ~covered & (covered.cumsum(1) > 0)
            if is_passed_over.any() or not covered.any(1).all():
                count = f"{int(covered.sum())} of the {int(is_token.sum())} rows of {name}"
                advice = "if the others are padding, give an attention_mask"
                return f"it returns {count}, and not those of each sequence's last tokens; {advice}"
    return None
