"""A parallel port's gradients after their reduction, against the single model's on the inputs of all ranks."""

from __future__ import annotations

import functools
import math
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from lastbit._call.arguments import Arguments
from lastbit._models import backward
from lastbit._models.calls import described
from lastbit._models.following import Pair
from lastbit._models.joints import joints_of
from lastbit._models.parallel import cause, gathered
from lastbit._models.results import listed
from lastbit._models.sides import Model, is_within
from lastbit._models.values import is_same
from lastbit._models.weights import Weights
from lastbit._results.outcome import Outcome

# In units of the single model's own rounding error in the port's dtypes: up to the first a gradient passes, and past
# the second it is wrong. Between them it is wrong only if a fault of reduction explains it.
HARMLESS, BEYOND = 6, 40
# A gradient that rounding moves by this share of its norm would hide a fault.
TOO_NOISY = 0.05
# One that is this share of its noise is zero, as that of a key's bias is.
ZERO = 1e-3


@dataclass(eq=False)
class Gradient:
    """Of a weight of the port, or of the first input of a call."""

    name: str
    path: str
    is_weight: bool
    own: torch.Tensor
    truth: torch.Tensor
    noise: float
    # When the forward pass needed it.
    moment: int

    @property
    def error(self) -> float:
        return float((self.own.double() - self.truth).norm().nan_to_num(math.inf))

    @property
    def roundings(self) -> float:
        return self.error and (self.error / self.noise if self.noise else math.inf)


def outcome_of(group: Sequence[Gradient], said: str | None, more: str = "") -> Outcome:
    worst = max(group, key=lambda x: x.roundings)
    names = f"the gradient of {'each of ' * (len(group) > 1)}{listed([x.name for x in group])}"
    if said is None:
        size = worst.error / float(worst.truth.norm() or 1)
        said = f"off by up to {size:.2g} of its norm, {worst.roundings:.3g} times the single model's rounding error"
        if worst.roundings <= BEYOND:
            return Outcome.undecided("noisy_gradients", f"{names} is {said}")
    return Outcome.of_fact("other_reduction", reason := f"{names} is {said}{more}").with_finding("reduction", reason)


def faults_of(gradients: Sequence[Gradient]) -> Iterator[tuple[str, Outcome]]:
    """One for each cause, in the module around all the weights that have it."""
    failing = [x for x in gradients if x.roundings > HARMLESS]
    ranks = gathered({(x.name, x.path): x.own for x in failing})
    groups: dict[str | None, list[Gradient]] = {}
    last = []
    for gradient in failing:
        # Weights decide. The gradient of an input only places the fault: a rank may rightly hold a part of it.
        if next((x for x in gradients[gradients.index(gradient) :] if x.is_weight), None) in failing:
            key = gradient.name, gradient.path
            said = cause(gradient.own, [x[key] for x in ranks if key in x], gradient.truth)
            if not gradient.is_weight:
                last = [(gradient.path, outcome_of([gradient], said, "; the gradients before it inherit that"))]
                break
            groups.setdefault(said, []).append(gradient)
    for said, group in groups.items():
        path = os.path.commonpath([x.path.replace(".", os.sep) or os.curdir for x in group])
        yield path.replace(os.sep, "."), outcome_of(group, said)
    yield from last


class Reductions:
    def __init__(self, port: Model, weights: Weights, root: Pair) -> None:
        self.port, self.original, self.weights, self.root = port, weights.original, weights, root
        self.notes: list[str] = []
        # The port's weights that are not made of the original's.
        self.lone: list[str] = []

    def counterpart(self, name: str) -> Callable[[Mapping[str, torch.Tensor]], torch.Tensor] | None:
        """How one of the port's weights follows from the original's. Its gradient follows from theirs so too."""
        port, path = self.port, name.rpartition(".")[0]
        outer = max((x for x in self.weights.partners.of.items() if is_within(path, x[1])), key=lambda x: len(x[1]))[0]
        near = [x for x in self.original.weights if x in self.original.parameters and is_within(x, outer)]
        own, values = port.weight(name), {x: self.original.weight(x) for x in near}
        alike = [x for x in near if self.weights.namesake(x) == name and values[x].shape == own.shape]
        if len(alike := alike or [x for x in near if is_same(own, values[x].to(own.dtype))]) == 1:
            return operator.itemgetter(alike[0])
        joint = joints_of({x: port.weight(x) for x in port.parameters if x.rpartition(".")[0] == path}, values).get(
            name
        )
        return joint.taken if joint is not None and joint.is_exact else None

    def gradients(self, ours: Arguments, theirs: Arguments) -> list[Gradient]:
        """In the order of the backward pass. None at all if the port works with no other rank."""
        port, (called, others) = self.port, self.weights.partners.called
        pairs = [x for x in self.root.walk() if len(called[x.port.path]) == len(others[x.original.path]) == 1]
        upstream = backward.upstream_for(port, self.root, theirs)
        own_upstream = {self.root.outputs[name]: x for name, x in upstream.items()}
        own = backward.of_port(port, ours, own_upstream, {x.port.path for x in pairs if x.parent})
        if not port.is_parallel:
            return []
        step = max(torch.finfo(port.dtype or torch.float32).eps, torch.finfo(torch.float32).eps)
        wide = torch.float32 if step > torch.finfo(torch.float32).eps else torch.float64
        single = functools.partial(backward.of_original, self.weights, theirs, upstream, pairs)
        usual = single(None)
        try:
            true = single(wide)
        except RuntimeError:
            # Grouped experts have no float64. Weights that are one rounding off show the noise as well.
            true, usual = usual, single(None, step)

        def gradient(name: str, path: str, value: torch.Tensor, truth: torch.Tensor, narrow: torch.Tensor) -> Gradient:
            # Ranks often exchange their gradients in 16 bits.
            sent = next((x for x in (torch.bfloat16, torch.float16) if is_same(value.to(x), value)), value.dtype)
            noise = float((narrow - truth).norm() + max(step, torch.finfo(sent).eps) * truth.norm())
            while path not in called:
                path = path.rpartition(".")[0]
            is_weight, call = name in port.parameters, called[path][0]
            return Gradient(name, path, is_weight, value, truth.double(), noise, call.end if is_weight else call.start)

        found = []
        for name, value in own.weights.items():
            if (taken := self.counterpart(name)) is None:
                self.lone.append(name)
            else:
                found.append(gradient(name, name.rpartition(".")[0], value, taken(true.weights), taken(usual.weights)))
        for path, other in ((x.port.path, x.original.path) for x in pairs if not x.has_other_layout):
            if path in own.inputs and other in true.inputs and own.inputs[path].shape == true.inputs[other].shape:
                found.append(gradient("its input", path, own.inputs[path], true.inputs[other], usual.inputs[other]))
        return sorted(found, key=lambda x: -x.moment)

    def outcomes(self, ours: Arguments, theirs: Arguments) -> list[tuple[str, Outcome]]:
        """By the path of the port's module, from each model's own arguments."""
        try:
            gradients = self.gradients(ours, theirs)
        except (RuntimeError, ValueError, KeyError) as error:
            reason = f"its gradients after their reduction cannot be judged: {described(error)}"
            return [("", Outcome.undecided("reduction_failed", reason))] if self.port.is_parallel else []
        if not self.port.is_parallel:
            return []
        if faults := list(faults_of(gradients)):
            return faults
        weights = [x for x in gradients if x.is_weight and x.truth.norm() > ZERO * x.noise]
        noisy = [x.name for x in weights if x.noise > TOO_NOISY * float(x.truth.norm())]
        for names, why in ((self.lone, "the original has no such rows"), (noisy, "rounding moves them too far")):
            self.notes += [
                f"Gradients that were not judged after their reduction, since {why}: {listed(names)}."
            ] * bool(names)
        if (count := len(weights) - len(noisy)) <= len(noisy) + len(self.lone):
            return [
                ("", Outcome.undecided("noisy_gradients", "most gradients could not be judged after their reduction"))
            ]
        said = f"after their reduction, the gradients of {count} weights are the single model's"
        return [("", Outcome.of_fact("same_reduction", said))]
