"""The parts of `scripts/gpu`. Each yields named checks, which return a status and a result."""

from __future__ import annotations

import importlib.util
import itertools
import json
import math
import os
import platform
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import lastbit
from lastbit import ops

ROOT = Path(__file__).resolve().parents[1]
HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
HALVES = (torch.float16, torch.bfloat16)

Outcome = tuple[str, str]
Checks = Iterator[tuple[str, Callable[[], Outcome]]]
Function = Callable[..., Any]


def randn(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape).to(DEVICE, dtype)


def judged(
    kernel: Function, reference: Function | str, *inputs: Any, expected: str = "passed", **options: Any
) -> Outcome:
    """`expected` is "passed", a verdict, or a kind of finding; several are joined by " or "."""
    result = lastbit.check(kernel, reference, inputs, **options)
    seen = {result.verdict, *(finding.kind for finding in result.findings), "passed" if result.passed else "failed"}
    if seen.intersection(expected.split(" or ")) and result.basis == "formula":
        return "ok", ", ".join(dict.fromkeys([result.verdict, *(finding.kind for finding in result.findings)]))
    return "FAILED", f"expected {expected}, on a formula: {result}"


def machine() -> Checks:
    name = torch.cuda.get_device_name() if HAS_GPU else "no GPU: everything below ran on the CPU"
    yield "device", lambda: ("ok", name)
    versions = f"lastbit {lastbit.__version__}, PyTorch {torch.__version__}, Python {platform.python_version()}"
    yield "versions", lambda: ("ok", f"{versions}, CUDA {torch.version.cuda}")
    capability = int("".join(map(str, torch.cuda.get_device_capability()))) if HAS_GPU else 90
    yield f"NVRTC for sm_{capability}", lambda: ("ok", f"{len(ops.cuda.compile('float16', capability))} bytes")


def calls() -> Checks:
    x = randn(torch.float16, 256, 1024)[1:, 256:768]

    def without_last_row(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        torch.tanh(x[:-1], out=out[:-1])
        return out

    def as_if_packed(x: torch.Tensor) -> torch.Tensor:
        return x.as_strided(x.shape, (x.shape[1], 1)).tanh()

    def on_a_side_stream(x: torch.Tensor) -> torch.Tensor:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1 << 26)
            return x.tanh()

    def store(cache: torch.Tensor, new: torch.Tensor, slots: torch.Tensor) -> None:
        cache[slots] = new

    def pooled(x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        return torch.stack([part.float().mean(0) for part in x.split(lengths.tolist())])

    yield "a slice, with gradients", partial(judged, torch.tanh, torch.tanh, x, grad=True)
    yield "a kernel that ignores strides", partial(judged, as_if_packed, torch.tanh, x, grad=True, expected="strides")
    yield "a row that is never written", partial(judged, without_last_row, torch.tanh, x, expected="wrong")
    yield "an input used as scratch", partial(judged, torch.tanh_, torch.tanh, x, expected="changes_input")
    yield "aliased arguments", partial(judged, lambda a, b: a.neg_() * b, lambda a, b: -a * b, x, x, expected="wrong")
    cache = (torch.zeros_like(x), x[:2].clone(), torch.tensor([9, 3], device=DEVICE))
    yield "a cache write", partial(judged, lambda cache, new, slots: cache.index_copy_(0, slots, new), store, *cache)
    yield "lengths on the CPU", partial(judged, pooled, pooled, x, torch.tensor([200, 55]))
    for kind in (torch.nn.LSTMCell, torch.nn.GRUCell):
        # As a closure, its weights keep the reference on the device.
        cell = kind(32, 16).to(DEVICE).forward
        yield (
            f"{kind.__name__}, traced on the device",
            partial(judged, cell, cell, randn(torch.float32, 8, 32), grad=True),
        )
    if HAS_GPU:
        yield "a side stream", partial(judged, on_a_side_stream, torch.tanh, x)


def attention(backend: SDPBackend, causal: bool) -> Function:
    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    return attend


def libraries() -> Checks:
    size = 512 if HAS_GPU else 48
    for dtype in (*HALVES, torch.float32):
        factors = (randn(dtype, size, 4 * size), randn(dtype, 4 * size, size))
        yield f"matmul, {dtype}", partial(judged, torch.matmul, torch.matmul, *factors, grad=True)
        image, weight = randn(dtype, 4, size // 16, 14, 14), randn(dtype, 16, size // 16, 3, 3)
        # On a CPU that oneDNN has no 16-bit code for, PyTorch adds up the input's gradient in 16 bits.
        expected = "passed or narrow_accumulator" if dtype in HALVES and not HAS_GPU else "passed"
        yield f"convolution, {dtype}", partial(judged, F.conv2d, F.conv2d, image, weight, grad=True, expected=expected)
    backends = [SDPBackend.FLASH_ATTENTION, *([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION] * HAS_GPU)]
    for backend, (dtype, causal) in itertools.product(backends, zip(HALVES, (False, True), strict=True)):
        heads = [randn(dtype, 1, 2, size // 2, 64) for _ in range(3)]
        pair = (attention(backend, causal), attention(SDPBackend.MATH, causal))
        yield f"{backend.name}, {dtype}, causal={causal}", partial(judged, *pair, *heads, grad=True)


def on_the_device(kernel: Function, reference: Function, *inputs: Any, passes: bool = True, **options: Any) -> Outcome:
    start = time.perf_counter()
    result = lastbit.check(kernel, reference, inputs, **options)
    seconds, refusals = time.perf_counter() - start, [why for why in result.skipped if why.startswith("device")]
    is_ok = result.passed == passes and result.verdict != "undecided" and "device" in result.steps and not refusals
    return "ok" if is_ok else "FAILED", "; ".join([f"{result.verdict} in {seconds:.2f} s", *refusals])


def executors() -> Checks:
    if not HAS_GPU:
        os.environ["LASTBIT_EXECUTOR"] = "torch"
    size = 8192 if HAS_GPU else 64
    factors = [randn(torch.bfloat16, size // 2, size // 2) for _ in range(2)]
    yield "matmul, with gradients", partial(on_the_device, torch.matmul, torch.matmul, *factors, grad=True)
    flash, plain = attention(SDPBackend.FLASH_ATTENTION, True), attention(SDPBackend.MATH, True)
    heads = [randn(torch.bfloat16, 1, 8, size, 64) for _ in range(3)]
    yield f"causal attention, 8 heads of {size} tokens", partial(on_the_device, flash, plain, *heads)
    heads = [x[:, :, : size // 4].contiguous() for x in heads]
    yield f"the same on {size // 4} tokens, with gradients", partial(on_the_device, flash, plain, *heads, grad=True)
    unmasked = attention(SDPBackend.FLASH_ATTENTION, False)
    yield "the same without its mask", partial(on_the_device, unmasked, plain, *heads, passes=False)


def triton() -> Checks:
    if importlib.util.find_spec("triton") is None:
        yield "softmax", lambda: ("not run", "this PyTorch comes without Triton")
        return
    softmax, x = runpy.run_path(str(ROOT / "examples/triton/softmax.py"))["softmax"], randn(torch.float16, 16, 1023)
    reference = partial(torch.softmax, dim=-1)
    yield "softmax", partial(judged, softmax, reference, x)
    yield (
        "softmax with a lane padded by zero",
        partial(judged, partial(softmax, padding=0.0), reference, x, expected="wrong"),
    )
    if HAS_GPU:
        yield from emulated_bits()


def emulated_bits() -> Checks:
    """The benchmark's launches on the GPU, and emulated for it."""
    sys.path.append(str(ROOT / "benchmarks"))
    cases, gpu = importlib.import_module("emulation").cases, torch.cuda.get_device_capability()
    name = {(8, 0): "a100", (8, 6): "a2", (8, 9): "ada", (10, 0): "b200"}.get(gpu, "h100")

    def share(real: Any, emulated: Any) -> Outcome:
        real[1]()
        with lastbit.emulate(name):
            emulated[1]()
        return "ok", f"{lastbit.compare(emulated[2], real[2]).bit_equal_ratio:.2%} of the elements have equal bits"

    for real, emulated in zip(cases("cuda"), cases("cpu"), strict=True):
        yield f"{real[0]}, emulated as {name}", partial(share, real, emulated)


def gradient(function: Function, x: torch.Tensor, upstream: torch.Tensor, *settings: Any) -> torch.Tensor:
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(function(leaf, *settings), leaf, upstream)[0]


def equal_bits(ours: Callable[[], torch.Tensor], theirs: Callable[[], torch.Tensor], least: float = 1.0) -> Outcome:
    share = lastbit.compare(ours(), theirs()).bit_equal_ratio
    return "ok" if share >= least else "FAILED", f"{share:.4%} of the bits are PyTorch's"


def kernels() -> Checks:
    for dtype in (*HALVES, torch.float32):
        x, weight = randn(dtype, 4, 64, 21, 15), randn(dtype, 64)
        for operator, settings in (
            (ops.p_norm, (2.3, 1)),
            (ops.adaptive_avg_pool2d, ((5, 4),)),
            (ops.group_norm, (8, weight)),
        ):
            name = operator.__name__
            yield f"{name}, {dtype}", partial(judged, operator, name, x, *settings, grad=True, expected="sound")
    for dtype in HALVES:
        x, upstream = randn(dtype, 256, 1024), randn(dtype, 256)
        for p in (1, 1.5, 2, 2.3, 3, math.inf):
            ours = partial(ops.p_norm_backward, upstream, x, torch.linalg.vector_norm(x, p, 1), p, 1, compatible=True)
            theirs = partial(gradient, torch.linalg.vector_norm, x, upstream, p, 1)
            # PyTorch's power function is not correctly rounded.
            yield (
                f"compatible p-norm backward, p={p}, {dtype}",
                partial(equal_bits, ours, theirs, 0.999 if p == 2.3 else 1),
            )
        # Windows that do not overlap, since PyTorch adds overlapping ones in any order.
        x, upstream = randn(dtype, 4, 64, 21, 15), randn(dtype, 4, 64, 7, 5)
        pair = partial(ops.adaptive_avg_pool2d, x, (7, 5), True), partial(F.adaptive_avg_pool2d, x, (7, 5))
        yield f"compatible pooling, {dtype}", partial(equal_bits, *pair)
        ours = partial(ops.adaptive_avg_pool2d_backward, upstream, x, True)
        theirs = partial(gradient, F.adaptive_avg_pool2d, x, upstream, (7, 5))
        yield f"compatible pooling backward, {dtype}", partial(equal_bits, ours, theirs)


def milliseconds(call: Callable[[], object]) -> float:
    """The median, after a first call that may compile."""
    times = []
    for _ in range(11):
        start = time.perf_counter()
        call()
        if HAS_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def timed(ours: Function, theirs: Function, x: torch.Tensor, *settings: Any) -> Outcome:
    upstream = torch.randn_like(theirs(x, *settings))
    forward = [milliseconds(partial(function, x, *settings)) for function in (ours, theirs)]
    both = [milliseconds(partial(gradient, function, x, upstream, *settings)) for function in (ours, theirs)]
    return "ok", "forward {:.3g} ms, PyTorch {:.3g}; with backward {:.3g} ms, PyTorch {:.3g}".format(*forward, *both)


def speed() -> Checks:
    for dtype in (torch.bfloat16, torch.float32):
        x = randn(dtype, 32 if HAS_GPU else 1, 256, 56, 56)
        what = f"{dtype} {list(x.shape)}"
        for p in (2, 2.3):
            yield f"p-norm, p={p}, {what}", partial(timed, ops.p_norm, torch.linalg.vector_norm, x.flatten(2), p, 2)
        yield f"pooling to 7x7, {what}", partial(timed, ops.adaptive_avg_pool2d, F.adaptive_avg_pool2d, x, (7, 7))
        yield f"GroupNorm, 32 groups, {what}", partial(timed, ops.group_norm, F.group_norm, x, 32)


def tests() -> Checks:
    def run() -> Outcome:
        missing = [name for name in ("pytest", "ml_dtypes") if importlib.util.find_spec(name) is None]
        if missing or not HAS_GPU:
            return "not run", f"they need {' and '.join(missing) or 'a GPU'}"
        command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "tests/kernels", "-k", "gpu or stream"]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        return "FAILED" if done.returncode else "ok", "; ".join(
            done.stdout.splitlines()[-8 if done.returncode else -1 :]
        )

    yield "tests/kernels", run


def main(part: str, rows: str) -> None:
    torch.manual_seed(0)
    for name, check in globals()[part]():
        try:
            status, result = check()
        except Exception as error:
            status, result = "FAILED", f"{type(error).__name__}: {str(error)[:400]}"
        with open(rows, "a", encoding="utf-8") as file:
            print(json.dumps([status, name, result]), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
