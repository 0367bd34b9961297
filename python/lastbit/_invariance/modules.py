"""Each module's own code as a function of a batch. The modules inside it do not run: their results are inputs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from lastbit._call.arguments import Arguments
from lastbit._invariance.batches import Batched, Tensors, as_rows, batch_axis
from lastbit._models.calls import RETURNED, Call, Recording, by_path, named, split
from lastbit._models.coverage import place_of
from lastbit._models.following import Reads
from lastbit._models.sides import Model
from lastbit._models.values import INSIDE, Store, Stored, distance, found, mapped

# Two equal rows of a batch are never this far apart by rounding.
OUT_OF_ORDER = 0.1
# Such an attribute numbers a layer, and does not change its arithmetic.
NUMBERING = re.compile(r"(^|_)(idx|id|index|number)$|^prefix$|name$")


class ReadRecording(Recording):
    """Also notes the memory that each module's own code reads."""

    def run(self, arguments: Arguments, grad: bool) -> Call:
        self.reads = Reads(self.stack, set())
        with self.reads:
            return super().run(arguments, grad)

    def put(self, name: str, tensor: Any) -> Stored:
        self.reads.is_paused = True
        try:
            return super().put(name, tensor)
        finally:
            self.reads.is_paused = False


def setting_of(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(map(setting_of, value))
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if (code := getattr(value, "__code__", None)) is not None:
        cells = (x.cell_contents for x in getattr(value, "__closure__", None) or ())
        return code, tuple(
            x if isinstance(x, (int, float, str)) else type(x) for x in (*cells, *(value.__defaults__ or ()))
        )
    if hasattr(value, "keywords"):
        return setting_of((value.func, *value.args, *value.keywords.values()))
    return value if isinstance(value, (int, float, str)) else type(value)


def settings_of(module: Any) -> Any:
    own = {name: x for name, x in vars(module).items() if not NUMBERING.search(name) and name != "_compiled_call_impl"}
    held = (*module._parameters.values(), *module._buffers.values(), *module._forward_hooks.values())
    return type(module), tuple((name, setting_of(x)) for name, x in own.items()), setting_of(held)


class Tree:
    """Two recorded runs of a model, with batches of two sizes. They show each tensor's batch axis."""

    def __init__(self, model: Model, store: Store, calls: Sequence[Arguments], sizes: tuple[int, int]) -> None:
        self.model, self.sizes = model, sizes
        self.root, other = (ReadRecording(model, store).run(arguments, False) for arguments in calls)
        if error := next((call.error for root in (self.root, other) for call in root.walk() if call.error), None):
            raise ValueError(f"with a batch of {sizes[0]} or {sizes[1]} rows, the model raises {error}")
        ours, theirs = by_path(self.root), by_path(other)
        self.axes: dict[Stored, int] = {}
        self.larger_axes: dict[Stored, int] = {}
        # An expert gets some rows only. If one does, then so do the others, though two sizes may not show it.
        places = {place_of(path) for path in ours.keys() ^ theirs.keys()}
        for path in ours.keys() & theirs.keys():
            if len(ours[path]) != len(theirs[path]) or not all(map(self.is_regular, ours[path], theirs[path])):
                places.add(place_of(path))
        places |= set(map(place_of, self.reordered(other)))
        self.regular = {""} | {path for path in ours if place_of(path) not in places}

    def is_regular(self, call: Call, other: Call) -> bool:
        """Whether each of its tensors has the rows of the batch one after another, or is the same for all."""
        ours, theirs = ({**x.inputs, **x.outputs} for x in (call, other))
        numbers = [[x for x in own.arguments.values() if isinstance(x, (int, float))] for own in (call, other)]
        is_regular = ours.keys() == theirs.keys() and numbers[0] == numbers[1]
        for name, stored in ours.items():
            if name in theirs and stored.shape != theirs[name].shape and stored not in self.axes:
                axis = batch_axis(stored.shape, theirs[name].shape, self.sizes)
                if axis is None:
                    is_regular = False
                else:
                    self.axes[stored] = self.larger_axes[theirs[name]] = axis
        return is_regular

    def is_in_order(self, tensors: Mapping[str, Stored], is_any: bool = True) -> bool:
        """Of the larger batch, whose first and last rows are equal. Without `is_any`, only of flattened tensors."""
        for name, stored in tensors.items():
            axis = self.larger_axes.get(stored)
            if axis is not None and stored.is_float and INSIDE not in name:
                rows = as_rows(stored.load(), axis, self.sizes[1])
                if (is_any or rows.shape[axis + 1] > 1) and distance(rows[0], rows[-1]) > OUT_OF_ORDER:
                    return False
        return True

    def reordered(self, call: Call) -> Iterator[str]:
        """The modules that get or give rows in another order than the batch's, as after a sort by expert."""
        # Rows that differ for an earlier fault, such as dropout, say nothing of the order.
        can_tell = self.is_in_order(call.inputs)
        for child in call.children:
            if can_tell and not (self.is_in_order(child.inputs) and self.is_in_order(child.outputs, is_any=False)):
                yield from (inner.path for inner in child.walk())
            else:
                yield from self.reordered(child)
                can_tell &= self.is_in_order(child.outputs)

    def distinct(self) -> Iterator[tuple[OwnCode, list[str]]]:
        """One call for each kind of module that computes something, with the paths of all that are like it."""
        groups: dict[Hashable, tuple[OwnCode, list[str]]] = {}
        for call in sorted(self.root.walk(), key=lambda call: call.end):
            if call.path in self.regular and (own := OwnCode(self, call)).output_axes and own.axes:
                paths = groups.setdefault(own.key(), (own, []))[1]
                paths += [] if call.path in paths else [call.path]
        yield from groups.values()


class OwnCode:
    def __init__(self, tree: Tree, call: Call) -> None:
        self.tree, self.call, self.model = tree, call, tree.model
        self.calls, self.pinned = [call], dict[tuple[str, int], Call]()
        counts: Counter[str] = Counter()

        def visit(outer: Call) -> None:
            for child in outer.children:
                counts[child.path] += 1
                if child.path in tree.regular:
                    self.pinned[child.path, counts[child.path]] = child
                else:
                    self.calls.append(child)
                    visit(child)

        visit(call)
        # What it gets, and what it makes, in the order of execution.
        known, made = dict.fromkeys(call.inputs.values()), dict[str, Stored]()
        for (path, nth), child in self.pinned.items():
            made |= {
                f"{path} {nth} {name}": x for name, x in child.inputs.items() if x not in known and INSIDE not in name
            }
            known |= dict.fromkeys(x for x in child.outputs.values() if x not in child.inputs.values())
        made |= {
            name: x
            for name, x in call.outputs.items()
            if x not in known and INSIDE not in name and name.startswith(RETURNED)
        }
        self.output_axes = {name: tree.axes[x] for name, x in made.items() if x in tree.axes}
        reads = set().union(*(own.reads for own in self.calls))
        self.names = {x: f"x{nth}" for nth, x in enumerate(x for x in known if x in tree.axes and x.addresses & reads)}
        self.axes = {name: tree.axes[x] for x, name in self.names.items()}
        self.loaded: dict[Stored, Any] = {}

    def key(self) -> Hashable:
        tensors = tuple((x.shape, x.dtype) for x in self.names)
        return (
            tensors,
            len(self.output_axes),
            frozenset(settings_of(self.model.modules[call.path]) for call in self.calls),
        )

    def recorded(self, stored: Stored) -> Any:
        if stored not in self.loaded:
            self.loaded[stored] = stored.load() if stored.dtype is None else stored.load().to(stored.device)
        return self.loaded[stored]

    def batched(self) -> Batched:
        example = {name: self.recorded(x) for x, name in self.names.items()}
        return Batched(self.run, example, self.axes, self.tree.sizes[0], self.output_axes)

    def run(self, tensors: Tensors, size: int) -> Tensors:
        model, counts, outputs = self.model, Counter[str](), {}

        def value(_: str, stored: Stored) -> Any:
            if stored in self.names:
                return tensors[self.names[stored]]
            if (axis := self.tree.axes.get(stored)) is None:
                return self.recorded(stored)
            # Only its shape is looked at.
            shape = [n // self.tree.sizes[0] * size if nth == axis else n for nth, n in enumerate(stored.shape)]
            return torch.zeros((), dtype=stored.dtype, device=stored.device).expand(shape)

        def handle(path: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            counts[path] += 1
            if (child := self.pinned.get((path, counts[path]))) is None:
                return run(*args, **kwargs)
            given = found(named(model.names[path], args, kwargs))
            labels = {f"{path} {counts[path]} {name}": x for name, x in given.items()}
            outputs.update({label: x.clone() for label, x in labels.items() if label in self.output_axes})
            echoes = {x: given[name] for name, x in child.inputs.items() if name in given}
            return mapped(child.returned, lambda name, x: echoes[x] if x in echoes else value(name, x))

        args, kwargs = split(mapped(self.call.arguments, value), self.call.positional)
        with (
            model.kept({call.path for call in self.calls}),
            model.handled_by(handle),
            model.under(self.call.autocast, model.device),
        ):
            if self.call.attributes is not None:
                self.call.attributes.restore()
            return outputs | found(model.runs[self.call.path](*args, **kwargs), RETURNED)
