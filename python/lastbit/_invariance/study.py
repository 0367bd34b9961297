"""Searches for the batches in which a row of one function gets other bits than it does alone."""

from __future__ import annotations

import itertools
import time
import zlib
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from lastbit._invariance import triggers
from lastbit._invariance.batches import Batched, Rows, bits, chosen, count, differing, joined, scaled
from lastbit._invariance.leaks import changes, is_leak, step_of

# Batches grow to this size, or until they have this many elements. They reach the third many tokens at any cost.
LARGEST, MAX_ELEMENTS, MIN_TOKENS = 4097, 1 << 23, 257
# The search costs about this many calls of the largest size.
CALLS_OF_LARGEST = 40
# As time allows: every size up to the first, those at and after each multiple of the second, and all up to the third.
DENSE, BUCKET, ALL_SIZES = 64, 16, 1024
# In 16 bits, another order of a sum may change one row in thousands. So for wide and for narrow results: how many
# rows each size gets in a round, and how many rows all rounds draw.
ROWS_PER_SIZE, ROWS_DRAWN = (32, 256), (256, 1 << 14)
MAX_WITNESSES, MAX_BISECTIONS, MAX_EDGES = 8, 64, 12
# What a row's neighbours are multiplied by. A leak grows with them, and rounding does not.
NEIGHBOUR_SCALES = (1.0, 2.0**10, 2.0**-10)


@dataclass(frozen=True)
class Variance:
    """A way in which bits change."""

    trigger: str
    is_leak: bool
    # The largest change of a row, as a share of its norm.
    size: float
    # The sizes at which the bits change again.
    thresholds: tuple[int, ...] = ()
    # A batch, and the place in it of a row that shows it.
    witness: tuple[Rows, int] | None = None
    # It comes from a study of batches of the example's own rows.
    is_of_example: bool = False


class Study:
    def __init__(self, batched: Batched, label: str, seconds: float, max_batch: int | None, tokens: int = 1) -> None:
        """`label` names the size of the batch. Each row has so many `tokens`."""
        self.batched, self.label, self.seconds, self.tokens = batched, label, seconds, tokens
        self.start, self.generator = time.monotonic(), torch.Generator().manual_seed(0)
        # How long a call takes, for each size that is accepted.
        self.times: dict[int, float] = {}
        self.refused: list[int] = []
        self.is_narrow = False
        self.grow(max_batch)
        self.witnesses: list[Rows] = []
        # For each size, each witness's bits, with a batch and a place that give them.
        self.seen: dict[int, dict[tuple[int, Hashable], tuple[torch.Tensor, int, Rows]]] = {}
        # For each size, the rows that changed most from the largest batch, each with the size of its change.
        self.changed: dict[int, list[tuple[float, Rows]]] = {}
        self.tried = set(self.times)
        # Two batches in which one row had other bits, each with the row's place.
        self.evidence: tuple[tuple[Rows, int], ...] = ()

    def has_time(self, share: float = 1.0) -> bool:
        return time.monotonic() - self.start < share * self.seconds

    def grow(self, max_batch: int | None) -> None:
        largest, row = max_batch or LARGEST, 0
        for size in sorted({*triggers.sparse_sizes(largest), min(self.batched.size, largest)}):
            is_needed = max_batch or size <= max(3, self.batched.size) or size & (size - 1) != 0
            last = max(self.times, default=0)
            is_slow = last * self.tokens >= MIN_TOKENS and 2 * CALLS_OF_LARGEST * self.times[last] > self.seconds
            if not is_needed and (is_slow or size * row > MAX_ELEMENTS * (2 if last * self.tokens < MIN_TOKENS else 1)):
                break
            rows, start = chosen(self.batched.rows, torch.arange(size) % self.batched.size), time.monotonic()
            if (results := self.batched(rows)) is not None:
                self.times[size], self.is_narrow = time.monotonic() - start, step_of(rows, results) > 1e-6
                row = sum(x[0].numel() for x in (*rows.values(), *results.values()))
            else:
                self.refused.append(size)

    @property
    def alone(self) -> int:
        """The smallest size. A row is alone in a batch of that many copies of it."""
        return min(self.times)

    def variances(self) -> list[Variance]:
        if not self.times:
            return []
        if (variance := self.repeated()) is not None:
            return [variance]
        neighbours = self.with_other_neighbours()
        if neighbours is not None and neighbours.is_leak:
            return [neighbours]
        self.candidates()
        self.choose_witnesses()
        found = [x for x in (self.by_size() if self.witnesses else None, neighbours) if x is not None]
        if self.evidence and not found:
            # Among its own copies the row does not change, as where a kernel groups the rows by their values.
            return [self.worse_of("the batch holds other rows", *self.evidence)]
        return found

    def small_batch(self) -> Rows:
        size = max(n for n in self.times if n <= max(self.alone, 2, min(64 // self.tokens + 1, 33)))
        return self.batched.drawn(size, self.generator)

    def worse_of(self, trigger: str, *witnesses: tuple[Rows, int]) -> Variance:
        """One row has other bits in each of two batches, so in one of them it has other bits than it has alone."""
        found = (Variance(trigger, *is_leak(self.batched, *x, self.alone), witness=x) for x in witnesses)
        return max(found, key=lambda x: (x.is_leak, x.size))

    def repeated(self) -> Variance | None:
        rows = self.small_batch()
        first, second = self.batched(rows), self.batched(rows)
        if first is None or second is None or not differing(first, second).any():
            return None
        size = float(changes(first, second).max())
        return Variance("it is called again on the same inputs", size > max(16 * step_of(first), 1e-4), size)

    def with_other_neighbours(self) -> Variance | None:
        """Every second row stays, at a small size and at the largest."""
        small, large = self.small_batch(), self.batched.drawn(max(self.times), self.generator)
        tries = [*((small, scale) for scale in NEIGHBOUR_SCALES), (large, NEIGHBOUR_SCALES[1])]
        found = [self.beside(rows, scale, nth) for nth, (rows, scale) in enumerate(tries) if count(rows) > 1]
        return max(filter(None, found), key=lambda x: (x.is_leak, x.size), default=None)

    def beside(self, rows: Rows, scale: float, turn: int) -> Variance | None:
        size = count(rows)
        stays = (torch.arange(size) + turn // 2) % 2 == 1
        others = chosen(self.batched.drawn(size + self.batched.size + 1, self.generator), slice(-size, None))
        for name, x in others.items():
            if name in self.batched.floats:
                # Float16 has little range.
                x.copy_(scaled(x, scale**0.4 if x.dtype == torch.float16 else scale))
            x[stays] = rows[name][stays]
        usual, results = self.batched(rows), self.batched(others)
        if usual is None or results is None or not (where := differing(results, usual) & stays).any():
            return None
        place = int(changes(results, usual).where(where, -1).argmax())
        return self.worse_of("the other rows' values change", (others, place), (rows, place))

    def candidates(self) -> None:
        """Looks for rows that get other bits in some batch than in the largest."""
        largest = max(self.times)
        for nth in range(1 + max(ROWS_DRAWN[self.is_narrow] // max(largest, 256), 1)):
            pool = chosen(self.batched.drawn(largest + nth * self.batched.size, self.generator), slice(-largest, None))
            if (usual := self.batched(pool)) is None:
                continue
            for size in self.times:
                if nth and not self.has_time(0.4):
                    break
                self.compare(pool, usual, size, ROWS_PER_SIZE[self.is_narrow] if nth else 4)
            if nth and (self.changed or not self.has_time(0.4)):
                break
        # The small sizes first, then those that a bucket is likely to end at, then the rest.
        others = [n for n in range(self.alone, largest) if n not in self.times and (n <= ALL_SIZES or n % BUCKET < 2)]
        for size in sorted(others, key=lambda n: (n > DENSE, n % BUCKET > 1, n)) if usual else ():
            if usual is None or not self.has_time(0.7):
                break
            self.compare(pool, usual, size, 8)

    def compare(self, pool: Rows, usual: Rows, size: int, wanted: int) -> None:
        """Puts about so many rows of the pool, whose results are `usual`, into batches of one size."""
        order = torch.randperm(count(pool), generator=self.generator)
        for index in order[: min(-(-wanted // size), len(order) // size) * size].split(size):
            if (results := self.batched(chosen(pool, index))) is None:
                return
            self.tried.add(size)
            if len(where := differing(results, chosen(usual, index)).nonzero()[:256, 0]):
                place = int(where[0])
                self.evidence = self.evidence or ((chosen(pool, index), place), (pool, int(index[place])))
                sizes = changes(chosen(results, where), chosen(usual, index[where]))
                worst = [(float(sizes[n]), chosen(pool, index[where[n, None]])) for n in sizes.argsort()[-2:]]
                self.changed[size] = sorted([*self.changed.get(size, ()), *worst], key=lambda x: -x[0])[:2]

    def notable(self) -> list[int]:
        """The sizes with the largest changes, and the first on both sides of an edge between change and none."""
        pairs = itertools.pairwise(sorted(self.tried))
        edges = [n for pair in pairs if (pair[0] in self.changed) != (pair[1] in self.changed) for n in pair]
        worst = sorted(self.changed, key=lambda n: -self.changed[n][0][0])[:2]
        return list(dict.fromkeys((*self.times, *worst, *edges[: 2 * MAX_EDGES])))

    def coverage(self) -> tuple[int, int, int]:
        """Up to which size it tried every one, how many more it tried, and the largest."""
        every = next(n for n in itertools.count(self.alone) if n + 1 not in self.tried)
        return every, sum(n > every for n in self.tried), max(self.times)

    def choose_witnesses(self) -> None:
        """The rows that change most, and more for each size at which those do not show the change."""
        ranked = sorted((x for own in self.changed.values() for x in own), key=lambda x: -x[0])
        is_cheap = 4 * CALLS_OF_LARGEST * max(self.times.values()) < self.seconds
        for _, row in ranked:
            is_new = all(differing(row, other).any() for other in self.witnesses)
            self.witnesses += [row] if is_new and len(self.witnesses) < (4 if is_cheap else 2) else []
        for size, own in ((n, self.changed[n]) for n in self.notable() if n in self.changed):
            shown = self.signature(size)
            is_hidden = (
                shown is not None and len(shown) == len(self.witnesses) and shown == self.signature(max(self.times))
            )
            if is_hidden and len(self.witnesses) < MAX_WITNESSES:
                self.witnesses.append(own[0][1])
                self.seen.clear()

    def signature(self, size: int) -> frozenset[Hashable] | None:
        """Each result that a witness has in batches of one size, which are full of witnesses. None if refused."""
        if size not in self.seen:
            pool, number = joined(*self.witnesses), len(self.witnesses)
            own: dict[tuple[int, Hashable], tuple[torch.Tensor, int, Rows]] = {}
            for shift in range(number):
                index = (torch.arange(size) + shift) % number if size > self.alone else torch.full((size,), shift)
                if (results := self.batched(chosen(pool, index))) is None:
                    return None
                # Most places repeat the bits of a witness's first one.
                firsts = torch.arange(size) % (number if size > self.alone else 1)
                others = differing(results, chosen(results, firsts)).nonzero()[:, 0].tolist()
                for place in {*range(min(size, number)), *others[:DENSE], *others[-DENSE:]}:
                    row = chosen(results, slice(place, place + 1))
                    key = int(index[place]), tuple(zlib.crc32(bits(y).cpu().numpy().data) for y in row.values())
                    own.setdefault(key, (index, place, row))
            self.seen[size] = own
        return frozenset(self.seen[size])

    def by_size(self) -> Variance | None:
        notable = self.notable()
        known: dict[int, frozenset[Hashable] | None] = {}
        for size in dict.fromkeys((*notable, *range(self.alone, min(DENSE, max(self.times))))):
            if size in notable or self.has_time(0.8):
                known[size] = self.signature(size)
        for _ in range(MAX_BISECTIONS):
            accepted = {n: x for n, x in known.items() if x is not None}
            if (size := next((n for n in triggers.between(accepted) if n not in known), 0)) == 0:
                break
            known[size] = self.signature(size)
            if len(triggers.edges(accepted)) > MAX_WITNESSES and not self.has_time():
                break
        accepted = {n: x for n, x in sorted(known.items()) if x is not None}
        if self.alone not in accepted:
            return None
        usual = {key[0]: row for key, (_, _, row) in self.seen[self.alone].items()}
        moved = {
            n: max(
                (
                    (float(changes(row, usual[key[0]])), place, index)
                    for key, (index, place, row) in self.seen[n].items()
                    if key not in accepted[self.alone]
                ),
                key=lambda x: x[0],
            )
            for n, own in accepted.items()
            if own - accepted[self.alone]
        }
        if not moved:
            return None
        pool, (_, place, index) = joined(*self.witnesses), max(moved.values(), key=lambda x: x[0])
        leaks, size = is_leak(self.batched, chosen(pool, index), place, self.alone)
        # Where some sizes are wrong, those that only round another way are not the trigger.
        fails = {n: n in moved and (not leaks or moved[n][0] > size / 64) for n in accepted}
        _, place, index = moved[min(n for n in fails if fails[n])]
        trigger = f"{self.label} {triggers.words(fails)}"
        if all(len(accepted[n]) > len(self.witnesses) for n in fails if fails[n]):
            trigger += ", at some positions of the row"
        return Variance(trigger, leaks, size, triggers.edges(accepted), (chosen(pool, index), place))
