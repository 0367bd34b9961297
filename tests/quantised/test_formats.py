"""Every narrow format against ml_dtypes, gfloat and en_dtypes."""

import en_dtypes
import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest
import torch

import lastbit

NAMES = (
    "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float6_e3m2fn float6_e2m3fn float4_e2m1fn"
)
ORACLES = {name: getattr(ml_dtypes, name) for name in NAMES.split()} | {"hifloat8": en_dtypes.hifloat8}
IN_GFLOAT = {
    "float8_e4m3fn": gfloat.formats.format_info_ocp_e4m3,
    "float8_e5m2": gfloat.formats.format_info_ocp_e5m2,
    "float6_e3m2fn": gfloat.formats.format_info_ocp_e3m2,
    "float6_e2m3fn": gfloat.formats.format_info_ocp_e2m3,
    "float4_e2m1fn": gfloat.formats.format_info_ocp_e2m1,
}
MODES = {
    "ties_to_even": gfloat.RoundMode.TiesToEven,
    "ties_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def codes_of(name):
    return np.arange(256 if name == "hifloat8" else 2 ** int(name[5]), dtype=np.uint8)


def values_and_ties(name):
    """Every value, every tie, the neighbours of both, and what lies beyond the ends."""
    values = codes_of(name).view(ORACLES[name]).astype(np.float64)
    sizes = np.unique(np.abs(values[np.isfinite(values)]))
    beyond = sizes[-1] + (sizes[-1] - sizes[-2]) * np.array([0.25, 0.5, 1, 2, 100])
    points = np.concatenate([sizes, (sizes[1:] + sizes[:-1]) / 2, beyond, [np.inf]]).astype(np.float32)
    points = np.concatenate([points, np.nextafter(points, np.float32(0)), np.nextafter(points, np.float32(np.inf))])
    return np.concatenate([points, -points])


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected)
    assert np.array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("name", ORACLES)
def test_every_code_has_its_value(name):
    codes = codes_of(name)
    expected = codes.view(ORACLES[name]).astype(np.float32)
    assert_same(lastbit.dequantize(codes, name), expected)
    assert lastbit.compare(codes.view(ORACLES[name]), expected, rule="bitwise").bit_equal_ratio == 1
    is_number = ~np.isnan(expected)
    assert np.array_equal(lastbit.quantize(expected, name, codes=True)[is_number], codes[is_number])


@pytest.mark.parametrize("name", ORACLES)
def test_a_plain_cast_rounds_both_sides_of_every_tie(name):
    x = values_and_ties(name)
    expected = x.astype(ORACLES[name])
    if name == "float8_e8m0fnu":
        # For zero and negative numbers ml_dtypes gives NaN. PyTorch gives the smallest number, and drops the sign.
        assert np.isnan(expected[x <= 0].astype(np.float32)).all()
        expected = np.maximum(np.abs(x), np.float32(2.0**-127)).astype(ORACLES[name])
    assert_same(lastbit.quantize(x, name), expected.astype(np.float32))
    assert_same(lastbit.dequantize(lastbit.quantize(x, name, codes=True), name), expected.astype(np.float32))


def test_e8m0_takes_zero_and_negative_numbers_as_pytorch_does():
    x = torch.tensor([0.0, -0.0, -1.0, -2.5, -3.5, 5.0, -1e-42, -1e30] * 4)

    def cast(x):
        return x.to(torch.float8_e8m0fnu).float()

    assert torch.equal(lastbit.quantize(x, "e8m0"), cast(x))
    result = lastbit.check(cast, cast, (x,))
    assert (result.passed, result.basis) == (True, "formula"), result


@pytest.mark.parametrize("name", IN_GFLOAT)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("saturate", [False, True])
def test_modes_and_saturation(name, mode, saturate):
    x, info = values_and_ties(name).astype(np.float64), IN_GFLOAT[name]
    # A format with no NaN has nothing else to give.
    expected = [gfloat.round_float(info, value, MODES[mode], saturate or not info.num_nans) for value in x]
    assert_same(lastbit.quantize(x, name, rounding=mode, saturate=saturate), np.array(expected))


@pytest.mark.parametrize("name", IN_GFLOAT)
def test_a_tie_toward_zero_goes_where_the_next_smaller_number_does(name):
    x = values_and_ties(name).astype(np.float64)
    expected = [gfloat.round_float(IN_GFLOAT[name], value * (1 - 2**-40), sat=True) for value in x]
    assert_same(lastbit.quantize(x, name, rounding="ties_toward_zero", saturate=True), np.array(expected))


def test_packed_pairs_compare_by_their_values():
    codes = np.arange(16, dtype=np.uint8)
    packed = torch.from_numpy(codes[::2] | codes[1::2] << 4).view(torch.float4_e2m1fn_x2)
    metrics = lastbit.compare(packed, codes.view(ml_dtypes.float4_e2m1fn), rule="bitwise")
    assert (metrics.passed, metrics.total_elements) == (True, 16)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: lastbit.quantize(torch.ones(2), "e9m9"), "no float format: use float8_e8m0fnu"),
        (lambda: lastbit.quantize(torch.ones(2), "e2m1", rounding="nearest"), "ties_to_even"),
        (lambda: lastbit.quantize(torch.ones(2).int(), "e2m1"), "int32 cannot hold"),
        (lambda: lastbit.quantize(torch.ones(2).half(), "e8m0"), "float16 cannot hold"),
        (lambda: lastbit.quantize(torch.ones(2), "bfloat16", codes=True), "does not fit a byte"),
        (lambda: lastbit.dequantize(torch.tensor([17]), "e2m1"), "unpack"),
        (lambda: lastbit.dequantize(torch.ones(2), "e2m1"), "integers"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
