"""A port under `torch.compile`. Its modules cannot be run alone in that state, so one compiled run is recorded."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from lastbit._call.arguments import Arguments
from lastbit._call.faults import noticing_faults
from lastbit._models.calls import RETURNED, Call, described, named
from lastbit._models.dumps import timed
from lastbit._models.sides import Model, Side, assigned
from lastbit._models.values import Store, found, mapped


def eager_forms(model: Model) -> Iterator[tuple[Any, str, Any]]:
    """For each compiled module: its attributes, the one that compiles, and what takes its place in eager mode."""
    for module in model.root.modules() if model.framework == "torch" else ():
        own = vars(module)
        if "_orig_mod" in module._modules:
            yield own, "forward", module._orig_mod
        elif own.get("_compiled_call_impl") is not None:
            yield own, "_compiled_call_impl", None
        elif module._modules and hasattr(own.get("forward"), "_torchdynamo_orig_callable"):
            yield own, "forward", own["forward"]._torchdynamo_orig_callable


def is_compiled(model: Model) -> bool:
    return any(eager_forms(model))


@contextlib.contextmanager
def eager(model: Model) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for table, key, value in list(eager_forms(model)):
            stack.enter_context(assigned(table, key, value))
        yield


def copied(value: Any) -> Any:
    """Simple enough for the compiler to trace, so that the hooks break no graph."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, (tuple, list)):
        return [copied(item) for item in value]
    return {key: copied(item) for key, item in value.items()} if isinstance(value, dict) else None


class Compiled(Side):
    def __init__(self, model: Model, arguments: Arguments, store: Store, autocasts: Mapping[str, Any]) -> None:
        super().__init__()
        self.kinds, self.weights, self.device = model.kinds, model.weights, model.device
        self.quantised = model.quantised
        events: list[tuple[str, Any, Any]] = []

        def before(path: str, _: Any, args: Any, kwargs: Any) -> None:
            events.append((path, copied(args), copied(kwargs)))

        def after(path: str, _: Any, args: Any, result: Any) -> None:
            events.append((path, None, copied(result)))

        with model.kept(), contextlib.ExitStack() as stack:
            for path, module in model.modules.items():
                hook = functools.partial(before, path)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
                stack.enter_context(module.register_forward_hook(functools.partial(after, path)))
            # Code that was compiled earlier does not notice new hooks, and later runs must not keep them.
            torch.compiler.reset()
            stack.callback(torch.compiler.reset)
            try:
                with noticing_faults("under torch.compile"), torch.no_grad():
                    model.root(*arguments.args, **arguments.kwargs)
            except Exception as error:
                self.root = Call("", error=f"{described(error)}, under torch.compile")
                return
        calls = [Call("")]
        for path, args, value in events:
            if args is None:
                call = calls.pop()
                call.returned = mapped(value, store.put, RETURNED)
                call.outputs = found(call.returned, RETURNED)
            else:
                call = Call(path, positional=len(args), autocast=autocasts.get(path))
                call.arguments = mapped(named(model.names[path], args, value), store.put)
                call.inputs = found(call.arguments)
                calls[-1].children.append(call)
                calls.append(call)
        self.root = timed(calls[0].children[0])
