"""Operators that PyTorch does not decompose, in terms of those that have rules.

Each takes its operator's arguments, as tensors without values. A backward operator is autograd on its forward one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import decomposition_table

from lastbit._lowering.trace import Unsupported

aten = torch.ops.aten
D = TypeVar("D", bound=Callable[..., Any])

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}

# A scatter that is no sum compares each update with each place.
MAX_COMPARISONS = 1 << 28


def decomposes(*names: str) -> Callable[[D], D]:
    def register(function: D) -> D:
        DECOMPOSITIONS.update(dict.fromkeys(names, function))
        return function

    return register


def pulled_back(function: Callable[..., Tensor], upstream: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves), leaves, upstream, materialize_grads=True)


DECOMPOSITIONS.update(
    {
        "addbmm": lambda x, a, b, beta=1, alpha=1: torch.addmm(
            x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha
        ),
        "fmax": lambda a, b: torch.where((a >= b) | b.isnan(), a, b),
        "fmin": lambda a, b: torch.where((a <= b) | b.isnan(), a, b),
        "angle": lambda x: torch.where(
            x.isnan(), x, (x < 0) * torch.full_like(x, math.pi, dtype=torch.result_type(x, 1.0))
        ),
        "take": lambda x, index: x.reshape(-1)[index.reshape(-1)].reshape(index.shape),
        "put": lambda x, index, source, accumulate=False: (
            x.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate).reshape(x.shape)
        ),
        "_cdist_forward": lambda a, b, p, mode: torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], p, -1),
        "_pdist_forward": lambda x, p=2: torch.linalg.vector_norm(
            torch.cat([x[row : row + 1] - x[row + 1 :] for row in range(len(x))]), p, -1
        ),
        "_cdist_backward": lambda upstream, a, b, p, result: pulled_back(
            lambda a: DECOMPOSITIONS["_cdist_forward"](a, b, p, None), upstream, a.expand(*upstream.shape[:-1], -1)
        )[0],
        "_pdist_backward": lambda upstream, x, p, result: pulled_back(
            lambda x: DECOMPOSITIONS["_pdist_forward"](x, p), upstream, x
        )[0],
        "multi_margin_loss_backward": lambda upstream, x, *rest: pulled_back(
            lambda x: decomposition_table[aten.multi_margin_loss.default](x, *rest), upstream, x
        )[0],
        "multilabel_margin_loss_backward": lambda upstream, x, target, reduction, is_target: pulled_back(
            lambda x: decomposition_table[aten.multilabel_margin_loss_forward.default](x, target, reduction)[0],
            upstream,
            x,
        )[0],
    }
)


@decomposes("eye")
def eye(n: int, m: int | None = None, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return (torch.arange(n)[:, None] == torch.arange(n if m is None else m)).to(dtype or torch.get_default_dtype())


@decomposes("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.reshape(-1)[places].view(x.shape), x) if source.numel() else x.clone()


@decomposes("masked_scatter_backward")
def masked_scatter_backward(upstream: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    picked, count = mask.expand(upstream.shape).reshape(-1), math.prod(sizes)
    places = torch.where(picked, picked.cumsum(0) - 1, count)
    return upstream.new_zeros(count + 1).index_add(0, places, upstream.reshape(-1))[:count].view(list(sizes))


@decomposes("logcumsumexp", "_logcumsumexp")
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """By doubling: after each round an element holds twice as many terms."""
    if x.is_complex():
        raise Unsupported("the phase of a running sum is free by whole turns")
    x, size = x.clone(), x.shape[dim] if x.ndim else 0
    for step in (1 << bit for bit in range(max(size - 1, 0).bit_length())):
        later = torch.logaddexp(x.narrow(dim, 0, size - step), x.narrow(dim, step, size - step))
        x = torch.cat([x.narrow(dim, 0, step), later], dim)
    return x


@decomposes("_trilinear")
def trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Sequence[int]) -> Tensor:
    factors = [functools.reduce(torch.unsqueeze, sorted(new), x) for x, new in zip((a, b, c), axes, strict=False)]
    return (factors[0] * factors[1] * factors[2]).sum(list(axes[3]))


@decomposes("scatter_reduce")
def scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    shape, (x, index, src) = x.shape, map(torch.atleast_1d, (x, index, src))
    dim, src = dim % x.ndim, src[tuple(map(slice, index.shape))]
    counts = torch.zeros_like(x, dtype=torch.int64).scatter_add(dim, index, torch.ones_like(index))
    if reduce in ("sum", "mean"):
        total = (x if include_self else x.masked_fill(counts > 0, 0)).scatter_add(dim, index, src)
        mode = None if x.is_floating_point() or x.is_complex() else "floor"
        return (total if reduce == "sum" else total.div((counts + include_self).clamp(min=1), rounding_mode=mode)).view(
            shape
        )
    if x.numel() * index.shape[dim] > MAX_COMPARISONS or not x.is_floating_point():
        raise Unsupported(
            f"scatter with reduce={reduce!r} has a formula only for floats, up to {MAX_COMPARISONS} pairs"
        )
    margins = [
        n for axis in reversed(range(x.ndim)) for n in (0, 0 if axis == dim else x.shape[axis] - index.shape[axis])
    ]
    neutral = {"prod": 1, "amax": -math.inf, "amin": math.inf}[reduce]
    hits = F.pad(index, margins, value=-1).movedim(dim, -1)[..., None, :] == torch.arange(x.shape[dim])[:, None]
    updates = torch.where(hits, F.pad(src, margins).movedim(dim, -1)[..., None, :], neutral)
    own = (x if include_self else x.masked_fill(counts > 0, neutral)).movedim(dim, -1)[..., None]
    return getattr(torch, reduce)(torch.cat([own, updates], -1), -1).movedim(-1, dim).reshape(shape)  # type: ignore[no-any-return]


@decomposes("index_reduce")
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    spread = index.reshape([-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)]).expand(source.shape)
    return scatter_reduce(x, dim, spread.long(), source, reduce, include_self)


def filter_weights(
    sources: int, targets: int, align_corners: bool, scale: float | None, cubic: bool, like: Tensor
) -> Tensor:
    """The matrix of an antialiased resizing, whose filter widens when it shrinks."""
    step = (
        (sources - 1) / max(targets - 1, 1) * (targets > 1)
        if align_corners
        else 1 / scale
        if scale
        else sources / targets
    )
    centres = (torch.arange(targets, dtype=like.dtype)[:, None] + 0.5) * step
    t = ((torch.arange(sources, dtype=like.dtype) + 0.5 - centres) / max(step, 1)).abs()
    near, far = (1.5 * t - 2.5) * t * t + 1, -0.5 * (t - 1) * (t - 2) * (t - 2)
    weights = torch.where(t < 1, near, torch.where(t < 2, far, 0)) if cubic else (1 - t).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)


def antialiased(cubic: bool, backward: bool) -> Callable[..., Tensor]:
    def resize(x: Tensor, size: Sequence[int], *rest: Any) -> Tensor:
        sources, (align_corners, *scales) = (rest[0][2:], rest[1:]) if backward else (x.shape[2:], rest)
        axes = zip(sources, size, [*scales, None, None], strict=False)
        down, across = (filter_weights(old, new, align_corners, scale, cubic, x) for old, new, scale in axes)
        return down.T @ x @ across if backward else down @ (x @ across.T)

    return resize


for name, is_cubic in (("_upsample_bilinear2d_aa", False), ("_upsample_bicubic2d_aa", True)):
    DECOMPOSITIONS[name], DECOMPOSITIONS[f"{name}_backward"] = antialiased(is_cubic, False), antialiased(is_cubic, True)


@decomposes("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    factors: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Tensor | None, ...]:
    """Also each index's bag, each bag's size, and for a maximum the rows that gave it."""
    count, rows = (
        len(offsets) - has_last_offset,
        weight[indices] if factors is None else weight[indices] * factors[:, None],
    )
    bags = torch.zeros(len(indices) + 1, dtype=torch.int64).index_add(
        0, offsets[1:], torch.ones_like(offsets[1:]).long()
    )
    bags = bags.cumsum(0)[:-1]
    # One more bag takes what belongs to none.
    places = torch.where(indices == padding, count, bags)
    sizes = torch.zeros(count + 1, dtype=torch.int64).index_add(0, places, torch.ones_like(places))[:count]
    if mode < 2:
        sums = weight.new_zeros(count + 1, weight.shape[1]).index_add(0, places, rows)[:count]
        return sums / sizes.clamp(min=1)[:, None] if mode else sums, bags, sizes, None
    members = torch.where((places == torch.arange(count)[:, None])[..., None], rows, -math.inf)
    largest, winners = members.max(1)
    return largest.masked_fill(sizes[:, None] == 0, 0), bags, sizes, indices[winners]


@decomposes("_embedding_bag_backward")
def embedding_bag_backward(
    upstream: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor | None,
    sizes: Tensor,
    winners: Tensor | None,
    count: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    padding: int = -1,
) -> Tensor:
    if by_frequency or sparse:
        raise Unsupported("a sparse gradient, or one scaled by frequency, has no formula")
    settings = False, mode, False, factors, len(offsets) > len(upstream), padding
    weight = upstream.new_zeros(count, upstream.shape[1])
    if mode == 2 and winners is not None:
        return weight.scatter_add(0, winners.long(), upstream * (sizes[: len(upstream), None] > 0))
    return pulled_back(lambda weight: embedding_bag(weight, indices, offsets, *settings)[0], upstream, weight)[0]  # type: ignore[arg-type,return-value]


@decomposes("_embedding_bag_per_sample_weights_backward")
def embedding_bag_factors_backward(
    upstream: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, mode: int, padding: int = -1
) -> Tensor:
    def forward(factors: Tensor) -> Any:
        return embedding_bag(
            weight, indices, offsets, False, mode, False, factors, len(offsets) > len(upstream), padding
        )[0]

    return pulled_back(forward, upstream, weight.new_ones(len(indices)))[0]


def reflected(x: Tensor, reflectors: Tensor, factors: Tensor, adjoint: bool) -> Tensor:
    """`Q x`, or `Q^H x`, for LAPACK's Householder reflectors."""
    vectors = reflectors.tril(-1) + torch.eye(*reflectors.shape[-2:], dtype=x.dtype)
    for nth in range(factors.shape[-1])[:: 1 if adjoint else -1]:
        vector, factor = vectors[..., nth : nth + 1], factors[..., nth, None, None]
        x = x - (factor.conj() if adjoint else factor) * vector @ (vector.mH @ x)
    return x.clone()


@decomposes("linalg_householder_product")
def householder_product(reflectors: Tensor, factors: Tensor) -> Tensor:
    start = torch.eye(*reflectors.shape[-2:], dtype=reflectors.dtype).expand(reflectors.shape)
    return reflected(start, reflectors, factors, False)


@decomposes("ormqr")
def ormqr(reflectors: Tensor, factors: Tensor, x: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    return (
        reflected(x, reflectors, factors, transpose) if left else reflected(x.mH, reflectors, factors, not transpose).mH
    )


@decomposes("linalg_pinv")
def pinv(x: Tensor, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False) -> Tensor:
    if not x.numel():
        return x.mT.clone()
    if hermitian:
        x = x.tril() + x.tril(-1).mH
    u, values, vh = torch.linalg.svd(x, full_matrices=False)
    usual = torch.finfo(values.dtype).eps * max(x.shape[-2:])
    absolute = torch.zeros(()) if atol is None else atol
    relative = torch.where(absolute > 0, 0, usual) if rtol is None else rtol
    limit = torch.maximum(absolute[..., None], relative[..., None] * values[..., :1])
    return vh.mH * torch.where(values > limit, 1 / values, 0)[..., None, :] @ u.mH  # type: ignore[no-any-return]
