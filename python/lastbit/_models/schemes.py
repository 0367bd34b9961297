"""A unit that fails as it is, under the user's `precision`.

A scheme's error is large, and would hide a bug in the code around a quantised product. So a projection that has no
partner is judged by itself, and the code around it is judged with the original's weights in its place.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from lastbit._adapters.torch_adapter import to_native
from lastbit._call.arguments import Arguments
from lastbit._call.judging import judged
from lastbit._call.problem import Options, Reference, on_cpu_first
from lastbit._call.runner import FirstRun
from lastbit._models.calls import Call, split
from lastbit._models.judging import Trial
from lastbit._models.sides import Model, is_within
from lastbit._models.unit import PORT, Unit
from lastbit._models.values import Stored, distance, mapped
from lastbit._models.weights import is_near_in_every_row
from lastbit._results.outcome import Outcome

# Rows are matched by this many of their columns.
COLUMNS = 256


@dataclass(frozen=True)
class Projection:
    """A module of the port that multiplies by some of the original's rows, in whatever form it keeps them."""

    calls: list[Call]
    weight: torch.Tensor
    bias: torch.Tensor

    def exactly(self, call: Call, _: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, own = (*args, *kwargs.values())[0], first(call.outputs)
        y = F.linear(x, self.weight.to(x), self.bias.to(x))
        return mapped(call.returned, lambda _, stored: y if stored is own else stored.load().to(x.device))

    def outcome(self, precision: str) -> Outcome:
        x, y = (
            torch.cat([first(getattr(call, side)).load().flatten(0, -2) for call in self.calls])
            for side in ("inputs", "outputs")
        )
        tensors = {"x": x, "weight": self.weight.to(x), "bias": self.bias.to(x)}
        arguments = Arguments((), {name: to_native(value) for name, value in tensors.items()})
        reference = Reference(lambda x, weight, bias: F.linear(x, weight, bias))
        problem = on_cpu_first(reference, arguments, Options(precision=precision, effects=False))
        outcome = judged(problem, FirstRun([to_native(y)], [], [], [], None), None, False)
        return outcome.with_fields(reason=f"{self.calls[0].path}: {outcome.reason}")


def first(tensors: dict[str, Stored]) -> Stored:
    return next(iter(tensors.values()))


def projection(port: Model, calls: list[Call], matrices: Sequence[torch.Tensor]) -> Projection | None:
    """The module's results for zeros and for the rows of an identity give its bias and its weight."""
    call = calls[0]
    width = first(call.inputs).shape[-1]
    rows = torch.cat([x for x in matrices if x.shape[1] == width])
    x = F.pad(torch.eye(width), (0, 0, 0, 1)).to(first(call.inputs).device, first(call.inputs).dtype)
    args, kwargs = split(mapped(call.arguments, lambda *_: x), call.positional)
    with torch.no_grad(), port.handled_by(None), port.kept([call.path]):
        result = port.runs[call.path](*args, **kwargs)
    y = (result if isinstance(result, torch.Tensor) else result[0]).float().cpu()
    own, some = (y[:-1] - y[-1]).T, slice(None, None, width // COLUMNS + 1)
    weight = rows[torch.cdist(own[:, some], rows[:, some].float()).argmin(1)]
    is_product = distance(F.linear(first(call.inputs).load().float(), own, y[-1]), first(call.outputs).load()) < 0.5
    return Projection(calls, weight, y[-1]) if is_product and is_near_in_every_row(own, weight) else None


def projections(unit: Unit) -> Iterator[Projection]:
    port, matrices = unit.sides[PORT], [x.value for x in unit.weights.values() if x.value.ndim == 2]
    inner = [call for call in unit.calls[PORT] if call not in unit.pair.port.steps and not call.children]
    for path in dict.fromkeys(call.path for call in inner if len(call.inputs) == 1 and call.outputs):
        # It may refuse such an input, or be no product.
        with contextlib.suppress(Exception):
            calls = [call for call in inner if call.path == path]
            if isinstance(port, Model) and (found := projection(port, calls, matrices)) is not None:
                yield found


def is_quantised(unit: Unit) -> bool:
    """Whether it has a quantising library's weight. Then a verdict without the scheme would only cost time."""
    return any(is_within(name, unit.pair.port.path) for name in unit.sides[PORT].quantised & {*unit.candidates})


def with_precision(
    unit: Unit, grad: bool, precision: str, plain: tuple[Trial, Outcome] | None
) -> tuple[Trial, Outcome]:
    """`plain` is its verdict without the scheme, if it has one."""
    grad, products = grad and unit.can_run, list(projections(unit)) if unit.can_run else []
    edits: dict[tuple[str, int], Callable[..., Any]] = {}
    for product in products:
        places = (item for item in unit.inner[PORT].items() if item[1] in product.calls)
        edits |= {place: functools.partial(product.exactly, call) for place, call in places}
    if products:
        plain = (around := Trial(unit, grad, edits=edits)), around.replayed()
        if plain[1].passes:
            outcomes = sorted((x.outcome(precision) for x in products), key=lambda x: (x.passes, x.verdict == "sound"))
            return around, outcomes[0]
    trial = Trial(unit, grad, precision=precision)
    outcome = trial.replayed() if unit.can_run else trial.recorded()
    if plain is None:
        return trial, coarse(unit, outcome)
    # Without a sign of quantisation, only a format may excuse it, or a scheme if it is one product.
    matrices = [x for x in unit.weights.values() if x.value.ndim > 1]
    has_sign = not products and (len(matrices) == 1 or not all(x.is_shared or x.is_joined for x in matrices))
    if has_sign or "quantisation" in plain[1].kinds() or (outcome.passes and outcome.row != "quantised"):
        return trial, coarse(unit, outcome)
    return plain


def coarse(unit: Unit, outcome: Outcome) -> Outcome:
    if outcome.row == "quantised" and sum(x.value.ndim > 1 for x in unit.weights.values()) != 1:
        return outcome.with_finding("coarse", "it was judged as a whole under the scheme, whose error may hide a bug")
    return outcome
