"""A model as `locate` handles it: its modules and weights by name, and a way to step into each call."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from lastbit import _adapters
from lastbit._adapters import torch_adapter
from lastbit._call.arguments import positional_names
from lastbit._call.modules import CONTAINERS, is_writable
from lastbit._models.values import on_host

# Gets a module's path, a function that runs the module, and the arguments.
Handler = Callable[[str, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
# A device type, and the dtype that autocast has there.
Autocast = tuple[str, torch.dtype] | None

ABSENT = object()


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def is_within(path: str, outer: str) -> bool:
    return not outer or path == outer or path.startswith(outer + ".")


@contextlib.contextmanager
def assigned(table: Any, key: str, value: Any) -> Iterator[None]:
    earlier = table[key] if key in table else ABSENT  # noqa: SIM401  (a scripted module's tables have no `get`)
    table[key] = value
    try:
        yield
    finally:
        if earlier is ABSENT:
            table.pop(key, None)
        else:
            table[key] = earlier


class Attributes:
    """Some modules' attributes, and the contents of those that are containers. No tensor is copied."""

    def __init__(self, modules: Iterable[Any]) -> None:
        tables = [vars(module) for module in modules]
        nested = [value for table in tables for value in table.values() if type(value) in CONTAINERS]
        self.containers = [(container, container.copy()) for container in tables + nested]

    def restore(self) -> None:
        for container, contents in self.containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)


def autocast_now(device: str) -> Autocast:
    kind = device.partition(":")[0]
    is_on = torch.amp.autocast_mode.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return (kind, torch.get_autocast_dtype(kind)) if is_on else None


class Side:
    """What can be said of a model without running it."""

    framework = "torch"
    can_run = False
    device = "cpu"

    def __init__(self) -> None:
        # The class of each module, by path.
        self.kinds: dict[str, str] = {}
        self.weights: Mapping[str, Any] = {}

    def weight(self, name: str) -> torch.Tensor:
        return on_host(self.weights[name])

    @functools.cached_property
    def dtype(self) -> torch.dtype | None:
        """The dtype of most of its weights."""
        counts: Counter[Any] = Counter()
        for tensor in self.weights.values():
            counts[getattr(torch, str(tensor.dtype).rpartition(".")[2], None)] += math.prod(tensor.shape)
        floats = (x for x, _ in counts.most_common() if x is not None and x.is_floating_point and x.itemsize > 1)
        return next(floats, None)


class Model(Side):
    """A PyTorch module that can be run. The caller gets it back as it was."""

    can_run = True

    def __init__(self, root: Any) -> None:
        super().__init__()
        self.root = root
        self.handler: Handler | None = None
        self.modules: dict[str, Any] = {}
        # For each weight, the tables of the modules that hold it, and its key there.
        self.places: dict[str, list[tuple[Any, str]]] = {}
        self.parameters: set[str] = set()
        weights: dict[str, Any] = {}
        tied: dict[int, list[tuple[Any, str]]] = {}
        for path, module in self.named_modules():
            self.modules[path], self.kinds[path] = module, type(module).__name__
            for table in (module._parameters, module._buffers):
                for key, tensor in ((key, tensor) for key, tensor in table.items() if tensor is not None):
                    weights[name := joined(path, key)] = tensor
                    self.places[name] = tied.setdefault(id(tensor), [])
                    self.places[name].append((table, key))
                    self.parameters |= {name} if table is module._parameters else set()
        self.weights = weights
        self.device = next((self.adapter.device(weight) for weight in weights.values()), "cpu")
        self.runs: dict[str, Callable[..., Any]] = {}
        self.names = {path: self.parameter_names(module) for path, module in self.modules.items()}
        self.is_altered = {path: self.has_own_code(module) for path, module in self.modules.items()}

    @property
    def adapter(self) -> _adapters.Adapter:
        return _adapters.named(self.framework)

    def named_modules(self) -> Iterator[tuple[str, Any]]:
        """Without the wrappers of `torch.compile`, whose modules take their places."""
        for path, module in self.root.named_modules():
            if "_orig_mod" not in module._modules:
                yield ".".join(part for part in path.split(".") if part != "_orig_mod"), module

    def parameter_names(self, module: Any) -> list[str]:
        return positional_names(module)

    def has_own_code(self, module: Any) -> bool:
        """Whether its class does not say all that it does."""
        return bool("forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks)

    def entry(self, module: Any) -> tuple[str, Callable[..., Any]]:
        """The attribute that takes over a module's calls, and what runs the module with its hooks."""
        return "_compiled_call_impl", module._call_impl

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Sends each call of a module through `handler`."""

        def intercept(path: str, outer: Any, /, *args: Any, **kwargs: Any) -> Any:
            # The other model may hold the same module.
            run = self.runs[path]
            return (outer or run)(*args, **kwargs) if self.handler is None else self.handler(path, run, args, kwargs)

        with self.kept(), contextlib.ExitStack() as stack:
            for path, module in self.modules.items():
                attribute, self.runs[path] = self.entry(module)
                outer = vars(module).get(attribute)
                stack.enter_context(assigned(vars(module), attribute, functools.partial(intercept, path, outer)))
            yield

    @contextlib.contextmanager
    def handled_by(self, handler: Handler) -> Iterator[None]:
        with assigned(vars(self), "handler", handler):
            yield

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Undoes what a run does to attributes and buffers."""
        buffers = (x for name, x in self.weights.items() if name not in self.parameters and is_writable(x))
        attributes, values = Attributes(self.modules.values()), [(x.data, x.data.clone()) for x in buffers]
        try:
            yield
        finally:
            attributes.restore()
            for buffer, earlier in values:
                buffer.copy_(earlier)

    @contextlib.contextmanager
    def holding(self, weights: Mapping[str, Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, tensor in weights.items():
                for table, key in self.places[name]:
                    stack.enter_context(assigned(table, key, tensor))
            yield

    def autocast(self) -> Autocast:
        return autocast_now(self.device)

    def under(self, autocast: Autocast, device: str) -> AbstractContextManager[Any]:
        if autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(device.partition(":")[0], autocast[1], cache_enabled=False)

    def tensor(self, value: torch.Tensor, device: str) -> Any:
        """A tensor of PyTorch on the CPU, as one of this model's."""
        return value.to(device)

    def cast(self, tensor: Any, dtype: torch.dtype) -> Any:
        return tensor.to(dtype)

    def dtype_of(self, tensor: Any) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, str(tensor.dtype).rpartition(".")[2])
        return dtype

    def overwrite(self, tensor: Any, values: Any) -> None:
        tensor.copy_(values)

    def tracked(self, tensor: Any) -> Any:
        """A copy that requires a gradient, and may be changed in place."""
        return tensor.detach().requires_grad_().clone()


class PaddleModel(Model):
    framework = "paddle"

    def named_modules(self) -> Iterator[tuple[str, Any]]:
        yield from self.root.named_sublayers(include_self=True)

    def has_own_code(self, module: Any) -> bool:
        return "forward" in vars(module)

    def entry(self, module: Any) -> tuple[str, Callable[..., Any]]:
        return "forward", module.forward

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        # Running statistics are parameters in Paddle.
        changing = {name: x.detach().clone() for name, x in self.weights.items() if x.stop_gradient and x.ndim < 2}
        changing |= {name: x.detach().clone() for name, x in self.weights.items() if name not in self.parameters}
        attributes = Attributes(self.modules.values())
        try:
            with self.holding(changing):
                yield
        finally:
            attributes.restore()

    def autocast(self) -> Autocast:
        return None

    def tensor(self, value: torch.Tensor, device: str) -> Any:
        return self.adapter.from_native(torch_adapter.to_native(value), device)

    def cast(self, tensor: Any, dtype: torch.dtype) -> Any:
        return tensor if self.dtype_of(tensor) == dtype else tensor.astype(torch_adapter.dtype_name(dtype))

    def overwrite(self, tensor: Any, values: Any) -> None:
        importlib.import_module("paddle").assign(values, tensor)

    def tracked(self, tensor: Any) -> Any:
        leaf = tensor.detach()
        leaf.stop_gradient = False
        return leaf.clone()


def model_of(value: Any, role: str) -> Model:
    if isinstance(value, torch.nn.Module):
        return Model(value)
    is_layer = any(kind.__name__ == "Layer" and kind.__module__.startswith("paddle.") for kind in type(value).__mro__)
    if is_layer and role == "port":
        return PaddleModel(value)
    kinds = "a torch.nn.Module" + (", a paddle.nn.Layer or a folder of dumps" if role == "port" else "")
    raise TypeError(f"the {role} must be {kinds}, not {type(value).__name__}")
