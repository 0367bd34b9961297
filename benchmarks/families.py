"""Operators for the accuracy benchmark: a reference, other right ways to compute it, and planted bugs.

A right variant runs in the case's dtype unless it widens for itself. A bug always runs in float32 and
rounds once, so that the bug is all that is wrong with it. These labels hold by construction.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

Function = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class Family:
    reference: Function
    shapes: list[tuple[int, ...]]
    right: dict[str, Function]
    bugs: dict[str, Function]


def in_float32(function):
    def widened(*tensors):
        wide = torch.promote_types(tensors[0].dtype, torch.float32)
        return function(*(tensor.to(wide) for tensor in tensors)).to(tensors[0].dtype)

    return widened


def backward_of(function):
    def backward(*tensors):
        leaf = tensors[0].detach().requires_grad_()
        return torch.autograd.grad(function(leaf, *tensors[1:-1]), leaf, tensors[-1])[0]

    return backward


def stale_end(function, axis):
    """The last slice along an axis repeats the one before it."""

    def run(*tensors):
        result = function(*tensors)
        size = result.shape[axis]
        return result.index_select(axis, torch.arange(size).clamp(max=size - 2))

    return run


def swiglu(gate, up):
    return F.silu(gate) * up


def log_softmax_online(x, block=96, rescale=True):
    peak, total = x[:, :1], torch.zeros_like(x[:, :1])
    for part in x.split(block, -1):
        higher = torch.maximum(peak, part.amax(-1, keepdim=True))
        total = total * ((peak - higher).exp() if rescale else 1) + (part - higher).exp().sum(-1, keepdim=True)
        peak = higher
    return x - peak - total.log()


def layer_norm(x, w, b, eps=1e-5, eps_outside=False, width=None):
    centred = x - x.sum(-1, keepdim=True) / (width or x.shape[-1])
    variance = centred.square().mean(-1, keepdim=True)
    return centred / (variance.sqrt() + eps if eps_outside else (variance + eps).sqrt()) * w + b


def layer_norm_backward(x, w, grad, along=True, centre=True):
    rstd = (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()
    unit, inner = (x - x.mean(-1, keepdim=True)) * rstd, grad * w
    return rstd * (inner - centre * inner.mean(-1, keepdim=True) - along * unit * (inner * unit).mean(-1, keepdim=True))


def welford_variance(x, block=64, between=True):
    count, mean, squares = 0, torch.zeros_like(x[:, 0]), torch.zeros_like(x[:, 0])
    for part in x.split(block, -1):
        size, gap = part.shape[-1], part.mean(-1) - mean
        squares = squares + part.var(-1, correction=0) * size + between * gap * gap * (count * size / (count + size))
        count += size
        mean = mean + gap * (size / count)
    return squares / (count - 1)


def scan_in_blocks(x, block=48, carried=True):
    parts, carry = [], torch.zeros_like(x[:, :1])
    for part in x.split(block, -1):
        parts.append(part.cumsum(-1) + carry)
        carry = parts[-1][:, -1:] if carried else part.sum(-1, keepdim=True)
    return torch.cat(parts, -1)


def rotate(x, angles, sign=1, interleaved=False):
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    cos, sin = angles.cos(), sign * angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def convolve_by_columns(x, w, b):
    columns = F.unfold(x, 3, padding=1, stride=2)
    return (w.flatten(1) @ columns + b[:, None]).unflatten(-1, (8, 9))


def causal_attention(q, k, v, diagonal=0, masked=-math.inf):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(diagonal + 1), masked).softmax(-1) @ v


def soft_cross_entropy(x, target, classes=None):
    return (x[:, :classes].logsumexp(-1, keepdim=True) - x).mul(target.softmax(-1)).sum(-1)


def adam_update(grad, mean, root, eps=1e-8, corrected=True, beta=0.9):
    mean, square = beta * mean + (1 - beta) * grad, 0.999 * (root * root + 0.01) + 0.001 * grad * grad
    return mean / (1 - beta**10 if corrected else 1) / (square.sqrt() + eps)


average = partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1)
upsample = partial(F.interpolate, scale_factor=2, mode="bilinear")
convolve = partial(F.conv2d, stride=2, padding=1)

FAMILIES = {
    "SwiGLU": Family(
        swiglu,
        [(24, 333), (24, 333)],
        {
            "by division": in_float32(lambda gate, up: gate / (1 + (-gate).exp()) * up),
            "reordered": lambda gate, up: gate * (up * gate.sigmoid()),
        },
        {
            "GELU's gate": lambda gate, up: gate * (1.702 * gate).sigmoid() * up,
            "hard gate": lambda gate, up: F.hardswish(gate) * up,
            "stale column": stale_end(swiglu, 1),
        },
    ),
    "softplus": Family(
        F.softplus,
        [(5000,)],
        {"by parts": lambda x: x.clamp(min=0) + (-x.abs()).exp().log1p()},
        {
            "low threshold": partial(F.softplus, threshold=3),
            "beta off": partial(F.softplus, beta=1.01),
        },
    ),
    "log-softmax": Family(
        lambda x: x.log_softmax(-1),
        [(12, 700)],
        {"online": in_float32(log_softmax_online), "by logsumexp": in_float32(lambda x: x - x.logsumexp(-1, True))},
        {
            "not rescaled": partial(log_softmax_online, rescale=False),
            "last term dropped": lambda x: x - x[:, :-1].logsumexp(-1, keepdim=True),
            "zero padding": lambda x: x - F.pad(x, (0, 4)).logsumexp(-1, keepdim=True),
        },
    ),
    "LayerNorm": Family(
        lambda x, w, b: F.layer_norm(x, (500,), w, b),
        [(16, 500), (500,), (500,)],
        {"eager": layer_norm},
        {
            "eps outside the root": partial(layer_norm, eps_outside=True),
            "wrong eps": partial(layer_norm, eps=1e-3),
            "padded width": partial(layer_norm, width=512),
        },
    ),
    "LayerNorm backward": Family(
        backward_of(lambda x, w: F.layer_norm(x, (300,), w)),
        [(16, 300), (300,), (16, 300)],
        {"by formula": in_float32(layer_norm_backward), "eager": layer_norm_backward},
        {
            "no variance term": partial(layer_norm_backward, along=False),
            "no mean term": partial(layer_norm_backward, centre=False),
        },
    ),
    "variance": Family(
        lambda x: x.var(-1),
        [(40, 450)],
        {"Welford": in_float32(welford_variance), "eager": lambda x: (x - x.mean(-1, True)).square().sum(-1) / 449},
        {"biased": lambda x: x.var(-1, correction=0), "blocks not merged": partial(welford_variance, between=False)},
    ),
    "cumulative sum": Family(
        lambda x: x.cumsum(-1),
        [(10, 400)],
        {"blocks": in_float32(scan_in_blocks), "by matmul": lambda x: x @ torch.ones(400, 400, dtype=x.dtype).triu()},
        {"exclusive": lambda x: x.cumsum(-1) - x, "carry lost": partial(scan_in_blocks, carried=False)},
    ),
    "rotary embedding": Family(
        rotate,
        [(4, 30, 64), (30, 32)],
        {},
        {"backwards": partial(rotate, sign=-1), "interleaved": partial(rotate, interleaved=True)},
    ),
    "convolution": Family(
        convolve,
        [(2, 10, 15, 17), (6, 10, 3, 3), (6,)],
        {"by columns": convolve_by_columns},
        {
            "edges repeated": lambda x, w, b: F.conv2d(F.pad(x, (1, 1, 1, 1), mode="replicate"), w, b, stride=2),
            "last channel dropped": lambda x, w, b: convolve(x[:, :-1], w[:, :-1], b),
            "taps transposed": lambda x, w, b: convolve(x, w.mT, b),
        },
    ),
    "average pooling": Family(
        average,
        [(2, 6, 15, 17)],
        {"by columns": lambda x: F.unfold(x, 3, padding=1, stride=2).unflatten(1, (6, 9)).mean(2).view(2, 6, 8, 9)},
        {"padding not counted": partial(average, count_include_pad=False), "stale row": stale_end(average, 2)},
    ),
    "bilinear upsampling": Family(
        upsample,
        [(2, 3, 11, 13)],
        {"one axis at a time": lambda x: upsample(upsample(x, scale_factor=(2, 1)), scale_factor=(1, 2))},
        {"corners aligned": partial(upsample, align_corners=True), "stale column": stale_end(upsample, 3)},
    ),
    "causal attention": Family(
        partial(F.scaled_dot_product_attention, is_causal=True),
        [(1, 2, 40, 16)] * 3,
        {"eager": causal_attention},
        {"sees one ahead": partial(causal_attention, diagonal=1), "weak mask": partial(causal_attention, masked=-6.0)},
    ),
    "cross-entropy": Family(
        lambda x, target: F.cross_entropy(x, target.softmax(-1), reduction="none"),
        [(48, 210), (48, 210)],
        {"by logsumexp": in_float32(soft_cross_entropy)},
        {"two classes dropped": partial(soft_cross_entropy, classes=208)},
    ),
    "cosine similarity": Family(
        F.cosine_similarity,
        [(64, 260), (64, 260)],
        {"divided last": in_float32(lambda a, b: (a * b).sum(-1) / (a.norm(dim=-1) * b.norm(dim=-1)))},
        {
            "eps added": lambda a, b: (a * b).sum(-1) / (a.norm(dim=-1) * b.norm(dim=-1) + 0.01),
            "norm misses the tail": lambda a, b: (a * b).sum(-1) / (a[:, :256].norm(dim=-1) * b.norm(dim=-1)),
        },
    ),
    "Adam update": Family(
        adam_update,
        [(4000,)] * 3,
        {},
        {
            "no bias correction": partial(adam_update, corrected=False),
            "wrong eps": partial(adam_update, eps=1e-4),
            "wrong beta": partial(adam_update, beta=0.901),
        },
    ),
}

# The bugs that are one edit of their reference, and a pattern for a true name of each.
NAMES = {
    "GELU's gate": r"times 1\.70?2?$",
    "low threshold": r"with 3(\.0\d*)? in place of 20",
    "last term dropped": r"last 1 of the 700 terms",
    "eps outside the root": r"1e-05 added outside the root",
    "wrong eps": r"with 0\.001 in place of 1e-05|with 0\.0001 in place of 1e-08",
    "padded width": r"with 512 in place of 500",
    "no variance term": r"without subtracting the product",
    "no mean term": r"without subtracting the mean",
    "biased": r"with 450 in place of 449",
    "backwards": r"with -1 in place of 1",
    "sees one ahead": r"index off by one",
    "weak mask": r"with -6 in place of -inf",
    "two classes dropped": r"last 2 of the 210 terms",
    "norm misses the tail": r"last 4 of the 260 terms",
    "no bias correction": r"without dividing by 0\.65",
}
