"""Says which sizes make a kernel fail, by trying more of them and keeping the first rule that fits them all."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from lastbit._hunt.attempts import Attempt
from lastbit._hunt.drafts import Recipe, Shape
from lastbit._hunt.shapes import Shapes

RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "differs from": operator.ne,
    "is larger than": operator.gt,
    "is smaller than": operator.lt,
    "equals": operator.eq,
    "is not a multiple of": lambda size, other: other > 0 and size % other != 0,
}


def listed(sizes: list[int]) -> str:
    return ", ".join(map(str, sizes[:6])) + (", ..." if len(sizes) > 6 else "")


def rule(fails_at: Callable[[int], None], seen: dict[int, bool], good: int, bad: int) -> str:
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
        return f"is larger than {passing[-1]}"
    if failing[-1] < passing[0]:
        return f"is {failing[0]}" if len(failing) == 1 else f"is smaller than {passing[0]}"
    if len(passing) == 1:
        return f"is not {good}"
    for tile in range(2, min(good, 1 << 12) + 1):
        if all(n % tile for n in failing):
            if not any(n % tile for n in passing):
                return "is odd" if tile == 2 else f"is not a multiple of {tile}"
            if failing[0] > tile and not any(n % tile for n in passing if n > tile):
                return f"is larger than {tile} and not a multiple of it"
    if all(n & (n - 1) for n in failing) and not any(n & (n - 1) for n in passing):
        return "is not a power of two"
    if failing[0] > 2 * good:
        # Near the limit it depends on the values.
        return f"is large, from about {failing[0]}"
    for tile in range(2, len(seen) // 2):
        remainders = sorted({n % tile for n in failing})
        if len(remainders) < len(failing) and not any(n % tile in remainders for n in passing):
            return f"leaves {' or '.join(map(str, remainders))} when divided by {tile}"
    return f"is {listed(failing)} (but not {listed(passing)})"


@dataclass
class Clause:
    dimension: int
    words: str
    # Whether each size failed, with the other dimensions as in the failing call.
    seen: dict[int, bool]

    def edge(self) -> tuple[int, int]:
        """The failing and the passing size that lie closest."""
        pairs = ((bad, good) for bad in self.seen for good in self.seen if self.seen[bad] and not self.seen[good])
        return min(pairs, key=lambda pair: (abs(pair[0] - pair[1]), -pair[1]))


class Probes:
    """Calls that differ from a failing one in their sizes alone."""

    def __init__(self, shapes: Shapes, recipe: Recipe, run: Callable[[Recipe], Attempt]) -> None:
        self.shapes, self.recipe, self.run = shapes, recipe, run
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
        if is_affordable and (status := self.run(replace(self.recipe, sizes=sizes)).status) in ("passed", "failed"):
            self.failed[sizes] = status == "failed"
        return self.failed.get(sizes)

    def clauses(self, base: Shape, smallest: Shape) -> list[Clause]:
        """One for each dimension that the failure depends on."""
        shapes, found = self.shapes, []
        # If the small call that stands in for the example fails by itself, the example is what passes.
        usual = shapes.example.sizes if self.recipe == Recipe(base) else base
        for dimension in shapes.example.movable:
            good, bad = shapes.size(usual, dimension), self.own(dimension)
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
                    found.append(Clause(dimension, f"{shapes.name(dimension)} {rule(fails_at, seen, good, bad)}", seen))
        return found

    def upsets(self, other: int, clause: Clause, clauses: list[Clause]) -> bool:
        """Whether the clause stops being true at another size of this dimension."""
        (bad, good), own = clause.edge(), self.own(other)
        theirs = [each.edge()[0] for each in clauses if each.dimension == other]
        # Half a size may break the kernel by itself, so only a failure is expected there.
        trials = [(bad, size) for size in theirs or (2 * own, max(own // 2, min(own, 2)))]
        trials += [] if theirs else [(good, 2 * own)]
        return any(
            self.fails(self.at({clause.dimension: size, other: target})) is (not clause.seen[size])
            for size, target in trials
        )

    def explains(self, predicts: Callable[[Shape], bool]) -> bool:
        return all(predicts(sizes) == failed for sizes, failed in self.failed.items())

    def relation(self, first: int, second: int) -> str | None:
        size, name, double = self.shapes.size, self.shapes.name, 2 * self.own(second)
        for words, holds in RELATIONS.items():

            def predicts(sizes: Shape, holds: Callable[[int, int], bool] = holds) -> bool:
                return holds(size(sizes, first), size(sizes, second))

            if self.explains(predicts):
                trials = (self.at({first: n, second: double}) for n in (double, double + 1, double - 1, 2 * double))
                if {True, False} <= set(map(self.fails, trials)) and self.explains(predicts):
                    return f"{name(first)} {words} {name(second)}"
        return None

    def product(self, dimensions: list[int]) -> str | None:
        def count(sizes: Shape) -> int:
            return math.prod(self.shapes.size(sizes, dimension) for dimension in dimensions)

        least = min(count(sizes) for sizes, failed in self.failed.items() if failed)
        limit = 1 << max(least - 1, 1).bit_length() - 1
        if least <= limit + limit // 8 and self.explains(lambda sizes: count(sizes) > limit):
            return f"{' * '.join(map(self.shapes.name, sorted(dimensions)))} is larger than {limit}"
        return None

    def tested(self, clauses: list[Clause], smallest: Shape) -> list[str] | None:
        """The clauses if they hold at other sizes too, or else what does. None if nothing is known to."""
        shapes = self.shapes
        self.failed[smallest] = True
        for clause in clauses:
            others = [nth for nth in shapes.example.movable if nth != clause.dimension]
            if involved := [nth for nth in others if self.upsets(nth, clause, clauses)]:
                relations = (self.relation(clause.dimension, nth) for nth in involved)
                if words := next(filter(None, relations), None) or self.product([clause.dimension, *involved]):
                    return [words]
                kept = [nth for nth in others if nth in involved or any(own.dimension == nth for own in clauses)]
                return [f"{clause.words} while " + " and ".join(f"{shapes.name(n)} is {self.own(n)}" for n in kept)]
        if any(clause.seen.get(shapes.size(smallest, clause.dimension)) is False for clause in clauses):
            return None
        return list(dict.fromkeys(clause.words for clause in clauses))
