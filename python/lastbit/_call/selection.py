"""The options `outputs` and `upstream`: which results are judged, and which gradients flow into them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from lastbit import _adapters
from lastbit._call.arguments import is_tensor, leaves
from lastbit._call.signature import Signature
from lastbit._native import Tensor

# Places in what the reference returns, and names of outputs.
Outputs = int | str | Sequence[int | str] | None


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")


def entries_of(outputs: Outputs) -> list[int | str]:
    entries: list[Any] = list(outputs) if isinstance(outputs, (tuple, list, range, set, frozenset)) else [outputs]
    if not entries:
        raise ValueError("outputs is empty, so there is nothing to judge; leave it out to judge all results")
    for entry in entries:
        if isinstance(entry, bool) or not isinstance(entry, (Integral, str)):
            raise TypeError(f"outputs takes indices and names of results, not {entry!r}")
    return [entry if isinstance(entry, str) else int(entry) for entry in entries]


def at_index(returned: Sequence[str], index: int) -> list[str]:
    """An item of a returned tuple may hold several tensors, or none."""
    places = [re.fullmatch(r"output_(\d+)(_.*)?", name) for name in returned]
    numbers = [int(place[1]) for place in places if place] if all(places) else list(range(len(returned)))
    wanted = index if index >= 0 else max(numbers, default=0) + 1 + index
    found = [name for name, number in zip(returned, numbers, strict=True) if number == wanted]
    if not found:
        raise ValueError(f"outputs has the index {index}, but the reference returns {listed(returned) or 'nothing'}")
    return found


def chosen_names(signature: Signature, outputs: Outputs) -> list[str]:
    returned = signature.returned or ()
    return [name for x in entries_of(outputs) for name in ([x] if isinstance(x, str) else at_index(returned, x))]


def with_outputs(signature: Signature, outputs: Outputs, is_lenient: bool) -> Signature:
    """`is_lenient` passes over a name that this call lacks, as a hunt's calls may."""
    names, gradients = signature.output_names(), signature.gradient_names()
    judged = set(names)
    if outputs is not None:
        chosen = chosen_names(signature, outputs)
        unknown = [name for name in chosen if name not in judged]
        if unknown and not (is_lenient and len(unknown) < len(chosen)):
            advice = "; gradients need grad" if unknown[0].startswith("grad_") and not gradients else ""
            raise ValueError(f"outputs names {unknown[0]!r}, but the results are {listed(names)}{advice}")
        judged = {*chosen, *(() if set(chosen) & set(gradients) else gradients)}
    if signature.has_own_upstream:
        judged -= set(gradients[len(gradients) // 2 :]).difference(() if outputs is None else chosen)
    return replace(signature, unjudged=frozenset(names) - judged)


def given_upstream(upstream: Any, results: Sequence[str], chosen: Sequence[str]) -> dict[str, Tensor]:
    """By the result's name. It has the structure of the results, or an item for each, or for each chosen one."""
    given = dict(leaves(upstream, "output"))
    for value in given.values():
        if value is not None and not is_tensor(value):
            raise TypeError(f"upstream takes a tensor or None for each result, not a {type(value).__name__}")
    tensors = {name: value for name, value in given.items() if value is not None}
    if not tensors:
        raise ValueError("upstream has no tensor, so there is nothing to differentiate")
    if not tensors.keys() <= set(results) <= given.keys():
        names = next((names for names in (results, chosen) if len(names) == len(given)), None)
        if names is None or (isinstance(upstream, dict) and not tensors.keys() <= set(results)):
            raise ValueError(
                f"upstream needs a tensor or None for each of the results {listed(results)}, but has {listed([*given])}"
            )
        names = list(given) if isinstance(upstream, dict) else names
        tensors = {name: value for name, value in zip(names, given.values(), strict=True) if value is not None}
    return {name: _adapters.to_native(value).parts().copied() for name, value in tensors.items()}


def in_places_of(returned: Sequence[tuple[str, Any]], names: Sequence[str], chosen: Sequence[str]) -> list[Any]:
    """A function's result for each of the reference's `names`, or None, where only the `chosen` ones need be there."""
    own, values = dict(returned), [value for _, value in returned]
    if "output" in own and "output" not in names and "output_0" in chosen:
        own = {"output_0": own["output"]}
    if not set(chosen) <= own.keys():
        own = dict(zip(chosen if len(values) == len(chosen) else names, values, strict=False))
    return [own.get(name) for name in names]
