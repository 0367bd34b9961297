"""Normalisation layers, forward and backward."""

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm
from transformers.models.qwen3_next.modeling_qwen3_next import l2norm

from .common import Case, call, draw, family, rounded, silu, tiled_sum

CASES: list[Case] = []


def inverse_rms(x: Tensor, eps: float = 1e-6) -> Tensor:
    return torch.rsqrt(tiled_sum(x * x) / x.shape[-1] + eps)


def gain(n: int) -> Tensor:
    return draw(n, std=0.2, mean=1.0)


def rms_reference(x, w):
    return call(LlamaRMSNorm(x.shape[-1], 1e-6), {"weight": w}, x)


def rms_kernel(flaw, x, w):
    x = x.float()
    scale = inverse_rms(x, 1e-5 if flaw == "eps" else 1e-6)
    if flaw == "tail":
        scale = torch.rsqrt(tiled_sum(x[:, :-8] ** 2) / x.shape[-1] + 1e-6)
    return (x * scale).bfloat16() * w


CASES += family(
    "rms_large",
    rms_kernel,
    rms_reference,
    lambda: (draw(1024, 4096), gain(4096)),
    tail="The last 8 of 4096 columns are left out of the sum of squares.",
)
CASES += family(
    "rms_embeddings",
    rms_kernel,
    rms_reference,
    lambda: (draw(96, 896, std=0.05), gain(896)),
    eps="The epsilon is 1e-5 instead of 1e-6.",
)


def gemma_reference(x, w):
    return call(GemmaRMSNorm(x.shape[-1]), {"weight": w}, x)


def gemma_kernel(flaw, x, w):
    x = x.float()
    scale = 1 / (inverse_rms(x, 0.0).reciprocal() + 1e-6) if flaw else inverse_rms(x)
    return torch.addcmul(x * scale, x * scale, w.float()).bfloat16()


CASES += family(
    "gemma_norm",
    gemma_kernel,
    gemma_reference,
    lambda: (draw(2, 48, 1152), draw(1152, std=0.3)),
    outside="The epsilon of 1e-6 is added after the square root instead of under it.",
)


def layer_reference(x, w, b):
    return F.layer_norm(x, x.shape[-1:], w, b, 1e-5)


def layer_kernel(flaw, x, w, b):
    n = x.shape[-1]
    mean = tiled_sum(x.float()) / n
    centred = x.float() - mean
    squares = tiled_sum(centred**2) + (-n % 256 * mean**2 if flaw == "padding" else 0)
    return (centred * torch.rsqrt(squares / (n - (flaw == "bessel")) + 1e-5) * w + b).bfloat16()


CASES += family(
    "layer_norm",
    layer_kernel,
    layer_reference,
    lambda: (draw(128, 640), gain(640), draw(640, std=0.1)),
    bessel="The variance divides by 639 instead of 640.",
    padding="The 128 lanes that pad 640 to 768 each add mean^2 to the sum of squared deviations.",
)


def cohere_reference(x, w):
    return call(CohereLayerNorm(x.shape[-1]), {"weight": w}, x)


def welford_kernel(flaw, x, w):
    count, mean, squares = 0, 0.0, 0.0
    for part in x.float().split(1024, -1):
        n, local = part.shape[-1], part.mean(-1, keepdim=True)
        gap = local - mean
        squares = squares + ((part - local) ** 2).sum(-1, keepdim=True)
        if not flaw:
            squares = squares + gap**2 * (count * n / (count + n))
        count += n
        mean = mean + gap * (n / count)
    return ((x.float() - mean) * torch.rsqrt(squares / count + 1e-5) * w).bfloat16()


CASES += family(
    "welford_norm",
    welford_kernel,
    cohere_reference,
    lambda: (draw(64, 4096, mean=0.5), gain(4096)),
    merge="Merging the four tiles of 1024 leaves out the variance between the tiles' means.",
)


def group_reference(x, w, b):
    return F.silu(F.group_norm(x, 8, w, b, 1e-5))


def group_kernel(flaw, x, w, b):
    groups = x.float().reshape(len(x), 8, -1)
    centred = groups - (groups[..., :1024] if flaw else groups).mean(-1, keepdim=True)
    normal = (centred * inverse_rms(centred, 1e-5)).view(x.shape)
    return silu(rounded(normal * w[:, None, None] + b[:, None, None])).bfloat16()


CASES += family(
    "group_norm_silu",
    group_kernel,
    group_reference,
    lambda: (draw(2, 32, 13, 20), gain(32), draw(32, std=0.1)),
    mean="Each group's mean is taken over only the first 1024 of its 1040 elements.",
)


def qk_reference(q, k, w_q, w_k):
    return tuple(call(Qwen3RMSNorm(128), {"weight": w}, x) for x, w in ((q, w_q), (k, w_k)))


def qk_kernel(flaw, q, k, w_q, w_k):
    pairs = ((q.float(), w_q), (k.float(), w_q if flaw else w_k))
    return tuple((x * inverse_rms(x) * w).bfloat16() for x, w in pairs)


CASES += family(
    "qk_norm",
    qk_kernel,
    qk_reference,
    lambda: (draw(64, 8, 128), draw(64, 2, 128), draw(128, std=0.003, mean=1.0), draw(128, std=0.003, mean=1.0)),
    shared="The keys are multiplied by the queries' weight; both weights are near 1 on the given inputs.",
)


def residual_reference(x, residual, w):
    total = x + residual
    return rms_reference(total, w), total


def residual_kernel(flaw, x, residual, w):
    total = x + residual
    scale = inverse_rms((residual if flaw else total).float())
    return (total.float() * scale * w).bfloat16(), total


CASES += family(
    "residual_rms",
    residual_kernel,
    residual_reference,
    lambda: (draw(1000, 4096, std=0.25), draw(1000, 4096, std=4.0), gain(4096)),
    stale="The root mean square is that of the residual before x is added.",
)


def gated_reference(x, z, w):
    return F.rms_norm(x * F.silu(z), x.shape[-1:], w, 1e-5)


def gated_kernel(flaw, x, z, w):
    gated = rounded(x.float() * rounded(silu(z.float())))
    return (gated * inverse_rms(gated, 1e-5)).bfloat16() * w


CASES += family("gated_rms", gated_kernel, gated_reference, lambda: (draw(80, 1536), draw(80, 1536), gain(1536)))


class NormTrain(torch.autograd.Function):
    """RMS norm or, given a bias, layer norm. `offset` is added to the weight."""

    @staticmethod
    def forward(ctx, flaw, eps, offset, x, w, b):
        centred = x.float() if b is None else x.float() - x.float().mean(-1, keepdim=True)
        scale = inverse_rms(centred, eps)
        ctx.save_for_backward(centred, scale, w.float() + offset)
        ctx.flaw, ctx.centre = flaw, b is not None
        return (centred * scale * (w.float() + offset) + (0 if b is None else b)).bfloat16()

    @staticmethod
    def backward(ctx, up):
        centred, scale, w = ctx.saved_tensors
        up = up.float()
        if ctx.flaw == "recompute":
            scale = inverse_rms(centred, 1e-5)
        normal, g = centred * scale, up * w
        dx = g - normal * ((up if ctx.flaw == "projection" else g) * normal).mean(-1, keepdim=True)
        if ctx.centre and ctx.flaw != "centre":
            dx = dx - g.mean(-1, keepdim=True)
        rows = up * rounded(normal)
        if ctx.flaw == "row":
            rows = rows[:-1]
        db = up.sum(0).bfloat16() if ctx.centre else None
        return None, None, None, (dx * scale).bfloat16(), tiled_sum(rows.T, 64)[:, 0].bfloat16(), db


CASES += family(
    "rms_backward",
    lambda flaw, x, w: NormTrain.apply(flaw, 1e-6, 0.0, x, w, None),
    rms_reference,
    lambda: (draw(96, 768), gain(768)),
    ("x", "w"),
    recompute="The backward pass computes the root mean square again with epsilon 1e-5 instead of 1e-6.",
)
CASES += family(
    "rms_backward_tall",
    lambda flaw, x, w: NormTrain.apply(flaw, 1e-6, 0.0, x, w, None),
    rms_reference,
    lambda: (draw(8193, 128), gain(128)),
    ("x", "w"),
    row="The last of the 8193 rows is left out of the weight's gradient.",
)
CASES += family(
    "gemma_backward",
    lambda flaw, x, w: NormTrain.apply(flaw, 1e-6, 1.0, x, w, None),
    gemma_reference,
    lambda: (draw(64, 2304), draw(2304, std=0.1)),
    ("x", "w"),
    projection="The projection term of dx uses mean(dy * xhat) without the factor 1 + w.",
)
CASES += family(
    "layer_backward",
    lambda flaw, x, w, b: NormTrain.apply(flaw, 1e-5, 0.0, x, w, b),
    layer_reference,
    lambda: (draw(48, 8192), gain(8192), draw(8192, std=0.1)),
    ("x", "w", "b"),
    centre="The gradient of x leaves out the term -mean(dy * w) over the 8192 columns.",
)


class UnitTrain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, flaw, x):
        scale = torch.rsqrt((x.float() ** 2).sum(-1, keepdim=True) + 1e-6)
        out = (x.float() * scale).bfloat16()
        ctx.save_for_backward(out, scale)
        return out

    @staticmethod
    def backward(ctx, up):
        out, scale = ctx.saved_tensors
        out, up = out.float(), up.float()
        return None, (scale * (up - out * (up * out).sum(-1, keepdim=True))).bfloat16()


def unit_reference(x):
    return l2norm(x)


CASES += family("l2_backward", UnitTrain.apply, unit_reference, lambda: (draw(64, 4, 128),), ("x",))
