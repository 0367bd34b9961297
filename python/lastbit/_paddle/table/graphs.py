"""Messages along the edges of a graph, and paths through a beam search."""

from __future__ import annotations

from typing import Any

import torch

from lastbit._paddle.row import Row, require, under, whole
from lastbit._paddle.values import below, nonzero, number

MESSAGES: dict[str, Any] = {"add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": torch.div}


def combined(x: Any, y: Any, message_op: str) -> Any:
    """The features of each edge broadcast against each other."""
    require(x.is_floating_point() or message_op != "div", "the quotient of integers")
    rank = max(x.ndim, y.ndim, 2)
    return MESSAGES[message_op](*(z.reshape(len(z), *[1] * (rank - z.ndim), *z.shape[1:]) for z in (x, y)))


def received(messages: Any, dst_index: Any, reduce_op: str, nodes: int) -> Any:
    """A node that gets no message holds zeros."""
    require(messages.is_floating_point() or reduce_op != "mean", "the mean of integers")
    places = whole(dst_index).reshape(-1, *[1] * (messages.ndim - 1)).expand(messages.shape)
    fold = {"max": "amax", "min": "amin"}.get(reduce_op, reduce_op)
    return messages.new_zeros(nodes, *messages.shape[1:]).scatter_reduce(0, places, messages, fold, include_self=False)


def count_of(x: Any, out_size: int | None) -> int:
    return out_size if out_size is not None and out_size > 0 else len(x)


def send_u_recv(x: Any, src_index: Any, dst_index: Any, reduce_op: str, out_size: int | None) -> Any:
    return received(x[whole(src_index).flatten()], dst_index, reduce_op, count_of(x, out_size))


def send_ue_recv(
    x: Any, y: Any, src_index: Any, dst_index: Any, message_op: str, reduce_op: str, out_size: int | None
) -> Any:
    return received(combined(x[whole(src_index).flatten()], y, message_op), dst_index, reduce_op, count_of(x, out_size))


def send_uv(x: Any, y: Any, src_index: Any, dst_index: Any, message_op: str) -> Any:
    return combined(x[whole(src_index).flatten()], y[whole(dst_index).flatten()], message_op)


def gather_tree(ids: Any, parents: Any) -> Any:
    beams, steps = torch.arange(ids.shape[2]).expand(ids.shape[1:]), []
    for step in reversed(range(len(ids))):
        steps.append(ids[step].gather(1, beams))
        beams = whole(parents[step]).gather(1, beams)
    return torch.stack(steps[::-1])


def receivers(call: Any) -> int:
    given = call.out_size if isinstance(call.out_size, int) and call.out_size > 0 else call.x.shape[0]
    return int(given)


nodes = below(lambda call: call.x.shape[0])
EDGES = {"src_index": nodes, "dst_index": below(receivers), "out_size": number(lambda call: call.x.shape[0])}

ROWS = under(
    "geometric",
    {
        "send_u_recv": Row(send_u_recv, **EDGES),
        "send_ue_recv": Row(send_ue_recv, y=nonzero, **EDGES),
        "send_uv": Row(send_uv, y=nonzero, src_index=nodes, dst_index=below(lambda call: call.y.shape[0])),
    },
) | {"nn.functional.gather_tree": Row(gather_tree, parents=below(lambda call: call.ids.shape[2]))}
