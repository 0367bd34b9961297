"""Writes a Python call to the tape, with copies of what it got and of what it left. So what it does may be unseen."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves, tree_map_only

from lastbit._audit.recorder import Recorder, is_compiling
from lastbit._audit.tape import INTERNALS, Call, Ref, Value, has_memory

# A call with only such arguments, functions and tensors can be made again, and changes nothing else.
SETTINGS = (numbers.Number, str, type(None), enum.Enum, torch.dtype, torch.device, torch.memory_format, slice, range)

Given = list[tuple[torch.Tensor, Ref]]


def is_plain(argument: Any) -> bool:
    is_function = callable(argument) and not isinstance(argument, torch.nn.Module)
    return is_function or isinstance(argument, (torch.Tensor, *SETTINGS))


def state_of(module: Any) -> dict[str, torch.Tensor]:
    is_module = isinstance(module, torch.nn.Module)
    return dict(module.named_parameters()) | dict(module.named_buffers()) if is_module else {}


def tensors_of(thing: Any) -> Iterator[torch.Tensor]:
    """Of a module, or in the attributes of another object, such as a cache or a plan."""
    attributes = state_of(thing) or getattr(thing, "__dict__", {})
    return (x for x in tree_leaves(list(attributes.values())) if isinstance(x, torch.Tensor))


def autocast_dtype() -> torch.dtype | None:
    return next((torch.get_autocast_dtype(kind) for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind)), None)


def recorded(recorder: Recorder, function: Any, arguments: Any, run: Callable[[], Any], **fields: Any) -> Any:
    """Returns `run()`, and records it as a call of `function` with positional and keyword `arguments`."""
    __tracebackhide__ = True
    outer, call, given = recorder.open, None, Given()
    if recorder.is_on and not is_compiling():
        with recorder.noting():
            call, given = begin(recorder, function, arguments, fields)
    if call is None:
        return run()
    recorder.open = call
    try:
        result = run()
    finally:
        recorder.open, call.end = outer, len(recorder.tape.steps)
    if recorder.is_on:
        with recorder.noting():
            finish(recorder, call, given, result)
    return result


def begin(recorder: Recorder, function: Any, arguments: Any, fields: dict[str, Any]) -> tuple[Call | None, Given]:
    tape, leaves, owner = recorder.tape, tree_leaves(arguments), getattr(function, "__self__", function)
    state, objects = state_of(owner), [x for x in leaves if not is_plain(x)]
    tensors = [x for x in (*leaves, *state.values()) if isinstance(x, torch.Tensor)]
    inside = [x for thing in (*objects, *([owner] if "obstacle" in fields else [])) for x in tensors_of(thing)]
    if not (given := [(x, tape.keep(x)) for x in (*tensors, *inside) if has_memory(x)]):
        return None, []
    refs, backward = {id(x): ref for x, ref in given}, INTERNALS._current_graph_task_id() != -1
    call = Call(function, (), {}, [ref.value for _, ref in given], len(tape.steps), recorder.open, backward, **fields)
    call.has_grad, call.autocast = torch.is_grad_enabled(), autocast_dtype()
    call.reads += call.forward.reads if call.forward is not None else []
    objects += [x for x in tensors if type(x) not in (torch.Tensor, torch.nn.Parameter) or id(x) not in refs]
    if objects:
        call.obstacle = f"{call.name} takes a {type(objects[0]).__name__}, which cannot be copied"
    else:
        call.args, call.kwargs = tree_map_only(torch.Tensor, lambda x: refs[id(x)], arguments)
        call.state = {name: refs[id(x)] for name, x in state.items()}
    tape.add(call)
    return call, given


def finish(recorder: Recorder, call: Call, given: Given, result: Any) -> None:
    tape = recorder.tape
    left = ((ref, tape.keep(tensor)) for tensor, ref in given if has_memory(tensor))
    call.writes = [(a, b.value) for a, b in left if b.value is not a.value and b.view.storage == a.view.storage]
    written = {value for _, value in call.writes}
    made: set[Value] = set(written)
    if result is not None and call not in tape.helpers:
        tape.passed_through.update(ref.value for _, ref in given)
    for tensor in (x for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
        if call.is_function and isinstance(tensor.grad_fn, BackwardCFunction):
            recorder.forwards[tensor.grad_fn] = call
        own = None
        if has_memory(tensor):
            # A backward pass may return what its forward pass left inside.
            is_known = (earlier := tape.current.get(tape.view(tensor).storage)) and earlier.content is not None
            ref = tape.keep(tensor)
            if ref.value not in written and (ref.value in made or ref.value.time > call.time or not is_known):
                made.add((own := ref).value)
        call.results.append(own)
    for value in made:
        value.calls += (call,)
