"""What a test computed: the contents that its storages had, and the steps that made them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from lastbit._lowering.trace import NOWHERE, Origin, View, is_dense
from lastbit._results.outcome import Cause

# Past either limit a test is too large, and is recorded no further.
MAX_STEPS = 100_000
MAX_BYTES = 2 << 30

INTERNALS: Any = torch._C


class Undecided(Exception):
    """Why an assertion gets no verdict."""

    cause: Cause = "unfollowed_test"


class TooLarge(Undecided):
    cause = "large_test"


class Site(NamedTuple):
    file: str
    line: int


@dataclass(eq=False, slots=True)
class Value:
    """What a whole storage holds for a while. A plain copy holds the same value as its source."""

    # The natural way to look at all of it.
    cover: View
    device: torch.device
    # The number of steps before it.
    time: int
    # The ATen call that made it. None if it was drawn, came from outside, or was written unseen.
    step: Step | None = None
    # The calls that returned or wrote it, innermost first.
    calls: tuple[Call, ...] = ()
    # A copy of its bytes on the host, where they may be needed and could not be computed again.
    content: torch.Tensor | None = None
    # "drawn", "literal", "outside" or "unseen", for a value without a step.
    source: str = ""

    def kept(self) -> torch.Tensor:
        if self.content is None:
            raise Undecided("the values of a tensor were not kept")
        cover = self.cover
        return self.content[: size_of(self)].to(self.device).view(cover.dtype).as_strided(*cover[1:4])


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor, as a view of a value."""

    value: Value
    view: View
    requires_grad: bool = field(default=False, compare=False)

    @property
    def count(self) -> int:
        return math.prod(self.view.shape)


@dataclass(eq=False, slots=True)
class Step:
    """One ATen call. Its arguments hold a `Ref` in place of each tensor."""

    op: Any
    args: Any
    kwargs: Any
    # The values that its results depend on.
    reads: list[Value]
    time: int
    # The innermost call around it.
    parent: Call | None
    backward: bool
    origin: Origin = NOWHERE
    # One for each tensor that it returns; None for one that is nothing new.
    results: list[Ref | None] = field(default_factory=list)
    # Each tensor that it wrote to, and the value that this left in its storage.
    writes: list[tuple[Ref, Value]] = field(default_factory=list)
    # PyTorch's own kernel did not compute it.
    is_opaque: bool = False
    # Why it cannot be made again.
    obstacle: str | None = None

    @property
    def name(self) -> str:
        return str(getattr(self.op, "overloadpacket", type(self.op)).__name__)

    def around(self) -> Iterator[Call]:
        call = self.parent
        while call is not None:
            yield call
            call = call.parent


@dataclass(eq=False, slots=True)
class Call(Step):
    """A Python call that the test made, or a pass of a `torch.autograd.Function`. What it does may be unseen."""

    end: int | None = None
    site: Site | None = None
    # A module's parameters and buffers.
    state: dict[str, Ref] = field(default_factory=dict)
    is_function: bool = False
    # Of a backward pass.
    forward: Call | None = None
    has_grad: bool = False
    autocast: torch.dtype | None = None

    @property
    def name(self) -> str:
        named = self.op.__self__ if self.is_function else self.op
        return str(getattr(named, "__qualname__", type(named).__name__))


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    with INTERNALS._DisableTorchDispatch(), INTERNALS.DisableTorchFunction():
        yield


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether it is a strided view of real memory, and no wrapper or stand-in."""
    return bool(
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
        and INTERNALS._has_storage(tensor)
        and not INTERNALS._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._is_functional_tensor(tensor)
    )


def same_layout(a: View, b: View) -> bool:
    return (a.shape, *a[3:]) == (b.shape, *b[3:]) and (
        a.strides == b.strides or all(x == y or n == 1 for x, y, n in zip(a.strides, b.strides, a.shape, strict=True))
    )


def covers(view: View, size: int) -> bool:
    """Whether it shows each of a storage's `size` bytes once, as they are."""
    is_plain = not (view.offset or view.is_conj or view.is_neg)
    return is_plain and math.prod(view.shape) * view.dtype.itemsize == size and is_dense(view.shape, view.strides)


def size_of(value: Value) -> int:
    return math.prod(value.cover.shape) * value.cover.dtype.itemsize


def same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape:
        return False
    a, b = a.cpu(), b.cpu()
    is_aligned = len(a) > 0 and not (len(a) % 8 or a.data_ptr() % 8 or b.data_ptr() % 8)
    return torch.equal(a.view(torch.int64), b.view(torch.int64)) if is_aligned else torch.equal(a, b)


def bytes_in(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Tape:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        # By address. A weak reference to each storage keeps its address from being used again.
        self.current: dict[int, Value] = {}
        self.storages: dict[int, StorageWeakRef] = {}
        # When Python read a tensor, and in which call.
        self.reads: list[tuple[int, Ref, Call | None]] = []
        # The calls that make assertions, and the numbers that assertions compare. Reading these steers nothing.
        self.helpers: set[Call] = set()
        self.measured: set[Value] = set()
        # What a call got, and so may have returned as it was.
        self.passed_through: set[Value] = set()
        self.kept: list[Value] = []
        self.kept_bytes = 0
        # Of Triton kernels.
        self.launches = 0

    def clear(self) -> None:
        for value in self.kept:
            value.content = None
        for step in self.steps:
            step.args = step.kwargs = step.op = None
            step.reads, step.results, step.writes = [], [], []
        self.steps, self.current, self.storages, self.reads, self.kept = [], {}, {}, [], []

    def add(self, step: Step) -> None:
        if len(self.steps) >= MAX_STEPS:
            raise TooLarge(f"the test is too large: it makes over {MAX_STEPS:,} PyTorch calls")
        self.steps.append(step)

    def view(self, tensor: torch.Tensor) -> View:
        place = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return View(tensor.untyped_storage()._cdata, *place, tensor.dtype, tensor.is_conj(), tensor.is_neg())

    def fill(self, tensor: torch.Tensor, view: View, step: Step | None, source: str = "") -> Value:
        """Gives the tensor's storage a new value."""
        storage, earlier = tensor.untyped_storage(), self.current.get(view.storage)
        size = storage.nbytes()
        if covers(view, size):
            cover = view
        elif earlier is not None and size_of(earlier) == size and earlier.cover.dtype == view.dtype:
            cover = earlier.cover
        else:
            cover = View(view.storage, (size // view.dtype.itemsize,), (1,), 0, view.dtype)
        value = Value(cover, tensor.device, len(self.steps), step, source=source)
        self.put(storage, value)
        if step is None or step.is_opaque:
            self.copy(value, storage)
        return value

    def put(self, storage: torch.UntypedStorage, value: Value) -> None:
        if storage._cdata not in self.storages:
            self.storages[storage._cdata] = StorageWeakRef(storage)
        self.current[storage._cdata] = value

    def copy(self, value: Value, storage: torch.UntypedStorage) -> None:
        self.kept_bytes += storage.nbytes()
        if self.kept_bytes > MAX_BYTES:
            raise TooLarge(f"the test is too large: its inputs and results take over {MAX_BYTES >> 30} GiB")
        value.content = bytes_in(storage).to("cpu", copy=True)
        self.kept.append(value)

    def ref(self, tensor: torch.Tensor) -> Ref:
        view = self.view(tensor)
        value = self.current.get(view.storage) or self.fill(tensor, view, None, "outside")
        return Ref(value, view, tensor.requires_grad)

    def keep(self, tensor: torch.Tensor) -> Ref:
        """Also keeps its contents. If they have changed without an ATen call, they are a new value."""
        view, storage = self.view(tensor), tensor.untyped_storage()
        if (value := self.current.get(view.storage)) is None:
            value = self.fill(tensor, view, None, "outside")
        elif value.content is None and size_of(value) <= storage.nbytes():
            self.copy(value, storage)
        elif value.content is None or not same_bytes(value.content, bytes_in(storage)):
            value = self.fill(tensor, view, None, "unseen")
        return Ref(value, view, tensor.requires_grad)

    def is_one_result(self, a: Ref, b: Ref) -> bool:
        """Whether both are the memory that a kernel, a backward pass or an in-place call wrote, and that no call has
        passed on."""
        value, step = a.value, a.value.step
        is_result = bool(value.calls) or (step is not None and (step.is_opaque or step.backward or bool(step.writes)))
        return a == b and is_result and value not in self.passed_through

    def keep_if_alive(self, ref: Ref) -> None:
        if ref.value.content is None and self.current.get(ref.view.storage) is ref.value:
            storage = torch.UntypedStorage._new_with_weak_ptr(self.storages[ref.view.storage].cdata)
            if storage is not None:
                self.copy(ref.value, storage)


def aten_step(value: Value) -> Step | None:
    """The step that made a value, unless that only allocated what a call then filled unseen."""
    step = value.step
    return None if step is None or (value.calls and step.op is torch.ops.aten.empty.memory_format) else step


def ancestry(values: Iterable[Value], sources: Callable[[Value], Iterable[Value]]) -> dict[Value, None]:
    """The values themselves too, as an ordered set."""
    found = dict.fromkeys(values)
    pending = list(found)
    while pending:
        for source in sources(pending.pop()):
            if source not in found:
                found[source] = None
                pending.append(source)
    return found
