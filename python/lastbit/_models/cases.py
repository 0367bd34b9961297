"""A fault as a case for `lastbit judge`, which needs neither model.

The original's code is written out as the ATen calls that it makes, and its weights are inputs.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from lastbit._call.signature import Role
from lastbit._models.judging import Run, Trial
from lastbit._models.values import distance, viewed

# How many of a model's faults are kept as cases.
MOST_CASES = 10

SOURCE = '''"""The original's calls, as traced."""

from math import inf, nan  # noqa: F401
from pathlib import Path

import torch
from torch import device  # noqa: F401


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        vars(self).update(torch.load(Path(__file__).with_name("constants.pt"), weights_only=True))

{forward}
'''


@dataclass(frozen=True)
class Case:
    source: str
    constants: dict[str, torch.Tensor]
    inputs: dict[str, torch.Tensor]
    outputs: dict[str, torch.Tensor]
    flags: tuple[str, ...] = ()

    def files(self) -> dict[str, bytes]:
        script = f'#!/bin/sh\ncd "$(dirname "$0")" && lastbit {" ".join(self.command(Path()))}\n'
        files = {"original.py": self.source.encode(), "replay.sh": script.encode()}
        for name, tensors in (("constants", self.constants), ("inputs", self.inputs), ("port", self.outputs)):
            torch.save(tensors, content := io.BytesIO())
            files[f"{name}.pt"] = content.getvalue()
        return files

    def command(self, folder: Path) -> list[str]:
        """The arguments of the command that replays it."""
        files = {"--reference": "original.py", "--inputs": "inputs.pt", "--output": "port.pt"}
        return ["judge", *(part for flag, name in files.items() for part in (flag, str(folder / name))), *self.flags]


def traced(function: Callable[..., Iterable[Any]], inputs: dict[str, torch.Tensor]) -> tuple[str, dict[str, Any]]:
    """The source of a `Model` that makes the function's calls, and the tensors that it captures."""
    with torch.no_grad():
        module = make_fx(lambda *x: tuple(function(*x)), _error_on_data_dependent_ops=False)(
            *(x.clone() for x in inputs.values())
        )
    graph = module.graph
    graph.set_codegen(torch.fx.graph.CodeGen())
    for node, name in zip((node for node in graph.nodes if node.op == "placeholder"), inputs, strict=True):
        node.target = name
    constants = {
        node.target: getattr(module, node.target).detach().clone() for node in graph.nodes if node.op == "get_attr"
    }
    lines = graph.python_code("self").src.strip().splitlines()
    return SOURCE.format(forward="\n".join(f"    {line.partition(';  ')[0]}".rstrip() for line in lines)), constants


def plainest(trial: Trial) -> Run:
    """The run that shows the fault best: the one whose error is the most roundings of its dtype."""
    assert trial.logged is not None

    def roundings(run: Run) -> float:
        with contextlib.suppress(Exception):
            pairs = [(viewed(a), viewed(b)) for a, b in zip(run[1], trial.original(run[0]), strict=False)]
            sizes = (
                distance(a, b) / torch.finfo(a.dtype if a.is_floating_point() else torch.float32).eps for a, b in pairs
            )
            return max(sizes)
        return 0.0

    runs = trial.logged.runs
    return runs[0] if roundings(runs[0]) > 16 else max(runs, key=roundings)


def case_of(trial: Trial, backward: bool) -> Case | None:
    """None where the original cannot be traced."""
    if trial.logged is None:
        return None
    try:
        (given, results), names, signature = plainest(trial), list(trial.unit.inputs), trial.problem.signature
        inputs = {name: viewed(x) for name, x in zip(names, given, strict=False)}
        source, constants = traced(lambda *x: trial.reference(**dict(zip(names, x, strict=True))).values(), inputs)
    except Exception:
        return None
    count = len(trial.unit.outputs)
    outputs = {f"output_{nth}": viewed(y) for nth, y in enumerate(results[:count])}
    flags: tuple[str, ...] = ("--no-check-dtype", "--precision", trial.precision) if trial.precision else ()
    if backward:
        places, leaves = signature.places(Role.UPSTREAM), signature.leaves or ()
        inputs |= {signature.slots[place].name: viewed(given[place]) for place in places}
        outputs |= {f"grad_{names[leaf]}": viewed(y) for leaf, y in zip(leaves, results[count:], strict=False)}
        flags += ("--grad",)
    return Case(source, constants, inputs, outputs, flags)
