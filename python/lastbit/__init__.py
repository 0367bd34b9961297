"""Is this kernel right, which side is at fault, why, and what makes the bits match?"""

from lastbit import _native, ops
from lastbit._api.check import assert_accurate, check, compare
from lastbit._api.emulate import emulate
from lastbit._api.explain import Change, Explanation, Plan, explain
from lastbit._api.invariance import invariance
from lastbit._api.locate import locate, watch
from lastbit._api.quantize import dequantize, quantize
from lastbit._hunt import hunt
from lastbit._hunt.results import Fault, HuntResult
from lastbit._invariance.results import InvarianceResult, VaryingPart
from lastbit._models.results import ModelResult, ModuleResult
from lastbit._record import record
from lastbit._results.public import Finding, Metrics, Result
from lastbit._triton.state import KernelFault

__version__ = _native.VERSION

__all__ = [
    "Change",
    "Explanation",
    "Fault",
    "Finding",
    "HuntResult",
    "InvarianceResult",
    "KernelFault",
    "Metrics",
    "ModelResult",
    "ModuleResult",
    "Plan",
    "Result",
    "VaryingPart",
    "assert_accurate",
    "check",
    "compare",
    "dequantize",
    "emulate",
    "explain",
    "hunt",
    "invariance",
    "locate",
    "ops",
    "quantize",
    "record",
    "watch",
]
