"""What `--lastbit-audit` costs, and how many assertions it judges.

    python benchmarks/auditing.py [--cases N] [--report DIR] -- PYTEST_ARGUMENTS

runs any suite with and without the flag, from that suite's folder. This file is also the plugin that samples its cases.
"""

import argparse
import collections
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

MANY_TESTS = """
import numpy, pytest, torch

def kernel(x):
    e = numpy.exp(x.numpy())
    return torch.from_numpy(e / e.sum(-1, keepdims=True))

@pytest.mark.parametrize("nth", range({count}))
def test_softmax(nth):
    x = torch.randn(32 + nth % 40, 512 + nth // 40)
    torch.testing.assert_close(kernel(x), x.softmax(-1))
"""


def pytest_collection_modifyitems(items: list) -> None:
    """Keeps some cases of each test function, the same ones in every run."""
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    most = int(os.environ["AUDIT_CASES"])
    kept = {id(x) for name, own in cases.items() for x in random.Random(name).sample(own, min(most, len(own)))}
    items[:] = [item for item in items if id(item) in kept]


class Run(NamedTuple):
    outcomes: dict[str, str]
    seconds: float
    mebibytes: float


def run(arguments: list[str], cases: int) -> Run:
    """The time is the processor's, start-up included. Every test starts from one seed, so that two runs can agree."""
    paths = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONHASHSEED": "0", "AUDIT_CASES": str(cases)}
    command = [sys.executable, "-m", "pytest", "-p", "auditing", "-p", "no:cacheprovider", "-o", "addopts=", "-rA"]
    with subprocess.Popen([*command, "--tb=no", *arguments], env=environment, stdout=subprocess.PIPE, text=True) as own:
        lines = own.stdout.read().splitlines()
        usage = os.wait4(own.pid, 0)[2]
    said = (line.split(" - ")[0].split(" ", 1) for line in lines if re.match(r"(PASSED|FAILED|ERROR) \S+::", line))
    return Run({test: outcome for outcome, test in said}, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def pytest_runtest_setup() -> None:
    import numpy
    import torch

    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)


def compare(arguments: list[str], cases: int, report: str) -> None:
    plain, audited = (run([*arguments, *own], cases) for own in ([], ["--lastbit-audit", f"--lastbit-report={report}"]))
    lines = [json.loads(line) for line in Path(report, "audit.jsonl").read_text().splitlines()]
    changed = sorted({test for test, _ in plain.outcomes.items() ^ audited.outcomes.items()})
    counts = collections.Counter(label for line in lines for label in (line["verdict"], *line["flags"]))
    print(f"{len(plain.outcomes)} tests, {dict(collections.Counter(plain.outcomes.values()))}; changed: {changed}")
    print(f"{len(lines) - counts['undecided']} of {len(lines)} assertions have a verdict: {dict(counts)}")
    print(f"{plain.seconds:.0f} s plain, {audited.seconds:.0f} s audited: {audited.seconds / plain.seconds:.2f} times")
    print(f"at most {plain.mebibytes:.0f} MiB plain, {audited.mebibytes:.0f} MiB audited")


def memory() -> None:
    """Each test has a shape of its own, so each needs its own formula."""
    with tempfile.TemporaryDirectory() as folder:
        for count in (100, 400, 1600):
            (path := Path(folder, "test_many.py")).write_text(MANY_TESTS.format(count=count))
            compare([str(path)], count, str(Path(folder, "report")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=4, help="the most cases of one test function")
    parser.add_argument("--report", default="audit", metavar="DIR")
    parser.add_argument("arguments", nargs="+")
    options = parser.parse_args()
    compare(options.arguments, options.cases, options.report)
