"""The arguments of a call, as a list of tensors and the structure around them."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lastbit import _adapters
from lastbit._native import Tensor


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor) or _adapters.framework_of(value) is not None


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Everything inside nested tuples, lists and dicts, each with a name."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{name}_{key}")
    elif isinstance(value, (tuple, list)):
        for index, item in enumerate(value):
            yield from leaves(item, f"{name}_{index}")
    else:
        yield name, value


def replaced(value: Any, tensors: Iterator[Any]) -> Any:
    """The same structure with the next of `tensors` in place of each tensor."""
    if isinstance(value, Mapping):
        return {key: replaced(item, tensors) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [replaced(item, tensors) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return next(tensors) if is_tensor(value) else value


def outputs_of(result: Any) -> list[tuple[str, Any]]:
    """The tensors and numbers that a function returned."""
    found = [(name, value) for name, value in leaves(result, "output") if value is not None]
    for name, value in found:
        if not is_tensor(value) and not isinstance(value, (int, float, np.generic)):
            raise TypeError(f"{name} is a {type(value).__name__}, not a tensor")
    return found


def positional_names(function: Callable[..., Any]) -> list[str]:
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return []


@dataclass(frozen=True)
class Arguments:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @classmethod
    def of(cls, inputs: Any, kwargs: Mapping[str, Any] | None) -> Arguments:
        if isinstance(inputs, Mapping):
            return cls((), {**inputs, **(kwargs or {})})
        return cls(tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,), kwargs or {})

    def tensors(self, names: Sequence[str] = ()) -> list[tuple[str, Any]]:
        """Each tensor with its name; `names` are those of the positional arguments."""
        named = [(names[nth] if nth < len(names) else f"input_{nth}", value) for nth, value in enumerate(self.args)]
        return [
            leaf for name, value in (*named, *self.kwargs.items()) for leaf in leaves(value, name) if is_tensor(leaf[1])
        ]

    def with_tensors(self, tensors: Sequence[Any]) -> Arguments:
        return Arguments(*replaced((self.args, self.kwargs), iter(tensors)))
