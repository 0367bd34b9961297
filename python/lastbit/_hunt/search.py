"""The order of a hunt: the example, a control, and the tries, which go on past each fault."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lastbit._call import limits
from lastbit._call.modules import is_module
from lastbit._hunt import settings, values
from lastbit._hunt.attempts import Attempt, Trial
from lastbit._hunt.drafts import Change, Draft, Recipe, values_of
from lastbit._hunt.example import Example
from lastbit._hunt.executor import Executor
from lastbit._hunt.faults import Failure, Inquiry
from lastbit._hunt.shapes import Shapes
from lastbit._hunt.subject import surveyed

# A call that cannot be made smaller still gets this many tries, whatever they cost.
MIN_TRIES = 32
# A failure takes long to judge. So a hunt ends after this many faults, or failures that only repeat one.
MAX_FAULTS, MAX_REPEATS = 8, 12
# Where digits are lost there may also be a bug, which is looked for until this many more calls have lost digits.
MAX_LOSSY_REPEATS = 2


class Search:
    def __init__(self, executor: Executor, seed: int, vary: Collection[str], max_elements: int) -> None:
        self.executor, self.subject, self.vary, self.max_elements = executor, executor.subject, vary, max_elements
        self.example = Example(self.subject, seed, vary)
        executor.use(self.example.call)
        self.shapes = Shapes(self.example, max_elements)
        self.has_nan = any(np.isnan(values_of(y)).any() for y in self.example.results if y.is_float)
        self.base = self.example.sizes
        # Every call that was made, and those of them that are tries.
        self.attempts: dict[Recipe, Attempt] = {}
        self.tries: dict[Recipe, Attempt] = {}
        self.tried: Counter[str] = Counter()
        self.notes = executor.notes
        self.failures: list[Failure] = []
        # Integer inputs on whose other valid values it fails, which may be a precondition as well as a bug.
        self.suspects: list[str] = []
        self.repeats: Counter[str] = Counter()

    def on_draft(
        self, draft: Draft, recipe: Recipe | None = None, expects: str = "", names_lines: bool = False
    ) -> Attempt:
        recipe = recipe or Recipe(self.example.sizes)
        changes, kinds = recipe.changes, {change.kind for change in recipe.changes}
        described = "; ".join([self.example.describe(self.example.call(draft)), *(c.words for c in changes[:3])])
        # An ignored parameter or scalar can hide under rounding, where only the whole method finds it.
        is_subtle = recipe.sizes == self.base and kinds in ({"parameters"}, {"scalars"})
        is_subtle |= len(changes) == 1 and changes[0].is_subtle
        plants, is_extreme = frozenset(change.plants for change in changes), bool(kinds & {"values", "specials"})
        trial = Trial(
            draft, described, plants, is_extreme, is_subtle or recipe.thorough, self.has_nan, names_lines=names_lines
        )
        work = self.shapes.work(recipe.sizes) / max(self.shapes.work(self.example.sizes), 1)
        return self.executor.run(trial, work, expects)

    def run(self, recipe: Recipe, expects: str = "") -> Attempt:
        if recipe not in self.attempts:
            try:
                draft = self.example.draft(recipe)
            except ValueError:
                found = Attempt("invalid")
            else:
                found = self.on_draft(draft, recipe, expects)
            self.attempts[recipe] = found if found.status == "failed" else replace(found, call=None)
        return self.attempts[recipe]

    def control(self) -> None:
        """A kernel that fails on fresh values of the same kind relies on more than the example shows, such as a
        triangular matrix or statistics that belong to another input. Those inputs are then only rearranged."""
        example = self.example

        def status(operands: dict[int, Any]) -> str:
            return self.on_draft(Draft(operands)).status

        def holds(operands: dict[int, Any]) -> bool:
            return status(operands) in ("passed", "undecided", "shared")

        fresh: dict[int, Any] = {}
        for nth, source in enumerate(example.sources):
            with contextlib.suppress(ValueError):
                fresh |= {} if source.is_fixed else {nth: example.redrawn(nth, example.sizes)}
        if holds(fresh):
            return
        structured = [nth for nth in fresh if not holds({nth: fresh[nth]})] or list(fresh)
        for nth in structured:
            example.sources[nth].is_structured = True
        names = ", ".join(example.sources[nth].name for nth in structured)
        self.notes.append(f"the values of {names} were kept: it relies on their structure, and fails on fresh ones")
        integers = [nth for nth in structured if not example.sources[nth].tensor.is_float]
        self.suspects = [example.sources[nth].name for nth in integers if status({nth: fresh[nth]}) == "failed"]
        meanings = [example.sources[nth].meaning for nth in structured]
        bound = {site for meaning in meanings if meaning for site in meaning.sites}
        for dimension in list(example.movable):
            sites = set(example.steps[dimension])
            touched = [nth for nth in structured if sites & set(example.sources[nth].sites)]
            is_even = len({example.sizes[site] for site in sites}) == 1
            if sites & bound or (
                touched and not (is_even and holds({n: example.rearranged(n, example.sizes, sites) for n in touched}))
            ):
                example.movable.remove(dimension)

    def note_same_calls(self) -> None:
        subject, example = self.subject, self.example
        candidate, reference = subject.candidate(subject.init), subject.reference(subject.init)
        is_twin = candidate is reference or (is_module(candidate) and type(candidate) is type(reference))
        if example.survey is None or subject.framework != "torch" or is_twin or isinstance(reference, str):
            return
        survey = subject.new_survey()
        with contextlib.suppress(Exception):
            problem, runner = subject.pose(candidate, reference, subject.arguments, False)
            surveyed(runner, problem.native.inputs, survey)
            if survey.calls != example.survey.calls or not survey.calls or subject.grad:
                return
            # Other functions may come to the same operators, as `expand` and `reshape` do to `repeat_interleave`'s.
            ours, theirs = (importlib.import_module("lastbit._hunt.survey").Spelling() for _ in range(2))
            subject.run_reference(subject.example, ours)
            surveyed(runner, problem.native.inputs, theirs)
            if ours.names <= theirs.names:
                self.notes.append("it makes the same PyTorch calls as the reference, so it may only be calling that")

    def find_base(self) -> None:
        """Most tries are on a small call, if the kernel takes one."""
        movable = self.example.movable
        for dimensions in (
            movable,
            *([nth] for nth in sorted(movable, key=lambda nth: -self.shapes.size(self.base, nth))),
        ):
            recipe = Recipe(self.shapes.handy(self.base, [nth for nth in dimensions if nth in self.example.movable]))
            if recipe.sizes != self.base and recipe not in self.attempts and not self.is_settled(recipe):
                status = self.counted(recipe).status
                self.base = recipe.sizes if status in ("passed", "undecided", "shared") else self.base

    def counted(self, recipe: Recipe) -> Attempt:
        found, kinds = self.run(recipe), {change.kind for change in recipe.changes}
        kinds |= {"shapes"} if recipe.sizes != self.base else set()
        self.tried[kinds.pop() if len(kinds) == 1 else "mixed"] += found.status in ("passed", "failed")
        self.tries[recipe] = found
        if found.status == "failed":
            self.examine(recipe, found.outcome)
        return found

    def brings(self, recipe: Recipe, failure: Failure) -> bool:
        """Whether its sizes bring about what the fault needs, such as an empty segment."""
        changes = failure.recipe.changes
        if len(changes) != 1 or changes[0].is_met is None or not failure.covers(replace(recipe, changes=changes)):
            return False
        try:
            operand = self.example.draft(recipe).operands.get(changes[0].targets[0])
        except ValueError:
            return False
        return operand is not None and changes[0].is_met(operand.values)

    def is_settled(self, recipe: Recipe) -> bool:
        """Whether a known fault would make it fail, and so hide any other."""
        covering = {own.attempt.outcome for own in self.failures if own.covers(recipe) or self.brings(recipe, own)}
        return bool(covering - {"lossy"}) or (bool(covering) and self.repeats["lossy"] >= MAX_LOSSY_REPEATS)

    def examine(self, recipe: Recipe, outcome: str) -> None:
        """Adds the fault behind a failing call, unless it is known."""
        inquiry = Inquiry(self, recipe)
        alike = [own for own in self.failures if own.attempt.outcome == outcome]
        if not any(own.covers(recipe) for own in alike):
            # It stands if the time runs out.
            self.failures.append(inquiry.unexplained(recipe))
            recipe = inquiry.plainest(inquiry.essentials(recipe))
            if not any(own.covers(recipe) or (not own.is_general and self.is_like(recipe, own)) for own in alike):
                new = inquiry.explained(recipe)
                if not any(
                    new.trigger == own.trigger or (not new.is_general and self.is_like(recipe, own)) for own in alike
                ):
                    self.failures = [own for own in inquiry.earlier if not self.is_outdone(own, new)] + [new]
                    if new.tie is not None:
                        self.shapes.tie(*new.tie)
                    return
            self.failures.pop()
        self.repeats[outcome] += 1

    def moved(self, recipe: Recipe) -> set[int]:
        size = self.shapes.size
        return {nth for nth in self.example.movable if size(recipe.sizes, nth) != size(self.base, nth)}

    def is_like(self, recipe: Recipe, old: Failure) -> bool:
        """Where one of two failures has no rule, this decides whether they are taken for one fault."""
        ours, theirs = self.moved(recipe), self.moved(old.recipe)
        return old.has_changes_in(recipe) and (bool(ours & theirs) or ours == theirs)

    def is_outdone(self, old: Failure, new: Failure) -> bool:
        """Whether it is the same fault: one that loses digits before it overflows, or whose cause was not known."""
        is_milder = old.attempt.outcome == "lossy" and bool(old.recipe.changes) and old.covers(new.recipe)
        return is_milder or (old.attempt.outcome == new.attempt.outcome and new.covers(old.recipe))

    @functools.cached_property
    def singles(self) -> list[list[tuple[Change, ...]]]:
        """The changes other than of sizes, in lists that take turns."""
        example, vary = self.example, self.vary
        of_values = [change for change in values.changes(example) if change.kind in vary]
        makers = {"scalars": settings.scalars, "layouts": settings.layouts, "calls": settings.calls}
        singles: list[list[tuple[Change, ...]]] = [
            [(change,) for change in make(example)] for kind, make in makers.items() if kind in vary
        ]
        singles += [settings.parameters(example, self.notes)] if "parameters" in vary else []
        return singles + [[(change,) for change in of_values[half::2]] for half in (0, 1)]

    def recipes(self) -> Iterator[Recipe]:
        """Each kind of change in turn, so that few tries still cover them all; and mixtures."""
        example, base, singles = self.example, self.base, self.singles
        shapes = (Recipe(sizes) for sizes in self.shapes.singles(base) if sizes is not None)
        random = example.random("mixtures")

        def mixtures() -> Iterator[Recipe]:
            kinds = [own for own in singles if own and own[0][0].kind != "calls"]
            for _ in range(1 << 16):
                chosen = [kinds[nth] for nth in random.permutation(len(kinds))[: random.integers(3)]]
                changes = [change for own in chosen for change in own[random.integers(len(own))]]
                # Two changes of values make values that neither was chosen for.
                extra = [change for change in changes if change.kind in ("values", "specials")][1:]
                if (sizes := self.shapes.mixed(base, random)) is not None:
                    yield Recipe(sizes, tuple(change for change in changes if change not in extra))

        queues = [shapes, shapes, *((Recipe(base, changes) for changes in own) for own in singles), mixtures()]
        return (recipe for row in itertools.zip_longest(*queues) for recipe in row if recipe is not None)

    def drop_chance_failures(self) -> None:
        """A fault with a known cause may also show now and then without it."""
        explained = {own.attempt.outcome for own in self.failures if own.is_general}
        rare = [own for own in self.failures if own.is_by_chance and own.attempt.outcome in explained]
        self.failures = [own for own in self.failures if not any(own is other for other in rare)]
        self.notes += [f"it also fails, perhaps from the same fault, when {own.trigger}" for own in rare]

    def hunt(self, tries: int) -> None:
        self.control()
        self.example.movable = self.example.movable if "shapes" in self.vary else []
        self.shapes.measure()
        self.find_base()
        work, ties = 0.0, -1
        # Sizes that the kernel takes to be equal then move together, which makes new calls of the earlier changes.
        while ties < len(self.shapes.leaders):
            ties = len(self.shapes.leaders)
            for recipe in itertools.islice(self.recipes(), 8 * tries + 256):
                if len(self.tries) >= tries or ties < len(self.shapes.leaders):
                    break
                if len(self.failures) >= MAX_FAULTS or self.repeats.total() >= MAX_REPEATS:
                    self.notes.append(f"so many calls fail that the hunt ended after {len(self.tries)} tries")
                    return
                if work > tries * self.max_elements and len(self.tries) >= MIN_TRIES:
                    self.notes.append(
                        f"the calls are large, so only {len(self.tries)} were made; max_elements allows more"
                    )
                    return
                if recipe not in self.tries and recipe != Recipe(self.example.sizes) and not self.is_settled(recipe):
                    work += self.shapes.work(recipe.sizes)
                    self.counted(recipe)
        # The last try may have been cut short.
        limits.pause("hunting")
