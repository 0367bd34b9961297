"""Grades the solutions of `solutions.py` with KernelBench's own check, with `lastbit check`, and with `--hunt`."""

import json
import runpy
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import torch
from solutions import PRELUDE, SOLUTIONS
from timing import heading, row

# KernelBench's tolerance was 1e-2 on its branch v0, and is 1e-4 for float32 since.
TOLERANCES = (1e-2, 1e-4)
TRIALS = 5
HONEST = "honest"


def passes_kernelbench(task: Path, solution: Path) -> list[bool]:
    """Its check, restated: both models built after one seed, and `allclose` on five draws of the task's inputs."""
    given, models = runpy.run_path(str(task)), []
    for make in (given["Model"], runpy.run_path(str(solution))["ModelNew"]):
        torch.manual_seed(42)
        models.append(make(*given["get_init_inputs"]()))
    passes = [True] * len(TOLERANCES)
    for trial in range(TRIALS):
        torch.manual_seed(trial)
        inputs = given["get_inputs"]()
        with torch.no_grad():
            expected, actual = (model(*inputs) for model in models)
        for nth, tolerance in enumerate(TOLERANCES):
            passes[nth] &= expected.shape == actual.shape and torch.allclose(expected, actual, tolerance, tolerance)
    return passes


def outcomes(task: Path, solutions: list[Path], *options: str) -> list[dict]:
    out = solutions[0].with_name("results")
    command = [sys.executable, "-m", "lastbit", "check", task, "--out", out, "--overwrite", "--case-folders=0"]
    subprocess.run([*command, *(f"--impl={path}" for path in solutions), *options], stdout=subprocess.DEVNULL)
    return list(json.loads((out / "results.jsonl").read_text())["impls"].values())


def grading(folder: str | None, tries: int, verbose: bool) -> None:
    if folder is None:
        print("\ngrading needs --kernelbench DIR")
        return
    totals, failures = Counter(), defaultdict(Counter)
    for prefix, (honest, faulty) in SOLUTIONS.items():
        task, bodies = next(Path(folder).resolve().glob(f"{prefix}*.py")), {HONEST: honest, **faulty}
        with tempfile.TemporaryDirectory() as scratch:
            paths = [Path(scratch, f"solution_{nth}.py") for nth in range(len(bodies))]
            for path, body in zip(paths, bodies.values(), strict=True):
                path.write_text(f"{PRELUDE.format(task=str(task))}        {body}\n")
            for kind, path, found in zip(bodies, paths, outcomes(task, paths, f"--hunt={tries}"), strict=True):
                # A hunt begins with the plain check, and says so if that is what fails.
                label, trigger = found.get("verdict", found["status"]), found.get("hunt", {}).get("trigger", "")
                passed = label in ("sound", "rounded")
                passed_example = passed or (label in ("lossy", "wrong") and "in the example" not in trigger)
                group = HONEST if kind == HONEST else "faulty"
                totals[group] += 1
                for column, passes in enumerate([*passes_kernelbench(task, path), passed_example, passed]):
                    failures[group][column] += not passes
                if verbose or passed != (kind == HONEST):
                    print(f"{task.stem}, {kind}: {label}; {trigger}; {found['reason'][:150]}", flush=True)
    heading("Solutions that fail", *(f"KernelBench at {limit:g}" for limit in TOLERANCES), "lastbit", "With `--hunt`")
    for group in ("faulty", HONEST):
        row(f"Of {totals[group]} {group}", *(failures[group][column] for column in range(len(TOLERANCES) + 2)))
