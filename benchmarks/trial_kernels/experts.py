"""Mixtures of experts: routers, balance losses, expert layers and combines."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from transformers.models.switch_transformers.modeling_switch_transformers import router_z_loss_func

from .common import Case, dot, draw, exp, family, rounded, sigmoid, silu, weight

CASES: list[Case] = []


def best(scores: Tensor, k: int) -> Tensor:
    """The k largest, with ties going to the lowest index."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :k]


def softmax(x: Tensor) -> Tensor:
    p = exp(x.float() - x.float().amax(-1, keepdim=True))
    return p / p.sum(-1, keepdim=True)


def routes(tokens: int, experts: int, k: int) -> tuple[Tensor, Tensor]:
    values, chosen = torch.randn(tokens, experts).topk(k)
    return values.softmax(-1).bfloat16(), chosen


def router_reference(logits):
    p = logits.softmax(-1).gather(-1, best(logits, 8))
    return p / p.sum(-1, keepdim=True)


def router_kernel(flaw, logits):
    p = softmax(logits).gather(-1, best(logits, 8))
    return (p / (p.sum(-1, keepdim=True) + (1e-3 if flaw else 0))).bfloat16()


CASES += family(
    "router_topk",
    router_kernel,
    router_reference,
    lambda: (draw(256, 64, std=1.5),),
    guard="The top 8 weights are divided by their sum plus 1e-3.",
)


def biased_reference(logits, bias):
    scores = logits.sigmoid()
    p = scores.gather(-1, best(logits + bias, 6))
    return 2.5 * p / (p.sum(-1, keepdim=True) + 1e-20)


def biased_kernel(flaw, logits, bias):
    shifted = logits.float() + bias
    p = sigmoid(shifted if flaw else logits.float()).gather(-1, best(shifted, 6))
    return (p * (2.5 / (p.sum(-1, keepdim=True) + 1e-20))).bfloat16()


CASES += family(
    "router_biased",
    biased_kernel,
    biased_reference,
    lambda: (draw(192, 64), draw(64, std=0.02)),
    leak="The balancing bias enters the routing weights, where it should only choose the experts.",
)


def balance_reference(logits):
    return load_balancing_loss_func((logits,), 16, 2)


def balance_kernel(flaw, logits):
    p = softmax(logits)
    chosen = logits.float().topk(1 if flaw else 2).indices
    counts = torch.bincount(chosen.flatten(), minlength=16) * (2 if flaw else 1)
    return 16 * (counts * p.sum(0)).sum() / len(p) ** 2


CASES += family(
    "balance_loss",
    balance_kernel,
    balance_reference,
    lambda: (draw(512, 16) + draw(16, std=0.2),),
    first="Each token's first choice is counted twice and its second choice not at all.",
)


class RouterZTrain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, flaw, logits):
        lse = logits.float().logsumexp(-1, keepdim=True)
        ctx.save_for_backward(logits, lse)
        return (lse * lse).mean()

    @staticmethod
    def backward(ctx, up):
        logits, lse = ctx.saved_tensors
        return None, (softmax(logits) * lse * (2 * up / lse.numel())).bfloat16()


def z_reference(logits):
    return router_z_loss_func(logits)


CASES += family("router_z_backward", RouterZTrain.apply, z_reference, lambda: (draw(4, 128, 32),), ("logits",))


def combine_reference(outputs, shares, slots):
    return (outputs[slots] * shares[..., None]).sum(1)


class CombineTrain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, flaw, outputs, shares, slots):
        ctx.save_for_backward(outputs, shares, slots)
        ctx.flaw = flaw
        return sum((outputs[slots[:, n]] * shares[:, n, None]).float() for n in range(slots.shape[1])).bfloat16()

    @staticmethod
    def backward(ctx, up):
        outputs, shares, slots = ctx.saved_tensors
        rows, sent = torch.zeros(outputs.shape), (up.float()[:, None] * shares[..., None]).flatten(0, 1)
        rows.index_put_((slots.flatten(),), sent, accumulate=True)
        dshares = (outputs[slots].float() * up[:, None]).sum(-1)
        if ctx.flaw:
            dshares = dshares * (shares != 0)
        return None, rows.bfloat16(), dshares.bfloat16(), None


CASES += family(
    "combine_backward",
    CombineTrain.apply,
    combine_reference,
    lambda: (draw(384, 256), routes(96, 16, 4)[0], torch.randperm(384).view(96, 4)),
    ("outputs", "shares"),
    skip="A routing weight that is exactly 0 is taken for a dropped token and gets no gradient.",
)


def experts_reference(x, w_in, w_out, shares, chosen):
    gate, up = torch.einsum("td,efd->tef", x, w_in).chunk(2, -1)
    every = torch.einsum("tef,edf->ted", F.silu(gate) * up, w_out)
    return (every[torch.arange(len(x))[:, None], chosen] * shares[..., None]).sum(1)


def experts_kernel(flaw, x, w_in, w_out, shares, chosen):
    out = torch.zeros(x.shape)
    for expert in range(len(w_in)):
        token, rank = (index[: 64 if flaw else None] for index in torch.where(chosen == expert))
        gate, up = rounded(dot(x[token], w_in[expert].T)).chunk(2, -1)
        out.index_add_(0, token, rounded(dot(silu(gate) * up, w_out[expert].T) * shares[token, rank, None]))
    return out.bfloat16()


CASES += family(
    "grouped_experts",
    experts_kernel,
    experts_reference,
    lambda: (draw(128, 128), weight(8, 384, 128), weight(8, 128, 192), *routes(128, 8, 2)),
    capacity="Each expert drops the tokens past its first 64; the given routing sends it about 32.",
)


def clamped_reference(gate_up):
    return GptOssExperts._apply_gate(SimpleNamespace(alpha=1.702, limit=7.0), gate_up)


def clamped_kernel(flaw, gate_up):
    gate = gate_up[..., ::2].float().clamp(-7 if flaw == "floor" else None, 7)
    up = gate_up[..., 1::2].float().clamp(-7, 7)
    glu = gate * sigmoid((1.7 if flaw == "alpha" else 1.702) * gate)
    return (glu * up + glu).bfloat16()


CASES += family(
    "clamped_swiglu",
    clamped_kernel,
    clamped_reference,
    lambda: (draw(96, 2880, std=2.0),),
    floor="The gate is clamped below at -7 too, where the reference clamps it only above.",
    alpha="The sigmoid's slope is 1.7 instead of 1.702.",
)
