"""Records the ATen calls that a function makes, and the memory that each reads and writes.

Calls on large inputs are not computed, only shaped. Where the function reads a discrete value, such as a length or a
mask, the trace is specialised on it, and says which inputs must therefore keep their values.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, cast

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from lastbit._call import limits
from lastbit._lowering.branches import both_branches
from lastbit._lowering.choices import SELECTIONS, is_selection
from lastbit._lowering.higher_order import COND, Unrolling, is_higher_order, one_branch
from lastbit._lowering.origins import REPLAYED, Origins, next_node
from lastbit._lowering.quantised import int4_places, int4_product
from lastbit._lowering.ranges import ranges_of
from lastbit._lowering.trace import (
    EMPTY,
    NOWHERE,
    Call,
    Interceptor,
    RandomOperator,
    Trace,
    Unsupported,
    View,
    each,
    is_inexact,
    shaped,
    tensors_in,
    traits,
)

aten = torch.ops.aten

# Shaping a call on the meta device costs as much as computing about this many elements.
MAX_COMPUTED_PER_CALL = 1 << 18
# The same for all that a long loop reads. The C library keeps the memory of its many small tensors.
MAX_COMPUTED_IN_ALL = 1 << 24

ESCAPES = frozenset({"numpy", "__array__", "tolist", "data_ptr", "__dlpack__"})
# These come undecomposed only from what the recorder itself spells out.
VIEWS_OR_COPIES = frozenset({"to", "reshape", "flatten", "contiguous"})
INDEXING = frozenset({"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"})
BATCH_NORMS = frozenset({"native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm", "miopen_batch_norm"})
NORMS = BATCH_NORMS | {"native_layer_norm", "native_group_norm"}


class NeedsValues(Unsupported):
    """The function reads a discrete value that was only shaped, or makes a call that only running can confirm."""


def is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8) and index.ndim > 0


def may_need_a_device(op: Any, read: Sequence[torch.Tensor]) -> bool:
    """Whether a call on the CPU might raise for lack of a device. The meta device would not show that."""
    name = op.overloadpacket.__name__
    if not all(x.is_cpu for x in read):
        # A device takes numbers and indices from the CPU.
        operands = [read[0], *filter(is_inexact, read)] if name in INDEXING else read
        return name != "copy_" and any(x.is_cpu and x.ndim for x in operands)
    has_block_scales = name.startswith("_scaled_mm") and any(x.itemsize == 1 or x.squeeze().ndim > 1 for x in read[2:])
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU")
    return has_block_scales or "overrideable" in name or not has_kernel


def for_one_tensor(op: Any) -> Callable[..., Any] | None:
    """What a `_foreach` operator does to each tensor."""
    name, overload = op.overloadpacket.__name__.removeprefix("_foreach_"), op._overloadname
    # These take numbers too.
    name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
    method: Callable[..., Any] | None = getattr(torch.Tensor, name, None)
    if method is None or "out" in overload or overload == "ScalarAndTensor":
        return None
    if name.startswith("addc"):
        # A tensor of factors would have to be read.
        return None if overload == "Tensor" else lambda x, a, b, value=1: method(x, a, b, value=value)
    if name == "norm":
        return lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype)
    return method


class Recorder(Interceptor):
    def __init__(
        self, inputs: Sequence[torch.Tensor], discrete: Collection[int], shapes_only: bool, owned: bool
    ) -> None:
        super().__init__()
        # By address. A weak reference to each storage keeps its address from being used again.
        self.numbers: dict[int, int] = {}
        self.storages: list[StorageWeakRef] = []
        self.count = 0
        self.calls: list[Call] = []
        self.captured: list[View] = []
        self.captured_values: list[torch.Tensor] = []
        self.obstacle: Unsupported | None = None
        self.computes_all, self.elements_read = owned, 0
        # Storages that the function made from constants alone.
        self.made: set[StorageWeakRef] = set()
        self.inputs = tuple(self.view(tensor, is_result=True) for tensor in inputs)
        # The inputs that each storage depends on, if any.
        self.sources = {view.storage: frozenset([nth]) for nth, view in enumerate(self.inputs)}
        # Storages that change with a float input; that belong to the caller; and whose contents are not real.
        self.continuous = {view.storage for nth, view in enumerate(self.inputs) if nth not in discrete}
        self.foreign = set() if owned else set(self.sources)
        self.without_values = set(self.sources) if shapes_only else set()
        self.written: set[int | None] = set()
        self.pinned: set[int] = set()
        self.allocates = False
        # For each call that refuses some values, whether those change with a float input.
        self.range_checks: list[bool] = []
        # The indices of each selection among floats; which of them each storage depends on; those read.
        self.selections: list[torch.Tensor] = []
        self.chosen_by: dict[int, frozenset[int]] = {}
        self.choices: set[int] = set()
        # Whether it makes selections that a plain run may not make, in a branch of `cond`.
        self.selects_in_branch = False
        # A decomposition's calls belong to the call that it replaces.
        self.origins = None if shapes_only else Origins(record.__code__)

    def number(self, tensor: torch.Tensor) -> int | None:
        if tensor.layout != torch.strided:
            raise Unsupported("a sparse tensor")
        return self.numbers.get(tensor.untyped_storage()._cdata)

    def view(self, tensor: torch.Tensor, is_result: bool = False) -> View:
        number = self.number(tensor)
        if number is None:
            self.storages.append(StorageWeakRef(storage := tensor.untyped_storage()))
            number = self.numbers[storage._cdata] = self.count
            self.count += 1
            if not is_result:
                self.capture(number, tensor)
        place = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return View(number, *place, tensor.dtype, tensor.is_conj(), tensor.is_neg())

    def capture(self, number: int, tensor: torch.Tensor) -> None:
        tensor = torch._neg_view(tensor) if tensor.is_neg() else tensor
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor) if tensor.is_complex() else tensor
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        whole, is_own = (
            tensor.detach().as_strided((size,), (1,), 0),
            StorageWeakRef(tensor.untyped_storage()) in self.made,
        )
        self.foreign |= set() if is_own else {number}
        self.captured.append(View(number, (size,), (1,), 0, tensor.dtype))
        may_change = is_own or size <= MAX_COMPUTED_PER_CALL or not is_inexact(whole)
        self.captured_values.append(whole.clone() if may_change else whole)

    def is_unknown(self, tensor: torch.Tensor) -> bool:
        """Whether a formula could not treat the tensor's values as constants."""
        number = self.number(tensor)
        return number in self.sources or number in self.without_values

    def may_vary(self, tensor: torch.Tensor) -> bool:
        """Whether a rerun can give it any values. The indices of a selection always stay in range."""
        return self.number(tensor) in (self.sources if is_inexact(tensor) else self.continuous)

    def specialise(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Takes the tensors' values for constants, unless one of them changes with a float input."""
        numbers = {number for number in map(self.number, tensors) if number is not None}
        if numbers & self.continuous:
            return False
        if numbers & self.without_values:
            raise NeedsValues("it reads a value that tracing does not compute")
        self.pinned.update(*(self.sources.get(number, ()) for number in numbers))
        self.choices.update(*(self.chosen_by.get(number, ()) for number in numbers))
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if ranges := ranges_of(op, args):
                self.range_checks.append(any(self.may_vary(own.operand) for own in ranges))
            return self.dispatch(op, args, kwargs or {})
        except Unsupported as obstacle:
            self.obstacle = self.obstacle or obstacle
            raise

    def higher_order(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.obstacle = self.obstacle or Unsupported(f"the higher-order operator {op.name()} has no formula")
        raise self.obstacle

    def cond(self, pred: Any, *branches_and_operands: Any) -> Any:
        try:
            if not isinstance(pred, torch.Tensor) or self.specialise([pred]):
                return one_branch(pred, *branches_and_operands)
            count, selections, written, self.written = self.count, len(self.selections), self.written, set()
            result = both_branches(pred, *branches_and_operands)
            if any(number < count or number in self.foreign for number in self.written if number is not None):
                raise Unsupported("a branch of torch.cond changes a tensor that it did not make")
        except Unsupported as obstacle:
            self.obstacle = self.obstacle or obstacle
            raise
        self.written |= written
        self.selects_in_branch |= len(self.selections) > selections
        return result

    def dispatch(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kind, name = traits(op), op.overloadpacket.__name__
        if name in VIEWS_OR_COPIES:
            with self:
                return op.decompose(*args, **kwargs)
        if kind.is_view:
            result = op(*args, **kwargs)
            self.made |= {StorageWeakRef(result.untyped_storage())} if name == "lift_fresh" else set()
            return result
        if kind.is_random:
            raise RandomOperator(f"{op} is random")
        if name.startswith("_assert") or name == "_linalg_check_errors":
            return None
        if name == "_to_copy" and not isinstance(args[0], torch.Tensor):
            # `vmap` makes a tensor of a Python number so.
            return self.call(aten.scalar_tensor.default, args, {"dtype": op(*args, **kwargs).dtype})
        if name == "_efficientzerotensor":
            return self.call(aten.zeros.default, args, kwargs)
        if name.startswith("_foreach_") and (single := for_one_tensor(op)) is not None:
            return self.for_each(single, args, kwargs, returns=bool(op._schema.returns))
        if is_selection(op, args):
            return self.selection(op, args, kwargs)
        if name in INDEXING:
            return self.call(op, (args[0], self.without_masks(args[1]), *args[2:]), kwargs)
        if op is aten.masked_select.default and args[1].ndim and self.specialise([args[1]]):
            x, mask = torch.broadcast_tensors(*args)
            return self.call(aten.index.Tensor, (x, list(mask.nonzero(as_tuple=True))), {})
        if op is aten.masked_scatter.default and args[1].shape == args[0].shape != () and self.specialise([args[1]]):
            places = args[1].nonzero(as_tuple=True)
            with self:
                return args[0].index_put(places, args[2].reshape(-1)[: len(places[0])])
        if name == "_native_batch_norm_legit" and len(args) == 8:
            return self.dispatch(aten.native_batch_norm.default, args, kwargs)
        if name == "_batch_norm_with_update":
            results = self.dispatch(aten.native_batch_norm.default, (*args[:5], True, *args[5:]), kwargs)
            return (*results, self.constant(torch.empty(0, dtype=torch.uint8)))
        if name in BATCH_NORMS and len(args) == 8 and args[5] and args[3] is not None:
            self.update_statistics(args[0], args[3], args[4], args[6])
            return self.call(op, (*args[:3], None, None, *args[5:]), kwargs)
        if name == "_grouped_mm" and (product := self.grouped_product(args, kwargs)) is not None:
            return product
        if name == "_weight_int4pack_mm_for_cpu":
            places = self.constant(int4_places(len(args[1]), args[0].shape[1]))
            with self:
                return int4_product(places, *args)
        if name == "histc" and self.specialise([args[0]]):
            # A router counts its choices so, which makes them indices.
            return self.constant(op(*args, **kwargs))
        if kind.reads_values:
            if not self.specialise(tensors_in((args, tuple(kwargs.values())))):
                raise Unsupported(f"{op} reads a value that depends on a float input")
            return self.constant(op(*args, **kwargs))
        return self.call(op, args, kwargs)

    def for_each(self, single: Any, args: Sequence[Any], kwargs: dict[str, Any], returns: bool) -> Any:
        with self:
            calls = zip(*(arg if isinstance(arg, list) else [arg] * len(args[0]) for arg in args), strict=True)
            results = [single(*own, **kwargs) for own in calls]
        return results if returns else None

    def grouped_product(self, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor | None:
        """Spells out a product for each expert. None for a form that is not known."""
        given = dict(zip(("a", "b", "offs", "bias", "out_dtype"), args, strict=False)) | kwargs
        a, b, offsets = given["a"], given["b"], given.get("offs")
        if given.get("bias") is not None:
            return None
        if offsets is None and a.ndim == b.ndim == 3:
            with self:
                return torch.bmm(a, b).to(given.get("out_dtype") or a.dtype)
        if offsets is None or a.ndim != 2 or not self.specialise([offsets]):
            return None
        ends = offsets.tolist()
        # PyTorch does not check this, and returns whatever its memory held.
        if ends != sorted(ends):
            raise RuntimeError(f"the offsets of a grouped product must not decrease, but are {ends}")
        parts = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        with self:
            if b.ndim == 2:
                return torch.stack([a[:, part].mm(b[part]) for part in parts]).to(given.get("out_dtype") or a.dtype)
            rows = [a[part].mm(b[nth]) for nth, part in enumerate(parts)]
            return torch.cat([*rows, a.new_empty(len(a) - ends[-1], b.shape[2])]).to(given.get("out_dtype") or a.dtype)

    def selection(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = self.call(op, args, kwargs)
        indices = tensors_in(result)[-1]
        if (number := self.number(indices)) is not None:
            self.chosen_by[number] = self.chosen_by.get(number, frozenset()) | {len(self.selections)}
        self.selections.append(indices.clone())
        return result

    def without_masks(self, indices: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        masks = [index for index in indices if index is not None and is_mask(index)]
        if not masks or not self.specialise(masks):
            return list(indices)
        spelt = (index.nonzero(as_tuple=True) if index is not None and is_mask(index) else [index] for index in indices)
        return [part for parts in spelt for part in parts]

    def update_statistics(self, x: torch.Tensor, mean: torch.Tensor, variance: torch.Tensor, momentum: float) -> None:
        """Spells out what a batch norm does without saying so."""
        with self:
            statistics = torch.var_mean(x.to(mean.dtype), [axis for axis in range(x.ndim) if axis != 1])
            for running, new in zip((variance, mean), statistics, strict=True):
                running.copy_(running * (1 - momentum) + new * momentum)

    def constant(self, result: Any) -> Any:
        self.made |= {StorageWeakRef(x.untyped_storage()) for x in tensors_in(result) if self.number(x) is None}
        return result

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        limits.pause("tracing the reference")
        kind = traits(op)
        read = tensors_in((args, tuple(kwargs.values())))
        written = tensors_in([args[nth] if nth < len(args) else kwargs.get(name) for nth, name in kind.writes])
        dependent = any(self.is_unknown(tensor) for tensor in read)
        if dependent or any(is_inexact(x) for x in written):
            # Captured before the call changes them.
            for tensor in read:
                if self.number(tensor) is None:
                    self.view(tensor)
        numbers = {number for number in map(self.number, read) if number is not None}
        self.written |= set(map(self.number, written))
        self.elements_read += (largest := max((tensor.numel() for tensor in read), default=0))
        is_large = not self.computes_all and (
            largest > MAX_COMPUTED_PER_CALL or self.elements_read > MAX_COMPUTED_IN_ALL
        )
        if dependent and is_large and self.origins and may_need_a_device(op, read):
            raise NeedsValues(f"{op} may not run here")
        is_real = not (
            numbers & self.without_values
            or (dependent and is_large)
            or any(self.number(x) in self.foreign for x in written if dependent or is_inexact(x))
        )
        # The meta device gives a 16-bit norm float32 statistics, whatever the real device does.
        needs_dtypes = op.overloadpacket.__name__ in NORMS and read[0].element_size() == 2 and not written
        result, is_computed = self.compute(op, args, kwargs, read, is_real or needs_dtypes)
        is_real = is_real and is_computed
        results = tensors_in(result)
        self.allocates |= op.overloadpacket.__name__ in EMPTY and result.numel() > 0
        if dependent and not (results and {id(x) for x in written} <= {id(x) for x in results}):
            raise Unsupported(f"{op} has no formula")
        if not dependent and not any(is_inexact(tensor) for tensor in results):
            # Indices computed from constants are semantics, float32 rounding and all: keep their values.
            for tensor in written:
                self.numbers.pop(tensor.untyped_storage()._cdata, None)
            return result if written else self.constant(result)
        arg_views, kwarg_views = each(torch.Tensor, self.view, (args, tuple(kwargs.items())))
        result_views = each(torch.Tensor, lambda tensor: self.view(tensor, is_result=True), result)
        backward = torch._C._current_graph_task_id() != -1
        origin = self.origins.of_call(op, args, kwargs, backward) if self.origins else NOWHERE
        backward, origin = REPLAYED.get() or (backward, origin)
        self.calls.append(Call(op, arg_views, kwarg_views, result_views, backward, origin))
        sources = frozenset().union(*(self.sources.get(number, ()) for number in numbers))
        chosen_by = frozenset().union(*(self.chosen_by.get(number, ()) for number in numbers))
        for tensor in results:
            number = cast(int, self.number(tensor))
            self.chosen_by |= {number: chosen_by} if chosen_by else {}
            # Indices are discrete, whatever their keys are.
            is_choice = op.overloadpacket.__name__ in SELECTIONS and not is_inexact(tensor)
            self.sources |= {number: sources} if sources else {}
            self.continuous |= {number} if numbers & self.continuous and not is_choice else set()
            self.without_values |= set() if is_real else {number}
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


class FunctionWatcher(Unrolling):
    """Catches the ways out of PyTorch, which would freeze a value into the formula, and notes autograd's nodes."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_higher_order(func):
            return super().__torch_function__(func, types, args, kwargs)
        name = getattr(func, "__name__", "")
        try:
            # Through anything but a list, the function could also write.
            is_escape = name in ESCAPES and self.recorder.is_unknown(args[0])
            if is_escape and not (name == "tolist" and self.recorder.specialise([args[0]])):
                raise Unsupported(f"Tensor.{name} takes values out of PyTorch")
        except Unsupported as obstacle:
            self.recorder.obstacle = self.recorder.obstacle or obstacle
            raise
        if (origins := self.recorder.origins) is None:
            return func(*args, **(kwargs or {}))
        origins.function, first_node, first_call = name, next_node(), len(self.recorder.calls)
        result = func(*args, **(kwargs or {}))
        if nodes := range(first_node, next_node()):
            origins.note_nodes(nodes, self.recorder.calls[first_call:])
        return result


def record(
    function: Callable[[], Sequence[Any]],
    inputs: Sequence[torch.Tensor],
    discrete: Collection[int] = (),
    *,
    shapes_only: bool = False,
    owned: bool = False,
) -> Trace:
    """Traces a function of `inputs`, which are dense and share no memory.

    It may read values that come from `discrete` inputs. With `shapes_only` the inputs hold no values. `owned` ones
    may be written to, and then every call is computed.
    """
    recorder = Recorder(inputs, discrete, shapes_only, owned)
    usual_cond = COND.set(recorder.cond)
    try:
        with FunctionWatcher(recorder), recorder:
            outputs = function()
    except Exception:
        # The function may have wrapped the obstacle in an error of its own.
        if recorder.obstacle is None:
            raise
    finally:
        COND.reset(usual_cond)
    if recorder.obstacle is not None:
        raise recorder.obstacle
    if not all(isinstance(output, torch.Tensor) for output in outputs):
        raise Unsupported("the reference returns something other than PyTorch tensors")
    views = tuple(recorder.view(output) for output in outputs)
    written = frozenset(nth for nth, view in enumerate(recorder.inputs) if view.storage in recorder.written)
    calls, pinned = tuple(recorder.calls), frozenset(recorder.pinned)
    # Indices that are returned stay open, since the verdict accepts any order of tied ones.
    returned = (recorder.chosen_by.get(view.storage, ()) for view in views if not view.dtype.is_floating_point)
    choices = {nth: recorder.selections[nth] for nth in sorted(recorder.choices.difference(*returned))}
    if choices and recorder.selects_in_branch:
        raise Unsupported("it reads the indices of a selection, and also selects inside torch.cond")
    captured, values = tuple(recorder.captured), recorder.captured_values
    checks = max((nth + 1 for nth, may_fail in enumerate(recorder.range_checks) if may_fail), default=0)
    return Trace(recorder.inputs, captured, calls, views, written, pinned, values, choices, recorder.allocates, checks)
