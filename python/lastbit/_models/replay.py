"""Runs one side of a unit again, on any values of its inputs."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from lastbit._call.faults import noticing_faults
from lastbit._models.calls import AFTER, RETURNED, named, split
from lastbit._models.sides import Attributes, Model
from lastbit._models.unit import ORIGINAL, OWN, PORT, Output, Unit, call_of
from lastbit._models.values import INSIDE, Stored, found, is_state, mapped, saturated


@dataclass(frozen=True)
class Replay:
    """A function from a unit's inputs to its outputs, both by name."""

    unit: Unit
    side: int
    # The original keeps its own dtypes, though the port has others.
    keeps_dtypes: bool = False
    # The port gets the original's arguments.
    borrows: bool = False
    surroundings: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    # Values in place of some recorded tensors.
    others: Mapping[Stored, torch.Tensor] = field(default_factory=dict)
    # What makes some calls in their place, by their paths and numbers.
    edits: Mapping[tuple[str, int], Callable[..., Any]] = field(default_factory=dict)

    def once(self, dtype: torch.dtype | None = None) -> dict[str, torch.Tensor]:
        """A PyTorch model's outputs on the recorded inputs, or on those widened to `dtype`."""
        given = {}
        for name, x in self.unit.inputs.items():
            device = x.device if self.side == PORT else self.unit.sides[ORIGINAL].device
            is_widened = dtype is not None and x.value.is_floating_point() and x.value.element_size() > 1
            given[name] = x.value.to(device, dtype if is_widened else None, copy=True)
        with noticing_faults(), torch.no_grad():
            return {name: y.cpu() for name, y in self(**given).items()}

    def __call__(self, /, **given: Any) -> dict[str, Any]:
        return Run(self, given).outputs()


class Run:
    def __init__(self, replay: Replay, given: dict[str, Any]) -> None:
        self.replay, self.unit, self.side, self.given = replay, replay.unit, replay.side, given
        model = self.unit.sides[self.side]
        assert isinstance(model, Model)
        self.model, self.adapts = model, self.side == ORIGINAL and self.unit.adapts and not replay.keeps_dtypes
        dtypes = ((model.dtype_of(x), self.unit.inputs[name].value.dtype) for name, x in given.items())
        # In a run with wider inputs, whatever else is narrow follows them.
        self.wide = max((now for now, usual in dtypes if now != usual), key=lambda x: x.itemsize, default=None)
        self.device = next((model.adapter.device(x) for x in given.values() if self.side == ORIGINAL), model.device)
        self.counts: Counter[str] = Counter()
        self.handed: dict[str, Any] = {}
        self.loaded: dict[Stored, Any] = {}

    def outputs(self) -> dict[str, Any]:
        unit, model, side = self.unit, self.model, self.side
        if side == PORT and self.wide is not None and not unit.may_widen:
            raise ValueError("its weights were rounded apart from the original's")
        owner = ORIGINAL if self.replay.borrows else side
        template = call_of(unit.pair, owner)
        arguments = mapped(template.arguments, lambda name, stored: self.value(OWN, name, stored, owner))
        args, kwargs = split(arguments, template.positional)
        with (
            self.as_recorded(),
            model.holding(self.weights()),
            model.handled_by(self.handle),
            model.under(unit.autocast[PORT if self.adapts else side], self.device),
            self.replay.surroundings(),
        ):
            result = model.runs[call_of(unit.pair, side).path](*args, **kwargs)
        own = found(result, RETURNED) | {name + AFTER: x for name, x in found(arguments).items()}
        outputs = {}
        for label, output in unit.outputs.items():
            tensor = own.get(output.names[side]) if output.call == OWN else self.handed.get(label)
            if tensor is None:
                raise LookupError(f"in this run there is no {label}")
            if label in unit.ignored:
                tensor = tensor.masked_fill(model.tensor(unit.ignored[label], model.adapter.device(tensor)), 0)
            outputs[label] = self.in_common_dtype(tensor.detach() if INSIDE in output.names[side] else tensor, output)
        return outputs

    def in_common_dtype(self, tensor: Any, output: Output) -> Any:
        return tensor if self.replay.keeps_dtypes else self.model.cast(tensor, self.widened(self.unit.dtype_of(output)))

    def widened(self, dtype: torch.dtype) -> torch.dtype:
        wide = self.wide or dtype
        return wide if dtype.is_floating_point and 1 < dtype.itemsize < wide.itemsize else dtype

    def in_own_dtype(self, tensor: Any, dtype: torch.dtype | None) -> Any:
        if dtype is None or (dtype.is_floating_point and self.adapts):
            return tensor
        return self.model.cast(tensor, self.widened(dtype))

    @contextlib.contextmanager
    def as_recorded(self) -> Iterator[None]:
        calls = self.unit.calls[self.side]
        now = Attributes(self.model.modules[call.path] for call in calls)
        try:
            for call in reversed(calls):
                assert call.attributes is not None
                call.attributes.restore()
            yield
        finally:
            now.restore()

    def value(self, call: int, name: str, stored: Stored, side: int) -> Any:
        """What the function has in place of a recorded tensor."""
        bound = self.unit.bound[side]
        if (label := bound.get((call, name), bound.get(stored))) is not None and stored not in self.replay.others:
            return self.in_own_dtype(self.given[label], stored.dtype if side == self.side else None)
        if stored.dtype is None:
            return stored.load()
        if stored not in self.loaded:
            # To a trace it is a constant.
            with _disable_current_modes():
                self.loaded[stored] = self.constant(stored, side)
        return self.loaded[stored]

    def constant(self, stored: Stored, side: int) -> Any:
        others, (port, original) = self.replay.others, self.unit.sides
        value = others[stored] if stored in others else stored.load()
        if (self.adapts or side != self.side) and port.dtype and value.dtype == original.dtype:
            value = saturated(value, port.dtype)
        device = stored.device if side == self.side == PORT else self.device
        return self.model.tensor(value.to(self.widened(value.dtype)), device)

    def weights(self) -> dict[str, Any]:
        unit, model = self.unit, self.model
        if self.side == ORIGINAL:
            own = {weight.name: self.given[label] for label, weight in unit.weights.items()}
            return {name: self.in_own_dtype(x, model.weights[name].dtype) for name, x in own.items()}
        weights = {}
        for name in unit.candidates:
            # A run may change a buffer in place.
            tensor = model.weights[name] if name in model.parameters else model.weights[name].clone()
            if self.wide is not None or tensor is not model.weights[name]:
                weights[name] = model.cast(tensor, self.widened(model.dtype_of(tensor)))
        for label, weight in unit.weights.items():
            if weight.is_shared and weight.partner is not None:
                tensor = self.given[label].T.contiguous() if weight.is_transposed else self.given[label]
                weights.pop(weight.partner, None)
                weights[weight.partner] = self.in_own_dtype(tensor, model.dtype_of(model.weights[weight.partner]))
        return weights

    def handle(self, path: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        unit, side = self.unit, self.side
        place = path, self.counts[path]
        self.counts[path] += 1
        if (nth := unit.pins[side].get(place)) is None:
            return self.replay.edits[place](run, args, kwargs) if place in self.replay.edits else run(*args, **kwargs)
        child, arguments = unit.pinned[nth], named(self.model.names[path], args, kwargs)
        call, handed = call_of(child, side), found(arguments)
        for label, output in unit.outputs.items():
            if output.call == nth and output.names[side] in handed:
                self.handed[label] = handed[output.names[side]].clone()
        # What the call gives back as it got it, as dropout does, is no new input.
        echoes = {stored: handed[name] for name, stored in call.inputs.items() if name in handed}

        def result(name: str, stored: Stored) -> Any:
            is_echo = stored in echoes and ((nth, name) not in unit.bound[side] or stored not in call.inputs.values())
            return echoes[stored] if is_echo else self.value(nth, name, stored, side)

        for key, template in call.changed.items():
            after = mapped(template, lambda name, stored: result(name + AFTER, stored), key)
            if isinstance(template, Stored):
                self.model.overwrite(arguments[key], after)
                echoes[template] = arguments[key]
            elif isinstance(after, list):
                arguments[key][:] = after
            elif isinstance(after, dict):
                arguments[key].update(after)
            elif is_state(after):
                vars(arguments[key]).update(vars(after))
        return mapped(call.returned, result, RETURNED)
