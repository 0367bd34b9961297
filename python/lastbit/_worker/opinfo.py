"""PyTorch's own database of operators and their sample inputs, as a source of cases.

Run as a module, it prints its cases, one a line.
"""

from __future__ import annotations

import functools
import importlib
import json
import random
import warnings
from collections.abc import Callable
from typing import Any

import torch

from lastbit._call.arguments import Arguments

DTYPES = ("float32", "bfloat16", "float16", "float64", "complex64", "int64")
SAMPLES = 2

# Their results are random or never written, or their tensors are sparse, or they need a GPU's compiler.
LEFT_OUT = (
    "cauchy exponential geometric log_normal uniform rand multinomial bernoulli empty dropout rrelu "
    "fractional_max_pool lowrank jiterator resize_ sparse multi_head_attention hash_tensor partial_views"
)


@functools.cache
def operators() -> dict[str, Any]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            database = importlib.import_module("torch.testing._internal.common_methods_invocations").op_db
    except ModuleNotFoundError as error:
        raise ImportError(f"PyTorch's operator database needs {error.name}: install lastbit[opinfo]") from None
    kept = (op for op in database if op.name != "normal" and not any(word in op.full_name for word in LEFT_OUT.split()))
    return {op.full_name: op for op in kept}


def arguments_of(sample: Any) -> Arguments:
    return Arguments((sample.input, *sample.args), sample.kwargs)


class Sample:
    """One call. The seed picks it from the operator's samples, and draws its values."""

    def __init__(self, operator: str, dtype: str, index: int, seed: int, grad: bool) -> None:
        self.op, kind = operators()[operator], getattr(torch, dtype)
        self.has_gradient = grad and self.op.supports_autograd and kind in self.op.supported_backward_dtypes("cpu")
        torch.manual_seed(seed)
        samples = list(self.op.sample_inputs("cpu", kind, requires_grad=self.has_gradient))
        random.Random(f"{operator} {seed}").shuffle(samples)
        # An empty tensor shows nothing of the arithmetic, so those samples come last.
        samples.sort(key=lambda sample: any(0 in x.shape for _, x in arguments_of(sample).tensors()))
        if not samples:
            raise ValueError(f"the database has no sample of {operator} in {dtype}")
        sample = samples[index % len(samples)]
        self.arguments = arguments_of(sample)
        self.has_gradient &= any(getattr(x, "requires_grad", False) for _, x in self.arguments.tensors())
        # The database says which function of the results has a gradient, such as the moduli of eigenvectors.
        self.finish = sample.output_process_fn_grad if self.has_gradient and "eig" in operator else lambda y: y

    def function(self, device: str) -> Callable[..., Any]:
        operator, finish = self.op.op, self.finish

        def call(*args: Any, **kwargs: Any) -> Any:
            return finish(operator(*args, **kwargs | ({"device": device} if "device" in kwargs else {})))

        return call


if __name__ == "__main__":
    # Cases keep their numbers when a filter leaves others out.
    for name, op in operators().items():
        for dtype in (dtype for dtype in DTYPES if getattr(torch, dtype) in op.supported_dtypes("cpu")):
            for index in range(SAMPLES):
                print(json.dumps({"operator": name, "dtype": dtype, "index": index}))
