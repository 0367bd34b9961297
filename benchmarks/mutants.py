"""Plants bugs of every size by machine, in opaque bfloat16 kernels of random shapes, and counts the caught ones."""

import bisect
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from opacity import only_bfloat16
from timing import heading, row
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import lastbit

# A bug's size is the norm of what it changes, over the norm of the right kernel's rounding error.
SIZES = (0.25, 0.5, 1, 2, 4)
STEPS = ("add", "sub", "mul", "div", "matmul", "mean", "sum", "exp", "rsqrt", "sigmoid", "tanh", "softmax", "silu")
KINDS = ("the whole step", "one index of the step", "the step's gradient")


def layer_norm(x, weight, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred * ((centred * centred).mean(-1, keepdim=True) + 1e-5).rsqrt() * weight + bias


def attention(q, k, v):
    return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v


def gated_mlp(x, gate, up, down):
    return (F.silu(x @ gate * x.shape[-1] ** -0.5) * (x @ up)) @ down


def recurrence(x, gates):
    state, states = torch.zeros_like(x[0]), []
    for value, gate in zip(x, gates.sigmoid(), strict=True):
        state = gate * state + value.tanh()
        states.append(state)
    return torch.stack(states)


def pooling_by_scores(x, query):
    weights = ((x * query).mean(-1, keepdim=True) * 4).exp()
    return (x * weights).sum(1) / weights.sum(1)


# The shapes of each operator's inputs, from a few, some and many elements.
OPERATORS = {
    layer_norm: lambda few, some, many: [(some, 4 * many), (4 * many,), (4 * many,)],
    attention: lambda few, some, many: [(few, some, 64), (few, many, 64), (few, many, 64)],
    gated_mlp: lambda few, some, many: [(8 * few, some), (some, many), (some, many), (many, some)],
    recurrence: lambda few, some, many: [(few + 2, some, many)] * 2,
    pooling_by_scores: lambda few, some, many: [(8 * few, some, many), (many,)],
}


@dataclass(frozen=True)
class Bug:
    step: int
    kind: str
    change: float

    def apply(self, value: torch.Tensor) -> torch.Tensor:
        if self.kind == "the whole step":
            return value * (1 + self.change)
        if self.kind == "the step's gradient":
            return value + self.change * (value - value.detach())
        return torch.cat([value[:-1], value[-1:] * (1 + self.change)])


class Steps(TorchFunctionMode):
    """Computes each step in float32 or wider and rounds it, as an eager kernel does. One step may have a bug."""

    def __init__(self, bug: Bug | None) -> None:
        super().__init__()
        self.bug, self.count = bug, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__.strip("_") not in STEPS:
            return function(*args, **kwargs or {})
        dtype = args[0].dtype
        wide = tree_map_only(torch.Tensor, lambda x: x.to(torch.promote_types(dtype, torch.float32)), args)
        value, self.count = function(*wide, **kwargs or {}), self.count + 1
        return (self.bug.apply(value) if self.bug and self.bug.step == self.count else value).to(dtype)


def with_bug(operator: Callable, bug: Bug | None) -> Callable:
    def function(*inputs):
        with Steps(bug):
            return operator(*inputs)

    return function


def results(function: Callable, inputs: Sequence[torch.Tensor], grad: bool) -> list[torch.Tensor]:
    inputs = [x.detach().requires_grad_(grad) for x in inputs]
    y = function(*inputs)
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(y.dtype)
    return [x.detach().double() for x in (y, *(torch.autograd.grad(y, inputs, upstream) if grad else ()))]


def distances(ours: Sequence[torch.Tensor], truth: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, truth, strict=True)])


@dataclass(frozen=True)
class Mutant:
    name: str
    # Zero for a right kernel.
    size: float
    # The share of its norm by which the bug moves the result.
    share: float
    result: lastbit.Result
    fails_tolerance: bool


def mutants(seed: int, bugs: int) -> Iterator[Mutant]:
    """For each operator, its right kernel and then some bugs."""
    chance, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    for operator, shapes_of in OPERATORS.items():
        shapes = shapes_of(chance.randint(2, 8), chance.randint(17, 160), chance.randint(65, 700))
        inputs = [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]
        wide, grad = [x.double() for x in inputs], chance.random() < 0.4
        with Steps(None) as steps:
            operator(*inputs)
        truth = results(operator, wide, grad)
        noise = distances(results(with_bug(operator, None), inputs, grad), truth)

        def effect(bug, operator=operator, wide=wide, grad=grad, truth=truth):
            return distances(results(with_bug(operator, bug), wide, grad), truth)

        planted: list[Bug | None] = [None]
        while len(planted) <= bugs:
            step, kind = chance.randint(1, steps.count), chance.choice(KINDS if grad else KINDS[:2])
            slope = float((effect(Bug(step, kind, 1e-3)) / noise).max()) / 1e-3
            change = chance.choice((-1, 1)) * 2 ** chance.uniform(-3, 3) / max(slope, 1e-9)
            planted += [Bug(step, kind, change)] if abs(change) < 1 else []
        for bug in planted:
            kernel, moved = only_bfloat16(with_bug(operator, bug)), effect(bug) if bug else 0 * noise
            worst = int((moved / noise).argmax())
            yield Mutant(
                f"{operator.__name__} {shapes[0]}{' with gradients' * grad}: {bug}",
                float(moved[worst] / noise[worst]),
                float(moved[worst]),
                lastbit.check(kernel, operator, tuple(inputs), grad=grad),
                bool((distances(results(kernel, inputs, grad), truth) > 2 * noise).any()),
            )


def curve(seeds: int, verbose: bool) -> None:
    groups = defaultdict(list)
    for mutant in (mutant for seed in range(seeds) for mutant in mutants(seed, bugs=12)):
        groups[bisect.bisect(SIZES, mutant.size) if mutant.size else -1].append(mutant)
        if verbose:
            print(f"{mutant.size:5.2f} {mutant.name} {mutant.result.verdict}: {mutant.result.reason}", flush=True)
    heading("Bug over rounding error", "Kernels", "Median size", "lastbit fails", "Undecided", "Tuned tolerance fails")
    edges = (0, *SIZES, math.inf)
    for nth, group in sorted(groups.items()):
        verdicts = [mutant.result.verdict for mutant in group]
        failed = sum(verdict in ("wrong", "lossy") for verdict in verdicts)
        row(
            "No bug" if nth < 0 else f"{edges[nth]} to {edges[nth + 1]}".replace("to inf", "or more"),
            len(group),
            f"{statistics.median(mutant.share for mutant in group):.2%}",
            f"{failed / len(group):.0%}",
            verdicts.count("undecided"),
            f"{statistics.mean(mutant.fails_tolerance for mutant in group):.0%}",
        )
