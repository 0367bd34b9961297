"""One config line, ready to run."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import zlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from lastbit import _adapters
from lastbit._adapters import paddle_adapter
from lastbit._adapters.torch_adapter import dtype_name
from lastbit._call.arguments import Arguments, leaves, outputs_of
from lastbit._call.problem import Options, Problem, Reference, of_reference
from lastbit._call.runner import Runner
from lastbit._call.signature import Signature
from lastbit._lowering.no_dynamo import without_dynamo
from lastbit._native import Builder, Tensor
from lastbit._native import Problem as NativeProblem
from lastbit._paddle import api, table
from lastbit._paddle.row import Function, bind, signature_of
from lastbit._paddle.values import USUAL, Slot, Unmodelled, slots_in, zeros_and_ones

UNINITIALISED = ("empty", "empty_like", "new_empty")
BAD_CALL = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


class Attribute:
    """A tensor that stands for an axis, a shape or the like. Paddle gets the tensor, and a row the numbers."""

    # No dataclass, whose tensor would be taken for an input.
    def __init__(self, tensor: Tensor, numbers: Any) -> None:
        self.tensor, self.numbers = tensor, numbers


def converted(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """The same structure, with every `kind` converted."""
    if isinstance(value, kind):
        return convert(value)
    if isinstance(value, dict):
        return {name: converted(item, kind, convert) for name, item in value.items()}
    if isinstance(value, slice):
        return slice(*converted([value.start, value.stop, value.step], kind, convert))
    if isinstance(value, (list, tuple)):
        items = [converted(item, kind, convert) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def settled(value: Any) -> Any:
    """The line's own tensors and attributes in place of the slots."""

    def of_slice(bounds: slice) -> Any:
        return converted(bounds, Slot, lambda slot: Attribute(slot.tensor, int(slot.values().sum())))

    def of_slot(slot: Slot) -> Any:
        return slot.tensor if slot.attribute is None else Attribute(slot.tensor, slot.attribute)

    return converted(converted(value, slice, of_slice), Slot, of_slot)


def is_numbers(value: Any) -> bool:
    return all(map(is_numbers, value)) if isinstance(value, list) else isinstance(value, (int, float))


class Line:
    def __init__(self, name: str, arguments: Arguments, seed: int) -> None:
        self.name, self.seed, self.api = name, seed, api.resolve(name)
        self.row = table.row_of(name)
        self.reference = self.row.reference if self.row else None
        self.signature = signature_of(self.api) or inspect.signature(self.reference or (lambda *args, **kwargs: None))
        # Why the line has no independent reference.
        self.gap = None if self.reference else f"{name} has no reference in the table"
        shapes = str([tensor.shape for _, tensor in arguments.tensors()])
        random = np.random.default_rng([seed, zlib.crc32(f"{name}{shapes}".encode())])
        args, kwargs = converted((arguments.args, dict(arguments.kwargs)), Tensor, lambda x: Slot(x, random))
        self.choose_values(args, kwargs, random)
        inputs = [slot for slot in slots_in([args, *kwargs.values()]) if slot.attribute is None]
        self.held = frozenset(nth for nth, slot in enumerate(inputs) if slot.is_held)
        self.arguments = Arguments(settled(args), settled(kwargs))

    @contextlib.contextmanager
    def declining(self) -> Iterator[None]:
        try:
            yield
        except Unmodelled as gap:
            self.gap = self.gap or f"the reference for {self.name} does not model {gap}"

    def choose_values(self, args: tuple[Any, ...], kwargs: dict[str, Any], random: np.random.Generator) -> None:
        named = None
        with self.declining():
            named = bind(self.signature, self.reference or self.api, args, kwargs) if self.row else None
        if self.row is None or named is None:
            # Nothing says which integers are indices, and these are the likeliest to be in range.
            zeros_and_ones([slot for slot in slots_in([args, *kwargs.values()]) if not slot.is_float], None)
            return
        call = SimpleNamespace(**named, random=random)
        usual = {name: maker for name, maker in USUAL.items() if name not in self.row.makers}
        for name, maker in {**usual, **self.row.makers}.items():
            if any(slots_in(named.get(name))):
                # No values make a call with a bad axis or rank valid; it is for the two sides to refuse it.
                with self.declining(), contextlib.suppress(*BAD_CALL):
                    maker(named[name], call)

    def with_outputs(self, function: Function, to_tensor: Function) -> Function:
        """Makes all that a call gives into tensors. A call that returns nothing has changed its first argument."""

        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if result is None:
                return next(iter([*args, *kwargs.values()]))
            if is_numbers(result):
                return to_tensor(np.asarray(result, None if np.size(result) else np.int64))
            return result

        call.__signature__ = self.signature  # type: ignore[attr-defined]
        return call

    def adapted(self, function: Function, framework: str, device: str) -> Function:
        """A function with Paddle's signature, as one of the line's arguments."""
        adapter = _adapters.named(framework)

        def call(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = converted((args, kwargs), Attribute, lambda x: adapter.from_native(x.tensor, device))
            return function(*args, **kwargs)

        return self.with_outputs(call, np.asarray)

    def in_torch(self, device: str) -> Function:
        reference = self.reference
        if reference is None or self.gap:
            raise ValueError(f"PyTorch cannot run this line: {self.gap}")

        def call(*args: Any, **kwargs: Any) -> Any:
            named = bind(self.signature, reference, *converted((args, kwargs), Attribute, lambda x: x.numbers))
            with contextlib.nullcontext() if device == "cpu" else torch.device(device):
                return reference(**named)

        return self.with_outputs(call, torch.as_tensor)

    def function(self, framework: str, device: str) -> Function:
        return self.in_torch(device) if framework == "torch" else self.adapted(self.api, framework, device)

    def oversized(self, memory_limit: int) -> NativeProblem | None:
        """Small arguments can ask for a huge result. Then a problem with only its outputs' sizes, to be skipped."""
        given = [value for _, value in leaves([self.arguments.args, self.arguments.kwargs], "")]
        factors = [math.prod(x.shape) if isinstance(x, Tensor) else x for x in given if isinstance(x, (Tensor, int))]
        if 8 * math.prod(max(abs(factor), 1) for factor in factors) <= memory_limit:
            return None
        on_meta = converted(
            (self.arguments.args, dict(self.arguments.kwargs)),
            Tensor,
            lambda x: torch.empty(x.shape, dtype=getattr(torch, x.dtype), device="meta"),
        )
        try:
            with without_dynamo():
                outputs = outputs_of(self.in_torch("meta")(*on_meta[0], **on_meta[1]))
        except Exception:
            # Its size depends on values, or the run proper will decline or refuse it.
            return None
        if sum(y.nbytes for _, y in outputs) <= memory_limit:
            return None
        builder = Builder()
        sizes = [
            (name, builder.constant(0, y.shape, not y.is_floating_point()), dtype_name(y.dtype), None)
            for name, y in ((name, _adapters.to_parts(y)) for name, y in outputs)
        ]
        return NativeProblem([], ([], []), [], builder.finish(sizes), None, None)

    def problem(self, grad: bool, precision: str | None, device: str, memory_limit: int) -> Problem:
        """Raises what the reference raises if it refuses the call. Where that is Paddle, it runs on `device`."""
        # A row says what a call returns, and not what it does to its arguments.
        options = Options(grad, precision, self.seed, asks_for_all=True, effects=False)
        pose = functools.partial(of_reference, arguments=self.arguments, options=options)
        signature = Signature.of(self.arguments)
        inputs = signature.placement.inputs
        if (oversized := self.oversized(memory_limit)) is not None:
            return Problem(oversized, signature)
        if not self.gap:
            with self.declining():
                problem = pose(Reference(self.in_torch("cpu"), held=self.held))
                if problem.native.obstacle is not None:
                    # A trace that stopped early has not met what the row would decline or refuse later.
                    wide = [x.cast("float64") if x.is_float else x for x in inputs]
                    Runner(self.in_torch("cpu"), signature, "torch", ["cpu"])(wide)
                return problem
        own, state = (
            paddle_adapter.configured(self.function("paddle", device), device),
            paddle_adapter.random_state(device),
        )
        Runner(own, signature, "paddle", [device])(inputs)
        if paddle_adapter.random_state(device) != state or self.name.rpartition(".")[2] in UNINITIALISED:
            obstacle = f"the result of {self.name} is random or unspecified"
            return Problem(
                NativeProblem(inputs, signature.for_core(), ["output"], obstacle, None, precision), signature
            )
        obstacle = f"{self.gap}, so the truth is Paddle's own float64 run, which cannot show a wrong formula"
        return pose(Reference(own, "paddle", [device], obstacle=obstacle, held=self.held))
