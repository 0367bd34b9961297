"""A cap on cost never gives a pass: each bug fails at sizes on both sides of the caps that it meets.

`test_huge.py` has the caps on memory.
"""

from functools import partial

import pytest
import quantisers
import torch
import torch.nn.functional as F
from opacity import only_bfloat16, opaque

import lastbit

# Each is four times the one before, so every multiple of `LARGE` that the judge uses lies between two of them.
ROWS = [2, 8, 32, 128, 512, 2048, 8192]


def normal(*shape):
    return torch.randn(shape).bfloat16()


def rms_norm(x, eps=1e-6, seen=None):
    return (x.float() * (x.float()[..., :seen].square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def rounding_rms_norm(x, gain=1.0):
    scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return (x.float() * scale * gain).to(x.dtype)


BUGS = {
    "an epsilon that changes no bit": partial(rms_norm, eps=1e-5),
    "a dropped tail": partial(rms_norm, seen=1023),
    "a clamp that is not reached": lambda x: rms_norm(x.clamp(-24, 24)),
    "a factor under the noise": partial(rounding_rms_norm, gain=0.985),
}


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_fails_at_every_size(bug, rows):
    assert lastbit.check(only_bfloat16(BUGS[bug]), rms_norm, (normal(rows, 1024),)).verdict == "wrong"


@pytest.mark.parametrize("rows", ROWS)
def test_its_repair_passes_at_every_size(rows):
    assert lastbit.check(only_bfloat16(rounding_rms_norm), rms_norm, (normal(rows, 1024),)).passed


@pytest.mark.parametrize("size", [32, 128, 512])
def test_a_weight_gradient_fails_on_both_sides_of_the_caps_on_the_sign_test_and_on_edits(size):
    def reference(x, weight):
        return F.silu(x @ weight).square().mean(0) * size

    def kernel(x, weight):
        return reference(x, (weight + 0.03 * (weight.float() - weight.detach())).to(x.dtype))

    inputs = normal(4 * size, size), normal(size, size) / size**0.5
    result = lastbit.check(only_bfloat16(kernel), reference, inputs, grad=True)
    assert result.verdict == "wrong", result


@pytest.mark.parametrize("count", [2, 6, 12])
def test_a_bug_in_the_last_of_many_inputs_fails(count):
    def total(*terms):
        return sum(term.float() for term in terms).bfloat16()

    inputs = tuple(normal(64, 96) for _ in range(count))
    clamping = only_bfloat16(lambda *terms: total(*terms[:-1], terms[-1].clamp(-12, 12)))
    caching = only_bfloat16(lambda *terms: total(*terms[:-1], inputs[-1]))
    assert [lastbit.check(kernel, total, inputs).verdict for kernel in (clamping, caching)] == ["wrong"] * 2


@pytest.mark.parametrize("rows", [64, 2100])
def test_a_quantised_product_fails_on_both_sides_of_the_cap_on_weighed_elements(rows):
    def kernel(x, weight):
        y = F.linear(quantisers.as_fp8(x), quantisers.as_fp8(weight))
        y[-1] *= 0.5
        return y.to(x.dtype)

    result = lastbit.check(only_bfloat16(kernel), F.linear, (normal(rows, 64), normal(2048, 64)), precision="fp8")
    assert result.verdict == "wrong", result


@pytest.mark.parametrize("count", [1 << 14, (1 << 24) + 1])
def test_a_dropout_without_its_scale_passes_on_neither_side_of_the_cap_on_random_outputs(count):
    kernel = opaque(lambda x: x * (torch.rand_like(x) > 0.1))
    assert not lastbit.check(kernel, lambda x: F.dropout(x, 0.1), (torch.randn(count),)).passed
