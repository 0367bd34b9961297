"""Faults that the example hides, and right kernels that an invalid input would accuse."""

import itertools
import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lastbit


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def row_sum(x):
    return x.sum(-1)


def softmax(x):
    return x.softmax(-1)


def whole_tiles(a, b):
    depth = a.shape[1] // 32 * 32
    return a[:, :depth] @ b[:depth]


def sixteen_bit_offsets(x):
    return x.flatten()[torch.arange(x.numel()) % 65536].view(x.shape) * 2


def online_softmax(x):
    peak, total = x.new_full((len(x), 1), -math.inf), 0
    for part in x.split(16, -1):
        higher = torch.maximum(peak, part.amax(-1, keepdim=True))
        total, peak = total * (peak - higher).exp() + (part - higher).exp().sum(-1, keepdim=True), higher
    return (x - peak).exp() / total


def segment_sums(x, offsets):
    ends = offsets.tolist()
    return torch.stack([x[start:end].sum(0) for start, end in itertools.pairwise(ends)])


def segment_sums_from_the_first_row(x, offsets):
    ends = offsets.tolist()
    starts = [min(start, len(x) - 1) for start in ends]
    return torch.stack([x[start] + x[start + 1 : end].sum(0) for start, end in zip(starts, ends[1:], strict=False)])


def added_once(x, index, new):
    x = x.clone()
    x[index] += new
    return x


def rms_norm(x, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


class TakesGradientForPacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, g):
        return 2 * (g.T.reshape(g.shape) if g.T.is_contiguous() else g)


def normal(*shapes):
    return lambda: tuple(torch.randn(shape) for shape in shapes)


FAULTS = {
    "a.shape[1] is not a multiple of 32": (whole_tiles, lambda a, b: a @ b, normal((64, 64), (64, 64))),
    "x.shape[1] is larger than 1024": (lambda x: x[:, :1024].sum(-1), row_sum, normal((4, 64))),
    "x.shape[0] is 1": (lambda x: x.sum(-1).squeeze(), row_sum, normal((4, 64))),
    "x.shape[0] * x.shape[1] is larger than 65536": (sixteen_bit_offsets, lambda x: x * 2, normal((16, 16))),
    "x is transposed": (
        lambda x: x.T.reshape(x.shape) if x.T.is_contiguous() else x,
        lambda x: x.clone(),
        normal((8, 8)),
    ),
    "x is negative everywhere": (lambda x: x.amax(-1) * (x.max() > 0), lambda x: x.amax(-1), normal((4, 256))),
    "x is negative": (
        lambda x: x.square().mean(-1) - x.mean(-1).square(),
        lambda x: x.var(-1, correction=0),
        normal((8, 64)),
    ),
    "-inf": (online_softmax, softmax, normal((8, 64))),
    "x has a NaN": (lambda x: torch.where(x > 0, x, 0), lambda x: x.relu(), normal((8, 64))),
    "x has values at and around 1": (lambda x: x * (x >= 1), lambda x: x * (x > 1), normal((8, 64))),
    "segment in offsets is empty": (
        segment_sums_from_the_first_row,
        segment_sums,
        lambda: (torch.randn(48, 8), torch.tensor([0, 16, 32, 48])),
    ),
    "an index in index repeats": (
        added_once,
        lambda x, index, new: x.index_add(0, index, new),
        lambda: (torch.randn(16, 8), torch.tensor([9, 2, 5]), torch.randn(3, 8)),
    ),
    "q.shape[0] differs from k.shape[0]": (
        lambda q, k: (q @ k.T).tril(len(k) - len(q)),
        lambda q, k: (q @ k.T).tril(),
        normal((8, 4), (8, 4)),
    ),
    "a value in y is -100": (
        lambda x, y: F.cross_entropy(x, y, reduction="sum") / len(y),
        lambda x, y: F.cross_entropy(x, y),
        lambda: (torch.randn(8, 32), torch.randint(32, (8,))),
    ),
    "a value in y is -1": (
        lambda x, y: x * y,
        lambda x, y: x * y * (y != -1),
        lambda: (torch.randn(8), torch.randint(100, (8,))),
    ),
    "eps is 0.01": (lambda x, eps=1e-6: rms_norm(x), rms_norm, normal((8, 64))),
}
# Where sizes would show the same fault first.
VARIED = {
    "x is negative": "values",
    "x is negative everywhere": "values",
}


@pytest.mark.parametrize("trigger", FAULTS)
def test_a_hidden_fault_is_found_named_and_written_as_a_test(trigger):
    candidate, reference, make = FAULTS[trigger]
    inputs = make()
    assert lastbit.check(candidate, reference, inputs)
    found = lastbit.hunt(
        candidate, reference, inputs, tries=160, **({"vary": VARIED[trigger]} if trigger in VARIED else {})
    )
    assert found.verdict in ("wrong", "lossy")
    assert trigger in found.trigger
    assert not lastbit.check(candidate, reference, found.inputs, kwargs=found.kwargs)
    assert_its_test_fails(found, candidate, reference)


def assert_its_test_fails(found, candidate, reference):
    namespace = {"candidate": candidate, "reference": reference}
    namespace |= {getattr(side, "__name__", ""): side for side in (candidate, reference)}
    exec(found.test, namespace)
    with pytest.raises(AssertionError, match=r"^(wrong|lossy)"):
        namespace["test_hunted_call"]()


def test_sizes_that_only_happen_to_be_equal_shrink_apart():
    inputs = (torch.randn(64, 64), torch.randn(64, 64))
    found = lastbit.hunt(whole_tiles, torch.matmul, inputs, tries=20)
    assert [x.shape for x in found.inputs] == [(1, 1), (1, 1)]
    found = lastbit.hunt(lambda a, b: a[:, :96] @ b[:96], torch.matmul, inputs, tries=20)
    assert [x.shape[0] for x in found.inputs] == [1, 97]


def test_a_rule_that_depends_on_another_size_says_so():
    found = lastbit.hunt(lambda x: x[:, : len(x) + 16].sum(-1), row_sum, (torch.randn(4, 16),), tries=9, vary="shapes")
    assert " while x.shape[" in found.trigger


def test_only_the_same_functions_are_noted_as_the_same_calls():
    def repeated(x):
        return x.repeat_interleave(2, 0)

    def notes(candidate):
        return " ".join(lastbit.hunt(candidate, repeated, (torch.randn(4, 8),), tries=2).notes)

    assert "same PyTorch calls" in notes(lambda x: torch.repeat_interleave(x, 2, 0))
    assert not notes(lambda x: x[:, None].expand(-1, 2, -1).reshape(-1, x.shape[1]))


def test_the_upstream_gradient_gets_other_layouts():
    def double(x):
        return x * 2

    found = lastbit.hunt(TakesGradientForPacked.apply, double, (torch.randn(8, 8),), grad=True, vary="layouts")
    assert (found.verdict, found.trigger) == ("wrong", "the upstream gradient is transposed")
    assert_its_test_fails(found, TakesGradientForPacked.apply, double)


class WithoutBias(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x, self.normalized_shape, self.weight)


def test_parameters_leave_their_defaults_and_are_put_back():
    candidate, reference, x = WithoutBias(16), nn.LayerNorm(16), torch.randn(4, 16)
    found = lastbit.hunt(candidate, reference, (x,))
    assert (found.verdict, found.trigger) == ("wrong", "the parameter bias is drawn afresh")
    assert not reference.bias.any()
    assert not candidate.bias.any()
    assert_its_test_fails(found, candidate, reference)
    found = lastbit.hunt(nn.LayerNorm(16, elementwise_affine=False), nn.LayerNorm(16), (x,))
    assert found.trigger.endswith("which the candidate does not have")


class Packed(nn.Linear):
    def pack(self):
        self.packed = self.weight.detach().T.contiguous()
        return self

    def forward(self, x):
        return x @ self.packed + self.bias


def test_a_packed_copy_of_a_weight_is_no_fault():
    reference, candidate = nn.Linear(16, 8), Packed(16, 8)
    candidate.load_state_dict(reference.state_dict())
    found = lastbit.hunt(candidate.pack(), reference, (torch.randn(4, 16),), tries=30)
    assert found
    assert "may keep its own copy: weight" in found.notes[0]


def backward_from_statistics(x, mean):
    return x - mean[:, None]


def into_buffer(x, out):
    out.view(-1)[:] = 0
    out[: len(x), : x.shape[1]] = x.exp()
    return out


def with_mean():
    x = torch.randn(8, 32)
    return x, x.mean(-1)


def paged_sums(cache, table, lengths):
    return torch.stack(
        [cache[pages].flatten()[:length].sum() for pages, length in zip(table, lengths.tolist(), strict=True)]
    )


def paged_sums_that_trust_the_lengths(cache, table, lengths):
    return paged_sums(cache, table.repeat(1, 64), lengths)


def attention(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


RIGHT = {
    "lengths in a paged cache": (
        paged_sums_that_trust_the_lengths,
        paged_sums,
        lambda: (torch.randn(40, 8), torch.randperm(40)[:12].view(3, 4), torch.tensor([32, 20, 27])),
    ),
    "keys and values, whose lengths PyTorch does not compare": (
        attention,
        F.scaled_dot_product_attention,
        normal(*[(1, 2, 8, 8)] * 3),
    ),
    "statistics that belong to an input": (backward_from_statistics, lambda x, mean: x - x.mean(-1, True), with_mean),
    "a triangular matrix": (
        lambda a, b: a.triu() @ b,
        torch.matmul,
        lambda: (torch.randn(16, 16).triu(), torch.randn(16, 8)),
    ),
    "a buffer that the reference ignores": (into_buffer, lambda x, out: x.exp(), normal((8, 32), (8, 32))),
    "a size and a stride as numbers": (
        lambda x, n, stride: x.as_strided((len(x), n), (stride, 1)).sum(-1),
        lambda x, n, stride: x.sum(-1),
        lambda: (torch.randn(8, 32), 32, 32),
    ),
    "a count of elements": (lambda x, n: x.sum() / n, lambda x, n: x.mean(), lambda: (torch.rand(8, 32), 256)),
    "rows that a gather would tolerate": (
        lambda x, labels: x[torch.arange(len(x)), labels[torch.arange(len(x)) % len(labels)]],
        lambda x, labels: x.gather(1, labels[:, None])[:, 0],
        lambda: (torch.randn(16, 16), torch.randint(16, (16,))),
    ),
    "targets that are ignored": (
        lambda x, y: -(x.log_softmax(1).gather(1, y.clamp(min=0)[:, None])[:, 0] * (y != -100)),
        lambda x, y: F.cross_entropy(x, y, reduction="none"),
        lambda: (torch.randn(8, 32), torch.randint(32, (8,))),
    ),
    "slots that must differ": (
        lambda cache, slots, new: cache.index_copy(0, slots.flip(0), new.flip(0)),
        lambda cache, slots, new: cache.index_put((slots,), new),
        lambda: (torch.randn(16, 8), torch.tensor([9, 2, 5]), torch.randn(3, 8)),
    ),
    "offsets": (
        lambda x, offsets: torch.stack([part.sum(0) for part in x.split(offsets.diff().tolist())]),
        segment_sums,
        lambda: (torch.randn(48, 8), torch.tensor([0, 16, 32, 48])),
    ),
    "a scale that is positive": (
        lambda x, scale: x.amax(-1) * scale,
        lambda x, scale: (x * scale[:, None]).amax(-1),
        lambda: (torch.randn(8, 32), torch.rand(8) + 0.5),
    ),
    "a loss that the reference's kernel shares": (rms_norm, rms_norm, lambda: (torch.randn(8, 32).half(),)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_gets_only_valid_calls(name):
    candidate, reference, make = RIGHT[name]
    found = lastbit.hunt(candidate, reference, make(), tries=70)
    assert found, found
    assert (found.inputs, found.trigger, found.test) == (None, None, None)
    assert found.tried["shapes"] > 5


def test_refusals_are_listed_and_a_seed_repeats_its_calls():
    seen = []

    def aligned(x):
        seen.append((x.shape, float(x.sum().nan_to_num())))
        if x.shape[-1] % 8:
            raise ValueError("the width must be a multiple of 8")
        return x.softmax(-1)

    x, runs = torch.randn(4, 32), []
    for seed in (1, 1, 2):
        found = lastbit.hunt(aligned, softmax, (x,), tries=30, seed=seed, isolate=False)
        runs.append(seen.copy())
        seen.clear()
    assert runs[0] == runs[1] != runs[2]
    assert found.passed
    assert "x.shape[1] is 33" in found.limits[0]
    assert found.limits[0].endswith("ValueError: the width must be a multiple of 8")
    assert sum(found.tried.values()) <= 30


def test_a_device_fault_is_no_refusal():
    def faulting(x):
        if x.shape[-1] % 8:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return x.sum(-1)

    with pytest.raises(RuntimeError, match=r"in the hunt, on x=float32\[4, 33\]: CUDA error"):
        lastbit.hunt(faulting, row_sum, (torch.randn(4, 32),))


def test_held_inputs_keep_their_values_and_sizes():
    table, seen = torch.randn(32), []

    def kernel(x, table):
        seen.append(table.float())
        return x * table

    inputs = (torch.randn(4, 32), table)
    assert lastbit.hunt(kernel, lambda x, table: x * table, inputs, tries=30, hold="table", isolate=False)
    assert all(torch.equal(own, table) for own in seen)


def test_numpy_and_a_built_in_reference(tmp_path):
    def norm(x, p, dim):
        return np.sqrt(np.square(x[:, : x.shape[1] // 4 * 4]).sum(1))

    x = np.random.default_rng(0).standard_normal((4, 16), np.float32)
    found = lastbit.hunt(norm, "p_norm", {"x": x, "p": 2, "dim": 1}, vary="shapes")
    assert (found.trigger, found.inputs["x"].shape) == ("x.shape[1] is not a multiple of 4", (1, 1))
    assert_its_test_fails(found, norm, None)
    found.save(tmp_path)
    assert (
        json.loads((tmp_path / "results.jsonl").read_text())["impls"]["candidate"]["hunt"]["trigger"] == found.trigger
    )
    assert found.trigger in (tmp_path / "report.html").read_text()
    assert (tmp_path / "test_hunted.py").read_text() == found.test


def test_paddle_tensors():
    paddle = pytest.importorskip("paddle")

    def kernel(x):
        return x[:, :64].sum(-1)

    found = lastbit.hunt(kernel, row_sum, (paddle.randn([4, 64]),), tries=40)
    assert found.trigger == "x.shape[1] is larger than 64"
    assert_its_test_fails(found, kernel, row_sum)


@pytest.mark.parametrize(("option", "message"), [({"vary": "sizes"}, "the kinds are"), ({"tries": -1}, "tries must")])
def test_bad_options(option, message):
    with pytest.raises(ValueError, match=message):
        lastbit.hunt(row_sum, row_sum, (torch.randn(4, 8),), **option)
