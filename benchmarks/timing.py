"""Timing beside a peer, in the same run and on the same threads."""

import itertools
import math
import time
from collections.abc import Callable, Sequence

import torch


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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


def heading(*columns: str) -> None:
    print()
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.{2 if seconds < 0.01 else 0}f} ms"
