"""Says which sizes make a kernel fail, by trying more of them and keeping the first rule that fits them all."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lastbit._hunt.attempts import Attempt
from lastbit._hunt.drafts import Recipe, Shape
from lastbit._hunt.shapes import Shapes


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


def of_sizes(
    shapes: Shapes, base: Shape, recipe: Recipe, smallest: Recipe, run: Callable[[Recipe], Attempt]
) -> list[str]:
    """A clause for each dimension that the failure depends on."""
    example, said = shapes.example, []
    # If the small call that stands in for the example fails by itself, the example is what passes.
    usual = example.sizes if recipe == Recipe(base) else base
    for dimension in example.movable:
        good, bad = shapes.size(usual, dimension), shapes.size(recipe.sizes, dimension)
        seen: dict[int, bool] = {}

        def fails_at(size: int, dimension: int = dimension, seen: dict[int, bool] = seen) -> None:
            sizes = shapes.moved(recipe.sizes, dimension, max(size, 0))
            is_affordable = shapes.work(sizes) <= max(4 * shapes.work(recipe.sizes), 4 * shapes.max_elements)
            if is_affordable and (status := run(replace(recipe, sizes=sizes)).status) in ("passed", "failed"):
                seen[shapes.size(sizes, dimension)] = status == "failed"

        if good != bad:
            fails_at(good)
            fails_at(bad)
            if seen.get(good) is False and seen.get(bad):
                fails_at(shapes.size(smallest.sizes, dimension))
                said.append(f"{shapes.name(dimension)} {rule(fails_at, seen, good, bad)}")
    return list(dict.fromkeys(said)) or (
        [] if recipe.changes else [f"the call is {example.describe(example.call(example.draft(recipe)))}"]
    )
