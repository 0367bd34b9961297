"""How the tensors of another run hold those of a row's run alone."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Window:
    """One call of a model. By default it is the row's run alone, which has `length` tokens."""

    length: int = 0
    # The size of its batch, the row's place there, and the size of the batch in which the row is alone.
    size: int = 1
    place: int = 0
    alone: int = 1
    # The row's tokens that it computes, if not all. The earlier ones are in a cache.
    span: tuple[int, int] | None = None
    # Padding before and after the row.
    padding: tuple[int, int] = (0, 0)

    def common(self, now: torch.Tensor, usual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Views of the elements that mean the same in both. None where the shapes do not say."""
        if now.ndim != usual.ndim or now.dtype != usual.dtype:
            return None
        for axis, (own, other) in enumerate(zip(now.shape, usual.shape, strict=True)):
            if own == other:
                continue
            if self.size != self.alone and own * self.alone == other * self.size:
                width = own // self.size
                now, usual = now.narrow(axis, self.place * width, width), usual.narrow(axis, 0, width)
            elif other == self.length and own == other + sum(self.padding):
                now = now.narrow(axis, self.padding[0], other)
            elif other == self.length and self.span and own in (self.span[1], self.span[1] - self.span[0]):
                usual = usual.narrow(axis, self.span[1] - own, own)
            else:
                return None
        return now, usual

    def results(self, now: torch.Tensor, usual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The same, but not for a result of all the tokens together, such as a last state, which a prefix changes."""
        return None if (self.span and now.shape == usual.shape) or not now.numel() else self.common(now, usual)
