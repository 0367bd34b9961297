"""One real backward pass of a parallel port, and the same pass of the single model."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lastbit._call.arguments import Arguments
from lastbit._models.calls import RETURNED
from lastbit._models.following import Pair
from lastbit._models.layouts import padding_mask
from lastbit._models.parallel import Collectives, is_ddp
from lastbit._models.sides import Model, assigned
from lastbit._models.subclasses import is_sharded
from lastbit._models.values import INSIDE, found, mapped, on_host
from lastbit._models.weights import Weights

Tensors = dict[str, torch.Tensor]


class Gradients(NamedTuple):
    # By name; and by the path of the module whose first input it is.
    weights: Tensors
    inputs: Tensors


def upstream_for(port: Model, root: Pair, arguments: Arguments) -> Tensors:
    """The same on ranks that share their inputs, as those of tensor parallelism must. Those of DDP need not."""
    given = found((arguments.args, arguments.kwargs)).values()
    seed = zlib.crc32(b"".join(on_host(x).double().numpy().tobytes() for x in given))
    seed += sum(dist.get_rank(x.process_group) for x in port.modules.values() if is_ddp(x))
    generator, is_token, upstream = torch.Generator().manual_seed(seed), padding_mask(root.original.inputs), {}
    for name, ours, theirs in root.results():
        if theirs.is_float and theirs.requires_grad and INSIDE not in name and not ours.is_derived:
            # Every dtype holds these.
            upstream[name] = torch.randn(theirs.shape, generator=generator).bfloat16().float()
            if is_token is not None and theirs.shape[:2] == is_token.shape:
                upstream[name][~is_token] = 0
    if not upstream:
        raise ValueError("no result of the port has a gradient and the original's shape")
    return upstream


def run(model: Model, arguments: Arguments, upstream: Mapping[str, torch.Tensor], paths: Collection[str]) -> Tensors:
    """Gives the gradients of the first inputs of some modules. Those of the weights are where autograd puts them."""
    gradients: Tensors = {}

    def handle(path: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        first = next((x for x in found((args, kwargs)).values() if x.requires_grad), None) if path in paths else None
        if first is not None:
            # A view gets only the gradient that flows through this call.
            view = first.view_as(first)
            view.register_hook(lambda gradient: gradients.update({path: gradient.clone()}))
            args, kwargs = mapped((args, kwargs), lambda _, x: view if x is first else x, states=False)
        return call(*args, **kwargs)

    with model.handled_by(handle), torch.enable_grad():
        results = found(model.modules[""](*arguments.args, **arguments.kwargs), RETURNED)
        outputs = [y.full_tensor() if is_sharded(y := results[name]) else y for name in upstream]
        torch.autograd.backward(outputs, [g.to(y) for y, g in zip(outputs, upstream.values(), strict=True)])
    return {path: on_host(x) for path, x in gradients.items()}


def gradient_of(weight: torch.Tensor) -> torch.Tensor:
    return torch.zeros(weight.shape) if weight.grad is None else on_host(weight.grad).clone()


def of_port(port: Model, arguments: Arguments, upstream: Tensors, paths: Collection[str]) -> Gradients:
    """With its hooks and reductions. The gradients that its weights had stay."""
    distinct: dict[int, tuple[str, torch.Tensor]] = {}
    for name, ((table, key), *_) in port.places.items():
        if name in port.parameters and table[key].requires_grad:
            distinct.setdefault(id(table[key]), (name, table[key]))
    trained = dict(distinct.values())
    earlier = [(x, x.grad, None if x.grad is None else x.grad.clone()) for x in trained.values()]
    with contextlib.ExitStack() as stack:
        for module in filter(is_ddp, port.modules.values()):
            stack.enter_context(assigned(vars(module), "forward", type(module).forward.__get__(module)))
        stack.enter_context(port.kept([path for path, x in port.modules.items() if not is_ddp(x)]))
        stack.enter_context(Collectives(lambda: setattr(port, "is_parallel", True)))
        try:
            for weight in trained.values():
                weight.grad = None
            inputs = run(port, arguments, upstream, paths)
            return Gradients({name: gradient_of(x) for name, x in trained.items()}, inputs)
        finally:
            port.reshard()
            # DDP may keep a gradient in its bucket, which this pass has overwritten.
            for weight, gradient, values in earlier:
                weight.grad = None if gradient is None or values is None else gradient.copy_(values)


def of_original(
    weights: Weights,
    arguments: Arguments,
    upstream: Tensors,
    pairs: Collection[Pair],
    wide: torch.dtype | None,
    nudge: float = 0,
) -> Gradients:
    """With the port's rounded weights, in a `wide` dtype or else as the port computes. Those of the weights are the
    mean over all ranks. `nudge` moves each parameter by up to that share."""
    generator = torch.Generator().manual_seed(0)
    port, original, copies = weights.port, weights.original, dict[int, torch.Tensor]()
    for name, x in original.weights.items():
        usual, partner = port.dtype if name in original.parameters else x.dtype, weights.namesake(name)
        value = weights.expected(name, port.weights[partner].dtype if partner else usual)
        if nudge and name in original.parameters and x.is_floating_point():
            value = value * (1 + nudge * (2 * torch.rand(value.shape, generator=generator) - 1)).to(value.dtype)
        value = value.to(original.device, wide if x.is_floating_point() else None, copy=True)
        copies.setdefault(id(x), value.requires_grad_(name in original.parameters and x.is_floating_point()))
    held = {name: copies[id(x)] for name, x in original.weights.items()}

    def cast(_: str, x: torch.Tensor) -> Any:
        if not x.is_floating_point():
            return x.clone()
        narrow = x.detach().to(port.dtype if x.dtype == original.dtype else None)
        return original.tracked(narrow.to(wide))

    given = Arguments(*mapped((arguments.args, dict(arguments.kwargs)), cast))
    autocast = None if wide else next(filter(None, (pair.port.autocast for pair in pairs)), None)
    with original.kept(), original.holding(held), original.under(autocast, original.device):
        inputs = run(original, given, upstream, {pair.original.path for pair in pairs})
    means = {}
    for name in (name for name, x in held.items() if x.requires_grad):
        dist.all_reduce(total := gradient_of(held[name]).to(port.device, torch.float64))
        means[name] = total.cpu() / dist.get_world_size()
    return Gradients(means, inputs)
