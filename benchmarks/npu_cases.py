"""Reads every line of NPUKernelBench's levels 0 to 4, and judges PyTorch on a sample of small ones."""

import argparse
import json
import math
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any


def records_of(cases: Path, out: Path, *options: str) -> list[dict[str, Any]]:
    command = [sys.executable, "-m", "lastbit", "check", str(cases), "--out", str(out), "--case-folders=0", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    if not (out / "results.jsonl").is_file():
        raise RuntimeError(done.stderr)
    return [json.loads(line) for line in (out / "results.jsonl").read_text(encoding="utf-8").splitlines()]


def elements(line: str) -> int:
    inputs = json.loads(line)["inputs"]
    return sum(math.prod(shape) for own in inputs for shape in own.get("shapes", [own.get("shape") or []]))


def write_sample(level: Path, folder: Path, count: int, largest: int, seed: int) -> None:
    """Copies the level's references, and beside them `count` small lines for each list of arguments in a case file."""
    shutil.copytree(level, folder, ignore=shutil.ignore_patterns("*.json"))
    for file in level.glob("*.json"):
        by_names, generator = defaultdict[tuple[str, ...], list[str]](list), random.Random(f"{seed} {file.name}")
        for line in filter(str.strip, file.read_text(encoding="utf-8").splitlines()):
            by_names[tuple(own["name"] for own in json.loads(line)["inputs"])].append(line)
        chosen = []
        for lines in by_names.values():
            small = [line for line in lines if elements(line) <= largest] or [min(lines, key=elements)]
            chosen += generator.sample(small, min(count, len(small)))
        (folder / file.name).write_text("\n".join(chosen), encoding="utf-8")


def label(record: dict[str, Any]) -> str:
    outcomes = record["impls"]["torch"]
    if "No module named 'torch_npu'" in (record.get("invalid") or outcomes["reason"]):
        return "need torch_npu"
    return "invalid" if record.get("invalid") else str(outcomes.get("verdict", outcomes["status"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="of AscendOpGenAgent")
    parser.add_argument("--lines", type=int, default=3, help="of each list of arguments in a file, in the sample")
    parser.add_argument("--elements", type=int, default=1 << 18, help="the most in a sampled case's inputs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a new folder, to keep the results in")
    options = parser.parse_args()
    print("| Level | Lines | Read | Sampled | Results |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        for number in range(5):
            level = options.checkout / f"benchmarks/NPUKernelBench/level{number}"
            # Under this limit a line is read, and then skipped for its size.
            lines = records_of(level, out / f"read{number}", "--memory-limit=0")
            read = sum(not record.get("invalid") for record in lines)
            write_sample(level, sample := out / f"level{number}", options.lines, options.elements, options.seed)
            found = Counter(map(label, records_of(sample, out / f"sample{number}", "--memory-limit=64M")))
            results = ", ".join(f"{count} {name}" for name, count in found.most_common())
            print(f"| {number} | {len(lines):,} | {read:,} | {found.total()} | {results} |", flush=True)


if __name__ == "__main__":
    main()
