"""Bugs that are one edit of the reference: each is found, also where the given inputs hide it, and named."""

import pytest
import torch
import torch.nn.functional as F

import lastbit

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def only_for(dtype, function):
    """A fused kernel for one dtype: float32 inside, one final rounding, and no wider path."""

    def kernel(*tensors):
        assert all(tensor.dtype == dtype for tensor in tensors if tensor.is_floating_point())
        return function(*(x.float() if x.is_floating_point() else x for x in tensors)).to(dtype)

    return kernel


def draw(dtype, *shapes):
    return tuple(torch.randn(shape).to(dtype) for shape in shapes)


def l2_normalise(x, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def capped_logits(x, w):
    return 30 * torch.tanh(x @ w / 8 / 30)


def timestep_embedding(x, steps):
    angles = steps[:, None].float() * torch.logspace(0, -4, x.shape[-1])
    return x * angles.sin().to(x.dtype)


def residual_norm(x, residual, weight):
    return F.layer_norm(x + residual, x.shape[-1:]) * weight


NAMED = {
    "a clamp that is never reached": (
        lambda x: (x * 3).clamp(-40, 40) + 1,
        lambda x: x * 3 + 1,
        lambda: draw(F32, (30, 70)),
        "without the clamp",
    ),
    "a soft cap that is hardly reached": (
        capped_logits,
        lambda x, w: x @ w / 8,
        lambda: draw(BF16, (24, 32), (32, 50)),
        "without the tanh",
    ),
    "a soft cap before a softmax": (
        lambda q, k, v: (50 * torch.tanh(q @ k.T / 6 / 50)).softmax(-1) @ v,
        lambda q, k, v: (q @ k.T / 6).softmax(-1) @ v,
        lambda: draw(BF16, (24, 36), (24, 36), (24, 36)),
        "without the tanh",
    ),
    "an epsilon under the rounding": (
        l2_normalise,
        lambda x: l2_normalise(x, 1e-5),
        lambda: draw(BF16, (20, 96)),
        "with 1e-05 in place of 1e-06",
    ),
    "a usual epsilon in place of a tiny one": (
        lambda x: l2_normalise(x, 1e-12),
        l2_normalise,
        lambda: draw(BF16, (20, 96)),
        "with 1e-06 in place of 1e-12",
    ),
    "a weight that is still all ones": (
        residual_norm,
        lambda x, residual, weight: residual_norm(x, residual, 1),
        lambda: (*draw(F32, (9, 80), (9, 80)), torch.ones(80)),
        "without multiplying by weight",
    ),
    "a weight that is an offset from one": (
        residual_norm,
        lambda x, residual, weight: residual_norm(x, residual, 1 + weight),
        lambda: draw(F16, (9, 80), (9, 80), (80,)),
        "with 1 added to weight",
    ),
    "a sibling function": (
        lambda x, bias: F.gelu(x + bias),
        lambda x, bias: F.gelu(x + bias, approximate="tanh"),
        lambda: draw(BF16, (40, 200), (200,)),
        "the tanh form of GELU",
    ),
    "a gross factor": (
        lambda x: F.group_norm(x, 2),
        lambda x: F.group_norm(x, 2) * 1.25,
        lambda: draw(F16, (3, 8, 90)),
        "times 1.25",
    ),
    "a factor under one rounding": (F.silu, lambda x: F.silu(x) * 0.998, lambda: draw(BF16, (60, 200)), "times 0.998"),
    "a count that bfloat16 cannot tell from the right one": (
        lambda x: x / x.std(-1, correction=0, keepdim=True),
        lambda x: x / x.std(-1, keepdim=True),
        lambda: draw(BF16, (14, 640)),
        "with 639 in place of 640",
    ),
    "a position off by one": (
        timestep_embedding,
        lambda x, steps: timestep_embedding(x, steps - 1),
        lambda: (*draw(BF16, (16, 64)), torch.arange(700, 716)),
        "with steps - 1 in place of steps",
    ),
    "a dropped tail": (
        lambda a, b: a @ b,
        lambda a, b: a[:, :256] @ b[:256],
        lambda: draw(F16, (20, 259), (259, 24)),
        "without the last 3 of the 259 terms",
    ),
}


@pytest.mark.parametrize("name", NAMED)
def test_an_edit_is_wrong_and_named(name):
    reference, bug, make_inputs, words = NAMED[name]
    inputs = make_inputs()
    assert lastbit.check(only_for(inputs[0].dtype, reference), reference, inputs).passed
    result = lastbit.check(only_for(inputs[0].dtype, bug), reference, inputs)
    assert (result.verdict, result.findings[0].kind) == ("wrong", "edit")
    assert words in result.findings[0].evidence
    assert words in result.reason


def test_float32_state_is_not_held_to_the_precision_of_a_16_bit_gradient():
    def momentum_step(weight, velocity, grad, decay=0.05):
        return weight * (1 - 1e-3 * decay) - 1e-3 * (0.9 * velocity + grad.float())

    inputs = (*draw(F32, (3000,), (3000,)), *draw(BF16, (3000,)))
    assert lastbit.check(momentum_step, momentum_step, inputs).passed
    assert lastbit.check(lambda *state: momentum_step(*state, decay=0), momentum_step, inputs).verdict == "wrong"


def test_a_float32_loss_shows_a_term_that_is_smaller_than_the_rounding_of_its_inputs():
    def loss(logits, labels, penalty=True):
        plain = F.cross_entropy(logits.float(), labels)
        return plain + 1e-5 * logits.float().square().mean() if penalty else plain

    inputs = (8 * draw(BF16, (12, 300))[0], torch.arange(12))
    assert lastbit.check(loss, loss, inputs).passed
    assert lastbit.check(lambda *given: loss(*given, penalty=False), loss, inputs).verdict == "wrong"


def test_a_name_that_fits_only_the_given_inputs_is_not_given():
    def backward(x, grad):
        return x.softmax(-1) * (grad - (grad * x.softmax(-1)).sum(-1, keepdim=True))

    def diagonal_only(x, grad):
        return x.softmax(-1) * (1 - x.softmax(-1)) * grad

    x, grad = draw(BF16, (16, 900), (16, 900))
    result = lastbit.check(only_for(BF16, diagonal_only), backward, (x / 50, grad))
    assert (result.verdict, "edit" in [finding.kind for finding in result.findings]) == ("wrong", False)


def test_a_quantiser_that_truncates_is_named():
    def fake_quantise(x, w, to_integer=torch.round):
        scale = x.float().abs().amax(-1, keepdim=True) / 127
        return (to_integer(x.float() / scale) @ w.float() * scale).to(x.dtype)

    inputs = draw(BF16, (24, 128), (128, 40))
    result = lastbit.check(lambda x, w: fake_quantise(x, w, torch.trunc), fake_quantise, inputs)
    assert (result.verdict, "truncation in place of rounding" in result.reason) == ("wrong", True)


def test_a_kernel_may_rely_on_the_structure_of_an_input():
    def symmetric_product(x, matrix):
        return x @ (matrix.triu() + matrix.triu(1).T)

    x, half = draw(BF16, (12, 48), (48, 48))
    assert lastbit.check(symmetric_product, torch.matmul, (x, half + half.T)).passed


def test_a_held_input_keeps_its_values_in_every_run():
    seen = []

    def kernel(x, table):
        seen.append((x.double(), table.double()))
        return x * table * 3

    x, table = draw(BF16, (20, 50), (50,))
    assert lastbit.check(kernel, lambda x, table: x * table * 3, (x, table), hold="table").verdict == "rounded"
    assert all(torch.equal(held, table.double()) for _, held in seen)
    assert not all(torch.equal(varied, x.double()) for varied, _ in seen)


def test_without_reruns_the_kernel_is_called_once_and_the_result_says_what_was_skipped():
    calls = []

    def kernel(x):
        calls.append(x)
        return x * x.sigmoid()

    result = lastbit.check(kernel, F.silu, draw(BF16, (20, 50)), reruns=False)
    assert (result.verdict, result.row, len(calls)) == ("rounded", "harmless", 1)
    assert "wider: it is not called again" in result.skipped
