"""A hundred of PyTorch's operators, each with a right kernel that computes it in another way."""

import math
from functools import partial

import torch
import torch.nn.functional as F

M, ROW, IMAGE, HEADS = (16, 64), (64,), (2, 8, 12, 12), (2, 4, 16, 16)


def below(limit, *shape):
    return lambda dtype: torch.randint(limit, shape)


def distinct(limit, *shape):
    return lambda dtype: torch.randperm(limit)[: math.prod(shape)].view(shape)


def whole(*shape):
    return lambda dtype: torch.randint(-100, 100, shape, dtype=torch.int32)


def unit(*shape):
    return lambda dtype: (0.05 + 0.9 * torch.rand(shape)).to(dtype)


def mask(*shape):
    return lambda dtype: torch.rand(shape) > 0.3


def wide(function):
    """It computes in float64, and rounds once."""

    def kernel(*args):
        dtype = next(x.dtype for x in args if x.is_floating_point())
        return function(*(x.double() if x.is_floating_point() else x for x in args)).to(dtype)

    return kernel


def in_place(function):
    return lambda x, *rest: x.copy_(wide(function)(x, *rest))


def sigmoid(x):
    small = torch.where(x < 0, x, -x).exp()
    return torch.where(x < 0, small, 1) / (1 + small)


def softplus(x):
    return torch.logaddexp(x, torch.zeros_like(x))


def shifted(x):
    return x - x.detach().amax(-1, keepdim=True) if x.shape[-1] else x


def softmax(x):
    return shifted(x).exp() / shifted(x).exp().sum(-1, keepdim=True)


def log_softmax(x):
    return shifted(x) - shifted(x).exp().sum(-1, keepdim=True).log()


def mean(x):
    return x.sum(-1, keepdim=True) / x.shape[-1]


def standardised(x):
    return (x - mean(x)) / (mean((x - mean(x)) ** 2) + 1e-5).sqrt()


def per_channel(y, w, b):
    return y * w[:, None, None] + b[:, None, None]


def windows(x, size, stride):
    return x.unfold(2, size, stride).unfold(3, size, stride)


def convolution(x, w, stride=1):
    return torch.einsum("nchwij,ocij->nohw", x.unfold(2, w.shape[2], stride).unfold(3, w.shape[3], stride), w)


def attention(q, k, v, is_causal=False):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return softmax(scores.masked_fill(later, -math.inf) if is_causal else scores) @ v


def cross_entropy(x, y):
    kept = y != -100
    return -log_softmax(x[kept]).gather(1, y[kept, None]).sum() / kept.sum()


def added(x, index, new):
    return x.index_put((index,), new, accumulate=True)


def written(x, index, new):
    for place, row in zip(index.tolist(), new, strict=True):
        x[place] = row
    return x


def doubled(y, index):
    y[index] += y[index]


def doubled_once(y, index):
    for row in set(index.flatten().tolist()):
        y[row] *= 2


def segment_sums(x, lengths):
    return torch.stack([part.sum(0) for part in x.split(lengths.tolist())])


def segment_sums_by_index(x, lengths):
    return x.new_zeros(len(lengths), x.shape[1]).index_add(0, torch.repeat_interleave(lengths), x)


def sum_of_products(a, b):
    return (a[..., None] * b[..., None, :, :]).sum(-2)


# The reference, the kernel's mathematics, and for each argument the shape of a normal tensor or a maker.
WIDE = {
    "relu": (F.relu, lambda x: x.masked_fill(x <= 0, 0), M),
    "relu6": (F.relu6, lambda x: x.masked_fill(x <= 0, 0).masked_fill(x >= 6, 6), M),
    "leaky_relu": (F.leaky_relu, lambda x: torch.where(x > 0, x, 0.01 * x), M),
    "elu": (F.elu, lambda x: torch.where(x > 0, x, x.clamp(max=0).expm1()), M),
    "gelu": (F.gelu, lambda x: x * torch.erfc(-x / math.sqrt(2)) / 2, M),
    "silu": (F.silu, lambda x: x * sigmoid(x), M),
    "mish": (F.mish, lambda x: x * softplus(x).tanh(), M),
    "sigmoid": (torch.sigmoid, sigmoid, M),
    "logsigmoid": (F.logsigmoid, lambda x: -softplus(-x), M),
    "softplus": (F.softplus, softplus, M),
    "softsign": (F.softsign, lambda x: x * (1 + x.abs()).reciprocal(), M),
    "hardswish": (F.hardswish, lambda x: x * (x / 6 + 0.5).clamp(0, 1), M),
    "hardtanh": (F.hardtanh, lambda x: x.masked_fill(x >= 1, 1).masked_fill(x <= -1, -1), M),
    "glu": (F.glu, lambda x: x[:, : x.shape[1] // 2] * sigmoid(x[:, x.shape[1] // 2 :]), M),
    "tanh": (torch.tanh, lambda x: 2 * sigmoid(2 * x) - 1, M),
    "exp": (torch.exp, lambda x: (x / math.log(2)).exp2(), M),
    "log": (torch.log, lambda x: x.log2() * math.log(2), unit(*M)),
    "rsqrt": (torch.rsqrt, lambda x: 1 / x.sqrt(), unit(*M)),
    "square": (torch.square, lambda x: x * x, M),
    "erf": (torch.erf, lambda x: 1 - torch.erfc(x), M),
    "tan": (torch.tan, lambda x: x.sin() / x.cos(), M),
    "clamp": (lambda x: x.clamp(-0.5, 1.5), lambda x: x.masked_fill(x < -0.5, -0.5).masked_fill(x > 1.5, 1.5), M),
    "sub": (torch.sub, lambda a, b: -b + a, M, M),
    "mul": (torch.mul, lambda a, b: b * a, M, ROW),
    "div": (torch.div, lambda a, b: a * b.reciprocal(), M, unit(*M)),
    "maximum": (torch.maximum, lambda a, b: -torch.minimum(-a, -b), M, M),
    "hypot": (torch.hypot, lambda a, b: (a * a + b * b).sqrt(), M, M),
    "lerp": (torch.lerp, lambda a, b, t: a * (1 - t) + b * t, M, M, unit(*M)),
    "addcmul": (torch.addcmul, lambda a, b, c: c * b + a, M, M, M),
    "where": (torch.where, lambda m, a, b: torch.where(~m, b, a), mask(*M), M, M),
    "masked_fill": (lambda x, m: x.masked_fill(m, 2), lambda x, m: torch.where(m, 2, x), M, mask(*M)),
    "sum": (lambda x: x.sum(1), lambda x: x @ x.new_ones(x.shape[1]), M),
    "mean": (lambda x: x.mean(1), lambda x: mean(x)[:, 0], M),
    "var": (lambda x: x.var(1), lambda x: ((x - mean(x)) ** 2).sum(1) / (x.shape[1] - 1), M),
    "std": (lambda x: x.std(1, correction=0), lambda x: (x - mean(x)).norm(dim=1) / x.shape[1] ** 0.5, M),
    "amax": (lambda x: x.amax(1), lambda x: -(-x).amin(1), M),
    "logsumexp": (lambda x: x.logsumexp(1), lambda x: x.flip(1).logsumexp(1), M),
    "vector_norm": (partial(torch.linalg.vector_norm, ord=1, dim=1), lambda x: x.abs().sum(1), M),
    "cumsum": (lambda x: x.cumsum(1), lambda x: x.T.cumsum(0).T, M),
    "diff": (torch.diff, lambda x: x[:, 1:] - x[:, :-1], M),
    "trace": (torch.trace, lambda x: x.diagonal().sum(), (16, 16)),
    "topk": (lambda x: x.topk(4).values, lambda x: x.sort(descending=True).values[:, :4], M),
    "sort": (lambda x: x.sort().values, lambda x: x.gather(1, x.argsort(stable=True)), M),
    "softmax": (lambda x: x.softmax(-1), softmax, M),
    "log_softmax": (lambda x: x.log_softmax(-1), log_softmax, M),
    "matmul": (torch.matmul, sum_of_products, (16, 32), (32, 8)),
    "bmm": (torch.bmm, sum_of_products, (4, 8, 16), (4, 16, 8)),
    "linear": (F.linear, lambda x, w, b: (w @ x.T).T + b, M, (24, 64), (24,)),
    "addmm": (torch.addmm, lambda c, a, b: a @ b + c, (16, 8), M, (64, 8)),
    "mv": (torch.mv, lambda a, x: (a * x).sum(1), M, ROW),
    "outer": (torch.outer, lambda a, b: a[:, None] * b, (16,), ROW),
    "conv1d": (F.conv1d, lambda x, w: convolution(x[:, :, None], w[:, :, None])[:, :, 0], (2, 4, 32), (6, 4, 3)),
    "conv2d": (
        partial(F.conv2d, stride=2),
        lambda x, w, b: convolution(x, w, 2) + b[:, None, None],
        *(IMAGE, (4, 8, 3, 3), (4,)),
    ),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 2), lambda x: windows(x, 3, 2).mean((-1, -2)), IMAGE),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2), lambda x: windows(x, 2, 2).flatten(-2).max(-1).values, IMAGE),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 1), lambda x: mean(x.flatten(2))[..., None], IMAGE),
    "interpolate": (
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: x.repeat_interleave(2, 2).repeat_interleave(2, 3),
        IMAGE,
    ),
    "pad": (lambda x: F.pad(x, (1, 0)), lambda x: torch.cat([x.new_zeros(len(x), 1), x], 1), M),
    "layer_norm": (
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        lambda x, w, b: standardised(x) * w + b,
        M,
        ROW,
        ROW,
    ),
    "rms_norm": (
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
        lambda x, w: w * x / (mean(x * x) + 1e-6).sqrt(),
        M,
        ROW,
    ),
    "group_norm": (
        lambda x, w, b: F.group_norm(x, 4, w, b),
        lambda x, w, b: per_channel(standardised(x.unflatten(1, (4, -1)).flatten(2)).view(x.shape), w, b),
        *(IMAGE, (8,), (8,)),
    ),
    "batch_norm": (lambda x: F.batch_norm(x, None, None, training=True), lambda x: standardised(x.T).T, M),
    "instance_norm": (F.instance_norm, standardised, (2, 8, 32)),
    "normalize": (F.normalize, lambda x: x / x.norm(dim=1, keepdim=True).clamp(min=1e-12), M),
    "cross_entropy": (F.cross_entropy, cross_entropy, M, below(64, 16)),
    "mse_loss": (F.mse_loss, lambda a, b: ((a - b) ** 2).mean(), M, M),
    "l1_loss": (F.l1_loss, lambda a, b: (b - a).abs().mean(), M, M),
    "binary_cross_entropy_with_logits": (
        F.binary_cross_entropy_with_logits,
        lambda x, t: (t * softplus(-x) + (1 - t) * softplus(x)).mean(),
        *(M, unit(*M)),
    ),
    "attention": (F.scaled_dot_product_attention, attention, HEADS, HEADS, HEADS),
    "causal attention": (
        partial(F.scaled_dot_product_attention, is_causal=True),
        partial(attention, is_causal=True),
        *(HEADS, HEADS, HEADS),
    ),
    "embedding": (F.embedding, lambda index, table: table[index], below(50, 4, 6), (50, 16)),
    "gather": (lambda x, i: x.gather(1, i), lambda x, i: x[torch.arange(len(i))[:, None], i], M, below(64, 16, 8)),
    "index_select": (lambda x, i: x.index_select(0, i), lambda x, i: x[i], M, distinct(16, 5)),
    "index_add": (lambda x, i, new: x.index_add(0, i, new), added, M, below(16, 8), (8, 64)),
    "split": (segment_sums, segment_sums_by_index, M, lambda dtype: torch.tensor([4, 4, 8])),
    "tril": (torch.tril, lambda x: x.T.triu().T, M),
    "roll": (lambda x: x.roll(1, 1), lambda x: torch.cat([x[:, -1:], x[:, :-1]], 1), M),
    "narrow": (lambda x: x[:, -8:].sum(1), lambda x: x.flip(1)[:, :8].sum(1), M),
}

IN_PLACE = {
    "relu_": (torch.relu_, lambda x: x.masked_fill(x <= 0, 0), M),
    "silu_": (partial(F.silu, inplace=True), lambda x: x * sigmoid(x), M),
    "sigmoid_": (torch.sigmoid_, sigmoid, M),
    "clamp_": (lambda x: x.clamp_(min=0.5), lambda x: x.masked_fill(x < 0.5, 0.5), M),
    "add_": (lambda x, y: x.add_(y, alpha=0.5), lambda x, y: y / 2 + x, M, M),
    "mul_": (lambda x, y: x.mul_(y), lambda x, y: y * x, M, ROW),
    "lerp_": (lambda x, y: x.lerp_(y, 0.25), lambda x, y: 0.75 * x + 0.25 * y, M, M),
    "addcdiv_": (lambda x, a, b: x.addcdiv_(a, b), lambda x, a, b: x + a / b, M, M, unit(*M)),
    "addmm_": (lambda c, a, b: c.addmm_(a, b), lambda c, a, b: a @ b + c, (16, 8), M, (64, 8)),
    "cumsum_": (lambda x: x.cumsum_(1), lambda x: x.T.cumsum(0).T, M),
    "masked_fill_": (lambda x, m: x.masked_fill_(m, 0), lambda x, m: torch.where(m, 0, x), M, mask(*M)),
    "index_add_": (lambda x, i, new: x.index_add_(0, i, new), added, M, distinct(16, 8), (8, 64)),
    "triu_": (lambda x: x.triu_(), lambda x: x.T.tril().T, M),
}

# These are kernels as they stand, and have no gradients.
EXACT = {
    "index_copy_": (lambda x, i, new: x.index_copy_(0, i, new), written, M, distinct(16, 5), (5, 64)),
    "index_put_": (doubled, doubled_once, M, distinct(16, 1, 3)),
    "argmax": (lambda x: x.argmax(1), lambda x: (-x).argmin(1), M),
    "integer sum": (lambda x: x.sum(1, dtype=x.dtype), lambda x: x.double().sum(1).to(x.dtype), whole(*M)),
    "integer cumsum": (
        lambda x: x.cumsum(1),
        lambda x: x.long() @ torch.ones(2 * x.shape[1:]).triu().long(),
        whole(4, 16),
    ),
    "integer mul": (torch.mul, lambda a, b: (a.double() * b).to(a.dtype), whole(*M), whole(*M)),
    "floor_divide": (lambda x: x // 7, lambda x: (x - x % 7).div(7, rounding_mode="trunc"), whole(*M)),
    "bincount": (
        lambda i, x: torch.bincount(i, minlength=len(x)),
        lambda i, x: i.new_zeros(max([len(x), *(i + 1).tolist()])).index_add(0, i, torch.ones_like(i)),
        *(below(16, 40), M),
    ),
    "one_hot": (lambda i: F.one_hot(i, 16), lambda i: (i[:, None] == torch.arange(16)).long(), below(16, 40)),
}

# The reference, the kernel, whether it has gradients, and the arguments.
OPERATORS = {
    **{name: (reference, wide(own), True, *specs) for name, (reference, own, *specs) in WIDE.items()},
    **{name: (reference, in_place(own), False, *specs) for name, (reference, own, *specs) in IN_PLACE.items()},
    **{name: (reference, own, False, *specs) for name, (reference, own, *specs) in EXACT.items()},
}
