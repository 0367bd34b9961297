"""Results without a gradient, and the options `outputs` and `upstream`."""

import pytest
import torch
from call_support import verdict, with_backward
from opacity import opaque

import lastbit


def both(x):
    return x.softmax(-1), x.logsumexp(-1)


def detaching(x):
    return x.softmax(-1), x.logsumexp(-1).detach()


def with_wrong_gradient(x):
    return (2 * x - x.detach()).softmax(-1), x.logsumexp(-1).detach()


@pytest.fixture
def x():
    return (torch.randn(6, 16),)


@pytest.mark.parametrize("hide", [opaque, lambda f: f])
@pytest.mark.parametrize("reruns", [True, False])
def test_a_result_without_a_gradient_is_no_fault(hide, reruns, x):
    result = lastbit.check(hide(detaching), both, x, grad=True, reruns=reruns)
    assert (result.verdict, "grad_x" in result.outputs, "output_1" in result.outputs) == ("sound", True, True)
    assert "not judged: gradient through output_1: the kernel gives that result no gradient" in str(result)
    assert lastbit.check(hide(with_wrong_gradient), both, x, grad=True, reruns=reruns).outputs["grad_x"] == "wrong"


def test_nothing_is_reported_where_the_reference_detaches_too(x):
    assert "not judged" not in str(lastbit.check(detaching, detaching, x, grad=True))
    assert verdict(both, detaching, x, grad=True) == "wrong"
    with pytest.raises(ValueError, match="the kernel gives no input a gradient"):
        lastbit.check(lambda x: both(x.detach()), both, x, grad=True)


@pytest.mark.parametrize("outputs", [(0,), 0, [-2], "output_0"])
@pytest.mark.parametrize(
    "kernel",
    [
        opaque(lambda x: x.softmax(-1)),
        lambda x: (x.softmax(-1), None),
        lambda x: (x.softmax(-1), x.argmax(0), "workspace"),
        lambda x: (x.softmax(-1), x.sum(-1)),
    ],
)
def test_other_results_may_be_anything(kernel, outputs, x):
    result = lastbit.check(kernel, both, x, grad=True, outputs=outputs)
    assert result.outputs == {"output_0": "sound", "grad_x": "sound", "grad_x_ones": "sound"}


def test_a_chosen_result_is_still_judged(x):
    assert verdict(opaque(lambda x: x.softmax(0)), both, x, outputs=(0,)) == "wrong"
    assert verdict(lambda x: None, both, x, outputs=(0,)) == "wrong"
    assert verdict(with_wrong_gradient, both, x, grad=True, outputs=(0,)) == "wrong"
    assert lastbit.assert_accurate(lambda x: (None, x.logsumexp(-1)), both, x, outputs=(1,)).outputs == {
        "output_1": "sound"
    }
    assert lastbit.check(both, both, x, grad=True, outputs="grad_x").outputs == {"grad_x": "sound"}


def test_outputs_count_the_items_of_the_result_and_name_what_changes(x):
    def nested(x):
        return x.mul_(2).sin(), None, both(x)

    assert list(lastbit.check(nested, nested, x, outputs=(2,)).outputs) == ["output_2_0", "output_2_1"]
    assert list(lastbit.check(nested, nested, x, outputs="x").outputs) == ["x"]
    norms = torch.nn.BatchNorm1d(16, momentum=0.9), torch.nn.BatchNorm1d(16)
    assert lastbit.check(*norms, x, outputs=(0,)).outputs == {"output": "sound"}
    assert lastbit.check(*norms, x, outputs="running_var").outputs == {"running_var": "wrong"}


def test_the_kernel_gets_only_the_callers_upstream(x):
    given, seen = torch.randn(16, 6).T * torch.arange(16).lt(9), []

    def backward(upstream, x):
        seen.append(upstream.float())
        return upstream * x.cos() * torch.arange(16).lt(9)

    kernel = opaque(with_backward(torch.sin, backward))
    assert lastbit.check(kernel, lambda x: x.sin(), x, grad=True, upstream=given).outputs == {
        "output": "sound",
        "grad_x": "sound",
    }
    assert all(torch.equal(upstream, given) for upstream in seen)
    assert verdict(kernel, torch.sin, x, grad=True, upstream=(torch.randn(6, 16),)) == "wrong"


def test_none_is_no_upstream(x):
    def ignoring(x):
        return x.softmax(-1), x.logsumexp(-1).detach() + 0 * x.sum(-1)

    g = torch.randn(6, 16)
    assert verdict(ignoring, both, x, grad=True) == "wrong"
    assert lastbit.assert_accurate(ignoring, both, x, grad=True, upstream=(g, None)).outputs["output_1"] == "sound"
    assert verdict(ignoring, both, x, grad=True, upstream=(None, g[:, 0])) == "wrong"
    assert verdict(lambda x: x.softmax(-1), both, x, grad=True, outputs=(0,), upstream=g) == "sound"


def test_a_built_in_operator_takes_both(x):
    def norm(x, p, dim):
        return torch.linalg.vector_norm(x, p, dim)

    result = lastbit.check(norm, "p_norm", (*x, 2.0, 1), grad=True, outputs="grad_x", upstream=torch.randn(6))
    assert result.outputs == {"grad_x": "sound"}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"outputs": (3,)}, ValueError, "outputs has the index 3, but the reference returns output_0, output_1"),
        ({"outputs": "lse"}, ValueError, "outputs names 'lse', but the results are output_0, output_1"),
        ({"outputs": "grad_x", "grad": False}, ValueError, "gradients need grad"),
        ({"outputs": ()}, ValueError, "outputs is empty"),
        ({"outputs": (0.5,)}, TypeError, "outputs takes indices and names of results, not 0.5"),
        ({"outputs": (1,)}, ValueError, "nothing to differentiate"),
        ({"upstream": (torch.ones(6), None), "grad": False}, ValueError, "upstream is given, but no gradient"),
        ({"upstream": torch.ones(6)}, ValueError, "upstream needs a tensor or None for each of the results"),
        ({"upstream": (torch.ones(5), None)}, ValueError, r"upstream has a gradient of shape \[5\] for output_0"),
        ({"upstream": (torch.ones(6).int(), None)}, ValueError, "upstream has a gradient of dtype int32"),
        ({"upstream": (None, torch.ones(6))}, ValueError, "upstream has a gradient for output_1, whose dtype int64"),
        ({"upstream": (None, None)}, ValueError, "upstream has no tensor"),
        ({"upstream": (1.0, None)}, TypeError, "upstream takes a tensor or None for each result, not a float"),
    ],
)
@pytest.mark.parametrize("judge", [lastbit.check, lastbit.hunt])
def test_bad_values_are_named(judge, options, error, words, x):
    def largest(x):
        return tuple(x.max(1))

    with pytest.raises(error, match=words):
        judge(largest, largest, x, **{"grad": True, **options})
