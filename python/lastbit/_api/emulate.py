"""`emulate`. It imports PyTorch and Triton when it is called."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator

from lastbit._call.patches import patched
from lastbit._triton import OLDEST_TRITON, can_emulate, launching_on_cpu
from lastbit._triton.state import DEFAULT_GPU, STATE


@contextlib.contextmanager
def emulate(gpu: str = DEFAULT_GPU) -> Iterator[None]:
    """Runs the block's Triton kernels on the CPU, with the number formats and the matrix unit of `gpu`.

    Code that asks for `device="cuda"` gets CPU tensors, and `torch.cuda` describes that GPU. A launch that goes outside
    a tensor, races or can never end raises `KernelFault`. Memory from `torch.empty` holds NaN.

    Args:
        gpu: "h100", "h200", "b200", "a100", "a2", "ada", "l40s", "v100", "mi200" or "mi300".
    """
    known = importlib.import_module("lastbit._triton.gpus").GPUS
    if not isinstance(gpu, str) or gpu.lower() not in known:
        raise ValueError(f"{gpu!r} is no known GPU: use {', '.join(known)}")
    if not can_emulate():
        raise ImportError("emulation needs Triton {}.{} or later".format(*OLDEST_TRITON))
    cuda = importlib.import_module("lastbit._triton.cuda")
    poison = importlib.import_module("lastbit._adapters.torch_poison")
    with patched(STATE, "gpu", gpu.lower()), launching_on_cpu(is_asked_for=True), cuda.pretending(), poison.poisoning():
        yield
