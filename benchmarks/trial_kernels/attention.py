"""Attention: prefill, decode and backward passes."""

import math
from collections.abc import Callable
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.bloom import modeling_bloom as bloom
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.llama import modeling_llama as llama

from .common import LOG2E, Case, dot, draw, exp, family, weight

CASES: list[Case] = []
Edit = Callable[[Tensor, Tensor, Tensor], Tensor]


def hide(scores: Tensor, keep: Tensor) -> Tensor:
    return scores.masked_fill(~keep, -math.inf)


def causal(scores: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return hide(scores, j <= i)


def grid(n: int) -> tuple[Tensor, Tensor]:
    return torch.arange(n)[:, None], torch.arange(n)


def spread(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def flash(q: Tensor, k: Tensor, v: Tensor, edit: Edit, scale: float = 0.0, tile: int = 64) -> tuple[Tensor, Tensor]:
    """Online softmax. Give the float32 output and log-sum-exp. `edit` takes scores, query and key positions."""
    k, v = spread(k, q), spread(v, q)
    scale = scale or q.shape[-1] ** -0.5
    top = torch.full((*q.shape[:-1], 1), -math.inf)
    total, acc = torch.zeros_like(top), torch.zeros(*q.shape[:-1], v.shape[-1])
    i = torch.arange(q.shape[2])[:, None]
    for j in torch.arange(k.shape[2]).split(tile):
        scores = edit(dot(q, k[:, :, j].mT) * scale, i, j) * LOG2E
        new = torch.maximum(top, scores.amax(-1, keepdim=True))
        shift = new.masked_fill(new == -math.inf, 0)
        p, shrink = torch.exp2(scores - shift), torch.exp2(top - shift)
        total = total * shrink + p.sum(-1, keepdim=True)
        acc = acc * shrink + dot(p, v[:, :, j])
        top = new
    return acc / total.masked_fill(total == 0, 1), (top + total.log2()) / LOG2E


def eager(model, q: Tensor, k: Tensor, v: Tensor, keep: Tensor, bias=0.0, sinks=None, **options) -> Tensor:
    module = SimpleNamespace(num_key_value_groups=q.shape[1] // k.shape[1], training=False, sinks=sinks)
    mask = hide(q.new_zeros(keep.shape), keep) + bias
    out, _ = model.eager_attention_forward(module, q, k, v, mask, scaling=q.shape[-1] ** -0.5, **options)
    return out.transpose(1, 2)


def qkv(heads: int, groups: int, n: int, width: int, std: float = 1.0):
    return lambda: (draw(1, heads, n, width, std=std), draw(1, groups, n, width, std=std), draw(1, groups, n, width))


def lower(q: Tensor) -> Tensor:
    i, j = grid(q.shape[2])
    return j <= i


def causal_reference(q, k, v):
    return eager(llama, q, k, v, lower(q))


def causal_kernel(flaw, q, k, v):
    def edit(scores, i, j):
        return causal(scores.clamp(max=20) if flaw == "clamp" else scores, i, j)

    return flash(q, k, v, edit, 127**-0.5 if flaw == "scale" else 0.0)[0].bfloat16()


CASES += family(
    "flash_gqa",
    causal_kernel,
    causal_reference,
    qkv(4, 2, 192, 128),
    scale="The scores are scaled by 1/sqrt(127) instead of 1/sqrt(128).",
    clamp="The scaled scores are clamped to at most 20 before the softmax.",
)


def encoder_reference(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def encoder_kernel(flaw, q, k, v):
    n = k.shape[2]
    k, v = (F.pad(x, (0, 0, 0, -n % 128)) for x in (k, v))
    return flash(q, k, v, lambda s, i, j: s if flaw else hide(s, j < n), tile=128)[0].bfloat16()


CASES += family(
    "flash_encoder",
    encoder_kernel,
    encoder_reference,
    qkv(2, 2, 1145, 64),
    padding="The 7 zero keys that pad 1145 to 1152 are not masked, so they add to the softmax denominator.",
)


def window_reference(q, k, v):
    i, j = grid(q.shape[2])
    return eager(llama, q, k, v, (j <= i) & (i - j < 1024))


def window_kernel(flaw, q, k, v):
    width = 1025 if flaw else 1024
    return flash(q, k, v, lambda s, i, j: hide(s, (j <= i) & (i - j < width)), tile=128)[0].bfloat16()


CASES += family(
    "flash_window",
    window_kernel,
    window_reference,
    qkv(2, 1, 1152, 64, std=0.7),
    edge="The sliding window holds 1025 keys instead of 1024.",
)


def softcap_reference(q, k, v):
    return eager(gemma2, q, k, v, lower(q), softcap=50.0)


def softcap_kernel(flaw, q, k, v):
    cap = 50 / LOG2E if flaw else 50.0
    return flash(q, k, v, lambda s, i, j: causal(cap * torch.tanh(s / cap), i, j))[0].bfloat16()


CASES += family(
    "flash_softcap",
    softcap_kernel,
    softcap_reference,
    qkv(4, 2, 160, 64),
    base="The cap of 50 is applied to base-2 scores, so the true cap is 50/log2(e) = 34.66.",
)


def sinks_reference(q, k, v, sinks):
    return eager(gpt_oss, q, k, v, lower(q), sinks=sinks)


def sinks_kernel(flaw, q, k, v, sinks):
    out, lse = flash(q, k, v, causal)
    sink = sinks.float()[:, None, None] / (LOG2E if flaw else 1)
    return (out * torch.sigmoid(lse - sink)).bfloat16()


CASES += family(
    "flash_sinks",
    sinks_kernel,
    sinks_reference,
    lambda: (*qkv(8, 2, 128, 64)(), draw(8, std=0.15)),
    base="The sink logit goes into exp2 without the factor log2(e).",
)


def alibi_reference(q, k, v):
    bias = bloom.build_alibi_tensor(torch.ones(1, q.shape[2]), q.shape[1], torch.float64)
    return eager(llama, q, k, v, lower(q), (bias - bias.mT).to(q.dtype))


def alibi_kernel(flaw, q, k, v):
    slopes = torch.exp2(-torch.arange(1.0, 9))[:, None, None]

    def edit(scores, i, j):
        return causal(scores - slopes * ((i - j).clamp(max=255) if flaw else i - j), i, j)

    return flash(q, k, v, edit)[0].bfloat16()


CASES += family(
    "flash_alibi",
    alibi_kernel,
    alibi_reference,
    qkv(8, 8, 272, 32),
    distance="The ALiBi distance saturates at 255, though it reaches 271.",
)


def packed_reference(q, k, v, document):
    return eager(llama, q, k, v, lower(q) & (document[:, None] == document))


def packed_kernel(flaw, q, k, v, document):
    def edit(scores, i, j):
        keep = (j <= i) & (document[i] == document[j])
        return scores - 1e4 * ~keep if flaw else hide(scores, keep)

    return flash(q, k, v, edit, tile=32)[0].bfloat16()


CASES += family(
    "flash_packed",
    packed_kernel,
    packed_reference,
    lambda: (*qkv(2, 2, 200, 64)(), torch.randint(4, (200,)).sort().values),
    finite="Masked scores have 10000 subtracted instead of being set to minus infinity.",
)


def decode_reference(q, k, v, lengths):
    return eager(llama, q, k, v, torch.arange(k.shape[2]) < lengths.clamp(min=1)[:, None, None, None])


def decode_kernel(flaw, q, k, v, lengths):
    end = lengths.clamp(min=1)[:, None, None, None] + (flaw == "stale")
    parts = [
        flash(q, k[:, :, a : a + 512], v[:, :, a : a + 512], lambda s, i, j, a=a: hide(s, j + a < end), tile=128)
        for a in range(0, k.shape[2], 512)
    ]
    outs, lses = (torch.stack(x) for x in zip(*parts, strict=True))
    lses = lses - lses.amax(0)
    share = torch.exp2(lses) if flaw == "base" else exp(lses)
    return ((outs * share).sum(0) / share.sum(0)).bfloat16()


def decode_inputs():
    cache = (draw(2, 2, 2048, 64), draw(2, 2, 2048, 64))
    return draw(2, 8, 1, 64, std=0.5), *cache, torch.randint(2020, 2048, (2,))


CASES += family(
    "decode_split",
    decode_kernel,
    decode_reference,
    decode_inputs,
    base="The four splits are weighted by exp2 of their natural log-sum-exp instead of exp.",
    stale="One cache slot past each sequence's length is attended to.",
)


def latent_reference(q, q_rope, latent, k_rope, w_key, w_value):
    k, v = (torch.einsum("bnc,hdc->bhnd", latent, w) for w in (w_key, w_value))
    scores = (q @ k.mT + q_rope @ k_rope[:, None].mT) * 96**-0.5
    return scores.softmax(-1) @ v


def latent_kernel(flaw, q, q_rope, latent, k_rope, w_key, w_value):
    query = torch.cat([dot(q, w_key).bfloat16(), q_rope], -1)
    key = torch.cat([latent, k_rope], -1)[:, None]
    if flaw:
        key[:, :, -1, 128:] = 0
    out = flash(query, key, latent[:, None], lambda s, i, j: s, 96**-0.5)[0]
    return dot(out, w_value.mT).bfloat16()


def latent_inputs():
    cache = (draw(2, 513, 128), draw(2, 513, 32))
    return draw(2, 8, 1, 64), draw(2, 8, 1, 32, std=0.5), *cache, weight(8, 64, 128), weight(8, 64, 128)


CASES += family(
    "decode_mla",
    latent_kernel,
    latent_reference,
    latent_inputs,
    newest="The rotary part of the newest of the 513 keys is read as zero.",
)


def paged_reference(q, k_pages, v_pages, table):
    k, v = (pages[table].flatten(1, 2).transpose(1, 2) for pages in (k_pages, v_pages))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def paged_kernel(flaw, q, k_pages, v_pages, table):
    k, v = (pages[table].flatten(1, 2).transpose(1, 2) for pages in (k_pages, v_pages))
    query = (q.float() * q.shape[-1] ** -0.5).bfloat16()
    return flash(query, k, v, lambda s, i, j: s, 1.0, tile=16)[0].bfloat16()


CASES += family(
    "decode_paged",
    paged_kernel,
    paged_reference,
    lambda: (draw(3, 4, 1, 128), draw(40, 16, 2, 128), draw(40, 16, 2, 128), torch.randperm(40)[:36].view(3, 12)),
)


class FlashTrain(torch.autograd.Function):
    """Causal attention, which computes the probabilities again in the backward pass."""

    @staticmethod
    def forward(ctx, flaw, cap, q, k, v):
        out, lse = flash(q, k, v, lambda s, i, j: causal(cap * torch.tanh(s / cap) if cap else s, i, j))
        out = out.bfloat16()
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.flaw, ctx.cap = flaw, cap
        return out

    @staticmethod
    def backward(ctx, up):
        q, k, v, out, lse = ctx.saved_tensors
        groups, scale = k.shape[1], q.shape[-1] ** -0.5
        k, v = spread(k, q), spread(v, q)
        scores, slope = dot(q, k.mT) * scale, 1.0
        if ctx.cap:
            t = torch.tanh(scores / ctx.cap)
            scores, slope = ctx.cap * t, 1.0 if ctx.flaw == "slope" else 1 - t * t
        p = exp(hide(scores, lower(q)) - lse)
        delta = (up.float() * out.float()).sum(-1, keepdim=True)
        if ctx.flaw == "delta":
            delta[:, :, 128:] = 0
        ds = p * (dot(up, v.mT) - delta) * slope
        if ctx.flaw == "row":
            p[:, :, -1] = 0
        dk, dv = (x.unflatten(1, (groups, -1)).sum(2) for x in (dot(ds.mT, q) * scale, dot(p.mT, up)))
        return None, None, (dot(ds, k) * scale).bfloat16(), dk.bfloat16(), dv.bfloat16()


def trained(cap: float):
    return lambda flaw, q, k, v: FlashTrain.apply(flaw, cap, q, k, v)


CASES += family(
    "flash_backward",
    trained(0.0),
    causal_reference,
    qkv(4, 2, 130, 64),
    ("q", "k", "v"),
    delta="In the backward pass rowsum(dO * O) is left at zero for the 2 query rows past 128.",
)
CASES += family(
    "flash_backward_long",
    trained(0.0),
    causal_reference,
    qkv(1, 1, 1024, 64),
    ("q", "k", "v"),
    row="The last of the 1024 query rows is left out of the gradient of v.",
)
CASES += family(
    "flash_softcap_backward",
    trained(50.0),
    softcap_reference,
    qkv(2, 1, 128, 64, std=1.2),
    ("q", "k", "v"),
    slope="The backward pass leaves out the factor 1 - tanh(s/50)^2 of the softcap.",
)
