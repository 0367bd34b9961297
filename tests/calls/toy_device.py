"""A PyTorch device, `toy`, with the habits of real accelerators that a CPU hides.

It has no float64, packs a slice when it copies, refuses to mix with CPU tensors, hands out memory that looks
plausible, and has a current device and work that is not finished until it is synchronised.
"""

import contextlib
from types import SimpleNamespace

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend
from toy_operators import FUSED

aten = torch.ops.aten
STATE = SimpleNamespace(current=0, pending=[], operators=[])


class Backend(_DummyBackendModule):
    def synchronize(self, device=None):
        while STATE.pending:
            STATE.pending.pop(0)()

    @contextlib.contextmanager
    def device(self, device):
        earlier, STATE.current = STATE.current, device.index or 0
        try:
            yield
        finally:
            STATE.current = earlier


_setup_privateuseone_for_python_backend("toy", Backend())


class ToyTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, device):
        if host.dtype == torch.float64:
            raise TypeError("toy has no float64")
        place = torch.device("toy", torch.device(device).index or 0)
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            strides=host.stride(),
            storage_offset=host.storage_offset(),
            dtype=host.dtype,
            device=place,
            storage_size=host.untyped_storage().nbytes(),
        )
        tensor.host = host
        return tensor

    def __repr__(self):
        return f"toy {self.host}"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        STATE.operators.append(op)
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if op is not aten.copy_.default and any(x.is_cpu and x.ndim and x.is_floating_point() for x in tensors):
            raise RuntimeError(f"{op} expected all tensors to be on the same device")
        target = torch.device(kwargs.get("device") or next(x.device for x in tensors if isinstance(x, cls)))
        host_args, host_kwargs = pytree.tree_map_only(cls, lambda x: x.host, (args, kwargs))
        result = FUSED.get(op, op)(*host_args, **{**host_kwargs, **({"device": "cpu"} if "device" in kwargs else {})})
        if op is aten.copy_.default:
            return args[0]
        if target.type == "cpu":
            return result.contiguous()
        wrapped = pytree.tree_map_only(torch.Tensor, lambda x: cls(x, target), result)
        return return_and_correct_aliasing(op, args, kwargs, wrapped)


def allocator(op):
    def allocate(*args, device, **kwargs):
        # Zeros stand for memory that last held something plausible.
        return ToyTensor(op(*args, **kwargs, device="cpu").zero_(), device)

    return allocate


LIBRARY = torch.library.Library("aten", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default):
    LIBRARY.impl(factory, allocator(factory), "PrivateUse1")
# With a kernel of its own, as on CUDA, it is not taken apart before it reaches the device.
LIBRARY.impl(aten._fused_rms_norm.default, FUSED[aten._fused_rms_norm.default], "PrivateUse1")
