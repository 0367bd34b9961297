"""Chooses the inputs whose gradients are judged, and the gradients that flow into the results."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from lastbit import _native
from lastbit._call.effects import Output
from lastbit._call.selection import Outputs, chosen_names, given_upstream
from lastbit._call.signature import Role, Signature, Slot
from lastbit._native import Tensor

# True for every float argument and trainable parameter, or the names of some.
Grad = bool | str | Sequence[str]


class NothingToDifferentiate(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"there is nothing to differentiate: {reason}")


def names_in(option: str | Sequence[str]) -> list[str]:
    return [option] if isinstance(option, str) else list(option)


def is_wanted(grad: Grad) -> bool:
    return isinstance(grad, (str, Sequence)) or bool(grad)


def with_leaves(signature: Signature, inputs: Sequence[Tensor], grad: Grad, labels: frozenset[int]) -> Signature:
    """`labels` are float inputs that stand for integers or masks."""
    if isinstance(grad, (str, Sequence)):
        named = signature.named("grad", names_in(grad))
        signature, chosen = signature.changing(named, marked=True), named
    else:
        chosen = [n for n, slot in enumerate(signature.slots) if slot.role != Role.WEIGHT or slot.marked]
    leaves = (n for n in chosen if inputs[n].is_float and n not in labels and signature.slots[n].role != Role.WRITTEN)
    return replace(signature, leaves=tuple(leaves))


def with_upstream(
    signature: Signature,
    results: Sequence[Output],
    seed: int,
    outputs: Outputs = None,
    upstream: Any = None,
    *,
    detached: Collection[int] = (),
    is_lenient: bool = False,
) -> tuple[Signature, list[Tensor]]:
    """A gradient for each returned float. Only a function that returns none has them for the arguments that it changes.

    They are the caller's `upstream`, or else random ones for the chosen `outputs`. The `detached` places get none.
    `is_lenient` draws one in place of the caller's where the shape does not fit.
    """
    names, count = signature.output_names(), len(signature.returned or ())
    if not any("float" in y.dtype for y in results[:count]):
        count += len(signature.changed)
    floats = [place for place, y in enumerate(results[:count]) if "float" in y.dtype]
    chosen = [] if outputs is None else [name for name in chosen_names(signature, outputs) if name in names[:count]]
    given = {} if upstream is None else given_upstream(upstream, names[:count], chosen)
    for name, gradient in given.items():
        result = results[names.index(name)]
        if "float" not in result.dtype:
            raise ValueError(f"upstream has a gradient for {name}, whose dtype {result.dtype} has none: pass None")
        if not gradient.is_float:
            raise ValueError(f"upstream has a gradient of dtype {gradient.dtype} for {name}, which is {result.dtype}")
        if gradient.shape != tuple(result.shape) and not is_lenient:
            shapes = f"{list(gradient.shape)} for {name}, whose shape is {list(result.shape)}"
            raise ValueError(f"upstream has a gradient of shape {shapes}")
    wanted = given or chosen or names
    seeded = [place for place in floats if names[place] in wanted and place not in detached]
    slots, tensors = [], []
    for place in seeded:
        nth, y, own = floats.index(place), results[place], given.get(names[place])
        fits = own is not None and own.shape == tuple(y.shape)
        slots.append(Slot("upstream" if len(seeded) == 1 else f"upstream_{nth}", Role.UPSTREAM, held=fits))
        tensors.append(
            own.cast(y.dtype) if own and fits else _native.draw("normal", seed, f"upstream {nth}", y.dtype, y.shape)
        )
    return replace(signature.adding(slots), seeded=tuple(seeded), has_own_upstream=bool(given)), tensors


def without_refused(signature: Signature, differentiate: Callable[[Signature], object]) -> Signature:
    """Leaves out each input for which the reference's backward pass raises."""
    leaves, skipped = [], list(signature.skipped)
    for leaf in signature.leaves or ():
        try:
            differentiate(replace(signature, leaves=(leaf,)))
            leaves.append(leaf)
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0][:160]
            skipped.append(f"gradient of {signature.slots[leaf].name}: the reference cannot differentiate it: {cause}")
    if not leaves:
        raise NothingToDifferentiate("; ".join(skipped))
    return replace(signature, leaves=tuple(leaves), skipped=tuple(skipped))
