"""The path that tensors on an accelerator take. `test_devices.py` runs these in a process of their own."""

import copy

import pytest
import torch
import torch.nn.functional as F
import toy_device as toy
from call_support import kinds, verdict, with_backward

import lastbit


@pytest.fixture(autouse=True)
def _autograd_on_this_thread():
    # PyTorch gives a device that is written in Python no thread.
    with torch.autograd.set_multithreading_enabled(False):
        yield


def on_toy(*shape, dtype=torch.float32, device="toy"):
    return torch.randn(shape).to(dtype).to(device)


def test_the_device_has_no_float64_and_packs_what_it_copies():
    x = on_toy(4, 8)
    assert (x.device.type, x[:, :3].stride(), x[:, :3].cpu().stride()) == ("toy", (8, 1), (3, 1))
    with pytest.raises(TypeError, match="no float64"):
        x.double()


def test_a_large_input_arrives_whole_in_pieces():
    x = on_toy(4200, 4100)
    toy.STATE.operators.clear()
    assert verdict(lambda x: -x, torch.neg, (x,), reruns=False) == "sound"
    assert toy.STATE.operators.count(torch.ops.aten.copy_.default) == 2


@pytest.mark.parametrize("grad", [False, True])
def test_every_run_has_the_callers_device_strides_offset_and_aliases(grad):
    x, seen = on_toy(9, 96, dtype=torch.bfloat16)[1:, 32:64], []

    def kernel(a, b):
        seen.append((a.device.type, a.stride(), a.storage_offset(), a.host.data_ptr() == b.host.data_ptr()))
        return a * a.sigmoid() * b

    result = lastbit.check(kernel, lambda a, b: F.silu(a) * b, (x, x), grad=grad)
    assert (result.passed, result.basis) == (True, "formula"), result
    assert len(seen) > 2
    assert set(seen) == {("toy", (96, 1), 128, True)}


def test_faults_are_found_on_the_device():
    x = on_toy(8, 40)[:, :16]

    def unwritten(x):
        out = torch.empty(x.shape, device=x.device)
        out[1:] = x[1:] * 0
        return out

    assert kinds(lastbit.check(lambda x: x.as_strided(x.shape, (16, 1)).exp(), torch.exp, (x,)))[0] == "strides"
    assert kinds(lastbit.check(torch.exp_, torch.exp, (x,))) == ["changes_input"]
    assert verdict(unwritten, lambda x: x * 0, (x,)) == "wrong"
    assert verdict(with_backward(torch.sin, lambda g, x: g), torch.sin, (x,), grad=True) == "wrong"
    assert verdict(lambda x, out: out.add_(x), lambda x, out: out.copy_(x), (x, x * 0)) == "wrong"


def test_a_truth_that_needs_float64_is_computed_on_the_cpu():
    def reference(x):
        return x / x.abs().max().item()

    result = lastbit.check(lambda x: x / x.abs().max(), reference, (on_toy(200),))
    assert (result.passed, result.basis) == (True, "sampled")


def test_a_reference_that_only_runs_on_the_device_still_gets_a_formula():
    weight = on_toy(16, 8)
    result = lastbit.check(lambda x: x @ weight, lambda x: x @ weight, (on_toy(4, 16),))
    assert (result.passed, result.basis) == (True, "formula"), result
    assert verdict(lambda x: x @ weight.flip(0), lambda x: x @ weight, (on_toy(4, 16),)) == "wrong"


def test_weights_stay_on_their_device_beside_lengths_on_the_cpu():
    class Pooled(torch.nn.Linear):
        def forward(self, x, lengths):
            assert lengths.is_cpu
            return torch.stack([super(Pooled, self).forward(part).mean(0) for part in x.split(lengths.tolist())])

    model = Pooled(8, 4)
    result = lastbit.check(copy.deepcopy(model).to("toy"), model, (on_toy(9, 8), torch.tensor([4, 5])), grad=True)
    assert (result.passed, result.basis, "grad_weight" in result.outputs) == (True, "formula", True), result


def test_the_tensors_device_is_current_and_its_work_is_waited_for():
    current = set()

    def on_a_side_stream(x):
        current.add(toy.STATE.current)
        out = torch.zeros_like(x)
        toy.STATE.pending.append(lambda: out.copy_(x.exp()))
        return out

    assert verdict(on_a_side_stream, torch.exp, (on_toy(50, device="toy:1"),)) == "sound"
    assert (current, toy.STATE.current) == ({1}, 0)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell])
def test_fused_cells_have_the_formula_of_the_plain_ones(kind, bias):
    cell = kind(6, 5, bias)
    there = copy.deepcopy(cell).to("toy")

    def twice(cell, x):
        return cell(x, cell(x))

    toy.STATE.operators.clear()
    result = lastbit.check(lambda x: twice(cell, x.cpu()), lambda x: twice(there, x), (on_toy(4, 6),), grad=True)
    assert any("_thnn_fused" in str(op) for op in toy.STATE.operators)
    assert (result.verdict, result.basis) == ("sound", "formula"), result


def on_the_device_only(function):
    def reference(*inputs):
        assert not inputs[0].is_cpu
        return function(*inputs)

    return reference


def test_miopens_batch_norm_has_a_formula():
    def fused(x, weight, bias):
        return torch.miopen_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)[0]

    def plain(x, weight, bias):
        return F.batch_norm(x.cpu(), None, None, weight.cpu(), bias.cpu(), True)

    result = lastbit.check(plain, on_the_device_only(fused), (on_toy(8, 3, 5), on_toy(3), on_toy(3)), grad=True)
    assert (result.verdict, result.basis) == ("sound", "formula"), result


@pytest.mark.parametrize("name", ["efficient_attention", "fused_attention_overrideable"])
def test_fused_attention_has_a_formula_for_its_logsumexp_and_its_bias_gradient(name):
    def fused(q, k, v, bias):
        op = getattr(torch.ops.aten, f"_scaled_dot_product_{name}")
        output, logsumexp, *_ = op(q, k, v, bias, *([True] if name == "efficient_attention" else []))
        return output, logsumexp[..., :7].detach()

    def plain(q, k, v, bias):
        scores = q.cpu() @ k.cpu().mT / 8**0.5 + bias.cpu()
        return scores.softmax(-1) @ v.cpu(), scores.logsumexp(-1).detach()

    inputs = (on_toy(2, 2, 7, 8), on_toy(2, 2, 9, 8), on_toy(2, 2, 9, 8), on_toy(2, 2, 7, 9))
    result = lastbit.check(plain, on_the_device_only(fused), inputs, grad=True)
    assert (result.passed, result.basis, "grad_input_3" in result.outputs) == (True, "formula", True), result


def test_a_model_on_the_device_is_located_and_watched():
    original, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8)), torch.randn(16, 8)
    port = copy.deepcopy(original).to("toy")
    assert (where := lastbit.locate(port, original, x, grad=True)).passed, where
    with lastbit.watch(port) as watched:
        port(x.to("toy")).square().sum().backward()
    assert watched.passed, watched
    port[1].approximate = "tanh"
    assert [fault.path for fault in lastbit.locate(port, original, x).faults] == ["1"]
