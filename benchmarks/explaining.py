"""How well, and how soon, `explain` finds PyTorch's own rounding."""

import itertools
import time

import torch
import torch.nn.functional as F
from timing import heading, name_of, row

import lastbit


def explaining() -> None:
    heading("PyTorch's gradient, from the built-in formula", "Equal bits on fresh inputs", "Search")
    for dtype in (torch.float16, torch.bfloat16):
        x, images = torch.randn(256, 1024).to(dtype), torch.randn(8, 16, 28, 28).to(dtype)
        norms = [(f"p = {p}", torch.linalg.vector_norm, "p_norm", (x, p, 1)) for p in (0.5, 1.5, 2, 2.3, 3)]
        pooling = ("pooling to 5 x 9", F.adaptive_avg_pool2d, "adaptive_avg_pool2d", (images, (5, 9)))
        for name, *call in itertools.chain(norms, [pooling]):
            start = time.perf_counter()
            why = lastbit.explain(*call, grad=True)
            row(f"{name}, {name_of(dtype)}", f"{why.matched:.2%}", f"{time.perf_counter() - start:.1f} s")
