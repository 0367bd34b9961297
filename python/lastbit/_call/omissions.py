"""Says which results are not judged, and why."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from lastbit._call.signature import Signature

MAX_LISTED = 3


def grouped(what: str, reasons: Mapping[str, str]) -> list[str]:
    """A line for each reason, however many names it has."""
    groups = defaultdict(list)
    for name, reason in reasons.items():
        groups[reason].append(name)
    lines = []
    for reason, names in groups.items():
        more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
        lines.append(f"{what} {', '.join(names[:MAX_LISTED])}{more}: {reason}")
    return lines


def left_out(
    signature: Signature, count: int, buffers: Mapping[int, str], gradients: Mapping[int, str], lacks_ones: bool
) -> tuple[list[int], list[str]]:
    """Which of a kernel's `count` outputs are not to be judged, and why unless the caller left them out.

    `buffers` and `gradients` give a reason for some inputs, by their places.
    """
    names, leaves = signature.output_names(), signature.leaves or ()
    first = len(names) - 2 * len(leaves)
    places = {place for place, name in enumerate(names) if name in signature.unjudged}
    of_buffers = {n: {first - len(signature.updated) + nth} for nth, n in enumerate(signature.updated)}
    of_gradients = {n: {first + nth, first + len(leaves) + nth} for nth, n in enumerate(leaves)}
    said = []
    for what, reasons, own in (("update of", buffers, of_buffers), ("gradient of", gradients, of_gradients)):
        wanted = [n for n in own if n in reasons and not own[n] <= places]
        said += grouped(what, {signature.slots[n].name: reasons[n] for n in wanted})
        places.update(*(own[n] for n in wanted))
    if lacks_ones:
        places.update(range(first + len(leaves), len(names)))
        said.append("gradients under an all-ones upstream: they need a second call")
    if len(places) == len(names) > 0:
        raise ValueError(f"there is nothing to judge: {'; '.join(said)}")
    # Counted from the end, since the kernel may return too few results or too many.
    return sorted(place + count - len(names) for place in places if place + count >= len(names)), said
