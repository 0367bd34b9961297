"""The definitions, workloads and solutions of FlashInfer-Bench and SOL-ExecBench."""

import json

import torch
from cli_support import lastbit, write_cases
from safetensors.torch import save_file

REFERENCE = """import torch
def make(sizes, device): return {"w": torch.full((sizes["width"],), sizes["scale"], device=device)}
def run(x, rows, w, scale): return (x[rows] * w).sum(1) * scale
"""
DEFINITION = {
    "name": "weighted",
    "axes": {
        "batch": {"type": "var"},
        "picked": {"type": "var"},
        "half": {"type": "const", "value": 16},
        "width": {"type": "expr", "expression": "2 * half"},
    },
    "inputs": {
        "x": {"shape": ["batch", "width"], "dtype": "float32"},
        "rows": {"shape": ["picked"], "dtype": "int64"},
        "w": {"shape": ["width"], "dtype": "float32"},
        "scale": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["picked"], "dtype": "float32"}},
    "custom_inputs_entrypoint": "make",
    "reference": REFERENCE,
}
WORKLOAD = {
    "uuid": "first",
    "axes": {"batch": 8, "picked": 4},
    "inputs": {
        "x": {"type": "random"},
        "rows": {"type": "safetensors", "path": "./blob/rows.safetensors", "tensor_key": "r"},
        "w": {"type": "custom"},
        "scale": {"type": "scalar", "value": 0.25},
    },
}


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_cases(path, lines)


def solution(path, code, helper="kernel.py"):
    sources = [{"path": "main.py", "content": "from kernel import go"}, {"path": helper, "content": code}]
    return write(
        path, {"name": path.stem, "definition": "a", "spec": {"entry_point": "main.py::go"}, "sources": sources}
    )


def with_blob(root):
    (root / "blob").mkdir()
    save_file({"r": torch.tensor([7, 0, 2, 5])}, root / "blob/rows.safetensors")
    return root


def test_a_trace_set_is_graded_on_the_axes_that_may_vary(tmp_path):
    write(with_blob(tmp_path) / "definitions/sum/weighted.json", DEFINITION)
    write(tmp_path / "workloads/sum/weighted.jsonl", {"definition": "weighted", "workload": WORKLOAD})
    right = solution(tmp_path / "solutions/right.json", "def go(x, i, w, s, y): y[:] = x[i, :32] @ w[:32] * s")
    short = solution(tmp_path / "solutions/short.json", "def go(x, i, w, s, y): y[:8] = x[i[:8]] @ w * s")
    options = [f"--impl={right}", f"--impl={short}", "--hunt=40", "--vary=shapes", "--json"]
    run = lastbit("check", tmp_path, *options, out=tmp_path / "out")
    told = json.loads(run.out)
    assert (run.status, told["passed"]) == (1, False), run.err
    assert [row["status"] for row in told["results"]] == ["PASSED", "INCORRECT_NUMERICAL"], told
    assert [fault["trigger"] for fault in told["results"][1]["faults"]] == ["rows.shape[0] is larger than 8"]


def test_a_problem_folder_and_its_bad_lines(tmp_path):
    definition = write(with_blob(tmp_path) / "weighted/definition.json", json.dumps(DEFINITION, indent=1))
    lines = [WORKLOAD, {**WORKLOAD, "axes": {"batch": 8}}, {**WORKLOAD, "axes": {"batch": 8, "picked": 5}}]
    write(tmp_path / "weighted/workload.jsonl", *lines)
    (kernel := tmp_path / "kernel.py").write_text("def run(a, b, c, d): return a[b] @ c * d")
    run = lastbit("check", definition, f"--impl={kernel}", out=tmp_path / "out")
    assert (run.status, run.labels("kernel"), run.records[0]["id"]) == (
        2,
        ["sound", *["skipped"] * 2],
        "weighted-1-normal",
    )
    assert "workload.jsonl:2: axis picked: the workload gives no size" in run.err
    assert "workload.jsonl:3: rows is " in run.err
    run = lastbit("check", definition, f"--impl={solution(tmp_path / 'out.json', '', '../kernel.py')}")
    assert (run.status, "lies outside the solution" in run.err) == (2, True)
