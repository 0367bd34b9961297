"""Notices the assertions of a running test."""

from __future__ import annotations

import dis
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from lastbit._audit import arrays, measures
from lastbit._audit.measures import ORDERS, Pair, peeled
from lastbit._audit.readings import Expression, reading
from lastbit._audit.recorder import Recorder
from lastbit._audit.statements import Role, asserts_at, has_assertion, is_pytorchs, role_in, users_frame
from lastbit._audit.tape import Call, Ref, Site, has_memory
from lastbit._lowering.origins import line_of, names_in

# Of one line in one test, as in a loop, this many are audited.
MAX_PER_LINE = 8
TEST_FOLDERS = ("test", "tests")
COMPARE = dis.opmap["COMPARE_OP"]


class Closeness(NamedTuple):
    """`|first - second| <= atol + rtol * |second|`."""

    atol: float
    rtol: float
    # Whether the test could have given another.
    has_tolerance: bool = True


class Condition(NamedTuple):
    """One comparison in a project's own helper. Without an `order`, `left` is true or false itself."""

    left: Expression
    order: str | None
    right: Expression | None
    outcome: bool
    role: Role
    # The test's name for the limit.
    name: str | None = None


@dataclass(eq=False)
class Assertion:
    site: Site
    # None where the tensors cannot be followed; `obstacle` then says why.
    pair: Pair | None
    closeness: Closeness | None = None
    held: bool = True
    conditions: list[Condition] = field(default_factory=list)
    # Without a difference, the two tensors may meet for another purpose.
    is_certain: bool = True
    obstacle: str | None = None
    # Both sides are one result, in the same memory.
    is_aliased: bool = False
    # How many earlier assertions of its line are not audited.
    passed_over: int = 0
    # The calls that it was made in.
    around: set[Call] = field(default_factory=set)


class Watcher:
    def __init__(self, start: Site) -> None:
        """`start` is the test's first line."""
        self.start, self.path, self.recorder = start, start.file, Recorder(self.on_read)
        folders = Path(self.path).parents
        self.tree = next((f"{own}{os.sep}" for own in folders if own.name in TEST_FOLDERS), self.path)
        self.assertions: list[Assertion] = []
        # How many comparisons were noticed, audited or not.
        self.noticed = 0
        self.counts: dict[Site, int] = {}
        self.of_helpers: dict[tuple[Site, frozenset[Ref]], Assertion] = {}

    def owns(self, path: str) -> bool:
        """Whether a file is the tests' own code, as a helper beside the test is."""
        is_near = path.startswith(self.tree) or os.path.dirname(path) == os.path.dirname(self.path)
        return is_near and "site-packages" not in path[len(self.tree) :]

    def clear(self) -> None:
        """Frees the tape's tensors now. Its steps and values point at each other, and would wait for the collector."""
        self.assertions, self.of_helpers = [], {}
        self.recorder.tape.clear()

    @property
    def in_kernel(self) -> bool:
        call = self.recorder.open
        return call is not None and any(own.is_function or own.backward or own.state for own in (call, *call.around()))

    def site(self, pair: Pair | None) -> Site:
        """The test's line that has the assertion, or that calls the helper which has it."""
        call = self.recorder.open
        if pair is not None and call is not None:
            made = max(peeled(ref).value.time for ref in pair)
            helpers = [own for own in (call, *call.around()) if own.site is not None and own.time >= made]
            self.recorder.tape.helpers.update(helpers)
            if helpers and (site := helpers[-1].site) is not None and site.file == self.path:
                return site
        frame = first = users_frame(sys._getframe())
        while frame is not None and frame.f_code.co_filename != self.path:
            frame = frame.f_back
        frame = frame or first
        return Site(frame.f_code.co_filename, frame.f_lineno) if frame else Site(self.path, 0)

    def add(self, assertion: Assertion) -> Assertion:
        count = self.counts[assertion.site] = self.counts.get(assertion.site, 0) + 1
        if count > MAX_PER_LINE:
            # It takes the place of the one before it, so that the last is audited too.
            earlier = (
                nth for nth in reversed(range(len(self.assertions))) if self.assertions[nth].site == assertion.site
            )
            del self.assertions[next(earlier)]
            assertion.passed_over = count - MAX_PER_LINE
        if assertion.pair is not None:
            assertion.is_aliased = self.recorder.tape.is_one_result(*assertion.pair)
        call = self.recorder.open
        assertion.around = set() if call is None else {call, *call.around()}
        self.assertions.append(assertion)
        return assertion

    def note_close(self, first: Any, second: Any, closeness: Closeness, held: bool) -> None:
        """A call of a known function. What is no tensor has no ancestry."""
        recorder = self.recorder
        if recorder.pauses or self.in_kernel:
            return
        obstacle, self.noticed = recorder.obstacle, self.noticed + 1
        with recorder.noting():
            if obstacle is None and (refs := arrays.refs_of(first, second, recorder.tape)) is not None:
                self.keep(pair := (peeled(refs[0]), peeled(refs[1])))
                if refs[0].count:
                    self.add(Assertion(self.site(pair), pair, closeness, held))
                return
            if all(isinstance(x, torch.Tensor) for x in (first, second)):
                obstacle = obstacle or "sparse, quantised and wrapped tensors are not followed"
            obstacle = obstacle or "one side was not computed by PyTorch, so its steps are not known"
        self.add(Assertion(self.site(None), None, closeness, held, obstacle=obstacle or recorder.obstacle))

    def keep(self, refs: Sequence[Ref]) -> None:
        for ref in refs:
            self.recorder.tape.keep_if_alive(ref)

    def on_read(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """An ATen call has given Python a number."""
        name, role = op.overloadpacket.__name__, role_in(frame := users_frame(sys._getframe()))
        if name in ("allclose", "equal"):
            is_own = role is Role.REQUIRED and not is_pytorchs(sys._getframe(), frame)
            given = dict(zip(("rtol", "atol"), args[2:], strict=False)) | kwargs
            limits = (given.get("atol", 1e-8), given.get("rtol", 1e-5)) if name == "allclose" else (0.0, 0.0, False)
            if is_own:
                self.note_close(args[0], args[1], Closeness(*limits), result)
                return
        if not self.recorder.is_on or not has_memory(args[0]):
            return
        with self.recorder.noting():
            ref = self.recorder.tape.ref(args[0])
            if isinstance(result, bool) and len(args) == 1 and role is not Role.NONE and not self.in_kernel:
                self.note_condition(self.condition_on(ref, result, role, frame))
            if not (isinstance(result, bool) and asserts_at(frame)):
                self.recorder.tape.reads.append((len(self.recorder.tape.steps), ref, self.recorder.open))

    def note_escape(self, tensor: torch.Tensor) -> None:
        """Its values leave PyTorch."""
        if self.recorder.is_on and has_memory(tensor):
            with self.recorder.noting():
                tape = self.recorder.tape
                if tensor.untyped_storage()._cdata in tape.current:
                    tape.reads.append((len(tape.steps), tape.ref(tensor), self.recorder.open))

    def follow(self, tensor: torch.Tensor, number: Any, frame: FrameType | None) -> Any:
        """What `tensor.item()` returns: a reading, if the number may be on its way to an assertion."""
        if not self.recorder.is_on or type(number) not in (int, float) or self.in_kernel or not has_memory(tensor):
            return number
        with self.recorder.noting():
            ref = self.recorder.tape.ref(tensor)
            found = measures.pair_behind([ref])
            is_own = frame is not None and self.owns(frame.f_code.co_filename) and role_in(frame) is not Role.NONE
            if found is not None or (is_own and isinstance(number, float)):
                self.keep(found[0] if found else [ref])
                return reading(number, Expression.of_tensor(ref, number), self.on_comparison)
        return number

    def follow_helper(self, function: Any, arguments: Any, result: Any, frame: FrameType) -> Any:
        """What a helper returns in which no assertion and no reading was seen, since it left PyTorch."""
        role, code = role_in(frame), function.__code__
        asserts = result is None and has_assertion(code.co_filename, code.co_firstlineno)
        # Outside an `assert`, a NumPy number must stay one.
        is_number = (
            result is not None and role is not Role.NONE and (type(result) in (float, bool) or asserts_at(frame))
        )
        if not (asserts or is_number) or not self.recorder.is_on or self.in_kernel:
            return result
        with self.recorder.noting():
            if (ref := arrays.measure_of(function, arguments, result, self.recorder.tape)) is None:
                return result
            if not (asserts or isinstance(result, (bool, np.bool_))):
                return reading(float(result), Expression.of_tensor(ref, float(result)), self.on_comparison)
            outcome = asserts or bool(result)
            self.note_condition(Condition(Expression.of_tensor(ref, outcome), None, None, outcome, Role.REQUIRED))
        return result

    def on_comparison(self, order: str, left: Expression, right: Expression, outcome: bool, frame: FrameType) -> None:
        # `max` and `sorted` compare too.
        if self.recorder.is_on and frame.f_code.co_code[frame.f_lasti] == COMPARE and not self.in_kernel:
            with self.recorder.noting():
                own = users_frame(frame)
                # `pytest.approx` and `assertAlmostEqual` try equality first.
                if (role := role_in(own)) is not Role.NONE and order == "eq" and own is not frame:
                    role = Role.SHORTCUT
                self.note_condition(Condition(left, order, right, outcome, role, name_of(right, own)))

    def condition_on(self, ref: Ref, outcome: bool, role: Role, frame: FrameType | None) -> Condition:
        """A comparison of one-element tensors is taken apart, since it has the limit."""
        step = ref.value.step
        if step is None or step.name not in ORDERS or any(own.count != 1 for own in measures.operands(step)):
            return Condition(Expression.of_tensor(ref, outcome), None, None, outcome, role)
        sides = (Expression.of_tensor(x, float("nan")) if isinstance(x, Ref) else Expression.of(x) for x in step.args)
        left, right = sides
        is_own = frame is not None and step.origin.source == line_of(frame)
        names = [name for _, name in step.origin.names if is_own and is_users(name)]
        return Condition(left, step.name, right, outcome, role, names[0] if len(names) == 1 else None)

    def note_condition(self, condition: Condition) -> None:
        if condition.role is Role.NONE:
            return
        sides = [list(side.reads) for side in (condition.left, condition.right) if side is not None and side.reads]
        # Where one error is compared with another, the kernel's is the smaller.
        is_greater = (condition.order in ("gt", "ge")) == condition.outcome
        found = next(filter(None, map(measures.pair_among, sides[::-1] if is_greater else sides)), None)
        if found is None and condition.order == "eq" and len(sides) == 2:
            found = measures.pair_among([*sides[0], *sides[1]])
        if found is None:
            return
        (pair, is_certain), self.noticed = found, self.noticed + 1
        self.recorder.tape.measured.update(ref.value for side in sides for ref in side)
        key = (site := self.site(pair), frozenset(pair))
        if key not in self.of_helpers:
            self.keep(pair)
            self.of_helpers[key] = self.add(Assertion(site, pair, is_certain=is_certain))
        self.of_helpers[key].conditions.append(condition)


# That of the running test.
WATCHERS: list[Watcher] = []


def name_of(limit: Expression, frame: FrameType | None) -> str | None:
    names = names_in(frame, [limit.evaluate({})], True) if frame is not None and not limit.reads else ()
    return names[0][1] if names and is_users(names[0][1]) else None


def is_users(name: str) -> bool:
    """pytest keeps the parts of an `assert` in variables of its own."""
    return not name.startswith("@")
