"""Files as Ascend's tools write them: ranges, raw tensors, references, and msprobe's dumps."""

import json
import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cli_support import case, in_process, lastbit, tensor, write_cases
from safetensors.torch import load_file

NORMAL = {"name": "nd", "mean": [40, 60], "std": [2, 3]}


@pytest.fixture
def command(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(in_process, capfd)


def scalar(name, dtype, range_values, kind="scalar"):
    return {"name": name, "type": kind, "dtype": dtype, "shape": None, "range_values": range_values}


REFERENCES = {
    "ranges": """
    def forward(self, x, alpha, count, beta, full, pair, whole, unsigned, limit, listed):
        assert type(alpha) is float and type(count) is int and 25 < alpha < 75 and 25 < count < 75 and beta == 4
        return x * alpha
""",
    "layer": """
    def forward(self, x, channels):
        return torch.nn.Conv1d(x.shape[1], channels, 3)(x)
""",
    "groups": """
    def forward(self, a, b, offsets=None):
        return torch._grouped_mm(a, b, offs=offsets)

def get_input_groups():
    import json
    with open(__file__[:-2] + "json") as file:
        shapes = [[own["shape"] for own in json.loads(line)["inputs"]] for line in file]
    return [[torch.ones(a), torch.ones(b), torch.arange(1, b[0] + 1).int() * a[0] // b[0]] for a, b, _ in shapes]
""",
    "dropout": """
    def forward(self, x):
        return torch.nn.functional.dropout(torch.nn.LayerNorm(x.shape[1])(x), 0.5)
""",
}

KERNELS = """
import torch

class ModelNew(torch.nn.Module):
    def forward(self, x, channels):
        weight = torch.nn.init.kaiming_uniform_(torch.empty(channels, x.shape[1], 3), a=5**0.5)
        bias = torch.empty(channels).uniform_(-weight[0].numel() ** -0.5, weight[0].numel() ** -0.5)
        return torch.einsum("nclk,ock->nol", x.unfold(2, 3, 1), weight.to(x.dtype)) + bias[:, None]

def without_bias(x, channels):
    return torch.nn.Conv1d(x.shape[1], channels, 3, bias=False)(x)

def other_mask(x):
    return torch.layer_norm(x, x.shape[1:]) * (torch.rand(x.shape[::-1]).T < 0.5) * 2
"""


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ascend")
    (cases := folder / "cases").mkdir()
    for name, forward in REFERENCES.items():
        (cases / f"{name}.py").write_text(f"import torch\n\nclass Model(torch.nn.Module):{forward}")
    (folder / "kernel.py").write_text(KERNELS)
    ranges = case(
        tensor([4000], "fp32", range_values=NORMAL),
        scalar("alpha", "fp16", NORMAL),
        scalar("count", "int8", NORMAL),
        scalar("beta", "float", [-4, 4], "attr"),
        scalar("format", "non_param", "NZ", "attr"),
        tensor([9], "bf16", "full", range_values=["nan"]),
        tensor([99], "fp16", "pair", range_values=["-inf", "inf"]),
        tensor([4000], "int32", "whole", range_values=NORMAL),
        tensor([4000], "uint8", "unsigned", range_values={"name": "nd", "mean": -50, "std": 2}),
        tensor([3], "int16", "limit", range_values="-inf"),
        tensor([2, 2], "int64", "listed", value=[[3, 50], [70, 90]]),
    )
    write_cases(cases / "ranges_all_case.json", [ranges])
    write_cases(cases / "layer.json", [case(tensor([2, 4, 20]), channels=6)])
    write_cases(cases / "dropout.json", [case(tensor([100, 80]))])
    b, offsets = tensor([8, 16, 8], name="b"), tensor([8], "int32", "offsets")
    rows, batches = tensor([32, 16], name="a"), tensor([8, 4, 16], name="a")
    calls = [case(rows, b, offsets), case(batches, b), case(rows, b, offsets | {"range": [0, 32]})]
    write_cases(cases / "groups.json", calls)
    # Each kernel fits one reference, and raises on the cases of the others.
    kernels = [f"--impl=kernel.py{name}" for name in ("", ":without_bias", ":other_mask")]
    return lastbit(
        "check", "cases", "--impl=torch", *kernels, "--save", "--case-folders=0", cwd=folder, out=folder / "out"
    )


def record_of(run, source):
    return next(record for record in run.records if record["source"] == source)


def test_ranges_give_the_values_that_they_describe(swept):
    assert (swept.err, record_of(swept, "ranges_all_case.json")["impls"]["torch"]["verdict"]) == ("", "sound")
    drawn = load_file(swept.folder / "cases/ranges_all_case-1-normal/inputs.safetensors")
    for x in (drawn["x"], drawn["whole"].float()):
        assert (39.8 < x.mean() < 60.2, 1.9 < x.std() < 3.2) == (True, True)
    assert drawn["unsigned"].float().mean() == pytest.approx(50, abs=0.2)
    assert drawn["full"].isnan().all()
    assert set(drawn["pair"].tolist()) == {-math.inf, math.inf}
    assert (drawn["limit"].tolist(), drawn["listed"].tolist()) == ([-32768] * 3, [[3, 50], [70, 90]])


def test_a_layer_built_in_forward_has_the_same_weights_on_both_sides(swept):
    results = record_of(swept, "layer.json")["impls"]
    assert [results[name]["verdict"] for name in ("torch", "kernel", "without_bias")] == ["sound", "sound", "wrong"]
    assert results["kernel"]["basis"] == "formula"


def test_a_reference_that_is_random_otherwise_is_not_held_to_one_mask(swept):
    assert record_of(swept, "dropout.json")["impls"]["other_mask"]["verdict"] == "rounded"


def test_integers_that_the_reference_refuses_come_from_the_task_unless_the_case_gives_their_range(swept):
    results = [record["impls"]["torch"] for record in swept.records if record["source"] == "groups.json"]
    assert [own.get("verdict") for own in results[:2]] == ["sound", "sound"]
    assert ("get_input_groups()" in str(results[0]), "must not decrease" in results[2]["reason"]) == (True, True)
    drawn = load_file(swept.folder / "cases/groups-1-normal/inputs.safetensors")
    assert (drawn["offsets"].tolist(), drawn["a"].std() > 0.5) == (list(range(4, 33, 4)), True)


def test_a_repeated_refusal_is_summed_up(tmp_path, command):
    bad = [case(tensor([n], range_values={"name": "nd", "mean": [n, 0], "std": 1}), p=2) for n in range(1, 31)]
    write_cases(tmp_path / "cases.json", [*bad, case(tensor([4], "float17")), case(tensor([4]), p=2)])
    run = command("check", "cases.json", "--op=p_norm", "--out=out")
    assert [line.split(":")[2] for line in run.err.splitlines()] == ["1", "2", "31"]
    assert (run.status, "30 cases were refused like cases-1-normal: x: the range" in run.out) == (2, True)
    assert len((tmp_path / "out/results.jsonl").read_text().splitlines()) == 32


def save_raw(path, x):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(x.detach().contiguous().view(torch.uint8).numpy().tobytes())


def test_raw_tensors_take_their_dtypes_and_shapes_from_the_case(tmp_path, command):
    torch.manual_seed(0)
    x, weight, bias, upstream = (torch.randn(shape).bfloat16() for shape in [(2, 6, 40), 6, 6, (2, 6, 40)])
    y = F.group_norm(wide := x.double().requires_grad_(), 3, weight.double(), bias.double())
    files = {"in/input_x": x, "in/weight": weight, "in/input_2": bias, "y": y, "out/output": y, "negated": -y}
    files |= {"out/grad_x": torch.autograd.grad(y, wide, upstream.double())[0], "short": y[0]}
    for name, values in files.items():
        save_raw(tmp_path / f"{name}.bin", values.bfloat16())
    save_raw(tmp_path / "wide.bin", y.float())
    parameters = [tensor([6], "bf16", name) for name in ("weight", "bias")]
    write_cases(tmp_path / "c.json", [case(tensor([n, 6, 40], "bf16"), *parameters, num_groups=3) for n in (1, 2)])

    def judge(*options, verb="judge"):
        run = command(verb, "c.json", "--op=group_norm", "--inputs=in", *options)
        return run.status, run.out + run.err

    for options, status, text in [
        (["--only=2", "--output=y.bin"], 0, "y is sound"),
        (["--only=2", "--output=negated.bin"], 1, "negated is wrong"),
        (["--only=2", "--output=wide.bin", "--raw-dtype=float32", "--no-check-dtype"], 0, "wide is sound"),
        (["--output=y.bin"], 2, "there are 2 cases: say with --only N"),
        (["--only=1", "--output=y.bin"], 2, "x: it has 960 bytes, but bfloat16 [1, 6, 40] takes 480"),
        (["--only=2", "--output=short.bin"], 2, "it has 480 bytes, but bfloat16 [2, 6, 40] takes 960"),
    ]:
        found = judge(*options)
        assert (found[0], text in found[1]) == (status, True), found[1]
    assert judge("--only=2", "--output=y.bin", "--out=plans", verb="explain")[0] == 0
    assert json.loads((tmp_path / "plans/results.jsonl").read_text())["impls"]["y"]["plan"]["matched"] > 0.99

    save_raw(tmp_path / "in/upstream.bin", upstream)
    assert judge("--only=2", "--output=out")[0] == 0
    save_raw(tmp_path / "in/upstream.bin", -upstream)
    assert judge("--only=2", "--output=out")[0] == 1
    (tmp_path / "in/weight.bin").unlink()
    assert "the case's weight is missing" in judge("--only=2", "--output=y.bin")[1]


def entry(x, framework="torch", **more):
    dtype = str(x.dtype) if framework == "torch" else str(x.dtype)[6:].title().replace("Bf", "BF")
    figures = {"Max": x.max().item(), "Min": x.min().item(), "Mean": None, "Norm": None}
    if x.is_floating_point():
        figures |= {"Mean": x.double().mean().item(), "Norm": x.double().norm().item()}
    return {"type": f"{framework}.Tensor", "dtype": dtype, "shape": list(x.shape), **figures, **more}


def write_dump(folder, data):
    (folder / "rank0").mkdir(parents=True)
    (folder / "rank0/dump.json").write_text(json.dumps({"data": data}))
    return folder


def test_diff_compares_dumps_of_statistics(tmp_path, diff):
    x = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    x, ids = x - x.mean(), torch.tensor([0, 100_000])

    def against(name, y, *options, ids=ids, md5="a"):
        call = {"input_args": [entry(x > 0), entry(ids)], "output": [entry(y, md5=md5)]}
        return diff(write_dump(tmp_path / name, {"Torch.abs.0.forward": call}), tmp_path / "gpu", *options)

    run = against("gpu", x)
    assert (run.status, "accepts 3 tensors" in run.out, "by their statistics alone" in run.out) == (0, True, True)
    # The mean is almost zero, so rounding changes all its digits.
    assert against("rounded", x + 2e-7 * x.abs()).status == 0
    for run, text in [
        (against("shifted", torch.where(x.abs() < 1, x + 0.01, x)), "Mean 0.006"),
        (against("reshaped", x.reshape(10, 100)), "shapes differ: [10, 100] and [1000]"),
        (against("first", x.reshape(10, 100), "--first"), "First: Torch.abs.0.forward.output.0: shapes differ"),
        (against("ids", x, ids=torch.tensor([0, 100_001])), "Max 100001 against 100000"),
        (against("permuted", x, "--rule=bitwise", md5="b"), "the checksums differ"),
    ]:
        assert (run.status, "rejects 1 of 3" in run.out, text in run.out) == (1, True, True), run.out


def test_diff_pairs_mindspores_names_with_pytorchs(tmp_path, diff):
    names = [
        ("Cell.network.fc.Dense.forward.0", "Module.module.fc.Linear.forward.0"),
        ("Cell.network.norm.LayerNorm.forward.0", "Module.module.norm.LayerNorm.forward.0"),
        ("Mint.relu.0.forward", "Torch.relu.0.forward"),
        ("MintFunctional.relu.0.forward", "Functional.relu.0.forward"),
        ("Functional.abs.0.forward", "Torch.abs.0.forward"),
    ]
    values = [torch.linspace(1, 2 + nth, 50).bfloat16() for nth in range(len(names))]

    def dump(folder, framework, scale=1.0):
        data, is_torch = {}, framework == "torch"
        for pair, x in zip(names, values, strict=True):
            own = entry(x, framework, data_name=pair[is_torch] + (".pt" if is_torch else ".npy"))
            data[pair[is_torch]] = {"output": [own]}
            if "norm" in pair[0]:
                data[pair[is_torch]]["parameters"] = {"weight" if is_torch else "gamma": own}
        write_dump(tmp_path / folder, data)
        (files := tmp_path / folder / "rank0/dump_tensor_data").mkdir()
        for pair, x in zip(names, values, strict=True):
            if is_torch:
                torch.save(x * (scale if "abs" in pair[1] else 1), files / f"{pair[1]}.pt")
            else:
                np.save(files / f"{pair[0]}.npy", x.float().numpy())
        return tmp_path / folder

    mindspore, same, scaled = dump("ms", "mindspore"), dump("same", "torch"), dump("scaled", "torch", 1.5)
    for run in (diff(mindspore, same, "--rule=bitwise"), diff(same, mindspore, "--rule=bitwise")):
        assert (run.status, "accepts 6 tensors" in run.out) == (0, True), run.out
    failed = [name for name, pair in json.loads(diff(mindspore, scaled, "--json").out).items() if not pair["passed"]]
    assert failed == ["Functional.abs.0.forward.output.0"]
