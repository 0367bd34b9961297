"""Runs a PyTorch or Triton kernel in the other ways that the core asks for: exactly, or with a line changed."""

from __future__ import annotations

import importlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lastbit import _adapters
from lastbit._native import Tensor
from lastbit._triton import Log, Variant


class Seen(NamedTuple):
    """The fields of `inside::Seen`."""

    outputs: list[Tensor]
    rounded: list[Tensor | None]
    doubt: str | None
    rounding_lines: list[str]
    overflows: list[str]
    work: int


@dataclass(frozen=True)
class Inspector:
    # Runs the kernel on some inputs, with its launches and twins in a log.
    run_logged: Callable[[Sequence[Tensor], Log], list[Tensor]]
    # Of the first run.
    log: Log
    # Whether the core searches for the line at fault, which takes many runs.
    names_lines: bool = True

    @property
    def emulated(self) -> str | None:
        return self.log.gpu and self.log.gpu.upper()

    @property
    def faults(self) -> list[tuple[str, str, str]]:
        return [(kind, line, message) for (kind, line), message in self.log.faults.items()]

    def run(self, inputs: Sequence[Tensor], variant: str) -> Seen:
        fields = json.loads(variant)
        edit, fill = (
            tuple(map(tuple, fields["edit"] or ())),
            fields["fill"] and (fields["fill"][0], float(fields["fill"][1])),
        )
        log = Log(Variant(fields["rounding_at"], edit, fill, fields["most_work"]))
        if log.variant.rounding_at is not None:
            log.twins = importlib.import_module("lastbit._call.twins").Twins(log, Inspector.run.__code__)
        outputs, twins = self.run_logged(inputs, log), log.twins
        rounded = [None if y is None else _adapters.to_native(y) for y in (twins.rounded if twins else ())]
        return Seen(outputs, rounded, twins and twins.doubt, [*log.rounding_lines], [*log.overflows], log.work)

    def edits(self, trouble: str) -> list[Any]:
        if not self.log.kernels:
            return []
        return list(importlib.import_module("lastbit._triton.edits").edits_for(self.log.kernels, json.loads(trouble)))
