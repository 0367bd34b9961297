"""`check` on kernels that round inside, as most real 16-bit ones do. They are run again and probed."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from checks import added_memory, assert_close
from timing import best_times, heading, milliseconds, row

import lastbit

Tensor = torch.Tensor
Function = Callable[..., Tensor]


def normalised(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return normalised(x) * weight


def llama_rms_norm(x: Tensor, weight: Tensor, shift: int = 0) -> Tensor:
    return normalised(x.float()).type_as(x) * weight.roll(shift)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.softmax(q @ k.mT * q.shape[-1] ** -0.5, -1) @ v


def rounding_attention(q: Tensor, k: Tensor, v: Tensor, first_query: int | None = None) -> Tensor:
    """Rounds its weights before the second product, as flash attention does. With `first_query` it is causal."""
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    if first_query is not None:
        scores += torch.full(scores.shape[-2:], -torch.inf).triu(first_query + 1)
    weights = torch.exp(scores - scores.detach().amax(-1, keepdim=True))
    return (weights.type_as(q).float() @ v.float() / weights.sum(-1, keepdim=True)).type_as(q)


ROWS, HEADS = [(2048, 4096), (4096,)], [(4, 1024, 64)] * 3
CASES: dict[str, tuple[Function, Function, list[tuple[int, ...]], bool]] = {
    "RMSNorm, 2048 x 4096": (llama_rms_norm, rms_norm, ROWS, False),
    "RMSNorm with gradients, 1024 x 4096": (llama_rms_norm, rms_norm, [(1024, 4096), (4096,)], True),
    "RMSNorm with a bug, 2048 x 4096": (partial(llama_rms_norm, shift=1), rms_norm, ROWS, False),
    "SwiGLU, 2048 x 4096": (gated, gated, [(2048, 4096)] * 2, False),
    "Attention, 4 x 1024 x 64": (rounding_attention, attention, HEADS, False),
    "Attention with gradients, 2 x 512 x 64": (rounding_attention, attention, [(2, 512, 64)] * 3, True),
}


def usual_check(kernel: Function, reference: Function, inputs: tuple[Tensor, ...], grad: bool) -> None:
    sides = []
    for function, dtype in ((kernel, inputs[0].dtype), (reference, torch.float64)):
        leaves = [x.to(dtype).detach().requires_grad_(grad) for x in inputs]
        output = function(*leaves)
        sides.append([output, *(torch.autograd.grad(output.sum(), leaves) if grad else ())])
    for actual, truth in zip(*sides, strict=True):
        assert_close(actual, truth.to(actual.dtype), tolerance=1e3)


def rounded(rounds: int) -> None:
    heading("Case, in bfloat16", "Verdict", "`check`", "By hand", "Times slower")
    ratios = []
    for name, (kernel, reference, shapes, grad) in CASES.items():
        inputs = tuple(torch.randn(shape).bfloat16() for shape in shapes)
        runs = [partial(run, kernel, reference, inputs, grad) for run in (lastbit.check, usual_check)]
        verdict, (ours, theirs) = runs[0]().verdict, best_times(runs, min(rounds, 3))
        ratios.append(ours / theirs)
        row(name, f"`{verdict}`", milliseconds(ours), milliseconds(theirs), f"{ratios[-1]:.0f}")
    row("Geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.0f}")


def long_attention() -> None:
    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ends = range(256, q.shape[-2] + 1, 256)
        parts = [rounding_attention(q[:, :, n - 256 : n], k[:, :, :n], v[:, :, :n], n - 256) for n in ends]
        return torch.cat(parts, -2)

    inputs, results = tuple(torch.randn(3, 1, 8, 8192, 128).bfloat16()), []
    reference = partial(F.scaled_dot_product_attention, is_causal=True)
    own, start = added_memory(partial(kernel, *inputs)), time.perf_counter()
    added = added_memory(lambda: results.append(lastbit.check(kernel, reference, inputs)))
    heading("Causal attention", "Verdict", "Time", "Memory beyond the kernel's own")
    cells = f"`{results[0].verdict}`", f"{time.perf_counter() - start:.0f} s", f"{(added - own) / 2**30:.2f} GiB"
    row("8 heads of 128, 8,192 tokens, bfloat16", *cells)
