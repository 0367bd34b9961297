"""`flex_attention` as the kernel and as the reference."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from opacity import opaque
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import lastbit
from lastbit._lowering.eager import EAGER

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")

LENGTH = 24
ROWS, COLUMNS = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])
DOCUMENTS = torch.stack([COLUMNS // 7, COLUMNS // 10])


def qkv(dtype=torch.float32, heads=4, length=LENGTH):
    return tuple(torch.randn(2, count, length, 16).to(dtype) for count in (4, heads, heads))


def blocks(mask_mod, batch=None, length=LENGTH):
    return create_block_mask(mask_mod, batch, None, length, length, device="cpu")


def causal(b, h, q, k):
    return q >= k


def alibi(score, b, h, q, k):
    return score + SLOPES[h] * (k - q)


def capped(q, k, v):
    return (3 * torch.tanh(q @ k.mT / 4 / 3)).softmax(-1) @ v


def attention(**options):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **options)


# The options of flex_attention, and the same mathematics without it.
FORMS = {
    "plain": (dict, attention()),
    "scale": (lambda: {"scale": 0.1}, attention(scale=0.1)),
    "softcap": (lambda: {"score_mod": lambda score, *_: 3 * torch.tanh(score / 3)}, capped),
    "alibi": (lambda: {"score_mod": alibi}, attention(attn_mask=SLOPES[None, :, None, None] * (COLUMNS - ROWS))),
    "causal": (lambda: {"block_mask": blocks(causal)}, attention(is_causal=True)),
    "blind row": (lambda: {"block_mask": blocks(lambda b, h, q, k: q > k)}, attention(attn_mask=ROWS > COLUMNS)),
    "documents": (
        lambda: {"block_mask": blocks(lambda b, h, q, k: DOCUMENTS[b][q] == DOCUMENTS[b, k], 2)},
        attention(attn_mask=DOCUMENTS[:, None, :, None] == DOCUMENTS[:, None, None, :]),
    ),
}


def outcome(result):
    return result.verdict, result.basis


@pytest.mark.parametrize("form", FORMS)
def test_a_reference_has_a_formula_and_gradients(form):
    options, kernel = FORMS[form]

    def reference(q, k, v):
        return flex_attention(q, k, v, **options())

    assert outcome(lastbit.check(opaque(kernel), reference, qkv(), grad=True)) == ("sound", "formula")
    other = FORMS["scale" if form == "plain" else "plain"][1]
    assert outcome(lastbit.check(opaque(other), reference, qkv(), grad=True)) == ("wrong", "formula")


def test_the_plain_form_is_what_pytorch_computes():
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv(heads=2))
    mask = blocks(lambda b, h, q, k: q > k)
    options = {"score_mod": alibi, "block_mask": mask, "enable_gqa": True, "return_lse": True}
    with EAGER:
        ours = flex_attention(q, k, v, **options)
    torch.testing.assert_close(ours, flex_attention(q, k, v, **options), check_stride=True)


def test_grouped_heads_and_logsumexp():
    def reference(q, k, v):
        return flex_attention(q, k, v, enable_gqa=True, return_lse=True)

    def kernel(q, k, v, base=1.0):
        scores = q @ k.repeat_interleave(2, 1).mT / 4
        return scores.softmax(-1) @ v.repeat_interleave(2, 1), scores.logsumexp(-1) / base

    assert outcome(lastbit.check(opaque(kernel), reference, qkv(heads=2), grad=True)) == ("sound", "formula")
    assert lastbit.check(lambda *x: kernel(*x, math.log(2)), reference, qkv(heads=2)).verdict == "wrong"


def test_arguments_that_the_functions_capture():
    def reference(q, k, v, bias, lengths):
        mask = blocks(lambda b, h, row, column: column < lengths[b], 2)
        return flex_attention(q, k, v, lambda score, b, h, row, column: score + bias[h, row, column], mask)

    def kernel(q, k, v, bias, lengths):
        return attention(attn_mask=torch.where(lengths.view(2, 1, 1, 1) > COLUMNS, bias, -math.inf))(q, k, v)

    def without_bias_gradient(q, k, v, bias, lengths):
        return kernel(q, k, v, bias.detach() + 0 * bias, lengths)

    inputs = (*qkv(), torch.randn(4, LENGTH, LENGTH), torch.tensor([9, 20]))
    assert outcome(lastbit.check(kernel, reference, inputs, grad=True)) == ("sound", "formula")
    assert lastbit.check(without_bias_gradient, reference, inputs, grad=True).verdict == "wrong"


def test_as_the_kernel():
    mask = blocks(causal)

    def kernel(q, k, v):
        return flex_attention(q, k, v, block_mask=mask)

    assert lastbit.check(kernel, attention(is_causal=True), qkv()).verdict == "sound"
    assert lastbit.check(opaque(kernel), attention(attn_mask=ROWS + 1 >= COLUMNS), qkv()).verdict == "wrong"


def test_a_traced_reference_leaves_a_shared_function_compiled():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: [1.01 * y for y in graph(*inputs)]

    shared = torch.compile(lambda q, k, v: flex_attention(q, k, v), backend=backend)
    assert outcome(lastbit.check(attention(), shared, qkv())) == ("sound", "formula")
    assert not graphs
    assert lastbit.check(shared, attention(), qkv()).verdict == "wrong"


def diagonal_blocks(length, size):
    count = length // size
    columns = ((torch.arange(count)[:, None] + torch.arange(count)) % count).int()[None, None]
    return BlockMask.from_kv_blocks(torch.ones(1, 1, count, dtype=torch.int32), columns, BLOCK_SIZE=size)


def test_only_a_compiled_reference_skips_the_blocks_that_are_not_listed():
    mask, compiled = diagonal_blocks(LENGTH, 8), torch.compile(flex_attention)
    sparse = attention(attn_mask=ROWS // 8 == COLUMNS // 8)
    assert outcome(lastbit.check(sparse, lambda *x: compiled(*x, block_mask=mask), qkv())) == ("sound", "formula")
    assert lastbit.check(sparse, lambda *x: flex_attention(*x, block_mask=mask), qkv()).verdict == "wrong"


FRESH = """
import torch, lastbit
usual = torch.compile
def reference(q, k, v):
    from torch.nn.attention.flex_attention import flex_attention
    return flex_attention(q, k, v)
inputs = tuple(torch.randn(3, 1, 2, 8, 16))
result = lastbit.check(torch.nn.functional.scaled_dot_product_attention, reference, inputs, grad=True)
print(result.verdict, result.basis, torch.compile is usual)
"""


def test_a_reference_that_is_the_first_to_load_the_compiler():
    run = subprocess.run([sys.executable, "-c", FRESH], capture_output=True, text=True)
    assert run.stdout == "sound formula True\n", run.stderr


class Block(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(*x.unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)


def model(function):
    torch.manual_seed(1)
    return torch.nn.Sequential(torch.nn.Linear(32, 96), Block(function), torch.nn.Linear(32, 8))


def test_locate():
    inputs = (torch.randn(2, LENGTH, 32),)
    assert lastbit.locate(model(flex_attention), model(attention()), inputs).passed
    assert lastbit.locate(model(attention()), model(flex_attention), inputs).passed
    assert not lastbit.locate(model(attention(scale=0.3)), model(flex_attention), inputs).passed


def test_hunt():
    def kernel(q, k, v):
        return attention(is_causal=q.shape[2] % 8 != 0)(q, k, v)

    assert lastbit.hunt(kernel, lambda q, k, v: flex_attention(q, k, v), qkv()).verdict == "wrong"
