"""Linear attention and recurrences."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.mamba2.modeling_mamba2 import segment_sum
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from .common import Case, dot, draw, exp, family, rounded, sigmoid, silu

CASES: list[Case] = []


def doubling_scan(a: Tensor, b: Tensor) -> Tensor:
    """h[t] = a[t] * h[t - 1] + b[t] along the last axis, in log2(n) steps."""
    for level in range((a.shape[-1] - 1).bit_length()):
        step = 1 << level
        b = b + a * F.pad(b[..., :-step], (step, 0))
        a = a * F.pad(a[..., :-step], (step, 0), value=1.0)
    return b


def loop_scan(a: Tensor, b: Tensor) -> Tensor:
    states = [torch.zeros_like(b[..., 0])]
    for keep, new in zip(a.unbind(-1), b.unbind(-1), strict=True):
        states.append(keep * states[-1] + new)
    return torch.stack(states[1:], -1)


def linear_reference(q, k, v):
    q, k = (torch.where(x > 0, x + 1, x.clamp(max=0).exp()) for x in (q, k))
    scores = (q @ k.mT).tril()
    return scores @ v / (scores.sum(-1, keepdim=True) + 1e-6)


def linear_kernel(flaw, q, k, v):
    q, k = (rounded(torch.where(x > 0, x + 1, exp(x))) for x in (q.float(), k.float()))
    state, mass, outs = torch.zeros(len(q), 32, 32), torch.zeros(len(q), 32, 1), []
    for a, b, c in zip(q.split(64, 1), k.split(64, 1), v.split(64, 1), strict=True):
        scores = dot(a, b.mT).tril()
        outs.append((dot(scores, c) + dot(a, state)) / (scores.sum(-1, keepdim=True) + a @ mass + 1e-6))
        state, mass = state + dot(b.mT, c), mass + (b[:, :-1] if flaw else b).sum(1)[..., None]
    return torch.cat(outs, 1).bfloat16()


CASES += family(
    "linear_attention",
    linear_kernel,
    linear_reference,
    lambda: (draw(4, 256, 32), draw(4, 256, 32), draw(4, 256, 32)),
    mass="The carried normaliser misses the last key of every chunk of 64.",
)


def decayed_reference(q, k, v, gate):
    return (q @ k.mT * segment_sum(F.logsigmoid(gate)).exp()) @ v / 8


def decayed_kernel(flaw, q, k, v, gate):
    state, outs = torch.zeros(len(q), 64, 64), []
    for a, b, c, g in zip(*(x.float().split(64, 1) for x in (q, k, v, gate)), strict=True):
        g = F.logsigmoid(g)
        within = exp(g[..., None].expand(-1, -1, 64).tril(-1).cumsum(1)).tril()
        since = exp(g.cumsum(1))[..., None]
        outs.append(dot(dot(a, b.mT) * within, c) + dot(a, state) * since)
        state = state * since[:, -2 if flaw else -1, None] + dot((b * within[:, -1, :, None]).mT, c)
    return (torch.cat(outs, 1) / 8).bfloat16()


CASES += family(
    "gated_chunks",
    decayed_kernel,
    decayed_reference,
    lambda: (draw(2, 1024, 64), draw(2, 1024, 64), draw(2, 1024, 64), draw(2, 1024, std=0.5, mean=4.5)),
    carry="The carried state decays by only the first 63 gates of each chunk of 64.",
)


def delta_reference(q, k, v, gate, beta):
    return torch_recurrent_gated_delta_rule(
        q,
        k,
        v,
        g=F.logsigmoid(gate),
        beta=beta.sigmoid(),
        initial_state=None,
        output_final_state=False,
        use_qk_l2norm_in_kernel=True,
    )[0]


def delta_kernel(flaw, q, k, v, gate, beta):
    q, k = (rounded(x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)) for x in (q.float(), k.float()))
    keep, rate = sigmoid(gate.float()), sigmoid(beta.float())
    state, outs = torch.zeros(len(q), q.shape[2], 32, 32), []
    for t in range(q.shape[1]):
        decayed, key = state * keep[:, t, :, None, None], k[:, t, :, :, None]
        recalled = ((state if flaw else decayed) * key).sum(-2)
        state = decayed + key * ((v[:, t] - recalled) * rate[:, t, :, None])[..., None, :]
        outs.append((state * q[:, t, :, :, None]).sum(-2))
    return (torch.stack(outs, 1) / math.sqrt(32)).bfloat16()


CASES += family(
    "delta_rule",
    delta_kernel,
    delta_reference,
    lambda: (*(draw(1, 64, 4, 32) for _ in range(3)), draw(1, 64, 4, std=0.5, mean=4.5), draw(1, 64, 4)),
    order="The delta rule reads the state before this step's decay instead of after it.",
)


def selective_reference(x, dt, a_log, b, c, z):
    step = F.softplus(dt)
    states = loop_scan((-a_log.exp()[..., None] * step[:, None]).exp(), (step * x)[:, None] * b)
    return ((states * c).sum(1) + x) * F.silu(z)


def selective_kernel(flaw, x, dt, a_log, b, c, z):
    step = exp(dt.float()) if flaw else F.softplus(dt.float())
    states = doubling_scan(exp(-exp(a_log.float())[..., None] * step[:, None]), (step * x)[:, None] * b)
    return (((states * c).sum(1) + x) * silu(z.float())).bfloat16()


def selective_inputs():
    dt = draw(48, 128, std=0.5, mean=-4.0)
    return draw(48, 128), dt, draw(48, 16, std=0.7, mean=1.0), draw(16, 128), draw(16, 128), draw(48, 128)


CASES += family(
    "selective_scan",
    selective_kernel,
    selective_reference,
    selective_inputs,
    step="The step size is exp(dt) instead of softplus(dt), with dt near -4.",
)


def recurrence_reference(x, gate):
    return loop_scan(gate.sigmoid(), x)


class RecurrenceTrain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, flaw, x, gate):
        out = doubling_scan(sigmoid(gate.float()), x.float()).bfloat16()
        ctx.save_for_backward(gate.float(), out.float())
        ctx.flaw = flaw
        return out

    @staticmethod
    def backward(ctx, up):
        gate, out = ctx.saved_tensors
        keep = sigmoid(gate)
        later = keep if ctx.flaw else F.pad(keep[..., 1:], (0, 1))
        dx = doubling_scan(later.flip(-1), up.float().flip(-1)).flip(-1)
        return None, dx.bfloat16(), (dx * F.pad(out[..., :-1], (1, 0)) * keep * sigmoid(-gate)).bfloat16()


CASES += family(
    "recurrence_backward",
    RecurrenceTrain.apply,
    recurrence_reference,
    lambda: (draw(2, 64, 160), draw(2, 64, 160, std=0.25, mean=4.0)),
    ("x", "gate"),
    shift="The backward scan multiplies by the gate of step t instead of step t + 1.",
)


def advantage_reference(rewards, values, done):
    live = (~done).to(rewards.dtype)
    surprise = rewards + 0.99 * live * values[:, 1:] - values[:, :-1]
    return loop_scan((0.99 * 0.95 * live).flip(-1), surprise.flip(-1)).flip(-1)


def advantage_kernel(flaw, rewards, values, done):
    live = (~done).float()
    surprise = rewards.float() + 0.99 * (1 if flaw else live) * values[:, 1:].float() - values[:, :-1]
    return doubling_scan((0.99 * 0.95 * live).flip(-1), surprise.flip(-1)).flip(-1).bfloat16()


CASES += family(
    "advantages",
    advantage_kernel,
    advantage_reference,
    lambda: (draw(16, 200), draw(16, 201, std=0.05), torch.rand(16, 200) < 0.005),
    bootstrap="The next state's value is still added, times 0.99, at the end of an episode.",
)
