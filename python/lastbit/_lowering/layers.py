"""Rules for normalisation, attention and losses.

PyTorch decomposes its norms into `x * a + b`, which cancels at a large mean, so they get the stable form.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lastbit._lowering.reductions import logsumexp
from lastbit._lowering.table import RULES, along, rule
from lastbit._lowering.trace import Unsupported, View
from lastbit._native import Builder, Term


@rule("native_group_norm")
def group_norm(x: Term, weight: Term | None, bias: Term | None, group: int, eps: float, **_: Any) -> list[Term]:
    return x.group_norm(group, weight, bias, eps)


@rule("native_group_norm_backward")
def group_norm_backward(
    x: Term, input: Term, mean: Term, rstd: Term, weight: Term | None, group: int, **_: Any
) -> list[Term]:
    return x.group_norm_backward([input, mean, rstd], group, weight)


def last_axes(x: Term, shape: Sequence[int]) -> list[int]:
    return list(range(len(x.shape) - len(shape), len(x.shape)))


@rule("native_layer_norm")
def layer_norm(
    x: Term, normalized_shape: Sequence[int], weight: Term | None, bias: Term | None, eps: float, **_: Any
) -> list[Term]:
    mean, variance = x.moments(last_axes(x, normalized_shape), 0)
    return [x.normalize(mean, variance.rstd(eps), weight, bias), mean, variance.rstd(eps)]


@rule("native_layer_norm_backward")
def layer_norm_backward(
    x: Term, input: Term, normalized_shape: Sequence[int], mean: Term, rstd: Term, weight: Term | None, **_: Any
) -> list[Term]:
    axes = last_axes(x, normalized_shape)
    return x.normalize_backward([input, mean, rstd], weight, axes, list(range(len(x.shape) - len(axes))))


def per_channel(x: Term, values: Term) -> Term:
    return along(values, 1, len(x.shape))


def across_channels(x: Term) -> list[int]:
    return [axis for axis in range(len(x.shape)) if axis != 1]


@rule(
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_no_training",
    "cudnn_batch_norm",
    "miopen_batch_norm",
)
def batch_norm(x: Term, weight: Term | None, bias: Term | None, training: bool = False, **given: Any) -> list[Term]:
    if training:
        mean, variance = x.moments(across_channels(x), 0)
    else:
        mean, variance = per_channel(x, given["running_mean"]), per_channel(x, given["running_var"])
    rstd = variance.rstd(given["eps" if "eps" in given else "epsilon"])
    y = x.normalize(mean, rstd, weight and per_channel(x, weight), bias and per_channel(x, bias))
    # In evaluation a CPU leaves the statistics empty.
    return [y, mean, rstd] if training or 0 in given["results"][1].shape else [y]


@rule("native_batch_norm_backward")
def batch_norm_backward(x: Term, input: Term, weight: Term | None, train: bool, eps: float, **given: Any) -> list[Term]:
    mean, rstd = (
        (given["save_mean"], given["save_invstd"]) if train else (given["running_mean"], given["running_var"].rstd(eps))
    )
    saved, axes = [input, per_channel(x, mean), per_channel(x, rstd)], across_channels(x)
    return x.normalize_backward(saved, weight and per_channel(x, weight), axes if train else [], axes)


RULES["cudnn_batch_norm_backward"] = lambda x, grad_output, weight, save_mean, save_var, epsilon, **_: (
    batch_norm_backward(grad_output, x, weight, True, epsilon, save_mean=save_mean, save_invstd=save_var)
)
RULES["batch_norm_backward"] = lambda update, save_var, **given: batch_norm_backward(
    train=update, save_invstd=save_var, **given
)
RULES["miopen_batch_norm_backward"] = RULES["cudnn_batch_norm_backward"]


class Attention:
    """Softmax attention over `[batch, head, position, feature]`, with grouped heads."""

    def __init__(self, f: Builder, query: Term, key: Term, value: Term, given: dict[str, Any]) -> None:
        if given.get("dropout_p"):
            raise Unsupported("attention with dropout is random")
        self.heads, self.query = key.shape[1], query
        self.key, self.value = self.for_each_head(key), self.for_each_head(value)
        self.scale = given.get("scale") or 1 / math.sqrt(query.shape[-1])
        scores = (query @ self.key.swap_axes(2, 3)) * self.scale
        mask = given.get("attn_mask") or given.get("attn_bias")
        scores = scores if mask is None else scores + mask
        diagonal = key.shape[2] - query.shape[2] if given.get("is_causal") and given.get("from_lower_right") else 0
        if given.get("is_causal"):
            rows = f.positions([query.shape[2], 1])
            is_seen = f.map("le", f.positions([key.shape[2]]), rows + diagonal if diagonal else rows)
            scores = is_seen.choose(scores, -math.inf)
        self.scores, self.weights = scores, scores.softmax(3, False)
        if mask is not None or diagonal < 0:
            self.weights = scores.reduce("max", [3]).equal(-math.inf).choose(0, self.weights)

    def for_each_head(self, x: Term) -> Term:
        batch, heads, *rest = x.shape
        repeated = x.reshape([batch, heads, 1, *rest]).expand([batch, heads, self.query.shape[1] // heads, *rest])
        return repeated.reshape([batch, self.query.shape[1], *rest])

    def per_group(self, x: Term) -> Term:
        batch, heads, *rest = x.shape
        return x.reshape([batch, self.heads, heads // self.heads, *rest]).reduce("sum", [2])


ATTENTION = [
    f"_scaled_dot_product_{kind}"
    for kind in (
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
    )
]


@rule(*ATTENTION)
def attention(f: Builder, x: Term, key: Term, value: Term, results: Sequence[View], **given: Any) -> list[Term]:
    layer, (rows, places) = Attention(f, x, key, value, given), (x.shape[2], results[1].shape)
    if math.prod(places) < math.prod(x.shape[:3]):
        return [layer.weights @ layer.value]
    # Efficient attention pads each row of logsumexps, with values that mean nothing.
    padded = [row if row < rows else None for row in range(places[2])]
    return [layer.weights @ layer.value, logsumexp(f, layer.scores, 3).take(2, padded, math.nan)]


@rule(*(f"{name}_backward" for name in ATTENTION))
def attention_backward(f: Builder, x: Term, query: Term, key: Term, value: Term, **given: Any) -> list[Term]:
    layer = Attention(f, query, key, value, given)
    # Fused kernels take the row sums from the saved output, whose rounding is then part of the budget.
    row_sums = (x * (layer.weights @ layer.value)).reduce("sum", [3])
    unscaled = layer.weights * (x @ layer.value.swap_axes(2, 3) - row_sums)
    scores, bias = unscaled * layer.scale, given.get("attn_bias")
    sizes = unscaled.shape if bias is None else (1,) * (4 - len(bias.shape)) + bias.shape
    shared = [axis for axis, size in enumerate(sizes) if size != unscaled.shape[axis]]
    return [
        scores @ layer.key,
        layer.per_group(scores.swap_axes(2, 3) @ query),
        layer.per_group(layer.weights.swap_axes(2, 3) @ x),
        unscaled.reduce("sum", shared) if shared else unscaled,
    ]


# Only this operator's causal mask ends at the last key, where queries and keys differ in length.
RULES["_scaled_dot_product_flash_attention"] = lambda **given: attention(**given, from_lower_right=True)
RULES["_scaled_dot_product_flash_attention_backward"] = lambda **given: attention_backward(
    **given, from_lower_right=True
)


@rule("embedding_dense_backward")
def embedding_backward(
    f: Builder, x: Term, indices: Term, num_weights: int, padding_idx: int, scale_grad_by_freq: bool, **_: Any
) -> Term:
    count, width = math.prod(indices.shape), x.shape[-1]
    rows, x = indices.reshape([count, 1]), x.reshape([count, width])
    if scale_grad_by_freq:
        uses = f.constant(0, [num_weights, 1], True).scatter(0, rows, f.constant(1, [count, 1], True), True)
        x = x / uses.gather(0, rows)
    rows = rows.equal(padding_idx).choose(num_weights, rows)
    return f.constant(0, [num_weights, width], False).scatter(0, rows.expand([count, width]), x, True)


@rule("log_sigmoid_forward")
def log_sigmoid(f: Builder, x: Term, **_: Any) -> Term:
    return f.map("min", x, 0) - f.map("log1p", f.map("exp", -f.map("abs", x)))


RULES["log_sigmoid_backward"] = lambda f, x, self, **_: x / (1 + f.map("exp", self))
RULES["hardshrink_backward"] = lambda f, x, self, lambd, **_: f.map("le", f.map("abs", self), lambd).choose(0, x)
RULES["softshrink_backward"] = RULES["hardshrink_backward"]
