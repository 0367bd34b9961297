"""The order of a hunt: the example, a control, the tries, and the way down to the smallest failure."""

from __future__ import annotations

import contextlib
import importlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lastbit._call.faults import noticing_faults
from lastbit._call.modules import is_module
from lastbit._hunt import settings, triggers, values
from lastbit._hunt.attempts import Attempt, attempt
from lastbit._hunt.drafts import Change, Draft, Recipe, Shape, values_of
from lastbit._hunt.example import Example
from lastbit._hunt.shapes import HANDY, Shapes
from lastbit._hunt.subject import Subject, surveyed

# A call that cannot be made smaller still gets this many tries, whatever they cost.
FEWEST_TRIES = 32
# The calls that shrinking and finding the trigger may take, beyond the tries.
MOST_FOLLOW_UPS = 160
# And those that test the trigger at other sizes.
MOST_TRIGGER_TESTS = 64
# After lost digits the hunt goes on for a bug, but each failure takes long to judge.
MOST_LOSSY = 3


class Search:
    def __init__(self, subject: Subject, seed: int, vary: Collection[str], max_elements: int) -> None:
        self.subject, self.vary, self.max_elements = subject, vary, max_elements
        self.example = Example(subject, seed)
        self.shapes = Shapes(self.example, max_elements)
        self.has_nan = any(np.isnan(values_of(y)).any() for y in self.example.results if y.is_float)
        self.base = self.example.sizes
        self.attempts: dict[Recipe, Attempt] = {}
        self.tried: Counter[str] = Counter()
        self.notes: list[str] = []
        self.follow_ups = MOST_FOLLOW_UPS

    def on_draft(self, draft: Draft, changes: tuple[Change, ...] = (), thorough: bool = False) -> Attempt:
        call = self.example.call(draft)
        described = "; ".join([self.example.describe(call), *(change.words for change in changes[:3])])
        self.subject.announce(described)
        try:
            with noticing_faults(f"in the hunt, on {described}"):
                return attempt(self.subject, call, changes, self.has_nan, thorough)
        except Exception as error:
            raise RuntimeError(f"in the hunt, on {described}: {error}") from error

    def run(self, recipe: Recipe) -> Attempt:
        if recipe not in self.attempts:
            try:
                draft = self.example.draft(recipe)
            except ValueError:
                found = Attempt("invalid")
            else:
                # An ignored parameter or scalar can hide under rounding, where only the whole method finds it.
                is_subtle = recipe.sizes == self.base and {c.kind for c in recipe.changes} in (
                    {"parameters"},
                    {"scalars"},
                )
                found = self.on_draft(draft, recipe.changes, thorough=is_subtle)
            self.attempts[recipe] = found if found.status == "failed" else replace(found, call=None)
        return self.attempts[recipe]

    def control(self) -> None:
        """A kernel that fails on fresh values of the same kind relies on more than the example shows, such as a
        triangular matrix or statistics that belong to another input. Those inputs are then only rearranged."""
        example = self.example

        def holds(operands: dict[int, Any]) -> bool:
            return self.on_draft(Draft(operands)).status in ("passed", "undecided", "shared")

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

    def find_base(self) -> Recipe | None:
        """Most tries are on a small call, if the kernel takes one. Returns one that fails."""
        movable = self.example.movable
        for dimensions in (
            movable,
            *([nth] for nth in sorted(movable, key=lambda nth: -self.shapes.size(self.base, nth))),
        ):
            recipe = Recipe(self.shapes.handy(self.base, dimensions))
            if recipe.sizes != self.base and recipe not in self.attempts:
                status = self.counted(recipe).status
                if status == "failed":
                    return recipe
                self.base = recipe.sizes if status in ("passed", "undecided", "shared") else self.base
        return None

    def counted(self, recipe: Recipe) -> Attempt:
        found, kinds = self.run(recipe), {change.kind for change in recipe.changes}
        kinds |= {"shapes"} if recipe.sizes != self.base else set()
        self.tried[kinds.pop() if len(kinds) == 1 else "mixed"] += found.status in ("passed", "failed")
        return found

    def recipes(self) -> Iterator[Recipe]:
        """Each kind of change in turn, so that few tries still cover them all; and mixtures."""
        example, base, vary = self.example, self.base, self.vary
        of_values = [change for change in values.changes(example) if change.kind in vary]
        makers = {"scalars": settings.scalars, "layouts": settings.layouts, "calls": settings.calls}
        singles: list[list[tuple[Change, ...]]] = [
            [(change,) for change in make(example)] for kind, make in makers.items() if kind in vary
        ]
        singles += [settings.parameters(example, self.notes)] if "parameters" in vary else []
        singles += [[(change,) for change in of_values[half::2]] for half in (0, 1)]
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

    def first_failure(self, tries: int) -> Recipe | None:
        """The first `wrong` call, or else the first `lossy` one."""
        self.control()
        self.example.movable = self.example.movable if "shapes" in self.vary else []
        self.shapes.measure()
        worst, work = self.find_base(), 0.0
        for recipe in self.recipes() if worst is None or self.attempts[worst].verdict != "wrong" else ():
            if sum(found.status == "failed" for found in self.attempts.values()) >= MOST_LOSSY:
                break
            if len(self.attempts) >= tries or (worst and self.attempts[worst].verdict == "wrong"):
                break
            if work > tries * self.max_elements and len(self.attempts) >= FEWEST_TRIES:
                self.notes.append(
                    f"the calls are large, so only {len(self.attempts)} were made; max_elements allows more"
                )
                break
            # Once digits are lost, only a bug is worse, and more extreme values would show none.
            is_more_of_it = worst and any(c.kind == "values" and c.edit and not c.plants for c in recipe.changes)
            if recipe in self.attempts or recipe == Recipe(self.example.sizes) or is_more_of_it:
                continue
            work += self.shapes.work(recipe.sizes)
            found = self.counted(recipe)
            worst = recipe if found.status == "failed" and (worst is None or found.verdict == "wrong") else worst
        if worst is None:
            self.note_same_calls()
        return worst

    def follow_up(self, recipe: Recipe) -> Attempt:
        if recipe in self.attempts or self.follow_ups <= 0:
            return self.attempts.get(recipe, Attempt("undecided"))
        found = self.run(recipe)
        # A large call that does not pass takes as long to judge as many that do.
        is_slow = found.record and found.status != "passed" and self.shapes.work(recipe.sizes) > 8 * HANDY
        self.follow_ups -= 12 if is_slow else 1
        return found

    def essentials(self, recipe: Recipe) -> Recipe:
        """Without the changes, and the sizes, that the failure does not need."""
        verdict = self.attempts[recipe].verdict

        def kept(simpler: Recipe) -> Recipe:
            found = self.follow_up(simpler)
            return simpler if (found.status, found.verdict) == ("failed", verdict) else recipe

        recipe = kept(replace(recipe, sizes=self.base))
        while len(recipe.changes) > 4:
            count, half = len(recipe.changes), len(recipe.changes) // 2
            for part in (recipe.changes[:half], recipe.changes[half:]):
                recipe = kept(replace(recipe, changes=part)) if len(recipe.changes) == count else recipe
            if len(recipe.changes) == count:
                break
        for change in recipe.changes[:16]:
            recipe = kept(replace(recipe, changes=tuple(own for own in recipe.changes if own is not change)))
        for dimension in self.example.movable:
            usual = self.shapes.moved(recipe.sizes, dimension, self.shapes.size(self.base, dimension))
            is_affordable = self.shapes.work(usual) <= max(4 * self.shapes.work(recipe.sizes), self.max_elements)
            recipe = kept(replace(recipe, sizes=usual)) if is_affordable else recipe
        return recipe

    def plainest(self, recipe: Recipe) -> Recipe:
        """Other sizes or values may bring an empty segment or a repeated index. That may be the cause."""
        example, verdict = self.example, self.attempts[recipe].verdict
        drafts = example.draft(recipe), example.resized(self.base)
        for change in values.changes(example):
            if change.is_met is None:
                continue
            (nth,) = change.targets
            failing, usual = ((draft.operands.get(nth) or example.sources[nth].operand).values for draft in drafts)
            if change.is_met(failing) and not change.is_met(usual):
                rest = tuple(own for own in recipe.changes if own.kind != "values" or nth not in own.targets)
                plain = Recipe(self.base, (*rest, change))
                found = self.follow_up(plain)
                is_alike = (found.status, found.verdict) == ("failed", verdict)
                if is_alike and self.follow_up(Recipe(self.base, rest)).status == "passed":
                    return plain
        return recipe

    def shrunk(self, recipe: Recipe, verdict: str) -> Recipe:
        def fails(sizes: list[int]) -> bool:
            found = self.follow_up(replace(recipe, sizes=tuple(sizes)))
            return (found.status, found.verdict) == ("failed", verdict)

        sizes: Shape = tuple(self.example.dimensions.shrink(recipe.sizes, self.example.movable, fails))
        return replace(recipe, sizes=sizes)

    def explained(self, recipe: Recipe) -> tuple[Recipe, str]:
        """The smallest failing call, and what triggers the failure."""
        smallest = self.shrunk(recipe, self.attempts[recipe].verdict)
        probes = triggers.Probes(self.shapes, recipe, self.follow_up)
        clauses = probes.clauses(self.base, smallest.sizes)
        # The search for a limit may have met a smaller size that fails.
        alike = (
            own.sizes
            for own, found in self.attempts.items()
            if own.changes == recipe.changes and found.status == "failed"
        )
        least = replace(recipe, sizes=tuple(map(min, zip(*alike, strict=True))))
        found = self.follow_up(least)
        smallest = least if (found.status, found.verdict) == ("failed", self.attempts[recipe].verdict) else smallest
        self.follow_ups = MOST_TRIGGER_TESTS
        conditions = probes.tested(clauses, smallest.sizes)
        if conditions is None or not (conditions or recipe.changes):
            conditions = [f"the call is {self.example.describe(self.example.call(self.example.draft(recipe)))}"]
        words = [change.words for change in recipe.changes]
        words = words if len(words) <= 3 else [*words[:2], f"{len(words) - 2} more"]
        return smallest, " and ".join(conditions + words)
