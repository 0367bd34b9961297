"""Emulated launches beside ttsem's, in one process and with all checks of both on.

ttsem needs Python 3.12 and its own Triton: `pip install "ttsem[triton]"` beside lastbit.
Without it, lastbit is timed alone.
"""

import importlib.util
import math
import statistics
import time

import torch
import triton
import triton.language as tl
from timing import heading, milliseconds, row

import lastbit


@triton.jit
def add_kernel(X, Y, Out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < count
    tl.store(Out + at, tl.load(X + at, mask=live) + tl.load(Y + at, mask=live), mask=live)


@triton.jit
def softmax_kernel(X, Y, width, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    at, live = tl.program_id(0) * width + lanes, lanes < width
    x = tl.load(X + at, mask=live, other=float("-inf")).to(tl.float32)
    e = tl.exp(x - tl.max(x))
    tl.store(Y + at, e / tl.sum(e), mask=live)


@triton.jit
def matmul_kernel(A, B, C, N, K, BLOCK: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, BK):
        terms = start + tl.arange(0, BK)
        total = tl.dot(tl.load(A + rows * K + terms[None, :]), tl.load(B + terms[:, None] * N + columns), total)
    tl.store(C + rows * N + columns, total)


@triton.jit
def attention_kernel(Q, K, V, Out, scale, length, D: tl.constexpr, BLOCK: tl.constexpr):
    head = tl.program_id(1) * length * D
    tile = head + tl.arange(0, BLOCK)[:, None] * D + tl.arange(0, D)[None, :]
    own = tile + tl.program_id(0) * BLOCK * D
    q = tl.load(Q + own)
    top, total = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    out = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, length, BLOCK):
        scores = tl.dot(q, tl.trans(tl.load(K + tile + start * D))) * scale
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        out = tl.dot(weights.to(q.dtype), tl.load(V + tile + start * D), out * shrink[:, None])
        top = new_top
    tl.store(Out + own, out / total[:, None])


def cases(device="cpu"):
    """Each has a name, a launch that fills an output, that output, and the true result."""
    generator = torch.Generator().manual_seed(0)

    def randn(*shape):
        return torch.randn(shape, generator=generator).to(device)

    x, y, out = (randn(1 << 20) for _ in range(3))
    yield "Add, 2^20 float32", lambda: add_kernel[(1024,)](x, y, out, len(x), BLOCK=1024), out, x + y
    z, p = (randn(1024, 1000).bfloat16() for _ in range(2))
    yield "Softmax, 1024 x 1000", lambda: softmax_kernel[(1024,)](z, p, 1000, BLOCK=1024), p, z.float().softmax(-1)
    a, b, c = (randn(512, 512).bfloat16() for _ in range(3))
    yield "Matmul, 512^3", lambda: matmul_kernel[(8, 8)](a, b, c, 512, 512, BLOCK=64, BK=32), c, a.float() @ b.float()
    q, k, v, o = (randn(4, 512, 64).bfloat16() for _ in range(4))
    truth = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())
    yield "Attention, 4 x 512 x 64", lambda: attention_kernel[(8, 4)](q, k, v, o, 0.125, 512, D=64, BLOCK=64), o, truth


def seconds(context, launch, out, truth):
    """The best of three, after a launch that compiles. It is processor time, so other threads count."""
    times = []
    with context:
        for _ in range(4):
            out.zero_()
            start = time.process_time()
            launch()
            times.append(time.process_time() - start)
    torch.testing.assert_close(out.float(), truth, rtol=0.02, atol=0.02)
    return min(times[1:])


def main():
    has_peer, ratios = importlib.util.find_spec("ttsem") is not None, []
    heading("Launch", "lastbit", "ttsem", "Ratio")
    for name, *case in cases():
        ours, theirs = seconds(lastbit.emulate("h100"), *case), math.nan
        if has_peer:
            theirs = seconds(importlib.import_module("ttsem.sanitize").session(), *case)
        ratios.append(theirs / ours)
        row(name, milliseconds(ours), milliseconds(theirs), f"{ratios[-1]:.0f}")
    row("Geometric mean", "", "", f"{statistics.geometric_mean(ratios) if has_peer else math.nan:.0f}")


if __name__ == "__main__":
    main()
