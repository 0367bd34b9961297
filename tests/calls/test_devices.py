"""Devices, without hardware."""

import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401  (with it, a newer NumPy reads bfloat16)
import numpy as np
import pytest
import torch
from call_support import verdict

import lastbit

HERE = Path(__file__).parent
needs_python_devices = pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="needs PyTorch's devices in Python")


@needs_python_devices
def test_on_a_toy_device():
    """A process has one accelerator, and keeps it."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", HERE / "on_toy_device.py"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


TASK = f"""
import sys, torch
sys.path.append({str(HERE)!r})
import toy_device
DEVICE = "toy"

class Model(torch.nn.Module):
    def forward(self, x):
        assert x.device.type == "toy"
        return x.exp()

def get_inputs():
    return [torch.randn(6, 40)[:, :20]]

def packed(x):
    return x.as_strided(x.shape, (20, 1)).exp()
"""


@needs_python_devices
def test_a_sweep_runs_a_reference_on_the_device_if_it_must(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    options = ["--impl=right=torch:toy", "--impl=task.py:packed", "--out=out", "--case-folders=0"]
    subprocess.run([sys.executable, "-m", "lastbit", "check", "task.py", *options], cwd=tmp_path, capture_output=True)
    results = json.loads((tmp_path / "out/results.jsonl").read_text())["impls"]
    assert [(result.get("verdict"), result["device"]) for result in results.values()] == [
        ("sound", "toy"),
        ("wrong", "toy"),
    ]
    assert results["packed"]["findings"][0]["kind"] == "strides"


HUNTED_TASK = f"""
import sys, torch
sys.path.append({str(HERE)!r})
import toy_device
DEVICE = "toy"

class Model(torch.nn.Module):
    def forward(self, x):
        if x.abs().max() > 10:
            open(f"refused_on_{{x.device.type}}", "w").close()
            raise ValueError("too large")
        return x.sin()

def get_inputs():
    return [torch.randn(6, 40)]
"""
HUNTED_KERNELS = """
import torch
DEVICE = "toy"

def right(x):
    return x.sin()

def faulting(x):
    if x.shape[-1] % 2:
        raise RuntimeError("CUDA error: unspecified launch failure")
    return x.sin()
"""


@needs_python_devices
def test_a_sweeps_hunt_keeps_refused_calls_from_the_device_and_reports_a_fault(tmp_path):
    (tmp_path / "task.py").write_text(HUNTED_TASK)
    (tmp_path / "k.py").write_text(HUNTED_KERNELS)
    options = ["--impl=k.py:faulting", "--impl=k.py:right", "--hunt=40", "--out=out"]
    subprocess.run([sys.executable, "-m", "lastbit", "check", "task.py", *options], cwd=tmp_path, capture_output=True)
    results = json.loads((tmp_path / "out/results.jsonl").read_text())["impls"]
    assert (results["faulting"]["status"], results["right"]["verdict"]) == ("error", "sound")
    assert "in the hunt, on" in results["faulting"]["reason"]
    assert [file.name for file in tmp_path.glob("refused_*")] == ["refused_on_cpu"]


def test_flash_attentions_logsumexp_has_a_formula():
    def plain(q, k, v):
        scores = (q @ k.mT / 4).masked_fill(torch.ones(9, 9).tril() == 0, -torch.inf)
        return scores.softmax(-1) @ v, scores.logsumexp(-1)

    def flash(q, k, v):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=True)

    result = lastbit.check(plain, flash, list(torch.randn(3, 2, 2, 9, 16)))
    assert (result.passed, result.basis) == (True, "formula"), result


class Foreign:
    """Like a CuPy array, it speaks DLPack and refuses to become a NumPy array."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __array__(self, *arguments, **options):
        raise TypeError("implicit conversion to a NumPy array is not allowed")


class OfLibrary(Foreign):
    """Its library can make one from any other's."""

    def __array_namespace__(self):
        return OfLibrary

    @staticmethod
    def from_dlpack(tensor):
        return OfLibrary(torch.from_dlpack(tensor))


def test_dlpack_arrays_that_numpy_cannot_read():
    x = torch.randn(8, 30)
    narrow = OfLibrary(x.bfloat16()[:, :20])
    assert lastbit.compare(Foreign(x), x).bit_equal_ratio == 1
    assert lastbit.compare(narrow, narrow.tensor).bit_equal_ratio == 1
    assert verdict(lambda x: Foreign(x.tensor.exp()), torch.exp, (narrow,)) == "sound"
    assert verdict(lambda x: Foreign(x.tensor.exp2()), torch.exp, (narrow,)) == "wrong"
    assert verdict(np.exp, torch.exp, (Foreign(x),)) == "sound"


@pytest.mark.parametrize("grad", [False, True])
def test_a_jax_kernel_may_donate_its_argument(grad):
    jax = pytest.importorskip("jax")
    x = jax.numpy.asarray(torch.randn(16, 64).numpy())
    kernels = [jax.jit(lambda x, n=n: jax.numpy.exp(x) * n, donate_argnums=0) for n in (1, 1.05)]
    assert [verdict(kernel, torch.exp, (x,), grad=grad) for kernel in kernels] == ["sound", "wrong"]
    assert not x.is_deleted()


def test_a_tpus_default_products_get_advice(monkeypatch):
    jax = pytest.importorskip("jax")
    a, b = (jax.numpy.asarray(torch.randn(64, 64).numpy()) for _ in range(2))

    def product(a, b):
        return a.astype("bfloat16").astype(a.dtype) @ b.astype("bfloat16").astype(b.dtype)

    assert "TPU" not in str(lastbit.check(product, torch.mm, (a, b)))
    monkeypatch.setattr("lastbit._adapters.jax_adapter.device", lambda _: "tpu:0")
    monkeypatch.setattr(jax, "devices", lambda _, own=jax.devices: own("cpu"))
    result = lastbit.check(product, torch.mm, (a, b))
    assert (result.verdict, "a TPU rounds" in str(result)) == ("lossy", True), result
    assert lastbit.check(product, torch.mm, (a, b), precision="bfloat16").passed


def test_paddle_runs_with_the_tensors_device_current(monkeypatch):
    paddle = pytest.importorskip("paddle")
    x, current, seen, to_tensor = paddle.randn([8, 16]), ["gpu:0"], set(), paddle.to_tensor
    monkeypatch.setattr("lastbit._adapters.paddle_adapter.device", lambda _: "gpu:1")
    monkeypatch.setattr(paddle, "to_tensor", lambda array, place: to_tensor(array))
    monkeypatch.setattr(paddle, "get_device", lambda: current[-1])
    monkeypatch.setattr(paddle, "set_device", current.append)
    monkeypatch.setattr(paddle.device, "synchronize", lambda name: None)

    def kernel(x):
        y = x.exp()
        y.register_hook(lambda _: seen.add(("backward", current[-1])))
        seen.add(("forward", current[-1]))
        return y

    assert lastbit.check(kernel, torch.exp, (x,), grad=True).passed
    assert (seen, current[-1]) == ({("forward", "gpu:1"), ("backward", "gpu:1")}, "gpu:0")
