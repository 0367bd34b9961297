"""Arrays that NumPy cannot read, such as CuPy's or any in bfloat16. PyTorch carries them."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np


def readable(array: Any) -> Any:
    """The same memory as a NumPy array, or else as a PyTorch tensor."""
    if isinstance(array, (np.ndarray, np.generic)) or not hasattr(array, "__dlpack__"):
        return np.asarray(array)
    with contextlib.suppress(BufferError, RuntimeError, TypeError):
        result = np.from_dlpack(array)
        # NumPy 2.5 reads bfloat16 too, but only once something has imported `ml_dtypes`.
        if result.dtype.type.__module__ == "numpy" or importlib.util.find_spec("torch") is None:
            return result
    return importlib.import_module("torch").from_dlpack(array)


def maker(array: Any) -> Callable[[Any], Any]:
    """What turns a carrier into an array of this one's library. Without such a function it stays as it is."""
    namespace = getattr(array, "__array_namespace__", None)
    library = namespace() if namespace else sys.modules.get(type(array).__module__.partition(".")[0])
    make = getattr(library, "from_dlpack", None)
    return make if make and not isinstance(array, np.ndarray) else lambda tensor: tensor
