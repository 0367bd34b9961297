import itertools
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from test_check import with_backward

import lastbit


def normal(*shape, dtype=torch.float32, mean=0, deviation=1):
    return lambda: (mean + deviation * torch.randn(shape)).to(dtype)


def running_total(x):
    total = torch.zeros_like(x[:, 0])
    for column in x.t():
        total = total + column
    return total


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def one_pass(x):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean = wide.mean(-1, keepdim=True)
    return ((wide - mean) * ((wide * wide).mean(-1, keepdim=True) - mean * mean + 1e-5).rsqrt()).to(x.dtype)


def long_chain(x):
    return torch.from_numpy(np.array(x.numpy().cumsum(-1)[:, -1]))


def mean_in_turn(x):
    centred = x - long_chain(x)[:, None] / x.shape[1]
    return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()


def changed(place, change):
    def kernel(x):
        y = x.exp()
        y[place] = change(y[place])
        return y

    return kernel


def row_sum(x):
    return x.sum(1)


IMAGES, HALF, BRAIN = normal(2, 6, 12, 14), torch.float16, torch.bfloat16
BORDER = F.pad(torch.zeros(2, 6, 10, 12), (1, 1, 1, 1), value=1).bool()

# The kernel, its reference and its input; then the verdict, a kind that it must get, and words of the evidence.
FAULTS = [
    (running_total, row_sum, normal(8, 2000, dtype=BRAIN, mean=1), "lossy", "narrow_accumulator", "bfloat16"),
    (running_total, row_sum, normal(64, 33, dtype=HALF), "lossy", "narrow_accumulator", "the error matches a"),
    (long_chain, row_sum, normal(8, 1 << 20, mean=9), "rounded", "narrow_accumulator", "one long chain"),
    (mean_in_turn, layer_norm, normal(8, 400000, mean=50), "rounded", "narrow_accumulator", "one long chain"),
    (one_pass, layer_norm, normal(16, 512, mean=300), "lossy", "unstable_form", "one-pass"),
    (
        one_pass,
        layer_norm,
        normal(4, 50000, dtype=HALF, mean=-200, deviation=2),
        "rounded",
        "unstable_form",
        "one-pass",
    ),
    (lambda x: (1 + x).log(), torch.log1p, normal(999, dtype=HALF, deviation=1e-3), "lossy", "unstable_form", "log1p"),
    (
        lambda x: x.square().sum(1).sqrt(),
        partial(torch.norm, dim=1),
        normal(8, 64, dtype=HALF, deviation=99),
        "lossy",
        "overflow",
        "range",
    ),
    (lambda x: x.sigmoid() * x, F.silu, normal(999, dtype=HALF), "rounded", "rounded_intermediate", "float16"),
    (
        lambda x: x * float(np.float32(3.3)),
        lambda x: x * 3.3,
        normal(99, dtype=torch.float64),
        "lossy",
        "rounded_intermediate",
        "3.3 to float32",
    ),
    (
        partial(torch.norm, p=30, dim=1),
        partial(torch.norm, p=30, dim=1),
        normal(8, 64, deviation=0.005),
        "lossy",
        "overflow",
        "zero",
    ),
    (
        lambda x: (0.5 + 0.5 * (x.float() / 2).tanh()).to(x.dtype),
        torch.sigmoid,
        normal(4096, dtype=BRAIN, deviation=5),
        "lossy",
        "unstable_form",
        "small results",
    ),
    (changed(BORDER, torch.sqrt), torch.exp, IMAGES, "wrong", "region", "border"),
    (changed((..., slice(-2, None)), torch.sqrt), torch.exp, IMAGES, "wrong", "region", "the last 2 of axis 3"),
    (changed((slice(None), 3), torch.sqrt), torch.exp, IMAGES, "wrong", "region", "index 3 of axis 1"),
    (changed(slice(2, None, 8), torch.sqrt), torch.exp, normal(999), "wrong", "region", "2 modulo 8"),
    (changed(..., lambda y: y * 1.25), torch.exp, IMAGES, "wrong", "scale", "1.25 times"),
    (changed(..., lambda y: y + 0.01), torch.exp, IMAGES, "wrong", "offset", "plus 0.01"),
    (changed(1, torch.neg), torch.exp, IMAGES, "wrong", "sign", "opposite sign"),
    (changed((1, 5), torch.zeros_like), torch.exp, IMAGES, "wrong", "unwritten", "never written"),
]


def evidence(result, kind):
    return " ".join(finding.evidence for finding in result.findings if finding.kind == kind)


@pytest.mark.parametrize(("kernel", "reference", "draw", "verdict", "kind", "words"), FAULTS)
def test_names_the_cause(kernel, reference, draw, verdict, kind, words):
    result = lastbit.check(kernel, reference, (draw(),))
    assert (result.verdict, words in evidence(result, kind)) == (verdict, True), result


def test_gives_no_finding_rather_than_a_guess():
    result = lastbit.check(torch.sinh, torch.exp, (IMAGES(),))
    assert (result.verdict, result.findings) == ("wrong", ())


def test_two_wrong_rows_are_no_period():
    spoilt = torch.zeros(64, 1).index_fill(0, torch.tensor([12, 63]), 1)
    result = lastbit.check(lambda x: x.relu() + spoilt, torch.relu, (torch.randn(64, 64),))
    assert (result.verdict, [finding.kind for finding in result.findings]) == ("wrong", ["offset"])


def test_reports_runs_that_differ_although_each_is_sound():
    orders = itertools.cycle([lambda x: x, lambda x: x.flip(1)])
    result = lastbit.check(lambda x: next(orders)(x).sum(1), row_sum, (torch.randn(64, 500),))
    assert (result.verdict, [finding.kind for finding in result.findings]) == ("sound", ["nondeterministic"])


def pool(x):
    return F.adaptive_avg_pool2d(x, (2, 5))


def pool_gradient(x, grad):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(pool(x), x, grad)[0]


def test_a_gradient_divided_by_the_wrong_window_gives_both_sums():
    def by_first_window(x, grad):
        return pool_gradient(x, grad * torch.tensor([2, 2, 3, 2, 2]) / 2)

    result = lastbit.check(with_backward(pool, by_first_window), pool, (torch.randn(1, 3, 7, 7),), grad=True)
    assert "the gradient sums to 33, but the upstream gradient to 30" in evidence(result, "gradient_sum")


def test_a_mirrored_gradient_keeps_its_sum_but_is_not_the_adjoint():
    mirrored = with_backward(pool, lambda x, grad: pool_gradient(x, grad).flip(-1))
    result = lastbit.check(mirrored, pool, (torch.randn(1, 3, 7, 7),), grad=True)
    assert evidence(result, "adjoint")
    assert not evidence(result, "gradient_sum")
