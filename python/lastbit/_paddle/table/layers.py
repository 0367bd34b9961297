"""Normalisation, attention, embeddings, distances and dropout."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional as F

from lastbit._paddle.row import Row, channels_first, dtype_of, listed, require, under, whole
from lastbit._paddle.values import as_drawn, at_least, below, filled, finite, held, number, probabilities


def batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: float,
    epsilon: float,
    data_format: str,
    use_global_stats: bool | None,
) -> Any:
    """Only the output is judged, on which the momentum has no bearing."""
    from_batch = training if use_global_stats is None else not use_global_stats
    mean, variance = (None, None) if from_batch else (running_mean, running_var)
    require(x.numel() > running_mean.numel() or not from_batch, "one value per channel")
    return channels_first(
        lambda x: F.batch_norm(x, mean, variance, weight, bias, from_batch, 0, epsilon), x, data_format
    )


def instance_norm(
    x: Any, running_mean: Any, running_var: Any, weight: Any, bias: Any, momentum: float, eps: float, data_format: str
) -> Any:
    """The running statistics and the momentum are documented as obsolete."""
    require(x.ndim > 2, "a matrix")
    return channels_first(lambda x: torch.group_norm(x, x.shape[1], weight, bias, eps), x, data_format)


def layer_norm(x: Any, normalized_shape: Any, weight: Any, bias: Any, epsilon: float) -> Any:
    shape = listed(normalized_shape)
    weight, bias = (None if values is None else values.reshape(shape) for values in (weight, bias))
    return F.layer_norm(x, shape, weight, bias, epsilon)


def group_norm(x: Any, num_groups: int, epsilon: float, weight: Any, bias: Any, data_format: str) -> Any:
    return channels_first(lambda x: torch.group_norm(x.contiguous(), num_groups, weight, bias, epsilon), x, data_format)


def local_response_norm(x: Any, size: int, alpha: float, beta: float, k: float, data_format: str) -> Any:
    return channels_first(lambda x: F.local_response_norm(x, size, alpha, beta, k), x, data_format)


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any,
    dropout_p: float,
    is_causal: bool,
    training: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Any:
    require(dropout_p == 0 or not training, "dropout")
    require(attn_mask is None or not is_causal, "a mask together with is_causal")
    require(attn_mask is None or attn_mask.ndim != 3, "a mask of three axes")
    require(not is_causal or query.shape[-3] == key.shape[-3], "is_causal with unequal lengths")
    query, key, value = (x.transpose(-2, -3) for x in (query, key, value))
    result = F.scaled_dot_product_attention(
        query, key, value, attn_mask, 0, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return result.transpose(-2, -3)


def attended(slot: Any, call: Any) -> Any:
    """Softmax is undefined on a row that is masked throughout."""
    values = slot.values()
    if not slot.is_float:
        values[..., 0] = 1
    return values


def embedding(x: Any, weight: Any, padding_idx: int | None, norm_type: float, sparse: bool) -> Any:
    """Paddle gives zeros for the padding index, whatever that row holds. `sparse` is only the gradient's format."""
    rows = F.embedding(whole(x), weight)
    return rows if padding_idx is None else rows.masked_fill((x == padding_idx % len(weight)).unsqueeze(-1), 0)


def held_if_sparse(weight: Any, call: Any) -> None:
    """Paddle cannot pass a sparse gradient on through another operator, as a copy of the input needs."""
    weight.is_held = call.sparse


def one_hot(x: Any, num_classes: int) -> Any:
    require(num_classes > 0, "a number of classes taken from the values")
    return (x.unsqueeze(-1) == torch.arange(num_classes)).float()


def sequence_mask(x: Any, maxlen: int | None, dtype: str) -> Any:
    return (torch.arange(int(x.max()) if maxlen is None or maxlen < 0 else maxlen) < x.unsqueeze(-1)).to(
        dtype_of(dtype)
    )


def label_smooth(label: Any, prior_dist: Any, epsilon: float) -> Any:
    return (1 - epsilon) * label + (epsilon / label.shape[-1] if prior_dist is None else epsilon * prior_dist.flatten())


def cosine_similarity(x1: Any, x2: Any, axis: int, eps: float) -> Any:
    x1, x2 = torch.broadcast_tensors(x1, x2)
    return (x1 * x2).sum(axis) / ((x1 * x1).sum(axis) * (x2 * x2).sum(axis)).clamp(min=eps * eps).sqrt()


def distances(x: Any, y: Any, p: float) -> Any:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


def pdist(x: Any, p: float) -> Any:
    first, second = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


def dropout(x: Any, p: float, training: bool, mode: str = "upscale_in_train", axis: Any = None) -> Any:
    """The axis only says which elements are dropped together, and here all are or none."""
    require(not training or p in (0, 1), "dropout")
    if training:
        return x * (1 - int(p))
    return x * (1 - p) if mode == "downscale_in_infer" else x.clone()


ROWS = under(
    "nn.functional",
    {
        "batch_norm": Row(batch_norm, running_mean=held(), running_var=held(at_least(0.1))),
        "instance_norm": Row(instance_norm, running_mean=held(), running_var=held(at_least(0.1))),
        "layer_norm": Row(layer_norm),
        "group_norm": Row(group_norm),
        "local_response_norm": Row(local_response_norm),
        "normalize": Row(lambda x, p, axis, epsilon: F.normalize(x, p, axis if x.ndim > 1 else 0, epsilon)),
        "scaled_dot_product_attention": Row(attention, query=finite, attn_mask=held(filled(attended))),
        "embedding": Row(embedding, x=below(lambda call: call.weight.shape[0]), weight=held_if_sparse),
        "one_hot": Row(one_hot, num_classes=number(lambda _: 10), x=below(lambda call: call.num_classes)),
        "sequence_mask": Row(sequence_mask, x=held(as_drawn), maxlen=number(lambda _: 7)),
        "label_smooth": Row(label_smooth, label=probabilities, prior_dist=held(probabilities)),
        "cosine_similarity": Row(cosine_similarity, x1=finite),
        "pairwise_distance": Row(
            lambda x, y, p, epsilon, keepdim: torch.linalg.vector_norm(x - y + epsilon, p, -1, keepdim)
        ),
        "dropout": Row(dropout, p=number(lambda _: 0.25)),
        "dropout2d": Row(lambda x, p, training, data_format: dropout(x, p, training)),
        "dropout3d": Row(lambda x, p, training, data_format: dropout(x, p, training)),
        "alpha_dropout": Row(lambda x, p, training: dropout(x, p, training)),
        "feature_alpha_dropout": Row(lambda x, p, training: dropout(x, p, training)),
    },
) | {
    "cdist": Row(lambda x, y, p, compute_mode: distances(x, y, p)),
    "pdist": Row(pdist),
    "incubate.softmax_mask_fuse": Row(lambda x, mask: (x + mask).softmax(-1), mask=held()),
    "incubate.nn.functional.fused_dropout_add": Row(lambda x, y, p, training, mode: dropout(x, p, training, mode) + y),
}
