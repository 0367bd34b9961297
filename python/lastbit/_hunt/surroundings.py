"""What a hunt does around a call. Each public function stands alone, since a printed test quotes its source."""

from __future__ import annotations

from typing import Any

import torch


def transposed_upstream(function: Any, *args: Any, **kwargs: Any) -> Any:
    y = function(*args, **kwargs)
    first, *rest = y if isinstance(y, (tuple, list)) else [y]
    return first.transpose(0, -1), *rest


def sliced_upstream(function: Any, *args: Any, **kwargs: Any) -> Any:
    y = function(*args, **kwargs)
    first, *rest = y if isinstance(y, (tuple, list)) else [y]
    return torch.cat([first[..., :1].detach(), first], -1), *rest


def expanded_upstream(function: Any, *args: Any, **kwargs: Any) -> Any:
    y = function(*args, **kwargs)
    first, *rest = y if isinstance(y, (tuple, list)) else [y]
    return first.detach(), first.sum(-1), *rest


def after_other_calls(function: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor) and x.is_floating_point()]
    kept = [x.clone() for x in tensors]
    for _ in range(16):
        for x, values in zip(tensors, kept, strict=True):
            x.copy_(values.double() / 2)
        function(*args, **kwargs)
    for x, values in zip(tensors, kept, strict=True):
        x.copy_(values)
    return function(*args, **kwargs)


def draw_parameters(candidate: Any, reference: Any, names: Any) -> None:
    ours, theirs = (model.state_dict(keep_vars=True) for model in (reference, candidate))
    for name, partner, factor in names:
        old = ours[name].detach().cpu().double()
        noise = torch.randn(old.shape, generator=torch.Generator().manual_seed(sum(name.encode())))
        spread = float(old.std(correction=0)) or 0.5 * (float(old.abs().max()) or 1.0)
        new = old.mean() + spread * noise
        ours[name].data = (factor * (new.abs() if bool((old > 0).all()) else new)).to(ours[name])
        if partner is not None:
            theirs[partner].data = ours[name].data.to(theirs[partner], copy=True)
