import json
import subprocess
import sys
from dataclasses import dataclass

import pytest


@dataclass
class Sweep:
    status: int
    lines: list
    records: list
    output: str
    report: str

    def results(self, name="paddle"):
        """By line."""
        return {self.lines[record["case_idx"] - 1]: record["impls"][name] for record in self.records}


@pytest.fixture(scope="session")
def sweep(tmp_path_factory):
    def run(lines, *options, verb="check"):
        folder = tmp_path_factory.mktemp("sweep")
        (folder / "calls.txt").write_text("\n".join(lines))
        command = [sys.executable, "-m", "lastbit", verb, "calls.txt", "--out=results", "--case-folders=0", *options]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert (folder / "results").exists(), done.stderr
        records = [json.loads(line) for line in (folder / "results/results.jsonl").read_text().splitlines()]
        records.sort(key=lambda record: record["case_idx"])
        return Sweep(done.returncode, lines, records, done.stdout, (folder / "results/report.md").read_text())

    return run
