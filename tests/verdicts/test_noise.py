"""Bugs that are smaller than the rounding error, in opaque kernels that take only bfloat16."""

from functools import partial

import mutants
import pytest
import torch
from opacity import only_bfloat16

import lastbit


def normal(*shape):
    return torch.randn(shape).bfloat16()


def attention(q, k, v, scale=0.125, gain=1.0):
    scores = ((q.float() @ k.float().mT) * scale).to(q.dtype)
    return ((scores.softmax(-1).float() @ v.float()) * gain).to(q.dtype)


def gated(x, gate, up, gain=1.0):
    return ((x @ gate).sigmoid().float() * gain).to(x.dtype) @ up


def heads():
    return normal(4, 96, 64), normal(4, 200, 64), normal(4, 200, 64)


@pytest.mark.parametrize("bug", [{"gain": 0.99}, {"gain": 1.01}, {"scale": 0.125 * 1.015}])
def test_a_factor_of_one_percent_fails(bug):
    assert lastbit.check(only_bfloat16(partial(attention, **bug)), attention, heads()).verdict == "wrong"


def test_a_factor_on_one_index_of_an_inner_step_fails():
    gain = torch.ones(40).index_fill(0, torch.tensor(17), 1.02)
    inputs = normal(600, 48), normal(48, 40) / 7, normal(40, 64)
    result = lastbit.check(only_bfloat16(partial(gated, gain=gain)), gated, inputs)
    assert (result.row, "at index 17" in result.reason) == ("systematic", True), result


def test_a_bug_in_one_head_is_not_named_as_one_in_all():
    scale = torch.tensor([0.125, 0.125, 0.125, 0.128])[:, None, None]
    result = lastbit.check(only_bfloat16(partial(attention, scale=scale)), attention, heads())
    assert (result.verdict, "edit" in {finding.kind for finding in result.findings}) == ("wrong", False), result


def test_two_scales_that_are_nearly_equal_are_told_apart():
    def reference(q, k, v, k_scale, v_scale):
        return attention(q, k, v, 0.125 * k_scale, v_scale)

    def kernel(q, k, v, k_scale, v_scale):
        return attention(q, k, v, 0.125 * k_scale, k_scale)

    inputs = (*heads(), torch.tensor(0.9), torch.tensor(0.912))
    assert lastbit.check(only_bfloat16(kernel), reference, inputs).verdict == "wrong"
    assert lastbit.check(only_bfloat16(reference), reference, inputs).passed


@pytest.mark.parametrize("size", [24, 48, 80, 96, 112])
def test_a_constant_that_is_rounded_has_a_sign_too_and_passes(size):
    rounded = torch.tensor(size**-0.5).bfloat16().item()
    inputs = normal(2, 200, size), normal(2, 200, size), normal(2, 200, size)
    kernel = only_bfloat16(partial(attention, scale=rounded))
    assert lastbit.check(kernel, partial(attention, scale=size**-0.5), inputs).passed


@pytest.mark.parametrize("rows", [1, 30, 900])
@pytest.mark.parametrize("function", [gated, lambda x, gate, up, gain=1: (x.float() @ gate.float()).bfloat16()])
@pytest.mark.parametrize("sign", [-1, 1])
def test_a_pass_leads_with_its_resolution_and_a_larger_factor_fails(function, rows, sign):
    inputs = normal(rows, 48), normal(48, 40) / 7, normal(40, 64)
    result = lastbit.check(only_bfloat16(function), function, inputs)
    assert (result.reason.startswith("right to within"), 0 < result.resolution < 0.1) == (True, True), result
    spoiled = only_bfloat16(lambda *inputs: function(*inputs) * (1 + sign * 1.5 * result.resolution))
    assert not lastbit.check(spoiled, function, inputs).passed


def test_planted_bugs_of_over_two_percent_fail_and_right_kernels_pass():
    planted = list(mutants.mutants(seed=100, bugs=2))
    assert [x.name for x in planted if not x.size and not x.result.passed] == []
    large = [x for x in planted if x.share > 0.02 or x.size > 5]
    assert large
    assert [x.name for x in large if x.result.verdict != "wrong"] == []


def test_padded_keys_fail_although_they_move_the_result_by_half_a_percent():
    def padded(q, k, v):
        return attention(q, *(torch.nn.functional.pad(x, (0, 0, 0, 2)) for x in (k, v)))

    assert lastbit.check(only_bfloat16(padded), attention, heads()).verdict == "wrong"


def test_a_wrong_merge_of_tiles_fails():
    def norm(x, tiles=1):
        variance = x.float().unflatten(-1, (tiles, -1)).var(-1, correction=0).mean(-1, keepdim=True)
        return (x - x.mean(-1, keepdim=True)) * variance.rsqrt().to(x.dtype)

    assert lastbit.check(only_bfloat16(partial(norm, tiles=2)), norm, (normal(64, 4096),)).verdict == "wrong"


def test_a_cast_that_drops_bits_is_no_wrong_constant():
    def norm(x):
        return torch.nn.functional.layer_norm(x.float(), x.shape[-1:])

    kernel = only_bfloat16(lambda x: (norm(x).view(torch.int32) & -65536).view(torch.float32).bfloat16())
    result = lastbit.check(kernel, lambda x: norm(x).to(x.dtype), (normal(128, 4096),))
    assert result.verdict == "rounded", result
