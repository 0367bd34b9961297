"""Finds the PyTorch modules and trainable tensors that a function can reach, without calling it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from lastbit._adapters import framework_of
from lastbit._call.modules import ATOMS, TURN, is_module, torch_weights

# Their code may wrap a user's function, but their globals and classes hold no user's weights.
LIBRARIES = sys.stdlib_module_names | {
    "lastbit",
    "torch",
    "triton",
    "numpy",
    "jax",
    "paddle",
    "transformers",
    "_pytest",
}
# The search ends after this many values, and looks at no more items of one container.
MAX_VALUES = 50_000
MAX_ITEMS = 4096
MODULE_TABLES = frozenset({"_parameters", "_buffers", "_modules"})


@dataclass(frozen=True, eq=False)
class Weight:
    """A module's parameter or buffer, or a tensor that requires a gradient."""

    tensor: Any
    # Its name in the outermost module that holds it. For a bare tensor, the name of its variable.
    name: str
    # That module, with the name of its variable, and the innermost one.
    root: Any = None
    root_name: str = ""
    owner: Any = None

    @property
    def key(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_buffer(self) -> bool:
        return self.owner is not None and self.key in self.owner._buffers

    def current(self) -> Any:
        """A function may put another tensor in a buffer's place."""
        return getattr(self.owner, self.key) if self.is_buffer else self.tensor


@dataclass
class Reach:
    # The outermost modules.
    modules: list[Any] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)


class Step(NamedTuple):
    name: str
    value: Any
    # The names in the code that led here. Of a Python module's many variables, only those are followed.
    mentioned: frozenset[str] = frozenset()


def plain_name(name: str) -> str:
    """Without the level that `torch.compile` adds."""
    return name.replace("_orig_mod.", "")


def is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in LIBRARIES


def names_in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in_code(constant)


def attributes_of(value: Any) -> dict[str, Any]:
    """Read without running a property or `__getattr__`."""
    found: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, TypeError):
        found |= object.__getattribute__(value, "__dict__")
    for kind in type(value).__mro__:
        for name, member in vars(kind).items() if "__slots__" in vars(kind) else ():
            with contextlib.suppress(AttributeError):
                found |= {name: member.__get__(value)} if isinstance(member, MemberDescriptorType) else {}
    return found


def steps_from_function(function: FunctionType) -> Iterator[Step]:
    code = function.__code__
    names = [] if is_library(function.__globals__.get("__name__")) else list(names_in_code(code))
    found = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        # A cell may be empty.
        with contextlib.suppress(ValueError):
            found.append((name, cell.cell_contents))
    found += zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    found += [*(function.__kwdefaults__ or {}).items(), *vars(function).items()]
    mentioned = frozenset(names)
    return (Step(name, value, mentioned) for name, value in found)


def steps_from(step: Step) -> Iterable[Step]:
    (name, value, mentioned), kind = step, type(step.value)
    found: Iterable[tuple[str, Any]]
    if kind is FunctionType:
        return steps_from_function(value)
    if kind is MethodType:
        found = [(name, value.__self__), (name, value.__func__)]
    elif issubclass(kind, functools.partial):
        found = [(name, value.func), *((f"{name}_{n}", x) for n, x in enumerate(value.args)), *value.keywords.items()]
    elif kind in (staticmethod, classmethod, property):
        found = [(name, value.fget if kind is property else value.__func__)]
    elif issubclass(kind, (dict, list, tuple)):
        items = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        first = list(itertools.islice(items, MAX_ITEMS))
        found = [(f"{name}.{key}", item) for key, item in first if type(item) not in ATOMS]
    elif issubclass(kind, ModuleType):
        variables = attributes_of(value)
        keys = () if is_library(variables.get("__name__")) else sorted(mentioned & variables.keys())
        found = [(key, variables[key]) for key in keys]
    elif issubclass(kind, type):
        found = [item for base in value.__mro__ if not is_library(base.__module__) for item in vars(base).items()]
    elif is_module(value):
        own = (item for item in vars(value).items() if item[0] not in MODULE_TABLES and item[1] is not None)
        found = [*((key, x) for key, x in own if not (isinstance(x, dict) and not x)), *value.named_children()]
        found = [*found, (name, kind)]
    elif callable(value) or kind is SimpleNamespace or not is_library(kind.__module__):
        found = [*attributes_of(value).items(), (name, kind)]
    else:
        found = []
    return (Step(str(key), item, mentioned) for key, item in found)


def weights_in(root: Any, root_name: str = "") -> Iterator[Weight]:
    for path, owner in root.named_modules():
        for key, tensor in (*owner._parameters.items(), *owner._buffers.items()):
            if tensor is not None:
                yield Weight(tensor, plain_name(f"{path}.{key}" if path else key), root, root_name, owner)


def walk(starts: Iterable[Step]) -> Iterator[Step]:
    """Through closures, globals, defaults, partials, attributes and containers."""
    waiting = deque(starts)
    seen: dict[Any, Any] = {}
    while waiting and len(seen) < MAX_VALUES:
        _, value, mentioned = step = waiting.popleft()
        key = (id(value), mentioned if issubclass(type(value), ModuleType) else None)
        if key not in seen:
            seen[key] = value
            yield step
            if framework_of(value) != "torch":
                waiting += (step for step in steps_from(step) if type(step.value) not in ATOMS)


def names_used_by(function: Any) -> set[str]:
    """The names in the user's code that a function reaches, and those of the functions that it reaches."""
    names: set[str] = set()
    with TURN.lock:
        for _, value, _ in walk([Step("", function)]):
            if type(value) is FunctionType:
                names |= {value.__name__, *(() if is_library(value.__module__) else names_in_code(value.__code__))}
    return names


def reach_of(function: Any, objects: Iterable[tuple[str, Any]] = ()) -> Reach:
    """`objects` are further starts."""
    starts = [Step("", function), *(Step(name, value) for name, value in objects)]
    modules, bare = [], []
    with TURN.lock:
        for name, value, _ in walk(starts if "torch" in sys.modules else ()):
            if framework_of(value) == "torch":
                is_weight = value.requires_grad or type(value).__name__ == "Parameter"
                bare += [Weight(value, name or "weight")] if is_weight else []
            elif is_module(value):
                modules.append((name, value))
        inner = {id(child) for _, module in modules for child in module.children()}
        reach = Reach()
        for name, module in modules:
            # The first call of a lazy module builds it, which cannot be undone.
            if id(module) not in inner and not torch_weights().is_lazy(module):
                reach.modules.append(module)
                reach.weights += weights_in(module, name)
        distinct: dict[int, Weight] = {}
        for weight in (*reach.weights, *bare):
            distinct.setdefault(id(weight.tensor), weight)
        reach.weights = [weight for weight in distinct.values() if torch_weights().is_plain(weight.tensor)]
        return reach
