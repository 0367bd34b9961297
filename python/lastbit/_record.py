"""Records what each module of a PyTorch model gets and gives, for `lastbit locate` on another machine.

This file needs only PyTorch, so it can be copied to the machine that has the device. It writes msprobe's layout.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


def state_without(module: Any, hooks: set[int]) -> dict[str, Any]:
    """What a copy or a pickle of the module gets: its state without the hooks of those numbers."""
    kind: Any = type(module)
    state = {name: x for name, x in kind.__getstate__(module).items() if name != "__getstate__"}
    for name in (name for name in state if name.startswith("_forward_") and "hooks" in name):
        state[name] = type(state[name])((key, x) for key, x in state[name].items() if key not in hooks)
    return state


@contextlib.contextmanager
def record(model: Any, folder: str | os.PathLike[str], *, weights: bool = True) -> Iterator[None]:
    """Dumps what each module gets and gives in the `with` block, for `locate` on another machine.

    Args:
        model: A PyTorch module. Only its forward calls are recorded.
        folder: Where to write, in msprobe's layout. It must hold no dump yet.
        weights: Also save each module's parameters and buffers, so that a wrong one can be named.
    """
    import torch

    home, entries, parents = Path(folder), dict[str, Any](), dict[str, Any]()
    taken = [*home.glob("dump.json"), *home.glob("construct.json"), *home.glob("dump_tensor_data/*")]
    if taken:
        raise FileExistsError(f"{home} already holds a dump, or a part of one: {taken[0]}")
    (home / "dump_tensor_data").mkdir(parents=True, exist_ok=True)
    stack: list[tuple[str, dict[str, Any]]] = []
    counts: Counter[str] = Counter()

    def saved(value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            file = name.replace("/", "_").replace("\\", "_") + ".pt"
            torch.save(value.detach().cpu().clone(), home / "dump_tensor_data" / file)
            return {"type": "torch.Tensor", "dtype": str(value.dtype), "shape": list(value.shape), "data_name": file}
        if isinstance(value, Mapping):
            return {str(key): saved(item, f"{name}.{key}") for key, item in value.items()}
        if isinstance(value, (tuple, list)):
            return [saved(item, f"{name}.{nth}") for nth, item in enumerate(value)]
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return saved({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, name)
        is_plain = isinstance(value, (int, str)) or (isinstance(value, float) and abs(value) < float("inf"))
        return {"type": type(value).__name__, "value": value} if is_plain else None

    def before(name: str, module: Any, args: Any, kwargs: Any) -> None:
        key = f"{name}.forward.{counts[name]}"
        entry = {"input_args": saved(args, f"{key}.input"), "input_kwargs": saved(kwargs, f"{key}.kwargs")}
        if weights and not counts[name]:
            own = dict((*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)))
            entry["parameters"] = saved(own, f"{key}.parameters")
        if device in ("cpu", "cuda", "npu", "xpu") and torch.is_autocast_enabled(device):
            entry["autocast"] = str(torch.get_autocast_dtype(device))
        counts[name] += 1
        parents[key] = stack[-1][0] if stack else None
        stack.append((key, entry))

    def after(module: Any, args: Any, result: Any) -> None:
        key, entry = stack.pop()
        results = [] if result is None else result if isinstance(result, tuple) else [result]
        entries[key] = {**entry, "output": saved(results, f"{key}.output")}

    device = next((weight.device.type for weight in model.parameters()), "cpu")
    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            name = ".".join(filter(None, ("Module", path, type(module).__name__)))
            hook = functools.partial(before, name)
            first = hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
            last = hooks.enter_context(module.register_forward_hook(after, always_call=True))
            vars(module)["__getstate__"] = functools.partial(state_without, module, {first.id, last.id})
            hooks.callback(vars(module).pop, "__getstate__", None)
        try:
            yield
        finally:
            dump = {"task": "tensor", "level": "L0", "framework": "pytorch", "dump_data_dir": None, "data": entries}
            (home / "dump.json").write_text(json.dumps(dump, indent=1), encoding="utf-8")
            (home / "construct.json").write_text(json.dumps(parents, indent=1), encoding="utf-8")
