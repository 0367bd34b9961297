"""The command line judges a call as the Python functions do."""

import json
import subprocess
import sys

import torch
from safetensors.torch import save_file


def sweep(folder, *arguments):
    command = [sys.executable, "-m", "lastbit", "check", *arguments, "--out=out", "--case-folders=0"]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    records = [json.loads(line) for line in (folder / "out/results.jsonl").read_text().splitlines()]
    return run.returncode, records[0]["impls"]


TASK = """
import torch

class Model(torch.nn.Module):
    def forward(self, total, x):
        total.add_(x.exp())

def get_input_groups():
    return [[torch.randn(40), torch.randn(40)], [torch.randn(4), torch.randn(4)]]

def scratch(total, x):
    total.add_(x.exp_())

def not_stored(total, x):
    return total + x.exp()
"""


def test_effects_and_findings_in_a_sweep(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    _, results = sweep(tmp_path, "task.py", "--impl=task.py:scratch", "--impl=task.py:not_stored")
    assert [result["verdict"] for result in results.values()] == ["sound", "wrong"]
    assert [(finding["kind"], finding["output"]) for finding in results["scratch"]["findings"]] == [
        ("changes_input", "x")
    ]


def test_another_dtype_needs_its_flag(tmp_path):
    (tmp_path / "task.py").write_text(
        CAPTURING + "def get_inputs(): return [torch.randn(30)]\ndef narrow(x): return Model()(x.float()).bfloat16()"
    )
    _, results = sweep(tmp_path, "task.py", "--impl=task.py:narrow")
    assert "--no-check-dtype" in results["narrow"]["reason"]
    assert sweep(tmp_path, "task.py", "--impl=task.py:narrow", "--no-check-dtype", "--overwrite")[0] == 0


CAPTURING = """
import torch

TABLE = torch.linspace(1, 2, 30)

class Model(torch.nn.Module):
    def forward(self, x):
        return x.sin() * TABLE
"""


def test_a_saved_upstream_gradient_does_not_land_on_a_captured_tensor(tmp_path):
    (tmp_path / "reference.py").write_text(CAPTURING)
    x, upstream, table = torch.randn(30), torch.randn(30), torch.linspace(1, 2, 30)
    save_file({"x": x, "upstream": upstream}, tmp_path / "inputs.safetensors")
    save_file({"output": x.sin() * table, "grad_x": upstream * table * x.cos()}, tmp_path / "outputs.safetensors")
    command = ["judge", "--reference=reference.py", "--inputs=inputs.safetensors", "--output=outputs.safetensors"]
    assert subprocess.run([sys.executable, "-m", "lastbit", *command], cwd=tmp_path).returncode == 0
