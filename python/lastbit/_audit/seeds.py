"""The results of a test on other seeds, for when its own run cannot show how often it would fail."""

from __future__ import annotations

import torch

from lastbit._audit.criteria import WIDE
from lastbit._audit.inputs import is_alike_throughout
from lastbit._audit.judging import Case
from lastbit._call import limits

MAX_RUNS = 32
# Of all runs together, inputs included.
MAX_ELEMENTS = 1 << 20


def other_runs(case: Case) -> list[tuple[torch.Tensor, ...]]:
    """For each run: the expected tensor, the kernel's result, and the truth.

    An input whose elements were all drawn alike is drawn again from those elements.
    """
    drawn = [leaf in case.varied and is_alike_throughout(leaf) for leaf in case.leaves]
    count = min(MAX_RUNS, MAX_ELEMENTS // case.elements) if any(drawn) and case.can_repeat() else 0
    generator, runs = torch.Generator().manual_seed(0), list[tuple[torch.Tensor, ...]]()

    def again(x: torch.Tensor) -> torch.Tensor:
        places = torch.randint(x.numel(), x.shape, generator=generator, device="cpu")
        return x.reshape(-1)[places.to(x.device)]

    for _ in range(count):
        limits.pause("trying other seeds")
        pairs = zip(case.inputs.items(), drawn, strict=True)
        inputs = {name: again(x) if is_drawn else x for (name, x), is_drawn in pairs}
        wide = {name: x.to("cpu", WIDE.get(x.dtype, x.dtype)) for name, x in inputs.items()}
        try:
            truth = case.sides.reference.run(case.given(wide)[0], WIDE, "cpu")[0]
            runs.append((case.reference(**inputs).cpu(), case.kernel(**inputs).cpu(), truth))
        except Exception:
            # Either side may refuse other values.
            break
    return runs
