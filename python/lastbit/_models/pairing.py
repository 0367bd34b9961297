"""Which of the port's modules, and which of a call's tensors, are which of the original's."""

from __future__ import annotations

import difflib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

import torch

from lastbit._models.calls import AFTER, Call, by_path
from lastbit._models.sides import Side, is_within, joined
from lastbit._models.values import INSIDE, Stored, distance, is_mask, is_same

# A smaller share of equal weights may be norms and biases that are still ones and zeros.
MIN_OVERLAP = 0.1


class Partners:
    """Pairs modules: as the user says, else by name, else by their weights, else by order and shapes."""

    def __init__(self, sides: tuple[Side, Side], runs: tuple[Call, Call], mapping: Mapping[str, str]) -> None:
        (self.port, self.original), self.called = sides, [by_path(run) for run in runs]
        # For each of the original's paths, the port's.
        self.of = {"": ""}
        self.taken = {""}
        for ours, theirs in sorted(mapping.items(), key=lambda item: -len(item[0])):
            for side, path, role in ((self.port, ours, "port"), (self.original, theirs, "original")):
                if not any(is_within(known, path) for known in side.kinds):
                    raise ValueError(f"mapping names {path!r}, but the {role} has no such module")
            self.by_name(ours, theirs)
        self.by_name("module" if self.port.kinds.get("") == "DistributedDataParallel" else "", "")
        if all(paths.keys() - paired for paths, paired in zip(self.called, (self.taken, set(self.of)), strict=True)):
            self.by_weights()
            self.by_order(*runs)

    def add(self, ours: str, theirs: str) -> None:
        if ours not in self.taken and theirs not in self.of:
            self.of[theirs] = ours
            self.taken.add(ours)

    def by_name(self, ours: str, theirs: str) -> None:
        """The modules below two modules. A number is no name where one of two lists is longer."""
        lengths = [list_lengths(side) for side in (self.port, self.original)]
        for path in (path for path in self.original.kinds if is_within(path, theirs)):
            parts = path[len(theirs) :].strip(".").split(".")
            lists = (".".join(parts[:nth]) for nth, part in enumerate(parts) if part.isdigit())
            is_aligned = all(lengths[0].get(joined(ours, x)) == lengths[1].get(joined(theirs, x)) for x in lists)
            if (own := joined(ours, ".".join(parts))) in self.port.kinds and (is_aligned or not self.port.can_run):
                self.add(own, path)

    def by_weights(self) -> None:
        dtypes = [side.dtype for side in (self.port, self.original) if side.dtype is not None]
        narrow = min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
        prints = []
        for side, called in zip((self.port, self.original), self.called, strict=True):
            marks = {name: fingerprint(side.weight(name), narrow) for name in side.weights}
            owners = defaultdict(list)
            for path in called:
                owners[tuple(sorted(mark for name, mark in marks.items() if mark and is_within(name, path)))].append(
                    path
                )
            prints.append(owners)
        for key, theirs in prints[1].items():
            ours = prints[0].get(key, [])
            # Several modules have the same weights where one wraps another. Then the innermost belong together.
            is_chain = all(is_within(b, a) for paths in (ours, theirs) for a, b in itertools.pairwise(paths))
            for own, path in zip(reversed(ours), reversed(theirs), strict=False) if key and is_chain else ():
                self.add(own, path)
        # Where some weights are joined or wrong, the others still tell which modules of one size belong together.
        sized = defaultdict(list)
        for key, ours in prints[0].items():
            sized[sum(count for count, _ in key)].append((set(key), ours[-1]))
        overlaps = [
            (sum(count for count, _ in marks.intersection(key)) / size, own, theirs[-1])
            for key, theirs in prints[1].items()
            for size in [sum(count for count, _ in key)]
            for marks, own in (sized[size] if size else ())
        ]
        for share, own, path in sorted(overlaps, key=lambda overlap: -overlap[0]):
            if MIN_OVERLAP < share < 1:
                self.add(own, path)

    def by_order(self, ours: Call, theirs: Call) -> None:
        lists = [ours.children, theirs.children]
        while True:
            self.align(lists, self.by_size)
            # One side may wrap what the other does not.
            opened = [
                [part for call in calls for part in (call.children if call.path not in paired else []) or [call]]
                for calls, paired in zip(lists, (self.taken, set(self.of)), strict=True)
            ]
            if opened == lists:
                break
            lists = opened
        self.align(lists, self.by_shapes)
        for call in (call for call in lists[1] if call.path in self.of and call.nth == 0):
            for partner in self.called[0].get(self.of[call.path], [])[:1]:
                self.by_order(partner, call)

    def align(self, lists: list[list[Call]], keyed: Callable[[Call, int], Hashable]) -> None:
        ours, theirs = ([keyed(call, side) for call in calls] for side, calls in enumerate(lists))
        for first, second, size in difflib.SequenceMatcher(None, ours, theirs, False).get_matching_blocks():
            for step in range(size):
                self.add(lists[0][first + step].path, lists[1][second + step].path)

    def by_shapes(self, call: Call, side: int) -> Hashable:
        """What a call has in common with its partner."""
        if call.path in (self.taken, self.of)[side]:
            return self.of[call.path] if side else call.path
        given, result = (next(iter(tensors.values()), None) for tensors in (call.inputs, call.outputs))
        return given and given.shape, result and result.shape, given is result, self.ranks(call, side)

    def by_size(self, call: Call, side: int) -> Hashable:
        return self.by_shapes(call, side), call.path not in (self.taken, self.of)[side] and self.size(call, side)

    def ranks(self, call: Call, side: int) -> int:
        """The most axes that one of its weights has, which tells a norm from a product."""
        weights = (self.port, self.original)[side].weights.items()
        return max((len(x.shape) for name, x in weights if is_within(name, call.path)), default=0)

    def size(self, call: Call, side: int) -> int:
        weights = (self.port, self.original)[side].weights.items()
        return sum(math.prod(x.shape) for name, x in weights if len(x.shape) and is_within(name, call.path))


def list_lengths(side: Side) -> dict[str, int]:
    lengths: dict[str, int] = defaultdict(int)
    for path in side.kinds:
        outer, _, last = path.rpartition(".")
        lengths[outer] += last.isdigit()
    return lengths


def fingerprint(weight: torch.Tensor, dtype: torch.dtype) -> tuple[int, ...]:
    """Equal for weights with the same values in any order. Empty for what is no float weight."""
    if not weight.is_floating_point() or weight.ndim == 0:
        return ()
    return weight.numel(), int(weight.to(dtype).float().view(torch.int32).sum(dtype=torch.int64))


def kind_of(stored: Stored) -> Hashable:
    return stored.shape, stored.is_float, stored.dtype == torch.bool


def is_another_convention(ours: Stored, theirs: Stored) -> bool:
    """Whether two masks may say the same in different ways: by opposite booleans, or by another large number."""
    if theirs.is_activation or not is_mask(other := theirs.load()) or not is_mask(own := ours.load()):
        return False
    if theirs.is_float:
        return torch.equal(own == 0, other == 0) and not is_same(own, other)
    return bool(own.numel()) and torch.equal(own, ~other)


def tensors(ours: Mapping[str, Stored], theirs: Mapping[str, Stored]) -> dict[str, str]:
    """For each of the original's tensors that has a partner, the partner's name. By name, else by shape and order."""
    ours, theirs = ({name: x for name, x in side.items() if x.dtype is not None} for side in (ours, theirs))
    pairs = {name: name for name in theirs if name in ours and kind_of(ours[name]) == kind_of(theirs[name])}
    groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for nth, side in enumerate((ours, theirs)):
        for name in (name for name in side if name not in pairs and INSIDE not in name):
            groups[kind_of(side[name]), name.endswith(AFTER)][nth].append(name)
    for own, others in groups.values():
        if len(own) == len(others):
            pairs |= zip(others, own, strict=True)
            continue
        for _, a, b in sorted((distance(ours[a].load(), theirs[b].load()), a, b) for a in own for b in others):
            if b not in pairs and a not in pairs.values():
                pairs[b] = a
    usual = (name for name in theirs if name in pairs)
    return {x: pairs[x] for x in usual if INSIDE in x or not is_another_convention(ours[pairs[x]], theirs[x])}
