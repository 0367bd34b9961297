"""Shows a port's tensors in the original's layout, so that the two can be paired and compared.

The port may have flat tokens for padded ones, several steps for one call, or two tensors for their sum.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from lastbit._models import pairing
from lastbit._models.calls import AFTER, Call
from lastbit._models.rows import NEAR, Level, Rows, matched
from lastbit._models.values import INSIDE, Laid, Stored, distance, saturated

Shape = tuple[int, ...]
Tensors = Mapping[str, Stored]

# How many deeper tensors help to match rows. Narrower rows than `MIN_WIDTH` match by chance.
MAX_LEVELS, MIN_WIDTH = 6, 4
# A choice of tensors that is this near, and this many times nearer than the next, holds for the whole class.
CLEAR, MARGIN = 0.05, 4


def padding_mask(inputs: Tensors) -> torch.Tensor | None:
    """Which of the model's tokens are no padding, where an argument says so."""
    for name, stored in inputs.items():
        if "mask" in name and len(stored.shape) == 2 and stored.dtype is not None and not stored.is_float:
            mask: torch.Tensor = stored.load() != 0
            return ~mask if "padding" in name else mask
    return None


def leads(shape: Shape, count: int) -> list[Shape]:
    """The leading axes that hold `count` rows."""
    return [shape[:n] for n in range(len(shape) + 1) if math.prod(shape[:n]) == count]


def as_rows(tensors: Sequence[Stored]) -> torch.Tensor:
    return torch.cat([x.load().reshape(-1, x.shape[-1]).float() for x in tensors])


def nearness(terms: Sequence[Stored], theirs: Stored) -> float:
    value = theirs.load()
    total = sum((x.load().double() for x in terms), torch.zeros(()))
    if (rows := terms[0].rows) is not None:
        total, value = (x.reshape(rows.total, -1)[rows.covered] for x in (total, value))
    return distance(total.to(value.dtype) if theirs.is_float else total, value)


class Layouts:
    def __init__(self, partners: pairing.Partners, is_token: torch.Tensor | None) -> None:
        self.partners, self.is_token = partners, is_token
        # By the leading axes in each of the port's steps, and in the original.
        self.known: dict[tuple[tuple[Shape, ...], Shape], Rows] = {}
        # A tensor that is passed along keeps its identity in the other layout too.
        self.derived: dict[Hashable, Stored] = {}
        # For a class and one of the original's tensors, the names of the port's that add up to it.
        self.choices: dict[Hashable, tuple[str, ...]] = {}

    def levels(self, key: tuple[tuple[Shape, ...], Shape]) -> Iterator[tuple[list[Stored], Stored]]:
        """Paired results with those leading axes, from the two models' own runs."""
        ours, theirs = self.partners.called
        for path, calls in theirs.items():
            steps = [next(iter(x.outputs.values()), None) for x in ours.get(self.partners.of.get(path, path), ())]
            other, own = next(iter(calls[0].outputs.values()), None), [x for x in steps if x and x.is_float]
            if other is None or not other.is_float or len(calls) > 1:
                continue
            if other.shape[:-1] == key[1] and [x.shape for x in own] == [x + other.shape[-1:] for x in key[0]]:
                yield own, other

    def rows(self, steps: Sequence[Stored], theirs: Stored) -> Rows | None:
        """A layout that is known holds wherever the shapes fit, or a bug that moves rows would pass for another."""
        size = math.prod(theirs.shape)
        for (own, other), rows in self.known.items():
            sizes = zip(steps, rows.counts, strict=False)
            if len(steps) != len(own) or any(math.prod(x.shape) * rows.total != size * n for x, n in sizes):
                continue
            if theirs.shape[: len(other)] == other and all(
                x.shape[: len(lead)] == lead for x, lead in zip(steps, own, strict=True)
            ):
                return rows
            is_flattened = leads(theirs.shape, rows.total) and all(map(leads, (x.shape for x in steps), rows.counts))
            if is_flattened and nearness([self.laid(steps, theirs, rows)], theirs) < NEAR:
                return rows
        if not (theirs.is_float and size and theirs.shape and theirs.shape[-1] >= MIN_WIDTH):
            return None
        if any(x.shape[-1:] != theirs.shape[-1:] or 0 in x.shape for x in steps):
            return None
        key = tuple(x.shape[:-1] for x in steps), theirs.shape[:-1]
        deeper = list(self.levels(key))
        pairs = [(list(steps), theirs), *deeper[:: len(deeper) // MAX_LEVELS + 1]]
        levels: list[Level] = [(as_rows(own), as_rows([other])) for own, other in pairs]
        found = matched(tuple(map(math.prod, key[0])), levels, is_token := self.tokens(key[1]))
        # The tokens of other ranks would keep the original's values, and so bring in an error that is inherited.
        if found is None or (self.partners.port.is_parallel and not found.covered[is_token].all()):
            return None
        return self.known.setdefault(key, found)

    def tokens(self, lead: Shape) -> torch.Tensor:
        """For each row of a tensor of the original, whether it is no padding."""
        mask = self.is_token
        if mask is not None and lead in (mask.shape, (mask.numel(),)):
            return mask.reshape(-1)
        return torch.ones(math.prod(lead), dtype=torch.bool)

    def laid(self, steps: Sequence[Stored], theirs: Stored, rows: Rows, fills: bool = True) -> Stored:
        """Rows that the port lacks have the original's values, or zeros without `fills`."""

        def load() -> torch.Tensor:
            values = [x.load() for x in steps]
            return rows.placed(
                values, saturated(theirs.load(), values[0].dtype) if fills else torch.zeros(theirs.shape)
            )

        made = replace(steps[0], shape=theirs.shape, load=load, laid=Laid(rows, tuple(steps)))
        return self.derived.setdefault((*steps, rows, theirs.shape, fills), made)

    def shown(self, name: str, steps: Sequence[Tensors], theirs: Stored, fills: bool = True) -> Stored | None:
        """One of the port's tensors in the layout of `theirs`, if it fits."""
        pieces = [step[name] for step in steps if name in step]
        if len(pieces) < len(steps) or any(x.dtype is None or x.is_float != theirs.is_float for x in pieces):
            return None
        if len(pieces) == 1 and pieces[0].shape == theirs.shape:
            return pieces[0]
        rows = self.rows(pieces, theirs)
        return None if rows is None else self.laid(pieces, theirs, rows, fills)

    def summed(self, first: Stored, second: Stored, theirs: Stored) -> Stored:
        assert first.dtype is not None and second.dtype is not None
        dtype = torch.promote_types(first.dtype, second.dtype)

        def load() -> torch.Tensor:
            total: torch.Tensor = first.load() + second.load()
            if first.rows is None:
                return total
            covered, rows = first.rows.covered[:, None], total.reshape(first.rows.total, -1)
            return rows.where(covered, saturated(theirs.load(), dtype).reshape(rows.shape)).reshape(total.shape)

        made = replace(first, dtype=dtype, load=load, laid=None, terms=(first, second))
        return self.derived.setdefault((first, second), made)

    def chosen(self, key: Hashable, options: Mapping[tuple[str, ...], list[Stored]], theirs: Stored) -> tuple[str, ...]:
        """A bug may make the wrong option the nearest, so what was clear in an earlier layer goes first."""
        if len(options) == 1 or self.choices.get(key) in options:
            return self.choices[key] if len(options) > 1 else next(iter(options))
        ranked = sorted((nearness(terms, theirs), len(names), names) for names, terms in options.items())
        if ranked[0][0] < CLEAR and MARGIN * ranked[0][0] < ranked[1][0]:
            self.choices[key] = ranked[0][2]
        return ranked[0][2]

    def paired(self, path: str, steps: Sequence[Tensors], theirs: Tensors) -> tuple[dict[str, str], dict[str, Stored]]:
        """For each of the original's tensors that has a partner, the partner's name; and the port's tensors."""
        tensors = dict(steps[0])
        pairs = pairing.tensors(tensors, theirs) if len(steps) == 1 else {}
        used = {steps[0][own] for own in pairs.values()}
        for name, other in theirs.items() if self.partners.port.framework == "torch" else ():
            if INSIDE in name or not other.is_activation:
                continue
            free = {x: own for own, x in reversed(list(steps[0].items())) if x not in used and INSIDE not in own}
            names = [own for own in steps[0] if own == pairs.get(name) or own in free.values()]
            # What a call leaves in its arguments stands for a result only if it returns none.
            returned = [own for own in names if own == pairs.get(name) or not own.endswith(AFTER)]
            names = returned if returned and not name.endswith(AFTER) else names
            names = [own for own in names if other.is_float or own == name or len(names) == 1]
            fitting = {own: x for own in names if (x := self.shown(own, steps, other)) is not None}
            preferred = pairs.get(name, name if name in fitting else None)
            options: dict[tuple[str, ...], list[Stored]]
            options = {(own,): [x] for own, x in fitting.items() if preferred in (own, None)}
            for first, second in itertools.combinations(fitting, 2) if other.is_float else ():
                if (term := self.shown(second, steps, other, fills=False)) is not None:
                    options[first, second] = [fitting[first], term]
            if options:
                choice = self.chosen((self.partners.port.kinds.get(path), name, *steps[0]), options, other)
                terms, pairs[name] = options[choice], choice[0]
                tensors[choice[0]] = self.summed(terms[0], terms[1], other) if len(terms) > 1 else terms[0]
                used |= {steps[0][own] for own in choice}
        named = set(pairs.values())
        tensors = {own: x for own, x in tensors.items() if own in named or x not in used}
        return {name: pairs[name] for name in theirs if name in pairs}, tensors

    def carried(self, port: Call, original: Call, inputs: Mapping[str, str], outputs: dict[str, str]) -> str | None:
        """A module that adds its two inputs may return the sum beside its result, as a fused norm does. That counts as
        the original's input after the call. Gives the name of that input."""
        for name, own in inputs.items():
            if not port.inputs[own].terms or name not in original.arguments or name + AFTER in original.outputs:
                continue
            steps, theirs = [step.outputs for step in port.steps], original.inputs[name]
            # A layer that works in place leaves its arguments with any values.
            free = (x for x in port.outputs if x not in outputs.values() and INSIDE not in x)
            for lone in (x for x in free if not (x.endswith(AFTER) and port.children)):
                if (value := self.shown(lone, steps, theirs)) is not None:
                    original.changed[name] = original.outputs[name + AFTER] = replace(theirs)
                    port.outputs[lone], outputs[name + AFTER] = value, lone
                    return name
        return None
