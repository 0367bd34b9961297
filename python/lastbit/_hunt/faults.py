"""From a failing call to a fault: what the failure needs, the smallest call, and the trigger."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from lastbit._hunt import chance, triggers, values
from lastbit._hunt.attempts import Attempt
from lastbit._hunt.drafts import Recipe, Shape
from lastbit._hunt.example import Example
from lastbit._hunt.shapes import QUICK_CALL_WORK, Shapes

# The calls that shrinking and finding the trigger may take for each fault, beyond the tries.
MAX_FOLLOW_UPS = 160
# And those that test the trigger at other sizes, and with other values.
MAX_TRIGGER_TESTS = 64

# The worst first.
OUTCOMES = ("wrong", "crashed", "timeout", "lossy")


@dataclass(frozen=True)
class Failure:
    """A fault, as the search knows it."""

    recipe: Recipe
    attempt: Attempt
    smallest: Recipe
    trigger: str
    # The sizes at which it fails, given the recipe's changes. None if no rule is known.
    region: Callable[[Shape], bool] | None = None
    # Two dimensions that the kernel takes to be equal.
    tie: tuple[int, int] | None = None
    # Whether the trigger says more than which calls were seen to fail.
    is_general: bool = False
    is_by_chance: bool = False

    @property
    def rank(self) -> tuple[int, bool]:
        return OUTCOMES.index(self.attempt.outcome), self.region is None

    def has_changes_in(self, recipe: Recipe) -> bool:
        return all(any(own.is_part_of(other) for other in recipe.changes) for own in self.recipe.changes)

    def covers(self, recipe: Recipe) -> bool:
        return self.region is not None and self.region(recipe.sizes) and self.has_changes_in(recipe)


class Search(Protocol):
    """What an inquiry needs of the search that found its failure."""

    example: Example
    shapes: Shapes
    base: Shape
    attempts: dict[Recipe, Attempt]
    failures: list[Failure]

    def run(self, recipe: Recipe, expects: str = "") -> Attempt: ...


class Inquiry:
    """The further calls for one failure. Those that an earlier fault explains tell nothing about this one."""

    def __init__(self, search: Search, recipe: Recipe) -> None:
        self.search, self.example, self.shapes, self.base = search, search.example, search.shapes, search.base
        self.outcome, self.budget = search.attempts[recipe].outcome, MAX_FOLLOW_UPS
        self.earlier = list(search.failures)

    def follow_up(self, recipe: Recipe) -> Attempt:
        search, covering = self.search, {own.attempt.outcome for own in self.earlier if own.covers(recipe)}
        if covering - {"lossy"} or (recipe not in search.attempts and self.budget <= 0):
            return Attempt("undecided")
        is_new, found = recipe not in search.attempts, search.run(recipe, self.outcome)
        # A large call that does not pass takes as long to judge as many that do.
        is_slow = found.record and found.status != "passed" and self.shapes.work(recipe.sizes) > 8 * QUICK_CALL_WORK
        self.budget -= is_new * (12 if is_slow else 4 if found.outcome == "timeout" else 1)
        is_alike = found.outcome == self.outcome or (
            {found.outcome, self.outcome} <= {"wrong", "lossy"} and not covering
        )
        return found if found.status != "failed" or is_alike else Attempt("undecided")

    def fails(self, recipe: Recipe) -> bool | None:
        return {"passed": False, "failed": True}.get(self.follow_up(recipe).status)

    def fails_alike(self, recipe: Recipe) -> bool:
        found = self.follow_up(recipe)
        return (found.status, found.outcome) == ("failed", self.outcome)

    def essentials(self, recipe: Recipe) -> Recipe:
        """Without the changes, and the sizes, that the failure does not need."""

        def kept(simpler: Recipe) -> Recipe:
            return simpler if self.fails_alike(simpler) else recipe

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
            is_affordable = self.shapes.work(usual) <= max(4 * self.shapes.work(recipe.sizes), self.shapes.max_elements)
            recipe = kept(replace(recipe, sizes=usual)) if is_affordable else recipe
        return recipe

    def plainest(self, recipe: Recipe) -> Recipe:
        """Other sizes or values may bring an empty segment or a repeated index. That may be the cause."""
        example = self.example
        drafts = example.draft(recipe), example.resized(self.base)
        for change in values.changes(example):
            if change.is_met is None:
                continue
            (nth,) = change.targets
            failing, usual = ((draft.operands.get(nth) or example.sources[nth].operand).values for draft in drafts)
            if change.is_met(failing) and not change.is_met(usual):
                rest = tuple(own for own in recipe.changes if own.kind != "values" or nth not in own.targets)
                plain = Recipe(self.base, (*rest, change))
                is_known = any(own.covers(plain) and own.attempt.outcome == self.outcome for own in self.earlier)
                if is_known or (self.fails_alike(plain) and self.fails(Recipe(self.base, rest)) is False):
                    return plain
        return recipe

    def shrunk(self, recipe: Recipe) -> Recipe:
        def tied(sizes: list[int]) -> Recipe:
            return replace(recipe, sizes=self.shapes.tied(tuple(sizes)))

        if self.outcome == "timeout":
            return recipe
        return tied(
            self.example.dimensions.shrink(recipe.sizes, self.example.movable, lambda x: self.fails_alike(tied(x)))
        )

    def the_call(self, recipe: Recipe) -> str:
        return f"the call is {self.example.describe(self.example.call(self.example.draft(recipe)))}"

    def unexplained(self, recipe: Recipe) -> Failure:
        trigger = " and ".join([self.the_call(recipe), *words_for(recipe)])
        return Failure(recipe, self.search.attempts[recipe], recipe, trigger)

    def remainder_rule(self, recipe: Recipe, control: Recipe, rate: chance.Rate) -> triggers.Rule | None:
        """A rule for a size under which a larger call passes, as when a maximum leaves out the last tile."""

        def ever_fails(own: Recipe) -> bool | None:
            answers = (self.fails(replace(own, draw=draw, thorough=False)) for draw in range(4 * chance.MAX_DRAWS))
            return next((answer for answer in answers if answer is not False), False)

        self.budget = 8 * MAX_FOLLOW_UPS
        probes = triggers.Probes(self.shapes, recipe, control.sizes, ever_fails)
        clauses = probes.clauses(recipe.sizes)
        if len(clauses) != 1 or clauses[0].fit.is_loose:
            return None
        dimension, fit, seen = clauses[0].dimension, clauses[0].fit, clauses[0].seen
        larger = [size for size, failed in seen.items() if not failed and size > probes.own(dimension)]
        passing = replace(recipe, sizes=probes.at({dimension: min(larger, default=0)}))
        if not larger or not rate.exceeds(chance.Rate.of(self.fails, passing, chance.MAX_DRAWS)):
            return None
        words = f"{self.shapes.name(dimension)} {fit.words}"
        return triggers.Rule([words], lambda sizes: fit.holds(self.shapes.size(sizes, dimension)))

    def by_chance(self, recipe: Recipe, control: Recipe) -> Failure:
        """It fails on some draws only. More elements give chance more room, so no size is blamed for being large."""
        self.budget = MAX_FOLLOW_UPS
        rate, usual = (chance.Rate.of(self.fails, own, chance.MAX_DRAWS) for own in (recipe, control))
        share = f"on {rate.failed + 1} of {rate.judged + 1} draws of the values"
        failure, self.budget = self.unexplained(recipe), MAX_FOLLOW_UPS
        failure = replace(failure, smallest=self.shrunk(recipe))
        if rate.exceeds(usual) and recipe.sizes == control.sizes and recipe.changes:
            return replace(
                failure, trigger=f"{' and '.join(words_for(recipe))}, {share}", region=lambda _: True, is_general=True
            )
        if rate.exceeds(usual) and self.outcome == "wrong" and (rule := self.remainder_rule(recipe, control, rate)):
            trigger = f"{' and '.join([*rule.words, *words_for(recipe)])}, {share}"
            return replace(failure, trigger=trigger, region=rule.holds, is_general=True)
        return replace(failure, trigger=f"{self.the_call(recipe)}, {share}; no cause is known", is_by_chance=True)

    def explained(self, given: Recipe) -> Failure:
        # If the small call that stands in for the example fails by itself, the example is what passes.
        usual = self.example.sizes if given == Recipe(self.base) else self.base
        draws = 2 if self.outcome == "timeout" else chance.FIRST_DRAWS
        # The whole method shows a bug on values that hide it from one run.
        choices = (replace(given, thorough=thorough) for thorough in (False, True))
        steady = (x for x in choices if chance.is_steady(self.fails, x, Recipe(usual, thorough=x.thorough), draws))
        self.budget = 4 * MAX_FOLLOW_UPS
        if (recipe := next(steady, None)) is None or not self.fails(recipe):
            return self.by_chance(given, Recipe(usual))
        self.budget = MAX_FOLLOW_UPS
        smallest = self.shrunk(recipe)
        self.budget = max(self.budget, MAX_TRIGGER_TESTS)
        probes = triggers.Probes(self.shapes, recipe, usual, self.fails)
        clauses = probes.clauses(smallest.sizes)
        # The search for a limit may have met a smaller size that fails.
        alike = (sizes for sizes, failed in probes.failed.items() if failed)
        least = replace(recipe, sizes=tuple(map(min, zip(smallest.sizes, *alike, strict=True))))
        smallest = least if self.fails_alike(least) else smallest
        self.budget = 2 * MAX_TRIGGER_TESTS
        if any(map(probes.is_chance, clauses)):
            return replace(self.by_chance(recipe, Recipe(usual, thorough=recipe.thorough)), recipe=given)
        rule = probes.tested(clauses, smallest.sizes)
        failure = replace(self.unexplained(given), smallest=smallest)
        if rule is None or not (rule.words or recipe.changes):
            return failure
        trigger = " and ".join([*rule.words, *words_for(recipe)])
        tie = None if recipe.changes else rule.tie
        return replace(failure, trigger=trigger, region=rule.holds, tie=tie, is_general=rule.is_general)


def words_for(recipe: Recipe) -> list[str]:
    words = [change.words for change in recipe.changes]
    return words if len(words) <= 3 else [*words[:2], f"{len(words) - 2} more"]
