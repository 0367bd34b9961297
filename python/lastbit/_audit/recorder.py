"""Writes a running test's ATen calls to a tape."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from lastbit._audit.tape import (
    INTERNALS,
    Call,
    Ref,
    Step,
    Tape,
    Undecided,
    covers,
    has_memory,
    same_layout,
    size_of,
    unrecorded,
)
from lastbit._lowering.origins import Origins
from lastbit._lowering.trace import EMPTY, View, each, tensors_in, traits
from lastbit._models.watching import is_composite

aten = torch.ops.aten

# What these fill a new tensor with. They read only the shape of their argument.
FILLS = {"zeros_like": 0, "new_zeros": 0, "ones_like": 1, "new_ones": 1}
COPIES = frozenset({"clone", "_to_copy", "copy_", "lift_fresh_copy"})
OVERWRITES = frozenset({"copy_", "fill_", "zero_"})
READS = frozenset({"_local_scalar_dense", "equal", "allclose", "is_nonzero"})


class Kind(NamedTuple):
    name: str
    is_view: bool
    is_random: bool
    writes: tuple[tuple[int, str], ...]
    reads_values: bool
    may_be_composite: bool


@functools.cache
def kind_of(op: Any) -> Kind:
    own, name = traits(op), op.overloadpacket.__name__
    composite = op.has_kernel_for_dispatch_key(INTERNALS.DispatchKey.CompositeImplicitAutograd)
    is_view = own.is_view or op.namespace in ("profiler", "prim")
    return Kind(name, is_view, own.is_random, own.writes, own.reads_values, composite)


def is_compiling() -> bool:
    """Whether PyTorch is tracing, with tensors that stand for others."""
    keys = INTERNALS._TorchDispatchModeKey
    return any(INTERNALS._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))


class Recorder(TorchDispatchMode):
    """No fault of its own reaches the test: it ends the recording, and becomes the `obstacle`."""

    supports_higher_order_operators = True

    def __init__(self, on_read: Callable[[Any, Sequence[Any], dict[str, Any], Any], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape, self.on_read = Tape(), on_read
        self.obstacle: str | None = None
        self.open: Call | None = None
        self.pauses = 0
        self.thread = threading.get_ident()
        self.origins = Origins(Recorder.__init__.__code__)
        # The forward pass of each node of autograd that a `Function` made.
        self.forwards: weakref.WeakKeyDictionary[Any, Call] = weakref.WeakKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Skipping imports Dynamo, which takes seconds.
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise a compiled kernel would run in eager mode.
        return True

    @property
    def is_on(self) -> bool:
        is_own = threading.get_ident() == self.thread or INTERNALS._current_graph_task_id() != -1
        return is_own and not self.pauses and self.obstacle is None

    def stop(self, error: Exception) -> None:
        own = isinstance(error, Undecided)
        self.obstacle = str(error) if own else f"lastbit could not record the test: {type(error).__name__}: {error}"

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Goes around lastbit's own work inside a test."""
        self.pauses += 1
        try:
            with unrecorded():
                yield
        except Exception as error:
            self.stop(error)
        finally:
            self.pauses -= 1

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Goes around code of the test that is not recorded."""
        is_on_top = _get_current_dispatch_mode() is self and threading.get_ident() == self.thread
        self.pauses += 1
        if is_on_top:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            self.pauses -= 1
            if is_on_top:
                self.__enter__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if self.pauses or not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        if types and any(own.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for own in types):
            # A wrapper then makes its own calls on plain tensors, which are recorded.
            is_traced = is_compiling() or any(own.__module__.startswith("torch._subclasses") for own in types)
            return op(*args, **kwargs) if is_traced else NotImplemented
        kind = kind_of(op)
        if kind.may_be_composite and is_composite(op, next((x.device.type for x in tensors_in(args)), "cpu")):
            # In inference mode these arrive whole.
            with self:
                return op._op_dk(INTERNALS.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if kind.name in READS:
            result = op(*args, **kwargs)
            self.on_read(op, args, kwargs, result)
            return result
        if self.obstacle is not None or (kind.is_view and kind.name != "lift_fresh"):
            return op(*args, **kwargs)
        step, written, launches = None, list[Any](), self.tape.launches
        try:
            with INTERNALS.DisableTorchFunction():
                step, written = self.before(op, kind, args, kwargs)
        except Exception as error:
            self.stop(error)
        # What a custom operator does inside is its own affair.
        self.pauses += (is_custom := step is not None and step.is_opaque)
        try:
            result = op(*args, **kwargs)
        finally:
            self.pauses -= is_custom
        try:
            if step is not None:
                if self.tape.launches != launches and not step.is_opaque:
                    step.is_opaque, step.obstacle = True, f"the kernel stands in for {op} only inside the test"
                with INTERNALS.DisableTorchFunction():
                    self.after(step, kind, written, tensors_in(result))
        except Exception as error:
            self.stop(error)
        return result

    def before(self, op: Any, kind: Kind, args: Any, kwargs: dict[str, Any]) -> tuple[Step | None, list[Any]]:
        """The step without its results, and each tensor that it will write to, with its present value."""
        tape, name = self.tape, kind.name
        given = tensors_in((args, tuple(kwargs.values())) if kwargs else args)
        if not all(map(has_memory, given)):
            return None, []
        if name == "lift_fresh":
            tape.fill(args[0], tape.view(args[0]), None, "literal")
            return None, []
        backward = INTERNALS._current_graph_task_id() != -1
        step = Step(
            op, (), (), [], len(tape.steps), self.open, backward, is_opaque=op.namespace not in ("aten", "prims")
        )
        written = tensors_in([args[nth] if nth < len(args) else kwargs.get(own) for nth, own in kind.writes])
        if name.endswith("batch_norm") and len(args) == 8 and args[5]:
            # Its schema does not say so.
            written += tensors_in(args[3:5])
        if name in EMPTY or name in FILLS:
            return step, []
        refs = {id(x): tape.ref(x) for x in given}
        step.args, step.kwargs = each(torch.Tensor, lambda x: refs[id(x)], (args, tuple(kwargs.items())))
        outs = written if name in OVERWRITES or kind.is_random or (kwargs and not step.is_opaque) else ()
        blind = {id(x) for x in outs if name in OVERWRITES or kind.is_random or not any(x is y for y in args)}
        blind = {own for own in blind if covers(refs[own].view, size_of(refs[own].value))}
        step.reads = [ref.value for own, ref in refs.items() if own not in blind]
        step.origin = self.origins.of_call(op, args, kwargs, backward)
        return step, [(x, refs[id(x)]) for x in written]

    def after(self, step: Step, kind: Kind, written: list[Any], results: list[torch.Tensor]) -> None:
        tape = self.tape
        if not all(map(has_memory, results)):
            return
        if kind.name in COPIES and not step.is_opaque and self.is_plain_copy(step, results[0]):
            return
        if kind.name in EMPTY or kind.name in FILLS:
            self.spell_out(step, kind.name, results[0])
        tape.add(step)
        maker, source = (None, "drawn") if kind.is_random else (step, "")
        for tensor, ref in written:
            view = tape.view(tensor)
            if view != ref.view:
                resized(step, ref, view)
            step.writes.append((Ref(ref.value, view), tape.fill(tensor, view, maker, source)))
        for tensor in results:
            view = tape.view(tensor)
            is_new = view.storage not in tape.current
            step.results.append(Ref(tape.fill(tensor, view, maker, source), view) if is_new else None)
        if kind.reads_values:
            # The shape of its result follows its values.
            tape.reads += [(step.time, ref, self.open) for ref in step.results if ref is not None]

    def is_plain_copy(self, step: Step, result: torch.Tensor) -> bool:
        """If so, the result's storage gets the value of its source."""
        source, view = step.args[1 if step.name == "copy_" else 0], self.tape.view(result)
        storage = result.untyped_storage()
        if not (isinstance(source, Ref) and same_layout(source.view, view) and source.value.device == result.device):
            return False
        if is_whole := covers(view, storage.nbytes()) and size_of(source.value) == storage.nbytes():
            self.tape.put(storage, source.value)
        return is_whole

    def spell_out(self, step: Step, name: str, result: torch.Tensor) -> None:
        """Makes the step independent of the tensor that gave it a shape."""
        step.op = aten.empty.memory_format if name in EMPTY else aten.full.default
        step.args = (tuple(result.shape),) if name in EMPTY else (tuple(result.shape), FILLS[name])
        step.kwargs = (("dtype", result.dtype), ("device", result.device))


def resized(step: Step, ref: Ref, view: View) -> None:
    """For a tensor that the call gave another size, as it does an empty `out`."""
    step.obstacle = step.obstacle or (f"{step.op} resizes a tensor" if ref.count else None)
    step.args, step.kwargs = each(Ref, lambda x: Ref(x.value, view) if x is ref else x, (step.args, step.kwargs))


def never_compile(code: CodeType) -> None:
    """Where a compiled function falls back to Python, Dynamo would try this code and what it calls."""
    frames = INTERNALS._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))


never_compile(Recorder.__torch_dispatch__.__code__)
