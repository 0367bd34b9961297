"""The sizes to try, and how to keep each call affordable."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from lastbit._hunt.drafts import Random, Shape
from lastbit._hunt.example import Example

# The most telling first. Multiples of 8 and more are for the kernels that refuse other sizes.
SMALL = (1, 3, 33, 2, 7, 24, 17, 0, 129, 31, 96, 13, 65, 5, 127, 160, 63, 15, 256, 257)
LARGE = (1025, 1024 + 128, 4099, 8192 + 256, (1 << 16) + 7, (1 << 16) + 1024)
# Just past the usual tiles. The other dimensions stay, since the kernel may be written for them, so such a call may
# have this many times the elements of any other.
PAST_TILES, PAST_TILES_ROOM = (129, 257), 16

# A call with about this many elements is judged in milliseconds, and has room for every kind of value.
QUICK_CALL_WORK = 1 << 13
# Intermediate results may have this many times the elements that the inputs may.
WORK_PER_ELEMENT = 8
# A reference that loops over a size in Python gets no more than this.
MAX_LOOP = 129


class Shapes:
    def __init__(self, example: Example, max_elements: int) -> None:
        self.example, self.max_elements = example, max_elements
        # For each dimension, the power of it that the reference's memory grows with; and those that it loops over.
        self.powers: dict[int, int] = {}
        self.loops: set[int] = set()
        # The dimensions that follow another, since the kernel has failed wherever the two differ.
        self.leaders: dict[int, int] = {}

    def tie(self, leader: int, follower: int) -> None:
        self.leaders = {own: leader if old == follower else old for own, old in self.leaders.items()} | {
            follower: leader
        }
        self.loops |= {leader} if follower in self.loops else set()
        self.example.movable = [nth for nth in self.example.movable if nth != follower]

    def tied(self, sizes: Shape) -> Shape:
        for follower, leader in self.leaders.items():
            sizes = tuple(self.example.dimensions.resized(sizes, follower, self.size(sizes, leader)) or sizes)
        return sizes

    def size(self, sizes: Shape, dimension: int) -> int:
        return sizes[next(iter(self.example.steps[dimension]))]

    def name(self, dimension: int) -> str:
        return self.example.name_of_site(next(iter(self.example.steps[dimension])))

    def moved(self, sizes: Shape, dimension: int, target: int) -> Shape:
        return self.tied(tuple(self.example.dimensions.resized(sizes, dimension, target) or sizes))

    def measure(self) -> None:
        example, tiny = self.example, self.example.sizes
        for dimension in example.movable:
            smaller = (self.moved(tiny, dimension, size) for size in (2, 8) if size < self.size(tiny, dimension))
            tiny = next(filter(example.accepts, smaller), tiny)
        for dimension in example.movable:
            surveys = [example.subject.new_survey() for _ in range(2)]
            longer = self.moved(tiny, dimension, 64)
            pair = (longer, self.moved(tiny, dimension, 2 * self.size(longer, dimension)))
            if example.survey is not None and all(map(example.accepts, pair, surveys)):
                self.powers[dimension] = max(
                    1, round(math.log2(max(surveys[1].largest, 1) / max(surveys[0].largest, 1)))
                )
                self.loops |= {dimension} if len(surveys[1].calls) > len(surveys[0].calls) + 16 else set()
            else:
                self.powers[dimension] = 2 if example.survey is None else 1

    def work(self, sizes: Shape) -> float:
        """About how many elements the largest of the inputs and intermediate results has."""
        example = self.example
        largest = (
            example.survey.largest if example.survey else max((math.prod(y.shape) for y in example.results), default=0)
        )
        ratios = (
            (max(self.size(sizes, nth), 1) / self.size(example.sizes, nth)) ** self.powers.get(nth, 1)
            for nth in (*example.movable, *self.leaders)
        )
        return max(example.elements(sizes), largest * math.prod(ratios))

    def halved(self, sizes: Shape, dimensions: list[int], least: int, is_enough: float) -> Shape:
        """Halves the largest of some dimensions until the work is small enough."""
        dimensions = list(dimensions)
        while dimensions and self.work(sizes) > is_enough:
            largest = max(dimensions, key=lambda nth: self.size(sizes, nth))
            smaller = self.moved(sizes, largest, self.size(sizes, largest) // 2)
            if least <= self.size(smaller, largest) < self.size(sizes, largest):
                sizes = smaller
            else:
                dimensions.remove(largest)
        return sizes

    def handy(self, sizes: Shape, dimensions: list[int]) -> Shape:
        sizes = self.halved(sizes, dimensions, 16, QUICK_CALL_WORK)
        return self.halved(sizes, dimensions, 2, 2 * QUICK_CALL_WORK)

    def fitted(self, base: Shape, sizes: Shape, kept: int | None) -> Shape | None:
        """With the other dimensions cut down, if that makes the call affordable."""
        others = [nth for nth in self.example.movable if nth != kept]
        sizes = self.halved(sizes, others, 2, max(self.work(base) * 2, QUICK_CALL_WORK * 4))
        is_slow = any(self.size(sizes, nth) > max(MAX_LOOP, 2 * self.size(base, nth)) for nth in self.loops)
        is_cheap = self.example.elements(sizes) <= max(self.max_elements, 2 * self.example.elements(base))
        is_light = self.work(sizes) <= max(WORK_PER_ELEMENT * self.max_elements, 2 * self.work(base))
        return sizes if is_cheap and is_light and not is_slow else None

    def grown(self, base: Shape, elements: int) -> Shape | None:
        """The largest input has more than so many elements, shared among the dimensions."""
        example, sizes = self.example, base
        dimensions = [nth for nth in example.movable if nth not in self.loops]
        for _ in range(64 * len(dimensions)):
            shapes = [example.shape(nth, sizes) for nth in range(len(example.sources))]
            if max(map(math.prod, shapes), default=0) > elements:
                is_light = self.work(sizes) <= WORK_PER_ELEMENT * 4 * self.max_elements
                return sizes if is_light and max(map(math.prod, shapes)) <= self.max_elements else None
            least = min(dimensions, key=lambda nth: self.size(sizes, nth) ** self.powers.get(nth, 1))
            size = self.size(sizes, least)
            sizes = self.moved(sizes, least, 2 * size if size < 64 else size + size // 128 * 64 + 64)
        return None

    def singles(self, base: Shape) -> Iterator[Shape | None]:
        """One dimension at a time."""
        example = self.example
        innermost = {source.sites[-1] for source in example.sources if source.sites}

        def along(dimension: int) -> Iterator[Shape | None]:
            own, step = self.size(base, dimension), next(iter(example.steps[dimension].values()))
            group = [dimension, *(nth for nth, leader in self.leaders.items() if leader == dimension)]
            large = LARGE if any(innermost & set(example.steps[nth]) for nth in group) else LARGE[:2]
            for target in (own + 1, 2 * own, own - step, own + 8, 3 * own, *SMALL, *large):
                # A model without features is no model.
                if target > 0 or (target == 0 and not set(example.steps[dimension]) & set(example.counts)):
                    yield self.fitted(base, self.moved(base, dimension, target), dimension)
                if target in PAST_TILES and dimension not in self.loops:
                    sizes = self.moved(base, dimension, target)
                    yield sizes if self.work(sizes) <= PAST_TILES_ROOM * self.max_elements else None

        for nth, row in enumerate(itertools.zip_longest(*map(along, example.movable))):
            yield from row
            if nth == 12:
                yield self.grown(base, 1 << 16)
        if self.max_elements > 1 << 31:
            yield self.grown(base, 1 << 31)

    def mixed(self, base: Shape, random: Random) -> Shape | None:
        """Several dimensions at once."""
        sizes = base
        for dimension in self.example.movable:
            if random.random() < 0.6:
                target = (
                    random.choice([size for size in SMALL if size])
                    if random.random() < 0.5
                    else random.integers(1, 200)
                )
                sizes = self.moved(sizes, dimension, int(target))
        return self.fitted(base, sizes, None)
