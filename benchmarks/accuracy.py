"""Counts false alarms and caught bugs, for lastbit and for the usual checks."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from families import FAMILIES, Function, in_float32
from timing import heading, name_of, row

import lastbit

DTYPES = (torch.float16, torch.bfloat16, torch.float32)

# The mean and the deviation of the first input.
DRAWS = {"normal": (0, 1), "wide": (0, 4), "offset": (6, 1), "small": (0, 0.03)}

# What a kernel does with a wider dtype than its own, which decides how much a wider run can show.
STYLES = ("generic", "pinned", "per-dtype")


@dataclass(frozen=True)
class Attempt:
    name: str
    candidate: Function
    reference: Function
    inputs: tuple[torch.Tensor, ...]
    is_right: bool


def styled(style: str, candidate: Function, reference: Function, dtype: torch.dtype) -> Function:
    def kernel(*tensors: torch.Tensor) -> torch.Tensor:
        if style == "generic" or tensors[0].dtype == dtype:
            return candidate(*tensors)
        if style == "per-dtype":
            return reference(*tensors)
        return candidate(*(tensor.to(dtype) for tensor in tensors)).to(tensors[0].dtype)

    return kernel


def is_visible(bug: Function, reference: Function, inputs: tuple[torch.Tensor, ...]) -> bool:
    """Whether, without any rounding, the bug moves some element by more than rounding the result would."""
    bad, good = (function(*(x.double() for x in inputs)) for function in (bug, reference))
    rounding = torch.finfo(inputs[0].dtype).eps / 2 * good.abs()
    return bool(((bad - good).abs() > rounding + 1e-6 * good.abs().max()).any())


def attempts(style: str, seed: int, families: Iterable[str] = FAMILIES) -> Iterator[Attempt]:
    for name, dtype, draw in itertools.product(families, DTYPES, DRAWS):
        family, generator = FAMILIES[name], torch.Generator().manual_seed(seed)
        first, *others = (torch.randn(shape, generator=generator) for shape in family.shapes)
        mean, deviation = DRAWS[draw]
        inputs = tuple(x.to(dtype) for x in (mean + deviation * first, *others))
        right = {"PyTorch": family.reference, "float32 inside": in_float32(family.reference), **family.right}
        bugs = {key: in_float32(bug) for key, bug in family.bugs.items() if is_visible(bug, family.reference, inputs)}
        for key, function in (right | bugs).items():
            candidate = styled(style, function, family.reference, dtype)
            yield Attempt(f"{name}, {name_of(dtype)}, {draw}: {key}", candidate, family.reference, inputs, key in right)


def passes_lastbit(attempt: Attempt) -> bool:
    return lastbit.check(attempt.candidate, attempt.reference, attempt.inputs).passed


def passes_assert_close(attempt: Attempt) -> bool:
    try:
        torch.testing.assert_close(attempt.candidate(*attempt.inputs), attempt.reference(*attempt.inputs))
    except AssertionError:
        return False
    return True


def passes_allclose(attempt: Attempt) -> bool:
    return torch.allclose(attempt.candidate(*attempt.inputs), attempt.reference(*attempt.inputs), 1e-2, 1e-2)


def score(name: str, passes: Callable[[Attempt], bool], style: str, seeds: int, verbose: bool) -> None:
    counts: Counter[tuple[bool, bool]] = Counter()
    for seed in range(seeds):
        for attempt in attempts(style, seed):
            passed = passes(attempt)
            counts[attempt.is_right, passed] += 1
            if verbose and passed != attempt.is_right:
                print("missed" if passed else "false alarm", f"(seed {seed})", attempt.name)
    alarms, caught = counts[True, False], counts[False, False]
    right, bugs = alarms + counts[True, True], caught + counts[False, True]
    row(name, f"{alarms} of {right}", f"{caught} of {bugs} ({caught / bugs:.1%})")


def accuracy(seeds: int, verbose: bool) -> None:
    heading("Check", "False alarms", "Bugs caught")
    score("`assert_close`", passes_assert_close, "generic", seeds, False)
    score("`allclose` at 1e-2", passes_allclose, "generic", seeds, False)
    for style in STYLES:
        score(f"lastbit, {style} kernels", passes_lastbit, style, seeds, verbose)
