"""A parallel port's gradients after their reduction, against the single model's on the inputs of all ranks."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from lastbit._call.arguments import Arguments
from lastbit._models.calls import RETURNED, described
from lastbit._models.following import Pair
from lastbit._models.joints import joints_of
from lastbit._models.layouts import padding_mask
from lastbit._models.outcome import Outcome
from lastbit._models.parallel import Collectives, cause, gathered, is_ddp
from lastbit._models.results import listed
from lastbit._models.sides import Model, assigned, is_within
from lastbit._models.values import INSIDE, found, is_same, mapped, on_host
from lastbit._models.weights import Weights

# In units of the single model's own rounding error in the port's dtypes: up to the first a gradient passes, and past
# the second it is wrong. Between them it is wrong only if a fault of reduction explains it.
HARMLESS, BEYOND = 6, 40
# A gradient that rounding moves by this share of its norm would hide a fault.
TOO_NOISY = 0.05
# One that is this share of its noise is zero.
ZERO = 1e-6


@dataclass(eq=False)
class Gradient:
    """Of a weight of the port, or of the first input of a call."""

    name: str
    path: str
    is_weight: bool
    own: torch.Tensor
    truth: torch.Tensor
    noise: float
    # For ordering: when the forward pass needed it.
    moment: float

    @property
    def error(self) -> float:
        return float((self.own.double() - self.truth).norm().nan_to_num(torch.inf))


class Reductions:
    def __init__(self, port: Model, weights: Weights, root: Pair, arguments: Sequence[Arguments]) -> None:
        self.port, self.original, self.weights, self.root, self.arguments = (
            port,
            weights.original,
            weights,
            root,
            arguments,
        )
        self.notes: list[str] = []
        # The calls that are made once, and whose first input has a partner of its shape.
        counts = [{path: len(calls) for path, calls in called.items()} for called in weights.partners.called]
        self.pairs = [x for x in root.walk() if counts[0][x.port.path] == counts[1][x.original.path] == 1 and x.parent]

    def upstream(self) -> dict[str, torch.Tensor]:
        """The same on ranks that share their inputs, as those of tensor parallelism must. Those of DDP need not."""
        given = (
            on_host(x).double().numpy().tobytes()
            for x in found(self.arguments[1].args + (self.arguments[1].kwargs,)).values()
        )
        seed = zlib.crc32(b"".join(given)) + sum(
            dist.get_rank(x.process_group) for x in self.port.modules.values() if is_ddp(x)
        )
        generator, is_token, upstream = torch.Generator().manual_seed(seed), padding_mask(self.root.original.inputs), {}
        for name, ours, theirs in self.root.results():
            if theirs.is_float and theirs.requires_grad and INSIDE not in name and not ours.is_derived:
                upstream[name] = torch.randn(theirs.shape, generator=generator).bfloat16().float()
                if is_token is not None and theirs.shape[:2] == is_token.shape:
                    upstream[name][~is_token] = 0
        return upstream

    def backward(
        self, model: Model, arguments: Arguments, upstream: Mapping[str, torch.Tensor], paths: Sequence[str]
    ) -> dict[str, torch.Tensor]:
        """One forward and backward pass. Gives the gradients of the first inputs of some modules."""
        gradients: dict[str, torch.Tensor] = {}

        def handle(path: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            watched: list[torch.Tensor] = []

            def watch(_: str, x: torch.Tensor) -> torch.Tensor:
                if (watched and watched[0] is not x) or not x.requires_grad:
                    return x
                if not watched:
                    watched.extend((x, x.view_as(x)))
                    watched[1].register_hook(lambda gradient: gradients.update({path: gradient.clone()}))  # type: ignore[no-untyped-call]
                return watched[1]

            if path in paths:
                args, kwargs = mapped((args, kwargs), watch, states=False)
            return run(*args, **kwargs)

        with model.handled_by(handle), torch.enable_grad():
            results = found(model.modules[""](*arguments.args, **arguments.kwargs), RETURNED)
            outputs = [
                (y.full_tensor() if hasattr(y, "full_tensor") else y, g)
                for name, g in upstream.items()
                for y in [results[name]]
            ]
            torch.autograd.backward([y for y, _ in outputs], [g.to(y) for y, g in outputs])
        return {path: on_host(x) for path, x in gradients.items()}

    def of_port(self, upstream: Mapping[str, torch.Tensor]) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        port, firsts = self.port, {}
        for name in (name for name in port.weights if name in port.parameters):
            table, key = port.places[name][0]
            firsts.setdefault(id(table[key]), (name, table[key]))
        trained = {name: x for name, x in firsts.values() if x.requires_grad}
        earlier = {name: (x.grad, x.grad if x.grad is None else x.grad.clone()) for name, x in trained.items()}
        with contextlib.ExitStack() as stack:
            for module in filter(is_ddp, port.modules.values()):
                stack.enter_context(assigned(vars(module), "forward", type(module).forward.__get__(module)))
            stack.enter_context(port.kept([path for path, x in port.modules.items() if not is_ddp(x)]))
            stack.enter_context(Collectives(lambda: setattr(port, "is_parallel", True)))
            try:
                for x in trained.values():
                    x.grad = None
                own = {self.root.outputs[name]: g for name, g in upstream.items()}
                inputs = self.backward(port, self.arguments[0], own, [x.port.path for x in self.pairs])
                return {
                    name: torch.zeros(x.shape) if x.grad is None else on_host(x.grad).clone()
                    for name, x in trained.items()
                }, inputs
            finally:
                port.reshard()
                for name, (gradient, values) in earlier.items():
                    trained[name].grad = gradient if gradient is None else gradient.copy_(values)

    def of_original(
        self, upstream: Mapping[str, torch.Tensor], is_wide: bool
    ) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
        """With the port's rounded weights: in float64, or as the port computes."""
        original, copies = self.original, {}
        for name, x in original.weights.items():
            partner = self.weights.namesake(name)
            dtype = (
                self.port.weights[partner].dtype
                if partner
                else self.port.dtype
                if name in original.parameters
                else x.dtype
            )
            value = self.weights.expected(name, dtype).to(
                original.device, torch.float64 if is_wide and x.is_floating_point() else None, copy=True
            )
            copies.setdefault(id(x), value.requires_grad_(name in original.parameters and x.is_floating_point()))
        held = {name: copies[id(x)] for name, x in original.weights.items()}

        def cast(_: str, x: torch.Tensor) -> torch.Tensor:
            if not x.is_floating_point():
                return x.clone()
            narrow = x.detach().to(self.port.dtype) if x.dtype == original.dtype else x.detach()
            return original.tracked(narrow.double() if is_wide else narrow)  # type: ignore[no-any-return]

        arguments = Arguments(*mapped((self.arguments[1].args, dict(self.arguments[1].kwargs)), cast))
        autocast = None if is_wide else self.root.port.autocast or next((x.port.autocast for x in self.pairs), None)
        with original.kept(), original.holding(held), original.under(autocast, original.device):
            inputs = self.backward(original, arguments, upstream, [x.original.path for x in self.pairs])
        gradients = {
            name: on_host(torch.zeros_like(x) if x.grad is None else x.grad).double()
            for name, x in held.items()
            if x.requires_grad
        }
        return gradients, inputs

    def averaged(self, gradients: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        for name, gradient in gradients.items():
            gradient = gradient.to(self.port.device, copy=True)
            dist.all_reduce(gradient)
            gradients[name] = gradient.cpu() / dist.get_world_size()
        return gradients

    def counterpart(self, name: str) -> Callable[[Mapping[str, torch.Tensor]], torch.Tensor] | None:
        """How one of the port's weights follows from the original's. Its gradient follows from theirs so too."""
        port, path = self.port, name.rpartition(".")[0]
        outer = max((x for x in self.weights.partners.of.items() if is_within(path, x[1])), key=lambda x: len(x[1]))[0]
        near = [x for x in self.original.weights if x in self.original.parameters and is_within(x, outer)]
        for other in (x for x in near if self.weights.namesake(x) == name):
            if port.weights[name].shape == self.original.weights[other].shape:
                return lambda gradients: gradients[other]  # noqa: B023
        own = port.weight(name)
        values = {x: self.original.weight(x) for x in near}
        if len(alike := [x for x, value in values.items() if is_same(own, value.to(own.dtype))]) == 1:
            return lambda gradients: gradients[alike[0]]
        ours = {x: port.weight(x) for x in port.parameters if x.rpartition(".")[0] == path}
        joint = joints_of(ours, values).get(name)
        return joint.taken if joint is not None and joint.is_exact else None

    def gradients(self) -> list[Gradient] | None:
        """In the order of the backward pass. None if the port works with no other rank."""
        upstream = self.upstream()
        if not upstream:
            raise ValueError("no result of the port has a gradient and the original's shape")
        weights, inputs = self.of_port(upstream)
        if not self.port.is_parallel:
            return None
        (truths, true_inputs), (narrow, narrow_inputs) = (
            self.of_original(upstream, is_wide) for is_wide in (True, False)
        )
        truths, narrow = self.averaged(truths), self.averaged(narrow)
        step, called = torch.finfo(self.port.dtype or torch.float32).eps, self.weights.partners.called[0]

        def gradient(name: str, path: str, own: torch.Tensor, truth: torch.Tensor, usual: torch.Tensor) -> Gradient:
            noise = float((usual - truth).norm() + max(step, torch.finfo(torch.float32).eps) * truth.norm())
            while path not in called:
                path = path.rpartition(".")[0]
            is_weight, call = name in self.port.parameters, called[path][0]
            return Gradient(name, path, is_weight, own, truth, noise, call.end if is_weight else call.start)

        gradients, lone = [], []
        for name, own in weights.items():
            if (taken := self.counterpart(name)) is None:
                lone.append(name)
                continue
            gradients.append(gradient(name, name.rpartition(".")[0], own, taken(truths), taken(narrow)))
        for pair in self.pairs:
            own, truth = inputs.get(pair.port.path), true_inputs.get(pair.original.path)
            if own is not None and truth is not None and own.shape == truth.shape and not pair.has_other_layout:
                gradients.append(
                    gradient("its input", pair.port.path, own, truth.double(), narrow_inputs[pair.original.path])
                )
        if lone:
            self.notes.append(
                f"The gradients of these weights were not judged, since the original has no such rows: {listed(lone)}."
            )
        return sorted(gradients, key=lambda x: -x.moment)

    def outcomes(self) -> Iterator[tuple[str, Outcome]]:
        """By the path of the port's module."""
        try:
            gradients = self.gradients()
        except (RuntimeError, ValueError, KeyError) as error:
            yield "", Outcome.undecided(f"its gradients after their reduction cannot be judged: {described(error)}")
            return
        if gradients is None:
            return
        failing = [x for x in gradients if x.error > HARMLESS * x.noise]
        # Weights decide. The gradient of an input only places the fault: a rank may rightly hold a part of it.
        last = max((nth for nth, x in enumerate(failing) if x.is_weight), default=-1)
        ranks = gathered({(x.name, x.path): x.own for x in failing})
        groups: dict[str | None, list[Gradient]] = {}
        for gradient in failing[: last + 1]:
            before = gradients[gradients.index(gradient) + 1 :]
            if gradient.is_weight or next(x for x in before if x.is_weight) in failing:
                key = gradient.name, gradient.path
                said = cause(gradient.own, [x[key] for x in ranks if key in x], gradient.truth)
                if not gradient.is_weight:
                    yield from self.of_weights(groups)
                    yield gradient.path, self.outcome([gradient], said, "; the gradients before it inherit that")
                    return
                groups.setdefault(said, []).append(gradient)
        yield from self.of_weights(groups)
        weights = [x for x in gradients if x.is_weight and x.truth.any()]
        # Such as that of a key's bias, which is zero but for float64's own rounding.
        weights = [x for x in weights if x.truth.norm() > x.noise * ZERO]
        noisy = [x.name for x in weights if x.noise > TOO_NOISY * float(x.truth.norm())]
        if not groups and 2 * len(noisy) >= len(weights):
            yield (
                "",
                Outcome.undecided(
                    "rounding moves most gradients so far that a wrong reduction could pass: use float32"
                ),
            )
        elif not groups:
            said = f"after their reduction, the gradients of {len(weights) - len(noisy)} weights are the single model's"
            self.notes += (
                [f"Too noisy to judge after their reduction: the gradients of {listed(noisy)}."] if noisy else []
            )
            yield "", Outcome.plain("same_reduction", said)

    def of_weights(self, groups: Mapping[str | None, list[Gradient]]) -> Iterator[tuple[str, Outcome]]:
        """One fault for each cause, in the module around all the weights that have it."""
        for said, group in groups.items():
            path = os.path.commonpath([x.path.replace(".", "/") or "." for x in group]).replace("/", ".")
            yield path, self.outcome(group, said)

    def outcome(self, group: Sequence[Gradient], said: str | None, more: str = "") -> Outcome:
        worst = max(group, key=lambda x: x.error / (x.noise or 1e-300))
        names = f"the gradient of {'each of ' * (len(group) > 1)}{listed([x.name for x in group])}"
        if said is None:
            size = worst.error / float(worst.truth.norm() or 1)
            said = f"off by up to {size:.2g} of its norm, {worst.error / (worst.noise or 1e-300):.0f} times what rounding does to the single model's"
            if worst.error <= BEYOND * worst.noise:
                return Outcome.undecided(f"{names} is {said}")
        return Outcome.plain("other_reduction", f"{names} is {said}{more}").noting(
            "reduction", f"{names} is {said}{more}"
        )
