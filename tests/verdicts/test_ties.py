"""At a tie a kernel may go either way, but all its results must follow from one choice."""

import pytest
import torch
from opacity import only_bfloat16, opaque

import lastbit


def clipped_objective(ratio, advantage):
    return torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)


@pytest.mark.parametrize(("share", "passes"), [(1, True), (0.5, False), (0, False), (2, False)])
def test_the_gradient_between_two_equal_branches_is_judged(share, passes):
    def kernel(ratio, advantage):
        inside = ratio.detach() + share * (ratio - ratio.detach())
        is_inside = (ratio > 0.8) & (ratio < 1.2)
        return torch.where(is_inside, inside * advantage, clipped_objective(ratio, advantage))

    inputs = (0.15 * torch.randn(700)).exp(), torch.randn(700)
    result = lastbit.check(opaque(kernel), clipped_objective, inputs, grad=True)
    assert result.verdict == ("sound" if passes else "wrong"), result


@pytest.mark.parametrize("rows", [8, 3000])
def test_tied_maxima_may_share_their_gradient_in_any_way_but_not_each_take_it(rows):
    def each(x):
        top = x.detach().amax(-1, keepdim=True)
        return top[:, 0] + ((x - x.detach()) * (x == top)).sum(-1)

    inputs, largest = (torch.randn(rows, 300).mul(2).round().clamp(max=3).bfloat16(),), lambda x: x.amax(-1)
    assert lastbit.check(only_bfloat16(lambda x: x.max(-1).values), largest, inputs, grad=True).passed
    assert lastbit.check(only_bfloat16(each), largest, inputs, grad=True).verdict == "wrong"


def mixture(x, router, experts, gain=1.0, flips=False):
    logits = x @ router
    weights, chosen = (logits.flip(-1) if flips else logits).float().softmax(-1).topk(2)
    picked = experts[router.shape[1] - 1 - chosen if flips else chosen]
    return (picked * (weights * torch.tensor([1.0, gain]))[..., None]).sum(-2).to(x.dtype)


@pytest.mark.parametrize("grad", [False, True])
def test_a_router_may_break_near_ties_its_own_way_and_is_still_judged(grad):
    inputs = tuple(x.bfloat16() for x in (torch.randn(400, 32), torch.randn(32, 16) / 6, torch.randn(16, 24)))
    other_way, bug = (only_bfloat16(lambda *x, g=gain: mixture(*x, g, flips=True)) for gain in (1.0, 0.9))
    assert lastbit.check(other_way, mixture, inputs, grad=grad).passed
    assert lastbit.check(bug, mixture, inputs, grad=grad).verdict == "wrong"


def test_a_tie_among_the_chosen_does_not_excuse_a_wrong_choice():
    def router(x, last=3):
        values, chosen = (own[:, [0, 1, 2, last]] for own in x.float().softmax(-1).topk(5))
        return torch.zeros(x.shape).scatter(1, chosen, values).to(x.dtype)

    def reference(x):
        values, chosen = x.float().softmax(-1).topk(4)
        return torch.zeros(x.shape).scatter(1, chosen, values).to(x.dtype)

    x = torch.randn(40, 32).bfloat16()
    x[0, :5] = torch.tensor([4, 4, 3.75, 3.5, 3.25])
    kernel = only_bfloat16(lambda x: torch.cat([router(x[:1], last=4), router(x[1:])]))
    assert lastbit.check(only_bfloat16(router), reference, (x,), reruns=False).passed
    assert lastbit.check(kernel, reference, (x,), reruns=False).verdict == "wrong"
