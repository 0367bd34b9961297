"""A mixture of experts sorts its tokens by expert, and puts the results back. Their order among equal keys is then no
choice that could change a result, so the formula may take any."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lastbit._lowering.trace import Call, Trace, View, each

SCATTERS = ("index_put", "_index_put_impl", "index_copy", "index_add", "scatter")
GATHERS = ("index", "index_select", "gather")


def views_of(value: object) -> list[View]:
    views: list[View] = []
    each(View, views.append, value)
    return views


def is_undone(sort: Call, later: Sequence[Call], trace: Trace) -> bool:
    """Whether every result of the forward pass that the sort's order reaches has gone back through its inverse."""
    ordered, inverses = {sort.results[1].storage}, set[int]()
    for call in (call for call in later if not call.backward):
        name, read, results = (
            call.op.overloadpacket.__name__,
            views_of((call.args, call.kwargs)),
            views_of(call.results),
        )
        if not (ordered.intersection(x.storage for x in read) and results):
            continue
        indices = {x.storage for x in read[1:] if not x.dtype.is_floating_point}
        is_scatter, storages = name.startswith(SCATTERS) and indices & ordered, {x.storage for x in results}
        goes_back = (is_scatter and read[0].storage not in ordered) or (name in GATHERS and indices & inverses)
        if not (goes_back and results[0].dtype.is_floating_point):
            ordered |= storages
            inverses |= storages if is_scatter or name == "sort" else set()
    return ordered.isdisjoint(view.storage for view in trace.outputs)


def with_stable_sorts(calls: Sequence[Call], trace: Trace) -> list[Call]:
    def settled(nth: int, call: Call) -> Call:
        is_open = call.op is torch.ops.aten.sort.default and not call.args[0].dtype.is_floating_point
        if is_open and is_undone(call, calls[nth + 1 :], trace):
            named = dict(zip(("dim", "descending"), call.args[1:], strict=False)) | dict(call.kwargs)
            return call._replace(
                op=torch.ops.aten.sort.stable, args=call.args[:1], kwargs=(*named.items(), ("stable", True))
            )
        return call

    return [settled(nth, call) for nth, call in enumerate(calls)]
