"""A function as the verdict procedure sees it: a list of tensors in, a list of tensors out."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lastbit import _adapters
from lastbit._call.arguments import Arguments, leaves, name_of, outputs_of
from lastbit._call.layers import holding, is_layer, weights_of
from lastbit._call.modules import TURN, Borrowed, is_module, is_object, state_of
from lastbit._call.placement import Placed, bits, bits_of, filled
from lastbit._call.signature import Role, Signature
from lastbit._native import Tensor


class Called(NamedTuple):
    """One forward pass, in the framework's own tensors."""

    returned: list[tuple[str, Any]]
    # The arguments by name, as they were passed and as the function left them.
    before: dict[str, Any]
    after: dict[str, Any]


class FirstRun(NamedTuple):
    """The fields of `call::FirstRun`."""

    outputs: list[Tensor]
    left_out: list[int]
    skipped: list[str]
    changes: list[tuple[int, str]]
    layout: str | None
    lacks_tf32: bool = False


@dataclass
class Habits:
    """What earlier runs have shown."""

    uses_autograd: bool = False
    # It changes its own module, or an argument that is neither a tensor nor a container.
    changes_itself: bool = False
    changes_objects: bool = False


@dataclass(frozen=True)
class Runner:
    function: Callable[..., Any]
    signature: Signature
    framework: str
    # One for each of the first inputs. The others go to the first accelerator.
    devices: Sequence[str]
    # The input that stands in for each of the module's parameters and buffers.
    state: dict[str, int] = field(default_factory=dict)
    # Those of them that the module keeps in another dtype than the reference, with both dtypes.
    casts: Mapping[str, tuple[str, Any]] = field(default_factory=dict)
    # Those of them that a Paddle layer keeps transposed, as its `Linear` does.
    transposed: frozenset[str] = frozenset()
    # For a function that has other names for the keyword arguments: their order, and defaults for gaps.
    order: dict[str, Any] | None = None
    # For a function that is known to leave its inputs alone: hands it one without a copy.
    lend: Callable[[Tensor, str], Any] | None = None
    # The code under test gets poisoned memory, and no autograd unless it needs it.
    is_kernel: bool = False
    # The int64 outputs that may come as int32, since JAX has no wider integers by default.
    indices: frozenset[int] = frozenset()
    # The function gets row-major copies that share no memory.
    packs: bool = False
    # One call of the function, so no gradients under an all-ones upstream.
    once: bool = False
    surroundings: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
    # Entered around the function's forward pass alone.
    intercepting: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
    habits: Habits = field(default_factory=Habits)

    @functools.cached_property
    def adapter(self) -> _adapters.Adapter:
        return _adapters.named(self.framework)

    @functools.cached_property
    def modules(self) -> Borrowed:
        own = filter(is_module, [self.function, getattr(self.function, "__self__", None)])
        return Borrowed(own, remembers=self.is_kernel and not self.signature.is_stateful)

    @functools.cached_property
    def objects(self) -> Borrowed:
        given = self.signature.arguments
        passed = (value for _, value in leaves([given.args, given.kwargs], ""))
        return Borrowed(filter(is_object, passed), remembers=False)

    @functools.cached_property
    def main_device(self) -> str:
        return next((device for device in self.devices if device != "cpu"), "cpu")

    def device(self, index: int) -> str:
        return self.devices[index] if index < len(self.devices) else self.main_device

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Where copies are made and results read. The caller's modules are whole again afterwards."""
        with TURN.lock, self.surroundings(), self.adapter.running([self.main_device], as_kernel=False):
            replaced = (tensor for name, tensor in state_of(self.function).items() if name in self.state)
            with self.objects.running(), self.modules.running(replaced):
                yield
            self.habits.changes_itself |= self.modules.was_changed
            self.habits.changes_objects |= self.objects.was_changed

    def call(self, tensors: Sequence[Any]) -> Called:
        """The forward pass, given the framework's tensor for each input."""
        adapter, signature = self.adapter, self.signature
        tracked = [adapter.tracked(tensor) for tensor in tensors[: len(signature.placement.members)]]
        passed = signature.placement.arguments(tracked, adapter)
        passed = signature.as_given([adapter.packed(x) for x in passed] if self.packs else passed, adapter)
        given = call = signature.arguments.with_tensors(passed)

        def by_name() -> dict[str, Any]:
            return {name_of(path): tensor for path, tensor in given.tensors(signature.parameters)}

        before = by_name()
        if self.order is not None:
            call = Arguments(tuple(call.kwargs.get(name, default) for name, default in self.order.items()), {})
        if not self.state:
            with self.intercepting():
                result = self.function(*call.args, **call.kwargs)
            return Called(outputs_of(result), before, by_name())
        state, own = {name: tensors[index] for name, index in self.state.items()}, weights_of(self.function)
        state |= {name: adapter.from_parts(x) for name, x in state.items() if own[name].is_complex()}
        if is_layer(self.function):
            with holding(self.function, state | {name: state[name].T for name in self.transposed}):
                return Called(outputs_of(self.function(*call.args, **call.kwargs)), before, by_name())
        state |= {
            name: state[name].to(dtype)
            for name, (usual, dtype) in self.casts.items()
            if str(state[name].dtype) == usual
        }
        functional_call = importlib.import_module("torch.func").functional_call
        with self.intercepting():
            result = functional_call(self.function, state, call.args, dict(call.kwargs))
        return Called(outputs_of(result), before, by_name())

    def outputs(self, called: Called) -> list[Any]:
        """What it returned, in the reference's order, and then the arguments that the reference changes."""
        signature, returned = self.signature, dict(called.returned)
        values = [value for _, value in called.returned]
        if signature.returned is None:
            return list(map(_adapters.to_parts, values))
        if not signature.returned and signature.changed:
            values = []
        elif not returned and len(signature.echoes) == len(signature.returned):
            values = [called.after.get(signature.echoes[name]) for name in signature.returned]
        elif sorted(returned) == sorted(signature.returned) and len(returned) == len(values):
            values = [returned[name] for name in signature.returned]
        values += [called.after.get(name) for name in signature.changed]
        return [_adapters.to_parts(value) for value in values if value is not None]

    def forward(self, tensors: Sequence[Any]) -> Called:
        return self.adapter.run(lambda: self.call(tensors), autograd=True)  # type: ignore[no-any-return]

    def one_pass(self, tensors: Sequence[Any], ones: bool = False) -> tuple[list[Any], list[Any | None]]:
        """The outputs, and each leaf's gradient if it has one."""
        signature = self.signature

        def forward() -> list[Any]:
            return self.outputs(self.call(tensors))

        if signature.leaves is None:
            return self.adapter.run(forward, autograd=self.habits.uses_autograd or not self.is_kernel), []
        upstream = [None if ones else tensors[index] for index in signature.places(Role.UPSTREAM)]
        return self.adapter.differentiate(forward, [tensors[index] for index in signature.leaves], upstream)

    def or_zeros(self, gradients: Sequence[Any | None], tensors: Sequence[Any]) -> list[Any]:
        pairs = zip(gradients, self.signature.leaves or (), strict=True)
        return [self.adapter.zeros_like(tensors[leaf]) if gradient is None else gradient for gradient, leaf in pairs]

    def copies(self, inputs: Sequence[Tensor]) -> tuple[list[Any], Placed]:
        """The framework's tensor for each input that the function gets."""
        signature, devices = self.signature, [self.device(index) for index in range(len(inputs))]
        if self.lend is None:
            placed = signature.placement.place(inputs, self.adapter, devices)
        else:
            placed = Placed({n: self.lend(inputs[n], devices[n]) for n in range(len(signature.placement.members))})
        convert = self.lend or self.adapter.from_native
        others = {*self.state.values(), *signature.places(Role.UPSTREAM)}
        tensors = [convert(x, devices[n]) if n in others else placed.tensors.get(n) for n, x in enumerate(inputs)]
        return tensors, placed

    def attempt(self, inputs: Sequence[Tensor], ones: bool) -> tuple[list[Any], list[Any | None], list[Any], Placed]:
        tensors, placed = self.copies(inputs)
        try:
            with self.adapter.running([self.main_device, *self.devices], self.is_kernel):
                return *self.one_pass(tensors, ones), tensors, placed
        except RuntimeError as error:
            if self.habits.uses_autograd or self.signature.leaves is not None or "require grad" not in str(error):
                raise
        # A backward kernel may use autograd inside.
        self.habits.uses_autograd = True
        return self.attempt(inputs, ones)

    def run(self, inputs: Sequence[Tensor], observe: bool) -> FirstRun:
        """The outputs, then the gradients under the random upstream, then under all ones.

        They are views, which a function that reuses its buffers overwrites in its next run.
        """
        signature = self.signature
        with self.running():
            outputs, gradients, tensors, placed = self.attempt(inputs, ones=False)
            results = [_adapters.to_native(y) for y in (*outputs, *self.or_zeros(gradients, tensors))]
            results = [
                y.cast("int64") if nth in self.indices and y.dtype == "int32" else y for nth, y in enumerate(results)
            ]
            for nth, where in signature.undefined.items():
                if nth < len(outputs) and (y := results[nth]).shape == where.shape:
                    # A formula has NaN there.
                    results[nth] = filled(y, where, bits_of(math.nan, y.dtype) if y.is_float else 0)
            changes = list(self.changes(inputs, tensors, placed)) if observe and signature.has_effects else []
            if gradients and not self.once:
                results = [y.copied() for y in results]
                _, under_ones, tensors, _ = self.attempt(inputs, ones=True)
                results += [_adapters.to_native(y) for y in self.or_zeros(under_ones, tensors)]
            elif gradients:
                results += results[len(outputs) :]
            if self.modules.roots or self.objects.roots:
                # A result may be one of the module's buffers, which is about to get its values back.
                results = [y.copied() for y in results]
        return FirstRun(results, *self.left_out(len(outputs), gradients), changes, None)

    def left_out(self, first: int, gradients: Sequence[Any | None]) -> tuple[list[int], list[str]]:
        """The gradients that are not to be judged, by their places among the outputs, and why."""
        slots, count = [self.signature.slots[leaf] for leaf in self.signature.leaves or ()], len(gradients)
        excused = [nth for nth, slot in enumerate(slots) if gradients[nth] is None and not slot.marked]
        places = {first + nth + shift for nth in excused for shift in (0, count)}
        said = [
            f"gradient of {slots[nth].name}: the kernel gives none, and the caller did not ask for it"
            for nth in excused
        ]
        if self.once and count:
            places |= set(range(first + count, first + 2 * count))
            said.append("gradients under an all-ones upstream: they need a second call")
        return sorted(places), said

    def changes(self, inputs: Sequence[Tensor], tensors: Sequence[Any], placed: Placed) -> Iterator[tuple[int, str]]:
        for index in self.signature.places(Role.ARGUMENT):
            before, after = inputs[index], _adapters.to_native(tensors[index])
            if (before.shape, before.dtype) != (after.shape, after.dtype):
                yield index, f"it turns this input into {after}"
            elif count := np.count_nonzero(bits(before) != bits(after)):
                yield index, f"it changes {count} of the {bits(before).size} elements of this input"
        for block, before, memory in placed.blocks:
            if strays := block.strays(before, _adapters.to_native(memory)):
                yield min(block.views), f"it writes to {strays} elements of the memory around this input"

    def first_run(self, inputs: Sequence[Tensor]) -> FirstRun:
        first, signature = self.run(inputs, observe=True), self.signature
        if signature.leaves and set(range(len(first.outputs))[-2 * len(signature.leaves) :]) <= set(first.left_out):
            raise ValueError("there is nothing to differentiate: the kernel gives no input a gradient")
        layout = signature.placement.oddity(signature.argument_names())
        return first._replace(layout=layout, lacks_tf32=self.adapter.lacks_tf32(self.main_device))

    def run_packed(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return replace(self, packs=True)(inputs)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        given = self.signature.placement.inputs
        for index in self.signature.pinned if self.is_kernel else ():
            if index < len(given) and inputs[index].dtype != given[index].dtype and bits(given[index]).size > 1:
                raise ValueError(f"in another dtype, {self.signature.slots[index].name} may lead to other choices")
        return self.run(inputs, observe=False).outputs
