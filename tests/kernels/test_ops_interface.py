"""`lastbit.ops` as a caller meets it: modes, kinds of tensor, `out=`, autograd, empty tensors and errors."""

from __future__ import annotations

import math
import os
import subprocess
import sys
import threading
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kernel_support import LAYOUTS, Run, assert_same_bits, randn, same_bits, torch_gradient

from lastbit import ops

FLAG = "FLAGS_use_accuracy_compatible_kernel"

# Each takes a tensor of shape [2, 4, 5, 7].
OPERATORS: dict[str, Callable[..., Any]] = {
    "p_norm": lambda x, **options: ops.p_norm(x, 2.5, (0, -1), **options),
    "p_norm_backward": lambda x, **options: ops.p_norm_backward(x[0], x, x[1], 2.5, 0, **options),
    "pool": lambda x, **options: ops.adaptive_avg_pool2d(x, (2, 9), **options),
    "pool_backward": lambda x, **options: ops.adaptive_avg_pool2d_backward(x[:, :, :3, :4], x, **options),
    "group_norm": lambda x, **options: ops.group_norm(x, 2, x[0, :, 0, 0], x[1, :, 1, 1], **options),
    "group_norm_backward": lambda x, **options: ops.group_norm_backward(x, x, 2, x[0, :, 0, 0], 0.5, **options)[0],
}
each_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)


def sample(dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return randn((2, 4, 5, 7), dtype)


@pytest.mark.parametrize("name", ["p_norm_backward", "pool_backward"])
def test_the_argument_beats_the_context_which_beats_the_environment(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    operator, x = OPERATORS[name], sample(torch.bfloat16).abs()
    accurate, compatible = operator(x, compatible=False), operator(x, compatible=True)
    assert not same_bits(accurate, compatible).all()
    assert_same_bits(operator(x), accurate)
    with ops.compatible_mode():
        assert_same_bits(operator(x), compatible)
        assert_same_bits(operator(x, compatible=False), accurate)
    monkeypatch.setenv(FLAG, "1")
    assert_same_bits(operator(x), compatible)
    with ops.compatible_mode(False):
        assert_same_bits(operator(x), accurate)
    monkeypatch.setenv(FLAG, "0")
    assert_same_bits(operator(x), accurate)


def test_the_context_restores_the_old_mode_and_stays_in_its_thread() -> None:
    seen = []
    with ops.compatible_mode():
        with pytest.raises(KeyError), ops.compatible_mode(False):
            raise KeyError
        thread = threading.Thread(target=lambda: seen.append(ops.is_compatible()))
        thread.start()
        thread.join()
        seen.append(ops.is_compatible())
    assert [*seen, ops.is_compatible()] == [False, True, False]


@each_operator
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_compatible_mode_leaves_wide_dtypes_alone(
    run: Run, operator: Callable[..., Any], dtype: torch.dtype
) -> None:
    x = sample(dtype)
    with ops.compatible_mode():
        compatible = run(operator, x)
    assert_same_bits(compatible, run(operator, x))


def test_autograd_uses_the_mode_of_the_forward_call() -> None:
    x = sample(torch.float16).requires_grad_()
    with ops.compatible_mode():
        norm, pooled = ops.p_norm(x, 3, 1), ops.adaptive_avg_pool2d(x, 3)
    for result, backward in [
        (norm, lambda grad: ops.p_norm_backward(grad, x, norm, 3, 1, compatible=True)),
        (pooled, lambda grad: ops.adaptive_avg_pool2d_backward(grad, x, True)),
    ]:
        grad = torch.randn_like(result)
        assert_same_bits(torch.autograd.grad(result, x, grad)[0], backward(grad))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_gradients_agree_with_finite_differences(layout: torch.memory_format) -> None:
    x = randn((2, 4, 3, 2), torch.float64).contiguous(memory_format=layout).requires_grad_()
    weight, bias = (randn((4,), torch.float64).requires_grad_() for _ in range(2))
    for p in (1, 1.5, 2, 3, -1, math.inf):
        assert torch.autograd.gradcheck(ops.p_norm, (x, p, (1, 3), p == 2))
    assert torch.autograd.gradcheck(ops.adaptive_avg_pool2d, (x, (2, 5)))
    for arguments in [(x, 2, weight, bias), (x, 4), (x.detach(), 1, None, bias), (x, 2, weight.detach())]:
        assert torch.autograd.gradcheck(ops.group_norm, arguments)


def test_a_broadcast_gradient_and_a_second_derivative() -> None:
    x = sample().requires_grad_()
    (gradient,) = torch.autograd.grad(ops.p_norm(x, 3, 1).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()
    ops.adaptive_avg_pool2d(x, 3).sum().backward()
    torch.testing.assert_close(x.grad, torch_gradient(F.adaptive_avg_pool2d, x, torch.ones(2, 4, 3, 3), 3))


def test_results_have_pytorchs_shapes_and_layouts() -> None:
    x = sample()
    for dim in (None, (), 0, -1, [1, 3], np.int64(2)):
        for keepdim in (False, True):
            torch.testing.assert_close(ops.p_norm(x, 3, dim, keepdim), torch.linalg.vector_norm(x, 3, dim, keepdim))
    assert ops.p_norm(torch.tensor(-2.0), 3, -1, True).tolist() == 2
    for layout in LAYOUTS:
        x = x.contiguous(memory_format=layout)
        for ours, theirs in [
            (ops.adaptive_avg_pool2d(x, (None, 3)), F.adaptive_avg_pool2d(x, (None, 3))),
            (ops.group_norm(x, 2), F.group_norm(x, 2)),
        ]:
            torch.testing.assert_close(ours, theirs, check_stride=True)


@each_operator
def test_views_give_the_results_of_their_copies(run: Run, operator: Callable[..., Any]) -> None:
    negated = torch.complex(sample(), sample()).conj().imag
    for x in (randn((2, 4, 10, 8), torch.float32)[:, :, ::2, 1:], sample()[:, :, :1].expand(2, 4, 5, 7), negated):
        torch.testing.assert_close(run(operator, x), operator(x.resolve_neg().contiguous()))


@each_operator
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_numpy_arrays(operator: Callable[..., Any], dtype: Any) -> None:
    x = sample(getattr(torch, np.dtype(dtype).name))
    array, expected = x.double().numpy().astype(dtype), operator(x).double().numpy()
    backwards = array[::-1, :, :, ::-1].copy()[::-1, :, :, ::-1]
    swapped = array if dtype is ml_dtypes.bfloat16 else array.astype(array.dtype.newbyteorder())
    for each in (array, backwards, swapped):
        result = operator(each)
        assert isinstance(result, np.ndarray) and result.dtype == dtype
        np.testing.assert_array_equal(result.astype(np.float64), expected)


def test_dense_arrays_are_not_copied() -> None:
    x = np.ones((8, 64, 64, 32), np.float32).transpose(0, 3, 1, 2)
    out = np.empty_like(x)
    tracemalloc.start()
    ops.group_norm(x, 4, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 100 and not out.any()


@each_operator
def test_paddle_tensors(operator: Callable[..., Any]) -> None:
    paddle = pytest.importorskip("paddle")
    for x in (sample(), sample(torch.bfloat16)):
        plain = paddle.to_tensor(x.float().permute(0, 2, 3, 1).numpy()).astype(str(x.dtype).removeprefix("torch."))
        for tensor in (plain.transpose([0, 3, 1, 2]), plain.transpose([0, 3, 1, 2]).contiguous()):
            result = operator(tensor)
            assert isinstance(result, paddle.Tensor) and result.dtype == tensor.dtype
            torch.testing.assert_close(torch.from_numpy(result.astype("float32").numpy()).to(x.dtype), operator(x))


class Foreign:
    """A tensor of some other library, which speaks DLPack and the array API."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = torch.from_dlpack(tensor)

    def __dlpack__(self, **options: Any) -> Any:
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.tensor.__dlpack_device__()

    def __array_namespace__(self) -> Any:
        return type("Namespace", (), {"from_dlpack": Foreign})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dlpack_tensors(dtype: torch.dtype) -> None:
    x = sample(dtype)
    result = ops.group_norm(Foreign(x), 2)
    assert isinstance(result, Foreign)
    assert_same_bits(result.tensor, ops.group_norm(x, 2))


@each_operator
def test_out_is_filled_and_nothing_around_it(operator: Callable[..., Any]) -> None:
    x = sample(torch.float16)
    expected = operator(x)
    for step in (1, 2):
        memory = torch.full((expected.numel() * step + 128,), 7.0, dtype=x.dtype)
        out = memory[64:-64:step].view(expected.shape)
        assert operator(x, out=out) is out
        assert_same_bits(out, expected)
        assert out.fill_(7) is out and (memory == 7).all()


def test_autograd_notices_that_out_was_overwritten() -> None:
    x, saved = sample().requires_grad_(), sample()
    product = x * saved
    ops.group_norm(sample(), 2, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_empty_tensors_behave_as_in_pytorch(run: Run) -> None:
    cases: list[tuple[Any, Any, tuple[int, ...], tuple[Any, ...]]] = []
    for p, dim in [(0, 0), (1, None), (2, 0), (0.5, 0), (3, 1), (-1, 1), (math.inf, 1)]:
        cases.append((ops.p_norm, torch.linalg.vector_norm, (0, 3), (p, dim)))
    for shape, size in [((0, 2, 3, 3), 2), ((1, 0, 3, 3), 2), ((0, 3, 3), 1), ((1, 2, 0, 3), 1)]:
        cases.append((ops.adaptive_avg_pool2d, F.adaptive_avg_pool2d, shape, (size,)))
    cases.append((ops.group_norm, F.group_norm, (0, 4, 3), (2,)))
    # PyTorch 2.12 gives an empty result for empty groups, where 2.16 raises.
    group_norm = F.group_norm if torch.__version__ < "2.13" else lambda x, groups: x
    cases += [(ops.group_norm, group_norm, shape, (2,)) for shape in [(2, 0, 3), (2, 4, 0)]]
    for ours, theirs, shape, arguments in cases:
        x = torch.zeros(shape)
        expected = theirs(x, *arguments)
        assert_same_bits(run(ours, x, *arguments), expected, (shape, arguments))
        assert run(torch_gradient, ours, x, torch.ones_like(expected), *arguments).shape == shape
    for x in (torch.zeros(0, 4, 3), torch.zeros(2, 4, 0)):
        assert [each.tolist() for each in run(ops.group_norm_backward, x, x, 2)[1:]] == [[0] * 4] * 2


X = torch.ones(2, 4, 5, 7)
BAD_CALLS: list[tuple[Callable[[], object], str]] = [
    (lambda: ops.p_norm(X, math.nan), "p_norm: p is NaN"),
    (lambda: ops.p_norm(X, 2, 4), "p_norm: dim 4 is out of range for shape [2, 4, 5, 7]"),
    (lambda: ops.p_norm(X, 2, -5), "p_norm: dim -5 is out of range"),
    (lambda: ops.p_norm(X, 2, (1, -3)), "p_norm: dim [1, -3] names axis 1 twice"),
    (lambda: ops.p_norm(X[:0], math.inf), "p_norm: p = inf has no value over an empty axis"),
    (lambda: ops.p_norm(X[:0], -1, 0), "p_norm: p = -1 has no value over an empty axis"),
    (lambda: ops.p_norm(X.int(), 2), "p_norm: takes float16, bfloat16, float32 or float64, not int32"),
    (lambda: ops.p_norm([1.0], 2), "expected a PyTorch, Paddle, NumPy or DLPack tensor, not list"),
    (lambda: ops.p_norm(X.to("meta"), 2), "not torch.strided on meta"),
    (lambda: ops.p_norm(X.to_sparse(), 2), "not torch.sparse_coo on cpu"),
    (lambda: ops.p_norm(X, 2, 0, out=X[0]), "p_norm: out shares memory with an input"),
    (lambda: ops.p_norm(X, 2, out=torch.ones(1)), "p_norm: out has shape [1], but x of shape [2, 4, 5, 7] needs []"),
    (lambda: ops.p_norm(X, 2, 0, out=torch.ones(1).expand(4, 5, 7)), "overlaps itself"),
    (lambda: ops.p_norm(X, 2, out=np.broadcast_to(np.float32(0), ())), "out is read-only"),
    (lambda: ops.p_norm(X.clone().requires_grad_(), 2, out=torch.ones(())), "p_norm: out= cannot be differentiated"),
    (lambda: ops.p_norm_backward(X[0], X, X[0], 2, 1), "p_norm_backward: grad has shape [4, 5, 7]"),
    (lambda: ops.p_norm_backward(X[0], X, X[0].half(), 2, 0), "p_norm_backward: norm is float16, but x is float32"),
    (
        lambda: ops.adaptive_avg_pool2d(X, (2, 0)),
        "adaptive_avg_pool2d: the output size must be positive, but is [2, 0]",
    ),
    (lambda: ops.adaptive_avg_pool2d(X, -1), "adaptive_avg_pool2d: the output size must be positive, but is -1"),
    (lambda: ops.adaptive_avg_pool2d(X, (1, 2, 3)), "adaptive_avg_pool2d: the output size needs a height and a width"),
    (lambda: ops.adaptive_avg_pool2d(X, 1 << 40), "is too large to address"),
    (lambda: ops.adaptive_avg_pool2d(X[0, 0], 2), "adaptive_avg_pool2d: x needs 3 or 4 axes, but has shape [5, 7]"),
    (lambda: ops.adaptive_avg_pool2d(X[:, :, :0], 2), "adaptive_avg_pool2d: x of shape [2, 4, 0, 7] has no pixels"),
    (lambda: ops.adaptive_avg_pool2d_backward(X[:1], X), "adaptive_avg_pool2d_backward: grad has shape [1, 4, 5, 7]"),
    (lambda: ops.adaptive_avg_pool2d_backward(X[0, 0], X), "adaptive_avg_pool2d_backward: grad needs 3 or 4 axes"),
    (lambda: ops.group_norm(X, 3), "group_norm: 3 groups do not divide the channels of shape [2, 4, 5, 7]"),
    (lambda: ops.group_norm(X, 0), "group_norm: num_groups must be positive, but is 0"),
    (lambda: ops.group_norm(X, -2), "group_norm: num_groups must be positive, but is -2"),
    (lambda: ops.group_norm(X[0, 0, 0], 1), "group_norm: x needs at least 2 axes"),
    (lambda: ops.group_norm(X, 2, eps=-1), "group_norm: eps must be finite and not negative, but is -1"),
    (lambda: ops.group_norm(X, 2, torch.ones(5)), "group_norm: weight has shape [5]"),
    (lambda: ops.group_norm(X, 2, None, torch.ones(4).double()), "group_norm: bias is float64, but x is float32"),
    (lambda: ops.group_norm_backward(X[:1], X, 2), "group_norm_backward: grad has shape [1, 4, 5, 7]"),
    (lambda: ops.group_norm_backward(X, X, 3), "group_norm_backward: 3 groups do not divide"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=[message for _, message in BAD_CALLS])
def test_bad_input_is_a_clear_error(call: Callable[[], object], message: str) -> None:
    with pytest.raises((ValueError, TypeError)) as raised:
        call()
    assert message in str(raised.value)


def test_numpy_needs_no_framework_and_a_forked_child_still_computes() -> None:
    script = """if True:
        import os, sys, numpy, lastbit
        x = numpy.ones(1 << 22, numpy.float32)
        assert lastbit.ops.p_norm(x, 2) == 2048 and not {"torch", "paddle"} & set(sys.modules)
        if hasattr(os, "fork"):
            if os.fork() == 0:
                os._exit(int(lastbit.ops.p_norm(x, 2) != 2048))
            assert os.wait()[1] == 0
    """
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def test_the_lower_instruction_sets_pass_too() -> None:
    files = [str(Path(__file__).with_name(f"test_ops_{name}.py")) for name in ("accuracy", "compatible")]
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", "-k", "cpu or identical", *files]
    children = [
        subprocess.Popen(command, env={**os.environ, "LASTBIT_SIMD": level}, stdout=subprocess.PIPE, text=True)
        for level in ("avx2", "sse2")
    ]
    reports = [child.communicate()[0] for child in children]
    assert [child.returncode for child in children] == [0, 0], "\n".join(reports)
