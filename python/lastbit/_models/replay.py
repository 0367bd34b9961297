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
from lastbit._models.calls import AFTER, RETURNED, Call, named, split
from lastbit._models.revisiting import Revisit
from lastbit._models.sides import Attributes, Model
from lastbit._models.unit import ORIGINAL, OWN, PORT, Output, Unit, steps_of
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

    def once(
        self, dtype: torch.dtype | None = None, others: Mapping[str, torch.Tensor] | None = None
    ) -> dict[str, torch.Tensor]:
        """A PyTorch model's outputs on the recorded inputs, or on `others` for some, or on those widened to `dtype`."""
        given = {}
        for name, x in self.unit.inputs.items():
            device = x.device if self.side == PORT else self.unit.sides[ORIGINAL].device
            is_widened = dtype is not None and x.value.is_floating_point() and x.value.element_size() > 1
            given[name] = (others or {}).get(name, x.value).to(device, dtype if is_widened else None, copy=True)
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
        # By name: what each pinned call gets in this run, and what each of the unit's own calls gives.
        self.tensors: dict[Call, dict[str, Any]] = {}
        self.loaded: dict[Stored, Any] = {}

    def outputs(self) -> dict[str, Any]:
        unit, model, side = self.unit, self.model, self.side
        if side == PORT and self.wide is not None and not unit.may_widen:
            raise ValueError("its weights were rounded apart from the original's")
        steps, paths = steps_of(unit.pair, side), {call.path for call in unit.calls[side]}
        if side == PORT and unit.needs_model:
            if self.wide is not None:
                raise ValueError("the model around it keeps its own dtypes")
            with model.holding(self.weights()), model.kept(paths, buffers=False):
                Revisit(model, steps, self.visit).run(unit.pair.root.port.steps[0])
        else:
            owner = ORIGINAL if self.replay.borrows else side
            with self.as_recorded(), model.holding(self.weights()), model.kept(paths, buffers=False):
                for step, template in zip(steps, steps_of(unit.pair, owner), strict=True):
                    arguments = mapped(template.arguments, lambda name, stored: self.value(OWN, name, stored, owner))
                    self.step(step, model.runs[step.path], arguments, template.positional)
        outputs = {}
        for label, output in unit.outputs.items():
            try:
                tensor = self.assembled(output, output.recorded[side])
            except KeyError:
                raise LookupError(f"in this run there is no {label}") from None
            if label in unit.ignored:
                tensor = tensor.masked_fill(model.tensor(unit.ignored[label], model.adapter.device(tensor)), 0)
            outputs[label] = self.in_common_dtype(tensor.detach() if INSIDE in output.names[side] else tensor, output)
        return outputs

    def step(self, call: Call, run: Callable[..., Any], arguments: dict[str, Any], positional: int) -> Any:
        args, kwargs = split(arguments, positional)
        with (
            self.model.handled_by(self.handle),
            self.model.under(self.unit.autocast[PORT if self.adapts else self.side], self.device),
            self.replay.surroundings(),
        ):
            result = run(*args, **kwargs)
        tensors = found(result, RETURNED) | {name + AFTER: x for name, x in found(arguments).items()}
        # The next step may use the same memory.
        is_last = call is steps_of(self.unit.pair, self.side)[-1]
        self.tensors[call] = (
            tensors if is_last else {k: x.clone() for k, x in tensors.items() if INSIDE not in k and k in call.outputs}
        )
        return result

    def visit(self, call: Call, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """One step inside the model, where arguments that have no partner are the model's own."""

        def own(name: str, tensor: Any) -> Any:
            stored = call.inputs.get(name)
            return self.value(OWN, name, stored, PORT) if stored and stored in self.unit.bound[PORT] else tensor

        return self.step(
            call, run, mapped(named(self.model.names[call.path], args, kwargs), own, states=False), len(args)
        )

    def assembled(self, output: Output, stored: Stored) -> Any:
        """What this run has for a recorded output, or for a term of one, in the original's layout."""
        if stored.terms:
            return self.assembled(output, stored.terms[0]) + self.assembled(output, stored.terms[1])
        steps = steps_of(self.unit.pair if output.call == OWN else self.unit.pinned[output.call], self.side)
        if stored is output.recorded[self.side] and stored.laid is None:
            return self.tensors[steps[0]][output.names[self.side]]
        pieces = []
        for step, piece in zip(steps, stored.laid.steps if stored.laid else (stored,), strict=True):
            names = {x: name for name, x in reversed((step.outputs if output.call == OWN else step.inputs).items())}
            pieces.append(self.tensors[step][names[piece]])
        return stored.laid.rows.placed(pieces, pieces[0].new_zeros(stored.shape)) if stored.laid else pieces[0]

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
        if (labels := bound.get((call, name), bound.get(stored))) is not None and stored not in self.replay.others:
            first, *others = (
                self.in_own_dtype(self.given[x], stored.dtype if side == self.side else None) for x in labels
            )
            if side == PORT and stored in self.unit.layouts:
                rows, step = self.unit.layouts[stored]
                with _disable_current_modes():
                    recorded = stored.load()
                return rows.taken(first, step, recorded)
            return sum(others, first)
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
        given = {weight.name: self.given[label] for label, weight in unit.weights.items()}
        for name, joint in unit.joints.items():
            weights[name] = self.in_own_dtype(joint.taken(given), model.dtype_of(model.weights[name]))
        return weights

    def handle(self, path: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        unit, side = self.unit, self.side
        place = path, self.counts[path]
        self.counts[path] += 1
        if (call := unit.inner[side].get(place)) is None or (nth := unit.pins.get(call)) is None:
            return self.replay.edits[place](run, args, kwargs) if place in self.replay.edits else run(*args, **kwargs)
        handed = found(arguments := named(self.model.names[path], args, kwargs))
        outputs = [output for output in unit.outputs.values() if output.call == nth]
        names = {output.names[side] for output in outputs}
        is_derived = any(output.recorded[side].is_derived for output in outputs)
        self.tensors[call] = {x: y.clone() for x, y in handed.items() if x in names or (is_derived and INSIDE not in x)}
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
