"""One pair of calls: its verdict, and what the verdict alone cannot know about weights, overflow and dropout."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from lastbit._adapters.torch_adapter import dtype_name
from lastbit._models import choices, padding, repeats
from lastbit._models.calls import described
from lastbit._models.following import Pair
from lastbit._models.judging import Trial
from lastbit._models.outcome import Outcome
from lastbit._models.sides import Model
from lastbit._models.unit import ORIGINAL, PORT, Unit
from lastbit._models.values import INSIDE, broken_elements, is_same
from lastbit._models.weights import Weights

# Several modules are judged as one up to this many weights.
LARGEST_GROUP = 1 << 28
# A rounded buffer is at fault if it moves a result by more than this many roundings.
ROUNDINGS_OF_BUFFER = 8


@dataclass
class Examined:
    outcome: Outcome
    # None where nothing was run.
    trial: Trial | None = None
    # The distance between the two sides on the port's inputs.
    own: float | None = None


def obstacle(pair: Pair) -> Outcome | None:
    port, original = pair.port, pair.original
    if original.error or original.obstacle:
        return Outcome.undecided(
            f"the original raises {original.error}" if original.error else f"in the original, {original.obstacle}",
        )
    if port.error:
        return Outcome.error(f"it raises {port.error}")
    if port.obstacle:
        return Outcome.undecided(port.obstacle)
    if port.is_unrecorded:
        passed_on = {theirs for child in pair.children for _, _, theirs in child.results()}
        if any(x not in passed_on for name, x in original.outputs.items() if INSIDE not in name):
            return Outcome.undecided("the dump is partial: it does not hold the model's result")
    elif pair.is_misshapen or (original.outputs and next(iter(original.outputs)) not in pair.outputs):
        ours, theirs = (
            ", ".join(str(list(x.shape)) for x in list(call.outputs.values())[:3]) for call in (port, original)
        )
        if all(x.dtype is not None for x in original.outputs.values()):
            return Outcome.plain("malformed", f"it returns {ours or 'no tensor'}, and the original {theirs}")
        return Outcome.undecided("it returns a complex or sparse tensor")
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
) -> Examined:
    """`probed` has the paths of the units that passed their reruns, by what `repeats` knows them by."""
    if (outcome := obstacle(pair)) is not None:
        return Examined(outcome, own=math.inf if pair.is_misshapen else None)
    unit = Unit(pair, weights, whole=whole, caches=caches)
    if not unit.outputs:
        return Examined(
            Outcome.plain("no_arithmetic", "its own code only passes tensors along, as the original's does"), own=0
        )
    size = sum(weight.value.numel() for weight in unit.weights.values())
    if size > LARGEST_GROUP and len(unit.calls[ORIGINAL]) > 1:
        reason = (
            f"{len(unit.calls[ORIGINAL]) - 1} calls inside it have no partner, too many to judge as one: give a mapping"
        )
        return Examined(Outcome.undecided(reason))
    unit.ignored = padding.arbitrary_elements(unit)
    try:
        trial, outcome = judged(unit, grad, borrows, probed)
    except Exception as error:
        # Its own code may need more of the modules inside it than their results.
        if unit.pinned and not borrows:
            return examine(pair, weights, grad, whole=True)
        return Examined(Outcome.undecided(f"it cannot be run again by itself: {described(error)}"))
    # What it hands on may lie in an order that no formula fixes, as after a sort with ties.
    if outcome.verdict == "undecided" and unit.pinned and not (borrows or unit.is_mended):
        together = examine(pair, weights, grad, whole=True)
        if together.outcome.passes:
            return together
    for name in trial.leaves if outcome.passes else ():
        if name in unit.weights and (other := weights.lost_tie(unit.weights[name])):
            said = (
                f"{unit.weights[name].partner} is not tied to {other} as in the original, so it gets another gradient"
            )
            outcome = outcome.because("other_weights", "weights", said)
    if unit.ignored:
        count = sum(int(where.sum()) for where in unit.ignored.values())
        outcome.record["skipped"] = [*outcome.record.get("skipped", ()), f"{count} elements: their rows are all masked"]
    own = unit.own_difference()
    return Examined(with_rounded_buffers(unit, with_weights(unit, with_overflow(unit, outcome)), own), trial, own)


def judged(unit: Unit, grad: bool, borrows: bool, probed: dict[Hashable, str] | None) -> tuple[Trial, Outcome]:
    port = unit.sides[PORT]
    trial = Trial(unit, grad and port.can_run, borrows=borrows)
    if trial.is_random():
        return trial, Outcome.undecided("its result is random, as with dropout left on: call eval() on both models")
    if unit.is_mended and not port.can_run:
        return trial, Outcome.undecided("its recorded inputs already hold NaN or infinity")
    key = None if borrows or probed is None else repeats.signature(trial)
    if probed and key in probed and (outcome := trial.recorded()).passes:
        outcome.record["skipped"] = [f"reruns: both sides make the same calls as in {probed[key]}, which passed them"]
        return trial, outcome
    outcome = trial.replayed() if port.can_run else trial.recorded()
    if probed is not None and key is not None and outcome.passes:
        probed[key] = unit.pair.port.path
    if outcome.passes:
        is_first = port.can_run and all(call.nth == 0 for call in unit.calls[PORT])
        if is_first and not (borrows or unit.is_mended or trial.repeats_its_record()):
            in_model = Trial(unit, grad=False)
            if (recorded := in_model.recorded()).accuses:
                return in_model, recorded.noting(
                    "in_model", "it passes by itself, but not in the run of the whole model"
                )
        return trial, outcome
    # In its own dtype the original has the range that the port lacks.
    lacks_range = unit.adapts and "overflow" in outcome.kinds()
    if outcome.record.get("row") != "no_truth" and not lacks_range and (runs := trial.runs_alike()):
        said = f"it has the original's bits in {runs} of {runs} runs, and both are {outcome.verdict}"
        return trial, outcome.because("shared_with_original", "shared", f"{said}: {outcome.record['reason']}")
    if not isinstance(port, Model):
        return trial, outcome
    if port.framework == "torch" and (surroundings := choices.pinning(unit)):
        with contextlib.suppress(Exception):
            pinned = Trial(unit, grad, borrows=borrows, surroundings=surroundings)
            return pinned, pinned.replayed()
    original = unit.sides[ORIGINAL]
    assert isinstance(original, Model)
    if port.modules[unit.pair.port.path].training and not original.modules[unit.pair.original.path].training:
        outcome = outcome.caused_by("training", "it is in training mode, and the original is not")
    return trial, outcome


def with_overflow(unit: Unit, outcome: Outcome) -> Outcome:
    """Infinity is the right rounding of a number that is too large. But the original has no such limit."""
    for name in unit.outputs if not (unit.is_mended or outcome.accuses) else ():
        ours, theirs = unit.recorded(name, PORT), unit.recorded(name, ORIGINAL)
        if count := broken_elements(ours, theirs):
            largest = float(theirs.double().nan_to_num(0, 0, 0).abs().max())
            said = f"{count} elements of {name} are not finite in {dtype_name(ours.dtype)}"
            return outcome.because("overflow", "overflow", f"{said}, where the original's reach {largest:.3g}")
    return outcome


def with_rounded_buffers(unit: Unit, outcome: Outcome, own: float) -> Outcome:
    """A cast of a whole model rounds its buffers too. Both sides were judged with those, so a far larger distance
    between the two is what that rounding costs, as with the frequencies of a rotary embedding."""
    port = unit.sides[PORT]
    if not (outcome.passes and isinstance(port, Model)):
        return outcome
    for weight in unit.weights.values():
        if weight.is_narrowed and weight.partner not in port.parameters:
            rounding = max(torch.finfo(weight.value.dtype).eps, outcome.record.get("resolution", 0.0))
            if math.inf > own > ROUNDINGS_OF_BUFFER * rounding:
                said = f"{weight.partner} is the original's, rounded to {dtype_name(weight.value.dtype)}"
                return outcome.because(
                    "rounded_weights", "weights", f"{said}, which moves the result by {own:.2g} of its norm"
                )
    return outcome


def has_same_code(unit: Unit) -> bool:
    (port, original), ours, theirs = unit.sides, unit.pair.port.path, unit.pair.original.path
    if not (isinstance(port, Model) and isinstance(original, Model)):
        return port.kinds.get(ours) == original.kinds[theirs]
    is_altered = port.is_altered[ours] or original.is_altered[theirs]
    return type(port.modules[ours]) is type(original.modules[theirs]) and not is_altered


def with_weights(unit: Unit, outcome: Outcome) -> Outcome:
    """Other code may keep its weights in another form, so there only the result counts."""
    port, is_same_code = unit.sides[PORT], has_same_code(unit)
    for weight in reversed(unit.weights.values()):
        said, value = weight.difference, weight.value
        is_square = value.ndim == 2 and value.shape[0] == value.shape[1] and not is_same(value, value.T)
        owner = (weight.partner or "").rpartition(".")[0]
        wants_transposed = port.framework == "paddle" and port.kinds.get(owner) == "Linear"
        if weight.is_shared and is_square and weight.is_transposed != wants_transposed and outcome.accuses:
            how = "unchanged, but Paddle's Linear needs its transpose" if wants_transposed else "transposed"
            said = f"{weight.partner} is the original's, {how}"
        if said is None or not value.is_floating_point():
            continue
        is_own = is_same_code and weight.name.rpartition(".")[0] == unit.pair.original.path
        # A choice that these inputs do not flip, others will.
        matters = outcome.accuses or (is_own and any(not y.recorded[ORIGINAL].is_float for y in unit.outputs.values()))
        if weight.is_rounded and matters and all(x.is_rounded for x in unit.weights.values() if x.difference):
            outcome = outcome.because("rounded_weights", "weights", said)
        elif not weight.is_rounded and (
            is_own or (outcome.verdict == "wrong" and outcome.record.get("row") != "edit" and weight.is_shared)
        ):
            outcome = outcome.because("other_weights", "weights", said)
        else:
            outcome = outcome.noting("weights", said)
    return outcome


def rounding_of(unit: Unit) -> float:
    """The coarsest rounding in the unit."""
    dtypes = [given.value.dtype for given in unit.inputs.values()] + [unit.dtype_of(y) for y in unit.outputs.values()]
    return max((torch.finfo(x).eps for x in dtypes if x.is_floating_point), default=0.0) or math.ulp(1.0)
