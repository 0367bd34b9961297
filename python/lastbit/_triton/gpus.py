"""What libraries ask of a GPU before they launch a kernel, and a driver for Triton that answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from triton.backends.compiler import GPUTarget

from lastbit._triton.state import STATE


class Gpu(NamedTuple):
    name: str
    # NVIDIA's compute capability, or AMD's name of the architecture.
    architecture: int | str
    multiprocessors: int
    shared_kibibytes: int
    gibibytes: int

    @property
    def target(self) -> GPUTarget:
        return GPUTarget("cuda", self.architecture, 32) if self.is_nvidia else GPUTarget("hip", self.architecture, 64)

    @property
    def is_nvidia(self) -> bool:
        return isinstance(self.architecture, int)

    @property
    def capability(self) -> tuple[int, int]:
        return divmod(self.architecture, 10) if isinstance(self.architecture, int) else (9, 0)


GPUS = {
    "v100": Gpu("Tesla V100", 70, 80, 96, 32),
    "a100": Gpu("NVIDIA A100", 80, 108, 163, 80),
    "a2": Gpu("NVIDIA A2", 86, 10, 99, 16),
    "ada": Gpu("NVIDIA GeForce RTX 4090", 89, 128, 99, 24),
    "l40s": Gpu("NVIDIA L40S", 89, 142, 99, 48),
    "h100": Gpu("NVIDIA H100", 90, 132, 227, 80),
    "h200": Gpu("NVIDIA H200", 90, 132, 227, 141),
    "b200": Gpu("NVIDIA B200", 100, 148, 227, 180),
    "mi200": Gpu("AMD Instinct MI250X", "gfx90a", 110, 64, 64),
    "mi300": Gpu("AMD Instinct MI300X", "gfx942", 304, 64, 192),
}
REGISTERS = 1 << 16


def current() -> Gpu:
    return GPUS[STATE.gpu]


def triton_properties(device: int = 0) -> dict[str, int]:
    gpu = current()
    sizes = {"max_shared_mem": gpu.shared_kibibytes << 10, "max_num_regs": REGISTERS}
    return {**sizes, "multiprocessor_count": gpu.multiprocessors, "warpSize": gpu.target.warp_size}


def torch_properties(device: Any = None) -> SimpleNamespace:
    gpu, shared = current(), current().shared_kibibytes << 10
    return SimpleNamespace(
        name=gpu.name,
        gcnArchName=gpu.name if gpu.is_nvidia else gpu.architecture,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        multi_processor_count=gpu.multiprocessors,
        total_memory=gpu.gibibytes << 30,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=shared,
        shared_memory_per_multiprocessor=shared,
        regs_per_multiprocessor=REGISTERS,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        warp_size=gpu.target.warp_size,
        L2_cache_size=32 << 20,
    )


def untimed(call: Callable[[], Any], *, quantiles: Sequence[float] | None = None, **_: Any) -> Any:
    """Emulated launches have no time that means anything."""
    call()
    return [1.0] * len(quantiles) if quantiles else 1.0


DRIVER = SimpleNamespace(
    utils=SimpleNamespace(get_device_properties=triton_properties),
    get_current_target=lambda: current().target,
    get_current_device=lambda: 0,
    set_current_device=lambda device: None,
    get_current_stream=lambda device=None: 0,
    get_device_capability=lambda device=None: current().capability,
    get_active_torch_device=lambda: torch.device("cpu"),
    get_device_interface=lambda: torch.cuda,
    get_benchmarker=lambda: untimed,
    get_empty_cache_for_benchmark=lambda: None,
    clear_cache=lambda cache: None,
)
