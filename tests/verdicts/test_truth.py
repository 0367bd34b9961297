"""The truth against mpmath, and rounding against ml_dtypes."""

import ml_dtypes
import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lastbit._call.arguments import Arguments
from lastbit._call.problem import native, prepare

mpmath.mp.prec = 200
exact = np.vectorize(mpmath.mpf, otypes=[object])


def truth(reference, *inputs, grad=False):
    problem, _ = prepare(None, reference, Arguments(inputs, {}), grad, None)
    return [np.asarray(y).view(np.float64).reshape(y.shape) for y in problem.native.truth()]


def assert_near(ours, expected, ulps):
    """In ulps of the largest element, which is what cancellation leaves."""
    expected = np.asarray(expected, dtype=object).reshape(ours.shape)
    assert np.abs(exact(ours) - expected).max() <= ulps * 2.0**-52 * np.abs(expected).max()


def slopes(function, x):
    """The gradient of a scalar function, by differences at high precision."""
    step = mpmath.mpf(2) ** -80
    moves = step * np.eye(x.size, dtype=int).reshape(-1, *x.shape).astype(object)
    return [(function(x + move) - function(x - move)) / (2 * step) for move in moves]


@pytest.mark.parametrize("p", [-1.5, 0.5, 1, 2, 2.3, 3, 40])
def test_p_norm(p):
    x = torch.randn(3, 7, dtype=torch.float64)

    def norms(x):
        return (np.abs(x) ** mpmath.mpf(p)).sum(1) ** (1 / mpmath.mpf(p))

    forward, _, gradient = truth("p_norm", x, p, 1, grad=True)
    assert_near(forward, norms(exact(x.numpy())), 8)
    assert_near(gradient, slopes(lambda x: norms(x).sum(), exact(x.numpy())), 64)


def test_group_norm_at_a_large_mean():
    x, weight, bias = (torch.randn(shape, dtype=torch.float64) for shape in [(2, 4, 3), 4, 4])
    x += 100

    def normalised(x):
        groups = x.reshape(4, 6)
        centred = groups - groups.sum(1, keepdims=True) / 6
        unit = centred / ((centred**2).sum(1, keepdims=True) / 6 + mpmath.mpf(1e-5)) ** 0.5
        return unit.reshape(2, 4, 3) * exact(weight.numpy())[:, None] + exact(bias.numpy())[:, None]

    outputs = truth("group_norm", x, 2, weight, bias, grad=True)
    assert_near(outputs[0], normalised(exact(x.numpy())), 200)
    assert_near(outputs[4], slopes(lambda x: normalised(x).sum(), exact(x.numpy())), 1000)


def test_adaptive_pooling():
    x = torch.randn(1, 7, 7, dtype=torch.float64)

    def pooled(x):
        rows, columns = ([slice(k * 7 // n, -(-(k + 1) * 7 // n)) for k in range(n)] for n in (2, 5))
        return np.array([x[0, row, column].sum() / x[0, row, column].size for row in rows for column in columns])

    forward, _, gradient = truth("adaptive_avg_pool2d", x, (2, 5), grad=True)
    assert_near(forward, pooled(exact(x.numpy())), 2)
    assert_near(gradient, slopes(lambda x: pooled(x).sum(), exact(x.numpy())), 2)


def test_lowered_functions():
    x = 4 * torch.randn(50, dtype=torch.float64)
    values = exact(x.numpy())
    assert_near(truth(F.gelu, x)[0], [v * mpmath.ncdf(v) for v in values], 4)
    assert_near(truth(lambda x: x.log_softmax(0), x)[0], values - mpmath.log(sum(map(mpmath.exp, values))), 4)


def test_a_sum_that_cancels_is_exact():
    x = torch.randn(200_000, dtype=torch.float64) * 1e8
    x = torch.cat([x, torch.tensor([0.125]), -x.flip(0)])
    assert truth(torch.sum, x)[0] == pytest.approx(0.125, abs=1e-15)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_rounding_and_reading_agree_with_ml_dtypes(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    with np.errstate(all="ignore"):
        codes = np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
        values = np.sort(codes.astype(np.float32))
        ties = values[:-1] / 2 + values[1:] / 2
        x = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), values * 1.07])
        ours = np.asarray(native(x).cast(name)).view(dtype)
        np.testing.assert_array_equal(ours.astype(np.float32), x.astype(dtype).astype(np.float32))
        np.testing.assert_array_equal(np.asarray(native(codes).cast("float32")).view(np.float32), codes.astype("f4"))
