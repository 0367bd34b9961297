"""Times the CPU kernels beside PyTorch's, on the same number of threads, both allocating their outputs.

    python benchmarks/kernels.py [--family NAME] [--only WORDS] [--threads 2] [--rounds 3] [--verbose]

A case's time is the least of its runs. Its share of the copy bandwidth is the time in which a copy into
existing memory moves as many bytes as the kernel must read and write, over the kernel's time.
"""

from __future__ import annotations

import argparse
import itertools
import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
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


@dataclass(frozen=True)
class Case:
    kernel: str
    name: str
    bytes_moved: int
    theirs: Callable[[], object]
    ours: Callable[[], object]


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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


FAMILIES = {"p-norm": p_norm_cases, "pooling": pooling_cases, "GroupNorm": group_norm_cases}


def best_times(runs: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The runs take turns, so that a busy moment on the machine does not fall on one of them alone."""
    best = [math.inf] * len(runs)
    for _, (index, run) in itertools.product(range(rounds), enumerate(runs)):
        # The other library's idle threads spin for some milliseconds, on the cores that this one needs.
        time.sleep(0.02)
        deadline = time.perf_counter() + 0.03
        while (start := time.perf_counter()) < deadline:
            run()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def copy_bandwidth() -> float:
    """Bytes read and written per second, by a copy that is too large for the cache."""
    source, target = torch.ones(64 << 20), torch.ones(64 << 20)
    return 2 * source.nbytes / best_times([partial(target.copy_, source)], 20)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--family", choices=FAMILIES, help="time one operator")
    parser.add_argument("--only", default="", help="time the cases whose kernel and name contain all these words")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--verbose", action="store_true", help="print every case")
    arguments = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(arguments.threads)
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    bandwidth = copy_bandwidth()
    print(f"PyTorch {torch.__version__}, {arguments.threads} threads, copy bandwidth {bandwidth / 1e9:.0f} GB/s\n")
    results: dict[str, list[tuple[float, float, str]]] = defaultdict(list)
    for family in [arguments.family] if arguments.family else FAMILIES:
        for case in FAMILIES[family]():
            label = f"{case.kernel}: {case.name}"
            if all(word in label for word in arguments.only.split()):
                theirs, ours = best_times([case.theirs, case.ours], arguments.rounds)
                ratio, share = theirs / ours, case.bytes_moved / bandwidth / ours
                results[case.kernel].append((ratio, share, case.name))
                if arguments.verbose:
                    print(f"{label:92} {theirs * 1e3:7.2f} ms {ours * 1e3:7.2f} ms {ratio:5.1f}x {share:5.0%}")

    print("\n| Kernel | Cases | Speed-up | Least | Least in | Copy bandwidth |\n|---|---|---|---|---|---|")
    for kernel, rows in sorted(results.items()):
        ratio, share = (statistics.geometric_mean(column) for column in list(zip(*rows, strict=True))[:2])
        least, _, name = min(rows)
        print(f"| {kernel} | {len(rows)} | {ratio:.1f} | {least:.1f} | {name} | {share:.0%} |")


if __name__ == "__main__":
    main()
