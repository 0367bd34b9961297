"""Functions without a reference, which refuse a call or read out of bounds unless their values are valid."""

from __future__ import annotations

from typing import Any

import numpy as np

from lastbit._paddle.row import Row
from lastbit._paddle.table.losses import unblank
from lastbit._paddle.values import Slot, below, filled, positive, probabilities


def column_starts(slot: Slot, call: Any) -> Any:
    return np.linspace(0, call.row.size, slot.size).astype(int).reshape(slot.shape)


columns = below(lambda call: call.colptr.size - 1)

ROWS = {
    "geometric.sample_neighbors": Row(None, row=columns, colptr=filled(column_starts), input_nodes=columns),
    "bernoulli": Row(None, x=probabilities),
    "multinomial": Row(None, x=positive),
    "nn.functional.rnnt_loss": Row(
        None,
        label=filled(lambda slot, call: unblank(slot, call.input.shape[-1], call.blank)),
        input_lengths=filled(lambda _, call: call.input.shape[1]),
        label_lengths=filled(lambda _, call: call.label.shape[1]),
    ),
}
