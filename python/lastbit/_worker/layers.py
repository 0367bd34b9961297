"""A reference that builds a layer inside `forward`, and so draws new weights in every call.

Both sides then start each call from one seed, as NPUKernelBench's verifier has them do. A reference that draws anything
else is left unseeded, so that it is still judged as random.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._python_dispatch import _disable_current_modes

from lastbit._lowering.trace import Interceptor, traits


class NewWeights(Interceptor):
    """Draws the first values of new parameters on the CPU, and unseen by a tracer, which takes them for constants."""

    def __init__(self) -> None:
        super().__init__()
        self.parameters: list[torch.Tensor] = []
        self.draws_more = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind = traits(op)
        if kind.is_random and kind.writes and self.is_parameter(args[0]):
            with _disable_current_modes():
                values = op(torch.empty_like(args[0], device="cpu"), *args[1:], **(kwargs or {}))
            return args[0].copy_(values)
        self.draws_more |= kind.is_random
        return op(*args, **(kwargs or {}))

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        return any(tensor.untyped_storage() is own.untyped_storage() for own in self.parameters)

    @contextlib.contextmanager
    def from_first_parameter(self, then: Callable[[], object]) -> Iterator[None]:
        """Calls that come before a layer is built, or without one, do not pay for being intercepted."""

        def on_parameter(module: Any, name: str, parameter: torch.Tensor) -> None:
            if not self.parameters:
                then()
                stack.enter_context(self)
            self.parameters.append(parameter)

        with contextlib.ExitStack() as stack, register_module_parameter_registration_hook(on_parameter):
            yield


def generator_state() -> bytes:
    with _disable_current_modes():
        return torch.get_rng_state().numpy().tobytes()


class LayerSeed:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        # What the reference's calls have shown so far.
        self.builds_layers = self.draws_more = False

    @contextlib.contextmanager
    def around_reference(self) -> Iterator[None]:
        weights, before = NewWeights(), generator_state()

        def start() -> None:
            self.builds_layers = True
            self.draws_more |= generator_state() != before
            if not self.draws_more:
                torch.manual_seed(self.seed)

        try:
            with contextlib.nullcontext() if self.draws_more else weights.from_first_parameter(start):
                yield
        finally:
            self.draws_more |= weights.draws_more

    @contextlib.contextmanager
    def around_kernel(self) -> Iterator[None]:
        if self.draws_more or not self.builds_layers:
            yield
            return
        torch.manual_seed(self.seed)
        with NewWeights().from_first_parameter(lambda: None):
            yield
