"""Runs the core's programs with PyTorch, on the device that holds the kernel's tensors.

A program is a truth or a budget, written as plain steps. The rules that made it live in Rust.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lastbit._adapters import torch_adapter
from lastbit._call.faults import noticing_faults
from lastbit._native import Tensor

# A program may fill this share of the device's free memory. The rest is for the temporaries of single steps.
SHARE_OF_MEMORY = 0.4
# In bytes, for a device that does not tell.
USUAL_MEMORY = 1 << 30


def first(x: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return x


def bitwise(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda a, b: function(a.long(), b.long()).to(a.dtype)


# The other functions have the name of PyTorch's own.
FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **dict.fromkeys(("doubted", "cast", "accumulated", "settled", "uncertain"), first),
    "max": torch.maximum,
    "min": torch.minimum,
    "where": lambda condition, a, b: torch.where(condition.bool(), a, b),
    "chosen": lambda own, given: torch.where(given < 0, own, given),
    "and": bitwise(torch.bitwise_and),
    "or": bitwise(torch.bitwise_or),
    "xor": bitwise(torch.bitwise_xor),
}
REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "product": torch.prod, "max": torch.amax, "min": torch.amin}
SCANS: dict[str, Any] = {
    "sum": torch.cumsum,
    "product": torch.cumprod,
    "max": lambda x, axis: x.cummax(axis).values,
    "min": lambda x, axis: x.cummin(axis).values,
}


def in_range(index: torch.Tensor, size: int, otherwise: int) -> torch.Tensor:
    """A device asserts on an index that is out of range."""
    index = torch.where(index < 0, index + size, index)
    return torch.where((index >= 0) & (index < size), index, otherwise).long()


def scatter(base: torch.Tensor, index: torch.Tensor, updates: torch.Tensor, add: bool) -> torch.Tensor:
    size = base.shape[1]
    padded = torch.cat([base, base[:, :1]], 1)
    return (padded.scatter_add if add else padded.scatter)(1, in_range(index, size, size), updates)[:, :size]


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Without TF32, autocast and autograd, whatever the caller has set."""
    backends = (torch.backends.cuda, torch.backends.mkldnn)
    settings = [own for backend in backends if hasattr(own := getattr(backend, "matmul", None), "fp32_precision")]
    with contextlib.ExitStack() as stack:
        for own in settings:
            stack.callback(setattr, own, "fp32_precision", own.fp32_precision)  # type: ignore[union-attr]
            own.fp32_precision = "ieee"  # type: ignore[union-attr]
        if not settings:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch.no_grad())
        yield


@dataclass(frozen=True)
class Executor:
    device: str
    has_float64: bool
    memory: int
    is_forced: bool

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64 if self.has_float64 else torch.float32

    def run(self, text: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        program, results = json.loads(text), dict[int, torch.Tensor]()
        number = functools.cache(lambda value: torch.full((), float(value), dtype=self.dtype, device=self.device))

        def read(operand: dict[str, Any]) -> torch.Tensor:
            if "number" in operand:
                return number(operand["number"]).expand(operand["shape"])
            count = torch.Size(operand["shape"]).numel()
            return results[operand["step"]].narrow(0, operand["start"], count).view(operand["shape"])

        running = torch_adapter.running([self.device], as_kernel=False)
        with noticing_faults("in lastbit's own work"), running, full_precision():
            for nth, step in enumerate(program["steps"]):
                result = self.step(step, [read(operand) for operand in step["operands"]], tensors)
                results[nth] = result.reshape(-1)[step["keep"]["start"] : step["keep"]["end"]].contiguous()
                for freed in step["frees"]:
                    del results[freed]
            return [torch_adapter.to_native(read(own).to(self.dtype).contiguous()) for own in program["results"]]

    def step(self, step: dict[str, Any], args: list[torch.Tensor], tensors: Sequence[Tensor]) -> torch.Tensor:
        # Flags stay booleans for as long as only flags or a choice read them.
        function = step.get("function")
        keeps_flags = function in ("min", "max") and all(x.dtype == torch.bool for x in args)
        args = [
            x if keeps_flags or (function == "where" and nth == 0) else x.to(self.dtype) for nth, x in enumerate(args)
        ]
        match step["action"]:
            case "load":
                return torch_adapter.from_native(tensors[step["tensor"]], self.device).to(self.dtype)
            case "copy":
                return args[0]
            case "positions":
                return torch.arange(step["first"], step["first"] + step["len"], device=self.device).to(self.dtype)
            case "map":
                return (FUNCTIONS.get(step["function"]) or getattr(torch, step["function"]))(*args)
            case "round":
                return args[0].to(getattr(torch, step["dtype"])).to(self.dtype)
            case "view":
                view = args[0].as_strided(step["shape"], step["strides"], args[0].storage_offset())
                return view.flip(step["flipped"]) if step["flipped"] else view
            case "splice":
                positions = torch_adapter.from_native(tensors[step["positions"]], self.device)
                return torch.cat(args, 1).index_select(1, positions)
            case "reduce":
                return REDUCTIONS[step["fold"]](args[0], 1)  # type: ignore[no-any-return]
            case "scan":
                return SCANS[step["fold"]](args[0], 1)  # type: ignore[no-any-return]
            case "contract":
                return torch.bmm(*args)
            case "gather":
                return args[0].gather(1, in_range(args[1], args[0].shape[1], 0))
            case _:
                return scatter(args[0], args[1], args[2], step["add"])


@functools.cache
def has_float64(device: str) -> bool:
    """Some devices refuse it, and some compute in float32 under its name."""
    try:
        one = torch.ones((), dtype=torch.float64, device=device)
        return bool((one + 2**-40 - one).cpu() == 2**-40)
    except (TypeError, RuntimeError):
        return False


def executor_on(device: str) -> Executor | None:
    """`LASTBIT_EXECUTOR` may say `interpreter`, or `torch` or `torch-float32` to use PyTorch wherever it can be."""
    choice = os.environ.get("LASTBIT_EXECUTOR", "")
    if choice not in ("", "interpreter", "torch", "torch-float32"):
        raise ValueError(f"LASTBIT_EXECUTOR is {choice!r}; it must be interpreter, torch or torch-float32")
    if choice == "interpreter" or (device == "cpu" and not choice):
        return None
    free = getattr(getattr(torch, torch.device(device).type, None), "mem_get_info", None)
    memory = int(SHARE_OF_MEMORY * free(device)[0]) if free else USUAL_MEMORY
    return Executor(device, choice != "torch-float32" and has_float64(device), memory, is_forced=bool(choice))
