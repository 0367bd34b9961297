"""Detection: boxes, the features inside them, and sampling at offsets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lastbit._paddle.row import Row, require, under
from lastbit._paddle.table.windows import per_axis
from lastbit._paddle.values import Maker, Slot, filled, held, mapped, numbers, probabilities, untied, within

# A bound on float32's relative error after a few steps. Nearer than that to a threshold, either side is right.
ROUNDING = 2.0**-21
IMAGE_SIZE = 512


def as_array(x: Any) -> Any:
    return np.array(x.tolist(), np.float64).reshape(x.shape)


def image_of(counts: Sequence[int]) -> Any:
    """For each box, the image that it belongs to."""
    return np.repeat(np.arange(len(counts)), counts)


def neighbours(places: Any, size: int) -> tuple[Any, Any]:
    """On a new last axis, the two pixels around each place and their weights. Pixels outside weigh nothing."""
    lower = places.detach().floor()
    pixels, weights = torch.stack([lower, lower + 1], -1), torch.stack([lower + 1 - places, places - lower], -1)
    return pixels.clamp(0, size - 1).long(), weights * ((pixels >= 0) & (pixels < size))


def bin_samples(start: Any, length: Any, bins: int, sampling_ratio: int, size: int) -> tuple[Any, Any]:
    """For each box and bin along one axis, the pixels that it averages and their weights."""
    widths = as_array(length) / bins
    is_clear = np.abs(widths - np.rint(widths)) > ROUNDING * size
    require(sampling_ratio > 0 or is_clear.all(), "a number of samples that rounding decides")
    counts = (np.full_like(widths, sampling_ratio) if sampling_ratio > 0 else np.ceil(widths)).reshape(-1, 1, 1)
    nth = np.arange(counts.max(initial=1))
    steps = torch.as_tensor((np.arange(bins)[:, None] + (nth + 0.5) / np.maximum(counts, 1)) / bins)
    places = start.reshape(-1, 1, 1) + length.reshape(-1, 1, 1) * steps.to(start.dtype)
    is_counted = (nth < counts) & (as_array(places) >= -1) & (as_array(places) <= size)
    pixels, weights = neighbours(places.clamp(0, size - 1), size)
    shares = torch.as_tensor(is_counted / np.maximum(counts, 1)).to(start.dtype)
    return pixels.flatten(2), (weights * shares.unsqueeze(-1)).flatten(2)


def roi_align(
    x: Any, boxes: Any, boxes_num: Any, output_size: Any, spatial_scale: float, sampling_ratio: int, aligned: bool
) -> Any:
    require(x.numel() > 0 and boxes.numel() > 0, "an empty tensor")
    (images, channels, height, width), (rows, columns) = x.shape, per_axis(output_size, 2)
    corners = boxes * spatial_scale - (0.5 if aligned else 0)
    lengths = corners[:, 2:] - corners[:, :2]
    lengths = lengths if aligned else lengths.clamp(min=1)
    ys, y_weights = bin_samples(corners[:, 1], lengths[:, 1], rows, sampling_ratio, height)
    xs, x_weights = bin_samples(corners[:, 0], lengths[:, 0], columns, sampling_ratio, width)
    ys = ys + torch.as_tensor(image_of(boxes_num) * height).reshape(-1, 1, 1)
    pixels = (ys[:, :, None, :, None] * width + xs[:, None, :, None, :]).flatten(3)
    weights = (y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]).flatten(3)
    features = x.permute(0, 2, 3, 1).reshape(images * height * width, channels)[pixels]
    return (features * weights.unsqueeze(-1)).sum(3).permute(0, 3, 1, 2).to(x.dtype)


def roi_pool(x: Any, boxes: Any, boxes_num: Any, output_size: Any, spatial_scale: float) -> Any:
    require(x.numel() > 0 and boxes.numel() > 0, "an empty tensor")
    corners = np.floor(as_array(boxes) * spatial_scale + 0.5).astype(int)
    require((corners >= 0).all() and (corners[:, 2:] < x.shape[:1:-1]).all(), "a box that leaves the image")
    parts = (
        x[nth, :, y0 : y1 + 1, x0 : x1 + 1] for nth, (x0, y0, x1, y1) in zip(image_of(boxes_num), corners, strict=True)
    )
    return torch.stack([torch.nn.functional.adaptive_max_pool2d(part, per_axis(output_size, 2)) for part in parts])


def deform_conv2d(
    x: Any,
    offset: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    deformable_groups: int,
    groups: int,
    mask: Any,
) -> Any:
    require(x.numel() > 0 and offset.numel() > 0 and weight.numel() > 0, "an empty tensor")
    (images, channels, height, width), kernel, sizes = x.shape, weight.shape[2:], offset.shape[2:]
    offset = offset.reshape(images, deformable_groups, *kernel, 2, *sizes)
    taps, outputs = np.split(np.indices((*kernel, *sizes)), 2)
    (ys, y_weights), (xs, x_weights) = (
        neighbours(
            offset.select(4, axis) + torch.as_tensor(outputs[axis] * step - side + taps[axis] * gap), x.shape[2 + axis]
        )
        for axis, step, side, gap in zip((0, 1), *(per_axis(v, 2) for v in (stride, padding, dilation)), strict=True)
    )
    planes = x.reshape(images, deformable_groups, -1, height * width)
    pixels = (ys.unsqueeze(-1) * width + xs.unsqueeze(-2)).flatten(2).unsqueeze(2).expand(-1, -1, planes.shape[2], -1)
    weights = (y_weights.unsqueeze(-1) * x_weights.unsqueeze(-2)).flatten(2).unsqueeze(2)
    samples = (planes.gather(3, pixels) * weights).unflatten(3, (-1, 4)).sum(4)
    samples = samples if mask is None else samples * mask.reshape(images, deformable_groups, 1, -1)
    columns = samples.reshape(images, groups, channels // groups * math.prod(kernel), math.prod(sizes))
    result = (weight.reshape(groups, len(weight) // groups, -1) @ columns).reshape(images, len(weight), *sizes)
    return result if bias is None else result + bias.reshape(-1, 1, 1)


def distribute_fpn_proposals(
    fpn_rois: Any, min_level: int, max_level: int, refer_level: int, refer_scale: int, pixel_offset: bool, rois_num: Any
) -> Any:
    require(fpn_rois.numel() > 0 and rois_num is not None, "no boxes, or no rois_num")
    corners = as_array(fpn_rois)
    exact = np.log2(np.sqrt((corners[:, 2:] - corners[:, :2] + pixel_offset).prod(1)) / refer_scale) + refer_level
    require((np.abs(exact - np.rint(exact)) > 2e-5).all(), "a level that rounding decides")
    levels, each = np.floor(exact).clip(min_level, max_level), range(min_level, max_level + 1)
    places = np.argsort(np.argsort(levels, kind="stable"))
    counts = [np.bincount(image_of(rois_num)[levels == level], minlength=len(rois_num)) for level in each]
    return (
        [fpn_rois[torch.as_tensor(np.flatnonzero(levels == level))] for level in each],
        torch.as_tensor(places[:, None]).int(),
        [torch.as_tensor(count).int() for count in counts],
    )


def suppressed(corners: Any, threshold: float, offset: int = 0) -> list[int]:
    """Greedy non-maximum suppression of boxes in order: the places of those that stay."""
    sides = corners[:, 2:] - corners[:, :2] + offset
    errors = ROUNDING * np.abs(corners).max(1, initial=0) / sides.min(1, initial=np.inf)
    left, kept = np.arange(len(corners)), []
    while len(left):
        best, left = left[0], left[1:]
        shared = np.minimum(corners[best, 2:], corners[left, 2:]) - np.maximum(corners[best, :2], corners[left, :2])
        common = ((shared + offset) * (shared >= 0)).prod(1)
        overlaps = common / (sides[best].prod() + sides[left].prod(1) - common)
        require((np.abs(overlaps - threshold) > errors[best]).all(), "an overlap that rounding decides")
        kept.append(int(best))
        left = left[overlaps <= threshold]
    return kept


def nms(boxes: Any, iou_threshold: float, scores: Any) -> Any:
    order = np.arange(len(boxes)) if scores is None else np.argsort(-as_array(scores))
    return torch.as_tensor(order[suppressed(as_array(boxes)[order], iou_threshold)])


def decoded(anchors: Any, deltas: Any, offset: int, largest_log: float = math.inf) -> Any:
    sides = anchors[..., 2:] - anchors[..., :2] + offset
    centres = anchors[..., :2] + sides / 2 + deltas[..., :2] * sides
    halves = deltas[..., 2:].clamp(max=largest_log).exp() * sides / 2
    return torch.cat([centres - halves, centres + halves - offset], -1)


def generate_proposals(
    scores: Any,
    bbox_deltas: Any,
    img_size: Any,
    anchors: Any,
    variances: Any,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    nms_thresh: float,
    min_size: float,
    pixel_offset: bool,
    return_rois_num: bool,
) -> Any:
    require(scores.numel() > 0 and min(pre_nms_top_n, post_nms_top_n, nms_thresh) > 0, "no scores, or no limit")
    offset, least, rois, chances = int(pixel_offset), max(min_size, 1), [], []
    for own, deltas, size in zip(scores, bbox_deltas, img_size, strict=True):
        own, deltas = own.permute(1, 2, 0).reshape(-1, 1), deltas.permute(1, 2, 0).reshape(-1, 4)
        best = torch.as_tensor(np.argsort(-as_array(own)[:, 0])[:pre_nms_top_n])
        deltas = deltas[best] * variances.reshape(-1, 4)[best]
        boxes = decoded(anchors.reshape(-1, 4)[best], deltas, offset, math.log(1000 / 16))
        boxes = torch.minimum(boxes, size[:2].flip(0).repeat(2) - offset).clamp(min=0)
        corners = as_array(boxes)
        sides = (corners[:, 2:] - corners[:, :2] + offset).min(1)
        require((np.abs(sides - least) > ROUNDING * corners.max()).all(), "a size that rounding decides")
        large = np.flatnonzero(sides >= least)
        require(len(large) > 0, "an image without a box")
        kept = torch.as_tensor(large[suppressed(corners[large], nms_thresh, offset)[:post_nms_top_n]])
        rois.append(boxes[kept])
        chances.append(own[best][kept])
    counts = torch.tensor([len(own) for own in rois], dtype=torch.int32)
    return torch.cat(rois), torch.cat(chances), counts if return_rois_num else None


def box_coder(
    prior_box: Any, prior_box_var: Any, target_box: Any, code_type: str, box_normalized: bool, axis: int
) -> Any:
    require(code_type == "decode_center_size" and prior_box.numel() > 0, "encoding, or no boxes")
    if torch.is_tensor(prior_box_var):
        target_box = target_box * prior_box_var.unsqueeze(axis)
    elif prior_box_var is not None:
        target_box = target_box * torch.tensor(prior_box_var, dtype=torch.float64).to(target_box.dtype)
    return decoded(prior_box.unsqueeze(axis), target_box, int(not box_normalized))


def corners_in(slot: Slot, image: Any, sides: Any) -> Any:
    """Boxes of these widths and heights, anywhere in the image."""
    starts = slot.random.random(sides.shape) * (image - sides)
    return np.concatenate([starts, starts + sides], -1).reshape(slot.shape)


def boxes_of(shortest: float, longest: float) -> Maker:
    def corners(slot: Slot, call: Any) -> Any:
        sides = shortest * (longest / shortest) ** slot.random.random((slot.size // 4, 2))
        return corners_in(slot, max(IMAGE_SIZE, longest), sides)

    return held(filled(corners))


def on_features(slot: Slot, call: Any) -> Any:
    """Boxes inside the feature map, with bins of up to two pixels."""
    image = np.array(call.x.shape[:1:-1]) - 1
    longest = np.minimum(image, 2 * np.array(per_axis(call.output_size, 2)[::-1]))
    # Sides that are tenths of a bin away from a whole number of pixels in each bin.
    tenths = slot.random.choice([0.15, 0.35, 0.45, 0.55, 0.75, 0.95], (slot.size // 4, 2))
    return corners_in(slot, image, longest * tenths) / call.spatial_scale


def per_image(boxes: str) -> Maker:
    return numbers(lambda call, count: call.random.multinomial(getattr(call, boxes).shape[0], [1 / count] * count))


ON_FEATURES = {"boxes": held(filled(on_features)), "boxes_num": per_image("boxes")}
small = held(mapped(lambda x: np.tanh(np.nan_to_num(x)) / 2))

ROWS = under(
    "vision.ops",
    {
        "roi_align": Row(roi_align, **ON_FEATURES),
        "roi_pool": Row(roi_pool, **ON_FEATURES),
        "psroi_pool": Row(None, **ON_FEATURES),
        "deform_conv2d": Row(deform_conv2d, offset=within(-2, 2), mask=probabilities),
        "distribute_fpn_proposals": Row(
            distribute_fpn_proposals, fpn_rois=boxes_of(24, 900), rois_num=per_image("fpn_rois")
        ),
        "nms": Row(nms, boxes=boxes_of(64, 256), scores=held(untied)),
        "generate_proposals": Row(
            generate_proposals,
            scores=held(untied),
            bbox_deltas=small,
            img_size=held(filled(lambda slot, _: slot.random.integers(IMAGE_SIZE - 64, IMAGE_SIZE, slot.shape))),
            anchors=boxes_of(16, 128),
            variances=held(within(0.5, 1)),
        ),
        "box_coder": Row(box_coder, prior_box=boxes_of(16, 128), prior_box_var=held(within(0.5, 1)), target_box=small),
    },
)
