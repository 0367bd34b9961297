"""Scores lastbit and a tuned tolerance on the opaque bfloat16 kernels of `trial_kernels`."""

import inspect
from collections import Counter

import torch
from opacity import only_bfloat16
from timing import heading, row
from torch.utils._pytree import tree_leaves

import lastbit

# A kernel may be this many times as far from float64 as its reference is in bfloat16.
FACTORS = (1.5, 2, 3, 5)


def is_float(value) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def results(function, inputs, case) -> list[torch.Tensor]:
    """The outputs, and the gradients that the case asks for."""
    names = list(inspect.signature(case.reference).parameters)
    wanted = names if case.grad is True else case.grad or ()
    inputs = [
        x.clone().requires_grad_(name in wanted) if is_float(x) else x for name, x in zip(names, inputs, strict=False)
    ]
    outputs = tree_leaves(function(*inputs))
    if case.grad:
        generator = torch.Generator().manual_seed(0)
        seeded = (y * torch.randn(y.shape, generator=generator).bfloat16() for y in outputs if y.requires_grad)
        leaves = [x for x in inputs if is_float(x) and x.requires_grad]
        outputs += torch.autograd.grad(sum(y.sum() for y in seeded), leaves, materialize_grads=True)
    return [y.detach().double().nan_to_num(1e9, 1e9, -1e9) for y in outputs]


def error_ratio(case, inputs) -> float:
    """The kernel's error over the reference's own, by norm or by largest element, in its worst output."""
    wide = [x.double() if is_float(x) else x for x in inputs]
    runs = results(case.kernel, inputs, case), results(case.reference, inputs, case)
    ratios = []
    for ours, theirs, truth in zip(*runs, results(case.reference, wide, case), strict=True):
        for size in (torch.linalg.vector_norm, lambda x: x.abs().max()):
            floor = 2**-10 * size(truth) + 1e-30
            ratios.append(float(size(ours - truth) / size(theirs - truth).maximum(floor)))
    return max(ratios)


def trial(verbose: bool) -> None:
    from trial_kernels import CASES

    counts: Counter = Counter()
    for case in CASES:
        torch.manual_seed(0)
        inputs, has_bug = case.inputs(), bool(case.bug)
        result, ratio = (
            lastbit.check(only_bfloat16(case.kernel), case.reference, inputs, grad=case.grad, check_dtype=False),
            error_ratio(case, inputs),
        )
        counts["all", has_bug] += 1
        counts["lastbit", has_bug] += result.verdict in ("wrong", "lossy")
        counts["undecided", has_bug] += result.verdict == "undecided"
        counts.update((factor, has_bug) for factor in FACTORS if ratio > factor)
        if verbose:
            print(f"{case.name} [{case.bug or 'right'}] {ratio:.1f}: {result.verdict}: {result.reason}", flush=True)
    heading("Check", "False alarms", "Bugs caught")
    for check in (*FACTORS, "lastbit", "undecided"):
        name = check if isinstance(check, str) else f"{check} times the reference's error"
        row(name, *(f"{counts[check, has_bug]} of {counts['all', has_bug]}" for has_bug in (False, True)))
