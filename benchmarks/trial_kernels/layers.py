"""Rotary embeddings, gated MLPs, matrix products, LoRA and convolutions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LlamaConfig
from transformers.activations import ACT2FN
from transformers.models.cohere import modeling_cohere as cohere
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.llama import modeling_llama as llama

from .common import Case, call, dot, draw, family, rounded, sigmoid, silu, weight

CASES: list[Case] = []


def angles(n: int, width: int) -> Tensor:
    return torch.arange(n)[:, None] * 10000.0 ** (-torch.arange(0, width, 2) / width)


def tables(n: int, width: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines, one for each pair."""
    return angles(n, width).cos().bfloat16(), angles(n, width).sin().bfloat16()


def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).bfloat16()


def doubled(table: Tensor) -> Tensor:
    return torch.cat([table, table], -1)[None]


def rope_reference(q, k, cos, sin):
    return llama.apply_rotary_pos_emb(q, k, doubled(cos), doubled(sin))


class RopeTrain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, flaw, q, k, cos, sin):
        ctx.save_for_backward(cos, sin)
        ctx.flaw = flaw
        return turn(q, cos, sin), turn(k, cos, sin)

    @staticmethod
    def backward(ctx, dq, dk):
        cos, sin = ctx.saved_tensors
        back = -sin
        if ctx.flaw:
            back[:, -1] = sin[:, -1]
        return None, turn(dq, cos, back), turn(dk, cos, back), None, None


CASES += family(
    "rope_backward",
    RopeTrain.apply,
    rope_reference,
    lambda: (draw(1, 4, 96, 128), draw(1, 2, 96, 128), *tables(96, 128)),
    ("q", "k"),
    sign="The backward pass does not negate the sine of the last (slowest) of the 64 pairs.",
)


def inline_reference(x, positions):
    rate = 500000.0 ** (-torch.arange(0, 128, 2, dtype=torch.float64) / 128)
    angle = doubled(positions[:, None] * rate)
    return x * angle.cos().to(x.dtype) + llama.rotate_half(x) * angle.sin().to(x.dtype)


def inline_kernel(flaw, x, positions):
    rate = (500000.0 ** (-torch.arange(0, 128, 2, dtype=torch.float64) / 128)).float()
    angle = positions[:, None] * rate
    if flaw == "slow":
        angle[:, 60:] = 0
    return turn(x, angle.cos(), angle.sin())


CASES += family(
    "rope_inline",
    inline_kernel,
    inline_reference,
    lambda: (draw(1, 4, 1024, 128), torch.arange(1024)),
    slow="The slowest 4 of the 64 pairs are not rotated.",
)


def interleaved_reference(q, k, cos, sin):
    return cohere.apply_rotary_pos_emb(q, k, *(t.repeat_interleave(2, -1)[None] for t in (cos, sin)))


def interleaved_kernel(flaw, q, k, cos, sin):
    pairs = ((x[..., ::2], x[..., 1::2]) for x in (q, k))
    return tuple(torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2) for a, b in pairs)


CASES += family(
    "rope_interleaved",
    interleaved_kernel,
    interleaved_reference,
    lambda: (draw(2, 4, 80, 64), draw(2, 4, 80, 64), *tables(80, 64)),
)


def partial_reference(q, k, cos, sin):
    return neox.apply_rotary_pos_emb(q, k, doubled(cos), doubled(sin))


def partial_kernel(flaw, q, k, cos, sin):
    if flaw:
        cos = cos.float().sign() * (1 - sin.float() ** 2).clamp(min=0).sqrt()
    return tuple(torch.cat([turn(x[..., :32], cos, sin), x[..., 32:]], -1) for x in (q, k))


CASES += family(
    "rope_partial",
    partial_kernel,
    partial_reference,
    lambda: (draw(1, 4, 128, 128), draw(1, 4, 128, 128), *tables(128, 32)),
    unit="The cosine is rebuilt as sign(cos) * sqrt(1 - sin^2), which ignores any scale folded into the tables.",
)


def mlp_reference(x, w_gate, w_up, w_down):
    with torch.device("meta"):
        module = llama.LlamaMLP(LlamaConfig(hidden_size=256, intermediate_size=704, num_attention_heads=4))
    return call(module, {"gate_proj.weight": w_gate, "up_proj.weight": w_up, "down_proj.weight": w_down}, x)


def mlp_kernel(flaw, x, w_gate, w_up, w_down):
    gate = rounded(dot(x, w_gate.T))
    if flaw:
        gate = gate.clamp(max=7)
    return dot(rounded(silu(gate)) * rounded(dot(x, w_up.T)), w_down.T).bfloat16()


CASES += family(
    "llama_mlp",
    mlp_kernel,
    mlp_reference,
    lambda: (draw(64, 256), weight(704, 256), weight(704, 256), weight(256, 704)),
    limit="The gate is clamped to at most 7 before the SiLU, which this model does not do.",
)


def geglu_reference(gate, up):
    return ACT2FN["gelu_pytorch_tanh"](gate) * up


def geglu_kernel(flaw, gate, up):
    g = gate.float()
    inner = math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)
    share = 0.5 * torch.erfc(-g / math.sqrt(2)) if flaw else sigmoid(2 * inner)
    return (g * share).bfloat16() * up


CASES += family(
    "geglu",
    geglu_kernel,
    geglu_reference,
    lambda: (draw(128, 2048), draw(128, 2048)),
    erf="The exact erf GELU is used where the reference has the tanh form.",
)


class GateTrain(torch.autograd.Function):
    """gate * sigmoid(inner(gate)) * up, which is SwiGLU, or GeGLU when `gelu` is set."""

    @staticmethod
    def forward(ctx, flaw, gelu, gate, up):
        g = gate.float()
        inner = math.sqrt(8 / math.pi) * (g + 0.044715 * g**3) if gelu else g
        ctx.save_for_backward(g, up.float(), inner)
        ctx.flaw, ctx.gelu = flaw, gelu
        return (g * sigmoid(inner)).bfloat16() * up

    @staticmethod
    def backward(ctx, dy):
        g, up, inner = ctx.saved_tensors
        cubic = 0.044715 * (2 if ctx.flaw == "cubic" else 3)
        slope = math.sqrt(8 / math.pi) * (1 + cubic * g * g) if ctx.gelu else 1.0
        s = sigmoid(inner)
        dg = dy.float() * up * s * (1 + g * sigmoid(-inner) * slope)
        if ctx.flaw == "cutoff":
            dg = dg * (g > -6)
        return None, None, dg.bfloat16(), dy * (g * s).bfloat16()


def swiglu_reference(gate, up):
    return F.silu(gate) * up


CASES += family(
    "swiglu_backward",
    lambda flaw, gate, up: GateTrain.apply(flaw, False, gate, up),
    swiglu_reference,
    lambda: (draw(96, 1408), draw(96, 1408)),
    ("gate", "up"),
    cutoff="The gate's gradient is set to zero where the gate is -6 or less.",
)
CASES += family(
    "geglu_backward",
    lambda flaw, gate, up: GateTrain.apply(flaw, True, gate, up),
    geglu_reference,
    lambda: (draw(96, 1024, std=0.7), draw(96, 1024)),
    ("gate", "up"),
    cubic="The derivative of the cubic term uses 2 * 0.044715 instead of 3 * 0.044715.",
)


def linear_reference(x, w, b):
    return F.linear(x, w, b)


def split_kernel(flaw, x, w, b):
    parts = [rounded(dot(a, c.T)) for a, c in zip(x.chunk(2, -1), w.chunk(2, -1), strict=True)]
    return (sum(parts) + b.float() * (2 if flaw else 1)).bfloat16()


CASES += family(
    "split_k_linear",
    split_kernel,
    linear_reference,
    lambda: (draw(1024, 4096), weight(128, 4096), draw(128, std=0.003)),
    bias="The bias is added once in each of the 2 splits of K.",
)


def quantised_reference(x, codes, scales):
    return x @ (codes.to(x.dtype) * scales.repeat_interleave(128, -1)).T


def quantised_kernel(flaw, x, codes, scales):
    codes = codes.clamp(min=-127) if flaw else codes
    return dot(x, (codes.float() * scales.float().repeat_interleave(128, -1)).T).bfloat16()


CASES += family(
    "int8_linear",
    quantised_kernel,
    quantised_reference,
    lambda: (
        draw(16, 1024),
        torch.randint(-128, 128, (256, 1024), dtype=torch.int8),
        draw(256, 8, std=5e-5, mean=4e-4),
    ),
    range="The weight code -128 is read as -127.",
)


def lora_reference(x, w, a, b):
    return x @ w.T + 2.0 * (x @ a.T) @ b.T


class LoraTrain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, flaw, x, w, a, b):
        low = dot(x, a.T).bfloat16()
        ctx.save_for_backward(x, w, a, b, low)
        ctx.flaw = flaw
        return (rounded(dot(x, w.T)) + 2 * dot(low, b.T)).bfloat16()

    @staticmethod
    def backward(ctx, up):
        x, w, a, b, low = ctx.saved_tensors
        back = dot(up, b)
        dx = rounded(dot(up, w)) + (1 if ctx.flaw else 2) * dot(back, a)
        return None, dx.bfloat16(), None, (2 * dot(back.T, x)).bfloat16(), (2 * dot(up.T, low)).bfloat16()


CASES += family(
    "lora_backward",
    LoraTrain.apply,
    lora_reference,
    lambda: (draw(96, 512), weight(384, 512), weight(16, 512), draw(384, 16, std=0.001)),
    ("x", "a", "b"),
    scale="The adapter's part of the gradient of x lacks the LoRA scale of 2.",
)


def dora_reference(x, w, a, b, size):
    merged = w + 2.0 * b @ a
    return x @ (size[:, None] * merged / (merged.square().sum(-1, keepdim=True) + 1e-12).sqrt()).T


def dora_kernel(flaw, x, w, a, b, size):
    basis = w.float() if flaw else w.float() + 2 * dot(b, a)
    out = rounded(dot(x, w.T)) + 2 * dot(dot(x, a.T), b.T)
    return (out * size * torch.rsqrt((basis**2).sum(-1) + 1e-12)).bfloat16()


CASES += family(
    "dora",
    dora_kernel,
    dora_reference,
    lambda: (draw(64, 512), weight(256, 512), weight(8, 512), draw(256, 8, std=0.008), draw(256, std=0.1, mean=1.0)),
    norm="The row norms are those of the frozen weight, without the adapter's update.",
)


def short_reference(x, w, b):
    return F.silu(F.conv1d(F.pad(x, (3, 0)), w[:, None], b, groups=len(w)))


class ShortConvTrain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, flaw, x, w, b):
        taps = F.pad(x.float(), (3, 0)).unfold(-1, 4, 1)
        before = (taps * w[:, None]).sum(-1) + b[:, None]
        ctx.save_for_backward(taps, w, before)
        ctx.flaw = flaw
        return silu(before).bfloat16()

    @staticmethod
    def backward(ctx, up):
        taps, w, before = ctx.saved_tensors
        g = up * sigmoid(before) * (1 + before * sigmoid(-before))
        dx = (F.pad(g, (0, 3)).unfold(-1, 4, 1) * w.flip(-1)[:, None]).sum(-1)
        terms = taps * g[..., None]
        if ctx.flaw:
            terms[:, :, 2048, 0] = 0
        return None, dx.bfloat16(), terms.sum((0, 2)).bfloat16(), g.sum((0, 2)).bfloat16()


CASES += family(
    "causal_conv_backward",
    ShortConvTrain.apply,
    short_reference,
    lambda: (draw(1, 32, 4096), weight(32, 4), draw(32, std=0.1)),
    ("x", "w", "b"),
    halo="The weight's gradient misses the oldest tap at token 2048, where the second chunk starts.",
)


def conv_reference(x, w, b):
    return F.relu(F.conv2d(x, w, b, padding=1))


def conv_kernel(flaw, x, w, b):
    out = dot(w.flatten(1), F.unfold(x.float(), 3, padding=1)) + b[:, None]
    return out.clamp(0, 6 if flaw else None).unflatten(-1, x.shape[2:]).bfloat16()


CASES += family(
    "conv_relu",
    conv_kernel,
    conv_reference,
    lambda: (draw(2, 32, 20, 20), draw(48, 32, 3, 3, std=0.05), draw(48, std=0.1)),
    six="The epilogue is ReLU6, which clamps at 6, instead of ReLU.",
)
