"""The path that tensors on an accelerator take. `test_devices.py` runs these in a process of their own."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import toy_device as toy
from call_support import kinds, verdict, with_backward
from torch.nn.attention.bias import causal_lower_right
from toy_operators import ASSERTED, RMS_NORM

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


def test_a_heavy_truth_is_computed_on_the_device_in_float32():
    a, b = on_toy(1024, 2048, dtype=torch.float16), on_toy(2048, 1024, dtype=torch.float16)

    def product(a, b):
        return (a.float() @ b.float()).to(a.dtype)

    for kernel, expected in ((product, "sound"), (lambda a, b: product(a[:, 1:], b[1:]), "wrong")):
        toy.STATE.operators.clear()
        result = lastbit.check(kernel, torch.matmul, (a, b))
        assert (result.verdict, "device" in result.steps) == (expected, True), result.skipped
        assert torch.ops.aten.bmm.default in toy.STATE.operators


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


def cross_entropy(p, target):
    return F.binary_cross_entropy(p, target, reduction="none")


@pytest.mark.parametrize("judge", [lastbit.check, functools.partial(lastbit.hunt, tries=40)], ids=["check", "hunt"])
@pytest.mark.parametrize("reference", [cross_entropy, on_the_device_only(cross_entropy)], ids=["cpu", "device"])
def test_the_device_gets_no_values_that_it_asserts_on(judge, reference):
    ASSERTED.clear()
    result = judge(cross_entropy, reference, tuple(torch.rand(2, 16, 32).to("toy")))
    assert (ASSERTED, result.passed) == ([], True), result


def test_the_callers_own_values_are_refused_before_the_device_asserts():
    ASSERTED.clear()
    with pytest.raises(ValueError, match="binary_cross_entropy takes only 0 to 1"):
        lastbit.check(cross_entropy, cross_entropy, (on_toy(50), on_toy(50)))
    assert not ASSERTED


def test_a_hunted_call_that_the_cpu_refuses_is_not_tried_on_the_device():
    places = set()

    def reference(x):
        places.add(x.device.type)
        if x.abs().max() > 10:
            raise RuntimeError("the values are too large")
        return x.sin()

    found = lastbit.hunt(torch.sin, reference, (on_toy(4, 32),), tries=20, vary="values")
    assert (found.passed, "without one right answer" in str(found), places) == (True, True, {"cpu"}), found


@pytest.mark.parametrize("rows", [1100, 4200])
def test_a_large_reference_that_captures_a_tensor_on_the_device(rows):
    weight, x = on_toy(256), on_toy(rows, 256)
    results = [
        lastbit.check(lambda x, n=n: x * weight * n, lambda x: x * weight, (x,), reruns=False) for n in (1, 1.05)
    ]
    assert [(own.verdict, own.basis) for own in results] == [("sound", "formula"), ("wrong", "formula")], results


def test_a_large_reference_whose_operator_only_the_device_has():
    def fused(x, weight, bias):
        return torch.miopen_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)[0]

    inputs = (on_toy(64, 8, 600), on_toy(8), on_toy(8))
    results = [lastbit.check(lambda *x, n=n: fused(*x) * n, fused, inputs, reruns=False) for n in (1, 1.05)]
    assert [(own.passed, own.verdict == "wrong", own.basis) for own in results] == [
        (True, False, "formula"),
        (False, True, "formula"),
    ], results


@pytest.mark.parametrize(("queries", "keys"), [(5, 9), (9, 5)])
def test_flash_attentions_causal_mask_ends_at_the_last_key(queries, keys):
    def fused(q, k, v):
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0]

    mask = causal_lower_right(queries, keys)._materialize()

    def plain(q, k, v):
        return F.scaled_dot_product_attention(q.cpu(), k.cpu(), v.cpu(), mask)

    inputs = (on_toy(2, 2, queries, 8), on_toy(2, 2, keys, 8), on_toy(2, 2, keys, 8))
    result = lastbit.check(plain, fused, inputs, grad=True)
    assert (result.passed, result.basis) == (True, "formula"), result


@pytest.mark.parametrize(
    ("version", "blocks", "sizes"),
    [
        *((version, blocks, (256, 384, 256)) for version in (1, 2) for blocks in ((1, 1), (1, 128), (128, 1))),
        # The second factor has as many scales as columns.
        (1, (1, 128), (16, 16384, 128)),
        (2, (1, 128), (16, 16384, 128)),
    ],
)
def test_products_with_scales_for_blocks_of_128(version, blocks, sizes):
    rows, terms, columns = sizes
    a, b = (on_toy(size, terms, dtype=torch.float8_e4m3fn) for size in (rows, columns))
    scales = [
        (torch.rand(len(x) // block, terms // 128) + 0.5).to("toy") for x, block in zip((a, b), blocks, strict=True)
    ]

    def fused(a, b, *scales):
        if version == 1:
            return torch._scaled_mm(a, b.T, scales[0], scales[1].T, out_dtype=torch.float32)
        given = []
        for own, block in zip(scales, blocks, strict=True):
            padded = F.pad(own, (0, -own.shape[1] % 4)).T
            kinds = F.ScalingType
            given += [own.T.contiguous().T, kinds.BlockWise1x128] if block == 1 else [padded, kinds.BlockWise128x128]
        return F.scaled_mm(a, b.T, *given, output_dtype=torch.float32)

    def plain(a, b, *scales):
        sides = zip((a, b), scales, blocks, strict=True)
        left, right = (x.cpu().double() * torch.kron(own.cpu(), torch.ones(block, 128)) for x, own, block in sides)
        return (left @ right.T).float()

    right, wrong = (
        lastbit.check(lambda *x, n=n: plain(*x) * n, fused, (a, b, *scales), reruns=False) for n in (1, 1.5)
    )
    assert (right.passed, right.basis, wrong.verdict, wrong.basis) == (True, "formula", "wrong", "formula"), right


def watched(model, *inputs):
    with lastbit.watch(model.to("toy")) as result:
        model(*inputs)
    return result


def test_watch_leaves_out_the_by_products_that_differ_between_devices():
    x, *statistics = (on_toy(16, 8), on_toy(8), on_toy(8).abs())
    with lastbit.watch(model := torch.nn.BatchNorm1d(8).eval().to("toy")) as norm:
        torch.native_batch_norm(model(x), None, None, *statistics, False, 0.1, 1e-5)
    bags = watched(torch.nn.EmbeddingBag(20, 8, mode="sum"), torch.arange(9).to("toy"), torch.tensor([0, 4]).to("toy"))
    assert (norm.passed, all("batch_norm" in part.op for part in norm.parts)) == (True, True), norm
    assert (bags.passed, [part.op for part in bags.parts]) == (True, ["aten._embedding_bag.default"]), bags


@pytest.mark.parametrize("factor", [1.0, 1.01])
def test_watch_judges_an_operator_that_is_fused_only_on_the_device(monkeypatch, factor):
    monkeypatch.setattr(RMS_NORM, "factor", factor)
    result = watched(torch.nn.RMSNorm(32, eps=1e-5), on_toy(16, 32))
    assert [(part.op, part.verdict == "wrong") for part in result.parts] == [
        ("aten._fused_rms_norm.default", factor > 1)
    ]
    assert result.passed == (factor == 1), result
