"""References that read lengths, masks and routes into Python."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from call_support import verdict

import lastbit


def exact(q, k, v):
    """Of `[position, head, feature]`."""
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) / q.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.float()).to(q.dtype)


def flash(q, k, v, tile=32):
    """Tile by tile, with the weights rounded before they meet the values."""
    heads, (queries, _, width) = q.shape[1], q.shape
    top, total, result = torch.full((heads, queries, 1), -torch.inf), 0, 0
    for keys, values in zip(k.split(tile), v.split(tile), strict=True):
        scores = torch.einsum("qhd,khd->hqk", q.float(), keys.float()) * width**-0.5
        earlier, top = top, torch.maximum(top, scores.amax(-1, keepdim=True).detach())
        weights, shrink = (scores - top).exp(), (earlier - top).exp()
        total = total * shrink + weights.sum(-1, keepdim=True)
        result = result * shrink + weights.to(q.dtype).float() @ values.float().transpose(0, 1)
    return (result / total).transpose(0, 1).to(q.dtype)


def paged(attend, lost=0, table_shift=0):
    def decode(q, keys, values, table, lengths):
        out = torch.empty_like(q)
        for nth in range(len(q)):
            length = int(lengths[nth]) - lost
            pages = table[(nth + table_shift) % len(q), : -(-length // keys.shape[1])]
            out[nth] = attend(q[nth : nth + 1], *(x[pages].flatten(0, 1)[:length] for x in (keys, values)))[0]
        return out

    return decode


def paged_inputs(pages=24):
    keys, values = torch.randn(2, pages, 16, 4, 32).bfloat16()
    table = torch.randperm(24).view(3, 8).int()
    return torch.randn(3, 4, 32).bfloat16(), keys, values, table, torch.tensor([100, 17, 65], dtype=torch.int32)


def varlen(attend, leak=0):
    def run(q, k, v, bounds):
        spans = itertools.pairwise(bounds.tolist())
        return torch.cat([attend(q[a:b], k[a : b + leak], v[a : b + leak]) for a, b in spans if b > a])

    return run


def varlen_inputs():
    return *torch.randn(3, 90, 2, 32).bfloat16(), torch.tensor([0, 50, 50, 57, 90])


def looped_experts(x, up, down, weights, ids):
    out = torch.zeros_like(x)
    for expert in range(len(up)):
        if (ids == expert).any():
            rows, slots = torch.where(ids == expert)
            out.index_add_(0, rows, (F.silu(x[rows] @ up[expert]) @ down[expert]) * weights[rows, slots, None])
    return out


def fused_experts(x, up, down, weights, ids):
    hidden = F.silu(torch.einsum("td,tkdh->tkh", x.float(), up[ids].float())).to(x.dtype)
    return torch.einsum("tkh,tkhd,tk->td", hidden.float(), down[ids].float(), weights.float()).to(x.dtype)


def expert_inputs():
    weights, ids = torch.randn(24, 5).softmax(-1).topk(2)
    up, down = torch.randn(6, 32, 48) / 6, torch.randn(6, 48, 32) / 7
    return torch.randn(24, 32).bfloat16(), up.bfloat16(), down.bfloat16(), weights.bfloat16(), ids


def routed(experts):
    return lambda x, up, down, logits: experts(x, up, down, *logits.softmax(-1).topk(2))


def routed_inputs():
    x, up, down, *_ = expert_inputs()
    return x.float(), up.float(), down.float(), torch.randn(24, 6)


CASES = {
    "paged": (paged(exact), paged(flash), paged_inputs, [paged(flash, lost=1), paged(flash, table_shift=1)]),
    "varlen": (varlen(exact), varlen(flash), varlen_inputs, [varlen(flash, leak=1), lambda q, k, v, _: flash(q, k, v)]),
    "experts": (
        looped_experts,
        fused_experts,
        expert_inputs,
        [
            lambda x, up, down, weights, ids: fused_experts(x, up, down, weights.flip(1), ids),
            lambda x, up, down, weights, ids: fused_experts(x, up, down, weights * (ids != 4), ids),
        ],
    ),
    "routed experts": (
        routed(looped_experts),
        routed(fused_experts),
        routed_inputs,
        [lambda x, up, down, logits: routed(fused_experts)(x, up, down, logits * 1.1)],
    ),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_right_kernel_passes_on_a_formula(name, grad):
    reference, kernel, inputs, _ = CASES[name]
    result = lastbit.check(kernel, reference, inputs(), grad=grad)
    assert (result.passed, result.basis) == (True, "formula"), result


@pytest.mark.parametrize("name", CASES)
def test_planted_bugs_fail(name):
    reference, _, inputs, bugs = CASES[name]
    results = [lastbit.check(bug, reference, inputs()) for bug in bugs]
    assert [(result.verdict, result.basis) for result in results] == [("wrong", "formula")] * len(bugs)


def with_router(experts, choose):
    def layer(x, up, down, gate):
        weights, ids = choose(x, gate)
        return experts(x, up, down, (weights / weights.sum(1, keepdim=True)).to(x.dtype), ids)

    return layer


def top_two(x, gate):
    return (x @ gate).float().softmax(1).topk(2)


def unrounded_top_two(x, gate):
    return top_two(x.float(), gate.float())


def first_of_equals(x, gate):
    return [part[:, :2] for part in (x @ gate).float().softmax(1).sort(dim=1, descending=True, stable=True)]


def last_of_equals(x, gate):
    weights, ids = first_of_equals(x, gate.flip(1))
    return weights, gate.shape[1] - 1 - ids


def router_inputs(common):
    """A `common` part in the logits makes them large beside their differences, so that many round to a tie."""
    torch.manual_seed(0)
    x, up, down, *_ = expert_inputs()
    return x, up, down, (torch.randn(32, 6) / 6 + common * torch.randn(32, 1)).bfloat16()


def test_the_gradient_of_a_bfloat16_router_is_judged():
    reference, inputs = with_router(looped_experts, top_two), router_inputs(0)
    result = lastbit.check(with_router(fused_experts, top_two), reference, inputs, grad=True)
    assert (result.verdict, result.basis, result.outputs["grad_gate"]) == ("rounded", "formula", "rounded")

    def with_half_the_gradient(x, gate):
        return top_two(x, gate / 2 + gate.detach() / 2)

    result = lastbit.check(with_router(fused_experts, with_half_the_gradient), reference, inputs, grad="gate")
    assert (result.outputs["output"], result.outputs["grad_gate"]) == ("rounded", "wrong")


@pytest.mark.parametrize("choose", [unrounded_top_two, first_of_equals, last_of_equals])
def test_a_router_may_break_near_ties_another_way(choose):
    def plain_sum(experts, choose):
        return lambda x, up, down, gate: experts(x, up, down, torch.ones_like(x[:, :2]), choose(x, gate)[1])

    x, _, _, gate = inputs = router_inputs(16)
    assert not torch.equal(choose(x, gate)[1].sort()[0], top_two(x, gate)[1].sort()[0])
    assert lastbit.check(plain_sum(fused_experts, choose), plain_sum(looped_experts, top_two), inputs)

    def one_token_astray(x, gate):
        weights, ids = choose(x, gate)
        return weights, ids.index_put((torch.tensor(5), torch.tensor(1)), (x @ gate)[5].argmin())

    assert verdict(plain_sum(fused_experts, one_token_astray), plain_sum(looped_experts, top_two), inputs) == "wrong"


ROUTED_TASK = """
from test_specialising import *

class Model(torch.nn.Module):
    def forward(self, x, up, down, gate):
        return looped_experts(x, up, down, torch.ones_like(x[:, :2]), top_two(x, gate)[1])

def kernel(x, up, down, gate):
    return fused_experts(x, up, down, torch.ones_like(x[:, :2]), unrounded_top_two(x, gate)[1])

def get_inputs():
    return router_inputs(16)
"""


def test_so_it_may_in_a_sweep(tmp_path):
    (tmp_path / "task.py").write_text(f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})" + ROUTED_TASK)
    command = [sys.executable, "-m", "lastbit", "check", "task.py", "--impl=task.py:kernel", "--out=out"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "breaks near ties" in (tmp_path / "out/results.jsonl").read_text()


@pytest.mark.parametrize(
    "choose",
    [
        lambda x: (x.amax(1), x.argmax(1)),
        lambda x: (x[0], x.argmin()),
        lambda x: x.max(0),
        lambda x: x.min(-1, keepdim=True),
        lambda x: x.kthvalue(3, 1),
        lambda x: x.sort(0, descending=True),
        lambda x: x.topk(2, 0, largest=False),
        lambda x: x.topk(4, sorted=False),
    ],
)
def test_ways_to_choose(choose):
    def reference(x):
        values, ids = choose(x.exp())
        return values * (1 + sum(ids.flatten().tolist()[:3])) + x.max(0)[0].sum()

    x = torch.randn(7, 9)
    result = lastbit.check(reference, reference, (x,), grad=True)
    assert (result.verdict, result.basis) == ("sound", "formula"), result
    assert verdict(lambda x: reference(x) + 1, reference, (x,)) == "wrong"


def with_rows_doubled(x, mask):
    y = x.clone()
    y[mask[:, 0]] = 2 * x[mask[:, 0]]
    return y


def through_offsets(x, mask):
    bounds = torch.zeros(len(x) + 1, dtype=torch.int64)
    bounds[1:] = mask.sum(1).cumsum(0)
    return x.flatten()[: bounds[-1]].exp()


@pytest.mark.parametrize(
    "reference",
    [
        lambda x, mask: x[mask].exp(),
        lambda x, mask: x.masked_select(mask).exp(),
        lambda x, mask: x[:, mask[0]].sum(1),
        lambda x, mask: x[mask.nonzero()[:, 0]].exp(),
        lambda x, mask: x.exp() if mask.any() else x,
        lambda x, mask: x.repeat_interleave(mask.sum(1), 0),
        lambda x, mask: x[torch.unique(mask.sum(1))].sin(),
        with_rows_doubled,
        through_offsets,
    ],
)
def test_ways_to_read_a_mask(reference):
    inputs = (torch.randn(12, 10), torch.rand(12, 10) < 0.5)
    result = lastbit.check(reference, reference, inputs, grad=True)
    assert (result.passed, result.basis) == (True, "formula"), result


def test_a_large_mask_and_a_length_that_is_updated_in_place():
    def append(cache, length, new):
        length += 1
        cache[length.item()] = new

    x = torch.randn(600, 600)
    assert lastbit.check(*[lambda x, mask: x[~mask].sum()] * 2, (x, x > 0)).basis == "formula"
    result = lastbit.check(append, append, (torch.randn(9, 4), torch.tensor(3), torch.randn(4)))
    assert (result.basis, result.outputs) == ("formula", {"cache": "sound", "length": "sound"})


def test_other_values_leave_no_stale_formula():
    def reference(x, n):
        return x[: n.item()].sum()

    x = torch.randn(20)
    assert [verdict(lambda x, n: x[:5].sum(), reference, (x, torch.tensor(n))) for n in (5, 6)] == ["sound", "wrong"]


def test_a_float_setting_is_held_and_a_float_statistic_is_not_frozen():
    x, seen = torch.randn(64).half(), set()

    def kernel(x, scale):
        seen.add(scale.item())
        return x * x.sigmoid() * scale

    result = lastbit.check(kernel, lambda x, scale: F.silu(x) * scale.item(), (x, torch.tensor(0.375)))
    assert (result.passed, result.basis, seen) == (True, "formula", {0.375})
    assert lastbit.check(*[lambda x: x[x > 0].sum()] * 2, (x,)).basis == "sampled"


def test_a_plan_refuses_other_values_than_it_is_specialised_on():
    def scaled(x, n):
        return x * n.item()

    x = torch.randn(300)
    found = lastbit.explain(scaled, scaled, (x, torch.tensor(3)))
    assert torch.equal(found.run(x, torch.tensor(3)), x * 3)
    with pytest.raises(ValueError, match="only for the values that n had"):
        found.run(x, torch.tensor(4))
