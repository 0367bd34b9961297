"""The user's call taken apart, and other calls of the same kind put together."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lastbit import _native
from lastbit._call.arguments import Arguments, is_named, name_of, positional_names
from lastbit._call.effects import same_bits
from lastbit._call.placement import Placement, is_marked
from lastbit._call.problem import native
from lastbit._hunt import integers
from lastbit._hunt.drafts import Draft, Key, Layout, Operand, Random, Recipe, Shape, values_of
from lastbit._hunt.subject import Call, Subject
from lastbit._native import Tensor

# Fresh values come from a sample of the example's, and beyond this many they repeat.
SAMPLE = 1 << 14
MAX_DRAWN = (1 << 22) - 3

# A smaller integer that equals a size is more likely an axis or a stride.
MIN_FOLLOWED = 5


@dataclass
class Source:
    """One tensor of the example."""

    name: str
    given: Any
    tensor: Tensor
    # The site of its first axis.
    site: int
    # It keeps its values and its sizes: the user holds it, or it shares memory.
    is_fixed: bool
    # The reference's results do not depend on it, as on a buffer or a workspace.
    is_ignored: bool = False
    # The kernel fails on other values of the same kind, so only its own slices are rearranged.
    is_structured: bool = False
    meaning: integers.Meaning | None = None

    @property
    def sites(self) -> range:
        return range(self.site, self.site + len(self.tensor.shape))

    @functools.cached_property
    def operand(self) -> Operand:
        return Operand(self.tensor.dtype, values_of(self.tensor), Layout.like(self.tensor))

    @functools.cached_property
    def sample(self) -> Any:
        flat = self.operand.values.reshape(-1)
        return np.sort(flat if flat.size <= SAMPLE else np.random.default_rng(0).choice(flat, SAMPLE))

    @functools.cached_property
    def is_discrete(self) -> bool:
        """Whether values between its own may mean nothing, as for a mask or a code."""
        levels = len(np.unique(self.sample))
        is_coarse = not self.tensor.is_float or self.tensor.itemsize < 2 or not np.isfinite(self.sample).all()
        return bool(is_coarse or (1 < levels <= 16 and self.sample.size >= 4 * levels))

    def fresh(self, shape: Shape, random: Random) -> Any:
        count = math.prod(shape)
        places = random.random(min(count, MAX_DRAWN)) * (self.sample.size - (not self.is_discrete))
        if self.is_discrete:
            return np.resize(self.sample[places.astype(int)], shape)
        return np.resize(np.interp(places, np.arange(self.sample.size), self.sample), shape)


def numbers_in(value: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    if type(value) in (bool, int, float):
        yield key, value
    elif isinstance(value, (tuple, list)) or type(value) is dict:
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from numbers_in(item, (*key, part))


def with_number(value: Any, key: Key, number: Any) -> Any:
    if not key:
        return number
    if isinstance(value, dict):
        return {**value, key[0]: with_number(value.get(key[0]), key[1:], number)}
    items = [with_number(item, key[1:], number) if nth == key[0] else item for nth, item in enumerate(value)]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def defaults_of(function: Any) -> dict[str, Any]:
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        return {p.name: p.default for p in parameters if p.kind != p.POSITIONAL_ONLY and p.default is not p.empty}
    return {}


class Example:
    def __init__(self, subject: Subject, seed: int, vary: Collection[str]) -> None:
        self.subject, self.seed, self.vary = subject, seed, vary
        self.results = subject.find_way()
        self.survey = subject.new_survey()
        if self.survey is not None and subject.answer(subject.example, self.survey) is None:
            self.survey = None
        self.own = subject.own(subject.reference(subject.init))
        self.names = positional_names(self.own.function if self.own else subject.candidate(subject.init))
        found = subject.arguments.tensors(self.names)
        shared = {nth for members in Placement([x for _, x in found]).members if len(members) > 1 for nth in members}
        self.sources: list[Source] = []
        sizes: list[int] = []
        for nth, (path, x) in enumerate(found):
            tensor = native(x)
            is_held = nth in subject.held or any(is_named(path, name) for name in subject.hold)
            self.sources.append(
                Source(name_of(path), x, tensor, len(sizes), is_held or nth in shared or 0 in tensor.shape)
            )
            sizes += tensor.shape
        self.numbers = dict(numbers_in(self.parts(subject.arguments), ()))
        # The integers that may be sizes, by their sites.
        counts = [key for key, value in self.numbers.items() if type(value) is int and value > 1]
        self.counts = dict(enumerate(counts, len(sizes)))
        self.sizes: Shape = (*sizes, *(self.numbers[key] for key in counts))
        self.numbers |= self.shared_defaults()
        # For an integer that the reference ignores: the tensor, and the axis whose stride it is or None for the count.
        self.derived: dict[Key, tuple[int, int | None]] = {}
        self.takes_strides = False
        # An index out of range would end a device's work for good.
        self.may_probe = self.own is not None and set(self.own.devices) == {"cpu"}
        # The sites that the caller has given one name, or none since they are constant.
        self.named_sites: dict[str | None, list[int]] = {}
        for source, names in zip(self.sources, subject.axis_names, strict=False):
            for site, name in zip(source.sites, names, strict=False):
                self.named_sites.setdefault(name, []).append(site)
        self.constant_sites = set(self.named_sites.pop(None, ()))
        self.find_meanings()
        self.dimensions = _native.Dimensions(self.sites(), self.accepts)
        self.steps = [dict(steps) for steps in self.dimensions.steps]
        self.movable = [nth for nth, steps in enumerate(self.steps) if not self.frozen_sites() & set(steps)]

    def parts(self, arguments: Arguments) -> dict[str, Any]:
        return {"args": arguments.args, "kwargs": dict(arguments.kwargs), "init": self.subject.init}

    def shared_defaults(self) -> dict[Key, Any]:
        """The numbers that the call leaves out and both functions take."""
        arguments = self.subject.arguments
        ours, theirs = (
            defaults_of(self.own and self.own.function),
            defaults_of(self.subject.candidate(self.subject.init)),
        )
        passed = {*arguments.kwargs, *self.names[: len(arguments.args)]}
        left_out = {name: value for name, value in ours.items() if name in theirs and name not in passed}
        return {("kwargs", name): value for name, value in left_out.items() if type(value) in (bool, int, float)}

    def name_of(self, key: Key) -> str:
        root, first, *rest = key
        names = {"args": self.names, "init": self.subject.init_names}.get(root, ())
        name = first if root == "kwargs" else names[first] if first < len(names) else f"input_{first}"
        return str(name) + "".join(f"[{part!r}]" for part in rest)

    def name_of_site(self, site: int) -> str:
        if site in self.counts:
            return self.name_of(self.counts[site])
        return next(f"{x.name}.shape[{site - x.site}]" for x in self.sources if site in x.sites)

    def is_unchanged_by(self, draft: Draft) -> bool | None:
        """None if the reference refuses it."""
        results = self.subject.answer(self.call(draft))
        if results is None:
            return None
        return len(results) == len(self.results) and all(map(same_bits, results, self.results))

    def find_meanings(self) -> None:
        for nth, source in enumerate(self.sources):
            if source.is_fixed:
                continue
            if source.tensor.shape and not (self.survey and self.survey.reached[nth]):
                empty = Operand(source.tensor.dtype, np.zeros((0,) * len(source.tensor.shape)), Layout())
                source.is_ignored = bool(self.is_unchanged_by(Draft({nth: empty})))
            if not source.tensor.is_float:
                firsts = {other.site for other in self.sources}
                others = sorted(
                    set(range(len(self.sizes))) - set(source.sites), key=lambda site: (site not in firsts, site)
                )
                accepts = functools.partial(self.accepts_values, nth) if self.may_probe else None
                sizes = {site: self.sizes[site] for site in others}
                source.meaning = integers.meaning_of(source.operand.values, source.tensor.dtype, sizes, accepts)
        for key in self.counts.values():
            value = self.numbers[key]
            tensors = list(enumerate(source.tensor for source in self.sources))
            strides = [(nth, x.strides.index(value)) for nth, x in tensors if value in x.strides]
            matches = [*((nth, None) for nth, x in tensors if math.prod(x.shape) == value), *strides]
            if matches and key[0] != "init" and self.is_unchanged_by(Draft(numbers={key: value + 1})):
                self.takes_strides |= bool(strides)
                self.derived |= {} if value in self.sizes[: min(self.counts)] else {key: matches[0]}

    def accepts_values(self, nth: int, values: Any) -> bool:
        operand = self.sources[nth].operand
        changed = replace(operand, values=values.reshape(operand.values.shape))
        return self.subject.answer(self.call(Draft({nth: changed}))) is not None

    def sites(self) -> list[tuple[int, str]]:
        kinds = []
        for nth, source in enumerate(self.sources):
            for axis, size in enumerate(source.tensor.shape):
                # Any other axis of 1 may be there to be broadcast.
                has_name = any(source.site + axis in sites for sites in self.named_sites.values())
                is_free = size > 1 or has_name or (nth == axis == 0 and len(source.tensor.shape) > 1)
                kinds.append("follower" if source.is_ignored else "free" if is_free else "partner")
        axes = self.sizes[: len(kinds)]
        for site, key in self.counts.items():
            size = self.sizes[site]
            is_free = key[0] == "init" and len(key) == 2 and size not in axes
            kinds.append("partner" if size < MIN_FOLLOWED else "free" if is_free else "follower")
        # A batch of 1 grows in every tensor that has it, though the reference would broadcast.
        first = self.sources[0].tensor.shape if self.sources else ()
        self.batch = [
            x.site for x in self.sources if len(x.tensor.shape) == len(first) > 1 and x.tensor.shape[0] == first[0] == 1
        ]
        return list(zip(self.sizes, kinds, strict=True))

    def frozen_sites(self) -> set[int]:
        """Those of fixed tensors. And where a buffer has a size that nothing explains, those that it does not share."""
        frozen = {site for source in self.sources if source.is_fixed for site in source.sites} | self.constant_sites
        moving = {site for steps in self.steps for site in steps}
        for source in self.sources:
            if source.is_ignored and any(site not in moving and self.sizes[site] > 1 for site in source.sites):
                frozen |= {site for steps in self.steps if not set(steps) & set(source.sites) for site in steps}
        return frozen

    def accepts(self, sizes: Sequence[int], survey: Any = None) -> bool:
        if any(len({sizes[site] for site in sites}) > 1 for sites in (self.batch, *self.named_sites.values())):
            return False
        try:
            return self.subject.answer(self.call(self.resized(tuple(sizes), is_probe=True)), survey) is not None
        except ValueError:
            return False

    def random(self, *parts: Any, draw: int = 0) -> Random:
        return np.random.default_rng([self.seed, zlib.crc32(repr(parts).encode()), draw])

    def shape(self, nth: int, sizes: Shape) -> Shape:
        return tuple(sizes[site] for site in self.sources[nth].sites)

    def elements(self, sizes: Shape) -> int:
        return sum(math.prod(self.shape(nth, sizes)) for nth in range(len(self.sources)))

    def redrawn(self, nth: int, sizes: Shape, is_probe: bool = False, draw: int = 0) -> Operand:
        source, shape, random = self.sources[nth], self.shape(nth, sizes), self.random(nth, sizes, draw=draw)
        if source.meaning is not None and source.meaning.kind != "data":
            values = integers.draw(source.meaning, source.operand.values, shape, self.sizes, sizes, random)
        else:
            values = np.resize(source.fresh((256,), random), shape) if is_probe else source.fresh(shape, random)
        return replace(source.operand, values=values)

    def rearranged(self, nth: int, sizes: Shape, moved: set[int]) -> Operand:
        """Its own slices along the moved sites: the same ones for all the sites of a dimension."""
        source = self.sources[nth]
        values = source.operand.values
        for site in moved & set(source.sites):
            lead = next(next(iter(steps)) for steps in self.steps if site in steps)
            values = values.take(
                self.random(lead, sizes).integers(self.sizes[site], size=sizes[site]), site - source.site
            )
        return replace(source.operand, values=values)

    def resized(self, sizes: Shape, is_probe: bool = False, draw: int = 0) -> Draft:
        """Raises ValueError if an integer input cannot be valid at these sizes."""
        moved, operands = {site for site, size in enumerate(sizes) if size != self.sizes[site]}, {}
        for nth, source in enumerate(self.sources):
            is_moved = bool(moved & {*source.sites, *(source.meaning.sites if source.meaning else ())})
            if source.is_structured and is_moved:
                operands[nth] = self.rearranged(nth, sizes, moved)
            elif is_moved or (draw and not (source.is_fixed or source.is_structured)):
                operands[nth] = self.redrawn(nth, sizes, is_probe, draw)
        return Draft(operands, {key: sizes[site] for site, key in self.counts.items() if site in moved})

    def draft(self, recipe: Recipe) -> Draft:
        draft = self.resized(recipe.sizes, draw=recipe.draw)
        for change in recipe.changes:
            draft = change.revise(draft) if change.revise else draft
            for nth in change.targets if change.edit else ():
                assert change.edit is not None
                operand = draft.operands.get(nth) or self.sources[nth].operand
                draft = draft.with_operand(nth, change.edit(operand, self.random(change.words, draw=recipe.draw)))
            if change.settle is not None:
                draft = change.settle(draft)
        return draft

    def call(self, draft: Draft) -> Call:
        subject, tensors = self.subject, [source.given for source in self.sources]
        for nth, operand in draft.operands.items():
            tensors[nth] = operand.tensor(subject.framework, subject.devices[nth])
            if is_marked(self.sources[nth].given):
                setattr(
                    tensors[nth], *{"torch": ("requires_grad", True)}.get(subject.framework, ("stop_gradient", False))
                )
        numbers: dict[Key, Any] = dict(draft.numbers)
        for key, (nth, axis) in self.derived.items():
            tensor = native(tensors[nth])
            numbers[key] = math.prod(tensor.shape) if axis is None else tensor.strides[axis]
        parts: Mapping[str, Any] = self.parts(subject.arguments.with_tensors(tensors))
        for key, number in numbers.items():
            parts = with_number(parts, key, number)
        return Call(Arguments(parts["args"], parts["kwargs"]), parts["init"], draft)

    def describe(self, call: Call) -> str:
        said = []
        for source, (_, x) in zip(self.sources, call.arguments.tensors(), strict=True):
            dtype = source.tensor.dtype
            said.append(f"{source.name}={dtype}{list(x.shape)}")
        shown = dict(numbers_in({**self.parts(call.arguments), "init": call.init}, ()))
        return ", ".join([*said, *(f"{self.name_of(key)}={value}" for key, value in shown.items())])[:600]
