"""The CPU kernels beside PyTorch's, both allocating their outputs.

A case's share of the copy bandwidth is the time in which a copy into existing memory moves as many bytes as
the kernel must read and write, over the kernel's time.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from timing import best_times, heading, milliseconds, name_of, row

from lastbit import ops

HALVES = (torch.float16, torch.bfloat16)
DTYPES = (*HALVES, torch.float32, torch.float64)
LAYOUTS = {"channels first": torch.contiguous_format, "channels last": torch.channels_last}
BACKWARD_POWERS = (-1, 0.5, 1, 1.5, 2, 2.3, 3, 4, math.inf)
FORWARD_POWERS = (-1, 0.5, 1.5, 2.3, 3)
POOLINGS = (
    ((32, 256, 56, 56), (7, 7)),
    ((32, 256, 28, 28), (5, 9)),
    ((256, 512, 7, 7), (2, 5)),
    ((32, 256, 56, 56), (1, 1)),
    ((16, 3, 512, 512), (224, 224)),
)
GROUP_NORMS = ((32, 256, 56, 56), (8, 256, 28, 28), (64, 512, 7, 7))
# The aim for every case.
MIN_SPEED_UP = 0.9


@dataclass(frozen=True)
class Case:
    kernel: str
    name: str
    bytes_moved: int
    theirs: Callable[[], object]
    ours: Callable[[], object]


def backward_of(result: torch.Tensor, inputs: Sequence[torch.Tensor], grad: torch.Tensor) -> Callable[[], object]:
    return partial(torch.autograd.grad, result, inputs, grad, retain_graph=True)


def p_norm_cases() -> Iterator[Case]:
    for dtype in DTYPES:
        x = torch.randn(4096, 4096).to(dtype)
        leaf, grad = x.detach().requires_grad_(), torch.randn(4096).to(dtype)
        for dim, p in itertools.product((1, 0), (1, 2, math.inf, *FORWARD_POWERS)):
            kernel = "p-norm forward, " + ("other p" if p in FORWARD_POWERS else "p = 1, 2, inf")
            theirs = partial(torch.linalg.vector_norm, x, p, dim)
            yield Case(kernel, f"{name_of(dtype)} p={p} dim={dim}", x.nbytes, theirs, partial(ops.p_norm, x, p, dim))
        for dim, p in itertools.product((1, 0), BACKWARD_POWERS if dtype in HALVES else ()):
            for mode in ("compatible", "default"):
                yield Case(
                    f"p-norm backward, {mode}",
                    f"{name_of(dtype)} p={p} dim={dim}",
                    2 * x.nbytes,
                    backward_of(torch.linalg.vector_norm(leaf, p, dim), [leaf], grad),
                    backward_of(ops.p_norm(leaf, p, dim, compatible=mode == "compatible"), [leaf], grad),
                )


def pooling_cases() -> Iterator[Case]:
    for (shape, size), dtype, layout in itertools.product(POOLINGS, DTYPES, LAYOUTS):
        x = torch.randn(shape).to(dtype, memory_format=LAYOUTS[layout])
        leaf = x.detach().requires_grad_()
        pooled = F.adaptive_avg_pool2d(leaf, size)
        grad, moved = torch.randn_like(pooled), x.nbytes + pooled.nbytes
        for compatible in (False, True) if dtype in HALVES else (False,):
            name = f"{name_of(dtype)} {list(shape)} to {list(size)}" + " compatible" * compatible
            ours = partial(ops.adaptive_avg_pool2d, output_size=size, compatible=compatible)
            theirs = partial(F.adaptive_avg_pool2d, x, size)
            yield Case(f"pooling forward, {layout}", name, moved, theirs, partial(ours, x))
            backwards = (backward_of(result, [leaf], grad) for result in (pooled, ours(leaf)))
            yield Case(f"pooling backward, {layout}", name, moved, *backwards)


def group_norm_cases() -> Iterator[Case]:
    for shape, dtype, layout in itertools.product(GROUP_NORMS, DTYPES, LAYOUTS):
        x = torch.randn(shape).to(dtype, memory_format=LAYOUTS[layout])
        inputs = [x, torch.randn(shape[1]).to(dtype), torch.randn(shape[1]).to(dtype)]
        leaves, grad = [each.detach().requires_grad_() for each in inputs], torch.randn_like(x)
        name, both = f"{name_of(dtype)} {list(shape)}", (F.group_norm, ops.group_norm)
        forwards = (partial(function, x, 32, *inputs[1:]) for function in both)
        yield Case(f"GroupNorm forward, {layout}", name, 2 * x.nbytes, *forwards)
        backwards = (backward_of(function(leaves[0], 32, leaves[1], leaves[2]), leaves, grad) for function in both)
        yield Case(f"GroupNorm backward, {layout}", name, 3 * x.nbytes, *backwards)


def copy_bandwidth() -> float:
    """Bytes read and written per second, by a copy that is too large for the cache."""
    source, target = torch.ones(64 << 20), torch.ones(64 << 20)
    return 2 * source.nbytes / best_times([partial(target.copy_, source)], 20)[0]


def kernels(rounds: int, verbose: bool) -> None:
    bandwidth, results = copy_bandwidth(), defaultdict[str, list[tuple[float, float, str]]](list)
    for case in itertools.chain(p_norm_cases(), pooling_cases(), group_norm_cases()):
        theirs, ours = best_times([case.theirs, case.ours], rounds)
        results[case.kernel].append((theirs / ours, case.bytes_moved / bandwidth / ours, case.name))
        if verbose:
            row(case.kernel, case.name, milliseconds(theirs), milliseconds(ours))
    heading(
        "Kernel",
        "Cases",
        "Speed-up",
        f"Under {MIN_SPEED_UP}",
        "Least",
        "Least in",
        f"Share of {bandwidth / 1e9:.0f} GB/s",
    )
    for kernel, rows in sorted(results.items()):
        ratio, share = (statistics.geometric_mean(column) for column in list(zip(*rows, strict=True))[:2])
        least, _, name = min(rows)
        slow = sum(speed_up < MIN_SPEED_UP for speed_up, _, _ in rows)
        row(kernel, len(rows), f"{ratio:.1f}", slow, f"{least:.2f}", name, f"{share:.0%}")
