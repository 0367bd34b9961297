"""The estimate from one run, against real PyTorch on many seeds."""

import pytest
import torch
import torch.nn.functional as F

from lastbit import _native
from lastbit._adapters.torch_adapter import to_native


def row_dot():
    a, b = torch.randn(2, 384, 64)
    truth = (a.double() * b.double()).sum(-1)
    return truth.float(), (a * b).sum(-1), truth


def rounded_once():
    x = torch.randn(2048) * 5
    return x, x.bfloat16(), x.double()


def gated():
    a, b = torch.randn(2, 2048).half()
    return F.silu(a) * b, (F.silu(a.float()) * b).half(), F.silu(a.double()) * b


def product():
    a, b = torch.randn(2, 32, 32).bfloat16()
    halves = a[:, :16] @ b[:16] + a[:, 16:] @ b[16:]
    return a @ b, halves, a.double() @ b.double()


def softmax():
    x = torch.randn(16, 128) * 3
    return x.softmax(-1), x.exp() / x.exp().sum(-1, keepdim=True), x.double().softmax(-1)


def runs(case, seeds):
    for seed in range(seeds):
        torch.manual_seed(seed)
        yield case()


def passes(run, atol, rtol):
    return torch.allclose(run[1].double(), run[0].double(), atol=atol, rtol=rtol)


def comparison(run):
    return _native.Comparison(*map(to_native, run), 1)


@pytest.mark.parametrize(
    ("case", "atol", "rtol", "is_flaky"),
    [
        (row_dot, 1e-8, 1e-4, True),
        (row_dot, 1e-5, 1e-4, False),
        (rounded_once, 0.06, 0, True),
        (rounded_once, 0.07, 0, False),
        (rounded_once, 0, 0.004, False),
        (gated, 1e-5, 1e-3, False),
        (gated, 3e-3, 0, True),
        (product, 0.07, 0.016, False),
        (softmax, 0, 2e-6, False),
    ],
)
def test_one_passing_run_tells_whether_other_seeds_fail(case, atol, rtol, is_flaky):
    every = list(runs(case, 300))
    passing = [run for run in every if passes(run, atol, rtol)]
    assert (len(passing) <= 0.99 * len(every)) == is_flaky
    flagged = sum(comparison(run).failure_chance(atol, rtol) >= 0.01 for run in passing[:50])
    assert flagged >= 35 if is_flaky else flagged <= 1


@pytest.mark.parametrize("case", [row_dot, rounded_once, gated, product, softmax])
@pytest.mark.parametrize("has_rtol", [True, False])
def test_the_suggested_tolerance_holds_on_other_seeds_and_is_tight(case, has_rtol):
    every = list(runs(case, 200))
    atol, rtol = comparison(every[0]).tightest(has_rtol)
    assert sum(not passes(run, atol, rtol) for run in every) <= 1
    assert not all(passes(run, atol / 20, rtol / 20) for run in every)
