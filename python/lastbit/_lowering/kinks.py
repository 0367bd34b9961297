"""Makes a rectifier's backward pass decide by the rectifier's input.

PyTorch's decides by the result, which is zero for every negative input. Each of those would count as a kink, where
any slope is right.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from lastbit._lowering.trace import Call, View

aten = torch.ops.aten

# By rectifier, the backward operator that takes its result as the second argument.
BACKWARD = {
    aten.relu.default: aten.threshold_backward.default,
    aten.relu_.default: aten.threshold_backward.default,
    aten.leaky_relu_.default: aten.leaky_relu_backward.default,
}


def with_true_kinks(calls: Sequence[Call]) -> list[Call]:
    rewritten: list[Call] = []
    # By a rectifier's result and backward operator, a copy of its input.
    copies: dict[tuple[View, object], View] = {}
    differentiated = {call.op for call in calls if call.backward}
    for call in calls:
        if BACKWARD.get(call.op) in differentiated:
            # The storages of a trace count up from zero, so this one is new.
            storage, source = -1 - len(rewritten), call.args[0]
            strides = torch.empty(source.shape, device="meta").stride()
            copy = copies[call.results, BACKWARD[call.op]] = source._replace(storage=storage, strides=strides, offset=0)
            rewritten.append(Call(aten.clone.default, (source,), (), copy, call.backward, call.origin))
        elif call.backward and call.op in BACKWARD.values():
            upstream, result, *others = call.args
            call = call._replace(args=(upstream, copies.get((result, call.op), result), *others))
        rewritten.append(call)
    return rewritten
