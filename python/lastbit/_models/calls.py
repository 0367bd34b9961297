"""Runs a model once, and records what each of its modules got and gave."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lastbit._call.arguments import Arguments
from lastbit._call.faults import DeviceFault, noticing_faults
from lastbit._models.attribution import source_line
from lastbit._models.sides import Attributes, Autocast, Model
from lastbit._models.values import Store, Stored, found, mapped

RETURNED = "output"
# Ends the name of an argument's tensor as the call left it.
AFTER = " after"


@dataclass(eq=False)
class Call:
    path: str
    # How many calls of the module came before.
    nth: int = 0
    # When it began and ended, on a clock that both advance.
    start: int = 0
    end: int = 0
    children: list[Call] = field(default_factory=list)
    # By name. The first `positional` were passed by position.
    arguments: dict[str, Any] = field(default_factory=dict)
    positional: int = 0
    returned: Any = None
    # The arguments that it changed, as it left them.
    changed: dict[str, Any] = field(default_factory=dict)
    # The tensors in the arguments; and those that it returned, changed or added to an argument.
    inputs: dict[str, Stored] = field(default_factory=dict)
    outputs: dict[str, Stored] = field(default_factory=dict)
    # What it raised, if no module inside it did.
    error: str | None = None
    # Why it cannot be judged, if that is known beforehand.
    obstacle: str | None = None
    # A dump holds only the calls inside it.
    is_unrecorded: bool = False
    # The addresses that its own code read.
    reads: set[int] = field(default_factory=set)
    autocast: Autocast = None
    # The module's attributes when the call began.
    attributes: Attributes | None = None
    # The line that made the call, as "file.py:42".
    source: str = ""
    # Its own code works with other ranks, so one rank cannot run it again.
    is_distributed: bool = False
    # Of a port's call as it is paired: the recorded calls that together do what the original does in one.
    steps: tuple[Call, ...] = ()

    @classmethod
    def of_steps(cls, steps: Sequence[Call]) -> Call:
        error, obstacle = (next(filter(None, (getattr(x, key) for x in steps)), None) for key in ("error", "obstacle"))
        children = [child for step in steps for child in step.children]
        return replace(steps[0], end=steps[-1].end, children=children, error=error, obstacle=obstacle, steps=(*steps,))

    def walk(self) -> Iterator[Call]:
        yield self
        for child in self.children:
            yield from child.walk()

    def overlaps(self, other: Call) -> bool:
        return any(a.start <= b.end and b.start <= a.end for a in self.steps for b in other.steps)

    def holds(self, other: Call) -> bool:
        return self.start < other.start < self.end


def by_path(root: Call) -> dict[str, list[Call]]:
    calls = defaultdict(list)
    for call in root.walk():
        calls[call.path].append(call)
    return dict(calls)


def named(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {names[nth] if nth < len(names) else f"input_{nth}": value for nth, value in enumerate(args)} | kwargs


def split(arguments: dict[str, Any], positional: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    items = list(arguments.items())
    return tuple(value for _, value in items[:positional]), dict(items[positional:])


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


class Recording:
    """`stand_ins` are another model's calls. One takes the place of a module that raises, so that the run goes on."""

    def __init__(self, model: Model, store: Store, stand_ins: dict[str, list[Call]] | None = None) -> None:
        self.model, self.store, self.stand_ins = model, store, stand_ins or {}
        self.stack, self.clock = [Call("")], itertools.count()
        self.counts: dict[str, int] = defaultdict(int)
        self.raised: BaseException | None = None

    def run(self, arguments: Arguments, grad: bool) -> Call:
        # No backward pass follows, so autograd only has to say which tensors would get a gradient.
        forgetting = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: None)  # type: ignore[arg-type,return-value]
        model = self.model
        root, args, kwargs = model.modules[""], arguments.args, dict(arguments.kwargs)
        # A class may not call its module in the usual way, or refuse before it does.
        for start in (lambda: root(*args, **kwargs), lambda: self.handle("", root, args, kwargs)):
            with (
                model.kept(),
                model.handled_by(self.handle),
                forgetting if grad else contextlib.nullcontext(),
                contextlib.suppress(Exception),
                noticing_faults(),
            ):
                model.adapter.run(start, autograd=grad)
            if self.stack[0].children:
                break
        return self.stack[0].children[0]

    def handle(self, path: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = Call(path, self.counts[path], next(self.clock), positional=len(args), autocast=self.model.autocast())
        self.counts[path] += 1
        self.stack[-1].children.append(call)
        call.attributes, call.source = Attributes([self.model.modules[path]]), source_line()
        given = named(self.model.names[path], args, kwargs)
        call.arguments = mapped(given, self.put)
        call.inputs = found(call.arguments)
        given = self.entering(call, given)
        args, kwargs = split(given, len(args))
        self.stack.append(call)
        try:
            with noticing_faults():
                result = run(*args, **kwargs)
        except DeviceFault as fault:
            # The innermost module names it.
            fault.places = fault.places or [f"in {path or 'the model'}"]
            raise
        except Exception as error:
            return self.in_place_of(call, error)
        finally:
            self.stack.pop()
            call.end = next(self.clock)
        call.returned, after = mapped(result, self.put, RETURNED), mapped(given, self.put)
        effects = {name: stored for name, stored in found(after).items() if stored is not call.inputs.get(name)}
        call.changed = {key: value for key, value in after.items() if effects.keys() & found(value, key).keys()}
        call.outputs = found(call.returned, RETURNED) | {name + AFTER: stored for name, stored in effects.items()}
        return self.leaving(call, result)

    def in_place_of(self, call: Call, error: Exception) -> Any:
        if error is self.raised:
            call.obstacle = "a module inside it raises"
            raise error
        call.error, self.raised = described(error), error
        others = self.stand_ins.get(call.path, [])
        if len(others) <= call.nth or others[call.nth].returned is None:
            raise error
        model = self.model

        def own(_: str, stored: Stored) -> Any:
            value = stored.load()
            is_cast = stored.is_float and model.dtype is not None
            return model.tensor(value.to(model.dtype) if is_cast else value, model.device) if stored.dtype else value

        result = mapped(others[call.nth].returned, own)
        call.returned = mapped(result, self.put, RETURNED)
        call.outputs = found(call.returned, RETURNED)
        return result

    def put(self, name: str, tensor: Any) -> Stored:
        return self.store.put(name, tensor)

    def entering(self, call: Call, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments that the module really gets."""
        return arguments

    def leaving(self, call: Call, result: Any) -> Any:
        """The result that its caller really gets."""
        return result
