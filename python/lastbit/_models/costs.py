"""What each module's quantisation costs in the model's result, which is not the order of their own errors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lastbit._call.arguments import Arguments
from lastbit._models.calls import RETURNED, named, split
from lastbit._models.following import Pair
from lastbit._models.search import Entry
from lastbit._models.sides import Model
from lastbit._models.values import Stored, distance, found, mapped


def spoilt(value: Any, prefix: str, pairs: Iterator[tuple[str, Stored, Stored]]) -> Any:
    errors = {name: a.load().float() - b.load().float() for name, a, b in pairs if b.is_float and b.is_activation}

    def plus_error(name: str, y: torch.Tensor) -> torch.Tensor:
        fits = name in errors and errors[name].shape == y.shape
        return (y + errors[name].to(y.device)).to(y.dtype) if fits else y

    return mapped(value, plus_error, prefix, states=False)


def result_with(original: Model, arguments: Arguments, pair: Pair | None) -> torch.Tensor | None:
    """The original's first result, if one of its calls has the error that the port's has."""
    counts: Counter[str] = Counter()
    # Its error is in its results, and in what it hands to the modules inside it.
    handed = {(x.original.path, x.original.nth): x for x in pair.children} if pair else {}

    def handle(path: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        place = path, counts[path]
        counts[path] += 1
        if place in handed:
            given = spoilt(named(original.names[path], args, kwargs), "", handed[place].given())
            args, kwargs = split(given, len(args))
        result = run(*args, **kwargs)
        is_own = pair is not None and place == (pair.original.path, pair.original.nth)
        return spoilt(result, RETURNED, pair.results()) if pair and is_own else result

    with original.kept(), original.handled_by(handle), torch.no_grad():
        results = found(original.modules[""](*arguments.args, **arguments.kwargs))
    return next((y.cpu() for y in results.values() if y.is_floating_point()), None)


def of(entries: Sequence[Entry], original: Model, arguments: Callable[[], Arguments]) -> dict[Pair, float]:
    """One run of the original for each module that a scheme excuses, or whose weights differ."""
    pairs = [
        entry.pair
        for entry in entries
        if entry.own and (entry.outcome.row == "quantised" or "weights" in entry.outcome.kinds())
    ]
    if not pairs or (usual := result_with(original, arguments(), None)) is None:
        return {}
    results = ((pair, result_with(original, arguments(), pair)) for pair in pairs)
    return {pair: distance(result, usual) for pair, result in results if result is not None}
