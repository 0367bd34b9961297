"""`locate`, `diff --first` and `judge --weights`."""

import json
import math

import numpy as np
import pytest
import torch
from cli_support import ROOT, lastbit
from safetensors.torch import save_file

from lastbit import locate, record

EXAMPLE = ROOT / "examples/model"


def test_locate_names_the_fault_and_keeps_earlier_results(located):
    assert (located.status, located.out.split(".  ")[0].startswith("FAIL  The first fault is blocks.2.norm.")) == (
        1,
        True,
    )
    (fault,) = (x for x in located.records if x["impls"]["port"]["verdict"] == "wrong")
    assert (fault["module"]["path"], fault["module"]["class"], fault["module"]["depth"]) == (
        "blocks.2.norm",
        "LayerNorm",
        3,
    )
    assert "The first fault is blocks.2.norm." in (located.folder / "report.md").read_text()
    again = lastbit("locate", EXAMPLE / "port.py", EXAMPLE / "original.py", out=located.folder)
    assert (again.status, "holds results already" in again.err) == (2, True)


def test_locate_takes_a_dump(tmp_path, load_module):
    torch.manual_seed(0)
    model = load_module(EXAMPLE / "original.py").Model()
    with record(model, tmp_path / "dump"):
        model(x := torch.randn(3, 32))
    np.save(tmp_path / "x.npy", x.numpy())
    for inputs in ([], ["--inputs", tmp_path / "x.npy", "--overwrite"]):
        run = lastbit("locate", tmp_path / "dump", EXAMPLE / "original.py", *inputs, out=tmp_path / "out")
        assert (run.status, run.out[:4]) == (0, "PASS"), run.out + run.err


@pytest.mark.parametrize(
    ("source", "message"),
    [("x = 1", "defines no `model`, and no class ModelNew or Model"), ("\n1 / 0", "port.py:2: Zero")],
)
def test_locate_says_what_is_wrong_with_a_file(tmp_path, source, message):
    (tmp_path / "port.py").write_text(source)
    run = lastbit("locate", tmp_path / "port.py", EXAMPLE / "original.py", out=tmp_path / "out")
    assert (run.status, message in run.err, "Traceback" in run.err) == (2, True, False), run.err


def activations(spoil):
    """Twelve layers whose error drifts up, and `spoil` for the tenth and later."""
    expected = {f"layers.{nth}.output": torch.randn(64, 8) for nth in range(12)}
    drifted = [x * (1 + 1e-6 * (nth + 1) * torch.randn_like(x)) for nth, x in enumerate(expected.values())]
    return {
        name: spoil(x) if nth >= 9 else x for nth, (name, x) in enumerate(zip(expected, drifted, strict=True))
    }, expected


def listed(run):
    return [line[13:].split()[0] for line in run.out.split(":\n")[-1].splitlines()]


@pytest.mark.parametrize(
    ("spoil", "line"),
    [
        (lambda x: x * 1.01, "First: layers.9.output: the error jumps from"),
        (
            lambda x: x.index_fill(0, torch.tensor([0]), math.nan),
            "First: layers.9.output: NaN or infinity starts here, in 8",
        ),
        (lambda x: x[1:], "First: layers.9.output: shapes differ"),
        (lambda x: x, "The error never jumps."),
    ],
)
def test_first_counts_layers_by_number(tmp_path, diff, spoil, line):
    actual, expected = activations(spoil)
    save_file(actual, tmp_path / "a.safetensors")
    save_file(expected, tmp_path / "e.safetensors")
    run = diff(tmp_path / "a.safetensors", tmp_path / "e.safetensors", "--first")
    assert (line in run.out, listed(run)) == (True, list(expected)), run.out


def test_first_keeps_the_order_of_a_file_that_has_one(tmp_path, diff):
    expected = {name: torch.randn(32) for name in ("stem", "block2", "block10", "head")}
    torch.save(expected, tmp_path / "e.pt")
    torch.save({name: x if name == "stem" else x + 1 for name, x in expected.items()}, tmp_path / "a.pt")
    figures = json.loads(diff(tmp_path / "a.pt", tmp_path / "e.pt", "--first", "--json").out)
    assert [(name, "first" in x, x["relative_error"] > 0) for name, x in figures.items()] == [
        ("stem", False, False),
        ("block2", True, True),
        ("block10", False, True),
        ("head", False, True),
    ]


def test_first_follows_a_dump(tmp_path, diff, load_module):
    model, x = load_module(EXAMPLE / "original.py").Model(), torch.randn(8, 32)
    for folder in ("gpu/step0/proc7", "npu/step0/rank0"):
        with record(model, tmp_path / folder):
            model(x)
        model.blocks[1].act.approximate = "tanh"
    run = diff(tmp_path / "npu", tmp_path / "gpu", "--first")
    assert "First: Module.blocks.1.act.GELU.forward.0.output.0: the error jumps from 0" in run.out
    (tmp_path / "npu/step0/rank0/dump_tensor_data/Module.Model.forward.0.output.0.pt").unlink()
    assert "Not compared:" in diff(tmp_path / "npu", tmp_path / "gpu", "--first").out


@pytest.mark.parametrize("kind", ["tensor.DTensor", "_functional_collectives.AsyncCollectiveTensor"])
def test_a_dumps_tensors_may_be_of_a_subclass(tmp_path, diff, load_module, kind):
    model, x = load_module(EXAMPLE / "original.py").Model(), torch.randn(8, 32)
    for folder in ("gpu", "npu"):
        with record(model, tmp_path / folder):
            model(x)
        model.blocks[1].act.approximate = "tanh"
        file = tmp_path / folder / "dump.json"
        file.write_text(file.read_text().replace('"torch.Tensor"', f'"torch.distributed.{kind}"'))
    assert "First: Module.blocks.1.act." in diff(tmp_path / "npu", tmp_path / "gpu", "--first").out
    model.blocks[1].act.approximate = "none"
    assert locate(tmp_path / "npu", model).first.path == "blocks.1.act"


def test_first_compares_statistics_where_a_dump_has_no_tensors(tmp_path, diff):
    def write(name, largest):
        tensor = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [4], "Min": 0.0, "Mean": 1.0, "Norm": 3.0}
        call = {
            "input_args": [{**tensor, "Max": 2.0}, {"type": "str", "value": 'a "NaN'}],
            "output": [{**tensor, "Max": largest}],
        }
        (tmp_path / name).mkdir()
        (tmp_path / name / "dump.json").write_text(json.dumps({"data": {"Functional.relu.0.forward": call}}))
        return tmp_path / name

    run = diff(write("npu", math.nan), write("gpu", 2.0), "--first")
    assert "First: Functional.relu.0.forward.output.0: NaN or infinity starts here" in run.out
    assert (run.status, "by their statistics alone" in run.out) == (1, True)


def test_judge_takes_a_modules_weights_from_a_checkpoint(tmp_path):
    (tmp_path / "model.py").write_text("import torch\nModel = lambda: torch.nn.Linear(16, 4)\n")
    layer, x = torch.nn.Linear(16, 4).bfloat16(), torch.randn(8, 16).bfloat16()
    save_file(
        {f"layers.3.{name}": weight * 2 for name, weight in layer.state_dict().items()}, tmp_path / "w.safetensors"
    )
    torch.save({"input": x}, tmp_path / "x.pt")
    torch.save(layer(x).detach() * 2, tmp_path / "y.pt")
    command = ["judge", "--reference=model.py", "--inputs=x.pt", "--output=y.pt", "--weights=w.safetensors"]
    run = lastbit(*command, "--weights-prefix=layers.3", cwd=tmp_path)
    assert (run.status, "y is sound" in run.out) == (0, True), run.out + run.err
    run = lastbit(*command, cwd=tmp_path)
    assert (run.status, "holds no weight; try --weights-prefix layers.3" in run.err) == (2, True), run.out + run.err
