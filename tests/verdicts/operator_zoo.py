"""PyTorch functions that must lower, each with its arguments.

A tuple is the shape of a normal tensor; the other argument makers are below.
"""

import math

import torch
import torch.nn.functional as F


def positive(*shape):
    return lambda dtype: (torch.rand(shape) * 3 + 0.1).to(dtype)


def unit(*shape):
    return lambda dtype: (torch.rand(shape) * 0.9 + 0.05).to(dtype)


def below(limit, *shape):
    return lambda dtype: torch.randint(limit, shape)


def mask(*shape):
    return lambda dtype: torch.rand(shape) > 0.3


def arguments(specs, dtype):
    return tuple(torch.randn(spec).to(dtype) if isinstance(spec, tuple) else spec(dtype) for spec in specs)


def written_in_pieces(x):
    y = torch.empty_like(x)
    y[:, ::2] = x[:, 1::2] * 2
    y[:, 1::2] = x[:, ::2].exp()
    y[0].mul_(3)
    return y.t()


def rotary(x):
    angles = torch.arange(x.shape[-2])[:, None] * 100.0 ** (-torch.arange(0, x.shape[-1], 2) / x.shape[-1])
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


M, IMAGE, VOLUME, HEADS = (12, 38), (2, 4, 9, 11), (2, 4, 5, 6, 7), (2, 4, 12, 16)

ACTIVATIONS = """
relu relu6 elu selu celu leaky_relu gelu silu mish softplus softsign hardswish hardsigmoid hardtanh hardshrink
softshrink tanhshrink logsigmoid glu normalize
"""
UNARY = """
abs neg sign floor ceil round trunc frac exp exp2 expm1 sigmoid tanh erf erfc sin cos tan atan sinh cosh asinh
square reciprocal sum mean var std amax amin argmax argmin tril triu isfinite nan_to_num nansum count_nonzero
sinc sort
"""
BINARY = """
add sub mul div maximum minimum atan2 hypot logaddexp copysign fmod remainder gt eq
"""

ZOO = {
    **{name: (getattr(F, name), M) for name in ACTIVATIONS.split()},
    **{name: (getattr(torch, name), M) for name in UNARY.split()},
    **{name: (getattr(torch, name), positive(*M)) for name in ["sqrt", "rsqrt", "log", "log2", "log10", "log1p"]},
    **{name: (getattr(torch, name), unit(*M)) for name in ["asin", "acos", "atanh", "logit"]},
    **{name: (getattr(torch, name), M, M) for name in BINARY.split()},
    "trace": (lambda x: x.float().trace().to(x.dtype), M),
    "gelu tanh": (lambda x: F.gelu(x, approximate="tanh"), M),
    "prelu": (F.prelu, IMAGE, (4,)),
    "pow": (torch.pow, positive(*M), M),
    "cube": (lambda x: x**3, M),
    "power of two": (lambda x: 2**x, M),
    "lerp": (torch.lerp, M, M, unit(*M)),
    "addcmul": (lambda a, b, c: torch.addcmul(a, b, c, value=0.3), M, M, M),
    "add alpha": (lambda a, b: torch.add(a, b, alpha=1.5), M, (38,)),
    "clamp": (lambda x: (x * 1.7).clamp(-0.3, 0.9), M),
    "where": (lambda m, a, b: torch.where(m & (a > 0), a, b), mask(*M), M, M),
    "quantize": (lambda x: (x / (x.abs().amax(1, keepdim=True) / 127)).round().to(torch.int8), M),
    "sum of axes": (lambda x: x.sum((0, 2)), IMAGE),
    "column mean": (lambda x: x.mean(0), (700, 19)),
    "var_mean": (lambda x: torch.var_mean(x, (1, 3)), IMAGE),
    "prod": (lambda x: x.prod(1), (9, 7)),
    "max": (lambda x: x.max(1), IMAGE),
    "min of a product": (lambda a, b: (a @ b).min(0), M, (38, 9)),
    "logsumexp": (lambda x: x.logsumexp(1), M),
    **{f"norm {p}": (lambda x, p=p: x.norm(p, 1), M) for p in (0, 0.5, 1, 2, 2.3, 3, -1, math.inf, -math.inf)},
    "cumsum": (lambda x: x.cumsum(2), IMAGE),
    "cumprod": (lambda x: x.cumprod(1), positive(5, 7)),
    "kthvalue": (lambda x: x.kthvalue(3, 0), M),
    "median": (lambda x: x.median(1), M),
    "topk": (lambda x: x.topk(5, 0), M),
    "stable sort": (lambda x: x.sort(stable=True, descending=True), M),
    "softmax": (lambda x: x.softmax(1), IMAGE),
    "log_softmax": (lambda x: x.log_softmax(-1), M),
    "masked softmax": (lambda x, m: x.masked_fill(~m, -math.inf).softmax(-1), M, mask(*M)),
    "matmul": (torch.matmul, (3, 1, 7, 33), (4, 33, 5)),
    "mv": (torch.mv, M, (38,)),
    "dot": (torch.dot, (300,), (300,)),
    "linear": (F.linear, (2, 7, 33), (9, 33), (9,)),
    "einsum": (lambda a, b: torch.einsum("bijl,kl->kibj", a, b), IMAGE, (6, 11)),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c, a, b, beta=0.5, alpha=1.1), (3, 4, 5), (3, 4, 20), (3, 20, 5)),
    "conv1d": (lambda x, w, b: F.conv1d(x, w, b, 2, 3, 2), (2, 4, 31), (6, 4, 3), (6,)),
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2), IMAGE, (6, 2, 3, 2), (6,)),
    "conv2d same": (lambda x, w: F.conv2d(x, w, padding="same", groups=4), IMAGE, (8, 1, 3, 3)),
    "conv3d": (lambda x, w: F.conv3d(x, w, None, 2, 1), VOLUME, (3, 4, 3, 2, 3)),
    "conv_transpose1d": (lambda x, w: F.conv_transpose1d(x, w, None, 4, 1, 3, 1, 2), (2, 4, 9), (4, 3, 5)),
    "conv_transpose2d": (lambda x, w, b: F.conv_transpose2d(x, w, b, (3, 2), 1, 1, 2), IMAGE, (4, 3, 2, 4), (6,)),
    "conv_transpose3d": (lambda x, w: F.conv_transpose3d(x, w, None, 2, 1), VOLUME, (4, 2, 3, 3, 3)),
    "avg_pool1d": (lambda x: F.avg_pool1d(x, 4, 2, 1), (2, 3, 17)),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), (2, 3, 10, 11)),
    "avg_pool2d inside": (lambda x: F.avg_pool2d(x, (3, 2), 2, 1, True, False), IMAGE),
    "avg_pool3d": (lambda x: F.avg_pool3d(x.float(), 2, divisor_override=3).to(x.dtype), VOLUME),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, (2, 5)), IMAGE),
    "adaptive_avg_pool3d": (lambda x: F.adaptive_avg_pool3d(x.float(), (2, 4, 9)).to(x.dtype), VOLUME),
    "max_pool1d": (lambda x: F.max_pool1d(x, 3, 2, 1, 2), (2, 3, 17)),
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), IMAGE),
    "max_pool3d": (lambda x: F.max_pool3d(x, 2, 1, 0, 2), VOLUME),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, (4, 3)), IMAGE),
    "conv, relu, pool": (lambda x, w: F.max_pool2d(F.conv2d(x, w).relu(), 2), IMAGE, (5, 4, 3, 3)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (9, 11), w, b), (2, 2, 9, 11), (9, 11), (9, 11)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (4,), (4,)),
    "instance_norm": (F.instance_norm, IMAGE),
    "rms_norm": (lambda x, w: F.rms_norm(x, (38,), w), M, (38,)),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), IMAGE, (4,), (4,)),
    "batch_norm eval": (lambda x, m, v: F.batch_norm(x, m.detach(), v.detach()), IMAGE, (4,), positive(4)),
    "cosine_similarity": (F.cosine_similarity, M, M),
    **{name: (getattr(F, name), M, M) for name in ["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"]},
    "cross_entropy": (lambda x, t: F.cross_entropy(x, t, ignore_index=2, label_smoothing=0.1), M, below(38, 12)),
    "nll_loss 2d": (lambda x, t: F.nll_loss(x, t, reduction="none"), IMAGE, below(4, 2, 9, 11)),
    "binary_cross_entropy": (F.binary_cross_entropy, unit(*M), unit(*M)),
    "bce with logits": (F.binary_cross_entropy_with_logits, M, unit(*M)),
    "kl_div": (lambda x, t: F.kl_div(x, t, reduction="batchmean"), M, unit(*M)),
    "triplet_margin_loss": (F.triplet_margin_loss, M, M, M),
    "attention": (F.scaled_dot_product_attention, HEADS, HEADS, HEADS),
    "causal grouped attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        *(HEADS, (2, 2, 12, 16), (2, 2, 12, 16)),
    ),
    "masked attention": (F.scaled_dot_product_attention, HEADS, HEADS, HEADS, mask(12, 12)),
    "rotary": (rotary, HEADS),
    **{
        f"{mode} to {size}": (lambda x, mode=mode, size=size: F.interpolate(x, size, mode=mode), IMAGE)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        for size in ((13, 14), (6, 5))
    },
    "linear scaled": (lambda x: F.interpolate(x, scale_factor=1.7, mode="linear"), (2, 3, 17)),
    "trilinear aligned": (lambda x: F.interpolate(x, (7, 4, 9), mode="trilinear", align_corners=True), VOLUME),
    **{
        f"pad {mode}": (lambda x, mode=mode: F.pad(x, (2, 1, 0, 3), mode), IMAGE)
        for mode in ("constant", "reflect", "replicate", "circular")
    },
    "cat and stack": (lambda a, b: torch.stack([torch.cat([a, b[:, 3:]], 1), torch.cat([b[:, 3:], a], 1)], 1), M, M),
    "split": (lambda x: x.split(16, 1), M),
    "views": (lambda x: x.permute(3, 0, 2, 1)[1::3, :, 2].reshape(4, -1).unfold(1, 3, 2), IMAGE),
    "flip, roll, repeat": (lambda x: x.flip(0).roll(5, 1).repeat(2, 1, 2), M),
    "repeat_interleave": (lambda x: x.repeat_interleave(3, 1), M),
    "diagonal": (lambda x: x.diagonal(1).diag(), M),
    "unfold": (lambda x: F.unfold(x, 2, padding=1, stride=2), IMAGE),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), IMAGE),
    "written in pieces": (written_in_pieces, M),
    "gather": (lambda x, i: x.gather(1, i), M, below(38, 10, 20)),
    "index_select": (lambda x, i: x.index_select(2, i), IMAGE, below(9, 6)),
    "embedding": (lambda w, i: F.embedding(i, w), M, below(12, 3, 5)),
    "advanced indexing": (lambda x, i, j: x[:, i, :, j - 4], IMAGE, below(4, 3, 1), below(11, 5)),
    "scatter_add": (lambda x, i, s: x.scatter_add(1, i, s), M, below(38, 10, 20), (10, 20)),
    "index_add": (lambda x, i, s: x.index_add(0, i, s), M, below(12, 7), (7, 38)),
    "index_put": (lambda x, i, s: x.index_put((i,), s, True), M, below(12, 7), (7, 38)),
}

WITHOUT_GRADIENT = {"argmax", "argmin", "isfinite", "count_nonzero", "gt", "eq", "quantize", "norm 0"}
