"""Weights that a function reaches without being a module itself."""

import copy
import functools
import types

import pytest
import torch
import torch.nn.functional as F
from call_support import verdict, with_backward
from opacity import opaque
from torch import nn

import lastbit

doubled_for_w = with_backward(torch.mul, lambda g, x, w: (g * w, 2 * (g * x).sum(0)))
none_for_w = with_backward(torch.mul, lambda g, x, w: (g * w, None))


class Scale(nn.Module):
    def __init__(self, multiply=torch.mul):
        super().__init__()
        self.multiply, self.weight = multiply, nn.Parameter(torch.linspace(1, 2, 16))

    def forward(self, x):
        return self.multiply(x, self.weight)

    def encode(self, x):
        return self(x)


class Holder:
    def __init__(self, module):
        self.parts = {"scale": (module,)}

    def __call__(self, x):
        return self.parts["scale"][0](x)


def as_global(module):
    return types.FunctionType((lambda x: layer(x)).__code__, {"layer": module})  # noqa: F821


def through_helper(module):
    def helper(x):
        return module(x)

    return lambda x: helper(x)


WRAPPERS = {
    "forward": lambda m: m.forward,
    "method": lambda m: m.encode,
    "closure": lambda m: lambda x: m(x),
    "default": lambda m: lambda x, m=m: m(x),
    "helper": through_helper,
    "global": as_global,
    "partial": lambda m: functools.partial(lambda m, x: m(x), m),
    "object": Holder,
    "itself": lambda m: m,
}


def failing(result):
    return {name for name, own in result.outputs.items() if own != "sound"}


def omitted(result):
    return [line for line in result.skipped if line.startswith("gradient")]


@pytest.fixture
def x():
    return (torch.randn(8, 16),)


@pytest.mark.parametrize("theirs", ["closure", "itself", None])
@pytest.mark.parametrize("ours", WRAPPERS)
def test_a_wrapped_module_is_judged_like_one_that_is_passed(ours, theirs, x):
    wrap, reference = WRAPPERS[ours], WRAPPERS[theirs or ours](Scale())
    result = lastbit.check(wrap(Scale(opaque(torch.mul))), reference, x, grad=True)
    assert (result.verdict, result.basis, omitted(result)) == ("sound", "formula", [])
    for fault in (opaque(doubled_for_w), none_for_w, lambda x, w: x * w.detach()):
        assert failing(lastbit.check(wrap(Scale(fault)), reference, x, grad=True)) == {
            "grad_weight",
            "grad_weight_ones",
        }


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)])
def test_a_compiled_wrapper_on_either_side(wrap, x):
    def compiled(multiply):
        return torch.compile(wrap(Scale(multiply)), backend="aot_eager")

    def doubled(x, w):
        return x * (2 * w - w.detach())

    torch.compiler.reset()
    assert failing(lastbit.check(compiled(torch.mul), Scale().forward, x, grad=True)) == set()
    assert "grad_weight" in failing(lastbit.check(compiled(doubled), Scale(), x, grad=True))
    assert "grad_weight" in failing(lastbit.check(Scale(doubled), compiled(torch.mul), x, grad=True))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Parameter(torch.randn(16)),
        lambda: torch.randn(16, requires_grad=True),
        lambda: torch.randn(16, requires_grad=True).exp(),
    ],
)
def test_a_bare_tensor_that_both_sides_capture(make, x):
    w = make()
    history = w.grad_fn
    assert failing(lastbit.check(lambda x: doubled_for_w(x, w), lambda x: x * w, x, grad=True)) == {
        "grad_w",
        "grad_w_ones",
    }
    result = lastbit.check(lambda x: opaque(torch.mul)(x, w), lambda x: x * w, x, grad="w")
    assert result.outputs == {"output": "sound", "grad_w": "sound", "grad_w_ones": "sound"}
    assert (w.dtype, w.requires_grad, w.grad_fn) == (torch.float32, True, history)


def test_a_module_among_the_arguments(x):
    result = lastbit.check(lambda x, m: doubled_for_w(x, m.weight), lambda x, m: m(x), (*x, Scale()), grad=True)
    assert failing(result) == {"grad_weight", "grad_weight_ones"}


def test_a_kernel_that_reaches_both_modules_is_paired_with_the_one_that_it_uses(x):
    modules = [Scale(), Scale(doubled_for_w)]
    result = lastbit.check(lambda x: modules[1](x), lambda x: modules[0](x), x, grad=True, reruns=False)
    assert failing(result) == {"grad_weight"}


def test_equal_weights_are_told_apart_by_their_gradients(x):
    a, b, first, second = (nn.LayerNorm(16) for _ in range(4))
    result = lastbit.check(lambda x: a(b(x).sin()), lambda x: second(first(x).sin()), x, grad=True)
    assert (result.verdict, omitted(result)) == ("sound", [])
    assert {"grad_first.weight", "grad_second.bias"} <= result.outputs.keys()


def test_unrelated_and_unused_weights_do_not_count(x):
    parts = {
        "used": nn.ModuleList([Scale(), nn.Linear(3, 3)]),
        "lazy": nn.LazyLinear(3),
        "meta": nn.BatchNorm1d(3, device="meta"),
        "sparse": nn.Parameter(torch.eye(3).to_sparse()),
        # Reading this would take a terabyte.
        "huge": nn.ParameterList([nn.Parameter(torch.zeros(1).expand(1 << 38))]),
    }

    def function(x):
        return parts["used"][0](x)

    result = lastbit.check(function, function, x, grad=True)
    assert [name for name in result.outputs if not name.endswith("ones")] == ["output", "grad_x", "grad_0.weight"]
    assert (result.verdict, omitted(result)) == ("sound", [])


def test_a_packed_copy_is_not_judged_and_many_take_one_line(x):
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(5)))
    packed = torch.stack([layer.weight.T for layer in model]) * torch.ones((), requires_grad=True)
    for reference in (model, model.forward):
        result = lastbit.check(lambda x: functools.reduce(torch.mm, packed, x), reference, x, grad=True)
        assert (result.verdict, list(result.outputs)) == ("sound", ["output", "grad_input", "grad_input_ones"])
        assert omitted(result) == [
            "gradient of 0.weight, 1.weight, 2.weight and 2 more: the kernel has no parameter equal to it"
        ]


def test_a_module_that_keeps_a_packed_copy_beside_its_weight_is_no_alarm(x):
    ours, theirs = Scale(), Scale()
    ours.packed = ours.weight.detach().reshape(4, 4).clone()
    ours.forward = lambda x: x * ours.packed.flatten()
    result = lastbit.check(lambda x: ours(x), lambda x: theirs(x), x, grad=True)
    assert (result.verdict, len(omitted(result))) == ("sound", 1)


@pytest.mark.parametrize("shared", [False, True])
def test_a_weight_that_is_hidden_from_autograd_is_not_judged(shared, x):
    theirs = nn.Linear(16, 4)
    ours = theirs if shared else copy.deepcopy(theirs)
    result = lastbit.check(opaque(lambda x: ours(x)), lambda x: theirs(x), x, grad=True)
    assert (result.verdict, list(result.outputs)) == ("sound", ["output", "grad_x", "grad_x_ones"])
    assert "not judged: gradient of weight, bias: the kernel gives its own parameter no gradient" in str(result)


def test_a_narrower_copy_is_paired_without_check_dtype(x):
    theirs = nn.Linear(16, 4)
    ours = copy.deepcopy(theirs).bfloat16()
    result = lastbit.check(lambda x: ours(x.to(ours.bias.dtype)), theirs.forward, x, grad=True, check_dtype=False)
    assert (result.passed, "grad_weight" in result.outputs) == (True, True), result


def test_a_reference_without_a_formula_runs_with_wider_weights(x):
    layer = nn.Linear(16, 4)

    def function(x):
        return layer(x) * (x.max().item() < 1e30)

    result = lastbit.check(function, function, x, grad=True)
    assert (result.verdict, result.basis, "grad_bias" in result.outputs) == ("sound", "sampled", True)


def test_gradients_and_weights_stay_as_they_were():
    theirs = nn.Embedding(9, 16, max_norm=1.0)
    ours = copy.deepcopy(theirs)
    ours.weight.grad = gradient = torch.ones(9, 16)
    values, address = theirs.weight.detach().clone(), ours.weight.data_ptr()

    def kernel(ids):
        ours(ids).sum().backward()
        return ours(ids)

    assert lastbit.check(kernel, lambda ids: theirs(ids), (torch.tensor([1, 4]),), grad=True).passed
    assert (ours.weight.grad is gradient, theirs.weight.grad, ours.weight.data_ptr()) == (True, None, address)
    assert gradient.eq(1).all()
    assert all(torch.equal(module.weight, values) for module in (ours, theirs))
    assert not ours._forward_pre_hooks


def test_a_frozen_weight_counts_only_by_name(x):
    layer = nn.Linear(16, 4).requires_grad_(False)

    def kernel(x):
        return F.linear(x, 2 * layer.weight - layer.weight.detach(), layer.bias)

    assert verdict(kernel, lambda x: layer(x), x, grad=True) == "sound"
    assert verdict(kernel, lambda x: layer(x), x, grad="layer.weight") == "wrong"
    assert not layer.weight.requires_grad
