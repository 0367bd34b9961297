"""Losses for pretraining, distillation and preference training. Each gives float32."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.models.clip.modeling_clip import contrastive_loss

from .common import Case, dot, draw, exp, family, rounded, sigmoid, weight

CASES: list[Case] = []


def online_lse(x: Tensor, tile: int = 4096) -> Tensor:
    top, total = torch.full(x.shape[:-1], torch.finfo(torch.float32).min), 0.0
    for part in x.float().split(tile, -1):
        new = torch.maximum(top, part.amax(-1))
        total, top = total * exp(top - new) + exp(part - new[..., None]).sum(-1), new
    return top + total.log()


def log_softmax(x: Tensor) -> Tensor:
    x = x.float() - x.float().amax(-1, keepdim=True)
    return x - online_lse(x)[..., None]


def pick(x: Tensor, labels: Tensor) -> Tensor:
    return x.gather(-1, labels.clamp(min=0)[..., None])[..., 0]


def softplus(x: Tensor) -> Tensor:
    return x.clamp(min=0) + torch.log1p(exp(-x.abs()))


def batch(rows: int, vocabulary: int, ignored: int = 0):
    def inputs():
        labels = torch.randint(vocabulary, (rows,))
        labels[torch.randperm(rows)[:ignored]] = -100
        return draw(rows, vocabulary, std=2.0), labels

    return inputs


def causal_reference(logits, labels):
    return ForCausalLMLoss(logits, labels, logits.shape[-1])


def causal_kernel(flaw, logits, labels):
    logits, labels = logits[:-1].float(), labels[1:]
    keep = labels > 0 if flaw == "zero" else labels != -100
    lse = online_lse(logits[:, :50176] if flaw == "tail" else logits)
    return torch.where(keep, lse - pick(logits, labels), 0).sum() / keep.sum()


CASES += family(
    "causal_loss",
    causal_kernel,
    causal_reference,
    batch(12, 50257, 2),
    tail="The last 81 of the 50257 logits are left out of the log-sum-exp.",
    zero="The label 0 is ignored as well as -100.",
)


class EntropyTrain(torch.autograd.Function):
    """Cross entropy for each row, with label smoothing and a z-loss."""

    @staticmethod
    def forward(ctx, flaw, smooth, z, logits, labels):
        x = logits.float()
        lse = online_lse(x)
        loss = lse - (1 - smooth) * pick(x, labels) + z * lse * lse
        if smooth:
            loss = loss - smooth * x.mean(-1)
        ctx.save_for_backward(logits, labels, lse)
        ctx.options = flaw, smooth, z
        return torch.where(labels != -100, loss, 0)

    @staticmethod
    def backward(ctx, up):
        logits, labels, lse = ctx.saved_tensors
        flaw, smooth, z = ctx.options
        g = exp(logits.float() - lse[:, None]) * (1 + (1 if flaw == "half" else 2) * z * lse[:, None])
        if flaw != "uniform":
            g = g - smooth / logits.shape[-1]
        g[torch.arange(len(g)), labels.clamp(min=0)] -= 1 - smooth
        return None, None, None, (g * (up * (labels != -100))[:, None]).bfloat16(), None


def smooth_reference(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.1)


def z_reference(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none") + 1e-4 * logits.logsumexp(-1) ** 2 * (labels != -100)


CASES += family(
    "smoothed_backward",
    lambda flaw, logits, labels: EntropyTrain.apply(flaw, 0.1, 0.0, logits, labels),
    smooth_reference,
    batch(6, 128256, 1),
    ("logits",),
    uniform="The gradient leaves out the smoothing term -0.1/128256 on every logit.",
)
CASES += family(
    "z_loss_backward",
    lambda flaw, logits, labels: EntropyTrain.apply(flaw, 0.0, 1e-4, logits, labels),
    z_reference,
    batch(8, 32000, 1),
    ("logits",),
    half="The z-loss gradient is 1e-4 * lse * p instead of 2e-4 * lse * p.",
)


def capped_reference(logits, labels):
    return F.cross_entropy(30 * torch.tanh(logits / 30), labels, reduction="none")


def capped_kernel(flaw, logits, labels):
    capped = 30 * torch.tanh(logits.float() / 30)
    return torch.where(labels != -100, online_lse(capped) - pick(logits.float() if flaw else capped, labels), 0)


CASES += family(
    "softcap_loss",
    capped_kernel,
    capped_reference,
    batch(32, 4099, 3),
    target="The target's logit is read before the softcap of 30 is applied.",
)


def head_reference(x, w, labels):
    return F.cross_entropy(x @ w.T, labels)


class HeadTrain(torch.autograd.Function):
    """The output layer and cross entropy in one, by chunks of rows."""

    @staticmethod
    def forward(ctx, flaw, x, w, labels):
        keep = labels != -100
        loss, dx, dw = 0.0, torch.zeros(x.shape), torch.zeros(w.shape)
        for rows in torch.arange(len(x)).split(64):
            logp = log_softmax(rounded(dot(x[rows], w.T)))
            loss = loss - (pick(logp, labels[rows]) * keep[rows]).sum()
            g = exp(logp)
            g[torch.arange(len(rows)), labels[rows].clamp(min=0)] -= 1
            g = g * keep[rows, None]
            dx[rows] = dot(g, w)
            dw += dot(g.T, x[rows])
        count = len(x) if flaw else keep.sum().clamp(min=1)
        ctx.save_for_backward(dx / count, dw / count)
        return loss / keep.sum()

    @staticmethod
    def backward(ctx, up):
        return None, *((g * up).bfloat16() for g in ctx.saved_tensors), None


def head_inputs():
    labels = torch.randint(2000, (256,))
    labels[-1] = -100
    return draw(256, 128), weight(2000, 128), labels


CASES += family(
    "fused_head_backward",
    HeadTrain.apply,
    head_reference,
    head_inputs,
    ("x", "w"),
    count="The gradients are divided by all 256 rows instead of by the rows that are not ignored (255).",
)


def distil_reference(student, teacher):
    return 4 * F.kl_div((student / 2).log_softmax(-1), (teacher / 2).log_softmax(-1), None, None, "batchmean", True)


class DistilTrain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, flaw, student, teacher):
        s, t = log_softmax(student.float() / 2), log_softmax(teacher.float() / 2)
        ctx.save_for_backward(s, t)
        return 4 * (exp(s) * (s - t) if flaw else exp(t) * (t - s)).sum() / len(s)

    @staticmethod
    def backward(ctx, up):
        s, t = ctx.saved_tensors
        return None, ((exp(s) - exp(t)) * (2 * up / len(s))).bfloat16(), None


def distil_inputs():
    teacher = draw(8, 32000, std=2.0)
    return teacher + draw(8, 32000, std=0.7), teacher


CASES += family(
    "distil_backward",
    DistilTrain.apply,
    distil_reference,
    distil_inputs,
    ("student",),
    reverse="The loss value is KL(student, teacher) instead of KL(teacher, student); the gradient is unchanged.",
)


def spread_reference(logits):
    logp = logits.log_softmax(-1)
    return -(logp.exp() * logp).sum(-1)


def spread_kernel(flaw, logits):
    logp = log_softmax(logits)
    p = exp(logp)
    return -(p * ((p + 1e-8).log() if flaw else logp)).sum(-1)


CASES += family(
    "token_entropy",
    spread_kernel,
    spread_reference,
    lambda: (draw(6, 65536, std=2.0),),
    guard="The entropy uses log(p + 1e-8) instead of log(p).",
)


def dpo_reference(chosen, rejected, old_chosen, old_rejected, mask):
    margin = (((chosen - old_chosen) - (rejected - old_rejected)) * mask).sum(-1)
    return -0.95 * F.logsigmoid(0.1 * margin) - 0.05 * F.logsigmoid(-0.1 * margin)


def dpo_kernel(flaw, chosen, rejected, old_chosen, old_rejected, mask):
    gaps = ((chosen.float() - old_chosen) - (rejected.float() - old_rejected)) * mask
    margin = 0.1 * (gaps[:, 1:] if flaw else gaps).sum(-1)
    return 0.95 * softplus(-margin) + 0.05 * softplus(margin)


def policy(rows: int, n: int, drift: float) -> tuple[Tensor, Tensor]:
    old = -draw(rows, n).abs() - 0.5
    return old + draw(rows, n, std=drift), old


def lengths_mask(rows: int, n: int, least: int) -> Tensor:
    return torch.arange(n) < torch.randint(least, n + 1, (rows, 1))


def dpo_inputs():
    (chosen, old_chosen), (rejected, old_rejected) = policy(16, 256, 0.05), policy(16, 256, 0.05)
    return chosen, rejected, old_chosen, old_rejected, lengths_mask(16, 256, 128)


CASES += family(
    "dpo", dpo_kernel, dpo_reference, dpo_inputs, first="The first token is left out of each sequence's margin."
)


def grpo_reference(logp, old, base, advantage, mask):
    ratio, gap = (logp - old).exp(), base - logp
    gain = torch.minimum(ratio * advantage[:, None], ratio.clamp(0.8, 1.28) * advantage[:, None])
    return (((0.04 * (gap.exp() - gap - 1) - gain) * mask).sum(-1) / mask.sum(-1).clamp(min=1)).mean()


class GrpoTrain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, flaw, logp, old, base, advantage, mask):
        ratio, gap, a = exp(logp.float() - old), base.float() - logp, advantage.float()[:, None]
        free, held = ratio * a, ratio.clamp(0.8, 1.2 if flaw == "clip" else 1.28) * a
        share = mask / mask.sum(-1, keepdim=True).clamp(min=1) / len(logp)
        pull = gap if flaw == "penalty" else torch.expm1(gap)
        ctx.save_for_backward(share * (-0.04 * pull - torch.where(free <= held, free, 0)))
        return (share * (0.04 * (torch.expm1(gap) - gap) - torch.minimum(free, held))).sum()

    @staticmethod
    def backward(ctx, up):
        return None, (ctx.saved_tensors[0] * up).bfloat16(), None, None, None, None


def grpo_inputs():
    logp, old = policy(16, 192, 0.03)
    return logp, old, old + draw(16, 192, std=0.25), draw(16), lengths_mask(16, 192, 64)


CASES += family(
    "grpo_backward",
    GrpoTrain.apply,
    grpo_reference,
    grpo_inputs,
    ("logp",),
    clip="The ratio is clipped above at 1.2 instead of 1.28.",
    penalty="The KL penalty's gradient uses the gap base - logp instead of exp(gap) - 1.",
)


def clip_reference(image, text):
    logits = 14.0 * F.normalize(image, dim=-1) @ F.normalize(text, dim=-1).T
    return (contrastive_loss(logits) + contrastive_loss(logits.T)) / 2


def clip_kernel(flaw, image, text):
    image, text = image.float(), text.float()
    logits = (
        14 * dot(image, text.T) / (image.norm(dim=-1).clamp(min=1e-12)[:, None] * text.norm(dim=-1).clamp(min=1e-12))
    )
    rows, columns = log_softmax(logits), log_softmax(logits if flaw else logits.T)
    return -(rows.diagonal() + columns.diagonal()).mean() / 2


CASES += family(
    "contrastive",
    clip_kernel,
    clip_reference,
    lambda: (draw(48, 128), draw(48, 128)),
    rows="The text-to-image half takes the softmax over rows again instead of over columns.",
)


def focal_reference(logits, targets):
    plain = F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="none")
    return (torch.where(targets, -logits, logits).sigmoid() ** 2 * plain).sum(-1)


class FocalTrain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, flaw, logits, targets):
        sign = 1 - 2 * targets.float()
        x = sign * logits
        miss, plain = sigmoid(x), softplus(x)
        if flaw:
            plain = plain.clamp(max=-math.log(1e-4))
        ctx.save_for_backward(sign * miss**2 * (miss + 2 * sigmoid(-x) * plain))
        return (miss**2 * plain).sum(-1)

    @staticmethod
    def backward(ctx, up):
        return None, (ctx.saved_tensors[0] * up[:, None]).bfloat16(), None


CASES += family(
    "focal_backward",
    FocalTrain.apply,
    focal_reference,
    lambda: (draw(128, 80, std=1.5), torch.rand(128, 80) < 0.05),
    ("logits",),
    floor="The true class's probability is floored at 1e-4 inside the logarithm.",
)
