"""Factorizations are held to their defining property, whatever signs and bases they choose."""

import numpy as np
import pytest
import scipy.linalg
import torch
from opacity import opaque

import lastbit

DTYPES = [torch.float32, torch.float64, torch.complex64]


def by(function):
    def call(*tensors):
        results = function(*(x.numpy() for x in tensors))
        return [torch.from_numpy(np.array(y)) for y in (results if isinstance(results, tuple) else [results])]

    return call


def signs(count):
    return torch.tensor([1.0, -1.0, -1.0]).repeat(count)[:count]


def hermitian(dtype=torch.float32, size=12):
    a = torch.randn(size, size, dtype=dtype)
    return a + a.mH


def other_eigh(a):
    values, vectors = by(lambda a: scipy.linalg.eigh(a, driver="ev"))(a)
    return values, vectors * signs(len(a))


@pytest.mark.parametrize("dtype", DTYPES)
def test_other_signs_and_another_algorithm_pass(dtype):
    def other_svd(a):
        u, s, vh = by(lambda a: scipy.linalg.svd(a, lapack_driver="gesvd"))(a)
        return u * signs(len(u)), s, signs(len(vh))[:, None] * vh

    def other_qr(a):
        q, r = by(np.linalg.qr)(a)
        return q * signs(len(r)), signs(len(r))[:, None] * r

    a = torch.randn(11, 7, dtype=dtype)
    assert lastbit.check(other_eigh, torch.linalg.eigh, (hermitian(dtype),)).verdict == "sound"
    assert lastbit.check(other_svd, torch.linalg.svd, (a,)).verdict == "sound"
    assert lastbit.check(other_qr, torch.linalg.qr, (a,)).verdict == "sound"


def test_any_basis_of_a_repeated_eigenvalue_passes():
    q = torch.linalg.qr(torch.randn(6, 6)).Q
    a = q * torch.tensor([1.0, 1.0, 1.0, 2.0, 2.0, 5.0]) @ q.T
    assert lastbit.check(other_eigh, torch.linalg.eigh, (a,)).verdict == "sound"


@pytest.mark.parametrize(
    "spoiled",
    [lambda w, v: (w, v.T), lambda w, v: (w.flip(0), v.flip(1)), lambda w, v: (w, v * 1.001), lambda w, v: (w, v * 0)],
    ids=["transposed", "falling", "not normalised", "zeros"],
)
def test_results_without_the_property_fail(spoiled):
    assert lastbit.check(lambda a: spoiled(*other_eigh(a)), torch.linalg.eigh, (hermitian(),)).verdict == "wrong"


def test_classical_gram_schmidt_loses_orthogonality():
    def gram_schmidt(a):
        q, r = torch.zeros_like(a), a.new_zeros(a.shape[1], a.shape[1])
        for j, column in enumerate(a.T):
            r[:j, j] = q[:, :j].T @ column
            rest = column - q[:, :j] @ r[:j, j]
            r[j, j] = rest.norm()
            q[:, j] = rest / r[j, j]
        return q, r

    a = torch.randn(20, 1) + 1e-3 * torch.randn(20, 8)
    assert lastbit.check(by(np.linalg.qr), torch.linalg.qr, (a,)).verdict == "sound"
    result = lastbit.check(gram_schmidt, torch.linalg.qr, (a,))
    assert not result.passed
    assert "Q is orthonormal" in str(result)


def test_an_ill_conditioned_solve_is_held_to_its_residual():
    u, _, vh = torch.linalg.svd(torch.randn(10, 10))
    a, b = u * torch.logspace(0, -5, 10) @ vh, torch.randn(10, 3)
    assert lastbit.check(by(scipy.linalg.solve), torch.linalg.solve, (a, b)).verdict == "sound"
    assert not lastbit.check(lambda a, b: torch.linalg.solve(a.T @ a, a.T @ b), torch.linalg.solve, (a, b)).passed


def test_gradients_follow_the_kernels_signs():
    def flipped(a):
        values, vectors = torch.linalg.eigh(a)
        return values, vectors * signs(len(a))

    def without_vectors(a):
        values, vectors = flipped(a)
        return values, vectors.detach() + 0 * vectors

    a = hermitian(size=5)
    assert lastbit.check(flipped, torch.linalg.eigh, (a,), grad=True).verdict == "sound"
    assert lastbit.check(without_vectors, torch.linalg.eigh, (a,), grad=True).verdict == "wrong"


def test_small_rows_and_columns_do_not_hide_behind_large_ones():
    a, scales, b = torch.randn(8, 8), torch.logspace(0, -4, 8), torch.randn(8, 3)
    a = (a @ a.T + torch.eye(8)) * (scales * scales[:, None])
    solve, cholesky, ridge = torch.linalg.solve, torch.linalg.cholesky, 1e-6 * torch.eye(8)
    for kernel in (solve, by(np.linalg.solve), lambda a, b: torch.cholesky_solve(b, cholesky(a))):
        assert lastbit.check(kernel, solve, (a, b)).verdict == "sound"
    assert not lastbit.check(lambda a, b: -solve(a, b), solve, (a, b)).passed
    assert not lastbit.check(lambda a, b: solve(a + ridge, b), solve, (a, b)).passed
    assert lastbit.check(by(scipy.linalg.cholesky), lambda a: cholesky(a, upper=True), (a,)).verdict == "sound"
    assert not lastbit.check(lambda a: cholesky(a + ridge), cholesky, (a,)).passed


@pytest.mark.parametrize("dtype", DTYPES)
def test_determinants_have_a_formula(dtype):
    a = torch.randn(2, 5, 5, dtype=dtype)
    result = lastbit.check(lambda a: torch.linalg.det(a.mT), torch.linalg.det, (a,), grad=True)
    assert (result.verdict, result.basis) == ("sound", "formula")
    assert lastbit.check(lambda a: torch.linalg.det(a[:, [1, 0, 2, 3, 4]]), torch.linalg.det, (a,)).verdict == "wrong"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [6, 24, 70])
def test_vectors_of_a_null_space_are_free_but_orthonormal(dtype, size):
    def gram(vectors):
        return vectors.mH @ vectors

    a = torch.randn(size, 3, dtype=dtype) @ torch.randn(3, size, dtype=dtype)
    finders = [lambda a: torch.linalg.svd(a).U, lambda a: torch.linalg.svd(a).Vh.mH, lambda a: torch.linalg.qr(a).Q]
    for find in [*finders, lambda a: torch.linalg.eigh(a @ a.mH).eigenvectors.flip(1)]:

        def reference(a, find=find):
            return gram(find(a))

        assert lastbit.check(reference, reference, (a,)).passed
        assert not lastbit.check(lambda a, find=find: gram(find(a) * (torch.arange(size) < 3)), reference, (a,)).passed


@pytest.mark.parametrize("size", [40, 300])
@pytest.mark.parametrize("gain", [2.0, 1.1, 0.0, "one unknown"])
def test_a_multiple_of_an_ill_conditioned_solution_does_not_pass(size, gain):
    def fit(points, targets):
        kernel = (-(points[:, None] - points).square()).exp()
        return torch.linalg.solve(kernel + 1e-3 * torch.eye(size), targets)

    inputs = torch.rand(size) * 10, torch.randn(size, 2)
    gain = 1 + 0.1 * torch.eye(size)[:, :1] if gain == "one unknown" else gain
    assert not lastbit.check(opaque(lambda *inputs: gain * fit(*inputs)), fit, inputs).passed


@pytest.mark.parametrize("library", ["numpy", "jax.numpy"])
def test_other_signs_are_undecided_against_a_reference_without_a_formula(library):
    xp = pytest.importorskip(library)
    # Its eigenvalues lie far apart, so the reference keeps its signs from one dtype to the other.
    inputs = (xp.asarray([[1, 0.3, 0.2], [0.3, 4, 0.1], [0.2, 0.1, 9]], dtype="float32"),)

    def vectors(a):
        return xp.linalg.eigh(a.astype(a.dtype))[1]

    for reference in (vectors, lambda a: vectors(a)):
        result = lastbit.check(lambda a: -vectors(a), reference, inputs)
        assert (result.verdict, result.basis, "eigh" in str(result)) == ("undecided", "sampled", True)
    assert lastbit.check(lambda a: vectors(a)[1:], vectors, inputs).verdict == "wrong"
    assert lastbit.check(lambda a: -xp.exp(a), lambda a: xp.exp(a.astype(a.dtype)), inputs).verdict == "wrong"
