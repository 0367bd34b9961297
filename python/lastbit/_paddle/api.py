"""Which functions a config line may call: Paddle's public functions on tensors, and nothing else."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import paddle

# Every function that these export computes on tensors, but for those in EXCLUDED.
NAMESPACES = frozenset(
    f"paddle.{name}"
    for name in (
        *("linalg", "fft", "signal", "geometric", "compat", "vision.ops", "audio.functional"),
        *("nn.functional", "nn.quant", "sparse", "sparse.nn.functional", "incubate", "incubate.nn.functional"),
    )
)
# In `paddle` itself they stand among functions that save, load and configure, and are told by their home.
HOMES = ("paddle.tensor.", "paddle.nn.functional.", "paddle.base.dygraph.generated_tensor_methods_patch")
EXCLUDED = frozenset({"read_file", "set_printoptions", "create_parameter", "create_tensor", "inference"})
UNLISTED = frozenset(
    f"paddle.{name}"
    for name in (
        *("incubate.nn.functional.swiglu", "nn.utils.parameters_to_vector", "nn.utils.vector_to_parameters"),
        *("autograd.jacobian", "autograd.hessian"),
    )
)

BINARY = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
SPECIAL = "eq ne lt le gt ge neg pos abs invert len bool nonzero int float getitem setitem"
PLAIN = (
    "astype type_as clone detach contiguous dim ndimension item tolist fill_ zero_ fill_diagonal_ "
    "fill_diagonal_tensor fill_diagonal_tensor_ new_full new_ones new_zeros new_empty coalesce is_coalesced"
)
METHODS = frozenset(
    [
        *paddle.tensor.tensor_method_func,
        *(f"__{side}{name}__" for name in BINARY.split() for side in ("", "r")),
        *(f"__{name}__" for name in SPECIAL.split()),
        *PLAIN.split(),
    ]
)


@functools.lru_cache(maxsize=4096)
def find(api: str) -> Callable[..., Any] | None:
    namespace, _, name = api.rpartition(".")
    function: Callable[..., Any] | None = None
    if namespace == "paddle.Tensor" and name in METHODS:
        function = getattr(paddle.Tensor, name, None)
    elif namespace == "paddle" and not name.startswith("_"):
        exported = getattr(paddle, name, None)
        function = exported if str(getattr(exported, "__module__", "")).startswith(HOMES) else None
    elif api in UNLISTED or (namespace in NAMESPACES and name in importlib.import_module(namespace).__all__):
        function = getattr(importlib.import_module(namespace), name, None)
    return function if inspect.isroutine(function) and name not in EXCLUDED else None


def resolve(api: str) -> Callable[..., Any]:
    function = find(api)
    if function is None:
        raise ValueError(f"{api} is not a public tensor function of Paddle {paddle.__version__}")
    return function
