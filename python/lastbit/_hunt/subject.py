"""The two functions of a hunt, and the ways to run and judge them on a call."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lastbit._call.arguments import Arguments
from lastbit._call.effects import same_bits
from lastbit._call.gradients import Grad
from lastbit._call.modules import TURN, is_module, state_of
from lastbit._call.problem import Options, Problem, Reference, native, reference_runner
from lastbit._call.runner import Runner
from lastbit._call.selection import Outputs
from lastbit._hunt.drafts import Draft
from lastbit._native import Tensor

Function = Callable[..., Any]


class Call(NamedTuple):
    """A draft, made real."""

    arguments: Arguments
    # What a task's models are built from.
    init: tuple[Any, ...]
    draft: Draft


@dataclass
class Subject:
    arguments: Arguments
    framework: str
    # One for each tensor.
    devices: Sequence[str]
    # Each gives its side, from a task's arguments for its constructor. A built-in reference is its name.
    candidate: Callable[[tuple[Any, ...]], Function]
    reference: Callable[[tuple[Any, ...]], Function | str]
    pose: Callable[[Function, Function | str, Arguments, Grad], tuple[Problem, Runner]]
    # The ways in which the reference itself may run. The first that does is kept.
    ways: Callable[[Function | str], list[Reference]]
    grad: Grad = False
    check_dtype: bool = True
    reruns: bool = True
    hold: Sequence[str] = ()
    # The places of further tensors that keep their values.
    held: frozenset[int] = frozenset()
    init: tuple[Any, ...] = ()
    init_names: Sequence[str] = ()
    # For a task: the source of what is done to each model once it is built.
    conversion: str | None = None
    # Is told of each call before the candidate gets it.
    announce: Callable[[str], None] = lambda _: None
    way: int | None = None
    outputs: Outputs = None
    has_own_upstream: bool = False
    # For each tensor, the names of its axes if the caller has any. An axis without one keeps its size.
    axis_names: Sequence[Sequence[str | None]] = ()
    # Whether the calls may run in a copy of the process, and the seconds after which a run of the kernel hangs.
    isolates: bool = True
    timeout: float = math.inf
    example_seconds: float = 0.0
    # Whether another process names the call if this one dies.
    is_supervised: bool = False
    # Goes around each run of the candidate.
    watch: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext

    def watched(self, runner: Runner) -> Runner:
        @contextlib.contextmanager
        def surroundings() -> Iterator[None]:
            with runner.surroundings(), self.watch():
                yield

        return replace(runner, surroundings=surroundings)

    @property
    def example(self) -> Call:
        return Call(self.arguments, self.init, Draft())

    def own(self, reference: Function | str) -> Reference | None:
        return None if self.way is None else self.ways(reference)[self.way]

    def find_way(self) -> list[Tensor]:
        """Also gives the reference's results on the example."""
        for way in range(len(self.ways(self.reference(self.init)))):
            self.way = way
            with contextlib.suppress(Exception):
                return self.run_reference(self.example)
        self.way = None
        return self.run_reference(self.example)

    def run_reference(self, call: Call, survey: Any = None) -> list[Tensor]:
        """What it returns, and the arguments that it changes. Raises if it refuses the call."""
        reference = self.reference(call.init)
        if (own := self.own(reference)) is None:
            return self.pose(self.candidate(call.init), reference, call.arguments, False)[0].native.truth()
        options = Options(state=True, outputs=self.outputs)
        return surveyed(*reference_runner(own, call.arguments, options), survey)

    def answer(self, call: Call, survey: Any = None) -> list[Tensor] | None:
        with contextlib.suppress(Exception):
            return self.run_reference(call, survey)
        return None

    def new_survey(self, module: str = "survey", kind: str = "Survey") -> Any:
        """None unless the reference is PyTorch's."""
        own = self.own(self.reference(self.init))
        is_torch = own is not None and own.framework == "torch"
        return getattr(importlib.import_module(f"lastbit._hunt.{module}"), kind)() if is_torch else None

    @contextlib.contextmanager
    def sides(self, call: Call) -> Iterator[tuple[Function, Function | str]]:
        """The candidate and the reference as the call needs them. Modules are put back afterwards."""
        reference, candidate, draft = self.reference(call.init), self.candidate(call.init), call.draft
        with TURN.lock, contextlib.ExitStack() as stack:
            if draft.parameters:
                for weight in (*state_of(candidate).values(), *state_of(reference).values()):
                    stack.callback(setattr, weight, "data", weight.data)
                surroundings().draw_parameters(candidate, reference, draft.parameters)
            if draft.through is not None and callable(reference):
                is_one = candidate is reference
                reference = called_through(draft.through, reference, stack)
                candidate = reference if is_one else called_through(draft.through, candidate, stack)
            if draft.after_other_calls:
                candidate = called_through(surroundings().after_other_calls, candidate, stack)
            yield candidate, reference


def surroundings() -> Any:
    return importlib.import_module("lastbit._hunt.surroundings")


def surveyed(runner: Runner, inputs: Sequence[Tensor], survey: Any) -> list[Tensor]:
    with runner.running(), contextlib.ExitStack() as stack:
        if runner.framework == "torch":
            # The fused attention kernels take keys and values of different lengths, and overrun their memory.
            attention = importlib.import_module("torch.nn.attention")
            stack.enter_context(attention.sdpa_kernel(attention.SDPBackend.MATH))
            stack.enter_context(importlib.import_module("lastbit._adapters.torch_compiler").always_compiling())
        tensors = runner.copies(inputs)[0]
        if survey is not None:
            survey.follow([tensors[source.input] for source in runner.signature.placement.sources])
            runner = replace(runner, intercepting=lambda: survey)
        returned = [y for _, y in runner.forward(tensors).returned]
        if hasattr(survey, "note_read"):
            survey.note_read(returned)
        results = [native(y) for y in returned]
        after = zip(inputs[: len(runner.signature.placement.members)], tensors, strict=False)
        return [y.copied() for y in results] + [native(x) for old, x in after if not same_bits(old, native(x))]


def called_through(wrapper: Function, function: Any, stack: contextlib.ExitStack) -> Function:
    """A module stays itself, so that its weights keep their names."""
    inner = function.forward if is_module(function) else function

    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(inner, *args, **kwargs)

    call.__wrapped__ = inner  # type: ignore[attr-defined]
    if not is_module(function):
        return call
    own = vars(function)
    stack.callback(functools.partial(own.update, forward=inner) if "forward" in own else lambda: own.pop("forward"))
    own["forward"] = call
    return function  # type: ignore[no-any-return]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Odd calls draw warnings that the user has not earned."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield
