"""What the launches of a run are asked to do, and what they have done. This file imports no framework."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

DEFAULT_GPU = "h100"
INDUCTOR = "torch._inductor.runtime.triton_heuristics"


class Variant(NamedTuple):
    """How a run differs from the user's: the fields of `inside::Variant`. Lines are "path:number"."""

    rounding_at: list[str] | None = None
    edit: tuple[tuple[str, str, str], ...] = ()
    fill: tuple[str | None, float] | None = None
    most_work: int | None = None
    configuration: int = 0


class KernelFault(RuntimeError):
    """Raised under `emulate` when a kernel goes outside a tensor, races, or can never end.

    Attributes:
        kind: "out_of_bounds", "race" or "hang".
        source: The kernel's line, as "file.py:42".
        evidence: What was seen, in a sentence.
    """

    def __init__(self, kind: str, source: str, evidence: str) -> None:
        super().__init__(kind, source, evidence)
        self.kind, self.source, self.evidence = kind, source, evidence

    def __str__(self) -> str:
        return f"{self.kind} at {self.source}: {self.evidence}"


@dataclass
class Log:
    """What the launches of one run have done."""

    variant: Variant = field(default_factory=Variant)
    # Of an exact run: the `Twins` that hold its tensors.
    twins: Any = None
    # A fault is noted, and the run goes on.
    keeps_faults: bool = False
    gpu: str | None = None
    # The message for each kind and line.
    faults: dict[tuple[str, str], str] = field(default_factory=dict)
    uses_tf32: bool = False
    # It is the user's own run, whose kernels may print.
    is_first: bool = False
    # These three are sets that keep their order.
    kernels: dict[Any, None] = field(default_factory=dict)
    rounding_lines: dict[str, None] = field(default_factory=dict)
    overflows: dict[str, None] = field(default_factory=dict)
    work: int = 0
    # The floats that the launches were given.
    scalars: set[float] = field(default_factory=set)
    # For each autotuner with a choice: how many configurations it has, and the one that it took.
    tuners: dict[int, tuple[int, str]] = field(default_factory=dict)


@dataclass
class State:
    """It is the whole process's, since a backward pass may have a thread of its own."""

    gpu: str = DEFAULT_GPU
    # None outside lastbit's own runs of a kernel.
    log: Log | None = None


STATE = State()


@contextlib.contextmanager
def logging_to(log: Log) -> Iterator[None]:
    earlier, STATE.log = STATE.log, log
    try:
        yield
    finally:
        STATE.log = earlier
