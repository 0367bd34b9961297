"""`check` from case files to verdicts, case folders and audits."""

import json
import subprocess
import sys

import pytest
import torch
from cli_support import EXAMPLE, case, lastbit, norm_cases, tensor, write_cases
from safetensors.torch import load_file

PLANS = (EXAMPLE / "cases.jsonl", "--op=group_norm", "--impl=lastbit", "--impl=plan:one-pass")


def test_the_example_tells_its_story(story):
    assert story.status == 1
    assert story.labels("torch") == ["sound"] * 5
    assert story.labels("one_pass") == ["sound", "sound", "sound", "rounded", "lossy"]
    assert story.labels("saved_statistics") == ["sound", "rounded", "rounded", "rounded", "sound"]
    # These two have a partial tile. In the second it is 56 of 75,000 elements, and only a probe shows it.
    assert story.labels("whole_tiles") == ["sound", "sound", "wrong", "wrong", "sound"]
    assert story.out.startswith("FAIL  whole_tiles: 2 wrong")
    assert "one_pass has the right mathematics, yet fails npu-verifier against torch" in story.out
    assert "torch is nearer the truth than one_pass" in story.out
    assert len(story.records[0]["pairs"]) == 6
    assert story.records[0]["run"]["versions"]["torch"] == torch.__version__


def test_a_failing_case_is_shrunk_and_its_folder_reproduces_it(story, tmp_path):
    folder = story.folder / "cases/cases-3-normal"
    inputs, output, truth = (load_file(folder / f"{name}.safetensors") for name in ("inputs", "whole_tiles", "truth"))
    # The bug needs one whole tile of 64 and a part of the next.
    assert 64 < inputs["x"].numel() < 128
    assert str(list(inputs["x"].shape)) in story.records[2]["shrunk"]
    expected = torch.nn.functional.group_norm(
        inputs["x"].double(), 1, inputs["weight"].double(), inputs["bias"].double()
    )
    torch.testing.assert_close(truth["output"], expected)
    assert not torch.equal(output["output"], expected.bfloat16())
    assert "**wrong**" in (folder / "analysis.md").read_text()
    assert not (story.folder / "cases/cases-1-normal").exists()

    again = subprocess.run([sys.executable, folder / "reproduce.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (again.returncode, again.stdout.splitlines()[0]) == (1, "FAIL  whole_tiles is wrong.")


def test_plans_and_kernels_need_no_python_and_a_recorded_command_repeats_its_case(tmp_path, monkeypatch):
    monkeypatch.setenv("LASTBIT_PYTHON", str(tmp_path / "missing"))
    run = lastbit("check", *PLANS, "--seed=5", "--case-folders=1", out=tmp_path / "all")
    assert (run.status, run.labels("lastbit"), run.labels("one-pass")[4]) == (1, ["sound"] * 5, "lossy")
    # The rounded case comes first, and does not use up the failing one's folder.
    assert sorted(path.name for path in (run.folder / "cases").iterdir()) == ["cases-4-normal", "cases-5-normal"]
    again = lastbit(*run.records[4]["reproduce"], out=tmp_path / "one")
    assert [record["pairs"] for record in again.records] == [run.records[4]["pairs"]]

    refused = lastbit("check", EXAMPLE / "cases.jsonl", "--op=group_norm", "--impl=torch", out=tmp_path / "none")
    assert refused.status == 2
    assert "LASTBIT_PYTHON" in refused.err


@pytest.mark.parametrize(
    ("options", "status"),
    [
        (["--only=1-4"], 0),
        (["--only=4", "--strict"], 1),
        (["--only=4", "--rule=npu-verifier"], 1),
        (["--only=5"], 1),
        (["--only=5", "--rule=paddle-api-test", "--draw=normal(100,1)"], 0),
        (["--only=5", "--precision=float16"], 0),
    ],
)
def test_exit_status(tmp_path, options, status):
    run = lastbit("check", *PLANS, *options, "--case-folders=0", out=tmp_path)
    assert run.status == status
    if "--rule=paddle-api-test" in options:
        assert "one-pass is lossy, yet passes paddle-api-test" in run.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--op=softmax"], "softmax"),
        (["--op=p_norm", "--impl=tensorflow"], "unknown implementation"),
        (["--op=p_norm", "--impl=missing.py"], "missing.py"),
        (["--op=p_norm", "--draw=normal(1)"], "unknown draw"),
        (["--op=p_norm", "--only=1,9"], "there is no case 9"),
        (["--op=p_norm", "--dtype=int8"], "no case to run"),
        ([], "give --op or --reference"),
    ],
)
def test_bad_usage_leaves_nothing_behind(tmp_path, options, message):
    run = lastbit("check", norm_cases(tmp_path / "cases.json", [4]), *options, out=tmp_path / "out")
    assert (run.status, run.folder.exists()) == (2, False)
    assert message in run.err


def test_draws_make_records_of_their_own(tmp_path):
    cases = write_cases(tmp_path / "cases.json", [case(tensor([4, 50]), p=3, dim=1)])
    run = lastbit("check", cases, "--op=p_norm", "--grad", "--draw=all", "--draw=normal(0, 1)", out=tmp_path)
    assert len({record["id"] for record in run.records}) == len(run.records) == 8
    assert run.labels("lastbit") == ["sound"] * 8


TASK = """
import torch

class {name}(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = torch.nn.Linear(width, 6)

    def forward(self, x):
        y = self.linear(x)
        return {result}

def get_init_inputs():
    return [16]

def get_inputs():
    return [torch.randn(5, 16)]
"""


def test_a_kernel_whose_gradients_cannot_be_judged_does_not_pass(tmp_path):
    (tmp_path / "task.py").write_text(TASK.format(name="Model", result="y.sin(), y.cos()"))
    (tmp_path / "kernel.py").write_text(
        TASK.format(name="ModelNew", result="(2 * y - y.detach()).sin(), y.cos().detach()")
    )
    run = lastbit("check", "task.py", "--impl=kernel.py", "--grad", cwd=tmp_path, out=tmp_path / "out")
    assert run.labels("kernel") == ["undecided"]
    assert "detach it in the reference" in run.records[0]["impls"]["kernel"]["reason"]


def test_a_task_with_parameters_and_gradients_here_and_from_saved_tensors(tmp_path):
    (task := tmp_path / "task.py").write_text(TASK.format(name="Model", result="torch.nn.functional.silu(y)"))
    for name, result in [("right", "y * y.sigmoid()"), ("detached", "y * y.sigmoid().detach()")]:
        (tmp_path / f"{name}.py").write_text(TASK.format(name="ModelNew", result=result))
    options = ["--impl=right.py", "--impl=detached.py", "--grad", "--save", "--seed=3"]
    run = lastbit("check", "task.py", *options, cwd=tmp_path, out=tmp_path / "here")
    assert (run.labels("right"), run.labels("detached")) == (["sound"], ["wrong"])
    outputs = {output["name"]: output["verdict"] for output in run.records[0]["impls"]["detached"]["outputs"]}
    assert (outputs["output"], outputs["grad_x"], outputs["grad_linear.weight_ones"]) == ("sound", "wrong", "wrong")

    inputs, *saved = (run.folder / f"cases/task-1-task/{name}.safetensors" for name in ("inputs", "right", "detached"))
    # A task has that rule by default, and saved tensors have another.
    options = ["--rule=kernelbench", "--reference", task, "--inputs", inputs, "--output", *saved]
    there = lastbit("judge", *options, out=tmp_path / "there")
    assert (there.labels("right"), there.labels("detached")) == (["sound"], ["wrong"])
    assert there.records[0]["pairs"] == run.records[0]["pairs"]


# Its compiler is quick and wrong, which shows that the compiled function is what gets judged.
SCALING = """
import torch

torch.compiler.set_stance(force_backend=lambda graph, _: lambda *inputs: [1.01 * y for y in graph(*inputs)])

class Model(torch.nn.Module):
    def forward(self, x, shift=None, scale=2.0):
        return (x if shift is None else x + shift).tanh() * scale
"""


@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="needs PyTorch 2.6")
def test_a_sibling_reference_binds_by_name_and_can_be_compiled(tmp_path):
    (folder := tmp_path / "cases").mkdir()
    (folder / "scaling.py").write_text(SCALING)
    write_cases(folder / "scaling.json", [case(tensor([64]), scale=0.5), case(tensor([64]), tensor([5], name="shift"))])
    run = lastbit("check", folder, "--impl=torch", "--impl=torch:compile", "--case-folders=0", out=tmp_path / "out")
    assert (run.labels("torch"), run.labels("torch:compile")) == (["sound", "skipped"], ["wrong", "skipped"])
    assert "both sides refuse" in run.records[1]["impls"]["torch"]["reason"]


def audit(tmp_path, cases, *options):
    run = lastbit("audit", write_cases(tmp_path / "cases.json", cases), *options, out=tmp_path / "out")
    return run, run.records[0]["audit"]


def test_an_audit_finds_the_lottery_and_what_decides_it(tmp_path):
    wide = case(tensor([1, 3000, 4, 4], "float16"), tensor([3000], "float16", "weight"), num_groups=1)
    options = ["--op=group_norm", "--impl=lastbit", "--impl=plan:one-pass", "--draw=npu-benchmark"]
    run, found = audit(tmp_path, [wide], *options)
    assert (run.status, found["conclusion"], found["truth_failures"], found["zeros_passes"]) == (1, "lottery", 0, 0)
    assert 0 < found["failures"]["one-pass"] < 40
    for words in (
        "The case is valid",
        "lastbit, the golden side, is right",
        "mean over deviation",
        "one-pass variance",
    ):
        assert words in run.out


@pytest.mark.parametrize(
    ("options", "conclusion", "status"),
    [
        (["--impl=lastbit", "--impl=plan:accurate"], "fair", 0),
        (["--impl=lastbit", "--impl=plan:narrow-accumulator"], "fair", 1),
        (["--impl=plan:narrow-accumulator", "--impl=lastbit"], "impossible", 1),
        (["--impl=lastbit", "--draw=normal(0,1e-5)", "--rule=paddle-api-test"], "weak", 1),
    ],
)
def test_the_other_conclusions_of_an_audit(tmp_path, options, conclusion, status):
    run, found = audit(
        tmp_path, [case(tensor([8, 4096], "float16"), p=2, dim=1)], "--op=p_norm", "--seeds=10", *options
    )
    assert (found["conclusion"], run.status) == (conclusion, status), json.dumps(found)
