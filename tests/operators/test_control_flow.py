"""`cond`, the loops, and other operators that take functions."""

import pytest
import torch
from opacity import opaque
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops.map import map as map_rows
from torch._higher_order_ops.out_dtype import out_dtype

import lastbit
from lastbit._lowering.higher_order import Unrolling
from lastbit._lowering.recorder import record


def outcome(result):
    return result.verdict, result.basis


def by_sign(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def by_sign_in_python(x):
    return x.sin() if x.sum() > 0 else x.cos()


def recurrence(a, x):
    def step(state, pair):
        state = pair[0].sigmoid() * state + pair[1]
        return state, {"y": 2 * state}

    last, outputs = scan(step, torch.zeros_like(x[0]), (a, x), reverse=True)
    return last, outputs["y"]


def recurrence_in_python(a, x, decay=torch.sigmoid):
    state, outputs = torch.zeros_like(x[0]), []
    for t in reversed(range(len(x))):
        state = decay(a[t]) * state + x[t]
        outputs.insert(0, 2 * state)
    return state, torch.stack(outputs)


def three_steps(x):
    return while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.sin()), (torch.tensor(0), x))[1]


# The function, the same without the operator, a planted bug, and the number of inputs.
CASES = {
    "cond": (by_sign, by_sign_in_python, lambda x: by_sign_in_python(-x), 1),
    "scan": (recurrence, recurrence_in_python, lambda a, x: recurrence_in_python(a, x, torch.tanh), 2),
    "while_loop": (three_steps, lambda x: x.sin().sin().sin(), lambda x: x.sin().sin(), 1),
    "map": (lambda x: map_rows(lambda row: row.softmax(0), x), lambda x: x.softmax(1), lambda x: x.softmax(0), 1),
    "associative_scan": (
        lambda x: associative_scan(torch.add, x, 0, combine_mode="generic"),
        lambda x: x.cumsum(0),
        lambda x: x.cumsum(0) - x,
        1,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_as_the_reference(name):
    reference, right, wrong, count = CASES[name]
    inputs = tuple(torch.randn(count, 6, 8))
    assert outcome(lastbit.check(opaque(right), reference, inputs, grad=True)) == ("sound", "formula")
    assert outcome(lastbit.check(opaque(wrong), reference, inputs, grad=True)) == ("wrong", "formula")


@pytest.mark.parametrize("name", CASES)
def test_as_the_kernel(name):
    kernel, right, wrong, count = CASES[name]
    inputs = tuple(torch.randn(count, 6, 8))
    assert lastbit.check(kernel, right, inputs).verdict == "sound"
    assert lastbit.check(opaque(kernel), wrong, inputs).verdict == "wrong"


def test_the_gradient_of_a_kernel_with_cond():
    assert lastbit.check(by_sign, by_sign, (torch.randn(6, 8),), grad=True).verdict == "sound"


def test_one_formula_serves_both_values_of_the_predicate():
    x = torch.rand(6, 8)
    for values in (x, -x):
        assert outcome(lastbit.check(by_sign_in_python, by_sign, (values,))) == ("sound", "formula")
    assert lastbit.check(torch.sin, by_sign, (-x.abs(),)).verdict == "wrong"


def test_the_other_branch_puts_no_nan_into_gradients():
    def reference(x, w):
        return torch.cond(x.min() > 0, lambda x: x.sqrt() * w.sqrt(), lambda x: x * w, (x,))

    def kernel(x, w):
        return x.sqrt() * w.sqrt() if x.min() > 0 else x * w

    assert outcome(lastbit.check(kernel, reference, tuple(torch.randn(2, 6, 8)), grad=True)) == ("sound", "formula")


def test_an_integer_predicate_picks_its_branch():
    def reference(x, flag):
        return torch.cond(flag > 0, lambda x: x[:2].exp(), lambda x: x.exp(), (x,))

    inputs = (torch.randn(6, 8), torch.tensor(1))
    assert outcome(lastbit.check(lambda x, flag: x[:2].exp(), reference, inputs)) == ("sound", "formula")


def test_an_exported_program():
    class Model(torch.nn.Module):
        def forward(self, x):
            return by_sign(x)

    inputs = (torch.randn(6, 8),)
    exported = torch.export.export(Model(), inputs).module()
    assert outcome(lastbit.check(by_sign_in_python, exported, inputs)) == ("sound", "formula")


@pytest.mark.parametrize("length", [1, 2, 7, 8])
def test_the_pointwise_scan_that_pytorch_has_for_gpus(length):
    x = torch.randn(length, 3)

    def scanned():
        return torch.ops.higher_order.associative_scan(lambda a, b: [a + b], [x], ())

    assert record(scanned, [x]).outputs[0].shape == x.shape
    with Unrolling():
        torch.testing.assert_close(scanned(), [x.cumsum(0)])


def other_shapes(x):
    return torch.cond(x.abs().sum() > 0, lambda x: x[:2].exp(), lambda x: x.exp(), (x,))[:2]


def until_small(x):
    return while_loop(lambda y: y.abs().max() > 1, lambda y: (y / 2,), (x,))[0]


def with_wider_result(x):
    return out_dtype(torch.ops.aten.mul.Scalar, torch.float64, x, 3.0)


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [
        (other_shapes, "the branches of torch.cond give different shapes"),
        (until_small, "reads a value that depends on a float input"),
        (with_wider_result, "the higher-order operator out_dtype has no formula"),
    ],
)
def test_what_has_no_formula_is_sampled(function, obstacle):
    result = lastbit.check(function, function, (torch.randn(6, 8),))
    assert outcome(result) == ("sound", "sampled")
    assert obstacle in str(result)


class Gated(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("name", ["cond", "map"])
def test_locate_and_hunt(name):
    reference, right, wrong, _ = CASES[name]
    inputs, layer = (torch.randn(6, 8),), torch.nn.Linear(8, 8)
    original, port, broken = (torch.nn.Sequential(layer, Gated(function)) for function in (reference, right, wrong))
    assert lastbit.locate(port, original, inputs).passed
    assert not lastbit.locate(broken, original, inputs).passed
    assert lastbit.hunt(lambda x: right(x) if len(x) % 2 == 0 else wrong(x), reference, inputs).verdict == "wrong"
