"""What the searches have found, module by module, and the parts of the report that it makes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from lastbit import _native
from lastbit._invariance.operators import Operator, explanation
from lastbit._invariance.results import VaryingPart
from lastbit._invariance.study import Variance

# How many sums are probed for their order.
MAX_EXPLAINED = 2


class Findings:
    def __init__(self, kinds: Mapping[str, str]) -> None:
        self.kinds = kinds
        self.variances: dict[str, list[Variance]] = defaultdict(list)
        self.operators: dict[str, dict[tuple[str, str], Operator]] = defaultdict(dict)
        self.notes: list[str] = []
        # The modules whose tensors have the batch's rows, and the first of the modules that are like each.
        self.regular, self.first_alike = {""}, {"": ""}
        # When each ends. Its line; and for a module of the framework, whose code has none, the line that calls it.
        self.order: dict[str, int] = {}
        self.definitions: dict[str, str] = {}
        self.callers: dict[str, str] = {}

    def add(self, paths: Sequence[str], variance: Variance, operators: Sequence[Operator]) -> None:
        for path in paths:
            self.variances[path].append(variance)
            for operator in operators:
                self.operators[path].setdefault((operator.name, operator.source), operator)

    def parts(self) -> Iterator[VaryingPart]:
        explained: dict[int, tuple[str, ...]] = {}
        for path in sorted((x for x, own in self.variances.items() if own), key=lambda x: self.order.get(x, 0)):
            leaks = any(x.is_leak for x in self.variances[path])
            variances = [x for x in self.variances[path] if x.is_leak == leaks]
            operators = [x for x in self.operators[path].values() if x.is_leak == leaks]
            # Making a mask is another way through the code too, and is no cause where an operator varies.
            operators = [x for x in operators if x.steps] or operators[:1]
            named: Sequence[Operator | None] = operators[:1] if leaks else operators
            for operator in named or (None,):
                if operator is not None and id(operator) not in explained:
                    probed = sum(len(lines) > 1 for lines in explained.values())
                    explained[id(operator)] = explanation(operator, probed < MAX_EXPLAINED)
                yield VaryingPart(
                    path,
                    self.kinds[path],
                    operator.name if operator else None,
                    self.callers.get(path) or (operator.source if operator else self.definitions.get(path)) or None,
                    _native.decide("leak" if leaks else "other_order")[1],
                    ", or when ".join(dict.fromkeys(x.trigger for x in variances)),
                    next((x.thresholds for x in variances if x.thresholds), ()),
                    max(x.size for x in variances),
                    explained.get(id(operator), ()),
                )
