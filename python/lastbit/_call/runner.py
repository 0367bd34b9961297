"""A function as the verdict procedure sees it: a list of tensors in, a list of tensors out."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lastbit import _adapters
from lastbit._call.arguments import Arguments, is_tensor, name_of, outputs_of
from lastbit._call.autotuning import UNTUNED
from lastbit._call.counterparts import Counterparts
from lastbit._call.faults import noticing_faults
from lastbit._call.inspector import Inspector
from lastbit._call.layers import holding, is_layer, weights_of
from lastbit._call.lending import library_function
from lastbit._call.modules import TURN, Borrowed, is_module, state_of
from lastbit._call.omissions import left_out
from lastbit._call.placement import Placed, bits, bits_of, count_changed, filled, from_bits
from lastbit._call.reach import Weight
from lastbit._call.selection import in_places_of
from lastbit._call.signature import Role, Signature
from lastbit._native import Tensor
from lastbit._triton import launchers
from lastbit._triton.state import Log, logging_to


class Called(NamedTuple):
    """One forward pass, in the framework's own tensors."""

    returned: list[tuple[str, Any]]
    # The arguments by name, as they were passed and as the function left them.
    before: dict[str, Any]
    after: dict[str, Any]
    # Some weights as the function left them, by their places among the inputs.
    weights: Mapping[int, Any]


class FirstRun(NamedTuple):
    """The fields of `call::FirstRun`."""

    outputs: list[Tensor]
    left_out: list[int]
    skipped: list[str]
    changes: list[tuple[int, str]]
    layout: str | None
    lacks_tf32: bool = False
    executor: Any = None
    inspector: Inspector | None = None
    incomplete: str | None = None


@dataclass
class ObservedSideEffects:
    """What earlier runs have shown."""

    has_run: bool = False
    uses_autograd: bool = False
    # It changes its own module, or an argument that is neither a tensor nor a container.
    changes_itself: bool = False
    changes_objects: bool = False
    # The places of the outputs that had an upstream gradient, but no gradient of their own.
    detached: frozenset[int] = frozenset()
    # The inputs that got no gradient.
    without_gradient: frozenset[int] = frozenset()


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
    # Raises for inputs that the reference refuses, before the function gets them.
    guard: Callable[[Sequence[Tensor]], None] | None = None
    # The weights that the function holds in another way than `state`.
    counterparts: Counterparts = field(default_factory=Counterparts)
    # The other modules that it can reach. Those that turn out to be unrelated are dropped after the first run.
    reached: list[Borrowed] = field(default_factory=list)
    observed: ObservedSideEffects = field(default_factory=ObservedSideEffects)

    @functools.cached_property
    def adapter(self) -> _adapters.Adapter:
        return _adapters.named(self.framework)

    @functools.cached_property
    def modules(self) -> Borrowed:
        # A method's module is among those that it reaches, where these are known.
        method_of = None if self.signature.has_state else getattr(self.function, "__self__", None)
        own = filter(is_module, [self.function, method_of])
        return Borrowed(own, remembers=self.is_kernel and not self.signature.is_stateful)

    @functools.cached_property
    def objects(self) -> Borrowed:
        return Borrowed((value for _, value in self.signature.arguments.objects()), remembers=False)

    @functools.cached_property
    def main_device(self) -> str:
        return next((device for device in self.devices if device != "cpu"), "cpu")

    def device(self, index: int) -> str:
        return self.devices[index] if index < len(self.devices) else self.main_device

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Where copies are made and results read. The caller's modules are whole again afterwards."""
        device = self.adapter.running([self.main_device], as_kernel=False)
        with noticing_faults(), TURN.lock, self.surroundings(), device:
            held = [weight.tensor for weight in self.counterparts.candidates]
            replaced = [tensor for name, tensor in state_of(self.function).items() if name in self.state]
            with contextlib.ExitStack() as stack:
                stack.enter_context(self.objects.running(held))
                stack.enter_context(self.modules.running([*held, *replaced]))
                for borrowed in self.reached:
                    stack.enter_context(borrowed.running(held))
                yield
            self.reached[:] = [borrowed for borrowed in self.reached if not borrowed.may_be_unrelated]
            self.observed.changes_itself |= any(borrowed.was_changed for borrowed in (self.modules, *self.reached))
            self.observed.changes_objects |= self.objects.was_changed

    def call(self, tensors: Sequence[Any], weights: Collection[int]) -> Called:
        """The forward pass, given the framework's tensor for each input. It reports on the inputs in `weights`."""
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
        result, state = self.result(call, tensors)
        held = {id(weight.tensor) for weight in self.counterparts.candidates}

        def kept(value: Any) -> Any:
            # A weight is about to get its own values back.
            return value.view_as(value) if id(value) in held else value

        # Only a Paddle kernel gets an updated buffer through `state`, where it counts under the same name.
        own = {
            n: state[name] for name, n in self.state.items() if not self.is_kernel or name == signature.slots[n].name
        }
        if self.counterparts.buffers is None:
            self.counterparts.settle_buffers(signature, set(signature.updated) - own.keys(), tensors)
        found = self.counterparts.buffers or {}
        own |= {n: kept(w.current()) for n in weights if isinstance(w := found.get(n), Weight)}
        returned = [(name, kept(value)) for name, value in outputs_of(result, signature.is_selective)]
        return Called(returned, before, by_name(), {place: own[place] for place in weights if place in own})

    def result(self, call: Arguments, tensors: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """What the function returns, and the tensors of `state` as it leaves them."""
        if not self.state:
            with self.intercepting():
                return self.function(*call.args, **call.kwargs), {}
        state, own = {name: tensors[index] for name, index in self.state.items()}, weights_of(self.function)
        state |= {name: self.adapter.from_parts(x) for name, x in state.items() if own[name].is_complex()}
        if is_layer(self.function):
            with holding(self.function, state | {name: state[name].T for name in self.transposed}):
                return self.function(*call.args, **call.kwargs), state
        state |= {
            name: state[name].to(dtype)
            for name, (usual, dtype) in self.casts.items()
            if str(state[name].dtype) == usual
        }
        functional_call = importlib.import_module("torch.func").functional_call
        with self.intercepting():
            # It puts a tensor that the module assigns to a buffer into `state`.
            return functional_call(self.function, state, call.args, dict(call.kwargs)), state

    def placeholder(self) -> Any:
        """An empty tensor, in place of a result that the function does not give."""
        return self.adapter.from_native(from_bits(np.zeros(0, np.float32), "float32"), "cpu")

    def returned(self, called: Called) -> list[Any]:
        """In the reference's order."""
        signature, returned = self.signature, dict(called.returned)
        names, values = signature.returned or (), [value for _, value in called.returned]
        if not names and (signature.changed or signature.updated):
            return []
        if names and not returned and len(signature.echoes) == len(names):
            return [called.after.get(signature.echoes[name]) for name in names]
        if signature.is_selective and self.is_kernel:
            needed = [name for name in names if name not in signature.unjudged]
            return [self.placeholder() if y is None else y for y in in_places_of(called.returned, names, needed)]
        if sorted(returned) == sorted(names) and len(returned) == len(values):
            return [returned[name] for name in names]
        return values

    def outputs(self, called: Called) -> list[Any]:
        """What it returned, and then the arguments and weights that the reference changes."""
        signature = self.signature
        values = self.returned(called)
        for name in signature.changed:
            is_excused = name in signature.unjudged and name not in called.after
            values.append(self.placeholder() if is_excused else called.after.get(name))
        # Copies, since a backward pass that recomputes the forward pass updates them again.
        weights = (called.weights.get(place) for place in signature.updated)
        values += [self.placeholder() if x is None else self.adapter.packed(x) for x in weights]
        return [_adapters.to_parts(value) for value in values if value is not None]

    def forward(self, tensors: Sequence[Any], with_weights: bool = False) -> Called:
        weights = self.signature.places(Role.WEIGHT) if with_weights else self.signature.updated
        with self.counterparts.holding(tensors, self.signature):
            return self.adapter.run(lambda: self.call(tensors, weights), autograd=True)  # type: ignore[no-any-return]

    def one_pass(self, tensors: Sequence[Any], ones: bool = False) -> tuple[list[Any], list[Any | None]]:
        """The outputs, and each leaf's gradient if it has one."""
        signature = self.signature

        def forward() -> list[Any]:
            return self.outputs(self.call(tensors, signature.updated))

        with self.counterparts.holding(tensors, signature):
            if signature.leaves is None:
                return self.adapter.run(forward, autograd=self.observed.uses_autograd or not self.is_kernel), []
            return self.differentiated(forward, tensors, ones)

    def differentiated(
        self, forward: Callable[[], list[Any]], tensors: Sequence[Any], ones: bool
    ) -> tuple[list[Any], list[Any | None]]:
        signature, counterparts, seeded = self.signature, self.counterparts, self.signature.seeded

        def seeded_first() -> list[Any]:
            outputs = forward()
            floats = {n: y for n, y in enumerate(outputs) if is_tensor(y) and "float" in str(y.dtype)}
            return [*(floats[n] if n in floats else self.placeholder() for n in seeded), *outputs]

        passed = {*range(len(signature.placement.members)), *self.state.values()}
        direct = [leaf for leaf in signature.leaves or () if leaf in passed]
        others = set(signature.leaves or ()) - passed
        held = counterparts.leaves(signature, others)
        upstream = [None if ones else tensors[index] for index in signature.places(Role.UPSTREAM)]
        leaves = [*(tensors[leaf] for leaf in direct), *(weight.tensor for weight in held)]
        outputs, found = self.adapter.differentiate(seeded_first, leaves, upstream)
        roots, outputs = outputs[: len(seeded)], outputs[len(seeded) :]
        of_held = dict(zip(held, found[len(direct) :], strict=True))
        if counterparts.gradients is None:
            counterparts.settle_gradients(signature, others, of_held, roots)
        gradients = dict(zip(direct, found, strict=False))
        for place, weight in (counterparts.gradients or {}).items():
            if isinstance(weight, Weight) and place in others:
                gradients[place] = _adapters.to_parts(of_held[weight])
        self.observed.detached = frozenset(
            n for n, y in zip(seeded, roots, strict=True) if not self.adapter.is_marked(y)
        )
        return outputs, [gradients.get(leaf) for leaf in signature.leaves or ()]

    def or_zeros(self, gradients: Sequence[Any | None], tensors: Sequence[Any]) -> list[Any]:
        def zeros(leaf: int) -> Any:
            return self.placeholder() if tensors[leaf] is None else self.adapter.zeros_like(tensors[leaf])

        pairs = zip(gradients, self.signature.leaves or (), strict=True)
        return [zeros(leaf) if gradient is None else gradient for gradient, leaf in pairs]

    def copies(self, inputs: Sequence[Tensor]) -> tuple[list[Any], Placed]:
        """The framework's tensor for each input that the function gets."""
        signature, devices = self.signature, [self.device(index) for index in range(len(inputs))]
        if self.lend is None:
            placed = signature.placement.place(inputs, self.adapter, devices)
        else:
            placed = Placed({n: self.lend(inputs[n], devices[n]) for n in range(len(signature.placement.members))})
        convert = self.lend or self.adapter.from_native
        others = {*self.state.values(), *self.counterparts.places, *signature.places(Role.UPSTREAM)}
        tensors = [convert(x, devices[n]) if n in others else placed.tensors.get(n) for n, x in enumerate(inputs)]
        return tensors, placed

    def attempt(
        self, inputs: Sequence[Tensor], ones: bool, log: Log | None = None
    ) -> tuple[list[Any], list[Any | None], list[Any], Placed]:
        """`log` gets the emulated launches, and says how they differ from the user's. Without one a fault is raised."""
        (tensors, placed), log, loaded = self.copies(inputs), log or Log(), launchers()
        try:
            with self.adapter.running([self.main_device, *self.devices], self.is_kernel), logging_to(log):
                if log.twins is None:
                    return *self.one_pass(tensors, ones), tensors, placed
                with log.twins.watching(tensors):
                    outputs, gradients = self.one_pass(tensors, ones)
                exact = log.twins.results([*outputs, *gradients])
                return exact[: len(outputs)], exact[len(outputs) :], tensors, placed
        except RuntimeError as error:
            # A backward kernel may use autograd inside.
            if not self.observed.uses_autograd and self.signature.leaves is None and "require grad" in str(error):
                self.observed.uses_autograd = True
            elif launchers() == loaded:
                raise
        return self.attempt(inputs, ones, log)

    def run(self, inputs: Sequence[Tensor], observe: bool, log: Log | None = None) -> FirstRun:
        """The outputs, then the gradients under the random upstream, then under all ones.

        They are views, which a function that reuses its buffers overwrites in its next run.
        """
        signature = self.signature
        if self.guard is not None:
            self.guard(inputs)
        with UNTUNED if self.observed.has_run else contextlib.nullcontext(), self.running():
            outputs, gradients, tensors, placed = self.attempt(inputs, ones=False, log=log)
            self.observed.has_run = True
            results = [_adapters.to_native(y) for y in (*outputs, *self.or_zeros(gradients, tensors))]
            results = [
                y.cast("int64") if nth in self.indices and y.dtype == "int32" else y for nth, y in enumerate(results)
            ]
            for nth, where in signature.undefined.items():
                if nth < len(outputs) and (y := results[nth]).shape == where.shape:
                    # A formula has NaN there.
                    results[nth] = filled(y, where, bits_of(math.nan, y.dtype) if y.is_float else 0)
            changes = list(self.changes(inputs, tensors, placed)) if observe and signature.has_effects else []
            if observe:
                pairs = zip(signature.leaves or (), gradients, strict=True)
                self.observed.without_gradient = frozenset(leaf for leaf, gradient in pairs if gradient is None)
            if self.wants_ones and not self.once:
                results = [y.copied() for y in results]
                del outputs, gradients, tensors, placed
                _, under_ones, tensors, _ = self.attempt(inputs, ones=True, log=log)
                results += [_adapters.to_native(y) for y in self.or_zeros(under_ones, tensors)]
            elif gradients:
                results += results[len(outputs) :]
            if self.modules.roots or self.objects.roots or self.reached:
                # A result may be one of the module's buffers, which is about to get its values back.
                results = [y.copied() for y in results]
        return FirstRun(results, [], [], changes, None)

    @property
    def wants_ones(self) -> bool:
        names = self.signature.gradient_names()
        return not self.signature.unjudged.issuperset(names[len(names) // 2 :])

    @property
    def detached(self) -> frozenset[int]:
        """The outputs that have a gradient in the reference but had none here, unless that goes for all."""
        flowing = frozenset(self.signature.seeded) - self.signature.detached
        found = flowing & self.observed.detached
        return found if found != flowing and self.signature.has_effects else frozenset()

    def excused_gradients(self) -> dict[int, str]:
        """The inputs whose gradients cannot be judged, and why."""
        signature, settled = self.signature, self.counterparts.gradients or {}
        if self.detached:
            names = ", ".join(signature.output_names()[place] for place in sorted(self.detached))
            return dict.fromkeys(signature.leaves or (), f"the kernel gives {names} no gradient, unlike the reference")
        unasked = (leaf for leaf in sorted(self.observed.without_gradient) if not signature.slots[leaf].marked)
        excused = dict.fromkeys(unasked, "the kernel gives none, and the caller did not ask for it")
        return excused | {leaf: why for leaf, why in sorted(settled.items()) if isinstance(why, str)}

    def with_omissions(self, first: FirstRun) -> FirstRun:
        signature, gradients = self.signature, self.excused_gradients()
        leaves = signature.leaves or ()
        has_arguments = any(signature.slots[leaf].role != Role.WEIGHT for leaf in leaves)
        if has_arguments and not self.detached and len(gradients) == len(leaves):
            raise ValueError(
                "there is nothing to differentiate: the kernel gives no input a gradient. If it detaches or uses "
                "NumPy, give it a backward pass, as with torch.autograd.Function; or leave out grad"
            )
        buffers = {place: why for place, why in (self.counterparts.buffers or {}).items() if isinstance(why, str)}
        places, said = left_out(signature, len(first.outputs), buffers, gradients, self.once and self.wants_ones)
        advice = "no gradient was judged, since the kernel detaches a result: detach it in the reference too"
        return first._replace(left_out=places, skipped=said, incomplete=advice if self.detached else None)

    def changes(self, inputs: Sequence[Tensor], tensors: Sequence[Any], placed: Placed) -> Iterator[tuple[int, str]]:
        for index in self.signature.places(Role.ARGUMENT):
            before, after = inputs[index], _adapters.to_native(tensors[index])
            if (before.shape, before.dtype) != (after.shape, after.dtype):
                yield index, f"it turns this input into {after}"
            elif count := count_changed(before, after):
                yield index, f"it changes {count} of the {bits(before).size} elements of this input"
        for block, before, memory in placed.blocks:
            if strays := block.strays(before, _adapters.to_native(memory)):
                yield min(block.views), f"it writes to {strays} elements of the memory around this input"

    def with_device(self, first: FirstRun) -> FirstRun:
        first = first._replace(lacks_tf32=self.adapter.lacks_tf32(self.main_device))
        if self.framework != "torch":
            return first
        executors = importlib.import_module("lastbit._adapters.torch_executor")
        return first._replace(executor=executors.executor_on(self.main_device))

    def observed_run(self, inputs: Sequence[Tensor]) -> FirstRun:
        layout = self.signature.placement.unusual_layout(self.signature.argument_names())
        log = Log(keeps_faults=True, is_first=True)
        first = self.with_device(self.run(inputs, observe=True, log=log)._replace(layout=layout))
        if self.framework != "torch":
            return first
        # A 16-bit kernel's products become TF32 ones in its wider run.
        has_tf32 = log.uses_tf32 or (bool(log.kernels) and any(x.is_float and x.itemsize == 2 for x in inputs))
        return first._replace(lacks_tf32=first.lacks_tf32 and not has_tf32, inspector=Inspector(self.run_logged, log))

    def run_logged(self, inputs: Sequence[Tensor], log: Log) -> list[Tensor]:
        """A module starts from the state that it had before the first run."""
        return replace(self, once=False).run(inputs, observe=False, log=log).outputs

    def lender(self) -> tuple[str, Callable[[str, str, Tensor], Tensor]]:
        """Whose functions a plan of this kernel may borrow, and how to call them."""
        return self.framework if self.main_device == "cpu" else f"{self.framework}:{self.main_device}", library_function

    def first_run(self, inputs: Sequence[Tensor]) -> FirstRun:
        return self.with_omissions(self.observed_run(inputs))

    def run_without_ones(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return replace(self, once=True)(inputs)

    def run_packed(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return replace(self, packs=True)(inputs)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        given = self.signature.placement.inputs
        for index in self.signature.pinned if self.is_kernel else ():
            if index < len(given) and inputs[index].dtype != given[index].dtype and bits(given[index]).size > 1:
                raise ValueError(f"in another dtype, {self.signature.slots[index].name} may lead to other choices")
        return self.run(inputs, observe=False).outputs
