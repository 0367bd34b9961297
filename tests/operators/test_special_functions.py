"""The truth of each special function, against mpmath."""

import mpmath as mp
import pytest
import torch

import lastbit

S = torch.special

# PyTorch's function, mpmath's, and the range of the argument.
FUNCTIONS = {
    "airy_ai": (S.airy_ai, mp.airyai, -8, 8),
    "j0": (S.bessel_j0, mp.j0, -20, 20),
    "j1": (S.bessel_j1, mp.j1, -20, 20),
    "y0": (S.bessel_y0, lambda x: mp.bessely(0, x), 0.01, 20),
    "y1": (S.bessel_y1, lambda x: mp.bessely(1, x), 0.01, 20),
    "spherical j0": (S.spherical_bessel_j0, mp.sinc, -20, 20),
    "i0": (S.i0, lambda x: mp.besseli(0, x), -20, 20),
    "i0e": (S.i0e, lambda x: mp.besseli(0, x) / mp.exp(abs(x)), -20, 20),
    "i1": (S.i1, lambda x: mp.besseli(1, x), -20, 20),
    "i1e": (S.i1e, lambda x: mp.besseli(1, x) / mp.exp(abs(x)), -20, 20),
    "k0": (S.modified_bessel_k0, lambda x: mp.besselk(0, x), 0.01, 20),
    "k1": (S.modified_bessel_k1, lambda x: mp.besselk(1, x), 0.01, 20),
    "k0e": (S.scaled_modified_bessel_k0, lambda x: mp.besselk(0, x) * mp.exp(x), 0.01, 20),
    "k1e": (S.scaled_modified_bessel_k1, lambda x: mp.besselk(1, x) * mp.exp(x), 0.01, 20),
    "erfcx": (S.erfcx, lambda x: mp.erfc(x) * mp.exp(x * x), -5, 60),
    "erfinv": (torch.erfinv, mp.erfinv, -0.9999, 0.9999),
    "ndtri": (S.ndtri, lambda x: mp.sqrt(2) * mp.erfinv(2 * x - 1), 1e-6, 0.9999),
    "log_ndtr": (S.log_ndtr, lambda x: mp.log(mp.ncdf(x)), -60, 8),
    "digamma": (torch.digamma, mp.digamma, -5.3, 30),
    "trigamma": (lambda x: torch.polygamma(1, x), lambda x: mp.polygamma(1, x), 0.1, 30),
    "polygamma": (lambda x: torch.polygamma(3, x), lambda x: mp.polygamma(3, x), 0.1, 30),
    "zeta": (lambda x: S.zeta(x, 2.5), lambda x: mp.zeta(x, 2.5), 1.1, 20),
    "igamma": (lambda x: torch.igamma(x * 0 + 3.5, x), lambda x: mp.gammainc(3.5, 0, x, regularized=True), 0.01, 20),
    "igammac": (lambda x: torch.igammac(x * 0 + 3.5, x), lambda x: mp.gammainc(3.5, x, regularized=True), 0.01, 20),
    "chebyshev t": (lambda x: S.chebyshev_polynomial_t(x, 7), lambda x: mp.chebyt(7, x), -2, 2),
    "chebyshev u": (lambda x: S.chebyshev_polynomial_u(x, 7), lambda x: mp.chebyu(7, x), -2, 2),
    "hermite": (lambda x: S.hermite_polynomial_h(x, 6), lambda x: mp.hermite(6, x), -4, 4),
    "laguerre": (lambda x: S.laguerre_polynomial_l(x, 6), lambda x: mp.laguerre(6, 0, x), 0, 9),
    "legendre": (lambda x: S.legendre_polynomial_p(x, 6), lambda x: mp.legendre(6, x), -1, 1),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_mpmaths_values_are_sound_and_a_small_error_is_not(name):
    reference, exact, low, high = FUNCTIONS[name]
    x = torch.empty(40).uniform_(low, high)
    with mp.workdps(40):
        y = torch.tensor([float(exact(mp.mpf(value))) for value in x.tolist()], dtype=torch.float64)
    result = lastbit.check(lambda _: y.float(), reference, (x,), reruns=False)
    assert (result.verdict, result.basis) == ("sound", "formula")
    assert not lastbit.check(lambda _: (y * 1.0005).float(), reference, (x,), reruns=False).passed


@pytest.mark.parametrize("name", ["j0", "y1", "trigamma"])
def test_a_float64_truth_is_not_taken_from_pytorchs_rougher_values(name):
    reference, exact, _, _ = FUNCTIONS[name]
    x = torch.linspace(0.5, 24, 50, dtype=torch.float64)
    with mp.workdps(40):
        y = torch.tensor([float(exact(mp.mpf(value))) for value in x.tolist()], dtype=torch.float64)
    assert lastbit.check(lambda _: y, reference, (x,), reruns=False).verdict == "sound"
    assert not lastbit.check(reference, reference, (x,)).passed
