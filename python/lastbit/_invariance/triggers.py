"""From the sizes that were tried, and whether each changed the bits, to a rule in words."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping

from lastbit._hunt.triggers import listed, tile_rule

MAX_RANGES, MAX_TILE = 3, 256


def sparse_sizes(largest: int) -> list[int]:
    """Both sides of each power of two, since a kernel may switch at it or after it."""
    powers = (1 << exponent for exponent in range(largest.bit_length()))
    return sorted({1, largest, *(n for power in powers for n in (power, power + 1) if n <= largest)})


def between(seen: Mapping[int, Hashable]) -> Iterator[int]:
    """The next sizes to try, each between two neighbours that differ. A limit is most often a power of two."""
    for low, high in itertools.pairwise(sorted(seen)):
        if high > low + 1 and seen[low] != seen[high]:
            yield high - 1 if high & (high - 1) == 0 else (low + high) // 2


def edges(seen: Mapping[int, Hashable]) -> tuple[int, ...]:
    return tuple(high for low, high in itertools.pairwise(sorted(seen)) if seen[low] != seen[high])


def words(seen: Mapping[int, bool]) -> str:
    """As in "is 48 or more"."""
    sizes = sorted(seen)
    ranges = [list(group) for fails, group in itertools.groupby(sizes, seen.__getitem__) if fails]

    def said(own: list[int]) -> str:
        if own[-1] == sizes[-1] and len(own) > 1:
            return f"{own[0]} or more"
        return str(own[0]) if len(own) == 1 else f"{own[0]} to {own[-1]}"

    if len(ranges) <= MAX_RANGES:
        return "is " + ", or ".join(map(said, ranges))
    failing, passing = ([n for n in sizes if seen[n] == fails] for fails in (True, False))
    if all(seen[n] == (n % failing[0] == 0) for n in sizes):
        return f"is a multiple of {failing[0]}"
    fit = tile_rule(failing, [n for n in passing if n > 1], MAX_TILE)
    return fit.words if fit else f"is {listed(failing)} (but not {listed(passing)})"
