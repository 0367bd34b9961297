"""Quantised kernels against references that are not."""

import pytest
import quantisers as q
import torch
import torch.nn.functional as F
from opacity import only_bfloat16

import lastbit

SCHEMES = {
    "fp8": q.as_fp8,
    "mxfp8": q.as_mx,
    "mxfp6": lambda x: q.as_mx(x, "e3m2", "rceil"),
    "mxfp4": lambda x: q.as_mx(x, "e2m1"),
    "nvfp4": q.as_nvfp4,
    "int8": lambda x: q.as_integers(x, 127),
    "hifloat8": lambda x: lastbit.quantize(x.float(), "hifloat8"),
}
DRAWS = {
    "normal": torch.randn,
    "positive": torch.rand,
    "outliers": lambda *shape: torch.randn(*shape) * (torch.arange(shape[-1]) % 50 == 0).mul(15).add(1),
}


def linear(quantised, spoil=lambda y: y):
    return lambda x, weight: spoil(F.linear(quantised(x), quantised(weight))).to(x.dtype)


def operands(draw=torch.randn, rows=48):
    return draw(rows, 256).bfloat16(), draw(96, 256).bfloat16()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("rows", [1, 48])
def test_a_product_passes_under_its_scheme(scheme, draw, rows):
    result = lastbit.check(linear(SCHEMES[scheme]), F.linear, operands(DRAWS[draw], rows), precision=scheme)
    assert result.passed, result


@pytest.mark.parametrize(("factor", "verdict"), [(1, "rounded"), (1.1, "wrong")])
def test_mxfp8_may_have_e5m2_elements(factor, verdict):
    kernel = linear(lambda x: q.as_mx(x, "e5m2"), lambda y: y * factor)
    assert lastbit.check(kernel, F.linear, operands(), precision="mxfp8").verdict == verdict


def test_weights_in_four_bits():
    def kernel(x, weight):
        return F.linear(x.float(), q.as_integers(q.blocks(weight, 128), 7).flatten(-2)).to(x.dtype)

    assert lastbit.check(kernel, F.linear, operands(), precision="int4").row == "quantised"


def with_column(y):
    y[:, 5] *= 2
    return y


def with_nan(y):
    y[3, 5] = torch.nan
    return y


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4", "int8"])
@pytest.mark.parametrize(
    ("spoil", "kind"),
    [(lambda y: y * 1.1, "scale"), (lambda y: y / 2, "scale"), (with_column, "region"), (with_nan, "region")],
)
def test_a_bug_shows_through_the_noise(scheme, spoil, kind):
    result = lastbit.check(linear(SCHEMES[scheme], spoil), F.linear, operands(), precision=scheme)
    assert (result.verdict, result.findings[0].kind) == ("wrong", kind), result


def test_a_dropped_tail_is_named():
    def kernel(x, weight):
        return linear(q.as_fp8)(x[:, :255], weight[:, :255])

    result = lastbit.check(kernel, F.linear, operands(), precision="fp8")
    assert "without the last 1 of the 256 terms" in result.reason


def test_a_coarser_scheme_than_the_named_one_fails():
    assert lastbit.check(linear(SCHEMES["mxfp4"]), F.linear, operands(), precision="fp8").verdict == "wrong"


def in_bfloat16(x):
    scale = x.abs().amax(-1, keepdim=True) / 448
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


@pytest.mark.parametrize(
    ("quantised", "passes"),
    [
        (in_bfloat16, True),
        (q.as_fp8, False),
        (torch.Tensor.float, False),
        (lambda x: lastbit.quantize(x.float(), "e5m2"), False),
    ],
)
def test_a_reference_that_quantises_inside_a_product_excuses_only_flipped_codes(quantised, passes):
    result = lastbit.check(linear(quantised), linear(lambda x: q.as_fp8(x, -1)), operands())
    assert (result.passed, result.verdict == "undecided") == (passes, False), result


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4", "int8"])
def test_a_failure_says_which_scheme_to_name(scheme):
    result = lastbit.check(linear(SCHEMES[scheme]), F.linear, operands())
    assert not result.passed
    assert any(finding.kind == "quantisation" and f'"{scheme}"' in finding.evidence for finding in result.findings)


def test_a_bug_is_not_taken_for_quantisation():
    result = lastbit.check(lambda x, w: with_column(F.linear(x, w)), F.linear, operands())
    assert result.verdict == "wrong" and "quantisation" not in str(result)


def fp8_attention(scale=1.0, diagonal=0):
    def kernel(query, key, value):
        scores = q.as_fp8(query) @ q.as_fp8(key).mT * scale / query.shape[-1] ** 0.5
        scores = scores.masked_fill(torch.ones_like(scores).triu(1 + diagonal).bool(), -torch.inf)
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        return (q.as_fp8(weights) @ q.as_fp8(value) / weights.sum(-1, keepdim=True)).to(query.dtype)

    return kernel


@pytest.mark.parametrize(
    ("kernel", "passes"),
    [(fp8_attention(), True), (fp8_attention(scale=1.2), False), (fp8_attention(diagonal=1), False)],
)
def test_fp8_attention_against_bfloat16(kernel, passes):
    def reference(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)

    result = lastbit.check(
        kernel, reference, tuple(torch.randn(3, 1, 2, 128, 64).bfloat16()), precision=torch.float8_e4m3fn
    )
    assert (result.passed, result.verdict != "undecided") == (passes, True), result


def test_an_unknown_scheme_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"fp3.*mxfp4"):
        lastbit.check(F.linear, F.linear, operands(), precision="fp3")


@pytest.mark.parametrize("dropped", [1, 4, 16])
def test_no_scheme_is_offered_for_a_bug_of_its_size(dropped):
    kernel = only_bfloat16(lambda x, weight: F.linear(x[:, dropped:], weight[:, dropped:]))
    result = lastbit.check(kernel, F.linear, operands())
    assert (result.verdict, "precision=" in str(result)) == ("wrong", False)
