"""A function as the verdict procedure sees it: a list of tensors in, a list of tensors out."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lastbit import _adapters
from lastbit._arguments import Arguments, outputs_of
from lastbit._native import Tensor


def is_module(function: object) -> bool:
    return any(kind.__module__ == "torch.nn.modules.module" for kind in type(function).__mro__)


def state_of(function: Any) -> dict[str, Any]:
    """A PyTorch module's parameters and buffers; nothing for any other function."""
    return dict((*function.named_parameters(), *function.named_buffers())) if is_module(function) else {}


@dataclass(frozen=True)
class Layout:
    """Where things are in a problem's inputs: arguments, then module state, then upstream gradients."""

    arguments: Arguments
    argument_count: int
    # The inputs whose gradients are judged; None without gradients.
    leaves: list[int] | None = None
    upstream: range = range(0)
    # The outputs' names in the order of the first run, so that dicts are matched by key.
    output_order: list[str] = field(default_factory=list)

    def ordered(self, result: Any) -> list[tuple[str, Any]]:
        outputs = outputs_of(result)
        self.output_order[:] = self.output_order or [name for name, _ in outputs]
        is_alike = sorted(self.output_order) == sorted(name for name, _ in outputs)
        return sorted(outputs, key=lambda output: self.output_order.index(output[0])) if is_alike else outputs


@dataclass(frozen=True)
class Runner:
    function: Callable[..., Any]
    layout: Layout
    framework: str
    # One per argument tensor; the last also serves the rest.
    devices: Sequence[str]
    # The input that stands in for each of the module's parameters and buffers.
    state: dict[str, int] = field(default_factory=dict)
    # For a function that has other names for the keyword arguments: their order, and defaults for gaps.
    order: dict[str, Any] | None = None
    # For a function that is known to leave its inputs alone: hands it one without a copy.
    lend: Callable[[Tensor, str], Any] | None = None
    # Where the caller's PyTorch tensors begin in their storages: a kernel may mishandle that.
    offsets: dict[int, int] = field(default_factory=dict)

    def device(self, index: int) -> str:
        return self.devices[min(index, len(self.devices) - 1)]

    def call(self, tensors: Sequence[Any]) -> list[tuple[str, Any]]:
        """The forward pass on the framework's own tensors."""
        adapter, count = _adapters.named(self.framework), self.layout.argument_count
        call = self.layout.arguments.with_tensors([adapter.tracked(tensor) for tensor in tensors[:count]])
        if self.order is not None:
            call = Arguments(tuple(call.kwargs.get(name, default) for name, default in self.order.items()), {})
        if not self.state:
            return self.layout.ordered(self.function(*call.args, **call.kwargs))
        state = {name: tensors[index] for name, index in self.state.items()}
        functional_call = importlib.import_module("torch.func").functional_call
        return self.layout.ordered(functional_call(self.function, state, call.args, dict(call.kwargs)))

    def passes(self, fresh: Callable[[], Sequence[Any]]) -> list[Any]:
        """The outputs, then the gradients under the random upstream, then under all ones."""
        adapter, layout = _adapters.named(self.framework), self.layout

        def forward() -> list[Any]:
            return [value for _, value in self.call(tensors)]

        tensors = fresh()
        if layout.leaves is None:
            return adapter.run(forward)
        upstream = [tensors[index] for index in layout.upstream]
        outputs, gradients = adapter.differentiate(forward, [tensors[index] for index in layout.leaves], upstream)
        tensors = fresh()
        return (
            outputs + gradients + adapter.differentiate(forward, [tensors[index] for index in layout.leaves], None)[1]
        )

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Views of the outputs, which a function that reuses its buffers overwrites in its next run."""
        adapter, layout = _adapters.named(self.framework), self.layout
        used = {*range(layout.argument_count), *self.state.values(), *(layout.leaves or ()), *layout.upstream}
        convert = self.lend or adapter.from_native

        def copies() -> list[Any]:
            tensors = [convert(x, self.device(index)) if index in used else None for index, x in enumerate(inputs)]
            for index, offset in self.offsets.items():
                tensors[index] = importlib.import_module("lastbit._adapters.torch_adapter").with_offset(
                    tensors[index], offset
                )
            return tensors

        return [_adapters.to_native(output) for output in self.passes(copies)]
