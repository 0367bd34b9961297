"""The ways to emulate: `emulate`, pytest's flag, and the other jobs by themselves."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import lastbit

EXAMPLE = Path(__file__).parents[2] / "examples/triton/softmax.py"


@triton.autotune([triton.Config({"BLOCK": block}) for block in (16, 512, 256)], key=["count"])
@triton.jit
def gate_kernel(X, Y, count, gain, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 16)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, mask=at < count)
    tl.store(Y + at, (x * x) * gain + x, mask=at < count)


def gate(x, gain=3.0):
    y = torch.empty_like(x)
    gate_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x.contiguous(), y, x.numel(), gain)
    return y


def plain_gate(x):
    return (x * x) * 3 + x


def test_cuda_is_the_cpu_inside_the_block_alone():
    run, was_available = triton.JITFunction.run, torch.cuda.is_available()
    with lastbit.emulate("a100"):
        x = torch.randn(300, device="cuda", generator=torch.Generator("cuda")).cuda().to("cuda:0")
        assert x.is_cuda and torch.cuda.is_available() and torch.cuda.get_device_capability() == (8, 0)
        assert triton.runtime.driver.active.get_current_target().arch == 80
        assert torch.equal(gate(x), plain_gate(x))
        assert lastbit.check(gate, plain_gate, (x,)).emulated == "A100"
    assert (triton.JITFunction.run, torch.cuda.is_available(), x.is_cuda) == (run, was_available, False)
    assert not gate_kernel.cache


def test_a_configuration_that_the_autotuner_did_not_take_is_judged_too():
    def fixed_grid(x):
        y = torch.empty_like(x)
        gate_kernel[(triton.cdiv(len(x), 512),)](x, y, len(x), 3.0)
        return y

    x = torch.randn(1000)
    assert lastbit.check(gate, plain_gate, (x,)).passed
    result = lastbit.check(fixed_grid, plain_gate, (x,))
    assert result.verdict == "wrong" and result.reason.startswith("when the autotuner takes BLOCK=256")


def test_autocast_and_custom_operators_for_cuda():
    with lastbit.emulate():
        operator = torch.library.custom_op(
            "lastbit_tests::gate", gate, mutates_args=(), device_types="cuda", schema="(Tensor x) -> Tensor"
        )
        x = torch.randn(8, 8, device="cuda")
        assert torch.equal(operator(x), plain_gate(x))
        with torch.autocast("cuda"):
            assert (x @ x).dtype == torch.float16
        assert triton.testing.do_bench(lambda: gate(x)) > 0


def test_bad_input():
    with pytest.raises(ValueError, match="'tpu' is no known GPU: use v100"), lastbit.emulate("tpu"):
        pass
    with pytest.raises(RuntimeError, match="a GPU refuses the grid"), lastbit.emulate():
        gate_kernel[(1, 70000)](torch.zeros(4), torch.zeros(4), 4, 1.0)


class Gate(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_explain_and_locate_emulate_by_themselves():
    assert lastbit.explain(gate, plain_gate, (torch.randn(4096).bfloat16(),)).matched == 1
    original = torch.nn.Sequential(torch.nn.Linear(16, 16), Gate(plain_gate), Gate(plain_gate)).bfloat16()
    port = copy.deepcopy(original)
    port[1].function, port[2].function = gate, lambda x: gate(x, 3.1)
    assert lastbit.locate(port, original, torch.randn(32, 16).bfloat16()).first.path == "2"


def test_inductors_kernels(monkeypatch, tmp_path):
    config = pytest.importorskip("torch._inductor.config")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with config.patch(cpu_backend="triton", compile_threads=1):
        result = lastbit.check(torch.compile(plain_gate), plain_gate, (torch.randn(8, 100),))
    assert (result.verdict, result.emulated) == ("sound", "H100")


def python(*arguments, cwd=None, **variables):
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, cwd=cwd, env=os.environ | variables
    )


def test_a_suite_for_cuda_runs_under_the_flag(tmp_path):
    (tmp_path / "conftest.py").write_text("import torch\nassert torch.cuda.is_available()")
    (tmp_path / "test_softmax.py").write_text(EXAMPLE.read_text())
    run = python("-m", "pytest", "--lastbit-emulate", "h100", "-p", "no:cacheprovider", cwd=tmp_path)
    assert "2 passed" in run.stdout and "emulated on the CPU, for the H100" in run.stdout, run.stdout + run.stderr


def test_tritons_interpreter_is_not_trusted_with_bfloat16():
    script = f"""
import runpy, torch, lastbit
softmax, x = runpy.run_path({str(EXAMPLE)!r})["softmax"], torch.randn(4, 100)
judge = lambda x: lastbit.check(softmax, lambda x: x.softmax(-1), (x,))
print(judge(x.bfloat16()).verdict)
softmax(x)
print(judge(x).verdict)
judge(x.bfloat16())
"""
    run = python("-c", script, TRITON_INTERPRET="1")
    assert run.stdout.split() == ["sound", "sound"] and "unset TRITON_INTERPRET" in run.stderr, run.stderr


def test_a_sweep_says_that_it_emulated(tmp_path):
    (tmp_path / "kernels.py").write_text(EXAMPLE.read_text())
    model = "class Model(torch.nn.Module):\n    def forward(self, x):\n        return x.softmax(-1)"
    (tmp_path / "reference.py").write_text(f"import torch\n{model}")
    case = {"inputs": [{"name": "x", "type": "tensor", "dtype": "bfloat16", "shape": [4, 100]}]}
    (tmp_path / "cases.jsonl").write_text(json.dumps(case))
    arguments = ["--reference", "reference.py", "--impl", "kernels.py:softmax", "--out", "out"]
    run = python("-m", "lastbit", "check", "cases.jsonl", *arguments, cwd=tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
    (outcome,) = json.loads((tmp_path / "out/results.jsonl").read_text().splitlines()[0])["impls"].values()
    assert (outcome["verdict"], outcome["emulated"]) == ("sound", "H100")
