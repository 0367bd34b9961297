"""Is this kernel right, which side is at fault, why, and what makes the bits match?"""

from lastbit import _native, ops
from lastbit._check import assert_accurate, check, compare
from lastbit._results import Finding, Metrics, Result

__version__ = _native.VERSION

__all__ = ["Finding", "Metrics", "Result", "assert_accurate", "check", "compare", "ops"]
