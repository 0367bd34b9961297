"""A trial of right and subtly wrong bfloat16 kernels.

The labels are model-labelled. They were fixed, and checked against float64, without running lastbit.
"""

from . import attention, experts, layers, losses, norms, optimizers, scans
from .common import Case

CASES: list[Case] = [
    case for topic in (attention, norms, layers, experts, losses, scans, optimizers) for case in topic.CASES
]

__all__ = ["CASES", "Case"]
