"""Llama as a server lays it out: flat tokens, fused projections, a carried residual, and a paged cache that attention
finds through a global context. A prompt is prefilled, and the last tokens are decoded one step at a time."""

import contextlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

BLOCK, BLOCKS = 4, 96
CONTEXT = []


@dataclass
class Step:
    # Where each token's keys go; and for each sequence its blocks, its new tokens and all its tokens so far.
    slots: torch.Tensor
    tables: list
    counts: list
    lengths: list


@contextlib.contextmanager
def stepping(step):
    CONTEXT.append(step)
    try:
        yield
    finally:
        CONTEXT.pop()


class RMSNorm(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(config.hidden_size)), config.rms_norm_eps

    def forward(self, x, residual=None):
        h = x.float() if residual is None else x.float() + residual.float()
        y = (h * (h.square().mean(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype) * self.weight
        return y if residual is None else (y, h.to(x.dtype))


class Rotary(nn.Module):
    def __init__(self, size, base, length=512):
        super().__init__()
        angles = torch.outer(torch.arange(length).float(), 1 / base ** (torch.arange(0, size, 2).float() / size))
        self.register_buffer("cos_sin_cache", torch.cat((angles.cos(), angles.sin()), -1), persistent=False)

    def forward(self, positions, q, k):
        cos, sin = self.cos_sin_cache[positions, None].chunk(2, -1)
        return tuple(self.rotated(x, cos, sin) for x in (q, k))

    def rotated(self, x, cos, sin):
        a, b = x.chunk(2, -1)
        return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


class PagedAttention(nn.Module):
    def __init__(self, heads, size):
        super().__init__()
        self.scale, self.shape, self.kv_cache = size**-0.5, (2, BLOCKS, BLOCK, heads, size), None

    def forward(self, q, k, v):
        step, outputs = CONTEXT[-1], []
        self.store(torch.stack((k, v)), step.slots)
        for own, table, length in zip(q.split(step.counts), step.tables, step.lengths, strict=True):
            keys, values = (self.per_head(x, q.shape[1]) for x in self.pages(table)[:, :length])
            y = F.scaled_dot_product_attention(
                own.transpose(0, 1), keys, values, self.mask(len(own), length), scale=self.scale
            )
            outputs.append(y.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def store(self, pairs, slots):
        self.kv_cache.flatten(1, 2)[:, slots] = pairs

    def pages(self, table):
        return self.kv_cache[:, table].flatten(1, 2)

    def per_head(self, x, heads):
        return x.repeat_interleave(heads // x.shape[1], 1).transpose(0, 1)

    def mask(self, count, length):
        return torch.ones(count, length, dtype=torch.bool).tril(length - count)


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.size, width = config.head_dim, config.hidden_size
        self.widths = [self.size * n for n in (config.num_attention_heads, *[config.num_key_value_heads] * 2)]
        self.qkv_proj = nn.Linear(width, sum(self.widths), bias=False)
        self.o_proj = nn.Linear(self.widths[0], width, bias=False)
        self.rotary_emb = Rotary(self.size, config.rope_parameters["rope_theta"])
        self.attn = PagedAttention(config.num_key_value_heads, self.size)

    def forward(self, positions, hidden_states):
        q, k, v = (x.unflatten(-1, (-1, self.size)) for x in self.qkv_proj(hidden_states).split(self.widths, -1))
        return self.o_proj(self.attn(*self.rotary_emb(positions, q, k), v))


class SiluAndMul(nn.Module):
    def forward(self, x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up


class MLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.gate_up_proj = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.act_fn = SiluAndMul()
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_up_proj(x)))


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.self_attn, self.mlp = Attention(config), MLP(config)
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(config), RMSNorm(config)

    def forward(self, positions, hidden_states, residual):
        if residual is None:
            x, residual = self.input_layernorm(hidden_states), hidden_states
        else:
            x, residual = self.input_layernorm(hidden_states, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(positions, x), residual)
        return self.mlp(x), residual


class Body(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed_tokens, self.norm = nn.Embedding(config.vocab_size, config.hidden_size), RMSNorm(config)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))

    def forward(self, input_ids, positions):
        x, residual = self.embed_tokens(input_ids), None
        for layer in self.layers:
            x, residual = layer(positions, x, residual)
        return self.norm(x, residual)[0]


class ServedLlama(nn.Module):
    def __init__(self, original, dtype, decoded=2):
        super().__init__()
        config, self.decoded = original.config, decoded
        self.model, self.lm_head = Body(config), nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        weights = original.state_dict()
        for fused, parts in (("qkv", "qkv"), ("gate_up", ("gate", "up"))):
            for name in [name for name in weights if f".{parts[0]}_proj" in name]:
                pieces = [weights.pop(name.replace(f".{parts[0]}_", f".{part}_")) for part in parts]
                weights[name.replace(f".{parts[0]}_", f".{fused}_")] = torch.cat(pieces)
        self.load_state_dict(weights)
        self.to(dtype).eval()
        for layer in self.model.layers:
            layer.self_attn.attn.kv_cache = torch.zeros(layer.self_attn.attn.shape, dtype=dtype)

    def positions(self, start, end):
        return torch.arange(start, end)

    def forward(self, input_ids, attention_mask=None):
        is_token = torch.ones_like(input_ids).bool() if attention_mask is None else attention_mask.bool()
        prompts = [ids[own] for ids, own in zip(input_ids, is_token, strict=True)]
        # No sequence has its blocks next to each other.
        tables = [torch.arange(nth, BLOCKS, len(prompts)).flip(0) for nth in range(len(prompts))]
        starts, logits = [0] * len(prompts), [[] for _ in prompts]
        for left in range(self.decoded, -1, -1):
            ends = [len(prompt) - left for prompt in prompts]
            places = [torch.arange(*span) for span in zip(starts, ends, strict=True)]
            slots = [table[x // BLOCK] * BLOCK + x % BLOCK for table, x in zip(tables, places, strict=True)]
            step = Step(torch.cat(slots), tables, [len(x) for x in places], ends)
            ids = torch.cat([prompt[x] for prompt, x in zip(prompts, places, strict=True)])
            with stepping(step):
                hidden = self.model(ids, torch.cat(list(map(self.positions, starts, ends))))
            for own, rows in zip(logits, self.lm_head(hidden).split(step.counts), strict=True):
                own.append(rows)
            starts = ends
        return torch.cat([rows for own in logits for rows in own])


def setting(path, **values):
    return lambda port: vars(port.get_submodule(path)).update(values)


def exchange_k_and_v(port):
    weight = port.get_submodule(f"{A}.qkv_proj").weight
    q, k, v = weight.data.split(port.get_submodule(A).widths)
    weight.data = torch.cat((q, v, k))


def interleaved(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(-2)


def unstored_decode_steps(port):
    attention = port.get_submodule(f"{A}.attn")
    store = attention.store
    attention.store = lambda pairs, slots: store(pairs, slots) if max(CONTEXT[-1].counts) > 1 else None


def stale_residual(port):
    norm = port.get_submodule(f"{L}.post_attention_layernorm")
    norm.forward = lambda x, residual: (RMSNorm.forward(norm, x, residual)[0], residual)


def halved_residual(port):
    layer = port.get_submodule(L)

    def forward(*arguments):
        x, residual = Layer.forward(layer, *arguments)
        return x, residual / 2

    layer.forward = forward


def scaled(port):
    port.get_submodule(f"{A}.attn").scale *= 1.05


L = "model.layers.1"
A = f"{L}.self_attn"
# Each with the module at fault.
BUGS = {
    "attention scale 5% off": (scaled, A),
    "k and v exchanged in the fused weight": (exchange_k_and_v, A),
    "interleaved rotary pairs": (setting(f"{A}.rotary_emb", rotated=interleaved), A),
    "key heads tiled, not repeated": (
        setting(f"{A}.attn", per_head=lambda x, heads: x.repeat(1, heads // x.shape[1], 1).transpose(0, 1)),
        A,
    ),
    "decode steps do not store their keys": (unstored_decode_steps, A),
    "a decode step's mask starts at the first key": (
        setting(f"{A}.attn", mask=lambda count, length: torch.ones(count, length, dtype=torch.bool).tril()),
        A,
    ),
    "decode positions off by one, in every layer": (
        setting("", positions=lambda start, end: torch.arange(start, end) + (start > 0)),
        "model.layers.0.self_attn",
    ),
    "gate and up exchanged": (
        setting(f"{L}.mlp.act_fn", forward=lambda x: F.silu(x.chunk(2, -1)[1]) * x.chunk(2, -1)[0]),
        f"{L}.mlp",
    ),
    "a fused norm returns the old residual": (stale_residual, f"{L}.post_attention_layernorm"),
    "a fused norm's epsilon": (setting(f"{L}.input_layernorm", eps=1e-4), f"{L}.input_layernorm"),
    "a layer halves its residual": (halved_residual, L),
}
