"""Lets code that is written for `device="cuda"` run on the CPU. Its tensors are ordinary CPU tensors."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch.overrides import TorchFunctionMode

from lastbit._call.patches import patch_methods, patched
from lastbit._triton import gpus

# These would go on to use the CUDA runtime, so they are told the truth.
UNPATCHED_CALLERS = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
CPU = torch.device("cpu")


def is_cuda(place: Any) -> bool:
    return place.type == "cuda" if isinstance(place, torch.device) else isinstance(place, str) and place[:4] == "cuda"


def on_cpu(place: Any) -> Any:
    return CPU if is_cuda(place) or type(place) is int else place


class OnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"], was_cuda = on_cpu(kwargs["device"]), is_cuda(kwargs["device"])
        else:
            was_cuda = False
        kwargs.pop("pin_memory", None)
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.Tensor.to and len(args) > 1 and (was_cuda or on_cpu(args[1]) is CPU):
            args = (args[0], on_cpu(args[1]), *args[2:])
        return func(*args, **kwargs)


class Stream(contextlib.nullcontext[None]):
    """Also stands for an event, and for the context of a device. Everything runs in order, at once."""

    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def done(self, *args: Any, **kwargs: Any) -> Stream:
        return self

    def elapsed_time(self, end: Stream) -> float:
        """So long that a benchmark makes few runs. Emulated launches have no time that means anything."""
        return 1000.0

    synchronize = wait_stream = wait_event = record_event = record = wait = query = done


def for_users(pretended: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def answer(*args: Any, **kwargs: Any) -> Any:
        is_informed = sys._getframe(1).f_code.co_filename.startswith(UNPATCHED_CALLERS)
        return (real if is_informed else pretended)(*args, **kwargs)

    return answer


def constant(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class GeneratorKind(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch._C.Generator)

    def __call__(cls, device: Any = CPU) -> Any:
        return torch._C.Generator(on_cpu(device))


class Generator(metaclass=GeneratorKind):
    pass


def answers() -> dict[str, Callable[..., Any]]:
    """For the functions of `torch.cuda`."""
    memory = gpus.current().gibibytes << 30
    quiet = ("synchronize", "set_device", "empty_cache", "manual_seed_all", "reset_peak_memory_stats", "init")
    zero = ("current_device", "memory_allocated", "max_memory_allocated", "memory_reserved")
    return {
        **dict.fromkeys(quiet, constant(None)),
        **dict.fromkeys(zero, constant(0)),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), Stream),
        "is_available": constant(True),
        "is_bf16_supported": constant(gpus.current().capability >= (8, 0)),
        "is_current_stream_capturing": constant(False),
        "device_count": constant(1),
        "mem_get_info": constant((memory, memory)),
        "manual_seed": torch.manual_seed,
        "get_device_capability": constant(gpus.current().capability),
        "get_device_name": constant(gpus.current().name),
        "get_device_properties": gpus.torch_properties,
    }


def autocast_on_cpu(
    context: Any, usual: Any, /, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    if is_cuda(device_type):
        device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
    usual(context, device_type, dtype, *args, **kwargs)


def register_for_cpu_too(operator: Any, usual: Any, /, device_types: Any, *args: Any) -> Any:
    """A kernel that the operator has for the CPU itself stays."""
    kinds = [device_types] if isinstance(device_types, str) else device_types
    needs_one = kinds and "cuda" in kinds and "cpu" not in (*kinds, *operator._backend_fns)
    return usual(operator, [*kinds, "cpu"] if needs_one else device_types, *args)


@contextlib.contextmanager
def pretending() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, answer in answers().items():
            stack.enter_context(patched(torch.cuda, name, for_users(answer, getattr(torch.cuda, name))))
        for name in ("Stream", "Event", "device"):
            stack.enter_context(patched(torch.cuda, name, Stream))
        is_there = for_users(constant(True), torch._C.TensorBase.is_cuda.__get__)  # type: ignore[attr-defined]
        stack.enter_context(patched(torch.Tensor, "is_cuda", property(is_there)))
        stack.enter_context(patched(torch, "Generator", Generator))
        methods = [(torch.autocast, "__init__", autocast_on_cpu)]
        patch_methods(stack, [*methods, (CustomOpDef, "register_kernel", register_for_cpu_too)])
        stack.enter_context(OnCpu())
        yield
