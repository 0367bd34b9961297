"""Functions without a reference, which refuse a call or read out of bounds unless their values are valid."""

from __future__ import annotations

from typing import Any

import numpy as np

from lastbit._paddle.row import Row
from lastbit._paddle.table.losses import unblank
from lastbit._paddle.values import Slot, below, filled, held, mapped, number, positive, probabilities


def boxes_per_image(slot: Slot, call: Any) -> Any:
    boxes = call.boxes if hasattr(call, "boxes") else call.fpn_rois
    return slot.random.multinomial(boxes.shape[0], [1 / slot.size] * slot.size)


def column_starts(slot: Slot, call: Any) -> Any:
    return np.linspace(0, call.row.size, slot.size).astype(int).reshape(slot.shape)


nodes = below(lambda call: call.x.shape[0])
corners = held(mapped(lambda x: np.sort(np.abs(x) * 4, -1)))
columns = below(lambda call: call.colptr.size - 1)

ROWS = {
    **{
        f"geometric.{name}": Row(None, src_index=nodes, dst_index=nodes, out_size=number(lambda call: call.x.shape[0]))
        for name in ("send_u_recv", "send_ue_recv")
    },
    "geometric.send_uv": Row(None, src_index=nodes, dst_index=nodes),
    "geometric.sample_neighbors": Row(None, row=columns, colptr=filled(column_starts), input_nodes=columns),
    **{
        f"vision.ops.{name}": Row(None, boxes=corners, boxes_num=filled(boxes_per_image))
        for name in ("roi_align", "roi_pool", "psroi_pool")
    },
    "vision.ops.distribute_fpn_proposals": Row(None, fpn_rois=corners, rois_num=filled(boxes_per_image)),
    "bernoulli": Row(None, x=probabilities),
    "multinomial": Row(None, x=positive),
    "nn.functional.rnnt_loss": Row(
        None,
        label=filled(lambda slot, call: unblank(slot, call.input.shape[-1], call.blank)),
        input_lengths=filled(lambda _, call: call.input.shape[1]),
        label_lengths=filled(lambda _, call: call.label.shape[1]),
    ),
}
