"""What a verdict cannot know about a unit's weights: how the port's differ, and what their rounding costs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping

import torch

from lastbit._adapters.torch_adapter import dtype_name
from lastbit._models.replay import Replay
from lastbit._models.results import listed
from lastbit._models.sides import Model
from lastbit._models.unit import ORIGINAL, PORT, Unit
from lastbit._models.values import distance, is_same, saturated
from lastbit._models.weights import Weight, is_quantised_copy
from lastbit._results.outcome import Outcome

# Rounded weights are harmless if they move a result by one step of their dtype, or by this many times what a rounding
# of the inputs does. Of a choice, such as a router's, they may change this share.
TIMES_INPUT_ROUNDING, CHANGED_CHOICES = 4, 0.25


def has_same_code(unit: Unit) -> bool:
    (port, original), ours, theirs = unit.sides, unit.pair.port.path, unit.pair.original.path
    if not (isinstance(port, Model) and isinstance(original, Model)):
        return port.kinds.get(ours) == original.kinds[theirs]
    is_altered = port.is_altered[ours] or original.is_altered[theirs]
    return type(port.modules[ours]) is type(original.modules[theirs]) and not is_altered


def original_with(unit: Unit, values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The original's outputs in its own dtypes, with other values for some inputs."""
    return Replay(unit, ORIGINAL, keeps_dtypes=True).once(others=values)


def typical_change(changed: torch.Tensor, usual: torch.Tensor) -> float:
    """Of the median row, since a choice may flip in a few. Of choices themselves, the share of rows that change."""
    changed, usual = (torch.atleast_2d(x).flatten(0, -2) for x in (changed, usual))
    if not usual.is_floating_point():
        rows = (changed.sort().values != usual.sort().values).any(1)
        return float(rows.sum()) / max(len(rows), 16)
    change, size = ((x.double().nan_to_num(0, 0, 0)).norm(dim=1) for x in (changed.double() - usual.double(), usual))
    return float((change / size)[size > 0].median()) if (size > 0).any() else 0.0


def with_rounded_weights(unit: Unit, outcome: Outcome, own: float) -> Outcome:
    """Both sides were judged with the port's rounded weights. The original's own precision shows what that costs, as
    with the frequencies of a rotary embedding."""
    narrowed = {label: weight for label, weight in unit.weights.items() if weight.is_narrowed}
    step = max((torch.finfo(weight.value.dtype).eps for weight in narrowed.values()), default=math.inf)
    if not (outcome.passes and math.inf > own > step):
        return outcome
    exact = {label: unit.original.weight(weight.name) for label, weight in narrowed.items()}
    generator, nudged = torch.Generator().manual_seed(0), {}
    for name, given in unit.inputs.items():
        if not given.is_held and given.value.is_floating_point():
            nudged[name] = given.value.float() * (1 + step * (torch.rand(given.value.shape, generator=generator) - 0.5))
    try:
        usual, rounded, noisy = (original_with(unit, values) for values in (exact, {}, exact | nudged))
    except Exception:
        return outcome
    for label, y in usual.items():
        floor = step if y.is_floating_point() else CHANGED_CHOICES
        if (change := typical_change(rounded[label], y)) > max(
            floor, TIMES_INPUT_ROUNDING * typical_change(noisy[label], y)
        ):
            alone = {x: distance(original_with(unit, exact | {x: w.value})[label], y) for x, w in narrowed.items()}
            worst = narrowed[max(alone, key=alone.__getitem__)]
            effect = (
                f"moves the result by {change:.2g} of its norm"
                if y.is_floating_point()
                else f"changes {change:.0%} of its choices"
            )
            said = f"{worst.partner or worst.name} is the original's, rounded to {dtype_name(worst.value.dtype)}"
            return outcome.because("rounded_weights", "weights", f"{said}, which {effect}")
    return outcome


def is_unreached(unit: Unit, label: str, weight: Weight) -> bool:
    """Whether the elements that differ play no part in these outputs. Then no other form of the code explains them."""
    if weight.missing is None or bool(weight.missing.all()):
        return False
    with contextlib.suppress(Exception):
        changed = torch.where(weight.missing, saturated(2 * weight.value.float() + 1, weight.value.dtype), weight.value)
        usual, other = original_with(unit, {}), original_with(unit, {label: changed})
        return all(is_same(y, other[name]) for name, y in usual.items())
    return False


def with_weights(unit: Unit, outcome: Outcome, precision: str | None) -> Outcome:
    """Other code may keep its weights in another form, so there only the result counts."""
    port, is_same_code = unit.sides[PORT], has_same_code(unit)
    for label, weight in reversed(unit.weights.items()):
        said, value = weight.difference, weight.value
        is_square = value.ndim == 2 and value.shape[0] == value.shape[1] and not is_same(value, value.T)
        owner = (weight.partner or "").rpartition(".")[0]
        wants_transposed = port.framework == "paddle" and port.kinds.get(owner) == "Linear"
        if weight.is_shared and is_square and weight.is_transposed != wants_transposed and outcome.is_at_fault:
            how = "unchanged, but Paddle's Linear needs its transpose" if wants_transposed else "transposed"
            said = f"{weight.partner} is the original's, {how}"
        if said is None or not value.is_floating_point():
            continue
        if weight.partner in port.quantised or (precision and outcome.passes and value.ndim > 1):
            if not is_quantised_copy(port, weight):
                outcome = outcome.because("other_weights", "weights", f"{said}; no quantisation moves a row so far")
            elif not outcome.passes and precision is None:
                advice = 'name the scheme to accept that, as in precision="int8"'
                outcome = outcome.because("rounded_weights", "weights", f"{said}: {advice}")
            else:
                outcome = outcome.with_finding("weights", said)
            continue
        is_own = is_same_code and weight.name.rpartition(".")[0] == unit.pair.original.path
        # A choice that these inputs do not flip, others will.
        matters = outcome.is_at_fault or (
            is_own and any(not y.recorded[ORIGINAL].is_float for y in unit.outputs.values())
        )
        is_cause = outcome.verdict == "wrong" and outcome.row != "edit"
        if weight.is_rounded and matters and all(x.is_rounded for x in unit.weights.values() if x.difference):
            outcome = outcome.because("rounded_weights", "weights", said)
        elif not weight.is_rounded and (is_own or (is_cause and (weight.is_shared or weight.missing is not None))):
            outcome = outcome.because("other_weights", "weights", said)
        elif outcome.passes and is_unreached(unit, label, weight):
            outcome = outcome.because("other_weights", "weights", f"{said}, where these inputs do not reach")
        else:
            outcome = outcome.with_finding("weights", said)
    for name, joint in unit.joints.items() if outcome.is_at_fault else ():
        if len(joint.names) > 1 and len(joint.shape) > 1:
            order = joint.order({weight.name: weight.value for weight in unit.weights.values()})
            parts = listed([x.removeprefix(unit.pair.original.path).strip(".") for x in order])
            outcome = outcome.with_note(f"{name} holds the rows of {parts}, in this order")
    return outcome
