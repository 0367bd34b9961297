"""A pass must prove something: through deep networks, beside padding, and on the sampled basis."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from opacity import only_bfloat16
from torch import nn

import lastbit


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.qkv, self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(width, 64), nn.Linear(64, width)
        self.scale, self.approximate = width**-0.5, "none"

    def forward(self, x, mask):
        q, k, v = (2 * self.qkv(F.layer_norm(x, x.shape[-1:]))).chunk(3, -1)
        x = x + (q @ k.mT * self.scale + mask).softmax(-1) @ v
        return x + self.down(F.gelu(self.up(F.layer_norm(x, x.shape[-1:])), approximate=self.approximate))


class Network(nn.Module):
    def __init__(self, depth, padding=0):
        super().__init__()
        self.blocks, self.padding = nn.ModuleList(Block() for _ in range(depth)), padding
        self.order = list(range(depth))

    def forward(self, x):
        places = torch.arange(x.shape[0])
        hidden = (places > places[:, None]) | (places < self.padding)
        mask = torch.zeros(hidden.shape, dtype=x.dtype).masked_fill(hidden, torch.finfo(x.dtype).min)
        for nth in self.order:
            x = self.blocks[nth](x, mask)
        return x[self.padding :]


def changed(network, **attributes):
    port = copy.deepcopy(network)
    vars(port.blocks[-1]).update(attributes)
    return port


def test_a_deep_network_passes_itself_and_fails_zeros_and_exchanged_layers():
    network, x = Network(10), torch.randn(12, 32)
    exchanged, silent = copy.deepcopy(network), copy.deepcopy(network)
    exchanged.order[4:6] = 5, 4
    silent.forward = torch.zeros_like
    result = lastbit.check(network, network, (x,))
    assert (result.passed, result.weak, result.unjudged) == (True, False, 0)
    assert [lastbit.check(port, network, (x,)).verdict for port in (silent, exchanged)] == ["wrong", "wrong"]


@pytest.mark.parametrize(
    ("dtype", "padding", "bug"),
    [
        (torch.bfloat16, 0, {"scale": 0.5}),
        (torch.float32, 0, {"approximate": "tanh"}),
        (torch.float32, 2, {"scale": 0.2}),
    ],
)
def test_a_bug_in_the_last_layer_is_no_loss_of_digits(dtype, padding, bug):
    network, x = Network(3, padding).to(dtype), torch.randn(14, 32).to(dtype)
    assert lastbit.check(network, network, (x,)).passed
    assert lastbit.check(changed(network, **bug), network, (x,)).verdict == "wrong"


def test_elements_that_rounding_can_move_anywhere_are_counted_and_too_many_prove_nothing():
    def masked_softmax(x, mask):
        return (x + mask).softmax(-1)

    def result_with(masked_rows):
        mask = torch.zeros(16, 1).index_fill(0, torch.arange(masked_rows), -1e9)
        return lastbit.check(masked_softmax, masked_softmax, (torch.randn(16, 40), mask))

    few, most = result_with(4), result_with(12)
    assert (few.passed, few.unjudged) == (True, 0.25)
    assert (most.verdict, most.row, most.unjudged) == ("undecided", "no_power", 0.75)


def test_any_of_the_tied_may_be_picked_and_nothing_else():
    def pick(scores, values):
        return values.gather(1, scores.argmax(1, keepdim=True))

    inputs = torch.ones(6, 4), torch.randn(6, 4)
    assert lastbit.check(lambda s, v: pick(s.flip(1), v.flip(1)), pick, inputs).passed
    assert lastbit.check(lambda s, v: v.sum(1, keepdim=True), pick, inputs).verdict == "wrong"


def test_a_sampled_budget_stays_narrow_where_most_true_values_are_zero():
    def gram_of_q(x):
        a = torch.from_numpy(x.numpy())
        q = a @ torch.linalg.cholesky(a.T @ a, upper=True).inverse()
        return q.T @ q

    def loses_a_column(x):
        return gram_of_q(x) * torch.arange(24).ne(23)

    x = torch.randn(40, 24)
    assert lastbit.check(gram_of_q, gram_of_q, (x,)).passed
    result = lastbit.check(loses_a_column, gram_of_q, (x,))
    assert (result.verdict, result.basis) == ("wrong", "sampled")


def test_a_reference_that_only_pretends_to_run_in_float64_accuses_nobody():
    def one_pass_variance(x):
        values = x.numpy().astype(np.float32)
        return torch.from_numpy(np.square(values).mean(-1) - np.square(values.mean(-1))).to(x.dtype)

    result = lastbit.check(lambda x: x.var(-1, correction=0), one_pass_variance, (200 + torch.randn(64, 100),))
    assert (result.verdict, "does not really run in float64" in result.reason) == ("undecided", True)


def rectified_in_part(x, rectifier):
    y = x * 3
    rectifier(y[:, ::2])
    return y


def without_mask(x):
    return x.copy_(x + (x.relu() - x).detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rectifier", [torch.relu, torch.relu_, lambda x: F.leaky_relu_(x, 0.0)])
@pytest.mark.parametrize(
    "model",
    [
        lambda x, rectifier: rectifier(x.clone()),
        lambda x, rectifier: rectifier(x.clone()).mean(),
        lambda x, rectifier: rectifier(F.linear(x.view(4, 10, -1), x)),
        lambda x, rectifier: rectifier(x.view(2, 4, 5, -1).contiguous(memory_format=torch.channels_last)),
    ],
)
def test_the_dead_half_of_a_rectifier_is_no_kink(model, rectifier, dtype):
    x, reference = torch.randn(40, 60).to(dtype), lambda x: model(x, rectifier)
    right = lastbit.check(reference, reference, (x,), grad=True)
    assert right.passed and right.unjudged < 0.25
    assert lastbit.check(lambda x: model(x, without_mask), reference, (x,), grad=True).verdict == "wrong"


def test_a_rectifier_on_part_of_a_tensor_has_its_mask_judged():
    x, reference = torch.randn(40, 60), lambda x: rectified_in_part(x, torch.relu_)
    assert lastbit.check(reference, reference, (x,), grad=True).unjudged == 0
    assert lastbit.check(lambda x: rectified_in_part(x, without_mask), reference, (x,), grad=True).verdict == "wrong"


def test_a_rectifier_may_still_have_any_slope_at_zero():
    x = torch.randn(40, 60).round()
    assert lastbit.check(lambda x: x.clamp(min=0), torch.relu, (x,), grad=True).verdict == "sound"


@pytest.mark.parametrize("mode", ["bilinear", "bicubic", "nearest"])
def test_an_index_one_past_a_floor_is_not_in_doubt(mode):
    def sample(x, grid, align_corners=True):
        return F.grid_sample(x, grid, mode, align_corners=align_corners)

    inputs = torch.randn(2, 3, 7, 9), 2.4 * torch.rand(2, 5, 6, 2) - 1.2
    right = lastbit.check(sample, sample, inputs)
    assert right.passed and right.unjudged < 0.05
    assert lastbit.check(lambda x, grid: sample(x, grid, False), sample, inputs).verdict == "wrong"


def test_a_pass_says_that_a_weight_of_ones_proves_nothing():
    norm = torch.nn.RMSNorm(64)
    assert "not judged: whether weight is used" in str(lastbit.check(norm, norm, (torch.randn(8, 64),)))
    torch.nn.init.normal_(norm.weight)
    assert "not judged" not in str(lastbit.check(norm, norm, (torch.randn(8, 64),)))


def test_a_clip_by_the_norm_that_the_inputs_do_not_reach_is_probed():
    def clipped(g):
        return (g.float() * (1 / (g.float().norm() + 1e-6)).clamp(max=1)).to(g.dtype)

    assert (
        lastbit.check(only_bfloat16(torch.clone), clipped, (torch.randn(256, 2048).bfloat16() / 1000,)).verdict
        == "wrong"
    )
