"""One suite for every adapter. A framework's kernels are written in its own terms, and judged against PyTorch."""

import json
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import paddle
import pytest
import torch

import lastbit
from lastbit import _adapters
from lastbit._adapters import numpy_adapter

MODULES = {"torch": torch, "paddle": paddle, "numpy": np, "jax": jax.numpy}
DTYPES = (
    "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 int64 int32 int16 int8 uint8 bool complex64 complex128"
)
LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.transpose(2, 0, 1),
    "gaps": lambda x: x[:, ::2, 1:],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "no axes": lambda x: x[1, 2, 3, ...],
    "empty": lambda x: x[:, :0],
}


@pytest.fixture(params=MODULES)
def framework(request):
    return request.param


@pytest.fixture(params=["torch", "paddle", "jax"])
def with_autograd(request):
    return request.param


def tensor_of(framework, array):
    return _adapters.named(framework).from_native(numpy_adapter.to_native(array), "cpu")


def array_of(tensor):
    return numpy_adapter.from_native(_adapters.to_native(tensor))


def detached(x):
    return jax.lax.stop_gradient(x) if isinstance(x, jax.Array) else x.detach()


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", DTYPES.split())
def test_every_bit_pattern_crosses_unchanged(framework, name, layout):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    bits = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, 240 * dtype.itemsize, np.uint8)
    array = LAYOUTS[layout](bits.view(dtype).reshape(4, 6, 10))
    tensor = tensor_of(framework, array)
    assert _adapters.framework_of(tensor) == framework
    assert _adapters.named(framework).device(tensor) == "cpu"
    assert (str(tensor.dtype).rpartition(".")[2], tuple(tensor.shape)) == (name, array.shape)
    back = array_of(tensor)
    assert (back.dtype, back.shape, back.tobytes()) == (dtype, array.shape, array.tobytes())


@pytest.mark.parametrize("layout", ["dense", "transposed", "gaps", "broadcast"])
def test_the_framework_sees_the_values_and_the_strides(framework, layout):
    array = LAYOUTS[layout](normal(4, 6, 10))
    tensor = tensor_of(framework, array)
    strides = {"torch": lambda: tensor.stride(), "paddle": lambda: tensor.strides}.get(framework)
    assert tensor.tolist() == array.tolist()
    if framework != "jax":
        assert list(strides() if strides else np.array(tensor.strides) // 4) == [step // 4 for step in array.strides]


def test_bfloat16_has_its_values_in_the_framework(framework):
    tensor = tensor_of(framework, np.array([1.5, -3.0e38, 2.0**-100], ml_dtypes.bfloat16))
    wide = tensor.float() if framework == "torch" else tensor.astype("float32")
    assert wide.tolist() == pytest.approx([1.5, -3.0e38, 2.0**-100], rel=2**-8, abs=0)


@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_check_tells_a_right_kernel_from_a_wrong_one(framework, layout):
    module, x = MODULES[framework], tensor_of(framework, LAYOUTS[layout](normal(4, 6, 10)))
    right = lastbit.check(lambda x: module.tanh(x).sum(1), lambda x: torch.tanh(x).sum(1), (x,))
    wrong = lastbit.check(lambda x: module.tanh(x)[:, 1:].sum(1), lambda x: torch.tanh(x).sum(1), (x,))
    assert (right.verdict, wrong.verdict) == ("sound", "wrong")


def test_complex_tensors_are_judged(framework):
    module, x = MODULES[framework], tensor_of(framework, normal(6, 20).view(np.complex64))
    assert lastbit.check(lambda x: module.conj(x) * x * x, lambda x: x.conj() * x * x, (x,)).verdict == "sound"
    assert lastbit.check(lambda x: x * x * x, lambda x: x.conj() * x * x, (x,)).verdict == "wrong"


def test_a_reference_in_jax_has_its_truth_in_float64():
    x = tensor_of("jax", normal(16, 64))
    right, off = jax.nn.softmax, lambda x: jax.nn.softmax(x * 1.0001)
    assert lastbit.check(lambda x: jax.numpy.exp(jax.nn.log_softmax(x)), right, (x,), grad=True).passed
    assert lastbit.check(off, right, (x,), grad=True).verdict in ("wrong", "lossy")
    assert jax.numpy.zeros(1).dtype == np.float32


def test_a_reference_in_the_same_framework_serves(framework):
    module, x = MODULES[framework], tensor_of(framework, normal(50))
    assert lastbit.check(lambda x: module.sin(x), lambda x: module.sin(x), (x,)).verdict == "sound"
    assert lastbit.check(lambda x: x - x**3 / 6, lambda x: module.sin(x), (x,)).verdict == "wrong"


def test_a_kernel_may_change_its_input_but_not_the_callers(framework):
    def in_place(x):
        if framework == "jax":
            return x.at[0].set(0)
        x[0] = 0
        return x

    x = tensor_of(framework, normal(9))
    assert lastbit.check(in_place, lambda x: torch.cat([x[:1] * 0, x[1:]]), (x,), grad=framework != "numpy").passed
    assert x.tolist() == normal(9).tolist()


@pytest.mark.parametrize("layout", ["dense", "transposed"])
def test_gradients_are_judged(with_autograd, layout):
    array = LAYOUTS[layout](normal(4, 6, 10))
    inputs = (tensor_of(with_autograd, array), tensor_of(with_autograd, array[0, 0] + 1))

    def right(x, weight):
        return x * x * weight, x.argmax(-1)

    def half_detached(x, weight):
        return x * detached(x) * weight, x.argmax(-1)

    assert lastbit.check(right, right, inputs, grad=True).verdict == "sound"
    assert lastbit.check(half_detached, right, inputs).verdict == "sound"
    assert lastbit.check(half_detached, right, inputs, grad=True).verdict == "wrong"


def test_an_unused_input_has_a_gradient_of_zero(with_autograd):
    inputs = [tensor_of(with_autograd, normal(5)) for _ in range(2)]
    assert lastbit.check(lambda x, y: x + 1, lambda x, y: x + 1 + 0 * y, inputs, grad=["x", "y"]).verdict == "sound"
    assert lastbit.check(lambda x, y: x + detached(y), lambda x, y: x + y, inputs, grad=["x", "y"]).verdict == "wrong"


def test_numpy_says_that_it_has_no_gradients():
    with pytest.raises(TypeError, match="NumPy has no gradients"):
        lastbit.check(np.sin, torch.sin, (normal(5),), grad=True)


def test_an_npu_device_imports_its_extension(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(ImportError, match="torch_npu"):
        _adapters.named("torch").from_native(numpy_adapter.to_native(normal(2)), "npu:0")


KERNELS = """
import {0}

def right(x, p):
    assert type(x).__module__.startswith("{0}")
    return {1}.sqrt((x * x).sum())

def wrong(x, p):
    return right(x[1:], p)
"""


def test_a_file_gets_the_tensors_of_the_framework_that_it_imports(tmp_path):
    x = {"name": "x", "type": "tensor", "dtype": "float32", "shape": [8, 30]}
    (tmp_path / "cases.jsonl").write_text(json.dumps({"inputs": [x, {"name": "p", "type": "attr", "value": 2}]}))
    command = [sys.executable, "-m", "lastbit", "check", "cases.jsonl", "--op=p_norm", "--out=out", "--case-folders=0"]
    expected = {"torch": "sound", "paddle": "sound"}
    command += ["--impl=torch", "--impl=paddle"]
    for framework in MODULES:
        (tmp_path / f"in_{framework}.py").write_text(KERNELS.format(framework, MODULES[framework].__name__))
        command += [f"--impl={framework}_{name}=in_{framework}.py:{name}" for name in ("right", "wrong")]
        expected |= {f"{framework}_right": "sound", f"{framework}_wrong": "wrong"}
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 1
    results = json.loads((tmp_path / "out/results.jsonl").read_text())["impls"]
    assert {name: result.get("verdict", result["reason"]) for name, result in results.items()} == expected
