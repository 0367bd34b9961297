"""One pair of calls: its verdict, and what the verdict alone cannot know about weights, overflow and dropout."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch

from lastbit._adapters.torch_adapter import dtype_name
from lastbit._models import choices, padding, repeats, schemes
from lastbit._models.calls import described
from lastbit._models.differences import with_rounded_weights, with_weights
from lastbit._models.following import Pair
from lastbit._models.judging import Trial
from lastbit._models.replay import Replay
from lastbit._models.sides import Model, assigned
from lastbit._models.unit import ORIGINAL, PORT, Unit
from lastbit._models.values import INSIDE, broken_elements, distance, is_same
from lastbit._models.weights import Weights
from lastbit._results.outcome import Outcome

# Several modules are judged as one up to this many weights.
MAX_GROUP = 1 << 28
# A bug in one of so many modules with weights can hide in the rounding of the others, unless that is this small.
MANY_MODULES, FINE_RESOLUTION = 8, 1e-3


@dataclass
class Examined:
    outcome: Outcome
    # None where nothing was run.
    trial: Trial | None = None
    # The distance between the two sides on the port's inputs.
    own: float | None = None


def obstacle(pair: Pair, is_parallel: bool) -> Outcome | None:
    port, original = pair.port, pair.original
    if original.error:
        return Outcome.undecided("reference_fails", f"the original raises {original.error}")
    if original.obstacle:
        return Outcome.undecided("reference_fails", f"in the original, {original.obstacle}")
    if port.error:
        return Outcome.without_verdict("error", f"it raises {port.error}")
    if port.obstacle:
        return Outcome.undecided("other_module" if any(x.error for x in port.walk()) else "partial_dump", port.obstacle)
    if port.is_unrecorded:
        passed_on = {theirs for child in pair.children for _, _, theirs in child.results()}
        if any(x not in passed_on for name, x in original.outputs.items() if INSIDE not in name):
            return Outcome.undecided("partial_dump", "the dump is partial: it does not hold the model's result")
    elif pair.is_misshapen or (original.outputs and next(iter(original.outputs)) not in pair.outputs):
        ours, theirs = (
            ", ".join(str(list(x.shape)) for x in list(call.outputs.values())[:3]) for call in (port, original)
        )
        if is_parallel:
            return Outcome.undecided("not_gathered", f"it returns {ours}, and the original {theirs}")
        if all(x.dtype is not None for x in original.outputs.values()):
            return Outcome.of_fact("malformed", f"it returns {ours or 'no tensor'}, and the original {theirs}")
        return Outcome.undecided("result_type", "it returns a complex or sparse tensor")
    return None


def examine(
    pair: Pair,
    weights: Weights,
    grad: bool,
    *,
    whole: bool = False,
    borrows: bool = False,
    caches: bool = True,
    probed: dict[Hashable, str] | None = None,
    precision: str | None = None,
    is_right_inside: bool = False,
) -> Examined:
    """`probed` has the paths of the units that passed their reruns, by what `repeats` knows them by.

    `is_right_inside` says that all modules inside it have passed, so that a fault of the whole is its own."""
    if (outcome := obstacle(pair, weights.port.is_parallel)) is not None:
        return Examined(outcome, own=math.inf if pair.is_misshapen else None)
    unit = Unit(pair, weights, whole=whole, caches=caches)
    if not unit.outputs:
        return Examined(
            Outcome.of_fact("no_arithmetic", "its own code only passes tensors along, as the original's does"), own=0
        )
    size = sum(weight.value.numel() for weight in unit.weights.values())
    if size > MAX_GROUP and len(unit.calls[ORIGINAL]) > 1:
        reason = f"{len(unit.calls[ORIGINAL]) - 1} calls inside it have no partner, too many to judge as one"
        return Examined(Outcome.undecided("unpaired", reason))
    unit.ignored = padding.arbitrary_elements(unit)
    try:
        is_repeatable, plain = borrows or repeats_its_record(unit), None
        if not (precision and schemes.is_quantised(unit) and is_repeatable):
            plain = (judged if is_repeatable else judged_by_record)(unit, grad, borrows, probed)
        if plain is not None and (precision is None or plain[1].passes):
            trial, outcome = plain
        else:
            trial, outcome = schemes.with_precision(unit, grad, str(precision), plain)
    except Exception as error:
        # Its own code may need more of the modules inside it than their results.
        if unit.pinned and not borrows:
            return examine(pair, weights, grad, whole=True, precision=precision)
        return Examined(Outcome.undecided("not_rerun", f"it cannot be run again by itself: {described(error)}"))
    # What it hands on may lie in an order that no formula fixes, as after a sort with ties.
    is_open = outcome.row in ("no_power", "no_truth") or (is_right_inside and has_open_order(trial, weights))
    if is_open and unit.pinned and not (borrows or unit.is_mended):
        together = examine(pair, weights, grad, whole=True, precision=precision)
        if together.outcome.passes or (is_right_inside and together.outcome.is_at_fault):
            return together
    for name in trial.leaves if outcome.passes else ():
        if name in unit.weights and (other := weights.lost_tie(unit.weights[name])):
            said = (
                f"{unit.weights[name].partner} is not tied to {other} as in the original, so it gets another gradient"
            )
            outcome = outcome.because("other_weights", "weights", said)
    if unit.ignored:
        count = sum(int(where.sum()) for where in unit.ignored.values())
        outcome.record["skipped"] = [
            *outcome.record.get("skipped", ()),
            f"{count} elements: their rows are all masked, or not in the port",
        ]
    own = unit.own_difference()
    outcome = with_rounded_weights(unit, with_weights(unit, with_overflow(unit, outcome), precision), own)
    if outcome.passes:
        weights.reshaped |= {x.name for x in unit.weights.values() if x.difference}
    return Examined(outcome if whole else unless_too_coarse(unit, outcome), trial, own)


def has_open_order(trial: Trial, weights: Weights) -> bool:
    """Whether it has no formula with the modules inside it pinned, and has one as a whole."""
    if not (trial.problem.native.obstacle and trial.unit.pinned):
        return False
    with contextlib.suppress(Exception):
        return not Trial(Unit(trial.unit.pair, weights, whole=True), grad=False).problem.native.obstacle
    return False


def unless_too_coarse(unit: Unit, outcome: Outcome) -> Outcome:
    """Where little is paired, most of the model is one unit."""
    owners = {name.rpartition(".")[0] for name in unit.original.parameters}
    inside, every = (
        sum(x.path in owners for x in calls) for calls in (unit.calls[ORIGINAL], unit.pair.root.original.walk())
    )
    resolution = outcome.record.get("resolution") or 0
    if outcome.passes and inside >= MANY_MODULES and 2 * inside > every and resolution > FINE_RESOLUTION:
        return Outcome.undecided(
            "coarse",
            f"{inside} of the original's {every} calls with weights have no partner, and a bug in one of them can hide "
            "in the rounding of the others",
        )
    return outcome


def rerun(unit: Unit, needs_model: bool, given: dict[str, torch.Tensor] | None = None) -> list[torch.Tensor] | None:
    """The port's outputs, by itself or inside its model. None if it raises."""
    unit.needs_model = needs_model
    with contextlib.suppress(Exception):
        return list(Replay(unit, PORT).once(others=given).values())
    return None


def are_same(first: list[torch.Tensor] | None, second: list[torch.Tensor] | None) -> bool:
    """But for the last bits, which other strides or atomic additions change."""

    def is_near(a: torch.Tensor, b: torch.Tensor) -> bool:
        return distance(a, b) <= (max(torch.finfo(b.dtype).eps / 2, 1e-5) if b.is_floating_point() else 0)

    return first is not None and second is not None and all(map(is_near, first, second))


def repeats_its_record(unit: Unit) -> bool:
    """Chooses how the port's side is run again. A module may read what is in none of its arguments, such as a paged
    cache, and then only a run inside the model is the call that was recorded. False if no way gives the record."""
    if unit.is_mended or not unit.can_run or unit.sides[PORT].framework != "torch" or unit.pair.parent is None:
        return True
    record, is_stepwise = [unit.recorded(name, PORT) for name in unit.outputs], len(unit.pair.port.steps) > 1
    if not is_stepwise and are_same(rerun(unit, False), record):
        return True
    # One rank cannot run a parallel model.
    if any(call.is_distributed for call in unit.pair.root.port.walk()):
        return is_stepwise and are_same(rerun(unit, False), record)
    if not are_same(rerun(unit, True), record):
        unit.needs_model = False
        return False
    # By itself, a later step may see the recorded cache and not what the earlier steps have just made.
    halves = {name: x.value / 2 for name, x in unit.inputs.items() if not x.is_held and x.value.is_floating_point()}
    unit.needs_model = not (is_stepwise and are_same(rerun(unit, True, halves), rerun(unit, False, halves)))
    return True


def judged_by_record(
    unit: Unit, grad: bool, borrows: bool, probed: dict[Hashable, str] | None
) -> tuple[Trial, Outcome]:
    """Its other runs may pass, as with atomic additions. If they do not, they may not be the call that was recorded."""
    with contextlib.suppress(Exception):
        if (result := judged(unit, grad, borrows, probed))[1].passes or "in_model" in result[1].kinds():
            return result
    unit.can_run = False
    trial, outcome = judged(unit, grad, borrows, probed)
    said = "it does not give its recorded result when it is run again, so only that was judged"
    return trial, outcome.with_finding("not_rerun", said) if outcome.passes else outcome


def judged(unit: Unit, grad: bool, borrows: bool, probed: dict[Hashable, str] | None) -> tuple[Trial, Outcome]:
    port = unit.sides[PORT]
    trial = Trial(unit, grad and unit.can_run, borrows=borrows)
    if trial.is_random():
        return trial, Outcome.undecided("dropout", "its result is random, as with dropout left on")
    if unit.is_mended and not unit.can_run:
        return trial, Outcome.undecided("not_finite_input", "its recorded inputs already hold NaN or infinity")
    key = None if borrows or probed is None else repeats.signature(trial)
    if probed and key in probed and (outcome := trial.recorded()).passes:
        outcome.record["skipped"] = [f"reruns: both sides make the same calls as in {probed[key]}, which passed them"]
        return trial, outcome
    outcome = trial.replayed() if unit.can_run else trial.recorded()
    if probed is not None and key is not None and outcome.passes:
        probed[key] = unit.pair.port.path
    if outcome.passes:
        is_first = unit.can_run and all(call.nth == 0 for call in unit.calls[PORT])
        if is_first and not (borrows or unit.is_mended or trial.repeats_its_record()):
            in_model = Trial(unit, grad=False)
            if (recorded := in_model.recorded()).is_at_fault:
                return in_model, recorded.with_finding(
                    "in_model", "it passes by itself, but not in the run of the whole model"
                )
        return trial, outcome
    # In its own dtype the original has the range that the port lacks.
    lacks_range = unit.adapts and "overflow" in outcome.kinds()
    if outcome.row != "no_truth" and not lacks_range and (runs := trial.runs_alike()):
        said = f"it has the original's bits in {runs} of {runs} runs, and both are {outcome.verdict}"
        return trial, outcome.because("shared_with_original", "shared", f"{said}: {outcome.reason}")
    if not isinstance(port, Model):
        return trial, outcome
    if port.framework == "torch" and unit.can_run and (surroundings := choices.pinning(unit)):
        with contextlib.suppress(Exception):
            pinned = Trial(unit, grad, borrows=borrows, surroundings=surroundings)
            return pinned, pinned.replayed()
    original = unit.sides[ORIGINAL]
    assert isinstance(original, Model)
    if not original.modules[unit.pair.original.path].training and depends_on_training(unit, port):
        outcome = outcome.caused_by("training", "it is in training mode, and the original is not")
    return trial, outcome


def depends_on_training(unit: Unit, port: Model) -> bool:
    """Whether it is in training mode, and gives other results in eval mode."""
    modules = [module for call in unit.calls[PORT] if (module := port.modules[call.path]).training]
    if not modules or port.framework != "torch":
        return bool(port.modules[unit.pair.port.path].training)

    @contextlib.contextmanager
    def evaluating() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in modules:
                stack.enter_context(assigned(vars(module), "training", False))
            yield

    with contextlib.suppress(Exception):
        outputs = Replay(unit, PORT, surroundings=evaluating).once()
        return not all(is_same(y, unit.recorded(name, PORT)) for name, y in outputs.items())
    return False


def with_overflow(unit: Unit, outcome: Outcome) -> Outcome:
    """Infinity is the right rounding of a number that is too large. But the original has no such limit."""
    for name in unit.outputs if not (unit.is_mended or outcome.is_at_fault) else ():
        ours, theirs = unit.recorded(name, PORT), unit.recorded(name, ORIGINAL)
        if count := broken_elements(ours, theirs):
            largest = float(theirs.double().nan_to_num(0, 0, 0).abs().max())
            said = f"{count} elements of {name} are not finite in {dtype_name(ours.dtype)}"
            return outcome.because("overflow", "overflow", f"{said}, where the original's reach {largest:.3g}")
    return outcome


def rounding_of(unit: Unit) -> float:
    """The coarsest rounding in the unit."""
    dtypes = [given.value.dtype for given in unit.inputs.values()] + [unit.dtype_of(y) for y in unit.outputs.values()]
    return max((torch.finfo(x).eps for x in dtypes if x.is_floating_point), default=0.0) or math.ulp(1.0)
