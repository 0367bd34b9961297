"""Records the ATen calls that a function makes, and the memory that each reads and writes.

A tensor is recorded as a view of a numbered storage. So views need no rules, and in-place calls and
`as_strided` mean what they mean in PyTorch. Calls on large inputs are not computed, only shaped.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from lastbit._lowering.no_dynamo import without_dynamo

# Shaping a call on the meta device costs as much as computing about this many elements.
LARGEST_COMPUTED = 1 << 18

ESCAPES = frozenset({"numpy", "__array__", "tolist", "data_ptr", "__dlpack__"})
ALIASES = frozenset({"_unsafe_view", "lift_fresh", "unsafe_split", "unsafe_split_with_sizes"})


class Unsupported(Exception):
    """Something that has no formula. The message names it."""


class View(NamedTuple):
    storage: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype


class Call(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: Any
    backward: bool


@dataclass(frozen=True)
class Trace:
    inputs: tuple[View, ...]
    # Weights, closures and integers that do not depend on the inputs: each a whole storage, flat.
    captured: tuple[View, ...]
    calls: tuple[Call, ...]
    outputs: tuple[View, ...]
    captured_values: list[torch.Tensor] = field(compare=False)

    def writes_inputs(self) -> bool:
        """Whether it may, through a call that works in place."""
        return any(traits(call.op).writes or traits(call.op).writes_secretly for call in self.calls)


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements fill a stretch of memory, each once."""
    span = 1
    for stride, size in sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size != 1):
        if stride != span:
            return 0 in shape
        span *= size
    return True


def each(kind: type, convert: Callable[[Any], Any], value: Any) -> Any:
    """Converts every `kind` in nested sequences, which become tuples."""
    if isinstance(value, kind):
        return convert(value)
    return tuple(each(kind, convert, item) for item in value) if isinstance(value, (list, tuple)) else value


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


class Traits(NamedTuple):
    is_view: bool
    is_random: bool
    # The position and name of each argument that it writes to.
    writes: tuple[tuple[int, str], ...]
    # It updates running statistics without saying so.
    writes_secretly: bool


@functools.cache
def traits(op: Any) -> Traits:
    name, arguments = op.overloadpacket.__name__, enumerate(op._schema.arguments)
    return Traits(
        is_view=op.is_view or torch.Tag.inplace_view in op.tags or name in ALIASES,
        is_random=torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name,
        writes=tuple((nth, a.name) for nth, a in arguments if a.alias_info is not None and a.alias_info.is_write),
        writes_secretly="batch_norm" in name,
    )


def shaped(op: Any, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device) -> Any:
    """The call's results with the right shapes, strides and dtypes, and no contents."""
    originals = {}

    def on_meta(tensor: torch.Tensor) -> torch.Tensor:
        twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(twin)] = (twin, tensor)
        return twin

    def hollow(twin: torch.Tensor) -> torch.Tensor:
        if id(twin) in originals:
            return originals[id(twin)][1]
        return torch.empty_strided(twin.shape, twin.stride(), dtype=twin.dtype, device=kwargs.get("device") or device)

    meta_kwargs = {name: "meta" if name == "device" else each(torch.Tensor, on_meta, v) for name, v in kwargs.items()}
    try:
        with without_dynamo():
            result = op(*each(torch.Tensor, on_meta, args), **meta_kwargs)
    except Exception as error:
        raise Unsupported(f"{op} cannot be traced without its values") from error
    results = each(torch.Tensor, hollow, result)
    return list(results) if isinstance(result, list) else results


class Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[torch.Tensor], hollow: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.numbers: dict[StorageWeakRef, int] = {}
        self.count = 0
        self.calls: list[Call] = []
        self.captured: list[View] = []
        self.captured_values: list[torch.Tensor] = []
        self.obstacle: Unsupported | None = None
        self.inputs = tuple(self.view(tensor, is_result=True) for tensor in inputs)
        # Storages that depend on the inputs; that belong to the caller; and whose contents are not real.
        self.dependent = {view.storage for view in self.inputs}
        self.foreign = set(self.dependent)
        self.hollow = set(self.dependent) if hollow else set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Skipping imports Dynamo, which takes seconds.
        return False

    def number(self, tensor: torch.Tensor) -> int | None:
        if tensor.layout != torch.strided or tensor.is_complex():
            raise Unsupported("a sparse or complex tensor")
        return self.numbers.get(StorageWeakRef(tensor.untyped_storage()))

    def view(self, tensor: torch.Tensor, is_result: bool = False) -> View:
        number = self.number(tensor)
        if number is None:
            number = self.numbers[StorageWeakRef(tensor.untyped_storage())] = self.count
            self.count += 1
            if not is_result:
                self.capture(number, tensor)
        return View(number, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    def capture(self, number: int, tensor: torch.Tensor) -> None:
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        whole = tensor.detach().as_strided((size,), (1,), 0)
        self.foreign.add(number)
        self.captured.append(View(number, (size,), (1,), 0, tensor.dtype))
        self.captured_values.append(
            whole.clone() if size <= LARGEST_COMPUTED or not whole.is_floating_point() else whole
        )

    def is_unknown(self, tensor: torch.Tensor) -> bool:
        """Whether a formula could not treat the tensor's values as constants."""
        number = self.number(tensor)
        return number in self.dependent or number in self.hollow

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return op(*args, **(kwargs or {})) if traits(op).is_view else self.call(op, args, kwargs or {})
        except Unsupported as obstacle:
            self.obstacle = self.obstacle or obstacle
            raise

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kind = traits(op)
        if kind.is_random:
            raise Unsupported(f"{op} is random")
        read = list(tensors_in((args, tuple(kwargs.values()))))
        written = list(tensors_in([args[nth] if nth < len(args) else kwargs.get(name) for nth, name in kind.writes]))
        dependent = any(self.is_unknown(tensor) for tensor in read)
        is_real = not (
            any(self.number(tensor) in self.hollow for tensor in read)
            or (dependent and (kind.writes_secretly or any(tensor.numel() > LARGEST_COMPUTED for tensor in read)))
            or any(
                self.number(x) in self.foreign or self.number(x) is None
                for x in written
                if dependent or x.is_floating_point()
            )
        )
        result, is_real = self.compute(op, args, kwargs, read, is_real)
        results = list(tensors_in(result))
        if dependent and not results:
            raise Unsupported(f"{op} reads a value into Python")
        if not dependent and not any(tensor.is_floating_point() for tensor in results):
            # Indices computed from constants are semantics, float32 rounding and all: keep their values.
            for tensor in written:
                self.numbers.pop(StorageWeakRef(tensor.untyped_storage()), None)
            return result
        arg_views, kwarg_views = each(torch.Tensor, self.view, (args, tuple(kwargs.items())))
        result_views = each(torch.Tensor, lambda tensor: self.view(tensor, is_result=True), result)
        self.calls.append(Call(op, arg_views, kwarg_views, result_views, torch._C._current_graph_task_id() != -1))
        numbers = {self.view(tensor).storage for tensor in results}
        self.dependent |= numbers if dependent else set()
        self.hollow |= set() if is_real else numbers
        return result

    def compute(
        self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], read: list[torch.Tensor], real: bool
    ) -> tuple[Any, bool]:
        if real:
            try:
                return op(*args, **kwargs), True
            except RuntimeError as error:
                if not read or "not implemented for" not in str(error):
                    raise
        return shaped(op, args, kwargs, read[0].device), False


class EscapeGuard(TorchFunctionMode):
    """Catches the ways out of PyTorch, which would freeze a value into the formula."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ESCAPES and self.recorder.is_unknown(args[0]):
            self.recorder.obstacle = Unsupported(f"Tensor.{func.__name__} takes values out of PyTorch")
            raise self.recorder.obstacle
        return func(*args, **(kwargs or {}))


def record(function: Callable[[], Sequence[Any]], inputs: Sequence[torch.Tensor], hollow: bool = False) -> Trace:
    """Traces a function of `inputs`, which are dense and share no memory; `hollow` ones hold no values."""
    recorder = Recorder(inputs, hollow)
    try:
        with EscapeGuard(recorder), recorder:
            outputs = function()
    except Exception:
        # The function may have wrapped the obstacle in an error of its own.
        if recorder.obstacle is None:
            raise
    if recorder.obstacle is not None:
        raise recorder.obstacle
    if not all(isinstance(output, torch.Tensor) for output in outputs):
        raise Unsupported("the reference returns something other than PyTorch tensors")
    views = tuple(recorder.view(output) for output in outputs)
    return Trace(recorder.inputs, tuple(recorder.captured), tuple(recorder.calls), views, recorder.captured_values)
