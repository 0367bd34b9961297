import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from model_zoo import llama
from torch import nn

import lastbit


def chain(x):
    total, *rest = x.unbind(-1)
    for term in rest:
        total = total + term
    return total


def total(x, is_other):
    """Elementwise additions, whose order no CPU or library changes."""
    return chain(x.flip(-1) if is_other else x)


def invariance(function, *inputs, **options):
    return lastbit.invariance(function, inputs, **{"max_batch": 300, "seconds": 4, **options})


@pytest.mark.parametrize(
    ("is_other", "trigger", "thresholds"),
    [
        (lambda n: n > 1, "is 2 or more", (2,)),
        (lambda n: n >= 200, "is 200 or more", (200,)),
        (lambda n: n in (44, 45), "is 44 to 45", (44, 46)),
        (lambda n: 72 <= n <= 96, "is 72 to 96", (72, 97)),
        (lambda n: n % 64 == 0, "is a multiple of 64", (64, 65, 128, 129, 192, 193, 256, 257)),
        (lambda n: 3 < n <= 128, "is 4 to 128", (4, 129)),
    ],
)
def test_the_threshold_is_found(is_other, trigger, thresholds):
    same = invariance(lambda x: total(x, is_other(len(x))), torch.randn(5, 12), seconds=60)
    assert (same.verdict, same.trigger, same.first.thresholds) == ("rounded", f"x.shape[0] {trigger}", thresholds)
    assert not same and same.first.source.startswith(__file__)


def test_a_tail_has_its_rule_and_its_positions():
    def kernel(x):
        body = max(len(x) // 16, 1) * 16
        return torch.cat((total(x[:body], False), total(x[body:], True)))

    trigger = invariance(kernel, torch.randn(4, 12), seconds=60).trigger
    assert trigger == "x.shape[0] is larger than 16 and not a multiple of it, at some positions of the row"


def test_an_order_that_follows_the_neighbours_is_no_leak():
    same = invariance(lambda x: total(x, bool(x.abs().max() > 100)), torch.randn(4, 12))
    assert (same.verdict, same.trigger) == ("rounded", "the other rows' values change")


def normed(x, eps):
    return (x.float() * (chain(x.float().square())[:, None] / 8 + eps).rsqrt()).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kernel", "trigger"),
    [
        (lambda x: x + 1e-4 * x.mean(0), "the other rows' values change"),
        (lambda x: (x - x.max()).exp() / chain((x - x.max()).exp())[:, None], "the other rows' values change"),
        (lambda x: normed(x, 1e-6 if len(x) < 100 else 1e-5), "x.shape[0] is 100 or more"),
        (
            lambda x: x * (torch.arange(len(x)) < 256)[:, None],
            "x.shape[0] is 257 or more, at some positions of the row",
        ),
        (lambda x: F.dropout(x, 0.5), "it is called again on the same inputs"),
    ],
)
def test_more_than_rounding_is_wrong(kernel, trigger, dtype):
    same = invariance(kernel, torch.randn(6, 8).to(dtype))
    assert (same.verdict, same.trigger) == ("wrong", trigger), same


def test_a_long_sum_that_cancels_is_still_rounding():
    def kernel(x):
        return np.cumsum(x if len(x) < 8 else x[:, ::-1], 1)[:, -1]

    same = invariance(kernel, np.random.default_rng(0).standard_normal((4, 20000), np.float32), max_batch=32)
    assert (same.verdict, same.trigger, same.first.op) == ("rounded", "x.shape[0] is 8 or more", None), same


def test_the_tensors_that_grow_with_the_batch_are_learnt():
    def kernel(x, weight, lengths):
        return chain(x[:, None] * weight) * lengths[:, None], x.sum()

    same = invariance(kernel, torch.randn(8, 8), torch.randn(8, 8), torch.arange(8))
    assert same.verdict == "invariant" and "output_1" in same.notes[-1]


def test_a_kernel_that_refuses_some_sizes_or_works_in_place():
    def kernel(x, out):
        out.copy_(total(x.view(-1, 4, 12), len(x) >= 64).view(-1))

    same = invariance(kernel, torch.randn(8, 12), torch.empty(8))
    assert (same.verdict, same.trigger) == ("rounded", "x.shape[0] is 64 or more"), same


def test_later_tokens_and_padding_must_not_leak():
    def pooled(x, mask, is_masked=True):
        return x + (chain((x * mask[..., None] if is_masked else x).mT) / mask.sum(1, keepdim=True))[:, None]

    x, mask = torch.randn(3, 10, 4), (torch.arange(10) < torch.tensor([[10], [6], [8]])).long()
    assert invariance(pooled, x, mask).verdict == "invariant"
    same = invariance(lambda x, mask: pooled(x, mask, False), x, mask)
    assert (same.verdict, same.trigger) == ("wrong", "padding follows the row")
    same = invariance(lambda x: x + x.roll(-1, 1) * (x.shape[1] < 7), x, sequence=1)
    assert (same.verdict, same.trigger) == ("wrong", "x.shape[1] is 1 to 6 (the whole row has 10)")


def test_a_sum_is_explained():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mv", lambda x, w: total(x * w, len(x) >= 4), "CPU")
        same = invariance(lambda x, w: x.mv(w), torch.randn(5, 24), torch.randn(24), max_batch=16)
    assert (same.first.op, same.first.thresholds) == ("aten.mv.default", (4,))
    assert [line.split(" it adds ")[0] for line in same.first.explanation] == ["for [1, 24], [24]", "for [4, 24], [24]"]


class Sum(nn.Module):
    def __init__(self, limit=1 << 30):
        super().__init__()
        self.limit = limit

    def forward(self, x):
        return x + total(x, len(x) >= self.limit)[..., None] / 8


def test_each_module_is_tried_on_equal_inputs_and_left_as_it_was():
    model = nn.Sequential(Sum(16), Sum(), nn.Sequential(Sum(100), Sum(16)), nn.BatchNorm1d(12))
    before = [(sorted(vars(x)), [y.tolist() for y in x.buffers()]) for x in model.modules()]
    same = invariance(model, torch.randn(4, 12))
    found = [(x.path, x.verdict, x.thresholds) for x in same.parts]
    assert found == [("3", "wrong", ()), ("0", "rounded", (16,)), ("2.0", "rounded", (100,)), ("2.1", "rounded", (16,))]
    assert "training mode" in repr(same)
    assert [(sorted(vars(x)), [y.tolist() for y in x.buffers()]) for x in model.modules()] == before


def test_decoding_is_held_to_the_prefill():
    model, (tokens,) = llama()
    rotary = model.model.rotary_emb
    same = lastbit.invariance(model, tokens, seconds=1)
    assert same.verdict != "wrong" and same.gap < 1e-4 and "it decodes with a cache" in repr(same), same
    rotary.forward = lambda x, position_ids: type(rotary).forward(rotary, x, position_ids - position_ids[:, :1])
    same = lastbit.invariance(model, tokens, seconds=1)
    assert [x.path for x in same.parts if x.verdict == "wrong"] == ["model.rotary_emb"], same
    assert "cache" in same.trigger and same.gap > 1e-2


SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        (transformers.Qwen3MoeConfig(**SIZES, **EXPERTS), torch.bfloat16),
        (transformers.BertConfig(**SIZES), torch.float32),
    ],
    ids=["experts", "encoder"],
)
def test_a_right_model_does_not_leak(config, dtype):
    model = transformers.AutoModel.from_config(config, dtype=dtype).eval()
    mask = (torch.arange(9) < torch.tensor([[6], [9]])).long()
    same = lastbit.invariance(model, {"input_ids": torch.randint(64, (2, 9)), "attention_mask": mask}, seconds=1)
    assert same.verdict != "wrong" and "padding follows the row" in repr(same) and "Not tried" not in repr(same), same


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: invariance(torch.sum, x), "no result grows with it"),
        (lambda x: invariance(lambda x: x.view(4, 3), x), "with another size it raises RuntimeError"),
        (lambda x: invariance(torch.neg, x[:0]), "there is no batch to vary"),
        (lambda x: invariance(torch.neg, x, sequence=2), "sequence is 2, but input_0 has the axes 0 to 1"),
        (lambda x: invariance(lambda x: x, x, hold="w"), "hold names 'w'"),
        (lambda x: invariance(torch.neg, x, max_batch=1), "max_batch must be"),
    ],
)
def test_calls_that_cannot_be_varied(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.randn(4, 3))
