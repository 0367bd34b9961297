"""A message names the true cause, in words that a new user can act on."""

import pytest
import torch
import torch.nn.functional as F

import lastbit


def kinds(result):
    return [finding.kind for finding in result.findings]


def variance(x):
    return x.var(-1, correction=0)


def test_cancellation_is_not_taken_for_a_narrow_result():
    x = torch.randn(16, 96) + 300
    result = lastbit.check(lambda x: (x * x).mean(-1) - x.mean(-1) ** 2, variance, (x,))
    assert (result.verdict, kinds(result)[0]) == ("lossy", "unstable_form")
    assert "one-pass" in str(result)
    assert "one-pass" not in str(lastbit.check(lambda x: variance(x).bfloat16().to(x.dtype), variance, (x,)))


def test_a_missing_factor_without_a_name_is_spelt_out():
    result = lastbit.check(lambda x: x.exp(), lambda x: x.exp() * (x.sin() + 2), (torch.randn(16, 96),))
    assert "without multiplying by (sin(x) + 2)" in result.reason


def test_an_overflow_that_gives_zeros_is_called_one():
    def kernel(x):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)

    result = lastbit.check(kernel, lambda x: F.rms_norm(x, (96,), eps=1e-6), (200 * torch.randn(16, 96).half(),))
    assert (result.verdict, kinds(result)) == ("lossy", ["overflow", "lossy_line"])
    assert "this line overflows" in str(result)


def test_a_pass_on_nothing_but_nan_says_so():
    x = torch.randn(16, 96)
    assert "all of output is NaN" in lastbit.check(torch.log, torch.log, (-x.abs(),)).reason
    assert "NaN" not in lastbit.check(torch.log, torch.log, (x,)).reason


@pytest.mark.parametrize("call", [lastbit.check, lastbit.assert_accurate, lastbit.hunt])
def test_results_and_tolerances_are_refused_with_advice(call):
    x = torch.randn(4)
    for sides in ((x, x), (torch.exp, x)):
        with pytest.raises(TypeError, match=r"must be a function, not Tensor.*lastbit\.compare"):
            call(*sides, (x,))
    with pytest.raises(TypeError, match="needs no tolerance, so leave out atol and rtol"):
        call(torch.exp, torch.exp, (x,), atol=1e-3, rtol=0)


def test_modules_with_different_weights_are_told_to_copy_them():
    candidate, reference, x = torch.nn.Linear(96, 8), torch.nn.Linear(96, 8), torch.randn(16, 96)
    result = lastbit.check(candidate, reference, (x,))
    assert (result.verdict, kinds(result)[0]) == ("wrong", "weights")
    assert "(weight, bias); copy them with candidate.load_state_dict" in result.reason
    assert "RuntimeError" not in str(result)
    candidate.load_state_dict(reference.state_dict())
    assert lastbit.check(candidate, reference, (x,)).passed
    other_epsilon = lastbit.check(torch.nn.LayerNorm(96, eps=0.1), torch.nn.LayerNorm(96), (x,))
    assert (other_epsilon.verdict, "weights" in kinds(other_epsilon)) == ("wrong", False)


def test_a_hunted_test_says_what_to_import():
    found = lastbit.hunt(torch.sin, torch.cos, (torch.randn(4),), tries=1)
    assert "# Import sin and cos from your own code here." in found.test
