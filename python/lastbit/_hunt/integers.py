"""What an integer input means, so that it stays valid at other sizes and with other values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from lastbit._hunt.drafts import Change, Draft, Random, Shape, on_values

# With a repeated index these have one answer only if the values are equal, and their gradient has none.
OVERWRITING = {"scatter", "index_put", "_index_put_impl", "index_copy", "put"}

INDEXING = OVERWRITING | {"index", "index_select", "gather", "embedding", "index_add", "scatter_add", "scatter_reduce"}


@dataclass(frozen=True)
class Meaning:
    """`lengths` sum to a size, `offsets` end at it, `indices` stay below it, and `amounts` do not exceed it."""

    kind: Literal["lengths", "offsets", "indices", "amounts", "data"]
    # The sites of that size. For amounts, all that may bound them.
    sites: tuple[int, ...] = ()
    is_sorted: bool = False
    # No value comes twice in the whole tensor, or in a row.
    distinct: Literal["all", "rows", None] = None
    # Each row counts up by one.
    is_range: bool = False
    # For amounts: the sizes, and the products of two, that they do not exceed.
    bounds: tuple[tuple[int, ...], ...] = ()


def is_distinct(values: Any) -> bool:
    return bool((np.diff(np.sort(values, -1)) != 0).all())


def meaning_of(values: Any, dtype: str, sizes: dict[int, int], accepts: Callable[[Any], bool] | None) -> Meaning:
    """`sizes` are those of the call's other sites, likeliest first. `accepts` asks the reference about other values."""
    if dtype not in ("int32", "int64") or values.size == 0 or values.max() < 0:
        return Meaning("data")
    values = np.atleast_1d(values)
    top, steps, valid = int(values.max()), np.diff(values), values[values >= 0]
    distinct: Any = "all" if is_distinct(valid) else "rows" if values.ndim > 1 and is_distinct(values) else None
    is_long = values.shape[-1] > 2
    meaning = Meaning("data", (), is_long and (steps >= 0).all(), distinct, is_long and (steps == 1).all())

    def having(size: int) -> tuple[int, ...]:
        return tuple(site for site, own in sizes.items() if own == size)

    def allows(value: int) -> bool:
        changed = values.copy()
        changed.flat[values.argmax()] = value
        return accepts is not None and accepts(changed)

    above = sorted({size for size in sizes.values() if size >= top})
    for size in above:
        if size > top and allows(size - 1) and not allows(size):
            return replace(meaning, kind="indices", sites=having(size))
    if values.ndim == 1 and values.size > 1 and values.min() >= 0 and top > 0:
        # Equal lengths that fill their axis, as in a padded batch, are no offsets.
        if (steps >= 0).all() and values[0] < top and having(top) and (values[0] == 0 or is_distinct(values)):
            return Meaning("offsets", having(top)[:1])
        if having(int(values.sum())):
            return Meaning("lengths", having(int(values.sum()))[:1])
    # The reference need not check a length, and the room for it may be a product, as in a paged cache.
    bounds: list[tuple[int, ...]] = [(site,) for site in having(above[0])] if above else []
    pairs = itertools.combinations(sizes, 2) if values.ndim == 1 else ()
    bounds += [pair for pair in pairs if max(map(sizes.__getitem__, pair)) < top <= sizes[pair[0]] * sizes[pair[1]]]
    sites = tuple({site for bound in bounds for site in bound})
    return replace(meaning, kind="amounts", sites=sites, bounds=tuple(bounds)) if bounds else meaning


def partition(total: int, count: int, random: Random) -> Any:
    """No part is empty unless it has to be."""
    least = int(total >= count)
    return least + random.multinomial(total - least * count, random.dirichlet(np.full(count, 2.0)))


def draw(meaning: Meaning, example: Any, shape: Shape, old: Sequence[int], new: Sequence[int], random: Random) -> Any:
    """Raises ValueError where no such values exist."""
    if 0 in shape and meaning.kind not in ("lengths", "offsets"):
        return np.zeros(shape, np.int64)
    size = min((new[site] for site in meaning.sites), default=0)
    if meaning.kind in ("lengths", "offsets"):
        leading = int(meaning.kind == "offsets" and example[0] == 0)
        if shape[0] <= leading:
            raise ValueError("there is no segment")
        lengths = np.concatenate([np.zeros(leading, np.int64), partition(size, shape[0] - leading, random)])
        return lengths if meaning.kind == "lengths" else lengths.cumsum()
    drawn = random.choice(example.reshape(-1), shape or (1,))
    low, high = int(example[example >= 0].min(initial=example.max())), int(example.max())
    if meaning.kind == "indices":
        low, high = 0, size - 1
    elif meaning.kind == "amounts":
        rooms = ([math.prod(sizes[site] for site in bound) for sizes in (old, new)] for bound in meaning.bounds)
        high = min(high, *(now - (high < before) for before, now in rooms))
        if high < 1 <= low:
            raise ValueError("there is no room")
        low = min(low, high)
    if high < 0 <= low or (meaning.sites and high < 0):
        raise ValueError("there is nothing to point at")
    if meaning.is_range:
        start = min(int(example.flat[0]), high + 1 - drawn.shape[-1])
        if start < 0 and meaning.kind == "indices":
            raise ValueError("the range does not fit")
        return np.broadcast_to(max(start, 0) + np.arange(drawn.shape[-1]), shape).copy()
    if meaning.sites:
        fresh = random.integers(low, high + 1, drawn.shape) if meaning.kind == "indices" else drawn.clip(max=high)
        if meaning.distinct and (meaning.kind == "indices" or drawn.size <= high + 1 - low):
            rows = fresh.reshape(
                1 if meaning.distinct == "all" else -1, drawn.size if meaning.distinct == "all" else drawn.shape[-1]
            )
            for row in rows:
                row[:] = low + random.choice(high + 1 - low, len(row), replace=False)
        # Negative values mark padding.
        drawn = np.where(drawn < 0, drawn, fresh)
    return (np.sort(drawn, -1) if meaning.is_sorted else drawn).reshape(shape)


def emptied(which: slice, is_cumulative: bool, leading: int) -> Callable[[Any, Random], Any]:
    def change(rows: Any, _: Random) -> Any:
        whole = np.diff(rows[0], prepend=0) if is_cumulative else rows[0]
        lengths = whole[leading:]
        total, kept = lengths.sum(), np.delete(np.arange(len(lengths)), which)
        if len(kept):
            lengths[which] = 0
            lengths[kept[-1]] += total - lengths.sum()
        return whole.cumsum() if is_cumulative else whole

    return change


def repeat_one(rows: Any, _: Random) -> None:
    """A neighbour's value, which keeps an order."""
    places = np.flatnonzero(rows >= 0)[:2]
    rows.flat[places] = rows.flat[places[:1]]


def without_gradients(draft: Draft) -> Draft:
    return replace(draft, forward_only=True)


def changes(nth: int, name: str, meaning: Meaning, example: Any, reached: set[str] | None) -> Iterator[Change]:
    """`reached` are the operators that the input reaches, if they are known."""

    def change(
        words: str, edit: Callable[[Any, Random], Any], is_met: Callable[[Any], bool] | None = None, family: str = ""
    ) -> Change:
        revise = without_gradients if family == "repeat" and OVERWRITING & (reached or set()) else None
        return Change("values", words, [nth], on_values(edit), revise, is_met=is_met, families=(family or words,))

    if {"floor_divide", "remainder", "fmod", "div"} & (reached or set()) and nth == 0 and example.min() >= 0:
        yield change(f"{name} has both signs", lambda x, _: x - x.max() // 2)
    if meaning.kind in ("lengths", "offsets"):
        is_cumulative = meaning.kind == "offsets"
        leading = int(is_cumulative and example[0] == 0)

        def uneven(rows: Any, random: Random) -> Any:
            total = rows[0, -1] if is_cumulative else rows.sum()
            lengths = np.concatenate([np.zeros(leading, np.int64), partition(total, rows.size - leading, random)])
            return lengths.cumsum() if is_cumulative else lengths

        def has_empty(values: Any) -> bool:
            return not (np.diff(values, prepend=0) if is_cumulative else values)[leading:].all()

        yield change(f"the segments in {name} are uneven", uneven)
        places = {"a": slice(1, 2), "the first": slice(1), "the last": slice(-1, None), "all but one": slice(1, None)}
        for words, which in places.items():
            yield change(
                f"{words} segment in {name} is empty", emptied(which, is_cumulative, leading), has_empty, "empty"
            )
    elif meaning.kind == "indices" and not meaning.is_range:
        # Rows without repeats, as a router's choices, are so by design.
        is_lookup = meaning.distinct == "all" and bool(INDEXING & (reached or set())) and "eq" not in (reached or ())
        if not meaning.distinct or is_lookup or (example.ndim == 1 and reached):
            yield change(f"an index in {name} repeats", repeat_one, lambda x: not is_distinct(x[x >= 0]), "repeat")
            yield change(f"all indices in {name} are equal", lambda x, _: np.where(x < 0, x, x.max()), None, "repeat")
            yield change(f"all indices in {name} are 0", lambda x, _: np.minimum(x, 0), None, "repeat")
    elif meaning.kind == "amounts" and example.ndim <= 1 and example.min() > 0 and not meaning.distinct:
        yield change(f"the values in {name} are uneven", lambda x, random: random.integers(1, x.max() + 1, x.shape))
        yield change(f"a value in {name} is 1", lambda x, _: np.put(x, 0, min(1, x.max())))
        yield change(f"a value in {name} is 0", lambda x, _: np.put(x, 0, 0))
    elif meaning.kind == "amounts" and example.ndim <= 1 and example.min() > 0:
        yield change(f"a value in {name} is 1", lambda x, _: np.put(x, x.argmin(), min(1, x.max())))
