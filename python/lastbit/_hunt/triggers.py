"""Says which sizes make a kernel fail, by trying more of them and keeping the first rule that fits them all."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from lastbit._hunt import chance
from lastbit._hunt.drafts import Recipe, Shape
from lastbit._hunt.shapes import Shapes

RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "differs from": operator.ne,
    "is larger than": operator.gt,
    "is smaller than": operator.lt,
    "equals": operator.eq,
    "is not a multiple of": lambda size, other: other > 0 and size % other != 0,
}


class Fit(NamedTuple):
    """A rule for one size."""

    words: str
    holds: Callable[[int], bool]
    # Larger sizes fail, which they also do if each element has a chance to.
    is_limit: bool = False
    # Almost any outcomes would fit a rule of its kind.
    is_loose: bool = False
    is_general: bool = True


class Rule(NamedTuple):
    """A rule for a call's sizes."""

    words: list[str]
    holds: Callable[[Shape], bool]
    # Two dimensions that must be equal.
    tie: tuple[int, int] | None = None
    # False if it only lists the sizes that were tried.
    is_general: bool = True


def listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes[:6])) + (", ..." if len(sizes) > 6 else "")


def rule(fails_at: Callable[[int], None], seen: dict[int, bool], good: int, bad: int) -> Fit:
    """`fails_at` tries a size, and adds to `seen` if that gives an answer."""
    nearby = [good + (1 << exponent) for exponent in range(9) if 1 << exponent <= good]
    for size in (bad, good, *nearby, 3 * good, good - 1, good // 2, bad + 1, bad - 1, bad + 2, bad + 4, bad + 8):
        fails_at(size)

    def sides() -> tuple[list[int], list[int]]:
        return sorted(n for n in seen if seen[n]), sorted(n for n in seen if not seen[n])

    # Close in on a limit, for as long as there seems to be one.
    for _ in range(17):
        failing, passing = sides()
        if good < failing[0]:
            low, high = max(n for n in passing if n < failing[0]), failing[0]
        else:
            low, high = failing[-1], passing[0]
        count = len(seen)
        # A limit is most often a power of two.
        power = 1 << max(high - 1, 1).bit_length() - 1
        if low + 1 < high:
            fails_at(power if power > low else low + 1 if low == power else (low + high) // 2)
        if len(seen) == count:
            break
    # A limit may be a first tile.
    if good < bad:
        fails_at(2 * max(n for n in sides()[1] if n < bad))
    failing, passing = sides()
    if passing[-1] < failing[0] and len(failing) > 1:
        return Fit(f"is larger than {passing[-1]}", lambda n: n > passing[-1], True)
    if len(failing) == 1 and (failing[0] < passing[0] or len(passing) > 1):
        return Fit(f"is {failing[0]}", lambda n: n == failing[0])
    # An empty call has little to get wrong.
    least = min((n for n in passing if n), default=0)
    if failing[-1] < least:
        return Fit(f"is smaller than {least}", lambda n: n < least)
    if len(passing) == 1:
        return Fit(f"is not {good}", lambda n: n != good)
    # Another fault may fail the sizes beyond all that pass.
    for among in (failing, [n for n in failing if n < passing[-1] or n == bad]):
        if (fit := tile_rule(among, passing, good)) is not None and (among is failing or len(among) > 3):
            return fit
    if failing[0] > 2 * good:
        # Near the limit it depends on the values.
        return Fit(f"is large, from about {failing[0]}", lambda n: n >= failing[0], True)
    for tile in range(2, len(seen) // 2):
        left = sorted({n % tile for n in failing})
        if len(left) < len(failing) and not any(n % tile in left for n in passing):
            return remainder_rule(tile, left)
    return Fit(
        f"is {listed(failing)} (but not {listed(passing)})", lambda n: n in failing, is_loose=True, is_general=False
    )


def remainder_rule(tile: int, left: list[int]) -> Fit:
    return Fit(
        f"leaves {' or '.join(map(str, left))} when divided by {tile}", lambda n: n % tile in left, is_loose=True
    )


def tile_rule(failing: list[int], passing: list[int], good: int) -> Fit | None:
    def beyond(least: int, tile: int, words: str) -> Fit:
        return Fit(words, lambda n: n > least and n % tile != 0)

    for tile in range(2, min(good, 1 << 12) + 1):
        if all(n % tile for n in failing):
            if not any(n % tile for n in passing):
                return beyond(0, tile, "is odd" if tile == 2 else f"is not a multiple of {tile}")
            if failing[0] > tile and not any(n % tile for n in passing if n > tile):
                return beyond(tile, tile, f"is larger than {tile} and not a multiple of it")
    if all(n & (n - 1) for n in failing) and not any(n & (n - 1) for n in passing):
        return Fit("is not a power of two", lambda n: n & (n - 1) != 0)
    return None


@dataclass
class Clause:
    dimension: int
    fit: Fit
    # Whether each size failed, with the other dimensions as in the failing call.
    seen: dict[int, bool]

    def edge(self) -> tuple[int, int]:
        """The failing and the passing size that lie closest."""
        pairs = ((bad, good) for bad in self.seen for good in self.seen if self.seen[bad] and not self.seen[good])
        return min(pairs, key=lambda pair: (abs(pair[0] - pair[1]), -pair[1]))


class Probes:
    """Calls that differ from a failing one in their sizes alone."""

    def __init__(self, shapes: Shapes, recipe: Recipe, usual: Shape, run: chance.Fails) -> None:
        self.shapes, self.recipe, self.usual, self.run = shapes, recipe, usual, run
        self.failed: dict[Shape, bool] = {}

    def own(self, dimension: int) -> int:
        return self.shapes.size(self.recipe.sizes, dimension)

    def at(self, targets: Mapping[int, int]) -> Shape:
        sizes = self.recipe.sizes
        for dimension, size in targets.items():
            sizes = self.shapes.moved(sizes, dimension, max(size, 0))
        return sizes

    def fails(self, sizes: Shape) -> bool | None:
        """None if the call gives no answer."""
        shapes = self.shapes
        is_affordable = shapes.work(sizes) <= max(4 * shapes.work(self.recipe.sizes), 4 * shapes.max_elements)
        if is_affordable and (answer := self.run(replace(self.recipe, sizes=sizes))) is not None:
            self.failed[sizes] = answer
        return self.failed.get(sizes)

    def clauses(self, smallest: Shape) -> list[Clause]:
        """One for each dimension that the failure depends on."""
        shapes, found = self.shapes, []
        for dimension in shapes.example.movable:
            good, bad = shapes.size(self.usual, dimension), self.own(dimension)
            seen: dict[int, bool] = {}

            def fails_at(size: int, dimension: int = dimension, seen: dict[int, bool] = seen) -> None:
                sizes = self.at({dimension: size})
                if (answer := self.fails(sizes)) is not None:
                    seen[shapes.size(sizes, dimension)] = answer

            if good != bad:
                fails_at(good)
                fails_at(bad)
                if seen.get(good) is False and seen.get(bad):
                    fails_at(shapes.size(smallest, dimension))
                    found.append(Clause(dimension, rule(fails_at, seen, good, bad), seen))
        return found

    def is_chance(self, clause: Clause) -> bool:
        """Whether other values move its edge, and as many elements in another shape fail as well."""
        if clause.fit.is_loose:
            again = {
                replace(self.recipe, sizes=self.at({clause.dimension: n}), draw=1): x for n, x in clause.seen.items()
            }
            if any(self.run(recipe) is (not failed) for recipe, failed in again.items()):
                return True
        bad, good = (replace(self.recipe, sizes=self.at({clause.dimension: size})) for size in clause.edge())
        if chance.is_steady(self.run, bad, good, 2):
            return False
        shapes, dimension = self.shapes, clause.dimension
        others = [nth for nth in shapes.example.movable if nth != dimension and nth not in shapes.loops]
        if not clause.fit.is_limit or not others:
            return True
        usual = shapes.size(self.usual, dimension)
        factor = math.ceil(self.own(dimension) / max(usual, 1))
        wide = replace(self.recipe, sizes=self.at({dimension: usual, others[0]: factor * self.own(others[0])}))
        clause.fit = clause.fit._replace(words=f"is large, from about {clause.edge()[0]}")
        return chance.Rate.of(self.run, wide, 2) != (0, 2)

    def upsets(self, other: int, clause: Clause, clauses: list[Clause]) -> set[bool]:
        """What the clause predicts wrongly at another size of this dimension: a failure, a pass, or nothing."""
        (bad, good), own = clause.edge(), self.own(other)
        theirs = [each.edge()[0] for each in clauses if each.dimension == other]
        # Half a size may break the kernel by itself, so only a failure is expected there.
        trials = [(bad, size) for size in theirs or (2 * own, max(own // 2, min(own, 2)))]
        trials += [] if theirs else [(good, 2 * own)]
        answers = ((clause.seen[size], self.fails(self.at({clause.dimension: size, other: n}))) for size, n in trials)
        return {predicted for predicted, answer in answers if answer is (not predicted)}

    def explains(self, predicts: Callable[[Shape], bool]) -> bool:
        return all(predicts(sizes) == failed for sizes, failed in self.failed.items())

    def relation(self, first: int, second: int) -> Rule | None:
        size, name, double = self.shapes.size, self.shapes.name, 2 * self.own(second)
        for words, holds in RELATIONS.items():

            def predicts(sizes: Shape, holds: Callable[[int, int], bool] = holds) -> bool:
                return holds(size(sizes, first), size(sizes, second))

            if self.explains(predicts):
                trials = (self.at({first: n, second: double}) for n in (double, double + 1, double - 1, 2 * double))
                if {True, False} <= set(map(self.fails, trials)) and self.explains(predicts):
                    is_tie = holds is not operator.eq and size(self.usual, first) == size(self.usual, second)
                    return Rule(
                        [f"{name(first)} {words} {name(second)}"], predicts, (first, second) if is_tie else None
                    )
        return None

    def product(self, dimensions: list[int]) -> Rule | None:
        def count(sizes: Shape) -> int:
            return math.prod(self.shapes.size(sizes, dimension) for dimension in dimensions)

        least = min(count(sizes) for sizes, failed in self.failed.items() if failed)
        limit = 1 << max(least - 1, 1).bit_length() - 1
        if least <= limit + limit // 8 and self.explains(lambda sizes: count(sizes) > limit):
            words = f"{' * '.join(map(self.shapes.name, sorted(dimensions)))} is larger than {limit}"
            return Rule([words], lambda sizes: count(sizes) > limit)
        return None

    def tested(self, clauses: list[Clause], smallest: Shape) -> Rule | None:
        """The clauses if they hold at other sizes too, or else what does. None if nothing is known to."""
        shapes = self.shapes
        self.failed[smallest] = True

        def rule_of(stated: list[Clause], kept: list[int]) -> Rule:
            def holds(sizes: Shape) -> bool:
                is_kept = all(shapes.size(sizes, nth) == self.own(nth) for nth in kept)
                return is_kept and all(own.fit.holds(shapes.size(sizes, own.dimension)) for own in stated)

            words = list(dict.fromkeys(f"{shapes.name(own.dimension)} {own.fit.words}" for own in stated))
            is_general = not kept and all(own.fit.is_general for own in stated)
            fixed = " and ".join(f"{shapes.name(nth)} is {self.own(nth)}" for nth in kept)
            return Rule([f"{words[0]} while {fixed}"] if kept else words, holds, None, is_general)

        for clause in clauses:
            others = [nth for nth in shapes.example.movable if nth != clause.dimension]
            upsets = {nth: self.upsets(nth, clause, clauses) for nth in others}
            if involved := [nth for nth in others if upsets[nth]]:
                relations = (self.relation(clause.dimension, nth) for nth in involved)
                if rule := next(filter(None, relations), None) or self.product([clause.dimension, *involved]):
                    return rule
            # A call that fails where the clause does not hold may have met another fault.
            if any(True in predicted for predicted in upsets.values()):
                return rule_of([clause], [n for n in others if n in involved or any(x.dimension == n for x in clauses)])
        if any(clause.seen.get(shapes.size(smallest, clause.dimension)) is False for clause in clauses):
            return None
        return rule_of(clauses, [])
