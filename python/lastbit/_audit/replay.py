"""Makes some steps of a tape again, on other inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from lastbit._adapters import torch_adapter
from lastbit._audit.tape import Call, Ref, Step, Undecided, Value, ancestry, aten_step, same_layout
from lastbit._lowering.origins import REPLAYED
from lastbit._lowering.trace import View, each, tensors_in

Dtypes = Mapping[torch.dtype, torch.dtype]


def seen_through(view: View, cover: View, whole: torch.Tensor) -> torch.Tensor:
    """`whole` is a value in the layout `cover`."""
    if same_layout(view, cover):
        return whole
    if view.dtype != cover.dtype:
        if whole.dtype != cover.dtype and not (view.dtype.is_complex or cover.dtype.is_complex):
            raise TypeError(f"it reads the bits of a {cover.dtype} tensor")
        flat = whole.as_strided((whole.numel(),), (1,))
        if cover.dtype.is_complex and view.dtype == cover.dtype.to_real():
            whole = torch.view_as_real(flat)
        elif view.dtype.is_complex and cover.dtype == view.dtype.to_real():
            whole = torch.view_as_complex(flat.view(-1, 2))
        else:
            whole = flat.view(view.dtype)
    tensor = whole.as_strided(view.shape, view.strides, whole.storage_offset() + view.offset)
    tensor = tensor.conj() if view.is_conj else tensor
    return torch._neg_view(tensor) if view.is_neg else tensor


def zeros(cover: View, dtype: torch.dtype, device: Any) -> torch.Tensor:
    return torch.zeros(math.prod(cover.shape), dtype=dtype, device=device).as_strided(cover.shape, cover.strides)


def laid_out(tensor: torch.Tensor, cover: View) -> torch.Tensor:
    """The tensor, with the strides that the recorded views count on."""
    own = cover._replace(shape=tuple(tensor.shape), strides=tensor.stride())
    return tensor if same_layout(own, cover) else zeros(cover, tensor.dtype, tensor.device).copy_(tensor)


@dataclass(frozen=True)
class Program:
    """The steps that lead from `leaves` to `outputs`."""

    steps: Sequence[Step]
    leaves: Sequence[Value]
    outputs: Sequence[Ref]

    @classmethod
    def of(cls, outputs: Sequence[Ref], maker: Callable[[Value], Step | None]) -> Program:
        """`maker` gives the step to go back through, or None for a leaf."""
        makers: dict[Value, Step | None] = {}

        def sources(value: Value) -> Iterable[Value]:
            step = makers[value] = maker(value)
            return step.reads if step is not None else ()

        ancestry((ref.value for ref in outputs), sources)
        steps = {step for step in makers.values() if step is not None}
        steps |= {step.forward for step in steps if isinstance(step, Call) and step.forward is not None}
        leaves = sorted((value for value, step in makers.items() if step is None), key=lambda value: value.time)
        return cls(sorted(steps, key=lambda step: step.time), leaves, outputs)

    def run(
        self, leaves: Mapping[Value, torch.Tensor], dtypes: Dtypes, device: str | None = None
    ) -> list[torch.Tensor]:
        """It changes no leaf. `dtypes` and `device` take the place of the recorded ones."""
        run, needed = Run(dict(leaves), set(leaves), dtypes, device), {ref.value for ref in self.outputs}
        last_use = {value: step for step in self.steps for value in step.reads}
        outer = REPLAYED.set(None)
        try:
            for step in self.steps:
                spent = {value for value in step.reads if last_use[value] is step and value not in needed}
                if isinstance(step, Call):
                    run.call(step)
                else:
                    REPLAYED.set((step.backward, step.origin))
                    run.step(step, spent)
                for value in spent:
                    run.values.pop(value, None)
        finally:
            REPLAYED.reset(outer)
        return [run.tensor(ref) for ref in self.outputs]


class Run:
    def __init__(
        self, values: dict[Value, torch.Tensor], given: set[Value], dtypes: Dtypes, device: str | None
    ) -> None:
        self.values, self.given, self.dtypes, self.device = values, given, dtypes, device
        # A result of each forward pass, which keeps what that saved.
        self.outputs: dict[Call, Any] = {}

    def tensor(self, ref: Ref) -> torch.Tensor:
        if ref.value not in self.values:
            raise ValueError("a result has another shape than it had in the test")
        return seen_through(ref.view, ref.value.cover, self.values[ref.value])

    def setting(self, value: Any) -> Any:
        return self.dtypes.get(value, value) if isinstance(value, torch.dtype) else self.device or value

    def step(self, step: Step, spent: set[Value]) -> None:
        if step.obstacle is not None:
            raise Undecided(step.obstacle)
        targets: dict[int, tuple[View, torch.Tensor]] = {}
        for ref, after in step.writes:
            before, storage = ref.value, ref.view.storage
            if storage in targets:
                continue
            if before not in step.reads:
                dtype, device = self.setting(after.cover.dtype), self.setting(after.device)
                targets[storage] = after.cover, zeros(after.cover, dtype, device)
            else:
                is_free = before in spent and before not in self.given and step.reads.count(before) == 1
                targets[storage] = before.cover, self.values[before] if is_free else self.values[before].clone()

        def argument(x: Any) -> Any:
            if not isinstance(x, Ref):
                return self.setting(x)
            return seen_through(x.view, *targets[x.view.storage]) if x.view.storage in targets else self.tensor(x)

        args, kwargs = each((Ref, torch.dtype, torch.device), argument, (step.args, step.kwargs))
        if step.op is torch.ops.aten.empty.memory_format:
            # So that a result which was written unseen cannot come out right by chance.
            options = dict(kwargs)
            result = (
                torch.full(args[0], 107, **options) if options["dtype"].itemsize > 1 else torch.ones(args[0], **options)
            )
        else:
            result = step.op(*args, **dict(kwargs))
        self.store(step, tensors_in(result), targets)

    def call(self, call: Call) -> None:
        copies: dict[int, tuple[View, torch.Tensor]] = {}

        def argument(x: Any) -> Any:
            if not isinstance(x, Ref):
                return self.setting(x)
            if x.view.storage not in copies:
                copies[x.view.storage] = x.value.cover, self.values[x.value].clone()
            tensor = seen_through(x.view, *copies[x.view.storage]).detach()
            return torch_adapter.tracked(tensor.requires_grad_()) if x.requires_grad and call.has_grad else tensor

        with torch.set_grad_enabled(call.has_grad):
            args, kwargs, state = tree_map_only((Ref, torch.dtype), argument, (call.args, call.kwargs, call.state))
            if call.forward is not None:
                result = self.outputs[call.forward].grad_fn.apply(*args)
            else:
                module = getattr(call.op, "__self__", call.op)
                with (
                    torch.nn.utils.stateless._reparametrize_module(module, state, tie_weights=True)
                    if state
                    else torch.set_grad_enabled(call.has_grad)
                ):
                    result = call.op(*args, **kwargs)
        results = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if call.is_function:
            self.outputs[call] = next((x for x in results if x.grad_fn is not None), None)
        self.store(call, [x.detach() for x in results], copies)

    def store(self, step: Step, results: list[torch.Tensor], targets: dict[int, tuple[View, torch.Tensor]]) -> None:
        made = {after: seen_through(after.cover, *targets[ref.view.storage]) for ref, after in step.writes}
        for ref, result in zip(step.results, results, strict=True):
            # A by-product may have another shape on another device.
            if ref is None or tuple(result.shape) != ref.view.shape:
                continue
            if same_layout(ref.view, ref.value.cover):
                made[ref.value] = laid_out(result, ref.value.cover)
            else:
                whole = made.get(ref.value)
                whole = made[ref.value] = (
                    zeros(ref.value.cover, result.dtype, result.device) if whole is None else whole
                )
                seen_through(ref.view, ref.value.cover, whole).copy_(result)
        self.values.update((value, tensor) for value, tensor in made.items() if value not in self.given)


def contents(value: Value) -> torch.Tensor:
    """What it held in the test."""
    if value.content is not None:
        return value.kept()
    program = Program.of([Ref(value, value.cover)], lambda own: aten_step(own) if own.content is None else None)
    return program.run({leaf: leaf.kept() for leaf in program.leaves}, {})[0]


def tensor_of(ref: Ref) -> torch.Tensor:
    return seen_through(ref.view, ref.value.cover, contents(ref.value))
