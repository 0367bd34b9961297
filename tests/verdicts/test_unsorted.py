"""Any order is right for `topk(sorted=False)`, as long as the outputs agree on it."""

import pytest
import torch

import lastbit


def route(scores, is_sorted=False):
    weights, ids = scores.sigmoid().topk(5, sorted=is_sorted)
    return weights / weights.sum(-1, keepdim=True), ids.int()


def by_id(scores, count=5):
    ids = scores.topk(count).indices[:, -5:].sort(-1).values
    weights = scores.sigmoid().gather(-1, ids)
    return weights / weights.sum(-1, keepdim=True), ids.int()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_router_may_list_its_experts_in_any_order(dtype):
    scores = torch.randn(40, 24).to(dtype)
    result = lastbit.check(by_id, route, (scores,), grad=dtype == torch.float32)
    assert (result.passed, result.basis) == (True, "formula")
    assert lastbit.check(lambda scores: by_id(scores, 6), route, (scores,)).verdict == "wrong"
    assert lastbit.check(lambda scores: (route(scores, True)[0], by_id(scores)[1]), route, (scores,)).verdict == "wrong"
    assert lastbit.check(by_id, lambda scores: route(scores, True), (scores,)).verdict == "wrong"


def test_values_alone_may_come_in_any_order_along_any_axis():
    def smallest(x):
        return x.topk(6, 0, largest=False, sorted=False).values

    x = torch.randn(30, 7).round(decimals=1)
    assert lastbit.check(lambda x: x.sort(0).values[:6].flip(0), smallest, (x,)).verdict == "sound"
    assert lastbit.check(lambda x: x.sort(0).values[1:7].flip(0), smallest, (x,)).verdict == "wrong"
