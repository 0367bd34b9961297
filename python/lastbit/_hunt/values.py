"""The values to try, chosen by the operators that each input reaches in the reference."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lastbit._hunt import integers, unread, wide_integers
from lastbit._hunt.drafts import Change, Draft, Random, on_values
from lastbit._hunt.example import Example

Edit = Callable[[Any, Random], Any]

EXTREMES = {"max", "min", "amax", "amin", "aminmax", "maximum", "minimum", "argmax", "argmin", "cummax", "cummin"}
EXTREMES |= {
    f"{kind}max_pool{rank}d{end}" for kind in ("", "adaptive_") for rank in "23" for end in ("", "_with_indices")
}
EXTREMES |= {"sort", "topk"}
CLAMPS = {"relu", "clamp", "clamp_min", "clamp_max", "hardtanh", "isnan", "nan_to_num", "nansum", "fmax", "fmin"}
# For these, minus infinity is how an element is masked.
EXPONENTIALS = {
    "_softmax",
    "_safe_softmax",
    "_log_softmax",
    "logsumexp",
    "logaddexp",
    "logaddexp2",
    "logcumsumexp",
    "exp",
}


def scaled_to(exponent: int) -> Edit:
    """By a power of two, which keeps every bit."""
    return lambda x, _: x * 2.0 ** (exponent - math.frexp(np.abs(x[np.isfinite(x)]).max(initial=0))[1])


def shifted_by(deviations: int) -> Edit:
    return lambda x, _: x + deviations * (x.std() or 1.0)


def somewhere(value: Any, share: float) -> Edit:
    def change(x: Any, random: Random) -> None:
        count = math.ceil(share * x.size) or 1
        x.flat[random.choice(x.size, count, replace=False)] = np.resize(value, count)

    return change


def in_a_row(value: Any, share: float = 1.0) -> Edit:
    def change(x: Any, random: Random) -> None:
        row = x[random.integers(len(x))]
        row[: int(share * len(row))] = row[0] if value is None else value

    return change


def outlier(column: int) -> Edit:
    def change(x: Any, _: Random) -> None:
        x[:, column] = np.abs(x).max() * 32 * (1 if x.max() > 0 else -1)

    return change


def ties(x: Any, _: Random) -> Any:
    levels = np.quantile(x, [0.1, 0.4, 0.6, 0.9], method="nearest")
    return levels[np.abs(x[..., None] - levels).argmin(-1)]


def float_changes(example: Example, group: Sequence[int]) -> Iterator[Change]:
    """The same changes for each of some float inputs, the most telling first."""
    sources, survey = [example.sources[nth] for nth in group], example.survey
    name = " and ".join(source.name for source in sources)
    has, is_ = ("has", "is") if len(group) == 1 else ("have", "are")

    def change(words: str, edit: Edit, families: str, plants: Any = None) -> Change:
        kind = "specials" if plants in ("nan", "infinity") else "values"
        return Change(kind, f"{name} {words}", group, on_values(edit), plants=plants, families=tuple(families.split()))

    def enlarged(exponent: int) -> Change:
        return change(
            f"{has} a largest magnitude between {2 ** (exponent - 1)} and {2**exponent}", scaled_to(exponent), "large"
        )

    def all_reach(operators: set[str]) -> bool:
        return survey is not None and all(survey.direct[nth] & operators for nth in group)

    low, high = min(source.sample[0] for source in sources), max(source.sample[-1] for source in sources)
    if all(source.sample.size == 1 for source in sources):
        yield change(f"{is_} smaller", lambda x, _: x * 0.375 if x.any() else x + 0.375, "other")
        yield change(f"{is_} larger", lambda x, _: (1 + x) / 2 if 0 < high < 1 else x * 3, "other")
        return
    if low == high:
        yield change(
            f"{is_} not {low:g} everywhere",
            lambda x, random: x + (abs(low) or 1) * (random.random(x.shape) - 0.5 * bool(low)),
            "other",
        )
        return
    kinks = sorted({kink for nth in group for kink in survey.kinks[nth]}) if survey else []
    # A scale, a variance or a gate keeps its sign and its range, unless the reference itself tells signs apart.
    is_free = all(
        source.sample[0] < 0 < source.sample[-1] or nth == 0 for nth, source in zip(group, sources, strict=True)
    )
    is_free = is_free or 0 in kinks
    may_grow = is_free or not 0 <= low <= high <= 1
    is_half = any(source.tensor.dtype == "float16" for source in sources)
    if is_free and not low < 0 < high:
        yield change(f"{has} both signs", lambda x, _: 4 * (x - x.mean()), "sign")
    if may_grow:
        yield enlarged(8)
    if is_free:
        yield change(f"{is_} negative everywhere", lambda x, _: -np.abs(x) - (x.std() or 1), "sign")
    # Logarithms of sums and scores may all have one sign by chance, but they are not multiplied.
    may_be_special = (
        is_free
        or high <= 0
        or (survey is not None and not any("mul" in survey.direct[n] or "div" in survey.direct[n] for n in group))
    )
    if survey is not None and may_be_special and not any("quantize" in survey.reached[nth] for nth in group):
        if all_reach(EXPONENTIALS | EXTREMES):
            yield change(f"{has} some -inf", somewhere(-math.inf, 0.125), "-inf", "infinity")
            yield change(f"{has} a row of -inf", in_a_row(-math.inf), "-inf", "infinity")
            yield change(f"{has} a row that begins with -inf", in_a_row(-math.inf, 0.75), "-inf", "infinity")
        if all_reach(EXTREMES | CLAMPS):
            yield change(f"{has} a NaN", somewhere(math.nan, 0), "nan", "nan")
        if all_reach(EXTREMES):
            yield change(f"{has} a row of inf", in_a_row(math.inf), "inf large", "infinity")
    yield change(f"{has} only values below 0.002", scaled_to(-9), "small")
    if kinks:
        near = [kink * factor for factor in (1, 1 + 2**-6, 1 - 2**-6, 2) for kink in kinks]
        limits = ", ".join(f"{kink:g}" for kink in kinks[:4])
        yield change(f"{has} values at and around {limits}", somewhere(near, 0.5), "kinks ties", "ties")
    yield change(f"{has} ties", ties, "ties", "ties")
    if is_free or 0 <= low <= high <= 1:
        yield change(f"{has} a row of zeros", in_a_row(0.0), "zeros ties small", "ties")
        yield change(f"{has} some zeros", somewhere([0.0, -0.0] if is_free else 0.0, 0.25), "zeros ties", "ties")
    if is_free:
        yield change(f"{has} a mean of 256 deviations", shifted_by(256), "mean large")
        yield change(f"{has} a mean of -256 deviations", shifted_by(-256), "mean large sign")
    if may_grow:
        yield enlarged(5)
        yield change(f"{has} a large value at the end of each row", outlier(-1), "large")
        yield enlarged(14 if is_half else 18)
    yield change(f"{has} a row of equal values", in_a_row(None), "ties mean", "ties")
    yield change(f"{has} ascending rows", lambda x, _: np.sort(x), "order")
    if is_free:
        yield change(f"{has} a mean of 8 deviations", shifted_by(8), "mean")
    if may_grow:
        yield change(f"{has} a large value at the start of each row", outlier(0), "large")
        yield enlarged(11)
    if not is_half:
        yield change(f"{has} only values below 1e-6", scaled_to(-20), "small")


def mask_changes(example: Example, nth: int) -> Iterator[Change]:
    source = example.sources[nth]
    for value in dict.fromkeys(source.sample[[0, -1]].tolist() if source.tensor.dtype != "bool" else (0, 1)):
        shown = bool(value) if source.tensor.dtype == "bool" else f"{value:g}"
        for words, share in (("is", 1.0), ("begins with", 0.75)):
            said = f"a row of {source.name} {words} {shown}{' throughout' * (share == 1)}"
            yield Change(
                "values", said, [nth], on_values(in_a_row(value, share)), plants="ties", families=(f"all {shown}",)
            )
        yield Change(
            "values",
            f"{source.name} is {shown} everywhere",
            [nth],
            on_values(in_every_place(value)),
            plants="ties",
            families=(f"all {shown}",),
        )


def in_every_place(value: Any) -> Edit:
    return lambda x, _: np.full_like(x, value)


def made_equal(example: Example, first: int, second: int) -> Change:
    def revise(draft: Any) -> Any:
        ours, theirs = (draft.operands.get(nth) or example.sources[nth].operand for nth in (first, second))
        fits = np.shape(ours.values) == np.shape(theirs.values)
        return draft.with_operand(second, replace(theirs, values=ours.values)) if fits else draft

    words = f"{example.sources[second].name} equals {example.sources[first].name}"
    return Change("values", words, revise=revise, plants="ties")


def confident_predictions(example: Example, nth: int) -> Iterator[Change]:
    """Where a loss's gradient cancels. `nth` may hold the logits, and another input one class for each of its rows."""
    source, survey = example.sources[nth], example.survey

    def revise(labels: int, draft: Draft) -> Draft:
        logits, classes = (draft.operands.get(own) or example.sources[own].operand for own in (nth, labels))
        if np.shape(logits.values)[:-1] != np.shape(classes.values) or not np.size(logits.values):
            raise ValueError("there is no class for each row")
        x, is_chosen = logits.values, np.arange(np.shape(logits.values)[-1]) == np.asarray(classes.values)[..., None]
        # The others share a probability of about 0.0005. Small logits keep their own rounding small.
        others = x - np.logaddexp.reduce(x, -1, keepdims=True) - 2
        return draft.with_operand(nth, replace(logits, values=np.where(is_chosen, 5.5 + np.tanh(x) / 2, others)))

    for labels, other in enumerate(example.sources if survey and survey.reached[nth] & EXPONENTIALS else ()):
        if other.meaning and other.meaning.kind == "indices" and other.tensor.shape == source.tensor.shape[:-1]:
            words = f"{source.name} predicts {other.name} with a probability above 0.999"
            yield Change("values", words, [nth], revise=functools.partial(revise, labels), is_subtle=True)


def special_changes(example: Example, nth: int) -> Iterator[Change]:
    """Puts in the values that the reference's calls name for an integer input, such as an `ignore_index`."""
    source, meaning = example.sources[nth], example.sources[nth].meaning
    if example.survey is None or not example.may_probe or meaning is None:
        return
    if meaning.kind in ("lengths", "offsets") or meaning.is_range or meaning.is_sorted:
        return

    def planted(value: int, share: float, draft: Draft) -> Draft:
        operand = draft.operands.get(nth) or source.operand
        if share or value not in operand.values:
            draft = draft.with_operand(nth, on_values(somewhere(value, share))(operand, example.random(nth, value)))
        # At other sizes it may be out of range, and the kernel must not get that.
        if example.subject.answer(example.call(draft)) is None:
            raise ValueError("the reference refuses the value")
        return draft

    for value in sorted(example.survey.specials[nth])[:4]:
        shares = {f"a value in {source.name} is {value}": 0.0}
        shares |= {f"half the values in {source.name} are {value}": 0.5} if value < 0 or not meaning.distinct else {}
        for words, share in shares.items():
            yield Change(
                "values", words, [nth], revise=functools.partial(planted, value, share), families=(f"is {value}",)
            )


def changes(example: Example) -> list[Change]:
    """Those of all inputs, in turns."""
    queues: list[Iterator[Change]] = []
    alike: dict[Any, list[int]] = {}
    for nth, source in enumerate(example.sources):
        if source.is_fixed or source.is_ignored or source.is_structured:
            continue
        queues.append(unread.changes(example, nth))
        if source.meaning is not None and source.tensor.dtype in ("int32", "int64"):
            reached = example.survey and example.survey.reached[nth]
            queues += [special_changes(example, nth), wide_integers.changes(example, nth)]
            queues.append(integers.changes(nth, source.name, source.meaning, source.operand.values, reached))
        elif source.is_discrete:
            queues.append(mask_changes(example, nth))
        else:
            queues += [confident_predictions(example, nth), float_changes(example, [nth])]
            if source.sample[0] < source.sample[-1]:
                signs = (source.sample[0] < 0, source.sample[-1] > 0)
                alike.setdefault((source.tensor.shape, source.tensor.dtype, signs), []).append(nth)
    for group in alike.values():
        if len(group) > 1:
            queues += [float_changes(example, group), iter([made_equal(example, *group[:2])])]
    return [change for row in itertools.zip_longest(*queues) for change in row if change is not None]
