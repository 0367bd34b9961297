"""Each framework's own kernel for the built-in operators."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

ALIASES = {
    "input": "x",
    "ord": "p",
    "porder": "p",
    "axis": "dim",
    "keep_dim": "keepdim",
    "epsilon": "eps",
    "groups": "num_groups",
}
DEFAULTS = {"p": 2.0, "keepdim": False, "eps": 1e-5}


def kernel(framework: str, operator: str) -> Callable[..., Any]:
    package = importlib.import_module(framework)
    functional = package.nn.functional

    def p_norm(x: Any, p: Any = 2.0, dim: Any = None, keepdim: bool = False) -> Any:
        return package.linalg.vector_norm(x, float(p), dim, keepdim)

    def adaptive_avg_pool2d(x: Any, output_size: Any) -> Any:
        is_single = isinstance(output_size, (list, tuple)) and len(output_size) == 1
        return functional.adaptive_avg_pool2d(x, output_size[0] if is_single else output_size)

    def group_norm(x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
        if framework == "paddle":
            layout = {3: "NCL", 5: "NCDHW"}.get(x.ndim, "NCHW")
            return functional.group_norm(x, num_groups, epsilon=eps, weight=weight, bias=bias, data_format=layout)
        return functional.group_norm(x, num_groups, weight, bias, eps)

    kernels: list[Callable[..., Any]] = [p_norm, adaptive_avg_pool2d, group_norm]
    return next(function for function in kernels if function.__name__ == operator)
