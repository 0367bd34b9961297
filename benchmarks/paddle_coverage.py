"""How many of a random sample of Paddle config lines get an independent reference.

python benchmarks/paddle_coverage.py FILE... --out FOLDER
"""

from __future__ import annotations

import argparse
import json
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from lastbit._paddle import table


def kind_of(record: dict[str, Any]) -> str:
    result = record["impls"]["paddle"]
    label, obstacle = result.get("verdict", result["status"]), result.get("obstacle", "")
    if "own float64" in obstacle:
        return "no reference"
    if "random or unspecified" in obstacle:
        return "random or uninitialised"
    if "the reference refuses" in result["reason"]:
        return "refused by the reference alone"
    if label == "skipped":
        return "refused by both sides" if "both sides refuse" in result["reason"] else "skipped"
    return f"independent reference: {label}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--lines", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=30)
    parser.add_argument("--max-elements", type=int, default=1 << 20)
    options = parser.parse_args()

    lines = sorted({line.strip() for path in options.files for line in path.read_text().splitlines()} - {""})
    random.Random(options.seed).shuffle(lines)
    sample, results = lines[: options.lines], options.out / "results"
    options.out.mkdir(parents=True)
    (options.out / "sample.txt").write_text("\n".join(sample))
    command = [sys.executable, "-m", "lastbit", "check", options.out / "sample.txt", "--out", results]
    subprocess.run([*command, "--case-folders=0", f"--max-elements={options.max_elements}"], stdout=subprocess.DEVNULL)

    records = [json.loads(line) for line in (results / "results.jsonl").read_text().splitlines()]
    print(f"{len(sample)} of {len(lines)} distinct lines were drawn, and {len(records)} were run")
    for kind, count in sorted(Counter(map(kind_of, records)).items()):
        print(f"{count:6} {count / len(records):7.1%}  {kind}")
    were_run = {record["case_idx"] for record in records}
    rows = [table.row_of(line.partition("(")[0]) for nth, line in enumerate(sample, 1) if nth not in were_run]
    print(f"Of the {len(rows)} that are too large, {sum(bool(row and row.reference) for row in rows)} have a row")


if __name__ == "__main__":
    main()
