"""A large output is looked at in windows. That must lose no bug, wherever it lies."""

import pytest
import torch
import torch.nn.functional as F
from rounded import attention, llama_rms_norm, rms_norm, rounding_attention

import lastbit


@pytest.fixture
def rows():
    return torch.randn(1500, 1024).bfloat16(), torch.randn(1024).bfloat16()


def only_in(place, faulty):
    def kernel(*inputs):
        y = llama_rms_norm(*inputs)
        y[place] = faulty(*inputs)[place]
        return y

    return kernel


def without_weight(x, weight):
    return llama_rms_norm(x, torch.ones_like(weight))


def test_a_right_kernel_passes_and_a_bug_all_over_is_named(rows):
    assert lastbit.check(llama_rms_norm, rms_norm, rows).verdict == "rounded"
    assert "without multiplying by weight" in lastbit.check(without_weight, rms_norm, rows).reason


@pytest.mark.parametrize("place", [slice(0, 300), slice(700, 702), slice(1499, None), (811, 5)], ids=str)
def test_a_bug_in_one_part_is_found_and_not_named_for_the_whole(rows, place):
    result = lastbit.check(only_in(place, without_weight), rms_norm, rows)
    assert (result.verdict, [finding for finding in result.findings if finding.kind == "edit"]) == ("wrong", [])


@pytest.mark.parametrize("place", [slice(1472, None), slice(600, 664)], ids=str)
def test_a_probe_shows_a_bug_in_a_few_rows(rows, place):
    def clamping(x, weight):
        return llama_rms_norm(x.clamp(-10, 10), weight)

    kernel = only_in(place, clamping)
    assert torch.equal(kernel(*rows), llama_rms_norm(*rows))
    assert lastbit.check(kernel, rms_norm, rows).verdict == "wrong"


@pytest.mark.parametrize("count", [16, 200, 513])
def test_the_last_row_meets_large_values(count):
    def kernel(gate, up):
        return F.silu(torch.cat([gate[:-1], gate[-1:].clamp(max=7)])) * up

    inputs = tuple(torch.randn(2, count, 4096).bfloat16())
    assert lastbit.check(kernel, lambda gate, up: F.silu(gate) * up, inputs).verdict == "wrong"


def test_one_stale_row_is_found(rows):
    first = llama_rms_norm(*rows)
    assert lastbit.check(only_in(777, lambda *_: first), rms_norm, rows).verdict == "wrong"


def test_scores_too_large_to_store_are_judged_to_the_last_element():
    inputs = tuple(torch.randn(3, 1, 2, 6000, 4))
    right = F.scaled_dot_product_attention(*inputs)
    wrong = right.clone()
    wrong[0, 1, 4321, 2] += 1e-3
    assert lastbit.check(lambda *_: right, attention, inputs, reruns=False).verdict == "sound"
    assert "worst at [0, 1, 4321, 2]" in str(lastbit.check(lambda *_: wrong, attention, inputs, reruns=False))


def test_a_small_wrong_scale_in_attention_is_named():
    inputs = tuple(torch.randn(3, 4, 512, 32).bfloat16())
    result = lastbit.check(lambda q, k, v: rounding_attention(q.float() * 1.01, k, v).to(q.dtype), attention, inputs)
    assert (result.verdict, result.findings[0].kind) == ("wrong", "edit")


def test_a_float16_clamp_that_some_rows_lack_is_found():
    def reference(a, b):
        return F.silu(a.clamp(max=7)) * b.clamp(-7, 7)

    def kernel(a, b):
        y = reference(a, b)
        y[700:703] = F.silu(a[700:703].clamp(max=7)) * b[700:703]
        return y

    result = lastbit.check(kernel, reference, tuple(torch.randn(2, 2048, 1024).half()))
    assert result.verdict == "wrong" and "indices 700:703 of axis 0" in str(result)


def test_a_narrow_running_sum_is_no_wrong_factor():
    def kernel(x):
        total = sum((x * x).T.contiguous()).float()[:, None]
        return (x.float() * (total / 2048 + 1e-6).rsqrt()).to(x.dtype)

    result = lastbit.check(kernel, lambda x: rms_norm(x, 1), (torch.randn(1500, 2048).bfloat16(),))
    assert (result.verdict, result.findings[0].kind) == ("lossy", "narrow_accumulator")
