"""Replaces another library's attributes for a while."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

ABSENT = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    earlier = vars(owner).get(name, ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if earlier is ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)


class Overrides:
    """The replacements of one method. They may end in any order, since threads start and end them."""

    def __init__(self, owner: type, name: str) -> None:
        self.owner, self.name = owner, name
        self.methods: list[Callable[..., Any]] = []
        self.undo = contextlib.ExitStack()

    def add(self, method: Callable[..., Any]) -> None:
        with OVERRIDING:
            self.methods.append(method)
            self.install()

    def remove(self, method: Callable[..., Any]) -> None:
        with OVERRIDING:
            self.methods.remove(method)
            self.install()
            if not self.methods:
                del OVERRIDES[self.owner, self.name]

    def install(self) -> None:
        self.undo.close()
        for method in self.methods:
            inner = getattr(self.owner, self.name)
            self.undo.enter_context(patched(self.owner, self.name, functools.partialmethod(method, inner)))


OVERRIDES: dict[tuple[type, str], Overrides] = {}
OVERRIDING = threading.RLock()


def patch_methods(undo: contextlib.ExitStack, methods: Iterable[tuple[type, str, Callable[..., Any]]]) -> None:
    """Each new method gets the usual one after `self`."""
    for owner, name, method in methods:
        with OVERRIDING:
            overrides = OVERRIDES.setdefault((owner, name), Overrides(owner, name))
            overrides.add(method)
        undo.callback(overrides.remove, method)


class Patches:
    """A context for the whole process, since a backward pass has its own thread. It may be entered again.

    `install` enters its patches on the stack that it gets.
    """

    def __init__(self, install: Callable[[contextlib.ExitStack], None]) -> None:
        self.install, self.lock, self.depth, self.undo = install, threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if self.depth == 0:
                self.install(self.undo)
            self.depth += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.depth -= 1
            if self.depth == 0:
                self.undo.close()
