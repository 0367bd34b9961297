"""The table from Paddle's functions to their references, by topic. Names lack the leading `paddle.`."""

from __future__ import annotations

import functools

from lastbit._paddle import api
from lastbit._paddle.row import Function, Row
from lastbit._paddle.table import (
    activations,
    arithmetic,
    creation,
    graphs,
    indexing,
    layers,
    linalg,
    losses,
    movement,
    ordering,
    reductions,
    regions,
    resizing,
    unreferenced,
    windows,
)

TOPICS = (
    *(arithmetic, reductions, linalg, activations, layers, losses),
    *(windows, resizing, ordering, indexing, movement, creation, regions, graphs, unreferenced),
)
ROWS: dict[str, Row] = {name: row for topic in TOPICS for name, row in topic.ROWS.items()}


@functools.cache
def by_function() -> dict[Function | None, Row]:
    return {function: row for name, row in ROWS.items() if (function := api.find(f"paddle.{name}"))}


def row_of(name: str) -> Row | None:
    """A row also serves the other names of its function, such as the method, and its in-place form."""
    row = ROWS.get(name.removeprefix("paddle.")) or by_function().get(api.find(name))
    return row_of(name[:-1]) if row is None and name.endswith("_") and not name.endswith("__") else row
