"""The exact run of PyTorch code. Each storage gets a twin in float64, and each operator runs on both.

So the code sees its own dtypes and takes its own paths, while the twins hold what it would give without rounding.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from lastbit._adapters.torch_poison import poison
from lastbit._lowering.origins import users_file
from lastbit._lowering.trace import EMPTY, Interceptor
from lastbit._triton.state import Log

WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
WIDER |= dict.fromkeys((torch.complex32, torch.complex64), torch.complex128)
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# What autograd runs has no line.
NO_LINE = "autograd:0"
UNSEEN = "it uses a tensor that was made or changed out of sight"


@dataclass
class Twin:
    # The real storage when it was last seen, to notice a write that was not.
    seen: torch.Tensor
    # Made when it is first needed. Both are flat.
    exact: torch.Tensor | None = None


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """Its whole storage, in real numbers."""
    return torch.empty(0, dtype=tensor.dtype.to_real(), device=tensor.device).set_(tensor.untyped_storage())


def view_like(tensor: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    whole = whole.view(whole.dtype.to_complex()) if tensor.is_complex() else whole
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    a, b = (torch.view_as_real(own) if own.is_complex() else own for own in (a, b))
    return torch.equal(a.view(BITS[a.itemsize]), b.view(BITS[b.itemsize]))


def is_unrounded(constant: torch.Tensor) -> bool:
    """Of a tensor that is made from Python's numbers, which may have been read from rounded results."""
    if not constant.is_floating_point() or (constant.numel() == 1 and constant.itemsize >= 4):
        return True
    return bool((constant.to(torch.float8_e5m2).to(constant.dtype) == constant).all())


def tensors_of(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((own.name for own in op._schema.arguments), args, strict=False)) | kwargs


def written_by(op: Any, named: dict[str, Any]) -> list[torch.Tensor]:
    names = [own.name for own in op._schema.arguments if own.alias_info is not None and own.alias_info.is_write]
    # The batch norms update these without saying so.
    return tensors_of(
        [named.get(name) for name in (*names, *(("running_mean", "running_var") * ("batch_norm" in op.name())))]
    )


class Twins(Interceptor):
    def __init__(self, log: Log, outermost: CodeType) -> None:
        """Frames outside `outermost` are not the kernel's."""
        super().__init__()
        self.log, self.outermost, self.rounding_at = log, outermost, set(log.variant.rounding_at or ())
        self.all: weakref.WeakKeyDictionary[Any, Twin] = weakref.WeakKeyDictionary()
        # Why rounding may have stayed in the twins, and why there are none.
        self.doubt: str | None = None
        self.obstacle: str | None = None
        # The lines whose rounding made a finite value infinite.
        self.out_of_range: set[str] = set()
        # The first results as the kernel computes them.
        self.rounded: list[torch.Tensor | None] | None = None

    def adopt(self, tensor: torch.Tensor) -> Twin:
        """Takes its values as exact."""
        self.all[tensor.untyped_storage()] = twin = Twin(flat(tensor).clone())
        return twin

    def twin_of(self, tensor: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
        """The flat twin of a tensor's storage, of which `part` is about to be read."""
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
            raise NotImplementedError("it uses a sparse or lazily computed tensor")
        twin, dtype = self.all.get(tensor.untyped_storage()), tensor.dtype.to_real()
        if twin is None or twin.seen.nbytes != tensor.untyped_storage().nbytes():
            twin, self.doubt = self.adopt(tensor), UNSEEN if tensor.numel() else self.doubt
        elif twin.seen.dtype != dtype:
            exact = twin.exact if twin.exact is not None else twin.seen
            if twin.seen.dtype in WIDER or dtype in WIDER:
                self.doubt = "it works on the bits of floats"
            exact = exact.to(twin.seen.dtype, copy=True).view(dtype)
            twin.seen, twin.exact = twin.seen.view(dtype), exact.to(WIDER.get(dtype, dtype))
        if not same_bits(part, view_like(part, twin.seen)):
            twin, self.doubt = self.adopt(tensor), UNSEEN
        if twin.exact is None:
            twin.exact = twin.seen.to(WIDER.get(dtype, dtype), copy=True)
        return twin.exact

    def exact(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return view_like(value, self.twin_of(value, value))
        return WIDER.get(value, value) if isinstance(value, torch.dtype) else value

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """For an emulated launch."""
        with _disable_current_modes():
            return self.twin_of(tensor, flat(tensor))

    def note_launch(self, tensors: Iterable[torch.Tensor], hides_rounding: bool) -> None:
        self.doubt = "it works on the bits of floats" if hides_rounding else self.doubt
        with _disable_current_modes():
            for tensor in tensors:
                self.all[tensor.untyped_storage()].seen.copy_(flat(tensor))

    def line(self) -> str:
        frame: FrameType | None = sys._getframe(2)
        while (
            frame is not None and frame.f_code is not self.outermost and frame.f_code.co_name != "_engine_run_backward"
        ):
            if users_file(frame.f_code.co_filename) is not None:
                return f"{frame.f_code.co_filename}:{frame.f_lineno}"
            frame = frame.f_back
        return NO_LINE

    def keep(self, real: torch.Tensor, exact: torch.Tensor, line: str) -> None:
        """Notes what an operator has written."""
        if real.shape != exact.shape:
            raise NotImplementedError("a shape depends on rounding")
        twin = self.all.get(real.untyped_storage())
        if twin is None or twin.exact is None or twin.seen.nbytes != real.untyped_storage().nbytes():
            twin = self.adopt(real)
            twin.exact = twin.seen.to(WIDER.get(twin.seen.dtype, twin.seen.dtype), copy=True)
        else:
            view_like(real, twin.seen).copy_(real)
        if real.dtype in WIDER:
            self.log.rounding_lines[line] = None
            if line in self.rounding_at:
                wide, exact = exact, exact.to(real.dtype)
                if (infinite := exact.isinf()).any() and (infinite & wide.isfinite()).any():
                    self.out_of_range.add(line)
        if (place := view_like(real, twin.exact)).data_ptr() != exact.data_ptr():
            place.copy_(exact)

    def on_both(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        named, exact = named_arguments(op, args, kwargs), None
        is_random = torch.Tag.nondeterministic_seeded in op.tags and (
            "attention" not in op.name() or named.get("dropout_p")
        )
        with self.giving_up():
            if is_random:
                raise NotImplementedError("it draws random numbers")
            twins = tree_map(self.exact, named) | ({"half_to_float": False} if "half_to_float" in named else {})
            exact = op(*list(twins.values())[: len(args)], **{name: twins[name] for name in kwargs})
        result = op(*args, **kwargs)
        with self.giving_up():
            if self.obstacle is None:
                line, given = self.line(), {id(own.untyped_storage()) for own in tensors_of(named)}
                for real, own in zip(written_by(op, named), written_by(op, twins), strict=True):
                    self.keep(real, own, line)
                for real, own in zip(tree_leaves(result), tree_leaves(exact), strict=True):
                    if isinstance(real, torch.Tensor) and id(real.untyped_storage()) not in given:
                        self.keep(real, own, line)
                    elif isinstance(real, (int, float)) and real != own:
                        self.doubt = "its Python code reads a rounded value"
        return result

    @contextlib.contextmanager
    def giving_up(self) -> Iterator[None]:
        """The kernel goes on without twins, since its own code might catch an error."""
        try:
            yield
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            self.obstacle = self.obstacle or str(error)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if types and any(kind is not torch.Tensor for kind in types):
            self.obstacle = self.obstacle or "it uses a subclass of Tensor"
        if self.obstacle is not None or torch.Tag.inplace_view in op.tags or op.namespace == "profiler":
            return op(*args, **kwargs)
        if op.namespace not in ("aten", "prims"):
            # A custom operator may be Python code or a Triton launch, whose steps can be seen.
            device = next((own.device for own in tensors_of((args, kwargs))), torch.device("cpu"))
            with self:
                return op.redispatch(
                    torch._C.DispatchKeySet(
                        torch._C._dispatch_key_parse(torch._C._dispatch_key_for_device(device.type))
                    ),
                    *args,
                    **kwargs,
                )
        if name in EMPTY:
            result = poison(op(*args, **kwargs))
            self.adopt(result).exact = poison(torch.empty_like(flat(result), dtype=self.exact(result.dtype.to_real())))
            return result
        if name.startswith("lift_fresh") and is_unrounded(args[0]):
            self.adopt(args[0])
        return op(*args, **kwargs) if op.is_view else self.on_both(op, args, kwargs)

    @contextlib.contextmanager
    def watching(self, inputs: Iterable[Any]) -> Iterator[None]:
        for tensor in inputs:
            if isinstance(tensor, torch.Tensor) and tensor.untyped_storage() not in self.all:
                self.adopt(tensor.detach())
        with self:
            yield

    def results(self, tensors: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """The twins of a pass's outputs and gradients."""
        if self.obstacle is not None:
            raise NotImplementedError(self.obstacle)
        filled = [own for own in tensors if own is not None and own.numel()]
        if not any(getattr(self.all.get(own.untyped_storage()), "exact", None) is not None for own in filled):
            raise NotImplementedError("its steps cannot be seen")
        self.rounded = self.rounded or [None if own is None else own.detach().clone() for own in tensors]
        return [self.exact(None if own is None else own.detach()) for own in tensors]
