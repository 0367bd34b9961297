"""Chooses the inputs whose gradients are judged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from lastbit import _native
from lastbit._call.effects import Output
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


def with_upstream(signature: Signature, outputs: Sequence[Output], seed: int) -> tuple[Signature, list[Tensor]]:
    """A random gradient for each returned float. Only a function that returns none has them for what it changes."""
    returned = outputs[: len(signature.returned or outputs)]
    floats = [y for y in returned if "float" in y.dtype] or [y for y in outputs if "float" in y.dtype]
    upstream = [_native.draw("normal", seed, f"upstream {nth}", y.dtype, y.shape) for nth, y in enumerate(floats)]
    names = ["upstream"] if len(floats) == 1 else [f"upstream_{nth}" for nth in range(len(floats))]
    return signature.adding(Slot(name, Role.UPSTREAM) for name in names), upstream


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
