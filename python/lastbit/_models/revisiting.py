"""Runs a model again for the sake of a few calls, which may need what it sets up: a paged cache, a global context."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils._python_dispatch import _disable_current_modes

from lastbit._models.calls import RETURNED, Call, split
from lastbit._models.sides import Model
from lastbit._models.values import Stored, mapped

# Gets a recorded call, a function that runs its module, and the arguments that it has now.
Visitor = Callable[[Call, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Finished(BaseException):
    """The last of the calls has been made. No handler of the model's may catch this."""


class Revisit:
    """Other modules do not run, unless they change an argument. Every call gives its recorded result."""

    def __init__(self, model: Model, calls: Sequence[Call], visit: Visitor) -> None:
        self.model, self.calls, self.visit = model, calls, visit
        self.stack: list[Any] = []
        self.state = contextlib.ExitStack()

    def run(self, root: Call) -> None:
        self.stack = [iter([root])]
        args, kwargs = split(mapped(root.arguments, self.loaded), root.positional)
        model = self.model
        with contextlib.suppress(Finished), self.state, model.handled_by(self.handle):
            with model.under(root.autocast, model.device):
                self.handle("", model.runs[""], args, kwargs)
            raise LookupError("in this run the model does not call it")

    def loaded(self, _: str, stored: Stored) -> Any:
        with _disable_current_modes():
            return stored.load() if stored.dtype is None else self.model.tensor(stored.load(), stored.device)

    def handle(self, path: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = next(self.stack[-1], None)
        if call is None or call.path != path:
            raise LookupError("in this run the model makes other calls")
        is_around = any(call.holds(own) for own in self.calls)
        if not (is_around or call.changed or path == self.calls[0].path):
            return mapped(call.returned, self.loaded)
        self.state.enter_context(self.model.kept([path]))
        if call in self.calls:
            result = self.visit(call, run, args, kwargs)
            if call is self.calls[-1]:
                raise Finished
        elif path == self.calls[0].path:
            # An earlier step, which fills the cache.
            self.state.enter_context(self.model.kept({inner.path for inner in call.walk()}))
            with self.model.handled_by(None):
                result = run(*args, **kwargs)
        else:
            self.stack.append(iter(call.children))
            result = run(*args, **kwargs)
            self.stack.pop()

        def recorded(name: str, tensor: Any) -> Any:
            return self.loaded(name, call.outputs[name]) if name in call.outputs else tensor

        return mapped(result, recorded, RETURNED, states=False)
