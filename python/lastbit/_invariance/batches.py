"""A function whose inputs and outputs have a batch axis, as a function of any number of rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import torch

from lastbit._call.faults import noticing_faults
from lastbit._models.values import is_mask, saturated

# By name. In `Rows`, each has one row of the batch at each index of its first axis.
Tensors = dict[str, torch.Tensor]
Rows = dict[str, torch.Tensor]

# One row in eight is this much smaller, where an epsilon shows, and one in sixteen is this much larger.
SMALL, LARGE = 2.0**-8, 4.0
# Of a call's tensors, at most so many subsets are tried as the batched ones.
MAX_SUBSETS = 64


def batch_axis(first: tuple[int, ...], second: tuple[int, ...], sizes: tuple[int, int]) -> int | None:
    """The one axis in which two shapes differ, if it grows as the batch does between them."""
    axes = [nth for nth, (a, b) in enumerate(zip(first, second, strict=False)) if a != b]
    if len(first) != len(second) or len(axes) != 1:
        return None
    a, b = first[axes[0]], second[axes[0]]
    return axes[0] if a % sizes[0] == 0 and a * sizes[1] == b * sizes[0] else None


def as_rows(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    return torch.unflatten(tensor, axis, (size, -1)).movedim(axis, 0)


def chosen(rows: Rows, index: torch.Tensor | slice) -> Rows:
    return {name: x[index] for name, x in rows.items()}


def joined(*parts: Rows) -> Rows:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def count(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def bits(rows: torch.Tensor) -> torch.Tensor:
    width = rows.numel() // len(rows)
    # An axis of one element may have any stride.
    return rows.contiguous().as_strided((len(rows), width), (width, 1)).view(torch.uint8)


def differing(first: Rows, second: Rows) -> torch.Tensor:
    """For each row, whether any of its bits differ."""
    result = torch.zeros(count(first), dtype=torch.bool)
    for name, x in first.items():
        if x.shape != second[name].shape or x.dtype != second[name].dtype:
            return ~torch.zeros_like(result)
        if not torch.equal(a := bits(x), b := bits(second[name])):
            result |= (a != b).any(1).cpu()
    return result


@dataclass
class Batched:
    # Gets the batched tensors and the size of the batch.
    call: Callable[[Tensors, int], Tensors]
    # The batched tensors of one call, their batch axes, and the size of its batch.
    example: Tensors
    axes: Mapping[str, int]
    size: int
    output_axes: Mapping[str, int] = field(default_factory=dict)
    # The integer inputs that hold tokens, which may come in any order.
    tokens: Collection[str] = ()
    # What the last refused call raised.
    refusal: Exception | None = None

    def __post_init__(self) -> None:
        self.rows = {name: as_rows(x, self.axes[name], self.size) for name, x in self.example.items()}
        self.floats = [name for name, x in self.rows.items() if x.is_floating_point() and not is_mask(x)]

    def drawn(self, size: int, generator: torch.Generator) -> Rows:
        """The example's rows, and then rows like them. Signs, zeros and masks stay, which a kernel may rely on."""
        rows = chosen(self.rows, torch.arange(size) % self.size)
        places = torch.arange(self.size, max(size, self.size))
        scales = torch.where(places % 8 == 7, SMALL, torch.where(places % 16 == 11, LARGE, 1.0))
        for name, x in ((name, x[self.size :]) for name, x in rows.items() if size > self.size):
            if name in self.floats:
                factors = (0.25 + 1.5 * torch.rand(x.shape, generator=generator)) * scales.view(-1, *[1] * (x.ndim - 1))
                x.copy_(scaled(x, factors))
            elif name in self.tokens:
                values = self.rows[name].reshape(-1)
                x.copy_(values[torch.randint(len(values), x.shape, generator=generator)])
        return rows

    def tensors(self, rows: Rows) -> Tensors:
        """Fresh ones, with their axes in memory as the example has them."""
        tensors = {}
        for name, x in rows.items():
            axis, example = self.axes[name], self.example[name]
            x = x.movedim(0, axis).flatten(axis, axis + 1)
            strides = [stride or example.numel() for stride in example.stride()]
            order = sorted(range(x.ndim), key=strides.__getitem__, reverse=True)
            order = order if self.size > 1 and 1 not in example.shape else list(range(x.ndim))
            tensors[name] = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)
        return tensors

    def attempt(self, rows: Rows) -> Tensors | None:
        """None if the function refuses them."""
        try:
            with noticing_faults():
                return self.call(self.tensors(rows), count(rows))
        except Exception as error:
            self.refusal = error
            return None

    def __call__(self, rows: Rows) -> Rows | None:
        outputs, size = self.attempt(rows), count(rows)
        if outputs is None or any(
            name not in outputs or outputs[name].shape[axis] % size for name, axis in self.output_axes.items()
        ):
            return None
        # The function may use its buffers again.
        return {name: as_rows(outputs[name], axis, size).clone() for name, axis in self.output_axes.items()}


def scaled(tensor: torch.Tensor, factors: torch.Tensor | float) -> torch.Tensor:
    wide = tensor if tensor.element_size() >= 4 else tensor.float()
    factors = factors.to(wide.device) if isinstance(factors, torch.Tensor) else factors
    if tensor.element_size() == 1:
        return (wide * factors).clamp(-torch.finfo(tensor.dtype).max, torch.finfo(tensor.dtype).max).to(tensor.dtype)
    return saturated(wide * factors, tensor.dtype)


def learnt(call: Callable[[Tensors, int], Tensors], tensors: Tensors, axis: int, outputs: Tensors) -> Batched:
    """Finds the tensors that grow with the first, by what the function accepts. `outputs` are those of `tensors`."""
    (first, lead), *others = tensors.items()
    size, generator = lead.shape[axis], torch.Generator().manual_seed(0)
    candidates = {name: nth for name, x in others for nth in (0, axis) if x.shape[nth : nth + 1] == (size,)}
    # Beside a batch of one row, a tensor may be meant for all rows. As a batch of its own it gives the same results.
    subsets = (x for n in range(len(candidates), -1, -1) for x in itertools.combinations(candidates, n))
    refusal = None
    for subset in itertools.islice(subsets, MAX_SUBSETS):
        axes = {first: axis} | {name: candidates[name] for name in subset}
        tokens = [first] if not lead.is_floating_point() and lead.element_size() >= 4 and lead.ndim > 1 else []
        batched = Batched(call, {name: tensors[name] for name in axes}, axes, size, tokens=tokens)
        for other in (2 * size + 1, 2 * size, size // 2) if size < 64 else (size // 2 + 1, size // 2, 2 * size):
            if other and (results := batched.attempt(batched.drawn(other, generator))) is not None:
                changed = {
                    name: y.shape for name, y in results.items() if name in outputs and y.shape != outputs[name].shape
                }
                found = {name: batch_axis(outputs[name].shape, shape, (size, other)) for name, shape in changed.items()}
                batched.output_axes = {name: nth for name, nth in found.items() if nth is not None}
                if batched.output_axes and next(iter(found.values())) is not None:
                    return batched
                break
        refusal = batched.refusal or refusal
    why = f"with another size it raises {type(refusal).__name__}: {refusal}" if refusal else "no result grows with it"
    raise ValueError(f"axis {axis} of {first} is taken for the batch, but {why}")
