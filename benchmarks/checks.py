"""`compare` and `check` beside what people use in their place."""

import contextlib
import ctypes
import itertools
import math
import multiprocessing
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import best_times, heading, milliseconds, name_of, row

import lastbit

Function = Callable[..., torch.Tensor]
Inputs = tuple[torch.Tensor, ...]


def assert_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float = 0.05) -> None:
    """With tolerances that pass, since a failure costs it more."""
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def read_both(actual: torch.Tensor, expected: torch.Tensor) -> object:
    """The fastest way that PyTorch has to touch every byte."""
    return [tensor.view(torch.float32).sum() for tensor in (actual, expected)]


def compare(rounds: int) -> None:
    heading("2^26 elements", "`compare`", "Over a plain read", "Faster than `assert_close`")
    for dtype, infinite in itertools.product((torch.float16, torch.bfloat16, torch.float32), (False, True)):
        expected = torch.randn(1 << 26)
        actual = (expected * (1 + 1e-3 * torch.randn_like(expected))).to(dtype)
        expected = expected.to(dtype)
        if infinite:
            actual[::7] = expected[::7] = math.inf
        runs = [partial(run, actual, expected) for run in (lastbit.compare, read_both, assert_close)]
        ours, read, theirs = best_times(runs, rounds)
        name = name_of(dtype) + ", every seventh infinite" * infinite
        row(name, milliseconds(ours), f"{ours / read:.1f}", f"{theirs / ours:.0f}")


def cases(batch: int = 16) -> Iterator[tuple[str, Function, Inputs]]:
    def normal(dtype: torch.dtype, *shapes: tuple[int, ...]) -> Inputs:
        return tuple(torch.randn(shape).to(dtype) for shape in shapes)

    half, image, rows = torch.float16, (batch, 256, 56, 56), (784 * batch, 1024)
    yield "GroupNorm, float16", lambda x, w, b: F.group_norm(x, 32, w, b), normal(half, image, (256,), (256,))
    yield "LayerNorm, float16", lambda x, w, b: F.layer_norm(x, (1024,), w, b), normal(half, rows, (1024,), (1024,))
    yield "softmax, float16", lambda x: x.softmax(-1), normal(half, rows)
    yield "GELU, float16", F.gelu, normal(half, rows)
    # Without instructions for it, PyTorch takes many minutes over a bfloat16 product of this size.
    has_bfloat16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    for dtype in (torch.bfloat16, torch.float32) if has_bfloat16 else (torch.float32,):
        yield f"matmul, {name_of(dtype)}", torch.matmul, normal(dtype, (128 * batch, 2048), (2048, 2048))
        convolution = partial(F.conv2d, padding=1)
        yield f"convolution, {name_of(dtype)}", convolution, normal(dtype, (2 * batch, 64, 56, 56), (64, 64, 3, 3))


def usual_check(function: Function, inputs: Inputs) -> None:
    actual = function(*inputs)
    with contextlib.suppress(AssertionError):
        assert_close(actual, function(*(x.double() for x in inputs)).to(actual.dtype))


def our_check(function: Function, inputs: Inputs) -> None:
    lastbit.assert_accurate(function, function, inputs)


def check(rounds: int) -> None:
    heading("Case", "`check`", "By hand", "Times slower")
    small = ("LayerNorm, float16, 16 x 256", lambda x: F.layer_norm(x, (256,)), (torch.randn(16, 256).half(),))
    for name, function, inputs in itertools.chain(cases(), [small]):
        ours, theirs = best_times([partial(run, function, inputs) for run in (our_check, usual_check)], rounds)
        row(name, milliseconds(ours), milliseconds(theirs), f"{ours / theirs:.1f}")


def added_memory(run: Callable[[], object]) -> int:
    """The bytes that a run adds to this process's peak. Linux only."""

    def memory(field: str) -> int:
        return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0]) << 10

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = memory("VmRSS")
    run()
    return memory("VmHWM") - before


def cost(case: int, batch: int) -> tuple[str, float, int]:
    """A case's name, a check's seconds, and the bytes that it adds."""
    our_check(*next(itertools.islice(cases(1), case, None))[1:])
    name, function, inputs = next(itertools.islice(cases(batch), case, None))
    added = added_memory(partial(our_check, function, inputs))
    return name, best_times([partial(our_check, function, inputs)], 3)[0], added


def scaling() -> None:
    heading("Ten times the work", "Time", "Growth", "Added memory", "Growth")
    # A process of its own for each, so that no freed memory of another is reused.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case in range(len(list(cases(1))[:6])):
            (name, short, little), (_, long, much) = (pool.apply(cost, (case, batch)) for batch in (16, 160))
            row(name, milliseconds(long), f"{long / short:.1f}", f"{much >> 20} MiB", f"{much / little:.1f}")
