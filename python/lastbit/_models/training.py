"""What a training step loses to its dtypes though every operator is right: small gradients, and small updates."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lastbit._adapters.torch_adapter import dtype_name
from lastbit._models.attribution import Origin
from lastbit._models.operations import Operation, fault
from lastbit._models.results import listed
from lastbit._models.sides import Model
from lastbit._models.values import distance
from lastbit._results.outcome import Outcome

# A gradient underflows if it loses this share of its norm, which takes elements under about the second in float16.
LOST_TO_UNDERFLOW, SMALL_GRADIENT = 0.05, 1e-6
# A weight's updates are lost if this share of their size moves nothing.
LOST_UPDATES = 0.5


def in_float64(call: Operation, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    with contextlib.suppress(RuntimeError, TypeError):
        return call(*(x.detach().cpu().double() if x.is_floating_point() else x.cpu() for x in tensors), wide=True)
    return None


def underflow(call: Operation, results: Sequence[torch.Tensor]) -> Outcome | None:
    """For a call of the backward pass. One that overwrites its input cannot be asked."""
    narrow = [
        nth for nth, y in enumerate(results) if y.dtype == torch.float16 and y.numel() and y.layout == torch.strided
    ]
    small = [nth for nth in narrow if float(results[nth].float().square().mean()) < SMALL_GRADIENT**2]
    if not small or call.lost or call.is_random or (truths := in_float64(call, call.tensors)) is None:
        return None
    for own, truth in ((results[nth].cpu(), truths[nth]) for nth in small):
        # A sum that cancels is small for another reason, and its error is not that of one rounding.
        if (
            truth.any()
            and (lost := distance(truth.half(), truth)) > LOST_TO_UNDERFLOW
            and distance(own, truth) < 2 * lost
        ):
            share = float(((own == 0) & (truth != 0)).sum() / (truth != 0).sum())
            size = float(truth.abs().max())
            return fault(
                "underflow",
                "underflow",
                f"a gradient of at most {size:.2g} underflows in float16: {share:.0%} of its elements become zero, and "
                f"it loses {lost:.2g} of its norm",
            )
    return None


@dataclass
class Account:
    """The updates of one weight."""

    name: str
    dtype: torch.dtype
    # The sum of their sizes, and of those that moved nothing.
    meant: float = 0.0
    lost: float = 0.0
    # The elements that were meant to move, and those that did.
    pushed: torch.Tensor | None = None
    moved: torch.Tensor | None = None
    # The call with the largest loss.
    worst: tuple[float, str, Origin] | None = None
    # The optimizer has read the weight after its last update, as one does that keeps what was lost for later.
    is_compensated: bool = False


class Updates:
    """Holds each change of a 16-bit weight to the change that the same call makes in float64."""

    def __init__(self, model: Model) -> None:
        self.accounts: dict[int, Account] = {}
        for name in reversed([name for name in model.weights if name in model.parameters]):
            self.add(name, model.weights[name])

    def add(self, name: str, weight: torch.Tensor) -> None:
        weight = getattr(weight, "_local_tensor", weight)
        if weight.dtype in (torch.bfloat16, torch.float16) and type(weight) in (torch.Tensor, torch.nn.Parameter):
            self.accounts[weight.data_ptr()] = Account(name, weight.dtype)

    def of(self, tensor: torch.Tensor) -> Account | None:
        is_narrow = tensor.element_size() == 2 and tensor.layout == torch.strided and tensor.numel()
        return self.accounts.get(tensor.data_ptr()) if is_narrow else None

    def is_update(self, call: Operation, origin: Origin) -> bool:
        if origin.phase == "optimizer":
            for account in filter(None, (self.of(x) for x in call.read if not any(x is y for y in call.written))):
                account.is_compensated = account.worst is not None and call.name.startswith(
                    ("sub", "add", "_foreach_sub")
                )
        return not call.is_random and any(map(self.of, call.written))

    def note(self, call: Operation, origin: Origin, inputs: Sequence[torch.Tensor]) -> None:
        """`inputs` are the call's tensors as they were before it."""
        truths = in_float64(call, inputs) or []
        before = [x for x, now in zip(inputs, call.tensors, strict=True) if any(now is y for y in call.written)]
        for now, earlier, truth in zip(call.written, before, truths, strict=False):
            if (account := self.of(now)) is None or truth.shape != now.shape or not truth.isfinite().all():
                continue
            step, moved = (truth - earlier.cpu()).abs(), (now != earlier).cpu()
            lost = float(step[~moved].sum())
            account.meant, account.lost, account.is_compensated = (
                account.meant + float(step.sum()),
                account.lost + lost,
                False,
            )
            is_first = account.moved is None or account.pushed is None or account.moved.shape != moved.shape
            account.pushed = step > 0 if is_first else account.pushed | (step > 0)  # type: ignore[operator]
            account.moved = moved if is_first else account.moved | moved  # type: ignore[operator]
            if account.worst is None or lost > account.worst[0]:
                account.worst = lost, str(call.op), origin

    def faults(self) -> Iterator[tuple[str, Origin, Outcome]]:
        """At most one, at the operator and module with the largest loss."""
        updated = [x for x in self.accounts.values() if x.pushed is not None and x.meant]
        losing = [x for x in updated if x.lost > LOST_UPDATES * x.meant and not x.is_compensated]
        if not losing or (worst := max(losing, key=lambda x: x.lost)).worst is None:
            return
        still = sum(int((x.pushed & ~x.moved).sum()) for x in updated if x.pushed is not None and x.moved is not None)
        total = sum(int(x.pushed.sum()) for x in updated if x.pushed is not None)
        share = sum(x.lost for x in losing) / sum(x.meant for x in losing)
        names = [x.name for x in reversed(losing)]
        said = (
            f"rounding to {dtype_name(worst.dtype)} loses {share:.0%} of the updates of {listed(names)}; of all the "
            f"model's updated weights, {still / total:.0%} never move: keep float32 master weights"
        )
        _, op, origin = worst.worst
        origin = origin._replace(path=worst.name.rpartition(".")[0], phase="optimizer")
        yield op, origin, fault("lost_updates", "lost_updates", said)
