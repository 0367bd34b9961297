"""Prints docs/ops.md from the lowering's table."""

import textwrap

from lastbit._lowering.table import RULES

PAGE = """\
# Operators that lower

<!-- Generated: python scripts/list_ops.py > docs/ops.md -->

A PyTorch reference gets a formula if each ATen operator that it calls is a view, has a rule below, or has a
decomposition in PyTorch that ends in those. Decompositions cover most activations, losses and their backward
passes. In-place and `out=` variants go with their operator. Anything else is judged on the
[sampled basis](method.md#without-a-formula), and the result names the operator that stood in the way.

## Operators that take functions

In a reference these run as plain operators, without the compiler, so they have gradients on every device. In a
kernel they run as PyTorch runs them.

| Operator | In the formula |
|---|---|
| `flex_attention` | `score_mod`, `mask_mod`, the tensors that they capture, `scale`, grouped heads, the logsumexp |
| `cond` | Both branches, if the predicate depends on a float input |
| `scan`, `associative_scan`, `map` | Every step |
| `while_loop` | Every step, if the number of steps depends on no float input |

- As in PyTorch, a block mask's list of blocks counts only under `torch.compile`. Otherwise `mask_mod` alone does.
- Where a formula has both branches of a `cond`, each must run on the given inputs and change none of them, and
  their results must have equal shapes. A predicate from integers, or from an input of one element, picks its branch
  instead, and those inputs keep their values.
- Any other higher-order operator is judged on the sampled basis.
"""

TOPICS = {
    "pointwise": "Pointwise functions, casts and new tensors",
    "reductions": "Reductions, scans, sorting and matrix products",
    "layers": "Normalisation, attention and losses",
    "cells": "Fused recurrent cells",
    "windows": "Convolution, pooling and interpolation",
    "indexing": "Indexing and data movement",
    "bits": "Bits, exponents, searches and narrow formats",
    "quantised": "Products of quantised matrices",
    "special": "Special functions",
    "linalg": "Solves and factorizations",
}


def page() -> str:
    sections = [PAGE]
    for module, title in TOPICS.items():
        names = sorted(f"`{name}`" for name, rule in RULES.items() if rule.__module__.endswith(module))
        sections.append(f"## {title}\n\n{textwrap.fill(', '.join(names), 116, break_long_words=False)}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(page(), end="")
