"""The arguments and results of a call, as a list of tensors and the structure around them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import re
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from lastbit import _adapters
from lastbit._call.modules import is_object
from lastbit._native import Tensor

# The keys, indices and attributes that lead to a value.
Path = tuple[str, ...]


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor) or _adapters.framework_of(value) is not None


def is_cache(value: object) -> bool:
    """Whether it is one of Hugging Face's caches, or a layer of one."""
    return any(kind.__module__ == "transformers.cache_utils" for kind in type(value).__mro__)


def is_record(value: object) -> bool:
    return isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def parts(value: Any, inside: tuple[Any, ...]) -> list[tuple[Any, Any]] | None:
    """A container's keys and items. None for anything else, and for a link back to what it is `inside` of."""
    if is_tensor(value) or any(value is outer for outer in inside):
        return None
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if not (is_record(value) or is_cache(value)) or callable(value):
        return None
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    names = dict.fromkeys([*fields, *getattr(value, "__dict__", ())])
    return [(name, getattr(value, name)) for name in names if hasattr(value, name)]


def walk(value: Any, path: Path, inside: tuple[Any, ...] = ()) -> Iterator[tuple[Path, Any, tuple[Any, ...]]]:
    """Everything inside nested containers, with its path and the containers that it lies in."""
    found = parts(value, inside)
    if found is None:
        yield path, value, inside
    for key, item in found or ():
        yield from walk(item, (*path, str(key)), (*inside, value))


def name_of(path: Path) -> str:
    return "_".join(path)


def is_named(path: Path, name: str) -> bool:
    """Whether a user's name, such as `batch.x` or `layers[0]`, means the value at a path or what holds it."""

    def plain(text: str) -> str:
        return re.sub(r"[.\[]", "_", re.sub(r"[\]'\"]", "", text))

    return any(plain(name) == plain(name_of(path[:length])) for length in range(1, len(path) + 1))


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    return ((name_of(path), item) for path, item, _ in walk(value, (name,)))


def needs_a_copy(record: Any) -> bool:
    """A record that holds tensors does, and a cache, which a call fills. A configuration stays itself."""
    return is_cache(record) or any(
        is_tensor(item) or any(map(is_cache, inside)) for _, item, inside in walk(record, ())
    )


def replaced(value: Any, tensors: Iterator[Any], inside: tuple[Any, ...] = ()) -> Any:
    """A copy of the structure, with the next of `tensors` in place of each tensor."""
    found = parts(value, inside)
    if found is None:
        return next(tensors) if is_tensor(value) else value
    items = {key: replaced(item, tensors, (*inside, value)) for key, item in found}
    if isinstance(value, (tuple, list)):
        return type(value)(*items.values()) if hasattr(value, "_fields") else type(value)(list(items.values()))
    if isinstance(value, Mapping):
        # Copying another kind of mapping may share its contents with the caller's.
        if not isinstance(value, (dict, UserDict)):
            return items
        mapping: MutableMapping[Any, Any] = copy.copy(value)
        for key, item in items.items():
            mapping[key] = item
        return mapping
    if not needs_a_copy(value):
        return value
    record = copy.copy(value)
    for name, item in items.items():
        object.__setattr__(record, name, item)
    return record


def outputs_of(result: Any, is_lenient: bool = False) -> list[tuple[str, Any]]:
    """The tensors and numbers that a function returned. A record's text and a cache's numbers are settings."""
    found = []
    for path, value, inside in walk(result, ("output",)):
        is_number = isinstance(value, (int, float, complex, np.generic))
        if is_tensor(value) or (is_number and not any(map(is_cache, inside))):
            found.append((name_of(path), value))
        elif value is not None and not is_lenient and not any(is_record(outer) or is_cache(outer) for outer in inside):
            raise TypeError(f"{name_of(path)} is a {type(value).__name__}, not a tensor")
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
        return cls(tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,), dict(kwargs or {}))

    def values(self, names: Sequence[str]) -> Iterator[tuple[Path, Any]]:
        named = [(names[nth] if nth < len(names) else f"input_{nth}", value) for nth, value in enumerate(self.args)]
        return (leaf[:2] for name, value in (*named, *self.kwargs.items()) for leaf in walk(value, (name,)))

    def tensors(self, names: Sequence[str] = ()) -> list[tuple[Path, Any]]:
        """Each tensor with its path; `names` are those of the positional arguments."""
        return [(path, value) for path, value in self.values(names) if is_tensor(value)]

    def objects(self, names: Sequence[str] = ()) -> list[tuple[str, Any]]:
        """The modules and other objects among them, by name."""
        return [(name_of(path), value) for path, value in self.values(names) if is_object(value)]

    def with_tensors(self, tensors: Sequence[Any]) -> Arguments:
        return Arguments(*replaced((self.args, self.kwargs), iter(tensors)))
