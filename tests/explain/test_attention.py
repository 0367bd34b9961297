import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import lastbit


def online(query, key, value, block, causal=False, backwards=False, adds_rounded=False):
    """Attention as a flash kernel has it: the totals are rescaled after each block of keys."""
    scores = query.float() @ key.float().mT * query.shape[-1] ** -0.5
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -1e30)
    largest, denominator, total = torch.tensor(-math.inf), 0, 0
    for first in range(0, scores.shape[-1], block)[:: -1 if backwards else 1]:
        own = scores[..., first : first + block]
        earlier, largest = largest, torch.maximum(largest, own.amax(-1, keepdim=True))
        weights, rescale = (own - largest).exp(), (earlier - largest).exp()
        rounded = weights.to(query.dtype).float()
        denominator = denominator * rescale + (rounded if adds_rounded else weights).sum(-1, keepdim=True)
        total = total * rescale + rounded @ value[..., first : first + block, :].float()
    return (total / denominator).to(query.dtype)


def by_hand(query, key, value):
    return (query @ key.mT / math.sqrt(query.shape[-1])).softmax(-1) @ value


@pytest.mark.parametrize(
    ("reference", "options", "words"),
    [
        (F.scaled_dot_product_attention, {"block": 64}, ["blocks of 64 keys", "stored weight, rounded to bfloat16"]),
        (by_hand, {"block": 32, "adds_rounded": True}, ["blocks of 32 keys", "\nweight, rounded to bfloat16"]),
        (
            partial(F.scaled_dot_product_attention, is_causal=True),
            {"block": 128, "causal": True, "backwards": True},
            ["blocks of 128 keys, the last first"],
        ),
    ],
)
def test_finds_the_block_size_and_where_it_rounds(reference, options, words):
    inputs, fresh = (tuple(torch.randn(3, 1, 2, 200, 16).bfloat16()) for _ in range(2))
    why = lastbit.explain(partial(online, **options), reference, inputs)
    assert all(phrase in str(why.plan) for phrase in words), why
    assert lastbit.compare(why.run(*fresh), online(*fresh, **options)).bit_equal_ratio > 0.995


def test_pytorchs_own_attention():
    attention, (query, key, value) = F.scaled_dot_product_attention, torch.randn(3, 1, 1, 768, 16).bfloat16()
    why = lastbit.explain(attention, attention, (query[..., :64, :], key, value))
    assert (why.matched > 0.995, "blocks of 512 keys" in str(why.plan)) == (True, True), why
