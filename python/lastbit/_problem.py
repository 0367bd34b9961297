"""Turns a reference and its arguments into a problem that candidates can be judged on."""

from __future__ import annotations

import importlib
import importlib.util
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lastbit import _adapters, _native
from lastbit._arguments import Arguments, is_tensor, positional_names
from lastbit._native import Tensor
from lastbit._runner import Layout, Runner, state_of


def native(tensor: Any) -> Tensor:
    return tensor if isinstance(tensor, Tensor) else _adapters.to_native(tensor)


def upstream_for(outputs: Sequence[tuple[str, Sequence[int]]], seed: int) -> list[Tensor]:
    """A random upstream gradient for each dtype and shape."""
    return [_native.draw("normal", seed, f"upstream {nth}", dtype, shape) for nth, (dtype, shape) in enumerate(outputs)]


def gradient_names(names: Sequence[str]) -> list[str]:
    return [f"grad_{name}{suffix}" for suffix in ("", "_ones") for name in names]


@dataclass(frozen=True)
class Problem:
    native: _native.Problem
    layout: Layout
    # The reference module's parameters and buffers, each with its place among the inputs.
    state: dict[str, int] = field(default_factory=dict)

    def runner(self, candidate: Callable[..., Any], framework: str, devices: Sequence[str]) -> Runner:
        shared = self.shared_state(candidate)
        missing = [
            name
            for name, index in self.state.items()
            if index in (self.layout.leaves or ()) and index not in shared.values()
        ]
        if missing:
            raise ValueError(
                f"the candidate has no parameter equal to the reference's {missing[0]!r}, so their gradients cannot be "
                "compared: build both modules after the same seed, or load one's state_dict into the other"
            )
        return Runner(candidate, self.layout, framework, devices, shared)

    def hold(self, names: Sequence[str], reference: Callable[..., Any] | str) -> None:
        """Makes reruns keep the values of the named arguments."""
        positional = (
            _native.builtin_parameters(reference) if isinstance(reference, str) else positional_names(reference)
        )
        known = [name for name, _ in self.layout.arguments.tensors(positional)]
        for name in names:
            if name not in known:
                raise ValueError(f"hold names {name!r}, but the tensors are {', '.join(known)}")
            self.native.hold(known.index(name))

    def shared_state(self, candidate: Callable[..., Any]) -> dict[str, int]:
        """Pairs the candidate's state with the reference's by value, and among equals by name."""
        inputs, free, shared = self.native.inputs, dict(self.state), {}
        for name, value in sorted(state_of(candidate).items(), key=lambda item: item[0] not in self.state):
            ours = native(value)
            for theirs in sorted(free, key=lambda other: other != name):
                other = inputs[free[theirs]]
                alike = (ours.shape, ours.dtype) == (other.shape, other.dtype)
                if alike and json.loads(_native.compare(ours, other, None, "bitwise"))["passed"]:
                    shared[name] = free.pop(theirs)
                    break
        return shared


def attribute(value: Any) -> Any:
    """As JSON can hold it. Infinity, and what the operator will refuse, travel as text."""
    if isinstance(value, (tuple, list)):
        return [attribute(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    is_plain = isinstance(value, (int, str)) or value is None or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)


def of_builtin(operator: str, arguments: Arguments, grad: bool, precision: str | None, seed: int) -> Problem:
    names = _native.builtin_parameters(operator)
    if len(arguments.args) > len(names):
        raise TypeError(f"{operator} takes at most {len(names)} arguments: {', '.join(names)}")
    named = {**dict(zip(names, arguments.args, strict=False)), **arguments.kwargs}
    tensors = [(name, native(value)) for name, value in named.items() if is_tensor(value)]
    attributes = json.dumps({name: attribute(value) for name, value in named.items() if not is_tensor(value)})
    formula, shape = _native.builtin_formula(operator, attributes, tensors, grad)
    inputs, layout = [tensor for _, tensor in tensors], Layout(arguments, len(tensors))
    if grad:
        layout = replace(layout, leaves=list(range(len(inputs))), upstream=range(len(inputs), len(inputs) + 1))
        inputs += upstream_for([(dict(tensors).get("x", inputs[0]).dtype, shape)], seed)
    return Problem(_native.Problem(inputs, [], [], formula, None, precision), layout)


@dataclass(frozen=True)
class Reference:
    """A function that says what is right, and where it runs."""

    function: Callable[..., Any]
    framework: str = "torch"
    devices: Sequence[str] = ("cpu",)
    # Why it gets no formula, where that is known beforehand.
    obstacle: str | None = None
    order: dict[str, Any] | None = None
    # The argument tensors, such as labels, that keep their values in reruns and have no gradient.
    held: frozenset[int] = frozenset()


def of_reference(reference: Reference, arguments: Arguments, grad: bool, precision: str | None, seed: int) -> Problem:
    named = arguments.tensors(positional_names(reference.function))
    layout, state = Layout(arguments, len(named)), state_of(reference.function)
    places = {name: len(named) + nth for nth, name in enumerate(state)}
    named += state.items()
    names, inputs = [name for name, _ in named], [native(value) for _, value in named]
    runner = Runner(reference.function, layout, reference.framework, reference.devices, places, reference.order)
    lowering = None if reference.obstacle else importlib.import_module("lastbit._lowering")
    # Weights keep their values in reruns: a candidate may hold a transformed copy of them.
    fixed = [index >= layout.argument_count or index in reference.held for index in range(len(inputs))]
    output_names: list[str] = []
    if grad:
        trainable = [
            not fixed[index] or getattr(value, "requires_grad", False) for index, (_, value) in enumerate(named)
        ]
        leaves = [index for index, tensor in enumerate(inputs) if tensor.is_float and trainable[index]]
        outputs = (lowering and lowering.signature(runner, inputs)) or signature_by_running(runner, inputs)
        upstream = upstream_for([(dtype, shape) for _, dtype, shape in outputs if "float" in dtype], seed)
        layout = replace(layout, leaves=leaves, upstream=range(len(inputs), len(inputs) + len(upstream)))
        runner = replace(runner, layout=layout)
        output_names = [name for name, _, _ in outputs] + gradient_names([names[index] for index in leaves])
        inputs, fixed = inputs + upstream, fixed + [False] * len(upstream)
        names += ["upstream"] if len(upstream) == 1 else [f"upstream_{nth}" for nth in range(len(upstream))]
    if lowering is None:
        return Problem(
            _native.Problem(inputs, fixed, output_names, str(reference.obstacle), runner, precision), layout, places
        )
    return Problem(lowering.problem(runner, inputs, names, fixed, output_names, precision), layout, places)


def signature_by_running(runner: Runner, inputs: Sequence[Tensor]) -> list[tuple[str, str, Sequence[int]]]:
    outputs = runner(inputs)
    return [("output" if len(outputs) == 1 else f"output_{nth}", y.dtype, y.shape) for nth, y in enumerate(outputs)]


def placement(arguments: Arguments, function: Callable[..., Any]) -> tuple[str, list[str]]:
    """The framework of the caller's tensors, and the device of each."""
    tensors = [value for _, value in arguments.tensors()] or list(state_of(function).values())
    frameworks = {_adapters.framework_of(tensor) or "numpy" for tensor in tensors} or {"torch"}
    if len(frameworks) > 1:
        raise TypeError(f"the inputs mix tensors of {' and '.join(sorted(frameworks))}")
    adapter = _adapters.named(framework := frameworks.pop())
    return framework, [adapter.device(tensor) for tensor in tensors] or ["cpu"]


def prepare(
    candidate: Callable[..., Any], reference: Callable[..., Any] | str, arguments: Arguments, grad: bool, precision: Any
) -> tuple[Problem, Runner]:
    """The problem and the candidate's runner, for a call from Python."""
    framework, devices = placement(arguments, candidate)
    precision = None if precision is None else getattr(precision, "__name__", str(precision))
    if isinstance(reference, str):
        problem = of_builtin(reference, arguments, grad, precision, 0)
    elif framework == "torch":
        problem = of_reference(Reference(reference, devices=devices), arguments, grad, precision, 0)
    else:
        problem = of_foreign_reference(Reference(reference, framework, devices), arguments, grad, precision)
    views = enumerate(tensor for _, tensor in arguments.tensors() if framework == "torch")
    offsets = {
        nth: x.storage_offset() for nth, x in views if x.numel() and "strided" in str(x.layout) and x.storage_offset()
    }
    return problem, replace(problem.runner(candidate, framework, devices), offsets=offsets)


def of_foreign_reference(reference: Reference, arguments: Arguments, grad: bool, precision: str | None) -> Problem:
    """Beside other tensors the reference is taken for PyTorch, unless it only runs on their kind."""
    own = replace(reference, obstacle=f"the reference is written in {reference.framework}, not PyTorch")
    if importlib.util.find_spec("torch") is None:
        return of_reference(own, arguments, grad, precision, 0)
    try:
        return of_reference(Reference(reference.function), arguments, grad, precision, 0)
    except (TypeError, ValueError, AttributeError, RuntimeError):
        return of_reference(own, arguments, grad, precision, 0)
