"""Hunts on right kernels, where every alarm is a false one."""

import time
from collections import Counter

import torch
from right_kernels import OPERATORS
from timing import heading, name_of, row

import lastbit

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def false_alarms(tries: int, verbose: bool) -> None:
    """The dtypes take turns, and every second operator has its gradients judged too."""
    verdicts, calls, shared, start = Counter(), 0, 0, time.monotonic()
    for nth, (name, (reference, kernel, has_gradients, *specs)) in enumerate(OPERATORS.items()):
        torch.manual_seed(nth)
        dtype, grad = DTYPES[nth % 3], has_gradients and nth % 2 == 0
        inputs = [torch.randn(spec).to(dtype) if isinstance(spec, tuple) else spec(dtype) for spec in specs]
        found = lastbit.hunt(kernel, reference, inputs, grad=grad, tries=tries)
        verdicts["passed" if found else found.verdict] += 1
        calls += sum(found.tried.values())
        shared += any(note.startswith("the reference fails too") for note in found.notes)
        if verbose or not found:
            shown = found.notes if found else [str(found).partition("\n\n")[0]]
            print(f"{name}, {name_of(dtype)}{', gradients' * grad}: {found.verdict}", *shown, sep="\n  ", flush=True)
    heading("Operators", "Calls judged", "Pass", "Fail", "Undecided", "Pass where the reference fails too", "Time")
    failing, seconds = verdicts["wrong"] + verdicts["lossy"], time.monotonic() - start
    row(len(OPERATORS), calls, verdicts["passed"], failing, verdicts["undecided"], shared, f"{seconds:.0f} s")
