"""Which gradients are judged, and in which mode a kernel runs."""

import pytest
import torch
import torch.nn.functional as F
from call_support import verdict, with_backward

import lastbit

wrong_for_b = with_backward(torch.mul, lambda upstream, a, b: (upstream * b, upstream))


def product(a, b):
    return a * b


@pytest.fixture
def pair():
    return torch.randn(60), torch.randn(60)


def test_grad_takes_names(pair):
    result = lastbit.check(wrong_for_b, product, pair, grad=("a",))
    assert result.outputs == {"output": "sound", "grad_a": "sound", "grad_a_ones": "sound"}
    assert verdict(wrong_for_b, product, pair, grad="b") == "wrong"
    with pytest.raises(ValueError, match="grad names 'c', but the tensors are a, b"):
        lastbit.check(wrong_for_b, product, pair, grad="c")


def test_names_reach_into_containers_modules_and_built_in_operators():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
    outputs = lastbit.check(model, model, (torch.randn(3, 4),), grad=("1", "0.bias"), hold="0.weight").outputs
    assert [name for name in outputs if not name.endswith("ones")] == [
        "output",
        "grad_0.bias",
        "grad_1.weight",
        "grad_1.bias",
    ]

    def nested(batch):
        return batch["x"][0] * batch["x"][1]

    outputs = lastbit.check(nested, nested, ({"x": list(torch.randn(2, 9))},), grad="batch.x[1]").outputs
    assert list(outputs) == ["output", "grad_batch_x_1", "grad_batch_x_1_ones"]
    inputs = (torch.randn(2, 4, 5), 2, torch.randn(4), torch.randn(4))
    outputs = lastbit.check(F.group_norm, "group_norm", inputs, grad="bias").outputs
    assert list(outputs) == ["output", "grad_bias", "grad_bias_ones"]


def test_hold_keeps_a_nested_argument():
    tables, seen = {"cos": torch.rand(64).half()}, []

    def kernel(x, tables):
        seen.append(tables["cos"].half())
        return x * x.sigmoid() * tables["cos"]

    assert lastbit.check(
        kernel, lambda x, tables: F.silu(x) * tables["cos"], (torch.randn(64).half(), tables), hold="tables"
    )
    assert len(seen) > 1
    assert all(torch.equal(values, tables["cos"]) for values in seen)


def test_a_missing_gradient_is_skipped_only_if_nobody_asked_for_it(pair):
    def kernel(a, b):
        return a * b.detach()

    result = lastbit.check(kernel, product, pair, grad=True)
    assert (result.verdict, list(result.outputs)) == ("sound", ["output", "grad_a", "grad_a_ones"])
    assert any(line.startswith("gradient of b: the kernel gives none") for line in result.skipped)
    assert verdict(kernel, product, pair, grad=("a", "b")) == "wrong"
    assert verdict(kernel, product, (pair[0], pair[1].requires_grad_()), grad=True) == "wrong"


def test_an_input_that_the_reference_cannot_differentiate_is_listed():
    def loss(logits, labels, weight):
        return F.cross_entropy(logits, labels, weight)

    result = lastbit.check(loss, loss, (torch.randn(9, 5), torch.randint(5, (9,)), torch.rand(5)), grad=True)
    assert (result.passed, result.basis, "grad_logits" in result.outputs) == (True, "formula", True)
    assert any(line.startswith("gradient of weight: the reference cannot differentiate it") for line in result.skipped)


def test_a_forgotten_stop_of_the_gradient_is_wrong(pair):
    assert verdict(product, lambda a, b: a * b.detach(), pair, grad=True) == "wrong"


@pytest.mark.parametrize(
    ("kernel", "reference", "x"),
    [
        (torch.argmax, torch.argmax, torch.randn(5)),
        (torch.neg, torch.neg, torch.arange(5)),
        (lambda x: x.detach().sin(), torch.sin, torch.randn(5)),
    ],
)
def test_having_nothing_to_differentiate_is_an_error(kernel, reference, x):
    with pytest.raises(ValueError, match="nothing to differentiate"):
        lastbit.check(kernel, reference, (x,), grad=True)


def test_gradients_flow_from_an_argument_that_is_all_the_result(pair):
    def reference(residual, x):
        residual.mul_(x.sin())

    assert lastbit.check(reference, reference, pair, grad=True).basis == "formula"
    outputs = lastbit.check(
        lambda residual, x: reference(residual, x + x.detach() - x), reference, pair, grad=True
    ).outputs
    assert outputs["grad_x"] == "wrong"


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_the_callers_mode_changes_no_verdict(mode):
    with mode():
        pair, layer = (torch.randn(60), torch.randn(60)), torch.nn.Linear(60, 3)
        assert verdict(wrong_for_b, product, pair, grad=True) == "wrong"
        result = lastbit.check(layer, layer, (pair[0],), grad=True)
        assert (result.passed, result.basis, "grad_weight" in result.outputs) == (True, "formula", True)
        assert not torch.is_grad_enabled()


def test_a_kernel_runs_without_autograd_unless_it_needs_it():
    modes = set()

    def kernel(x):
        modes.add(torch.is_grad_enabled())
        return x.cos()

    def by_autograd(x):
        return torch.autograd.grad(x.requires_grad_().sin().sum(), x)[0]

    assert lastbit.check(kernel, by_autograd, (torch.randn(9),))
    assert modes == {False}
    assert lastbit.check(by_autograd, torch.cos, (torch.randn(9),))


@pytest.mark.parametrize("grad", [False, True])
def test_without_reruns_the_kernel_is_called_once(pair, grad):
    calls = []

    def kernel(a, b):
        calls.append(a)
        return wrong_for_b(a, b)

    assert verdict(kernel, product, (pair[0][::2], pair[1][::2]), grad=grad, reruns=False) == (
        "wrong" if grad else "sound"
    )
    assert len(calls) == 1
