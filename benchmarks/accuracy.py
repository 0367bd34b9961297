"""Counts false alarms and caught bugs, for lastbit and for the usual checks."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from families import FAMILIES, NAMES, Function, in_float32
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


def lastbit_result(attempt: Attempt) -> lastbit.Result:
    return lastbit.check(attempt.candidate, attempt.reference, attempt.inputs)


def passes_assert_close(attempt: Attempt) -> bool:
    try:
        torch.testing.assert_close(attempt.candidate(*attempt.inputs), attempt.reference(*attempt.inputs))
    except AssertionError:
        return False
    return True


def passes_allclose(attempt: Attempt) -> bool:
    return torch.allclose(attempt.candidate(*attempt.inputs), attempt.reference(*attempt.inputs), 1e-2, 1e-2)


def judged(check: Callable[[Attempt], Any], style: str, seeds: int, verbose: bool) -> Iterator[tuple[Attempt, Any]]:
    for seed in range(seeds):
        for attempt in attempts(style, seed):
            result = check(attempt)
            if verbose and bool(result) != attempt.is_right:
                print("missed" if result else "false alarm", f"(seed {seed})", attempt.name)
            yield attempt, result


def scores(results: list[tuple[Attempt, Any]]) -> list[str]:
    counts = Counter((attempt.is_right, bool(result)) for attempt, result in results)
    alarms, caught = counts[True, False], counts[False, False]
    right, bugs = alarms + counts[True, True], caught + counts[False, True]
    return [f"{alarms} of {right}", f"{caught} of {bugs} ({caught / bugs:.1%})"]


def naming(results: list[tuple[Attempt, lastbit.Result]], verbose: bool) -> list[str]:
    """Of the caught bugs that are one edit, those with a true name; and of all names, those that are not true."""
    edits = true = false = 0
    for attempt, result in results:
        pattern = NAMES.get(attempt.name.rpartition(": ")[2])
        name = next((finding.evidence for finding in result.findings if finding.kind == "edit"), "")
        is_true = bool(pattern and re.search(pattern, name))
        is_false = bool(name) and not is_true
        edits, true, false = edits + bool(pattern and not result), true + is_true, false + is_false
        if verbose and is_false:
            print("false name", attempt.name, name)
    return [f"{true} of {edits} ({true / edits:.1%})", f"{false} of {true + false}"]


def accuracy(seeds: int, verbose: bool) -> None:
    heading("Check", "False alarms", "Bugs caught", "Edits named", "False names")
    for name, passes in (("`assert_close`", passes_assert_close), ("`allclose` at 1e-2", passes_allclose)):
        row(name, *scores(list(judged(passes, "generic", seeds, False))), "", "")
    for style in STYLES:
        results = list(judged(lastbit_result, style, seeds, verbose))
        row(f"lastbit, {style} kernels", *scores(results), *naming(results, verbose))
