"""Loss functions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from lastbit._paddle.row import Row, require, under
from lastbit._paddle.values import Slot, at_least, below, filled, finite, held, one_of, positive, probabilities, within


def reduced(losses: Any, reduction: str) -> Any:
    return getattr(losses, {"none": "clone", "sum": "sum", "mean": "mean"}[reduction])()


def distribution(slot: Slot, axis: int) -> Any:
    weights = np.exp(np.tanh(slot.values()))
    return weights / weights.sum(axis, keepdims=True)


def class_labels(slot: Slot, call: Any) -> Any:
    if call.soft_label or slot.is_float:
        return distribution(slot, call.axis)
    labels = slot.random.integers(0, call.x.shape[call.axis], slot.shape)
    # The first stays, since the mean of no loss at all is a matter of convention.
    ignored = (slot.random.random(slot.shape) < 0.2) & (np.arange(slot.size).reshape(slot.shape) > 0)
    return np.where(ignored & (call.ignore_index >= 0), call.ignore_index, labels)


def cross_entropy(
    x: Any,
    label: Any,
    weight: Any,
    ignore_index: int,
    reduction: str,
    soft_label: bool,
    axis: int,
    use_softmax: bool,
    label_smoothing: float,
) -> Any:
    require(soft_label == label.is_floating_point(), "labels whose dtype does not go with soft_label")
    logs = x.log_softmax(axis) if use_softmax else x.log()
    if soft_label:
        require(weight is None and label.shape == x.shape, "weights or broadcasting with soft labels")
        require(label_smoothing == 0 or axis in (-1, x.ndim - 1), "smoothing along an inner axis")
        shares = (1 - label_smoothing) * label + label_smoothing / x.shape[axis] if label_smoothing else label
        return reduced(-(shares * logs).sum(axis, keepdim=True), reduction)
    require(label_smoothing == 0, "smoothing of hard labels")
    classes = (label if label.ndim == x.ndim else label.unsqueeze(axis)).long()
    counts = classes != ignore_index
    classes = classes * counts
    weights = counts.to(x.dtype) if weight is None else weight[classes] * counts
    losses = -logs.gather(axis, classes) * weights
    return losses.sum() / weights.sum() if reduction == "mean" else reduced(losses.reshape(label.shape), reduction)


def softmax_with_cross_entropy(
    x: Any, label: Any, soft_label: bool, ignore_index: int, numeric_stable_mode: bool, return_softmax: bool, axis: int
) -> Any:
    label = label if label.ndim == x.ndim else label.unsqueeze(axis)
    losses = cross_entropy(x, label, None, ignore_index, "none", soft_label, axis, True, 0)
    # Paddle passes no gradient through the softmax that it returns.
    return (losses, x.softmax(axis).detach()) if return_softmax else losses


def weighted(losses: Any, weight: Any, reduction: str) -> Any:
    return reduced(losses if weight is None else losses * weight, reduction)


def with_logits(x: Any, label: Any, weight: Any, reduction: str, pos_weight: Any) -> Any:
    require(x.dtype == label.dtype, "labels of another dtype")
    losses = F.binary_cross_entropy_with_logits(x, label, reduction="none", pos_weight=pos_weight)
    return weighted(losses, weight, reduction)


def focal(x: Any, label: Any, normalizer: Any, alpha: float, gamma: float, reduction: str) -> Any:
    missed = x.sigmoid() * (1 - label) + (1 - x.sigmoid()) * label
    losses = with_logits(x, label, None, "none", None) * (alpha * label + (1 - alpha) * (1 - label)) * missed**gamma
    return reduced(losses if normalizer is None else losses / normalizer.reshape(()), reduction)


def smooth_l1(x: Any, label: Any, reduction: str, delta: float, is_huber: bool) -> Any:
    x, label = (values.to(torch.result_type(x, label)) for values in (x, label))
    return (
        F.huber_loss(x, label, reduction, delta)
        if is_huber
        else F.smooth_l1_loss(x, label, reduction=reduction, beta=delta)
    )


def kl_div(x: Any, label: Any, reduction: str, log_target: bool) -> Any:
    return F.kl_div(x, label, reduction=reduction, log_target=log_target)


def poisson_nll(x: Any, label: Any, log_input: bool, full: bool, epsilon: float, reduction: str) -> Any:
    require(x.dtype == label.dtype, "labels of another dtype")
    return F.poisson_nll_loss(x, label, log_input, full, eps=epsilon, reduction=reduction)


def gaussian_nll(x: Any, label: Any, variance: Any, full: bool, epsilon: float, reduction: str) -> Any:
    variance = (variance if variance.ndim == x.ndim else variance.unsqueeze(-1)).clamp(min=epsilon)
    losses = (variance.log() + (x - label) ** 2 / variance) / 2
    return reduced(losses + math.log(2 * math.pi) / 2 if full else losses, reduction)


def ctc(x: Any, labels: Any, input_lengths: Any, label_lengths: Any, blank: int, reduction: str) -> Any:
    """Paddle takes logits, despite the argument's name."""
    return F.ctc_loss(x.log_softmax(-1), labels.long(), input_lengths, label_lengths, blank, reduction)


def triplet(
    x: Any, positive: Any, negative: Any, margin: float, swap: bool, reduction: str, p: float = 2, epsilon: float = 1e-6
) -> Any:
    return F.triplet_margin_loss(x, positive, negative, margin, p, epsilon, swap, reduction=reduction)


def dice(x: Any, label: Any, epsilon: float) -> Any:
    hits = x.gather(-1, label.long()).flatten(1)
    return (1 - 2 * hits.sum(1) / (x.flatten(1).sum(1) + hits.shape[1] + epsilon)).mean()


def cosine_embedding(x: Any, input2: Any, label: Any, margin: float, reduction: str) -> Any:
    """Paddle guards each squared norm with 1e-11, where PyTorch has 1e-12."""
    require(x.ndim == 2, "a single pair")
    cosines = (x * input2).sum(1) / (((x * x).sum(1) + 1e-11) * ((input2 * input2).sum(1) + 1e-11)).sqrt()
    return reduced(torch.where(label == 1, 1 - cosines, (cosines - margin).relu()), reduction)


def unblank(slot: Slot, classes: int, blank: int) -> Any:
    return (blank + slot.random.integers(1, classes, slot.shape)) % classes


classes = below(lambda call: call.x.shape[1])
signs = held(one_of(-1, 1))
weights = held(at_least(0.1))

ROWS = under(
    "nn.functional",
    {
        "mse_loss": Row(lambda x, label, reduction: reduced((x - label) ** 2, reduction)),
        "l1_loss": Row(lambda x, label, reduction: reduced((x - label).abs(), reduction)),
        "square_error_cost": Row(lambda x, label: (x - label) ** 2),
        "smooth_l1_loss": Row(smooth_l1),
        "cross_entropy": Row(
            cross_entropy,
            x=filled(lambda slot, call: slot.values() if call.use_softmax else distribution(slot, call.axis)),
            label=held(filled(class_labels)),
            weight=weights,
        ),
        "softmax_with_cross_entropy": Row(softmax_with_cross_entropy, label=held(filled(class_labels))),
        "nll_loss": Row(
            lambda x, label, weight, ignore_index, reduction: F.nll_loss(
                x, label, weight, ignore_index=ignore_index, reduction=reduction
            ),
            label=classes,
            weight=weights,
        ),
        "binary_cross_entropy": Row(
            lambda x, label, weight, reduction: weighted(
                F.binary_cross_entropy(x, label, reduction="none"), weight, reduction
            ),
            x=within(0.01, 0.99),
            label=held(probabilities),
            weight=weights,
        ),
        "binary_cross_entropy_with_logits": Row(
            with_logits, label=held(probabilities), weight=weights, pos_weight=weights
        ),
        "sigmoid_focal_loss": Row(focal, label=held(one_of(0, 1)), normalizer=weights),
        "log_loss": Row(
            lambda x, label, epsilon: -label * (x + epsilon).log() - (1 - label) * (1 - x + epsilon).log(),
            x=probabilities,
            label=held(probabilities),
        ),
        "ctc_loss": Row(
            ctc,
            labels=filled(lambda slot, call: unblank(slot, call.x.shape[-1], call.blank)),
            input_lengths=filled(lambda _, call: call.x.shape[0]),
            # Equal labels in a row need a blank between them.
            label_lengths=filled(lambda _, call: min(call.labels.shape[1], (call.x.shape[0] + 1) // 2)),
        ),
        "kl_div": Row(kl_div, label=held(probabilities)),
        "poisson_nll_loss": Row(poisson_nll, x=positive, label=held(positive)),
        "gaussian_nll_loss": Row(gaussian_nll, variance=at_least(0.1)),
        "soft_margin_loss": Row(
            lambda x, label, reduction: reduced(F.softplus(-label.to(x.dtype) * x, 1, 700), reduction), label=signs
        ),
        "hinge_embedding_loss": Row(
            lambda x, label, margin, reduction: reduced(torch.where(label == 1, x, (margin - x).relu()), reduction),
            label=signs,
        ),
        "margin_ranking_loss": Row(
            lambda x, other, label, margin, reduction: reduced((label * (other - x) + margin).relu(), reduction),
            x=finite,
            label=signs,
        ),
        "multi_label_soft_margin_loss": Row(
            lambda x, label, weight, reduction: F.multilabel_soft_margin_loss(x, label, weight, reduction=reduction),
            label=held(one_of(0, 1)),
            weight=weights,
        ),
        "triplet_margin_loss": Row(triplet),
        "triplet_margin_with_distance_loss": Row(triplet),
        "cosine_embedding_loss": Row(cosine_embedding, label=signs),
        "dice_loss": Row(dice, x=probabilities, label=below(lambda call: call.x.shape[-1])),
        "multi_margin_loss": Row(
            lambda x, label, p, margin, reduction: F.multi_margin_loss(x, label.long(), p, margin, reduction=reduction),
            x=finite,
            label=classes,
        ),
    },
)
