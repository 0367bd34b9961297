"""The CUDA kernels: that they compile, that they round as PyTorch's do on CUDA, and that they index correctly."""

from __future__ import annotations

import itertools
import math
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kernel_support import (
    DTYPES,
    HALVES,
    LAYOUTS,
    Array,
    Run,
    assert_same_bits,
    every_value,
    randn,
    same_bits,
    torch_gradient,
    windows,
)

from lastbit import ops

Round = Callable[[object], Array]


def test_every_variant_compiles_for_sm_80_and_sm_90() -> None:
    names = [str(dtype).removeprefix("torch.") for dtype in DTYPES]
    with ThreadPoolExecutor() as pool:
        variants = itertools.product(names, (80, 90), (False, True))
        cubins = list(pool.map(lambda variant: ops.cuda.compile(*variant), variants))
    assert len(set(cubins)) == 16
    for cubin in cubins:
        assert cubin.startswith(b"\x7fELF")
        assert all(kernel in cubin for kernel in (b"p_norm_backward", b"pool_backward", b"group_norm_backward"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs NVIDIA's wheel")
def test_the_wheels_nvrtc_comes_before_the_systems(tmp_path: Path) -> None:
    subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", tmp_path / "libnvrtc.so"], check=True)
    script = "import lastbit; lastbit.ops.cuda.compile('float32', 80)"
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}, check=True)


def test_an_unknown_architecture_is_an_error() -> None:
    with pytest.raises(RuntimeError, match="NVRTC cannot compile for sm_7"):
        ops.cuda.compile("float16", 7)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_gpu_without_one_is_an_error() -> None:
    with pytest.raises(RuntimeError, match="no GPU is available"):
        ops.cuda.require()


def rounding(dtype: torch.dtype) -> Round:
    storage = np.float16 if dtype == torch.float16 else ml_dtypes.bfloat16
    return lambda value: np.asarray(value, np.float32).astype(storage).astype(np.float32)


def model_pow(R: Round, x: Array, exponent: float) -> Array:
    if exponent in (0.5, -0.5, -1):
        return R({0.5: np.sqrt(x), -0.5: 1 / np.sqrt(x), -1: 1 / x}[exponent])
    special = {2.0: x * x, 3.0: R(x * x) * x, -2.0: 1 / R(x * x)}
    return R(special.get(float(R(exponent)), x.astype(np.float64) ** float(R(exponent))))


def model_p_norm_backward(R: Round, g: Array, x: Array, n: Array, p: float, dim: int) -> Array:
    sgn = (x > 0).astype(np.float32) - (x < 0)
    if p == 1:
        return R(sgn * g)
    if p == 2:
        return R(g * np.where(n == 0, 0, R(x / n)))
    if math.isinf(p):
        ties = (abs(x) == n) | np.isnan(x)
        return R(sgn * (R(g / R(ties.sum(dim, keepdims=True))) * ties))
    if p < 1:
        return R(R(sgn * np.where(x == 0, 0, model_pow(R, abs(x), p - 1)) * g) * model_pow(R, n, 1 - p))
    quotient = np.where(n == 0, 0, R(g / model_pow(R, n, p - 1)))
    if p < 2:
        return R(sgn * model_pow(R, abs(x), p - 1) * quotient)
    return R(R(x * model_pow(R, abs(x), p - 2)) * quotient)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(
    "p", [1, 2, math.inf, -math.inf, -2, -1, -1.0001, 0.3, 0.5, 1.5, 2.3, 2.5, 3, 4, 4.0001, 5, 5.0001]
)
def test_p_norm_backward_rounds_like_the_model(run_host_build: Run, dtype: torch.dtype, p: float) -> None:
    inputs = [(every_value(dtype).view(-1, 2), 1), (randn((33, 65), dtype), 0), (randn((33, 65), dtype, 100), 1)]
    inputs += [(torch.randint(-2, 3, (3, 7001)).to(dtype), 1), (torch.zeros(2, 3, dtype=dtype), 1)]
    for x, dim in inputs:
        norm = torch.linalg.vector_norm(x, p, dim, True)
        grad = randn(norm.shape, dtype)
        with np.errstate(all="ignore"):
            g, values, n = (each.float().numpy() for each in (grad, x, norm))
            expected = model_p_norm_backward(rounding(dtype), g, values, n, p, dim)
        actual = run_host_build(ops.p_norm_backward, grad, x, norm, p, dim, True, True)
        assert_same_bits(actual, torch.from_numpy(expected).to(dtype), (x.shape, dim))


def model_pooling(R: Round, x: Array, grad: Array, channels_last: bool) -> tuple[Array, Array]:
    """The pooled input and the gradient, with the atomic adds in row-major order of outputs."""
    pooled, gradient = np.zeros_like(grad), np.zeros_like(x)
    by_axis = [enumerate(windows(x.shape[axis], grad.shape[axis])) for axis in (2, 3)]
    for (i, rows), (j, columns) in itertools.product(*by_axis):
        window, g = x[:, :, rows, columns], grad[:, :, i : i + 1, j : j + 1]
        height, width = np.float32(window.shape[2]), np.float32(window.shape[3])
        total = window.reshape(*x.shape[:2], -1).cumsum(2, np.float32)[:, :, -1]
        pooled[:, :, i, j] = R(total * R(1 / R(height * width)) if channels_last else total / height / width)
        share = R(g * R(R(1 / R(height)) * R(1 / R(width)))) if channels_last else R(R(g / R(width)) / R(height))
        gradient[:, :, rows, columns] = R(gradient[:, :, rows, columns] + share)
    return pooled, gradient


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_pooling_rounds_like_the_model(run_cuda: Run, dtype: torch.dtype, layout: torch.memory_format) -> None:
    for image, size in itertools.product([(7, 7), (10, 3), (41, 39), (601, 2)], [(2, 5), (12, 4), (3, 3), (1, 2)]):
        x, grad = randn((2, 5, *image), dtype).contiguous(memory_format=layout), randn((2, 5, *size), dtype)
        expected = model_pooling(
            rounding(dtype), x.float().numpy(), grad.float().numpy(), layout == torch.channels_last
        )
        actual = (
            run_cuda(ops.adaptive_avg_pool2d, x, size, True),
            run_cuda(ops.adaptive_avg_pool2d_backward, grad, x, True),
        )
        for ours, model in zip(actual, expected, strict=True):
            assert_same_bits(ours, torch.from_numpy(model).to(dtype), (image, size))

    x, grad = randn((20, 50, 7, 6), dtype).contiguous(memory_format=layout), randn((20, 50, 1, 1), dtype)
    of_mean = (grad.float() * (1 / torch.tensor(42.0))).to(dtype).expand_as(x)
    assert_same_bits(run_cuda(ops.adaptive_avg_pool2d_backward, grad, x, True), of_mean)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
def test_the_default_mode_agrees_with_the_cpu_kernels(run_cuda: Run, dtype: torch.dtype) -> None:
    x, grad, weight = randn((4, 6, 30, 31), dtype), randn((4, 6, 30, 31), dtype), randn((6,), dtype)
    calls: list[tuple[Callable[..., torch.Tensor], tuple[object, ...]]] = [
        (ops.p_norm, (x, 2.3, 1)),
        (ops.p_norm_backward, (grad[:, 0], x, grad[:, 1], 2.3, 1)),
        (ops.adaptive_avg_pool2d, (x, (11, 40))),
        (ops.adaptive_avg_pool2d_backward, (grad[:, :, :7, :9], x)),
        (ops.group_norm, (x, 3, weight, weight)),
        (lambda *arguments: ops.group_norm_backward(*arguments)[0], (grad, x, 3, weight)),
    ]
    for function, arguments in calls:
        on_cuda, on_cpu = run_cuda(function, *arguments), function(*arguments)
        torch.testing.assert_close(on_cuda, on_cpu)
        assert same_bits(on_cuda, on_cpu).double().mean() > 0.99


def test_offsets_past_2_to_the_31(run_host_build: Run) -> None:
    # Only the pages that are touched take memory.
    x = torch.empty_strided((2, 4, 5, 7), (1 << 31, 35, 7, 1), dtype=torch.float16).copy_(
        randn((2, 4, 5, 7), torch.float16)
    )
    for function, arguments in [(ops.p_norm, (3, 0)), (ops.adaptive_avg_pool2d, (3,)), (ops.group_norm, (2,))]:
        assert_same_bits(run_host_build(function, x, *arguments), run_host_build(function, x.contiguous(), *arguments))


def test_window_products_past_2_to_the_31(run_cuda: Run) -> None:
    x = randn((1, 1, 1, 100_003), torch.float16)
    assert_same_bits(run_cuda(ops.adaptive_avg_pool2d, x, (1, 70_001)), ops.adaptive_avg_pool2d(x, (1, 70_001)))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_the_compatible_mode_matches_pytorch_on_a_gpu(run_gpu: Run, dtype: torch.dtype) -> None:
    x, grad = randn((65, 131), dtype), randn((65,), dtype)
    for p in (1, 1.5, 2, 3, 4, 5, math.inf, -math.inf, -1, 0.5, 2.3):
        norm = run_gpu(torch.linalg.vector_norm, x, p, 1)
        expected = run_gpu(torch_gradient, torch.linalg.vector_norm, x, grad, p, 1)
        assert_same_bits(run_gpu(ops.p_norm_backward, grad, x, norm, p, 1, False, True), expected, p)
    # These windows do not overlap, so the order of PyTorch's atomic adds does not matter.
    for layout in LAYOUTS:
        x, grad = randn((2, 8, 21, 25), dtype).contiguous(memory_format=layout), randn((2, 8, 7, 5), dtype)
        assert_same_bits(run_gpu(ops.adaptive_avg_pool2d, x, (7, 5), True), run_gpu(F.adaptive_avg_pool2d, x, (7, 5)))
        expected = run_gpu(torch_gradient, F.adaptive_avg_pool2d, x, grad, (7, 5))
        assert_same_bits(run_gpu(ops.adaptive_avg_pool2d_backward, grad, x, True), expected)


@pytest.mark.usefixtures("run_gpu")
def test_kernels_run_on_the_current_stream() -> None:
    x = torch.zeros(1 << 26, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        for _ in range(100):
            x += 1
        assert ops.p_norm(x, -math.inf).item() == 100
    with pytest.raises(ValueError, match="weight is on the CPU, but x is on cuda:0"):
        ops.group_norm(x[:8].view(2, 4), 2, torch.ones(4))
