"""The line and the names that a trace keeps for each call."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lastbit
from lastbit import _lowering
from lastbit._lowering.recorder import record

SCALE = 0.125


def calls_of(function, grad=False):
    x = torch.randn(4, 8, requires_grad=grad)
    return record(lambda: torch.autograd.grad(function(x), x, x.detach()) if grad else [function(x)], [x]).calls


def names_of(function):
    return [pair for call in calls_of(function) for pair in call.origin.names]


def line(function, nth):
    return f"{Path(__file__).name}:{inspect.getsourcelines(function)[1] + nth}"


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.inner = SimpleNamespace(rms_norm_eps=1e-6), torch.nn.LayerNorm(8)

    def forward(self, x):
        variance = x.pow(2).mean(-1, keepdim=True)
        x = x * torch.rsqrt(variance + self.config.rms_norm_eps)
        return self.inner(x) - self.inner.eps


def test_the_innermost_line_of_the_users_code():
    origins = {call.op.overloadpacket.__name__: call.origin for call in calls_of(Norm())}
    assert origins["pow"] == (line(Norm.forward, 1), ())
    assert origins["add"] == (line(Norm.forward, 2), ((1e-6, "self.config.rms_norm_eps"),))
    assert origins["native_layer_norm"] == (line(Norm.forward, 3), ())
    assert origins["sub"] == (line(Norm.forward, 3), ((1e-5, "self.inner.eps"),))


def test_a_reference_with_no_code_of_the_users_has_no_line():
    _lowering.CACHE.clear()
    lastbit.check(F.silu, F.silu, (torch.randn(8),), grad=True)
    ((trace, *_),) = _lowering.CACHE
    assert {call.origin for call in trace.calls} == {(None, ())}


def test_a_backward_call_has_the_line_of_its_forward_call():
    def function(x):
        y = x.sin()
        y = y[:1].expand(4, 8)
        return y * SCALE

    backward = {c.op.overloadpacket.__name__: c.origin for c in calls_of(function, grad=True)[::-1] if c.backward}
    assert backward["mul"] == (line(function, 3), ((SCALE, "SCALE"),))
    assert backward["sum"] == backward["slice_backward"] == (line(function, 2), ())
    assert backward["cos"] == (line(function, 1), ())


def test_a_backward_function_of_the_users_has_its_own_lines():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + x

        @staticmethod
        def backward(ctx, upstream):
            return upstream * 2

    assert calls_of(Twice.apply, grad=True)[-1].origin.source == line(Twice.backward, 2)


@dataclass(slots=True)
class Slotted:
    eps: float = 0.25


class Row(NamedTuple):
    eps: float = 0.25


class Computed:
    reads = 0

    @property
    def eps(self):
        self.reads += 1
        return 0.25


def in_place(x, fill=3.5):
    y = x.clone()
    y *= SCALE
    y[x > 0] = fill
    return y


def examples():
    low, high, same, two, wide, slotted, row = -0.3, 0.7, 0.7, 2, np.float64(0.3), Slotted(), Row()
    return [
        (lambda x: SCALE * x, [(0.125, "SCALE")]),
        (lambda x, eps=1e-3: F.layer_norm(x, (8,), eps=eps), [(1e-3, "eps")]),
        (lambda x: x.clamp(low, max=high), [(-0.3, "low"), (0.7, "high")]),
        (lambda x: torch.clamp(x * 0.7, max=high), [(0.7, "high")]),
        (lambda x: x * high + 0.7, [(0.7, "high")]),
        (lambda x: x.pow(two) / two, [(2, "two"), (2, "two")]),
        (lambda x: x * wide, [(0.3, "wide")]),
        (lambda x: x + slotted.eps + row.eps, [(0.25, "slotted.eps"), (0.25, "row.eps")]),
        (in_place, [(0.125, "SCALE")]),
        (lambda x: x * (high * 1), []),
        (lambda x: x * -low, []),
        (lambda x: x * abs(high), []),
        (lambda x: x * (same if x.ndim else high), []),
        (lambda x: x.clamp(high, same), []),
        (lambda x: x.clamp(high, 0.7), []),
        (lambda x: x.clamp(high, same + 0), []),
        (lambda x: x[None].softmax(two), []),
        (lambda x: F.mse_loss(x, x.sin()) + F.normalize(x[None], dim=two), []),
    ]


@pytest.mark.parametrize(("function", "names"), examples())
def test_a_number_has_a_name_only_where_that_is_certain(function, names):
    # Python rewrites the instructions of a function that runs often.
    for _ in range(12):
        assert names_of(function) == names


def test_no_property_is_run():
    settings = Computed()
    assert names_of(lambda x: x + settings.eps) == []
    assert settings.reads == 1


def test_equal_references_do_not_share_a_formula():
    def first(x, scale=0.375):
        return x * scale

    def second(x, factor=0.375):
        return x * factor

    _lowering.CACHE.clear()
    for reference in (first, second, first):
        assert lastbit.check(first, reference, (torch.randn(8),)).verdict == "sound"
    assert len(_lowering.CACHE) == 2
