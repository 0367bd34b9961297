"""What a workload of FlashInfer-Bench or SOL-ExecBench needs of Python: custom inputs, and outputs as arguments."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from lastbit._call.arguments import Arguments, is_tensor
from lastbit._worker import files


def arguments_of(workload: dict[str, Any], drawn: Arguments, reference: str, seed: int) -> Arguments:
    """By position, as those harnesses pass them."""
    values = dict(drawn.kwargs)
    custom = [name for name, origin in workload["origins"].items() if origin["type"] == "custom"]
    if custom:
        numbers = {name: value for name, value in values.items() if not is_tensor(value)}
        maker, cpu = files.member(reference, workload["maker"]), importlib.import_module("torch").device("cpu")
        made = files.seeded(seed, maker, workload["sizes"] | numbers, cpu)
        if missing := [name for name in custom if name not in made]:
            raise ValueError(f"{workload['maker']} does not make the custom input {missing[0]}")
        values |= {name: made[name] for name in custom}
    return Arguments(tuple(values.values()), {})


def axis_names(workload: dict[str, Any], arguments: Arguments) -> list[list[str | None]]:
    """For each tensor. An axis that the definition fixes has no name."""
    names = (argument["name"] for argument in workload["call"]["arguments"])
    shapes = [workload["shapes"].get(name, ()) for name, x in zip(names, arguments.args, strict=True) if is_tensor(x)]
    return [[None if axis in workload["constants"] else axis for axis in shape] for shape in shapes]


def returning(function: Callable[..., Any], workload: dict[str, Any]) -> Callable[..., Any]:
    """A solution may take its outputs as further arguments, and fill them."""
    names = [argument["name"] for argument in workload["call"]["arguments"]]
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    needed = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and p.default is p.empty]
    if len(needed) != len(names) + len(workload["outputs"]):
        return function
    torch = importlib.import_module("torch")

    def call(*inputs: Any) -> Any:
        # A hunt changes the sizes, and a rerun may widen the dtypes.
        tensors = {name: x for name, x in zip(names, inputs, strict=True) if is_tensor(x)}
        sizes, dtypes = dict(workload["sizes"]), dict[str, Any]()
        for name, x in tensors.items():
            sizes |= zip(workload["shapes"].get(name, ()), x.shape, strict=False)
            declared = workload["call"]["arguments"][names.index(name)]["value"]["value"]
            dtypes |= {declared["dtype"]: x.dtype} if isinstance(declared, dict) else {}
        device = next((x.device for x in tensors.values()), None)
        outputs = [
            torch.empty([sizes[axis] for axis in axes], dtype=dtypes.get(dtype) or getattr(torch, dtype), device=device)
            for dtype, axes in workload["outputs"]
        ]
        function(*inputs, *outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return call
