"""A port that runs on several ranks, each of which calls `locate`.

How often a module is run again depends on its verdict, so ranks would lose step. Hence a call that works with other
ranks is only recorded, and the ranks exchange values at fixed points.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from lastbit._call.arguments import Arguments
from lastbit._lowering.trace import Interceptor
from lastbit._models.calls import Call, Recording
from lastbit._models.search import Entry
from lastbit._models.sides import Model, assigned, joined
from lastbit._models.subclasses import is_collective, is_fsdp, is_instance
from lastbit._models.values import distance

# A cause is named if it leaves this share of the error, and a factor if it is this near to a whole number.
LEFT_OVER, NEAR_WHOLE = 0.1, 0.05


def has_ranks(model: Model) -> bool:
    return model.framework == "torch" and dist.is_available() and dist.is_initialized()


def is_ddp(module: Any) -> bool:
    return is_instance(module, "torch.nn.parallel", "DistributedDataParallel")


@contextlib.contextmanager
def without_ddp(model: Model) -> Iterator[None]:
    """Its forward pass talks to the other ranks and waits for a backward pass, and computes nothing of its own."""
    with contextlib.ExitStack() as stack:
        for module in filter(is_ddp, model.modules.values()):
            stack.enter_context(assigned(vars(module), "forward", module.module))
        yield


def gathered(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Collectives(Interceptor):
    """Calls `note` at each collective call, and at each operator on a sharded tensor."""

    def __init__(self, note: Callable[[], None]) -> None:
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_collective(op) or any(kind.__name__ == "DTensor" for kind in types):
            self.note()
        return op(*args, **(kwargs or {}))


class RankRecording(Recording):
    def run(self, arguments: Arguments, grad: bool) -> Call:
        model, dtypes = self.model, {}
        model.ranks = dist.get_world_size()

        def note() -> None:
            self.stack[-1].is_distributed = model.is_parallel = True

        def look(path: str, module: Any, _: Any) -> None:
            dtypes.update({joined(path, key): x.dtype for key, x in module._parameters.items() if x is not None})

        with contextlib.ExitStack() as stack:
            for path in {name.rpartition(".")[0] for name in model.sharded}:
                stack.enter_context(model.modules[path].register_forward_pre_hook(functools.partial(look, path)))
            stack.enter_context(Collectives(note))
            root = super().run(arguments, grad)
        # FSDP may compute with narrower copies of its weights.
        cast = {
            id(x): x.detach().to(dtypes.get(name, x.dtype)).requires_grad_(x.requires_grad)
            for name, x in model.weights.items()
            if name in dtypes
        }
        model.weights = {name: cast.get(id(x), x) for name, x in model.weights.items()}
        vars(model).pop("dtype", None)
        for call in root.walk():
            call.is_distributed |= is_fsdp(model.modules[call.path])
        model.is_parallel |= bool(model.sharded) or any(map(is_ddp, model.modules.values()))
        return root


def cause(own: torch.Tensor, ranks: Sequence[torch.Tensor], truth: torch.Tensor) -> str | None:
    """The fault of reduction that turns the truth into this rank's value, given every rank's."""
    own, truth = own.double().reshape(-1), truth.double().reshape(-1)
    error, size, world = float((own - truth).norm()), float(truth @ truth), dist.get_world_size()
    if not (size > 0 and own.isfinite().all()):
        return None
    if not own.any():
        return "zero or absent: no gradient reaches it, or its reduction has not run"
    factor = float(own @ truth) / size
    if factor > 0 and float((own - factor * truth).norm()) < LEFT_OVER * error:
        count = round(ratio := max(factor, 1 / factor))
        if count < 2 or abs(ratio / count - 1) > NEAR_WHOLE:
            return f"{factor:.3g} times the single model's"
        if factor > 1:
            return f"{count} times the single model's: a doubled all-reduce, or a sum in place of a mean"
        return f"1/{count} of the single model's: a mean in place of a sum, or a second division by the number of ranks"
    columns = torch.stack([x.double().reshape(-1) for x in ranks if x.numel() == own.numel()], 1)
    if world > 1 and columns.isfinite().all():
        shares = torch.linalg.lstsq(columns, truth[:, None], driver="gelsd").solution[:, 0]
        used = shares[shares > shares.max() / 2]
        if len(used) > 1 and float((columns @ shares - truth).norm()) < LEFT_OVER * error:
            whole = "sum" if abs(float(used.mean()) - 1) < 2 * NEAR_WHOLE else "mean"
            since = f"the {whole} over {len(used)} ranks is the single model's"
            return f"only this rank's part: a missing all-reduce, since {since}"
    return None


def name_faults(entries: Sequence[Entry]) -> bool:
    """Names the faults of reduction in the forward pass. Says whether any rank has a fault there."""
    faults = {(x.pair.port.path, x.pair.port.nth): x for x in entries if not x.outcome.passes and not x.is_backward}
    values = {key: x.recorded[0].load() for key, x in faults.items() if x.recorded and x.recorded[0].is_float}
    ranks = gathered((values, any(x.outcome.verdict != "undecided" for x in faults.values())))
    for key, own in values.items():
        entry, others = faults[key], [theirs[key] for theirs, _ in ranks if key in theirs]
        truth = entry.recorded[1].load() if entry.recorded else own
        said = cause(own, others, truth) if distance(own, truth) else None
        if said is not None and (entry.pair.port.is_distributed or len(others) > 1):
            entry.outcome = entry.outcome.because("other_reduction", "reduction", f"its result is {said}")
    return any(has_fault for _, has_fault in ranks)
