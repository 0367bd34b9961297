"""Hunts with captured weights, updated buffers, `outputs` and `upstream`."""

import pytest
import torch
from opacity import opaque
from torch import nn

import lastbit


def both(x):
    return x.softmax(-1), x.logsumexp(-1)


def ragged(x):
    """Its gradient is wrong unless the rows fill their tiles."""
    return (x if x.shape[1] % 8 == 0 else 2 * x - x.detach()).softmax(-1)


def run(test, **names):
    exec(test, names)
    names["test_hunted_call"]()


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: lambda x: m(x)])
@pytest.mark.parametrize("grad", [False, True])
def test_running_statistics_raise_no_alarm(wrap, grad):
    ours, theirs = nn.BatchNorm1d(8), nn.BatchNorm1d(8)
    found = lastbit.hunt(wrap(ours), wrap(theirs), (torch.randn(16, 8),), grad=grad, tries=25)
    assert (found.passed, "running_var" in found.outputs, found.tried["calls"]) == (True, True, 1), found
    assert (ours.num_batches_tracked, theirs.num_batches_tracked) == (0, 0)


def test_a_captured_weights_gradient_is_hunted():
    w = nn.Parameter(torch.randn(8))

    def kernel(x):
        full = len(x) // 4 * 4
        return opaque(lambda x, w: torch.cat([x[:full] * w, x[full:] * w.detach()]))(x, w)

    found = lastbit.hunt(kernel, lambda x: x * w, (torch.randn(16, 8),), grad=True, tries=30, vary="shapes")
    assert (found.outputs["grad_w"], found.trigger) == ("wrong", "x.shape[0] is not a multiple of 4")


def test_a_result_without_a_gradient_raises_no_alarm():
    kernel = opaque(lambda x: (x.softmax(-1), x.logsumexp(-1).detach()))
    found = lastbit.hunt(kernel, both, (torch.randn(8, 16),), grad=True, tries=30, vary=("shapes", "layouts"))
    assert (found.passed, sum(found.tried.values()) > 20) == (True, True), found


@pytest.mark.parametrize("upstream", [None, (torch.randn(8, 16), None)])
def test_the_printed_test_carries_the_options(upstream):
    options = {"grad": True, "outputs": (0,), "upstream": upstream}
    found = lastbit.hunt(opaque(ragged), both, (torch.randn(8, 16),), tries=30, vary="shapes", **options)
    assert (found.verdict, found.trigger) == ("wrong", "x.shape[1] is not a multiple of 8")
    assert "outputs=(0,)" in found.test
    assert ("upstream=(upstream_0, None)" in found.test) == (upstream is not None)
    with pytest.raises(AssertionError, match="grad_x"):
        run(found.test, ragged=ragged, both=both)
    run(found.test, ragged=lambda x: x.softmax(-1), both=both)
