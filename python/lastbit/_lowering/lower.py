"""Replays a trace on terms of a formula."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table

from lastbit._adapters.torch_adapter import dtype_name
from lastbit._call import limits
from lastbit._lowering.bits import BITWISE, OVERFLOWING, wrapped
from lastbit._lowering.decompositions import DECOMPOSITIONS
from lastbit._lowering.kinks import with_true_kinks
from lastbit._lowering.memory import Memory, Value
from lastbit._lowering.no_dynamo import without_dynamo
from lastbit._lowering.pairs import Pair, pair_of
from lastbit._lowering.recorder import record
from lastbit._lowering.sorts import with_stable_sorts
from lastbit._lowering.table import COMPLEX_RULES, RULES, Rule
from lastbit._lowering.trace import Call, Trace, Unsupported, View, each, is_whole, tensors_in
from lastbit._native import Builder, Term

DEEPEST_DECOMPOSITION = 12


@functools.cache
def functional(op: Any) -> Any:
    """The operator that returns what `op` writes in place or to `out`."""
    name, overload = op.overloadpacket.__name__, op._overloadname
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None) if op.namespace == "aten" else None
    if packet is None or not op._schema.is_mutable:
        return op
    wanted = [(a.name, str(a.type)) for a in op._schema.arguments if not a.is_out]
    twins = (getattr(packet, other) for other in (overload, *packet.overloads()) if hasattr(packet, other))
    return next((twin for twin in twins if [(a.name, str(a.type)) for a in twin._schema.arguments] == wanted), op)


def decomposition_of(op: Any) -> Callable[..., Any] | None:
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    if op.namespace == "aten" and op.overloadpacket.__name__ in DECOMPOSITIONS:
        return DECOMPOSITIONS[op.overloadpacket.__name__]
    composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return decomposition_table.get(op) or (op.decompose if composite else None)


def rule_for(op: Any, call: Call) -> Rule | None:
    name, views = op.overloadpacket.__name__, views_in((call.args, call.kwargs, call.results))
    has_complex = any(view and view.dtype.is_complex for view in views) or any(
        isinstance(x, complex) for x in call.args
    )
    table = COMPLEX_RULES if has_complex else RULES
    if op.namespace != "aten":
        return table.get(f"{op.namespace}::{name}")
    return table.get(f"{name}.{op._overloadname}", table.get(name))


def views_in(value: Any) -> list[View | None]:
    if value is None or isinstance(value, View):
        return [value]
    return [view for item in value for view in views_in(item)] if isinstance(value, tuple) else []


class Lowering:
    def __init__(self) -> None:
        self.builder = Builder()
        self.constants: list[torch.Tensor] = []
        self.active: list[Any] = []

    def input(self, name: str, view: View, fixed: bool) -> Term:
        return self.builder.input(name, dtype_name(view.dtype), view.shape, fixed)

    def inline(self, trace: Trace, terms: Sequence[Value], outermost: bool = False) -> list[Value]:
        """The terms of a trace's outputs, given those of its inputs and captured tensors."""
        memory = Memory()
        for view, term in zip((*trace.inputs, *trace.captured), terms, strict=True):
            memory.write(view, term)
        among_bits = any(call.op.overloadpacket.__name__ in BITWISE for call in trace.calls)
        for call in with_true_kinks(with_stable_sorts(needed_calls(trace), trace)):
            if outermost:
                limits.pause("lowering the reference")
                self.builder.set_backward(call.backward)
                result_dtype = next(filter(None, views_in(call.results))).dtype
                result_dtype = result_dtype.to_real() if result_dtype.is_complex else result_dtype
                name = functional(call.op).overloadpacket.__name__
                self.builder.begin_call(name, dtype_name(result_dtype), *call.origin)
                call = kept_quantization(call, trace)
            results = self.apply(call, memory)
            for place, result in zip(views_in(call.results), results, strict=False):
                if place is not None and result is not None:
                    result = fitted(result, place)
                    may_overflow = functional(call.op).overloadpacket.__name__ in OVERFLOWING
                    memory.write(
                        place,
                        wrapped(result, place, among_bits) if may_overflow and isinstance(result, Term) else result,
                    )
        return [memory.read(view) for view in trace.outputs]

    def apply(self, call: Call, memory: Memory) -> Sequence[Value | None]:
        op, views = functional(call.op), views_in(call.results)
        names = [argument.name for argument in op._schema.arguments]
        kwargs = {name: value for name, value in call.kwargs if name in names or name == "quantize"}
        if (rule := rule_for(op, call)) is not None:
            given = (
                {a.name: a.default_value for a in op._schema.arguments}
                | dict(zip(names, call.args, strict=False))
                | kwargs
            )
            first = given.pop(names[0])
            bound = {name: each(View, lazily(memory), value) for name, value in {**given, "x": first}.items()}
            dtypes = {name: each(View, lambda view: view.dtype, value) for name, value in {**given, "x": first}.items()}
            try:
                result = rule(
                    **{
                        **bound,
                        "f": self.builder,
                        "out": next(filter(None, views)),
                        "results": views,
                        "dtypes": dtypes,
                        "view": first,
                    }
                )
            except (AttributeError, TypeError):
                # If the rule did need such a by-product, reading it says so.
                each(View, memory.read, (call.args, tuple(kwargs.values())))
                raise
            if result is not NotImplemented:
                return [result] if isinstance(result, (Term, Pair)) else list(result)
        return self.decompose(op, call.args, kwargs, memory)

    def decompose(self, op: Any, args: Any, kwargs: dict[str, Any], memory: Memory) -> list[Value | None]:
        decomposition = decomposition_of(op)
        if decomposition is None or len(self.active) >= DEEPEST_DECOMPOSITION:
            raise Unsupported(f"{self.active[0] if self.active else op} has no formula")
        tensors: list[torch.Tensor] = []
        terms: list[Value] = []
        present: list[bool] = []

        def stand_in(view: View) -> torch.Tensor | None:
            if view.storage not in memory.contents and op.overloadpacket.__name__ in DECOMPOSITIONS:
                # A by-product that no rule defined.
                return None
            terms.append(memory.read(view))
            tensors.append(torch.empty(view.shape, dtype=view.dtype))
            return tensors[-1]

        def as_lists(value: Any) -> Any:
            return (
                stand_in(value)
                if isinstance(value, View)
                else [as_lists(v) for v in value]
                if isinstance(value, tuple)
                else value
            )

        def run() -> list[torch.Tensor]:
            result = decomposition(*arguments, **keywords)
            present.extend(item is not None for item in (result if isinstance(result, (tuple, list)) else [result]))
            return tensors_in(result)

        arguments = as_lists(args)
        keywords = {
            name: torch.device("cpu") if name == "device" else as_lists(value) for name, value in kwargs.items()
        }
        try:
            with torch.no_grad(), without_dynamo():
                trace = record(run, tensors, shapes_only=True)
        except (RuntimeError, AssertionError, TypeError, IndexError, Unsupported) as error:
            raise Unsupported(f"{self.active[0] if self.active else op} has no formula: {error}") from error
        self.constants += trace.captured_values
        terms += [self.input("constant", view, True) for view in trace.captured]
        self.active.append(op)
        results = iter(self.inline(trace, terms))
        self.active.pop()
        return [next(results) if is_present else None for is_present in present]


def lazily(memory: Memory) -> Callable[[View], Value | None]:
    """Reads a view, or gives None for a by-product that no rule defined and the next rule may not need."""
    return lambda view: memory.read(view) if view.storage in memory.contents else None


def needed_calls(trace: Trace) -> list[Call]:
    """The calls that the outputs depend on; updates of running statistics and the like drop out."""
    needed, calls = {view.storage for view in trace.outputs}, []
    for call in reversed(trace.calls):
        if any(view is not None and view.storage in needed for view in views_in(call.results)):
            calls.append(call)
            needed |= {view.storage for view in views_in((call.args, call.kwargs)) if view is not None}
    return calls[::-1]


def kept_quantization(call: Call, trace: Trace) -> Call:
    """Marks the narrowing in `return x.half().float()`: rounding is all that such a function does."""
    if call.op is not torch.ops.aten._to_copy.default or call.args[0] not in trace.inputs:
        return call
    widenings = (later for later in trace.calls if later.op is call.op and later.args[0] == call.results)
    is_returned = any(later.results in trace.outputs for later in widenings)
    return call._replace(kwargs=(*call.kwargs, ("quantize", True))) if is_returned else call


def fitted(value: Value, view: View) -> Value:
    """A rule's result in the shape and the kind of dtype that PyTorch gave it."""
    if view.dtype.is_complex:
        return pair_of(value.builder, value).each(lambda part: fitted_term(part, view))
    return fitted_term(value.re if isinstance(value, Pair) else value, view)


def fitted_term(term: Term, view: View) -> Term:
    if 0 in view.shape:
        return term.builder.constant(0, view.shape, is_whole(view.dtype))
    term = term.reshape(view.shape) if math.prod(term.shape) == math.prod(view.shape) else term.expand(view.shape)
    if term.is_integer != is_whole(view.dtype):
        target = view.dtype.to_real() if view.dtype.is_complex else view.dtype
        term = term.convert("int64" if term.is_integer else "float64", dtype_name(target))
    return term
