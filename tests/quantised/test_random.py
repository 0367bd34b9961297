"""Stochastic rounding and dropout."""

import pytest
import torch
import torch.nn.functional as F

import lastbit


def by_bits(x, noise_bits=16):
    noise = torch.randint(1 << noise_bits, x.shape, dtype=torch.int32)
    return ((x.view(torch.int32) + noise) & -65536).view(torch.float32).bfloat16()


def by_neighbours(x, format="bfloat16"):
    down, up = (lastbit.quantize(x, format, rounding=mode) for mode in ("down", "up"))
    return torch.where(torch.rand_like(x) * (up - down) < x - down, up, down).bfloat16()


def to_int8(x, noise=torch.rand_like):
    return (x * 20 + noise(x)).floor().to(torch.int8)


def dropout(x, p=0.1):
    return F.dropout(x, p)


def masked(x, p=0.1, scale=1 / 0.9, shape=None):
    return (x.float() * (torch.rand(shape or x.shape) >= p) * scale).to(x.dtype)


def seeded(x):
    return x * (torch.rand(x.shape, generator=torch.Generator().manual_seed(1)) >= 0.1) / 0.9


def residual(drop):
    return lambda x: drop(F.gelu(x)) + x.flip(0)


@pytest.mark.parametrize(
    ("kernel", "reference", "dtype"),
    [
        (by_bits, by_neighbours, torch.float32),
        (by_neighbours, by_bits, torch.float32),
        (to_int8, to_int8, torch.float32),
        (lambda x: by_neighbours(x, "e2m1"), lambda x: by_neighbours(x, "e2m1"), torch.float32),
        (masked, dropout, torch.bfloat16),
        (masked, dropout, torch.float32),
        (seeded, dropout, torch.float16),
        (residual(masked), residual(dropout), torch.bfloat16),
    ],
)
def test_right_kernels_pass(kernel, reference, dtype):
    result = lastbit.check(kernel, reference, (torch.randn(64, 256).to(dtype),))
    assert (result.verdict, result.row) == ("rounded", "statistical"), result


@pytest.mark.parametrize(
    ("kernel", "reference", "words"),
    [
        (lambda x: by_bits(x, 0), by_neighbours, "truncation"),
        (lambda x: x.bfloat16(), by_neighbours, "rounding to nearest"),
        (lambda x: by_bits(x, 15), by_neighbours, "further from zero"),
        (lambda x: by_bits(x, 18), by_neighbours, "neither"),
        (lambda x: to_int8(x, torch.zeros_like), to_int8, "biased downward"),
        (lambda x: masked(x, scale=1), dropout, "0.9 times"),
        (lambda x: masked(x, p=0.15), dropout, "not 90"),
        (lambda x: masked(x, p=0), dropout, "100%"),
        (lambda x: masked(x, shape=(1, 256)), dropout, "axis 0"),
    ],
)
def test_faults_are_told(kernel, reference, words):
    result = lastbit.check(kernel, reference, (torch.randn(64, 256),))
    assert result.verdict == "wrong" and words in result.reason, result


class FreshMask(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return masked(x)

    @staticmethod
    def backward(ctx, gradient):
        return masked(gradient)


def test_a_gradient_must_use_the_forward_mask():
    x = torch.randn(64, 256)
    assert lastbit.check(masked, dropout, (x,), grad=True).passed
    assert "other random draws" in lastbit.check(FreshMask.apply, dropout, (x,), grad=True).reason


def test_outputs_that_are_not_random_are_judged_as_usual():
    result = lastbit.check(
        lambda x: (masked(x), x.exp() * 1.001), lambda x: (dropout(x), x.exp()), (torch.randn(64, 256),)
    )
    assert result.outputs == {"output_0": "rounded", "output_1": "wrong"}


@pytest.mark.parametrize(
    ("function", "shape"),
    [(dropout, (8, 8)), (lambda x: dropout(x) @ x.T, (64, 256)), (lambda x: masked(x, shape=(2, 1)), (2, 8192))],
)
def test_too_little_evidence_is_undecided(function, shape):
    assert lastbit.check(function, function, (torch.randn(shape),)).verdict == "undecided"
