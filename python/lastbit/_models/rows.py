"""Which of the port's rows are which of the original's, where the two lay out their tokens in different ways."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

# Rows are matched by their values if there are at most this many pairs of them.
MAX_PAIRS = 1 << 26
# Distances between rows of norm 1. Below the first, rounding decides which is nearer. Below the second, two rows
# hold the same token. Below the third, two rows of the original have the same prefix.
NOISE, NEAR, EQUAL = 0.02, 0.3, 2e-3
# What it adds to a match that the rows before it, or after it, match too. A clear match of values counts about 3.
NEIGHBOUR = 0.25

# A tensor of the port and its partner in the original, each as a matrix of rows.
Level = tuple[torch.Tensor, torch.Tensor]


@dataclass(eq=False)
class Rows:
    # How many rows the port has in each of its steps, and how many the original has.
    counts: tuple[int, ...]
    total: int
    # For each of the port's rows the original's, or -1.
    source: torch.Tensor

    @functools.cached_property
    def covered(self) -> torch.Tensor:
        """For each of the original's rows, whether the port has it."""
        return torch.zeros(self.total, dtype=torch.bool).index_fill(0, self.source[self.source >= 0], True)

    @functools.cached_property
    def has_spare_rows(self) -> bool:
        return bool((self.source < 0).any())

    def taken(self, tensor: torch.Tensor, step: int, recorded: torch.Tensor) -> torch.Tensor:
        """The port's tensor in one step, from the original's. Rows that only the port has stay as `recorded`."""
        source = self.source.split(list(self.counts))[step].to(tensor.device)
        rows = tensor.reshape(self.total, -1).index_select(0, source.clamp(min=0))
        if self.has_spare_rows:
            rows = torch.where(source[:, None] >= 0, rows, recorded.reshape(rows.shape).to(rows))
        return rows.reshape(recorded.shape)

    def placed(self, steps: Sequence[torch.Tensor], others: torch.Tensor) -> torch.Tensor:
        """The original's tensor, from the port's in each step. Rows that the port lacks come from `others`."""
        rows = torch.cat([x.reshape(count, -1) for x, count in zip(steps, self.counts, strict=True)])
        source, others = self.source.to(rows.device), others.to(rows)
        rows, source = (rows[source >= 0], source[source >= 0]) if self.has_spare_rows else (rows, source)
        return others.reshape(self.total, -1).index_copy(0, source, rows).reshape(others.shape)


def directions(rows: torch.Tensor) -> torch.Tensor:
    """A wrong scale must not keep two rows from matching."""
    return F.normalize(rows.float().nan_to_num(0, 0, 0), dim=1, eps=1e-30)


def assignment(cost: torch.Tensor) -> torch.Tensor:
    """A column for each row, or -1 once none is left. The cheapest pairs go first."""
    source = torch.full((len(cost),), -1)
    rows, columns = torch.arange(cost.shape[0]), torch.arange(cost.shape[1])
    while len(rows) and len(columns):
        left = cost[rows][:, columns]
        best = left.argmin(1)
        is_mutual = left.argmin(0)[best] == torch.arange(len(rows))
        source[rows[is_mutual]] = columns[best[is_mutual]]
        rows, columns = rows[~is_mutual], columns[~torch.isin(columns, source)]
    return source


def in_sequences(source: torch.Tensor, kinds: torch.Tensor) -> torch.Tensor:
    """Sequences that begin alike have rows that no value tells apart. Gives each to the sequence that goes on from it.

    `kinds` is equal for such rows of the original."""
    order, kind = source.tolist(), kinds.tolist()
    holders: dict[int, list[int]] = {}
    for row, column in enumerate(order):
        if column >= 0:
            holders.setdefault(kind[column], []).append(row)
    for rows in holders.values():
        for row, column in zip(rows, sorted(order[row] for row in rows), strict=True):
            order[row] = column
    holder = {column: row for row, column in enumerate(order)}
    for row in reversed(range(len(order) - 1)):
        own, wanted = order[row], order[row + 1] - 1
        if min(own, wanted) >= 0 and kind[own] == kind[wanted] and (other := holder.get(wanted, row)) < row:
            order[row], order[other], holder[wanted], holder[own] = wanted, own, row, other
    return torch.tensor(order)


def matched(counts: tuple[int, ...], levels: Sequence[Level], is_token: torch.Tensor) -> Rows | None:
    """None unless most rows of the first level match. Deeper levels tell equal tokens apart by their context.

    `is_token` is False for the original's padding."""
    (ours, theirs), tokens = map(directions, levels[0]), is_token.nonzero()[:, 0]
    if len(ours) == len(theirs) and len(counts) == 1 and bool(((ours - theirs).norm(dim=1) < NEAR)[tokens].all()):
        return Rows(counts, len(theirs), torch.arange(len(ours)).masked_fill(~is_token, -1))
    if not 0 < len(ours) * len(tokens) <= MAX_PAIRS:
        return None
    is_near = torch.cdist(ours, theirs[tokens]) < NEAR
    cost, is_twin = torch.zeros(is_near.shape), torch.ones(len(tokens), len(tokens), dtype=torch.bool)
    for own, other in ((directions(a), directions(b)[tokens]) for a, b in levels):
        cost += (torch.cdist(own, other) + NOISE).log() / len(levels)
        is_twin &= torch.cdist(other, other) < EQUAL
    cost[1:, 1:] -= NEIGHBOUR * is_near[:-1, :-1]
    cost[:-1, :-1] -= NEIGHBOUR * is_near[1:, 1:]
    source = in_sequences(assignment(cost - 10 * is_near), is_twin.fill_diagonal_(True).byte().argmax(1))
    (rows,) = (source >= 0).nonzero(as_tuple=True)
    # Several calls are steps of one only if they share its rows between them.
    if 2 * int(is_near[rows, source[rows]].sum()) <= (len(ours) if len(counts) > 1 else len(rows)):
        return None
    return Rows(counts, len(theirs), torch.where(source >= 0, tokens[source], -1))
