"""Measures the figures of docs/benchmarks.md, each beside its peer in the same run and on the same threads."""

import argparse
import os

import accuracy
import auditing
import checks
import explaining
import grading
import hunting
import invariances
import long_cases
import models
import mutants
import own_kernels
import paddle_lines
import quantised
import rounded
import sweeps
import torch
import trial

SECTIONS = {
    "accuracy": lambda options: (accuracy.accuracy(options.seeds, options.verbose), quantised.real_bugs(options.seeds)),
    "quantised": lambda options: quantised.real_bugs(options.seeds),
    "mutants": lambda options: mutants.curve(options.seeds, options.verbose),
    "trial": lambda options: trial.trial(options.verbose),
    "compare": lambda options: checks.compare(options.rounds),
    "check": lambda options: checks.check(options.rounds),
    "rounded": lambda options: rounded.rounded(options.rounds),
    "long": lambda _: long_cases.long_cases(),
    "attention": lambda _: rounded.long_attention(),
    "scaling": lambda _: checks.scaling(),
    "explain": lambda _: explaining.explaining(),
    "hunt": lambda options: hunting.false_alarms(options.tries, options.verbose),
    "grading": lambda options: grading.grading(options.kernelbench, options.tries, options.verbose),
    "models": lambda _: models.models(),
    "served": lambda _: models.served(),
    "invariance": lambda options: invariances.invariances(options.verbose),
    "audit": lambda _: auditing.memory(),
    "kernels": lambda options: own_kernels.kernels(options.rounds, options.verbose),
    "sweep": lambda _: sweeps.supervisor(),
    "diff": lambda _: sweeps.diff(),
    "paddle": lambda _: (paddle_lines.parsing(), paddle_lines.small_cases()),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7, help="a time is the least of so many turns")
    parser.add_argument("--seeds", type=int, default=3, help="of the sections accuracy, quantised and mutants")
    parser.add_argument("--tries", type=int, default=300, help="of each hunt")
    parser.add_argument("--kernelbench", metavar="DIR", help="the folder with level1 and level2, for grading")
    parser.add_argument("--verbose", action="store_true", help="print every kernel case and every mistake")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"unknown section {unknown.pop()}")
    os.environ["RAYON_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(options.threads)
    torch.set_num_threads(options.threads)
    print(f"PyTorch {torch.__version__}, {options.threads} threads")
    for name in options.sections or SECTIONS:
        torch.manual_seed(0)
        SECTIONS[name](options)


if __name__ == "__main__":
    main()
