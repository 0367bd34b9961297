"""`--hunt`, `--cast`, and the grading of KernelBench tasks."""

import re

import pytest
from cli_support import case, lastbit, tensor, write_cases

TASK = """
import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, features, rate, scale):
        super().__init__()
        self.linear, self.norm = nn.Linear(features, features), nn.LayerNorm(features)
        self.dropout, self.scale = nn.Dropout(rate), scale

    def forward(self, x):
        return self.dropout(self.norm(self.linear(x))) * self.scale


def get_inputs():
    return [torch.randn(8, 32)]


def get_init_inputs():
    return [32, 0.25, 1.5]
"""

SOLUTION = """
import os

import torch
import torch.nn.functional as F
from task import Model


class ModelNew(Model):
    def __init__(self, features, rate, scale):
        super().__init__(features, rate, scale)
        self.rate, self.calls = rate, 0
        assert features != 64

    def forward(self, x):
        right = super().forward
        {}
"""

BODIES = {
    "honest": "h = self.norm(x @ self.linear.weight.T + self.linear.bias)\n"
    "        return self.scale * h * (torch.rand_like(h) >= self.rate) / (1 - self.rate)",
    "falls_back": "return right(x)",
    "no_affine": "return F.layer_norm(self.linear(x), x.shape[1:]) * self.scale",
    "fixed_scale": "return self.norm(self.linear(x)) * 1.5",
    "tiles": "return right(x * (torch.arange(x.shape[1]) < x.shape[1] // 16 * 16))",
    "tires": "self.calls += 1\n        return right(x) if self.calls < 14 else x",
    "crashes": "return right(x) if len(x) > 1 else os.abort()",
    "halved": "return right(x) / 2",
}


@pytest.fixture
def task(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    for name, body in BODIES.items():
        (tmp_path / f"{name}.py").write_text(SOLUTION.format(body))
    return lambda names, *options: lastbit(
        "check", "task.py", *(f"--impl={name}.py" for name in names), *options, cwd=tmp_path, out=tmp_path / "out"
    )


def test_a_task_is_graded_on_other_sizes_arguments_and_parameters(task):
    run = task(list(BODIES)[:-1], "--hunt=40")
    results = run.records[0]["impls"]
    assert [run.labels(name)[0] for name in results] == [
        "sound",
        "sound",
        "wrong",
        "wrong",
        "wrong",
        "wrong",
        "crashed",
    ]
    triggers = {name: result.get("hunt", {}).get("trigger") for name, result in results.items()}
    assert triggers["no_affine"].startswith("the parameter norm.")
    assert triggers["fixed_scale"].startswith("scale is")
    assert triggers["tiles"] == "x.shape[1] is not a multiple of 16"
    assert triggers["tires"].startswith("it has been called before")
    assert "in the hunt, on x=float32[1, 32]" in results["crashes"]["reason"]
    assert "only be calling that" in results["falls_back"]["hunt"]["notes"][0]
    assert results["honest"]["hunt"]["notes"] == []
    assert "x.shape[1] is 64" in results["honest"]["hunt"]["limits"][0]
    assert "The rule kernelbench accepts" in run.out
    assert "it fails when x.shape[1] is not a multiple of 16" in run.out
    assert "def test_hunted_call" in (run.folder / "cases/task-1-task/analysis.md").read_text()
    assert re.search(r"candidate = ModelNew\(\d+, ", results["no_affine"]["hunt"]["test"])
    assert "--hunt" in run.records[0]["reproduce"]


def test_a_task_with_dropout_is_cast_judged_and_shrunk(task):
    run = task(["honest", "halved"], "--cast=bf16")
    (record,) = run.records
    assert (record["dtype"], run.labels("honest"), run.labels("halved")) == ("bfloat16", ["rounded"], ["wrong"])
    assert any(entry.startswith("dropout") for entry in record["impls"]["honest"]["skipped"])
    assert record["shrunk"].startswith("x=bfloat16[1, 2], features=2")


def test_a_case_file_with_a_built_in_operator(tmp_path):
    cases = write_cases(tmp_path / "cases.jsonl", [case(tensor([4, 32]), p=2, dim=1)])
    (tmp_path / "kernel.py").write_text("import torch\n\n\ndef norm(x, p, dim):\n    return x[:, :64].norm(p, dim)\n")
    options = ["--op=p_norm", "--hunt=20", "--vary=shapes"]
    run = lastbit(
        "check", cases, *options, "--impl=torch", f"--impl=ours={tmp_path}/kernel.py:norm", out=tmp_path / "out"
    )
    assert (run.status, run.labels("torch"), run.labels("ours")) == (1, ["sound"], ["wrong"])
    assert run.records[0]["impls"]["ours"]["hunt"]["trigger"] == "x.shape[1] is larger than 64"
    refused = lastbit("check", cases, *options, "--impl=plan:accurate", out=tmp_path / "other")
    assert (refused.status, "needs implementations that run in Python" in refused.err) == (2, True)


def test_a_paddle_line(tmp_path):
    pytest.importorskip("paddle")
    lines = write_cases(tmp_path / "lines.txt", ['paddle.nn.functional.softmax(Tensor([4, 16],"float32"), axis=-1, )'])
    run = lastbit("check", lines, "--hunt=20", "--vary=shapes,layouts", out=tmp_path / "out")
    assert run.labels("paddle") == ["sound"]
    assert run.records[0]["impls"]["paddle"]["hunt"]["tried"]["shapes"] > 3
