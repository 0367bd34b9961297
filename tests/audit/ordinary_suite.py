"""A suite that knows nothing of lastbit. `test_audit.py` audits it, and says what each test should get."""

import copy
import math
import types
import unittest

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import _disable_current_modes


def unseen(function):
    """A kernel that PyTorch's dispatcher never sees, as one in a compiled extension."""

    def kernel(*args, **kwargs):
        with _disable_current_modes():
            return function(*args, **kwargs)

    return kernel


def norm(x, eps):
    return (x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def via_numpy(x, function):
    out = torch.empty_like(x)
    out.detach().numpy()[...] = function(x.detach().numpy().astype(np.float32))
    return out


fast_norm, fast_matmul = unseen(norm), unseen(lambda a, b: (a.float() @ b.float()).to(a.dtype))
fast_scale_ = unseen(lambda x, factor: x.mul_(factor))


class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.slope = slope
        ctx.save_for_backward(y := via_numpy(x, np.tanh))
        return y

    @staticmethod
    def backward(ctx, grad):
        y = ctx.saved_tensors[0].detach().numpy()
        return via_numpy(grad, lambda g: g * (1 - y * y) * ctx.slope), None


class Layer(torch.nn.Linear):
    def forward(self, x):
        return fast_matmul(x, self.weight.T) + self.bias


def ratio_close(expected, got, ratio, small=1e-6):
    if (expected - got).abs().max().item() <= small:
        return
    error = (expected - got).float().square().mean().sqrt().item()
    assert error / (expected.float().square().mean().sqrt().item() + 1e-8) < ratio


def verbose_close(a, b, rtol, atol):
    count = (((a - b).abs() > atol + rtol * b.abs()) | (a.isnan() ^ b.isnan())).sum().item()
    if count >= 1:
        raise AssertionError(f"{count} elements differ")


@pytest.fixture(autouse=True)
def x():
    torch.manual_seed(0)
    return torch.randn(32, 128)


@pytest.mark.parametrize("rows", [8, 16, 32])
def test_cases(x, rows):
    x = x[:rows].bfloat16()
    assert_close(fast_norm(x, 1e-6), norm(x, 1e-6))


def test_reference_first(x):
    assert torch.allclose(F.gelu(x), via_numpy(x, lambda v: v / (1 + np.exp(-1.702 * v))), atol=0.05)


def test_only_a_probe_shows_it(x):
    x = x.half()
    assert_close(fast_norm(x, 1e-5), norm(x, 1e-6))


def test_in_place(x):
    expected = x * 3
    fast_scale_(x, 3)
    np.testing.assert_allclose(x[4:, ::2].numpy(), expected.numpy()[4:, ::2], rtol=1e-5)


@pytest.mark.parametrize("slope", [1, 1.002])
def test_gradient(x, slope):
    a, b, upstream = x.clone().requires_grad_(), copy.deepcopy(x).requires_grad_(), torch.randn_like(x)
    Tanh.apply(a, slope).backward(upstream)
    b.tanh().backward(upstream)
    assert_close(a.grad, b.grad, atol=1e-3, rtol=1e-2)


def test_modules_from_one_seed(x):
    torch.manual_seed(1)
    own = Layer(128, 16)
    torch.manual_seed(1)
    with torch.inference_mode():
        assert_close(own(x), torch.nn.Linear(128, 16)(x), atol=1e-4, rtol=1e-4)


def test_kernel_gets_a_cast(x):
    assert_close(fast_norm(x.half(), 1e-6).float(), norm(x, 1e-6), atol=1e-2, rtol=1e-2)


def test_ratio(x):
    a, b = x.half(), torch.randn(128, 32).half()
    ratio_close(a.float() @ b.float(), fast_matmul(a, b), ratio=0.02)


def test_early_return(x):
    ratio_close(x.tanh(), via_numpy(x, np.tanh), ratio=0.02)


def test_counted_mismatches(x):
    x = x.bfloat16()
    verbose_close(norm(x, 1e-6), fast_norm(x, 1e-6), rtol=0.02, atol=0.2)


def test_cosine(x):
    a, b = fast_norm(x.half(), 1e-6).float().flatten(), norm(x.half().float(), 1e-6).flatten()
    assert float(a @ b) / (a.norm().item() * b.norm().item()) > 0.99


def test_decibels(x):
    got, expected = fast_norm(x.half(), 1e-6), norm(x.half().float(), 1e-6)
    assert 20 * math.log10(expected.norm().item() / (expected - got).norm().item()) > 20


def test_scalars(x):
    assert unseen(torch.logsumexp)(x, (0, 1)).item() == pytest.approx(x.logsumexp((0, 1)).item(), rel=1e-3)


def numpy_error(a, b):
    return np.abs(a.numpy() - b.numpy()).max()


def numpy_close(a, b, limit):
    assert np.linalg.norm(a - b) <= limit * np.linalg.norm(b)


def test_measured_in_numpy(x):
    assert numpy_error(via_numpy(x, np.sin), x.sin()) < 0.01


def test_asserted_in_numpy(x):
    numpy_close(via_numpy(x, np.sin).numpy(), x.sin().numpy(), 0.03)


def test_copied_arrays(x):
    x = x.half()
    got, expected = fast_norm(x, 1e-6), norm(x, 1e-6)
    np.testing.assert_allclose(got.numpy().astype(np.float64), (expected * 1).numpy().astype(np.float64), 1e-2, 1e-3)


def test_isclose(x):
    assert torch.isclose(via_numpy(x, np.sin), x.sin(), atol=1e-3, rtol=1e-2).all()


def test_cosine_of_tensors(x):
    a, b = via_numpy(x, np.sin), x.sin()
    assert 1 - (a * b).sum() / (a.norm() * b.norm()) < 1e-3


class TestOfUnittest(unittest.TestCase):
    def test_largest(self):
        x = torch.randn(32, 128)
        self.assertLess((via_numpy(x, np.sin) - x.sin()).abs().max(), 0.01)


def test_vacuous(x):
    assert_close(via_numpy(x, lambda v: np.exp(v) / 1e4), x.exp() / 1e4, atol=0.01, rtol=0.01)


def test_flaky(x):
    x = (x * 1.6).bfloat16()
    assert (unseen(lambda x: (x.float() * 1.37).bfloat16())(x) - x.float() * 1.37).abs().max() < 0.02


def test_few_sums():
    torch.manual_seed(3)
    x = torch.randn(4, 1024)
    assert torch.allclose(unseen(lambda x: x.view(4, 32, 32).cumsum(1)[:, -1].sum(-1))(x), x.double().sum(-1).float())


def test_forgotten_clone(x):
    x.requires_grad_().tanh().sum().backward()
    expected = x.grad
    x.grad.zero_()
    Tanh.apply(x, 2).sum().backward()
    assert_close(x.grad, expected)
    x.requires_grad_(False)


def test_forgotten_abs(x):
    assert (via_numpy(x, np.exp) - x.exp()).max() < 1e-3


def test_shifted_input(x):
    assert_close(unseen(torch.softmax)(x + 100, -1), x.softmax(-1), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("eps", [1e-6, 2e-6])
def test_settings(x, eps):
    x = x.half()
    assert_close(unseen(lambda x, eps: norm(x, 1e-6))(x, eps), norm(x, eps))


def test_loop(x):
    for nth in range(12):
        assert_close(via_numpy(x, lambda v, nth=nth: np.sin(v) * (1 + 1e-3 * (nth == 11))), x.sin(), atol=1e-2, rtol=0)


@pytest.mark.lastbit_no_audit
def test_exempt(x):
    assert_close(via_numpy(x, np.tanh), x.erf(), atol=0.5, rtol=0)


def test_zeros_are_right(x):
    assert_close(via_numpy(x, lambda v: v - v), x - x)


def test_no_ancestry():
    assert_close(via_numpy(torch.tensor([0.0, 1.0]), np.exp), torch.tensor([1.0, math.e]))


def test_reference_in_numpy(x):
    np.testing.assert_allclose(via_numpy(x, np.tanh).numpy(), np.tanh(x.numpy()))


def test_two_kernels(x):
    assert_close(via_numpy(x, np.tanh), unseen(torch.tanh)(x))


def test_reference_reads_a_number(x):
    assert_close(unseen(lambda x: x / x.std())(x), x / x.bfloat16().std().item(), atol=0.1, rtol=0.1)


def test_input_for_another_result(x):
    weight = torch.randn(128).half()
    _, mean = unseen(lambda x, weight: (x * weight, x[:, 1:].mean(-1)))(x, weight)
    assert_close(mean, x.mean(-1), atol=0.1, rtol=0.1)


def test_noise_of_its_own(x):
    assert_close(via_numpy(x + 1e-3 * torch.randn_like(x), np.tanh), x.tanh(), atol=0.1, rtol=0.1)


def test_inputs_with_structure(x):
    p = x.softmax(-1)
    # It relies on rows that sum to one.
    assert_close(unseen(lambda p: 1 - p[:, 1:].sum(-1))(p) + 1, p[:, 0] + 1)


def test_quantised(x):
    weight = torch.randn(128, 16)
    scale = weight.abs().amax(0) / 127
    got = fast_matmul(x, (weight / scale).round().to(torch.int8)) * scale
    ratio_close(x @ weight, got, 0.05)


def test_wants_a_difference(x):
    assert not torch.allclose(via_numpy(x, np.sin), x.cos())
    assert (via_numpy(x, np.sin) - x.cos()).abs().max() > 0.1
    assert (via_numpy(x, np.exp) - x.sin().clamp(max=0) >= 0).all()
    assert (via_numpy(x, np.tanh) * x.sign() >= 0).all()
    assert not (x - x.flip(0)).isnan().any()
    with pytest.raises(AssertionError):
        assert_close(via_numpy(x, np.sin), x.cos())


def test_fails_a_right_kernel(x):
    assert_close(via_numpy(x, np.exp), x.double().exp().float(), atol=0, rtol=0)


def test_too_large(x):
    expected = x[0, :1]
    for _ in range(2000):
        expected = expected + 0
    assert_close(via_numpy(x[0, :1], np.copy), expected)


def test_what_a_mode_could_break(x):
    class Own(torch.Tensor):
        pass

    assert type(Own(x)) is Own
    assert_close((x != x.flip(0)).sum().item(), x.numel())
    assert torch.autograd.gradcheck(torch.sin, x[0, :3].double().requires_grad_())
    assert x.to_sparse().to_dense().sum().isfinite()
    with pytest.raises(TypeError, match="'int' object is not callable"):
        x.numel()()


def test_compiled(x):
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def kernel(x):
        y = x.exp()
        return y / (y + y.new_ones(()).item())

    assert_close(kernel(x), x.sigmoid())
    assert len(graphs) == 2


def test_tensors_in_an_object(x):
    plan = types.SimpleNamespace(x=x, out=torch.zeros_like(x))
    unseen(lambda plan: plan.out.add_(plan.x.cos()))(plan)
    assert_close(plan.out, x.cos())


def test_text_stays_text(x):
    assert_close(via_numpy(x, np.tanh), x.tanh(), msg="</pre><script>alert(1)</script>")
