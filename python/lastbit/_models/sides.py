"""A model as `locate` handles it: its modules and weights by name, and a way to step into each call."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from lastbit import _adapters
from lastbit._adapters import torch_adapter
from lastbit._call.arguments import positional_names
from lastbit._call.modules import CONTAINERS, contents_of, is_writable
from lastbit._lowering.origins import users_file
from lastbit._models.subclasses import is_fsdp, is_sharded, is_wrapper, unwrapped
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
        # The names of the weights that are tensors of a quantising library.
        self.quantised: set[str] = set()
        # How many ranks there are, and whether each runs a part of it or of the batch.
        self.ranks, self.is_parallel = 1, False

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
        self.sharded: list[str] = []
        self.quantised = {name for name, x in weights.items() if is_wrapper(x) and not is_sharded(x)}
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

    def gather(self) -> None:
        """Takes whole copies for its sharded weights. Once, so that every rank makes the same collective calls."""
        self.reshard()
        weights = {name: table[key] for name, ((table, key), *_) in self.places.items()}
        self.sharded = [name for name, x in weights.items() if is_sharded(x)]
        whole = {id(x): unwrapped(x).requires_grad_(x.requires_grad) for x in weights.values() if is_sharded(x)}
        self.weights = {name: whole.get(id(x), x) for name, x in weights.items()}

    def reshard(self) -> None:
        """After a forward pass, FSDP may leave whole weights in the places of the shards."""
        for _, module in self.named_modules():
            if is_fsdp(module):
                module.reshard()

    def definition(self, path: str) -> str:
        """The first line of a module's forward pass, as "file.py:42". Empty for the framework's own modules."""
        code = getattr(inspect.unwrap(getattr(self.modules[path], "forward", print)), "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code and users_file(code.co_filename) else ""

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
    def handled_by(self, handler: Handler | None) -> Iterator[None]:
        with assigned(vars(self), "handler", handler):
            yield

    @contextlib.contextmanager
    def kept(self, paths: Iterable[str] | None = None, buffers: bool = True) -> Iterator[None]:
        """Undoes what a run does to the attributes and buffers of some modules, or of all."""
        modules = [self.modules[path] for path in (self.modules if paths is None else paths)]
        # A tensor that is no buffer may change too, as a paged cache does.
        held = {id(x): x for module in modules for x in contents_of(module) if isinstance(x, torch.Tensor)}
        held |= {id(x): x for module in modules for _, x in module._buffers.items() if x is not None}
        tables = [x._parameters for x in modules] + [x._buffers for x in modules if not buffers]
        safe = {id(x) for table in tables for _, x in table.items()}
        tensors = (x for key, x in held.items() if key not in safe and not is_wrapper(x) and is_writable(x))
        with _disable_current_modes():
            attributes, values = Attributes(modules), [(x.data, x.data.clone()) for x in tensors]
        try:
            yield
        finally:
            if paths is None:
                self.reshard()
            attributes.restore()
            with _disable_current_modes():
                for tensor, earlier in values:
                    tensor.copy_(earlier)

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
    def kept(self, paths: Iterable[str] | None = None, buffers: bool = True) -> Iterator[None]:
        if paths is not None:
            yield
            return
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
