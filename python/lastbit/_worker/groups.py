"""Integers that only a task knows how to make, such as divisors, offsets or the sizes of a grid.

A task of NPUKernelBench reads its whole case file in `get_input_groups()`. Here it is shown one case instead.
"""

from __future__ import annotations

import io
import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from lastbit._call.arguments import Arguments, is_tensor
from lastbit._call.problem import native
from lastbit._native import Tensor
from lastbit._worker import files


def open_integers(call: dict[str, Any], arguments: Arguments) -> list[str]:
    """The integer tensors of a JSON case that it gives no range for."""
    tensors = (own for own in call["arguments"] if own["value"]["kind"] == "tensor")
    names = (own["name"] for own in tensors if own["value"]["value"]["range"] is None)
    return [name for name in names if "int" in arguments.kwargs[name].dtype]


def entry(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, Tensor):
        return {"name": name, "type": "tensor", "dtype": value.dtype, "shape": value.shape}
    return {"name": name, "type": "attr", "value": value}


def group_for(path: str, arguments: Arguments, seed: int) -> Sequence[Any]:
    """The positional arguments that the task makes for this call. Empty if it makes none."""
    task = files.load(path)
    if not hasattr(task, "get_input_groups") or "open(" not in Path(path).read_text(errors="replace"):
        return ()
    random.seed(seed)
    try:
        line = json.dumps({"inputs": [entry(*item) for item in arguments.kwargs.items()]})
        with mock.patch.object(task, "open", lambda *_, **__: io.StringIO(line), create=True):
            groups = files.seeded(seed, task.get_input_groups)
    except Exception:
        # The user's code does not know this call, so the reference's refusal stands.
        return ()
    return groups[0] if len(groups) == 1 else ()


def from_task(path: str, arguments: Arguments, names: list[str], order: Sequence[str], seed: int) -> dict[str, Tensor]:
    """The task's own values for those of `names` that it makes in the case's dtype and shape."""
    group = dict(zip(order, group_for(path, arguments, seed), strict=False))
    made = {name: native(group[name]).copied() for name in names if is_tensor(group.get(name))}
    drawn = arguments.kwargs
    return {name: x for name, x in made.items() if (x.dtype, x.shape) == (drawn[name].dtype, drawn[name].shape)}
