"""Runs users' code without leaving a trace in their PyTorch modules and other objects."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from lastbit._adapters import framework_of

CONTAINERS = (dict, OrderedDict, list, set)
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
# A module that may have nothing to do with the call gets no copy of a parameter with more elements.
MAX_COPIED = 1 << 16


class Turn:
    """Only one thread at a time runs users' code: a module holds other weights while it runs."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def after_fork(self) -> None:
        # The thread that held the lock may not exist in the child.
        self.lock = threading.RLock()


TURN = Turn()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=TURN.after_fork)


def torch_weights() -> Any:
    return importlib.import_module("lastbit._adapters.torch_weights")


def is_module(function: object) -> bool:
    return any(
        (kind.__module__, kind.__name__) == ("torch.nn.modules.module", "Module") for kind in type(function).__mro__
    )


def state_of(function: Any) -> dict[str, Any]:
    """A PyTorch module's parameters and buffers; nothing for any other function."""
    with TURN.lock:
        return dict((*function.named_parameters(), *function.named_buffers())) if is_module(function) else {}


def is_object(value: Any) -> bool:
    """Whether it is an instance of a class, with attributes of its own."""
    is_code = inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value)
    return not is_code and framework_of(value) is None and type(getattr(value, "__dict__", None)) is dict


def items_of(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def contents_of(owner: Any) -> list[Any]:
    """An object's attributes, with the items of each container in its place. Numbers and text are left out."""
    groups = (items_of(own) if type(own) in (*CONTAINERS, tuple) else (own,) for own in vars(owner).values())
    return [item for group in groups for item in group if type(item) not in ATOMS]


def owners_in(roots: Iterable[Any]) -> list[Any]:
    """The roots, the modules inside them, and the objects inside them that hold tensors, such as a cache's layers."""

    def is_owner(value: Any) -> bool:
        return is_object(value) and (is_module(value) or any(framework_of(x) == "torch" for x in contents_of(value)))

    found, waiting = {}, list(roots)
    while waiting:
        if id(owner := waiting.pop()) not in found:
            found[id(owner)] = owner
            waiting += [*filter(is_owner, contents_of(owner)), *(owner.children() if is_module(owner) else ())]
    return list(found.values())


class Snapshot:
    """Some objects' attributes, the contents of those that are containers, and the values of their tensors."""

    def __init__(self, roots: list[Any], safe: Collection[int], is_light: bool = False) -> None:
        """`safe` has the ids of tensors that cannot change. A light one leaves out large parameters."""
        owners = owners_in(roots)
        attributes = [vars(owner) for owner in owners]
        nested = [value for own in attributes for value in own.values() if type(value) in CONTAINERS]
        self.containers = [(container, container.copy()) for container in attributes + nested]
        # A scripted module keeps its state out of its attributes.
        state = [x for root in roots for x in state_of(root).values()]
        contents = (x for owner in owners for x in contents_of(owner) if framework_of(x) == "torch")
        held = {id(x): x for x in (*state, *contents)}
        tensors = [tensor for key, tensor in held.items() if key not in safe]
        self.gradients = [(x, x.grad) for x in held.values() if x.is_leaf and x.requires_grad]
        tensors += [gradient for x, gradient in self.gradients if gradient is not None and id(x) not in safe]
        self.is_light = is_light
        if is_light:
            buffers = {id(x) for root in roots for x in root.buffers()}
            small = (
                x for x in tensors if torch_weights().is_plain(x) and (id(x) in buffers or x.numel() <= MAX_COPIED)
            )
            tensors = list(small)
        tensors = list(filter(is_writable, tensors))
        self.tensors = [(tensor.data, tensor.data.clone()) for tensor in tensors]
        self.versions = [(tensor, tensor._version) for tensor in tensors]

    def is_outdated(self) -> bool:
        # A batch norm and a raw pointer write without counting.
        if self.is_light and not all(torch_weights().same_values(*pair) for pair in self.tensors):
            return True
        return any(tensor._version != version for tensor, version in self.versions) or any(
            list(map(id, items_of(now))) != list(map(id, items_of(then)))
            for now, then in self.containers
            if not isinstance(now, set)
        )

    def restore(self) -> None:
        for container, contents in self.containers:
            if isinstance(container, list):
                container[:] = contents
            elif isinstance(container, set):
                container &= contents
                container |= contents
            else:
                # Never emptied, since another thread may be reading it.
                for key in container.keys() - contents.keys():
                    del container[key]
                container.update(contents)
        for tensor, values in self.tensors:
            tensor.copy_(values)
        for tensor, gradient in self.gradients:
            if tensor.grad is not gradient:
                tensor.grad = gradient


class Borrowed:
    """Modules or other objects that a call involves. After each run they are as the caller left them."""

    def __init__(self, roots: Iterable[Any], remembers: bool, may_be_unrelated: bool = False) -> None:
        self.roots = list(roots)
        # The function can reach them, but is not known to use them.
        self.may_be_unrelated = may_be_unrelated
        # Whether the last run changed them.
        self.was_changed = False
        # A kernel sees what its earlier runs left, or a workspace that it never clears would go unnoticed.
        self.remembers = remembers
        self.history: Snapshot | None = None

    @contextlib.contextmanager
    def running(self, replaced: Iterable[Any] = ()) -> Iterator[None]:
        """`replaced` are the tensors that the run does not get, and so cannot change."""
        safe = {id(tensor) for tensor in replaced}
        callers = Snapshot(self.roots, safe, self.may_be_unrelated)
        try:
            if self.history is not None:
                self.history.restore()
            yield
            self.was_changed = callers.is_outdated()
            self.may_be_unrelated &= not self.was_changed
            self.history = Snapshot(self.roots, safe) if self.remembers and not self.may_be_unrelated else None
        finally:
            callers.restore()


def is_writable(tensor: Any) -> bool:
    return "strided" in str(tensor.layout) and 0 not in tensor.stride() and not tensor.is_inference()
