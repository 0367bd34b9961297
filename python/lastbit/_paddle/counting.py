"""Whether a row of the table is one operator of PyTorch, or a formula of several."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# These may copy, but compute nothing.
COPIES = frozenset({"to", "clone", "contiguous", "reshape", "flatten", "type_as"})


class Counted(TorchFunctionMode):
    """A function, which counts its calls that compute floats from other floats."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function, self.operators = function, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.operators = 0
        with self:
            return self.function(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        floats = [x for x in args if isinstance(x, torch.Tensor) and x.is_floating_point()]
        if floats and isinstance(result, torch.Tensor) and result.is_floating_point() and func.__name__ not in COPIES:
            self.operators += all(x.untyped_storage().data_ptr() != result.untyped_storage().data_ptr() for x in floats)
        return result
