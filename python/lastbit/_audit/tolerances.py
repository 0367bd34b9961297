"""What an assertion is worth: whether zeros pass, how large a bug passes, and how often a right kernel fails."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lastbit import _native
from lastbit._adapters.torch_adapter import from_native, to_native
from lastbit._audit.criteria import Helper, Known

# The share of seeds from which an assertion is flaky.
FLAKY = 0.01
# A change that float64 shows with many digits, and that no tolerance is below.
SLIGHT = 1e-9
# One run with fewer elements is too small a sample.
FEW = 256
# Unless its errors are this small a share of `atol`.
CLEAR_MARGIN = 0.1

# The elements to go by, for an `atol` and an `rtol`.
Evidence = Callable[[float, float], _native.Comparison]
OtherRuns = Callable[[], Sequence[tuple[torch.Tensor, ...]]]


@dataclass
class Limit:
    """The fields of `suite::Limit`."""

    prefix: str
    value: float
    is_minimum: bool = False


def text_of(limits: Sequence[Limit]) -> str | None:
    return ", ".join(f"{own.prefix}{own.value:.10g}".replace("e-0", "e-") for own in limits) or None


@dataclass
class ToleranceQuality:
    tolerance: str | None = None
    # The suggested ones.
    limits: Sequence[Limit] = ()
    scale_passed: float | None = None
    failure_chance: float | None = None


def both(atol: float, rtol: float, has_rtol: bool = True) -> list[Limit]:
    """To three digits, since a helper's are measured."""
    return [Limit(prefix, float(f"{x:.3g}")) for prefix, x in (("atol=", atol), ("rtol=", rtol))][: 1 + has_rtol]


def is_vacuous(criterion: Known | Helper) -> bool:
    expected = criterion.expected
    return bool(expected.ne(0).any() and criterion.passes(torch.zeros_like(expected)))


def of_elements(own: _native.Comparison, pooled: _native.Comparison, atol: float, rtol: float) -> ToleranceQuality:
    return ToleranceQuality(scale_passed=own.scale_passed(atol, rtol), failure_chance=pooled.failure_chance(atol, rtol))


def of_known(known: Known, comparison: _native.Comparison, evidence: Evidence) -> ToleranceQuality:
    atol, rtol, has_tolerance = known.closeness
    worth = of_elements(comparison, pooled := evidence(atol, rtol), atol, rtol)
    if has_tolerance:
        worth.tolerance = text_of(both(atol, rtol))
        # A test that asks for equal bits, and gets them, means that.
        if atol or rtol or (worth.failure_chance or 0) >= FLAKY:
            worth.limits = both(*pooled.tightest(True))
    return worth


def elementwise(helper: Helper) -> tuple[float, float] | None:
    """The helper's `atol` and `rtol`, if it holds each element to `atol + rtol * |expected|`."""
    expected = helper.expected
    sizes = expected.abs().nan_to_num(0, 0, 0).reshape(-1)
    places = [int(sizes.where(expected.isfinite().reshape(-1), math.inf).argmin()), int(sizes.argmax())]
    small, large = (float(sizes[place]) for place in places)

    def with_error(place: int, error: float) -> torch.Tensor:
        result = expected.clone(memory_format=torch.contiguous_format)
        result.view(-1)[place] += error
        return result

    if helper.error_side is None:
        return None if helper.passes(with_error(places[1], SLIGHT * large)) else (0.0, 0.0)
    usages = [helper.usage(with_error(place, SLIGHT * large)) for place in places]
    if not all(usages):
        return None
    low, high = (SLIGHT * large / usage for usage in usages)
    rtol = max(high - low, 0) / (large - small) if not math.isclose(low, high, rel_tol=1e-4) and large > small else 0.0
    atol = low - rtol * small if low > 1.001 * rtol * small else 0.0
    if not (atol or rtol):
        return atol, rtol
    allowed = (atol + rtol * sizes).view(expected.shape)
    is_by_element = math.isclose(helper.usage(expected + 1e-3 * allowed), 1e-3, rel_tol=0.02)
    is_strict = helper.inner is None or not helper.passes(with_error(places[1], 4 * high))
    return (atol, rtol) if is_by_element and is_strict else None


def largest_scale(helper: Helper) -> float:
    """The largest error in the scale that passes, up to 1."""

    def passes(error: float) -> bool:
        return bool(helper.passes(helper.expected * (1 + error)))

    usage = helper.usage(helper.expected * (1 + 1e-4)) if helper.error_side is not None else 0
    if usage > 1e-4 and passes(0.99e-4 / usage) and not passes(1.01e-4 / usage):
        return 1e-4 / usage
    if passes(1):
        return 1.0
    low, high = SLIGHT, 1.0
    while high > 1.04 * low:
        low, high = (middle, high) if passes(middle := math.sqrt(low * high)) else (low, middle)
    return low if low > SLIGHT else 0.0


def outward(value: float, perfect: float) -> float:
    """Rounds a limit away from the perfect value, to two digits of their distance."""
    distance = max(abs(value - perfect), 1e-6 * abs(perfect)) if math.isfinite(perfect) else abs(value)
    if not 0 < distance < math.inf:
        return value
    unit = 10.0 ** (math.floor(math.log10(distance)) - 1)
    sign = 1 if value > perfect or (value == perfect == 0) else -1
    value = perfect + sign * distance if math.isfinite(perfect) else value
    return sign * math.ceil(sign * value / unit) * unit


def limit_of(helper: Helper, order: str, value: float) -> list[Limit]:
    name = helper.conditions[helper.main].name
    return [Limit(f"{name}=" if name else f"{order} ", float(f"{value:.10g}"), order.startswith(">"))]


def limit_for_all(helper: Helper, roughest: torch.Tensor, side: int, order: str) -> list[Limit]:
    """For a measure of all elements together. In a mean the errors cancel, but only as far as chance lets them."""
    bias = 3 * (roughest - helper.expected).nan_to_num(0).norm() / roughest.numel()
    responses = [helper.perfect, helper.read(roughest), helper.read(helper.expected + bias)]
    perfect, *others = (float(own.sides[side]) if own.sides else math.nan for own in responses)
    worst = min(others) if order.startswith(">") else max(others)
    return limit_of(helper, order, outward(worst, perfect)) if math.isfinite(worst) else []


def of_helper(
    helper: Helper, comparison: _native.Comparison, evidence: Evidence, right: torch.Tensor
) -> ToleranceQuality:
    if not (helper.is_complete and helper.is_two_sided):
        return ToleranceQuality(scale_passed=largest_scale(helper))
    limit, expected = helper.limit(), helper.expected
    if (terms := elementwise(helper)) is None:
        is_flaky = helper.passes(expected + comparison.spread() * (right - expected)) is False
        worth = ToleranceQuality(scale_passed=largest_scale(helper), failure_chance=FLAKY if is_flaky else 0.0)
    else:
        (atol, rtol), worth = terms, of_elements(comparison, pooled := evidence(*terms), *terms)
        if not (atol or rtol):
            return worth
        if limit is None:
            # One element does not show how its tolerance is split between the two terms.
            is_split = expected.numel() > 1
            worth.tolerance = text_of(both(atol, rtol, bool(rtol))) if is_split else None
            worth.limits = both(*pooled.tightest(bool(rtol) or not is_split), bool(rtol) or not is_split)
        else:
            # The limit is a factor on both terms.
            suggested = outward(limit[2] * pooled.factor_on(atol, rtol), 0)
            worth.limits = limit_of(helper, limit[1], suggested) if math.isfinite(suggested) else ()
    if limit is not None:
        side, order, now = limit
        worth.tolerance = text_of(limit_of(helper, order, now))
        if terms is None:
            worth.limits = limit_for_all(helper, from_native(comparison.roughest(), "cpu"), side, order)
    return worth


def worth_of(
    criterion: Known | Helper,
    expected: torch.Tensor,
    got: torch.Tensor,
    truth: _native.Tensor | None,
    other_runs: OtherRuns | None,
) -> ToleranceQuality:
    """For float results. Without a truth, nothing is known of right kernels. Only a right one has `other_runs`."""
    own = to_native(expected)
    right = own if truth is None else to_native(got) if other_runs else truth.cast(to_native(got).dtype)
    comparison = _native.Comparison(own, right, own if truth is None else truth, 1)

    def evidence(atol: float, rtol: float) -> _native.Comparison:
        """One run says little if it has few elements, or if it passes a tolerance that is tighter than it should be."""
        if other_runs is None or truth is None or not (atol or rtol):
            return comparison
        if expected.numel() < FEW:
            is_clear = atol > 0 and comparison.factor_on(atol, 0) <= CLEAR_MARGIN
        else:
            is_clear = comparison.factor_on(atol, rtol) <= 1 or comparison.failure_chance(atol, rtol) > 10 * FLAKY
        if is_clear:
            return comparison
        runs = [(expected.cpu(), got.cpu(), from_native(truth, "cpu")), *other_runs()]
        a, b, c = (to_native(torch.stack(column)) for column in zip(*runs, strict=True))
        return _native.Comparison(a, b, c, len(runs))

    if isinstance(criterion, Known):
        worth = of_known(criterion, comparison, evidence)
    else:
        worth = of_helper(criterion, comparison, evidence, from_native(right.cast("float64"), "cpu"))
    return ToleranceQuality(worth.tolerance, scale_passed=worth.scale_passed) if truth is None else worth
