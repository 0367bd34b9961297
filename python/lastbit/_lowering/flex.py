"""`flex_attention` in plain operators, which also gives it a backward pass on every device."""

from __future__ import annotations

import contextlib
import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Gathering(TorchFunctionMode):
    """Makes `table[position]` work under `vmap`, where PyTorch would read the position as a Python number."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__:
            table, indices = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(map(torch.is_tensor, indices)) and all(torch.is_tensor(x) or type(x) is int for x in indices):
                tensors = [x if torch.is_tensor(x) else torch.tensor(x, device=table.device) for x in indices]
                return torch.ops.aten.index.Tensor(table, tensors)
        return func(*args, **(kwargs or {}))


def at_each_score(function: Callable[..., Any], scores: torch.Tensor) -> torch.Tensor:
    """Calls `function(score, batch, head, query, key)` for all scores at once."""
    for axis in reversed(range(4)):
        function = torch.vmap(function, in_dims=(0, *(0 if other == axis else None for other in range(4))))
    with Gathering():
        result: torch.Tensor = function(scores, *(torch.arange(size, device=scores.device) for size in scores.shape))
    return result


def is_compiled() -> bool:
    """Whether the caller is inside a function that `torch.compile` made."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(x.f_code.co_name == "compile_wrapper" and x.f_globals["__name__"].startswith("torch.") for x in frames)


def in_blocks(counts: torch.Tensor, columns: torch.Tensor, sizes: Sequence[int], scores: torch.Tensor) -> torch.Tensor:
    """Whether each score lies in a listed block. A row of blocks lists the first `counts` of its `columns`."""
    queries, keys = (torch.arange(size, device=scores.device) for size in scores.shape[2:])
    is_used = torch.arange(columns.shape[-1], device=scores.device) < counts[..., None]
    blocks = torch.arange(math.ceil(len(keys) / sizes[1]), device=scores.device)
    is_listed = ((columns[..., None] == blocks) & is_used[..., None]).any(-2)
    return is_listed.index_select(-2, queries // sizes[0]).index_select(-1, keys // sizes[1])


def visible(block_mask: Sequence[Any], buffers: Sequence[Any], scores: torch.Tensor) -> torch.Tensor:
    """`block_mask` is what `BlockMask.as_tuple` gives."""
    _, _, counts, columns, full_counts, full_columns, *_ = block_mask
    *_, query_block, key_block, mask_mod = block_mask
    mask = at_each_score(lambda _, *position: mask_mod(*position, *buffers), scores)
    # Without the compiler, PyTorch asks `mask_mod` alone.
    if is_compiled():
        mask = mask & in_blocks(counts, columns, (query_block, key_block), scores)
        if full_counts is not None:
            mask = mask | in_blocks(full_counts, full_columns, (query_block, key_block), scores)
    return mask


def laid_out_like(x: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    order = sorted(range(x.ndim), key=lambda axis: -model.stride()[axis])
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])


def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Callable[..., Any],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_mod_other_buffers: Sequence[Any] = (),
    mask_mod_other_buffers: Sequence[Any] = (),
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The output, and each row's logsumexp and largest score. Those two are in base 2, as the operator gives them."""
    device, dtype = query.device.type, query.dtype
    has_autocast = torch.is_autocast_enabled(device) and dtype != torch.float64
    if has_autocast:
        dtype = torch.get_autocast_dtype(device)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    with torch.autocast(device, enabled=False) if has_autocast else contextlib.nullcontext():
        scores = (query.to(wide) @ key.to(wide).mT) * scale
        scores = at_each_score(lambda *given: score_mod(*given, *score_mod_other_buffers), scores).to(wide)
        scores = torch.where(visible(block_mask, mask_mod_other_buffers, scores), scores, -math.inf)
        largest = scores.detach().amax(-1, keepdim=True)
        # A row that sees no key gives zeros, and no gradient.
        is_blind = largest == -math.inf
        scores = torch.where(is_blind, 0, scores)
        output = torch.where(is_blind, 0, scores.softmax(-1)).to(dtype) @ value.to(dtype)
        logsumexp = torch.where(is_blind[..., 0], -math.inf, scores.logsumexp(-1))
    return laid_out_like(output, query), logsumexp / math.log(2), largest[..., 0] / math.log(2)
