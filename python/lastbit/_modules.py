"""Runs users' code without leaving a trace in their PyTorch modules."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

CONTAINERS = (dict, OrderedDict, list, set)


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


def is_module(function: object) -> bool:
    return any(kind.__module__ == "torch.nn.modules.module" for kind in type(function).__mro__)


def state_of(function: Any) -> dict[str, Any]:
    """A PyTorch module's parameters and buffers; nothing for any other function."""
    with TURN.lock:
        return dict((*function.named_parameters(), *function.named_buffers())) if is_module(function) else {}


class Snapshot:
    """Some modules' attributes, the contents of those that are containers, and the values of some tensors."""

    def __init__(self, modules: Iterable[Any], tensors: Iterable[Any]) -> None:
        attributes = [vars(module) for module in modules]
        nested = [value for own in attributes for value in own.values() if type(value) in CONTAINERS]
        self.containers = [(container, container.copy()) for container in attributes + nested]
        self.tensors = [(tensor.data, tensor.data.clone()) for tensor in tensors]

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


class Borrowed:
    """The modules that a call involves. After each run they are as the caller left them."""

    def __init__(self, involved: Iterable[Any], remembers: bool) -> None:
        self.roots = [value for value in involved if is_module(value)]
        # A kernel sees what its earlier runs left, or a workspace that it never clears would go unnoticed.
        self.remembers = remembers
        self.history: Snapshot | None = None

    @contextlib.contextmanager
    def running(self, replaced: Iterable[Any]) -> Iterator[None]:
        """`replaced` are the tensors that the run does not get, and so cannot change."""
        modules = [module for root in self.roots for module in root.modules()]
        safe = {id(tensor) for tensor in replaced}

        def snapshot() -> Snapshot:
            state = (tensor for root in self.roots for tensor in state_of(root).values())
            return Snapshot(modules, (x for x in state if id(x) not in safe and is_writable(x)))

        callers = snapshot()
        try:
            if self.history is not None:
                self.history.restore()
            yield
            self.history = snapshot() if self.remembers else None
        finally:
            callers.restore()


def is_writable(tensor: Any) -> bool:
    return "strided" in str(tensor.layout) and 0 not in tensor.stride() and not tensor.is_inference()
