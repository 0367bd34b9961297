"""Samplers are judged by their distribution."""

import pytest
import torch
from opacity import opaque

import lastbit


def top_k(logits, k=8, temperature=0.8):
    floor = logits.topk(k).values[:, -1:]
    return (logits / temperature).masked_fill(logits < floor, -torch.inf)


def reference(logits):
    return torch.multinomial(top_k(logits).softmax(-1), 1)[:, 0]


def by_gumbel(**options):
    return opaque(lambda x: (top_k(x, **options) - torch.empty_like(x).exponential_().log()).argmax(-1))


@pytest.mark.parametrize("rows", [1, 16, 600])
def test_another_method_with_the_same_distribution_passes(rows):
    assert lastbit.check(by_gumbel(), reference, (torch.randn(rows, 200) * 2,)).row == "statistical"


@pytest.mark.parametrize("rows", [1, 600])
def test_a_sampler_that_always_takes_the_likeliest_does_not_pass(rows):
    assert not lastbit.check(by_gumbel(k=1), reference, (torch.randn(rows, 200) * 2,)).passed


@pytest.mark.parametrize("rows", [1, 16, 600])
@pytest.mark.parametrize("bug", [{"k": 9}, {"k": 7}, {"temperature": 1.0}])
def test_another_distribution_fails(rows, bug):
    logits = torch.linspace(-40, 3, 200)[torch.rand(rows, 200).argsort()]
    assert lastbit.check(by_gumbel(**bug), reference, (logits,)).verdict == "wrong"
