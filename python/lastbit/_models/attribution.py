"""Says which module, phase and line of source an ATen call belongs to."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lastbit._lowering.trace import tensors_in
from lastbit._models.sides import Model
from lastbit._models.values import address

# No line in these is the user's.
LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


class Origin(NamedTuple):
    path: str
    phase: str
    source: str


def source_line() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (
        frame.f_code.co_filename.startswith(LIBRARIES) or "contextlib" in frame.f_code.co_filename
    ):
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Attribution:
    def __init__(self, model: Model) -> None:
        self.model, self.stack = model, [""]
        # Where each node of the autograd graph was made, by its number.
        self.nodes: dict[int, Origin] = {}
        # During an optimizer's step: the module whose parameter, gradient or state lies at an address.
        self.owners: dict[int, str] | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        # Hooks on the modules themselves would go into each copy of the model.
        paths = {id(module): path for path, module in self.model.modules.items()}

        def enter(module: Any, *_: Any) -> None:
            if id(module) in paths:
                self.stack.append(paths[id(module)])

        def leave(module: Any, *_: Any) -> None:
            if id(module) in paths:
                self.stack = self.stack[:-1] or [""]

        with contextlib.ExitStack() as hooks:
            hooks.enter_context(register_module_forward_pre_hook(enter))
            hooks.enter_context(register_module_forward_hook(leave, always_call=True))
            hooks.enter_context(register_optimizer_step_pre_hook(self.begin_step))
            hooks.enter_context(register_optimizer_step_post_hook(lambda *_: setattr(self, "owners", None)))
            yield

    def begin_step(self, optimizer: Any, *_: Any) -> None:
        self.owners = {}
        for name, weight in reversed(list(self.model.weights.items())):
            state = optimizer.state[weight].values() if weight in optimizer.state else ()
            tensors = tensors_in([weight, weight.grad if weight.is_leaf else None, *state])
            self.owners |= dict.fromkeys(
                (address(getattr(x, "_local_tensor", x)) for x in tensors), name.rpartition(".")[0]
            )

    def origin(self, read: Sequence[torch.Tensor]) -> Origin:
        node = torch._C._current_autograd_node()
        # A module that runs during the backward pass is being recomputed.
        if node is not None and len(self.stack) == 1:
            return self.nodes.get(node._sequence_nr(), Origin("", "", source_line()))._replace(phase="backward")
        if self.owners is not None and len(self.stack) == 1:
            path = next((self.owners[x] for x in map(address, read) if x in self.owners), "")
            return Origin(path, "optimizer", source_line())
        origin = Origin(self.stack[-1], "forward", source_line())
        # Autograd has just numbered this call's node, if it has one.
        self.nodes.setdefault(torch._C._autograd._get_sequence_nr() - 1, origin)
        return origin

    def note_results(self, origin: Origin, results: Sequence[torch.Tensor]) -> None:
        if self.owners is not None and origin.path and len(results) == 1:
            self.owners[address(results[0])] = origin.path
