"""Watches one run of a function: the operators that each input reaches, and what they cost."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lastbit._lowering.trace import Interceptor, tensors_in, traits

# An infinity or a NaN comes out of these as it went in.
PASSING = {"add", "sub", "rsub", "mul", "div", "neg", "abs", "clone", "copy", "_to_copy", "cat", "stack", "where"}
PASSING |= {"masked_fill", "flip", "constant_pad_nd"}

# An integer is the same number after these.
COPYING = {"clone", "_to_copy", "cat", "stack", "constant_pad_nd", "flip", "roll"}

# Where a function changes its form, beside the limits among its arguments.
KINKS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(["relu", "leaky_relu", "elu", "celu", "_prelu_kernel", "abs", "sign", "sgn"], (0,)),
    **dict.fromkeys(["clamp", "clamp_min", "clamp_max", "threshold", "gt", "ge", "lt", "le", "eq", "ne"], ()),
    **dict.fromkeys(["hardtanh", "softshrink", "hardshrink"], (-1, -0.5, 0.5, 1)),
    **dict.fromkeys(["hardswish", "hardsigmoid"], (-3, 3)),
    **dict.fromkeys(["round", "floor", "ceil", "trunc"], (-2.5, -1, -0.5, 0.5, 1.5, 2)),
    "softplus": (20,),
}  # fmt: skip


def storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else id(tensor)


def special_integers(op: Any, name: str, args: Any, kwargs: Any) -> set[int]:
    """The values that a call treats unlike all others."""
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    named = [given.get("ignore_index"), given.get("other") if name in ("eq", "ne") else None]
    # A negative one means that there is none.
    named += [given["padding_idx"]] if (given.get("padding_idx") or 0) >= 0 and "padding_idx" in given else []
    return {value for value in named if type(value) is int}


class Spelling(TorchFunctionMode):
    """The functions that a run names, before PyTorch takes them apart into operators."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def follow(self, tensors: Sequence[Any]) -> None:
        pass

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(True for _ in tensors_in(result)):
            self.names.add(getattr(function, "__name__", "").strip("_"))
        return result


class Survey(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        # For each storage, the inputs that it depends on, and those whose special values would reach it unchanged.
        self.sources: dict[int, tuple[set[int], set[int]]] = {}
        # For each input, the operators that it reaches at all, and those that it reaches that directly.
        self.reached: dict[int, set[str]] = defaultdict(set)
        self.direct: dict[int, set[str]] = defaultdict(set)
        self.kinks: dict[int, set[float]] = defaultdict(set)
        # For each storage, the integer inputs whose values it holds; and for each of those, the values singled out.
        self.copies: dict[int, set[int]] = {}
        self.specials: dict[int, set[int]] = defaultdict(set)
        # The inputs that are written to, and the storage of each.
        self.written: set[int] = set()
        self.homes: list[int] = []
        self.calls: list[str] = []
        self.largest = 0

    def follow(self, tensors: Sequence[Any]) -> None:
        self.homes = [storage(tensor) for tensor in tensors]
        for nth, tensor in enumerate(tensors):
            for inputs in self.sources.setdefault(storage(tensor), (set(), set())):
                inputs.add(nth)
            if not tensor.is_floating_point():
                self.copies.setdefault(storage(tensor), set()).add(nth)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if traits(op).is_view:
            return result
        name, results = op.overloadpacket.__name__.removesuffix("_"), list(tensors_in(result))
        given = (*args, *(kwargs or {}).values())
        known = [self.sources[key] for key in map(storage, tensors_in(given)) if key in self.sources]
        reaching, direct = ({nth for pair in known for nth in pair[which]} for which in (0, 1))
        if (
            name == "_to_copy"
            and args[0].is_floating_point()
            and (not result.is_floating_point() or result.itemsize < 2)
        ):
            name = "quantize"
        limits = [float(x) for x in given if type(x) in (int, float) and math.isfinite(x)]
        for nth in reaching:
            self.reached[nth].add(name)
        for nth in direct:
            self.direct[nth].add(name)
            self.kinks[nth].update([*KINKS[name], *limits] if name in KINKS else ())
        copied = {nth for key in map(storage, tensors_in(given)) for nth in self.copies.get(key, ())}
        for nth in copied:
            self.specials[nth] |= special_integers(op, name, args, kwargs or {})
        for tensor in results:
            self.written |= {nth for nth, home in enumerate(self.homes) if home == storage(tensor)}
            self.copies[storage(tensor)] = copied if name in COPYING else set()
            earlier = self.sources.get(storage(tensor), (set(), set())) if traits(op).writes else (set(), set())
            self.sources[storage(tensor)] = (reaching | earlier[0], (direct if name in PASSING else set()) | earlier[1])
            self.largest = max(self.largest, tensor.numel())
        self.calls.append(name)
        return result
