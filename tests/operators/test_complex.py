"""Complex tensors, and Fourier transforms."""

import math

import numpy as np
import pytest
import torch

import lastbit


def z(*shape, dtype=torch.complex64):
    return torch.randn(*shape, dtype=dtype)


def by_numpy(function):
    return lambda *tensors: torch.from_numpy(function(*(x.resolve_conj().numpy() for x in tensors)))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "tanh", "asin", "abs", "angle", "reciprocal"])
def test_numpys_functions_pass_and_the_conjugates_fail(name, dtype):
    own, reference, x = getattr(np, name.replace("asin", "arcsin")), getattr(torch, name), z(200, dtype=dtype)
    result = lastbit.check(by_numpy(own), reference, (x,))
    assert (result.verdict, result.basis) == ("sound", "formula")
    assert lastbit.check(by_numpy(lambda x: own(x.conj()) * 1.001), reference, (x,)).verdict == "wrong"


def test_the_budget_is_on_the_modulus():
    def three_products(a, b):
        real, imag = a.real * b.real, a.imag * b.imag
        return torch.complex(real - imag, (a.real + a.imag) * (b.real + b.imag) - real - imag)

    a, b = (torch.complex(torch.randn(500), 1e-4 * torch.randn(500)) for _ in range(2))
    assert lastbit.check(three_products, torch.mul, (a, b)).verdict == "sound"


def test_a_gradient_without_its_conjugate_is_wrong():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, conjugates):
            ctx.slope = 2 * (x.conj() if conjugates else x)
            return x * x

        @staticmethod
        def backward(ctx, g):
            return g * ctx.slope, None

    assert lastbit.check(lambda x: Square.apply(x, True), torch.square, (z(50),), grad=True).verdict == "sound"
    assert lastbit.check(lambda x: Square.apply(x, False), torch.square, (z(50),), grad=True).verdict == "wrong"


def test_a_kernel_that_reads_a_conjugated_view_as_it_is_stored_is_wrong():
    def stored(x):
        return 2 * (x.conj() if x.is_conj() else x)

    assert lastbit.check(stored, lambda x: 2 * x, (z(50),)).verdict == "sound"
    assert lastbit.check(stored, lambda x: 2 * x, (z(50).conj(),)).verdict == "wrong"
    assert lastbit.check(lambda x: x + x, lambda x: 2 * x, (z(50).conj(),)).verdict == "sound"


def test_compare_takes_complex_tensors():
    x = z(50)
    assert lastbit.compare(x.conj(), x.conj().resolve_conj().numpy(), rule="bitwise").passed
    assert not lastbit.compare(x.conj(), x, rule="bitwise").passed


def radix_two(x, twiddle=lambda w: w):
    if (n := x.shape[-1]) == 1:
        return x
    even, odd = radix_two(x[..., ::2], twiddle), radix_two(x[..., 1::2], twiddle)
    odd = odd * twiddle(torch.exp(-2j * math.pi / n * torch.arange(n // 2, dtype=torch.float64))).to(x.dtype)
    return torch.cat([even + odd, even - odd], -1)


def test_a_transform_in_another_order_passes_and_narrow_twiddles_do_not():
    def narrow(w):
        return torch.complex(w.real.half().float(), w.imag.half().float())

    x = z(3, 64) + 10
    assert lastbit.check(radix_two, torch.fft.fft, (x,), grad=True).verdict == "sound"
    assert lastbit.check(lambda x: radix_two(x, narrow), torch.fft.fft, (x,)).verdict in ("lossy", "wrong")
    assert lastbit.check(lambda x: radix_two(x, torch.conj), torch.fft.fft, (x,)).verdict == "wrong"


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "fft2", "rfftn", "irfftn"])
@pytest.mark.parametrize("length", [10, 97, 360])
def test_numpys_transforms_pass_with_the_same_normalisation_only(name, length):
    x = torch.randn(4, length) if name.startswith("r") else z(4, length)
    own, reference = getattr(np.fft, name), getattr(torch.fft, name)
    result = lastbit.check(by_numpy(own), reference, (x,))
    assert (result.verdict, result.basis) == ("sound", "formula")
    assert lastbit.check(by_numpy(lambda x: own(x, norm="ortho")), reference, (x,)).verdict == "wrong"


def test_a_transform_is_no_matrix_product_that_may_use_tf32():
    x = torch.randn(4, 64)
    assert lastbit.check(lambda x: torch.fft.rfft(x.bfloat16().float()), torch.fft.rfft, (x,)).verdict == "lossy"
