"""Each acceptance rule at its limits, and beside PyTorch and NumPy where they define it."""

import json

import numpy as np
import pytest
import torch

HALF, BRAIN, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
NAN, INF = float("nan"), float("inf")


@pytest.fixture
def pairs(diff, tmp_path):
    """Applies a rule to lists of tensors: the candidates, the golden ones and, maybe, the true ones."""

    def apply(rule, *sides):
        paths = [tmp_path / f"{side}.pt" for side in range(len(sides))]
        for path, tensors in zip(paths, sides, strict=True):
            torch.save(list(tensors), path)
        run = diff(*paths[:2], *(f"--truth={path}" for path in paths[2:]), f"--rule={rule}", "--json")
        assert run.status < 2, run.err
        return list(json.loads(run.out).values())

    return apply


@pytest.fixture
def failures(pairs):
    """The gates that fail, as one text."""

    def apply(rule, dtype, *sides):
        return "; ".join(pairs(rule, *([torch.as_tensor(side, dtype=dtype)] for side in sides))[0]["failures"])

    return apply


def next_up(value, dtype):
    return torch.nextafter(torch.tensor(value, dtype=dtype), torch.tensor(INF, dtype=dtype)).item()


def around_the_limit(dtype, rtol, atol):
    """Pairs whose error is within a few ulps, or a few percent, of what is allowed."""
    generator = np.random.default_rng(1)
    golden = generator.choice([-1, 1], 150) * 10 ** generator.uniform(-6, 3, 150)
    error = (atol + rtol * abs(golden)) * generator.choice([-1, 1], 150) * generator.choice([0.97, 1, 1, 1.03], 150)
    return [
        list(torch.tensor([*side, *ends]).to(dtype))
        for side, ends in ((golden + error, (NAN, INF, INF)), (golden, (NAN, INF, -INF)))
    ]


def by_assert_close(actual, golden):
    try:
        torch.testing.assert_close(actual, golden)
    except AssertionError:
        return False
    return True


def by_numpy(actual, golden):
    # NumPy 1 would compare scalars in float64.
    return np.allclose(actual.numpy()[None], golden.numpy()[None], 1e-2, 1e-2, equal_nan=True)


@pytest.mark.parametrize(
    ("rule", "dtype", "rtol", "atol", "oracle"),
    [
        ("torch", HALF, 1e-3, 1e-5, by_assert_close),
        ("torch", BRAIN, 1.6e-2, 1e-5, by_assert_close),
        ("torch", SINGLE, 1.3e-6, 1e-5, by_assert_close),
        ("torch", DOUBLE, 1e-7, 1e-7, by_assert_close),
        ("kernelbench", HALF, 1e-2, 1e-2, lambda a, g: torch.allclose(g, a, 1e-2, 1e-2)),
        ("kernelbench", BRAIN, 1e-2, 1e-2, lambda a, g: torch.allclose(g, a, 1e-2, 1e-2)),
        ("kernelbench", SINGLE, 1e-4, 1e-4, lambda a, g: torch.allclose(g, a, 1e-4, 1e-4)),
        ("paddle-api-test", SINGLE, 1e-2, 1e-2, by_numpy),
        ("allclose(0.01, 1e-2)", DOUBLE, 1e-2, 1e-2, by_numpy),
    ],
)
def test_closeness_agrees_with_its_definition(pairs, rule, dtype, rtol, atol, oracle):
    actual, golden = around_the_limit(dtype, rtol, atol)
    expected = [oracle(a, g) for a, g in zip(actual, golden, strict=True)]
    assert 15 < sum(expected) < 135
    assert [pair["passed"] for pair in pairs(rule, actual, golden)] == expected


def test_bitwise(failures):
    assert not failures("bitwise", SINGLE, [NAN, 1], [-NAN, 1])
    assert failures("bitwise", SINGLE, [0.0], [-0.0])
    assert failures("bitwise", torch.int64, [2**62], [2**62 + 1])


# The small values' bound S and error E, the relative error T, and atol.
VERIFIER = {
    HALF: (2**-11, 2**-16, 2**-10, 9e-2),
    BRAIN: (2**-8, 2**-16, 2**-7, 0.1),
    SINGLE: (2**-14, 2**-30, 2**-13, 1e-3),
}


@pytest.mark.parametrize("dtype", VERIFIER)
def test_npu_verifier_at_its_limits(pairs, failures, dtype):
    small, error, relative, atol = VERIFIER[dtype]

    def figures(actual, golden):
        return pairs("npu-verifier", *([torch.tensor(side, dtype=dtype)] for side in (actual, golden)))[0]

    for golden, limit in [(0.0, error), (1.0, 1 + relative)]:
        assert figures([limit, next_up(limit, dtype)], [golden] * 2)["matched_ratio"] == 0.5
    # From S on, the relative error counts, which allows another error than E does.
    between = small + max(error, small * relative)
    assert figures([between], [small])["matched_ratio"] == (small * relative >= error)
    assert [figures([factor * atol], [0.0])["allclose"] for factor in (0.99, 1.01)] == [True, False]

    off = 1 + 2 * relative
    assert not failures("npu-verifier", dtype, [off] * 10 + [1] * 90, [1] * 100)
    assert failures("npu-verifier", dtype, [off] * 11 + [1] * 89, [1] * 100) == "matched_ratio 0.89 < 0.9"
    assert not failures("npu-verifier", dtype, [16 + 16 * relative] * 99 + [16], [16] * 100)
    assert failures("npu-verifier", dtype, [16 + 16 * relative] * 100, [16] * 100).startswith("MERE")

    assert figures([NAN, -INF, 1], [NAN, -INF, 1])["finite_count"] == 1
    assert not failures("npu-verifier", dtype, [NAN, -INF, 1], [NAN, -INF, 1])
    assert failures("npu-verifier", dtype, [NAN, INF], [1, -INF]) == "1 NaN mismatches; 1 infinity mismatches"


def test_npu_verifier_works_in_the_golden_dtype(pairs):
    x = torch.linspace(1, 2, 50)
    cast, widened = pairs("npu-verifier", [x, x.bfloat16()], [x.bfloat16(), x])
    assert (cast["max_abs_diff"], widened["passed"]) == (0, False)
    assert "limits for float32" in widened["note"]
    eights = [torch.tensor([value]).to(torch.float8_e4m3fn) for value in (1.125, 1.25, 1)]
    assert [pair["matched_ratio"] for pair in pairs("npu-verifier", eights[:2], eights[2:] * 2)] == [1, 0]


@pytest.mark.parametrize("dtype", VERIFIER)
def test_cann_single_and_mixed_at_their_limits(failures, dtype):
    t, golden = VERIFIER[dtype][2], [16.0] * 100
    assert not failures("cann-single", dtype, [16 + 16 * 9 * t, *golden[1:]], golden)
    assert failures("cann-single", dtype, [16 + 16 * 10 * t, *golden[1:]], golden).startswith("MARE")
    assert failures("cann-single", dtype, [16 + 16 * t] * 100, golden).startswith("MERE")

    largest, zeros = (0.01 if dtype == SINGLE else 0.1), [0.0] * 98
    assert not failures("cann-mixed", dtype, [t, 0.99 * largest, *zeros], [0, 0, *zeros])
    assert "not close" in failures("cann-mixed", dtype, [next_up(t, dtype), 0.99 * largest, *zeros], [0, 0, *zeros])
    assert "exceed both" in failures("cann-mixed", dtype, [t, 1.01 * largest, *zeros], [0, 0, *zeros])
    for ulps, passes in [(32, True), (33, False)]:
        off = 2**14 * (1 + ulps * torch.finfo(dtype).eps)
        assert (not failures("cann-mixed", dtype, [off, 0, *zeros], [2**14, 0, *zeros])) == passes


@pytest.mark.parametrize(("rule", "largest", "mean"), [("cann-l0", 10, 2), ("cann-l1", 5, 1.5), ("cann-l2", 2, 1.2)])
def test_ratios_to_a_baseline_at_their_limits(failures, rule, largest, mean):
    truth, step = np.ones(1000), 2**-12
    one = np.arange(1000) == 0
    assert not failures(rule, SINGLE, truth + 0.99 * mean * step, truth + step, truth)
    found = failures(rule, SINGLE, truth + 1.01 * mean * step, truth + step, truth)
    assert ("MERE" in found, "RMSE" in found, "MARE" in found) == (True, True, False)
    assert not failures(rule, SINGLE, truth + 0.99 * largest * step * one, truth + step, truth)
    assert failures(rule, SINGLE, truth + 1.01 * largest * step * one, truth + step, truth).startswith("MARE")
    for count, passes in [(2, True), (3, False)]:
        errors = 2**-29 * (np.arange(1000) < count)
        assert (not failures(rule, SINGLE, errors, 2**-30 * truth, 0 * truth)) == passes


def test_flash_attention(failures, diff, tmp_path):
    assert not failures("flash-attention", SINGLE, [1.5, 2], [1, 2.25], [1, 2])
    assert failures("flash-attention", SINGLE, [next_up(1.5, SINGLE), 2], [1, 2.25], [1, 2])
    run = diff(tmp_path / "0.pt", tmp_path / "1.pt", "--rule=flash-attention")
    assert (run.status, "--truth" in run.err) == (2, True)


def test_flash_attention_allows_gradients_three_times_the_error(diff, tmp_path):
    errors = {"output": 0.75, "grad_q": 0.75, "grad_k": next_up(0.75, SINGLE)}
    for side, values in enumerate([errors.values(), [0.25] * 3, [0.0] * 3]):
        torch.save(dict(zip(errors, map(torch.tensor, values), strict=True)), tmp_path / f"{side}.pt")
    run = diff(tmp_path / "0.pt", tmp_path / "1.pt", "--truth", tmp_path / "2.pt", "--rule=flash-attention", "--json")
    assert [pair["passed"] for pair in json.loads(run.out).values()] == [False, True, False]


def test_a_rule_of_ones_own(failures, tmp_path):
    (rule := tmp_path / "ours.toml").write_text('extends = "torch"\natol = 0.25\n[fp16]\natol\xa0= "2^-1"\n', "utf-16")
    assert [bool(failures(rule, SINGLE, [value], [0])) for value in (0.25, 0.26)] == [False, True]
    assert [bool(failures(rule, HALF, [value], [0])) for value in (0.5, 0.51)] == [False, True]
    assert failures(rule, SINGLE, [NAN], [NAN])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("atoll = 1", "unknown field `atoll`"),
        ("atol = 1\n[gradients]\natoll = 1", "unknown field `atoll`"),
        ("atol = -1", "must not be -1"),
        ('atol = "small"', "atol"),
        ("rtol = 1\nclose_share = 99", "must not be 99"),
        ("nan_fails = true", "no gate"),
        ("[float16]\natol = 1", "no gate for float32"),
        ("[float17]\natol = 1", "unknown dtype"),
        ('extends = "nothing"', "unknown rule"),
        ("\natol =", "line 2"),
        ("atol = " + "[" * 10_000, "line 1"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_rule_is_refused(diff, tmp_path, source, cause):
    (rule := tmp_path / "ours.toml").write_text(source)
    np.save(x := tmp_path / "x.npy", np.ones(2, np.float32))
    run = diff(x, x, "--rule", rule)
    assert (run.status, "ours" in run.err, cause in run.err) == (2, True, True), run.err
