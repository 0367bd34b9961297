"""Optimizer steps, which give their new state instead of changing it."""

import torch
from torch import Tensor

from .common import Case, draw, family, tiled_sum

CASES: list[Case] = []


def stored(*values: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.bfloat16() for x in values)


def adam_reference(p, g, m, v):
    m, v = 0.9 * m + 0.1 * g, 0.95 * v.abs() + 0.05 * g * g
    return p * (1 - 1e-3 * 0.1) - 1e-3 * (m / (1 - 0.9**20)) / ((v / (1 - 0.95**20)).sqrt() + 1e-8), m, v


def adam_kernel(flaw, p, g, m, v):
    p, g, m, v = p.float(), g.float(), m.float(), v.float().abs()
    m, v = torch.lerp(m, g, 0.1), torch.lerp(v, g * g, 0.05)
    t = 21 if flaw == "step" else 20
    root = (v / (1 - 0.95**t) + 1e-8).sqrt() if flaw == "eps" else v.sqrt() / (1 - 0.95**t) ** 0.5 + 1e-8
    return stored(p - (0 if flaw == "decay" else 1e-4) * p - 1e-3 / (1 - 0.9**t) * m / root, m, v)


def adam_inputs():
    shape = (256, 512)
    return draw(*shape, std=0.02), draw(*shape, std=0.01), draw(*shape, std=0.003), draw(*shape, std=2e-5, mean=1e-4)


CASES += family(
    "adamw",
    adam_kernel,
    adam_reference,
    adam_inputs,
    step="The bias corrections use step 21 instead of step 20.",
    eps="The epsilon of 1e-8 is added under the square root instead of after it.",
    decay="The weight decay, 1e-4 of the parameter each step, is left out.",
)


def momentum_reference(p, g, buffer):
    g = g + 5e-4 * p
    buffer = 0.9 * buffer + g
    return p - 0.1 * (g + 0.9 * buffer), buffer


def momentum_kernel(flaw, p, g, buffer):
    decayed = g.float() + 5e-4 * p.float()
    buffer = 0.9 * buffer.float() + (g if flaw else decayed)
    return stored(p.float() - 0.1 * decayed - 0.09 * buffer, buffer)


CASES += family(
    "nesterov",
    momentum_kernel,
    momentum_reference,
    lambda: (draw(300, 300, std=0.05), draw(300, 300, std=0.01), draw(300, 300, std=0.02)),
    buffer="The weight decay of 5e-4 does not enter the momentum buffer.",
)


def clip_reference(w, b):
    scale = (1 / ((w.square().sum() + b.square().sum()).sqrt() + 1e-6)).clamp(max=1)
    return w * scale, b * scale


def clip_kernel(flaw, w, b):
    squares = tiled_sum(w.float().flatten() ** 2, 65536) + (0 if flaw else (b.float() ** 2).sum())
    scale = (1 / (squares.sqrt() + 1e-6)).clamp(max=1)
    return stored(w.float() * scale, b.float() * scale)


CASES += family(
    "clip_by_norm",
    clip_kernel,
    clip_reference,
    lambda: (draw(512, 1024, std=0.01), draw(512, std=0.01)),
    missed="The 512 bias gradients are left out of the global norm.",
)


def factored_reference(g, rows, columns):
    squares = g * g + 1e-30
    rows, columns = 0.8 * rows.abs() + 0.2 * squares.mean(1), 0.8 * columns.abs() + 0.2 * squares.mean(0)
    update = g * (rows / rows.mean()).rsqrt()[:, None] * columns.rsqrt()
    return update / update.square().mean().sqrt().clamp(min=1), rows, columns


def factored_kernel(flaw, g, rows, columns):
    g = g.float()
    squares = g * g + 1e-30
    rows, columns = rows.float().abs().lerp(squares.mean(1), 0.2), columns.float().abs().lerp(squares.mean(0), 0.2)
    update = g * columns.rsqrt() * (rows.rsqrt() * rows.mean().sqrt())[:, None]
    return stored(update / (update.norm() / g.numel() ** 0.5).clamp(min=1), rows, columns)


CASES += family(
    "adafactor",
    factored_kernel,
    factored_reference,
    lambda: (draw(192, 320, std=0.01), draw(192, std=1e-5, mean=1e-4), draw(320, std=1e-5, mean=1e-4)),
)
