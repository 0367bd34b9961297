"""Rules for the fused LSTM and GRU cells that accelerators run in place of their gates.

The workspace is the forward pass's note to the backward pass, so only these rules give it a meaning.
"""

from __future__ import annotations

from typing import Any

from lastbit._lowering.pointwise import sigmoid
from lastbit._lowering.table import rule
from lastbit._native import Builder, Term


def gates_of(x: Term, count: int) -> list[Term]:
    width = x.shape[1] // count
    return [x.slice(1, nth * width, 1, width) for nth in range(count)]


def biased(x: Term, bias: Term | None) -> Term:
    return x if bias is None else x + bias


@rule("_thnn_fused_lstm_cell")
def lstm_cell(
    f: Builder, x: Term, hidden_gates: Term, cx: Term, input_bias: Term | None, hidden_bias: Term | None, **_: Any
) -> list[Term]:
    admit, keep, new, show = gates_of(biased(x, input_bias) + biased(hidden_gates, hidden_bias), 4)
    admit, keep, new, show = sigmoid(f, admit), sigmoid(f, keep), f.map("tanh", new), sigmoid(f, show)
    cell = keep * cx + admit * new
    return [show * f.map("tanh", cell), cell, f.concat([admit, keep, new, show], 1)]


@rule("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(
    f: Builder, x: Term | None, grad_cy: Term | None, cx: Term, cy: Term, workspace: Term, **_: Any
) -> list[Term]:
    admit, keep, new, show = gates_of(workspace, 4)
    hidden, squashed = f.constant(0, cy.shape, False) if x is None else x, f.map("tanh", cy)
    cell = biased(hidden * show * (1 - squashed * squashed), grad_cy)
    parts = [
        cell * new * admit * (1 - admit),
        cell * cx * keep * (1 - keep),
        cell * admit * (1 - new * new),
        hidden * squashed * show * (1 - show),
    ]
    gates = f.concat(parts, 1)
    return [gates, cell * keep, gates.reduce("sum", [0])]


@rule("_thnn_fused_gru_cell")
def gru_cell(
    f: Builder, x: Term, hidden_gates: Term, hx: Term, input_bias: Term | None, hidden_bias: Term | None, **_: Any
) -> list[Term]:
    given, recalled = gates_of(biased(x, input_bias), 3), gates_of(biased(hidden_gates, hidden_bias), 3)
    reset, keep = sigmoid(f, given[0] + recalled[0]), sigmoid(f, given[1] + recalled[1])
    new = f.map("tanh", given[2] + reset * recalled[2])
    return [new + keep * (hx - new), f.concat([reset, keep, new, hx, recalled[2]], 1)]


@rule("_thnn_fused_gru_cell_backward")
def gru_cell_backward(f: Builder, x: Term, workspace: Term, **_: Any) -> list[Term]:
    reset, keep, new, hx, recalled = gates_of(workspace, 5)
    to_new = x * (1 - keep) * (1 - new * new)
    shared = [to_new * recalled * reset * (1 - reset), x * (hx - new) * keep * (1 - keep)]
    given, hidden = f.concat([*shared, to_new], 1), f.concat([*shared, to_new * reset], 1)
    return [given, hidden, x * keep, given.reduce("sum", [0]), hidden.reduce("sum", [0])]
