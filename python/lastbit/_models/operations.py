"""One ATen call of a watched run, and whether NaN or infinity begins in it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from lastbit._adapters.torch_adapter import dtype_name
from lastbit._lowering.trace import each, tensors_in, traits
from lastbit._models.values import address
from lastbit._results.outcome import Outcome

# They do not read the tensor that they write.
OVERWRITES = ("copy_", "fill_", "normal_", "uniform_", "bernoulli_")
# They write a part of a tensor, whose rest may be memory that was never set.
PARTIAL_WRITES = ("index", "scatter", "masked")
# The logarithm of zero is a usual way to make a mask, and these take a mask of the lowest number further.
LOGARITHMS = ("log", "log_", "log2", "log10", "log1p")
MASKINGS = ("add", "_to_copy", "copy_", "baddbmm")
# A loss scaler's calls.
UNSCALE, UPDATE_SCALE = "_amp_foreach_non_finite_check_and_unscale_", "_amp_update_scale_"
# The extreme of a mask is a mask.
EXTREMES = ("max", "min", "amax", "amin", "logsumexp")
# Their further results are work space, or statistics that no formula defines.
ONLY_FIRST = (
    "_scaled_dot_product",
    "_transformer",
    "_native_multi_head",
    "mkldnn_rnn_layer",
    "log_sigmoid_forward",
    "_embedding_bag",
)


def computable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.element_size() == 1 else tensor


def is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.numel() == 0 or tensor.layout != torch.strided or tensor.is_meta:
        return True
    return math.isfinite(computable(tensor).sum().item()) or bool(computable(tensor).isfinite().all())


def count(tensors: Sequence[torch.Tensor], test: Callable[[torch.Tensor], torch.Tensor]) -> int:
    return sum(int(test(computable(x)).sum()) for x in tensors if x.is_floating_point())


def is_among(tensor: torch.Tensor, tensors: Sequence[torch.Tensor]) -> bool:
    return any(tensor is other for other in tensors)


def fault(fact: str, kind: str, evidence: str) -> Outcome:
    return Outcome.of_fact(fact, evidence).with_finding(kind, evidence)


class Operation:
    """A call that is about to be made. It can be made again, on other tensors."""

    def __init__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op, self.name, self.call = op, op.overloadpacket.__name__, (tuple(args), tuple(kwargs.items()))
        self.tensors = tensors_in(self.call)
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        names = [name for _, name in traits(op).writes]
        self.written = tensors_in([given.get(name) for name in names])
        targets = self.written if self.name in OVERWRITES else tensors_in([kwargs.get(name) for name in names])
        self.read = [x for x in self.tensors if not is_among(x, targets)]
        self.is_random = bool(traits(op).is_random or given.get("dropout_p"))
        self.is_in_eval = given.get("training") is False or self.name.endswith(("no_training", "no_update"))
        # What is read and written cannot be looked at afterwards.
        self.lost = [x for x in self.read if is_among(x, self.written)]
        self.lost_specials = [x for x in self.lost if not is_finite(x)]

    def key(self) -> Hashable:
        """Calls that differ only in values count as one. A learning rate is a value."""

        def layout(x: torch.Tensor) -> Any:
            return x.dtype, x.device, x.shape, x.stride() if x.layout == torch.strided else ()

        return self.op, repr(each(float, lambda _: float, each(torch.Tensor, layout, self.call)))

    def saved_inputs(self) -> list[torch.Tensor]:
        # A batch norm changes its running statistics without saying so.
        changing = set(map(address, self.tensors[1:] if "batch_norm" in self.name else self.written))
        return [x.clone() if address(x) in changing else x for x in self.tensors]

    def results(self, returned: Any, written: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results = tensors_in(returned) or list(written)
        # In evaluation each device gives other statistics, and cuDNN adds bytes of work space.
        is_unlike = "batch_norm" in self.name and (self.is_in_eval or results[-1].dtype == torch.uint8)
        has_one = (is_unlike or self.name.startswith(ONLY_FIRST)) and "backward" not in self.name
        return results[:1] if has_one else results

    def __call__(self, *tensors: torch.Tensor, wide: bool = False) -> list[torch.Tensor]:
        """The results on other tensors, which stay as they are. `wide` puts float64 for each float dtype."""
        given, written = iter(tensors), list[torch.Tensor]()

        def twin(tensor: torch.Tensor) -> torch.Tensor:
            if not is_among(tensor, self.written):
                return next(given)
            written.append(next(given).clone())
            return written[-1]

        call = each(torch.dtype, lambda dtype: torch.float64 if wide and dtype.is_floating_point else dtype, self.call)
        args, items = each(torch.Tensor, twin, call)
        kwargs = {name: next((x.device for x in tensors), "cpu") if name == "device" else x for name, x in items}
        if self.name == UNSCALE:
            return self.unscaled(args, written)
        return self.results(self.op(*args, **kwargs), written)

    def unscaled(self, args: Sequence[Any], written: list[torch.Tensor]) -> list[torch.Tensor]:
        """A loss scaler's call on finite gradients, in operators that have formulas."""
        return [*((x * args[2].reshape(())).to(x.dtype) for x in args[0]), written[-1]]

    def breakage(self, results: Sequence[torch.Tensor], has_broken: bool) -> Outcome | None:
        """The fault, if results that are not finite begin here. `has_broken` says that an earlier call had one."""
        numbers: list[float] = []
        each(float, numbers.append, self.call)
        specials = [x for x in self.read if not is_among(x, self.lost) and not is_finite(x)]
        inherits, nans = bool(specials or self.lost_specials), count(results, torch.isnan)
        is_partial = self.lost_specials and self.name.startswith(PARTIAL_WRITES)
        if any(map(math.isnan, numbers)) or (inherits and has_broken) or is_partial:
            return None
        if count(specials, torch.isnan):
            return fault("not_finite", "nan", "an input holds NaN, which no watched operator made")
        if nans:
            source = "inputs that are not finite, such as a row that is all masked" if inherits else "finite inputs"
            return fault("not_finite", "nan", f"it makes {nans} NaNs from {source}")
        if specials and self.is_loss(results):
            return fault("not_finite", "infinity", "the loss is infinite, since its input holds an infinity")
        if inherits or not all(map(math.isfinite, numbers)) or self.makes_a_mask(results, numbers):
            return None
        said = f"{count(results, torch.isinf)} elements are infinite, from finite inputs"
        if "div" in self.name and self.read and not is_among(self.read[-1], self.lost) and (self.read[-1] == 0).any():
            return fault("not_finite", "infinity", f"{said}: it divides by zero")
        if (largest := self.true_size()) == math.inf:
            return fault("not_finite", "infinity", f"{said}, in float64 too: a division by zero, or the like")
        dtype = next(x.dtype for x in results if not is_finite(x))
        reach = f"the true result reaches {largest:.3g}, and " if largest else ""
        return fault("overflow", "overflow", f"{said}: {reach}{dtype_name(dtype)} ends at {torch.finfo(dtype).max:.5g}")

    def is_loss(self, results: Sequence[torch.Tensor]) -> bool:
        """Whether the infinities that it inherits are no mask: it is a loss, or sums them to one number."""
        is_total = results[0].numel() == 1 and any(x.numel() > 1 for x in self.read)
        return ("loss" in self.name and "backward" not in self.name) or (
            is_total and self.name not in EXTREMES and "norm" not in self.name
        )

    def makes_a_mask(self, results: Sequence[torch.Tensor], numbers: Sequence[float]) -> bool:
        if count(results, torch.isposinf) or not self.name.startswith((*MASKINGS, *LOGARITHMS)):
            return False
        floats = (x for x in self.read if x.is_floating_point() and x.numel() and not is_among(x, self.lost))
        lowest = [(float(computable(x).min()), x.dtype) for x in floats] + [(x, results[0].dtype) for x in numbers]
        return self.name in LOGARITHMS or any(least <= 0.99 * torch.finfo(dtype).min for least, dtype in lowest)

    def true_size(self) -> float | None:
        """The largest magnitude that the call gives in float64. None where it has overwritten an input."""
        if not self.lost:
            with contextlib.suppress(Exception):
                results = self(
                    *(x.cpu().double() if x.is_floating_point() else x.cpu() for x in self.tensors), wide=True
                )
                return max(float(y.abs().max()) for y in results if y.is_floating_point() and y.numel())
        return None
