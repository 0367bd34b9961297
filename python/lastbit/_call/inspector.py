"""Runs a PyTorch or Triton kernel in the other ways that the core asks for: exactly, or with a line changed."""

from __future__ import annotations

import importlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lastbit import _adapters
from lastbit._native import Tensor
from lastbit._triton.state import Log, Variant


class Seen(NamedTuple):
    """The fields of `inside::Seen`."""

    outputs: list[Tensor]
    rounded: list[Tensor | None]
    doubt: str | None
    rounding_lines: list[str]
    overflows: list[str]
    out_of_range: list[str]
    work: int
    faults: list[tuple[str, str, str]]
    configurations: str


def faults_in(log: Log) -> list[tuple[str, str, str]]:
    return [(kind, line, message) for (kind, line), message in log.faults.items()]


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
        return faults_in(self.log)

    @property
    def configurations(self) -> int:
        return max((count for count, _ in self.log.tuners.values()), default=0)

    def run(self, inputs: Sequence[Tensor], variant: str) -> Seen:
        fields = json.loads(variant)
        fields["edit"] = tuple(map(tuple, fields["edit"] or ()))
        fields["fill"] = fields["fill"] and (fields["fill"][0], float(fields["fill"][1]))
        log = Log(Variant(**fields), keeps_faults=True)
        if log.variant.rounding_at is not None:
            log.twins = importlib.import_module("lastbit._call.twins").Twins(log, Inspector.run.__code__)
        outputs, twins = self.run_logged(inputs, log), log.twins
        if twins and self.log.kernels and not log.kernels:
            raise NotImplementedError("a compiled function runs eagerly while its steps are watched")
        rounded = [None if y is None else _adapters.to_native(y) for y in (twins.rounded if twins else ())]
        lines = [*log.rounding_lines], [*log.overflows], [*(twins.out_of_range if twins else ())]
        chosen = "; ".join({own: 0 for _, own in log.tuners.values()})
        return Seen(outputs, rounded, twins and twins.doubt, *lines, log.work, faults_in(log), chosen)

    def edits(self, trouble: str) -> list[Any]:
        if not self.log.kernels:
            return []
        return list(importlib.import_module("lastbit._triton.edits").edits_for(self.log, json.loads(trouble)))
