"""Whether a row's results in two batches differ by rounding, or by more."""

from __future__ import annotations

import contextlib
import math

import torch

from lastbit._call import limits
from lastbit._call.arguments import Arguments
from lastbit._call.judging import judged
from lastbit._call.problem import prepare
from lastbit._invariance.batches import Batched, Rows, chosen, scaled

# In units of what one rounding of its inputs does to a result: up to the first a change is rounding, and past the
# second it is not. Between them the judge is asked, for at most this many seconds.
HARMLESS, BEYOND, SECONDS = 2, 16, 5
# The same two limits are never below these shares of the norm, for a long sum in float32 and for TF32.
MIN_HARMLESS, MIN_BEYOND = 2.0**-17, 2.0**-9
NUDGES = 6
# Where a call cannot be made on other inputs, a change past both this share and so many roundings is no rounding.
MIN_UNNUDGED, ROUNDINGS = 2.0**-12, 16


def change(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """For each row, the norm of the difference over that of `second`. For integers, the share that differs."""
    if first.shape != second.shape:
        return torch.full((len(first),), math.inf)
    first, second = (x.reshape(len(x), -1) for x in (first, second))
    if not second.is_floating_point():
        return (first != second).double().mean(1).cpu()
    first, second = first.double(), second.double()
    agree = (first == second) | (first.isnan() & second.isnan())
    error = (first - second).masked_fill(agree, 0).norm(dim=1).nan_to_num(math.inf, math.inf)
    size = second.nan_to_num(0, 0, 0).masked_fill(agree & (second < -1e4), 0).norm(dim=1)
    return torch.where(error > 0, error / size, 0).nan_to_num(math.inf, math.inf).cpu()


def changes(first: Rows, second: Rows) -> torch.Tensor:
    return torch.stack([change(x, second[name]) for name, x in first.items()]).amax(0)


def step_of(*rows: Rows) -> float:
    """The coarsest rounding among some tensors."""
    steps = (
        torch.finfo(x.dtype).eps for own in rows for x in own.values() if x.is_floating_point() and x.element_size() > 1
    )
    return max(steps, default=torch.finfo(torch.float32).eps)


def is_leak(batched: Batched, batch: Rows, place: int, alone: int) -> tuple[bool, float]:
    """For the row at one place of a batch, against a batch of `alone` copies of it. Also the size of its change."""
    row, generator = chosen(batch, torch.tensor([place])), torch.Generator().manual_seed(0)

    def by_itself(own: Rows) -> Rows | None:
        results = batched(chosen(own, torch.zeros(alone, dtype=torch.long)))
        return results and chosen(results, slice(1))

    usual, results = by_itself(row), batched(batch)
    if usual is None or results is None:
        return False, 0.0
    size = float(changes(chosen(results, slice(place, place + 1)), usual))
    noise = step = step_of(row, usual)
    for _ in range(NUDGES if size > max(HARMLESS * step, MIN_HARMLESS) else 0):
        factors = {
            name: 1 + step * torch.randn(row[name].shape, generator=generator).double() for name in batched.floats
        }
        if (nudged := by_itself(row | {name: scaled(row[name], x) for name, x in factors.items()})) is not None:
            noise = max(noise, float(changes(nudged, usual)))
    if size <= max(HARMLESS * noise, MIN_HARMLESS) or size > max(BEYOND * noise, MIN_BEYOND):
        return size > max(BEYOND * noise, MIN_BEYOND), size
    return is_judged_wrong(batched, batch, place, alone), size


def is_judged_wrong(batched: Batched, batch: Rows, place: int, alone: int) -> bool:
    """The function on the row alone is the reference, and the function in the batch is the kernel."""

    def results(rows: Rows, nth: int) -> list[torch.Tensor]:
        outputs = batched(rows)
        if outputs is None:
            raise ValueError("it refuses these rows")
        return [y[nth] for y in outputs.values()]

    def reference(*row: torch.Tensor) -> list[torch.Tensor]:
        return results({name: x.expand(alone, *x.shape) for name, x in zip(batch, row, strict=True)}, 0)

    def kernel(*row: torch.Tensor) -> list[torch.Tensor]:
        rows = {name: batch[name].to(x.dtype, copy=True) for name, x in zip(batch, row, strict=True)}
        for x, own in zip(rows.values(), row, strict=True):
            x[place] = own
        return results(rows, place)

    with contextlib.suppress(Exception, limits.OutOfTime), limits.limited(SECONDS, None):
        arguments = Arguments(tuple(x[place].clone() for x in batch.values()), {})
        problem, runner = prepare(kernel, reference, arguments, False, None, effects=False)
        problem, runner, first = problem.first_run(runner)
        return judged(problem, first, runner, False).verdict == "wrong"
    return False


def token_change(now: torch.Tensor, usual: torch.Tensor) -> float:
    """The largest change of a vector along the last axis, over its norm or the typical one."""
    now, usual = (torch.atleast_2d(x).flatten(0, -2) for x in (now, usual))
    sizes = usual.double().nan_to_num(0, 0, 0).norm(dim=1).cpu()
    return float(
        (change(now, usual) * (sizes / sizes.clamp(min=sizes.median())).nan_to_num(1)).nan_to_num(math.inf).max()
    )


def is_beyond_rounding(size: float, step: float) -> bool:
    return size > max(MIN_UNNUDGED, ROUNDINGS * step)
