"""Three GroupNorm kernels, each with a habit that real ones have. Name one as `--impl kernels.py:one_pass`."""

import torch
import torch.nn.functional as F

EPS = 1e-5
TILE = 64


def groups_of(x, num_groups):
    """One row for each group of each sample, in float32 unless x is wider."""
    return x.to(torch.promote_types(x.dtype, torch.float32)).reshape(len(x), num_groups, -1)


def finish(normalised, x, weight, bias):
    y = normalised.reshape(len(x), x.shape[1], -1)
    y = y if weight is None else y * weight[:, None]
    y = y if bias is None else y + bias[:, None]
    return y.reshape(x.shape).to(x.dtype)


def one_pass(x, num_groups, weight=None, bias=None):
    """Reads its input once, a tile at a time. The variance cancels when the mean dwarfs the spread."""
    rows = groups_of(x, num_groups)
    count = rows.shape[-1]
    total = squares = 0
    for tile in F.pad(rows, (0, -count % TILE)).split(TILE, -1):
        total, squares = total + tile, squares + tile * tile
    mean = total.sum(-1, keepdim=True) / count
    variance = squares.sum(-1, keepdim=True) / count - mean * mean
    return finish((rows - mean) * torch.rsqrt(variance + EPS), x, weight, bias)


def saved_statistics(x, num_groups, weight=None, bias=None):
    """Keeps mean and rstd in x's dtype for the backward pass, and normalises with those copies."""
    rows = groups_of(x, num_groups)
    mean = rows.mean(-1, keepdim=True).to(x.dtype)
    rstd = torch.rsqrt(rows.var(-1, correction=0, keepdim=True) + EPS).to(x.dtype)
    return finish((rows - mean) * rstd, x, weight, bias)


def whole_tiles(x, num_groups, weight=None, bias=None):
    """A bug: the statistics leave out a last, partial tile."""
    rows = groups_of(x, num_groups)
    seen = rows[..., : max(rows.shape[-1] // TILE, 1) * TILE]
    variance, mean = torch.var_mean(seen, -1, correction=0, keepdim=True)
    return finish((rows - mean) * torch.rsqrt(variance + EPS), x, weight, bias)
