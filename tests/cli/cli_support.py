"""Runs the command as a user would, and writes small cases for it."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from lastbit import _native

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/group_norm"
COMMAND = [sys.executable, "-m", "lastbit"]


@dataclass
class Run:
    status: int
    out: str
    err: str
    folder: Path | None = None

    @property
    def records(self):
        return records_in(self.folder)

    def labels(self, name):
        """Each case's verdict, or its status where it has none."""
        results = [record["impls"][name] for record in self.records]
        return [result.get("verdict", result["status"]) for result in results]


def records_in(folder):
    lines = (folder / "results.jsonl").read_text(encoding="utf-8").split("\n")[:-1]
    return sorted(map(json.loads, lines), key=lambda record: (record["source"], record["case_idx"]))


def lastbit(*arguments, out=None, **options):
    arguments = [*arguments, *(["--out", out] if out else [])]
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, encoding="utf-8", **options)
    assert "panicked" not in done.stderr, done.stderr
    return Run(done.returncode, done.stdout, done.stderr, out)


def in_process(capfd, *arguments):
    """For `diff` and `report`, which are called too often to start Python each time."""
    status = _native.main(list(map(str, arguments)), sys.executable)
    return Run(status, *capfd.readouterr())


def tensor(shape, dtype="float32", name="x", **more):
    return {"name": name, "type": "tensor", "dtype": dtype, "shape": shape, **more}


def case(*tensors, **attributes):
    attributes = [{"name": name, "type": "attr", "value": value} for name, value in attributes.items()]
    return {"inputs": [*tensors, *attributes]}


def write_cases(path, cases):
    path.write_text("".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in cases))
    return path


def norm_cases(path, lengths):
    """Cases for p_norm that differ in their length, by which a kernel can tell them apart."""
    return write_cases(path, [case(tensor([length]), p=2) for length in lengths])


def results_of(records):
    """What must not depend on how or where a run was made."""
    return [{key: record[key] for key in ("id", "shape", "dtype", "weak", "impls", "pairs")} for record in records]
