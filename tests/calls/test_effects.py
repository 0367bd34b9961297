"""What a call does to its arguments, and memory that it never writes."""

import importlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from call_support import kinds, verdict, with_backward

import lastbit


def moving_average(average, square, x):
    average.lerp_(x, 0.1)
    square.mul_(0.99).addcmul_(x, x, value=0.01)


def state():
    return torch.randn(500), torch.rand(500), torch.randn(500)


def test_each_argument_that_the_reference_changes_is_an_output():
    inputs = state()
    copies = [x.clone() for x in inputs]
    result = lastbit.check(lambda average, square, x: average.lerp_(x, 0.1), moving_average, inputs)
    assert (result.basis, result.outputs) == ("formula", {"average": "sound", "square": "wrong"})
    assert verdict(moving_average, moving_average, inputs) == "sound"
    assert all(map(torch.equal, inputs, copies))


def test_returning_the_right_values_does_not_replace_writing_them():
    result = lastbit.check(lambda x: x * 3, lambda x: x.mul_(3), (torch.randn(99),))
    assert result.outputs == {"output": "sound", "x": "wrong"}


def test_a_kernel_need_not_return_the_buffer_that_the_reference_returns():
    def kernel(x, out):
        out.copy_(x.exp())

    assert verdict(kernel, lambda x, out: torch.exp(x, out=out), (torch.randn(99), torch.empty(99))) == "sound"


def test_a_reference_without_a_result_or_an_effect_is_an_error():
    with pytest.raises(ValueError, match="nothing to judge"):
        lastbit.check(lambda x: None, lambda x: None, (torch.randn(3),))


def test_effects_are_found_without_a_formula():
    def reference(x, out):
        out.copy_(torch.matrix_exp(x))

    x = torch.randn(4, 3, 3)
    inputs = (x, torch.matrix_exp(x))
    result = lastbit.check(reference, reference, inputs)
    assert (result.passed, result.basis) == (True, "sampled")
    assert verdict(lambda x, out: reference(x[1:], out[1:]), reference, inputs) == "wrong"


def test_effects_are_found_in_numpy():
    def reference(x, out):
        np.multiply(x, x, out=out)

    inputs = (np.linspace(1, 2, 50, dtype=np.float32), np.zeros(50, np.float32))
    assert lastbit.check(reference, reference, inputs)
    assert verdict(lambda x, out: np.add(out, x * x, out=out), reference, inputs) == "wrong"


def test_running_statistics_that_are_arguments_are_judged():
    def norm(momentum):
        return lambda x, mean, variance: F.batch_norm(x, mean, variance, training=True, momentum=momentum)

    inputs = (torch.randn(16, 6, 5), torch.randn(6), torch.rand(6))
    result = lastbit.check(norm(0.1), norm(0.1), inputs, grad="x")
    assert (result.passed, result.basis) == (True, "formula")
    outputs = lastbit.check(norm(0.9), norm(0.1), inputs).outputs
    assert outputs == {"output": "sound", "mean": "wrong", "variance": "wrong"}


def test_a_tensor_that_the_reference_puts_into_a_dict_is_an_output():
    def step(decay):
        def update(state, x):
            state["total"] = decay * state["total"] + x

        return update

    inputs = ({"total": torch.randn(40)}, torch.randn(40))
    assert lastbit.check(step(0.5), step(0.5), inputs).outputs == {"state_total": "sound"}
    assert verdict(step(0.6), step(0.5), inputs) == "wrong"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32, torch.bool], ids=str)
def test_a_buffer_that_already_holds_the_result_is_poisoned(dtype):
    def reference(x, out):
        out.copy_(x.flip(0))

    x = (4 * torch.randn(8, 9)).to(dtype)
    inputs = (x, x.flip(0))
    assert verdict(reference, reference, inputs, reruns=False) == "sound"
    assert verdict(lambda x, out: reference(x[:, 1:], out[:, 1:]), reference, inputs, reruns=False) == "wrong"


def test_hold_keeps_a_buffer_that_a_kernel_needs_cleared():
    def reference(x, out):
        out.copy_(x * 2)

    inputs = (torch.randn(64), torch.zeros(64))
    assert verdict(lambda x, out: out.add_(x, alpha=2), reference, inputs) == "wrong"
    assert verdict(lambda x, out: out.add_(x, alpha=2), reference, inputs, hold="out") == "sound"


def test_only_the_written_part_of_a_cache_is_poisoned_and_with_finite_values():
    def store(cache, new, slots):
        cache[slots] = new

    def blend(cache, new, slots):
        chosen = F.one_hot(slots, len(cache)).to(cache.dtype)
        cache.copy_(cache * (1 - chosen.sum(0))[:, None] + chosen.T @ new)

    inputs = (torch.zeros(12, 8), torch.randn(3, 8), torch.tensor([7, 0, 4]))
    assert verdict(blend, store, inputs) == "sound"
    assert verdict(lambda cache, new, slots: cache.index_add_(0, slots, new), store, inputs, reruns=False) == "wrong"


def test_a_buffer_that_the_reference_reads_is_not_poisoned():
    def highest(best, x):
        torch.fmax(best, x, out=best)

    inputs = (torch.zeros(30), 1 + torch.rand(30))
    assert verdict(lambda best, x: torch.maximum(best, x, out=best), highest, inputs) == "sound"


@torch.library.custom_op("lastbit_tests::all_but_the_last_row", mutates_args=())
def all_but_the_last_row(x: torch.Tensor) -> torch.Tensor:
    y = x.new_empty(x.shape)
    y[:-1] = 0
    return y


def test_memory_from_empty_is_poisoned_even_inside_a_custom_operator():
    x, seen = torch.randn(2048, 64), []

    def spy(x):
        seen.extend([torch.empty(9), torch.empty_like(x), torch.empty_strided((2, 3), (1, 2)), torch.Tensor(4)])
        return x * 0

    lastbit.check(spy, lambda x: x * 0, (x,), reruns=False)
    assert [bool(tensor.isnan().all()) for tensor in seen] == [True] * 4
    assert verdict(all_but_the_last_row, lambda x: x * 0, (x,), reruns=False) == "wrong"
    assert not torch.empty(1 << 24).isnan().all()


def test_memory_from_empty_is_poisoned_in_the_backward_pass():
    def backward(upstream, x):
        gradient = torch.empty_like(x)
        gradient[:, :5] = upstream
        return gradient

    result = lastbit.check(
        with_backward(lambda x: x[:, :5].clone(), backward), lambda x: x[:, :5], (torch.randn(4096, 16),), grad=True
    )
    assert (result.outputs["output"], result.outputs["grad_x"]) == ("sound", "wrong")


def test_changing_an_input_is_a_finding_that_only_strict_fails():
    def scratch(x, weight):
        return x.exp_() * weight

    inputs = (torch.randn(70), torch.randn(70))
    lenient, strict = (lastbit.check(scratch, lambda x, weight: x.exp() * weight, inputs, strict=s) for s in (0, 1))
    assert [(finding.kind, finding.output) for finding in lenient.findings] == [("changes_input", "x")]
    assert (lenient.verdict, lenient.passed, strict.verdict, strict.passed) == ("sound", True, "sound", False)
    assert "70 of the 70 elements" in str(strict)


def test_a_write_between_the_rows_of_a_slice_is_a_finding():
    def too_wide(x):
        x.as_strided((3, 8), x.stride()).mul_(2)
        x[3].mul_(2)

    def reference(x):
        x.mul_(2)

    result = lastbit.check(too_wide, reference, (torch.randn(4, 8)[:, :6],))
    assert (result.verdict, kinds(result)) == ("sound", ["changes_input"])
    assert "6 elements of the memory around" in str(result)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like])
def test_what_the_reference_never_writes_is_not_judged(allocate, grad):
    def padded(allocate, lost=0):
        def run(x, count):
            y, ids = allocate(x), allocate(x, dtype=torch.int64)
            y[: count - lost], ids[:count] = x[: count - lost].exp(), 3
            return y, ids

        return run

    reference, inputs = padded(torch.empty_like), (torch.randn(6, 8), torch.tensor(4))
    result = lastbit.check(padded(allocate), reference, inputs, grad=grad)
    assert result.verdict == "sound"
    assert "16 elements of output_0: the reference never writes them" in result.skipped
    assert verdict(padded(allocate, lost=1), reference, inputs, grad=grad) == "wrong"
    with pytest.raises(ValueError, match="memory that it never writes"):
        lastbit.check(allocate, torch.empty_like, inputs[:1])


@pytest.mark.parametrize("name", ["adam", "rmsprop", "adamax"])
def test_an_optimizer_step_on_lists_gets_a_formula(name):
    step = getattr(importlib.import_module(f"torch.optim.{name}"), name)
    betas = {"beta1": 0.9, "beta2": 0.99}
    own = {
        "adam": {**betas, "amsgrad": True},
        "adamax": betas,
        "rmsprop": {"alpha": 0.9, "momentum": 0.5, "centered": False},
    }[name]

    def stepping(foreach, lr=0.1):
        common = {"lr": lr, "eps": 1e-8, "weight_decay": 0.1, "maximize": True}
        return lambda *lists: step(*lists, foreach=foreach, **common, **own)

    lists = [[torch.rand(9), torch.rand(2, 3)] for _ in range(4 if name == "adamax" else 5)]
    inputs = (*lists, [torch.tensor(3.0), torch.tensor(5.0)])
    result = lastbit.check(stepping(False), stepping(True), inputs)
    assert (result.verdict, result.basis) == ("sound", "formula"), result
    assert verdict(stepping(False, lr=0.101), stepping(True), inputs) == "wrong"
