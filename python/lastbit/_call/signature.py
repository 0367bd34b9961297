"""What each input is to a call, and which of its results are judged."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lastbit import _adapters
from lastbit._call.arguments import Arguments, Path, is_named, name_of
from lastbit._call.placement import Placement
from lastbit._call.reach import Weight


class Role(enum.Enum):
    """The roles of `call::Role`, which says what each means."""

    ARGUMENT = "argument"
    UPDATED = "updated"
    WRITTEN = "written"
    WEIGHT = "weight"
    UPSTREAM = "upstream"
    CONSTANT = "constant"


@dataclass(frozen=True)
class Slot:
    name: str
    role: Role
    # What a user may call it.
    paths: tuple[Path, ...] = ()
    held: bool = False
    # The caller asked for its gradient, so a kernel must give one.
    marked: bool = False
    # The PyTorch reference's own tensor.
    weight: Weight | None = None
    # The reference holds it in another way than as a module that was passed itself.
    is_captured: bool = False

    @property
    def is_fixed(self) -> bool:
        return self.held or self.role in (Role.WRITTEN, Role.WEIGHT, Role.CONSTANT)


@dataclass(frozen=True)
class Signature:
    """The inputs come in this order: arguments, weights, upstream gradients, constants."""

    arguments: Arguments
    # The names of the positional arguments.
    parameters: Sequence[str]
    placement: Placement
    slots: tuple[Slot, ...]
    # What the reference returns, by name. None until that is known, and where only returned values count.
    returned: tuple[str, ...] | None = None
    # The arguments that the reference changes, replaces or adds to a container. They follow the returned outputs.
    changed: tuple[str, ...] = ()
    # The weights that the reference updates, such as running statistics. They follow the changed arguments.
    updated: tuple[int, ...] = ()
    # For each returned output that is one of those arguments itself, that argument.
    echoes: Mapping[str, str] = field(default_factory=dict)
    # Whether what a function does to its arguments counts.
    has_effects: bool = False
    # Whether captured weights and updated buffers count, and the modules that a function reaches are put back.
    has_state: bool = False
    # The inputs whose gradients are judged; None without gradients.
    leaves: tuple[int, ...] | None = None
    # For each upstream gradient, the place of the output that it flows into.
    seeded: tuple[int, ...] = ()
    # Those of the places where the reference's output has no gradient.
    detached: frozenset[int] = frozenset()
    has_own_upstream: bool = False
    # The caller chose the outputs, so a function may return anything in place of the others.
    is_selective: bool = False
    # The outputs that the caller does not want judged.
    unjudged: frozenset[str] = frozenset()
    # What else is not judged, each as "what: why".
    skipped: tuple[str, ...] = ()
    # The inputs whose values a formula is specialised on.
    pinned: frozenset[int] = frozenset()
    # For each output that has some, the elements that the reference allocates and never writes.
    undefined: Mapping[int, Any] = field(default_factory=dict)
    # The reference keeps a state in its module, which is reset for every run. So a kernel's must be too.
    is_stateful: bool = False

    @classmethod
    def of(cls, arguments: Arguments, parameters: Sequence[str] = ()) -> Signature:
        found = arguments.tensors(parameters)
        placement = Placement([_adapters.stored_parts(tensor) for _, tensor in found])
        paths = [tuple(found[nth][0] for nth in members) for members in placement.members]
        slots = (
            Slot("_and_".join(map(name_of, own)), Role.ARGUMENT, own, marked=marked)
            for own, marked in zip(paths, placement.marked, strict=True)
        )
        return cls(arguments, parameters, placement, tuple(slots))

    def as_given(self, tensors: Sequence[Any], adapter: _adapters.Adapter) -> list[Any]:
        """The call's tensors, with those complex again that the caller gave so. All else works on their parts."""
        pairs = zip(tensors, (own for _, own in self.arguments.tensors()), strict=True)
        joined = ((adapter.from_parts(x) if _adapters.is_complex(own) else x, own) for x, own in pairs)
        return [x.conj() if _adapters.is_conjugated(own) else x for x, own in joined]

    def places(self, *roles: Role) -> list[int]:
        return [place for place, slot in enumerate(self.slots) if slot.role in roles]

    def named(self, option: str, names: Iterable[str]) -> list[int]:
        """The inputs that an option's names mean."""
        places: set[int] = set()
        for name in names:
            meant = {n for n, slot in enumerate(self.slots) if any(is_named(path, name) for path in slot.paths)}
            if not meant:
                known = [name_of(path) for slot in self.slots for path in slot.paths]
                listed = ", ".join(known[:20]) + (", ..." if len(known) > 20 else "")
                raise ValueError(f"{option} names {name!r}, but the tensors are {listed}")
            places |= meant
        return sorted(places)

    def changing(self, places: Iterable[int], **changes: Any) -> Signature:
        chosen = set(places)
        slots = (replace(slot, **changes) if place in chosen else slot for place, slot in enumerate(self.slots))
        return replace(self, slots=tuple(slots))

    def adding(self, slots: Iterable[Slot]) -> Signature:
        return replace(self, slots=(*self.slots, *slots))

    def argument_names(self) -> list[str]:
        return [name_of(path) for path, _ in self.arguments.tensors(self.parameters)]

    def gradient_names(self) -> list[str]:
        return [f"grad_{self.slots[leaf].name}{suffix}" for suffix in ("", "_ones") for leaf in self.leaves or ()]

    def output_names(self) -> list[str]:
        returned = self.returned or ()
        changed = [*self.changed, *(self.slots[place].name for place in self.updated)]
        return [*returned, *(f"{name}_after" if name in returned else name for name in changed), *self.gradient_names()]

    def for_core(self) -> tuple[list[tuple[str, str, bool]], Sequence[str]]:
        return [(slot.name, slot.role.value, slot.held) for slot in self.slots], self.skipped


@dataclass(frozen=True)
class Obstacle:
    """What keeps a reference from being traced."""

    reason: str
    is_random: bool
