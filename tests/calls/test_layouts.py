"""Every run of a kernel gets the caller's strides, offsets and aliasing."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from call_support import kinds, verdict

import lastbit


def eager_gate(a, b):
    return a * a.sigmoid() * b


@pytest.mark.parametrize("grad", [False, True])
def test_slices_of_one_tensor_stay_neighbours(grad):
    a, b = torch.randn(9, 128).half()[1:].chunk(2, 1)
    seen = []

    def kernel(a, b):
        seen.append((a.stride(), a.storage_offset(), (b.data_ptr() - a.data_ptr()) // a.element_size()))
        return eager_gate(a, b)

    assert lastbit.check(kernel, lambda a, b: F.silu(a) * b, (a, b), grad=grad)
    assert len(seen) > 2
    assert set(seen) == {((128, 1), 128, 64)}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "views",
    [lambda x: (x, x), lambda x: (x, x.T), lambda x: (x[1:], x[:-1]), lambda x: (x[3], x)],
    ids=["same", "transposed", "shifted", "row"],
)
def test_overlapping_arguments_overlap_in_every_run(views, grad):
    inputs, seen = views(torch.randn(24, 24).half()), []

    def layout(a, b):
        return a.stride(), b.stride(), (b.data_ptr() - a.data_ptr()) // a.element_size()

    def kernel(a, b):
        seen.append(layout(a, b))
        return eager_gate(a, b)

    result = lastbit.check(kernel, lambda a, b: F.silu(a) * b, inputs, grad=grad)
    assert (result.passed, result.basis) == (True, "formula")
    assert len(seen) > 2
    assert set(seen) == {layout(*inputs)}


def test_a_kernel_that_is_only_right_without_aliasing():
    def kernel(x, out):
        out.copy_(x)
        out.mul_(x.flip(0))

    def reference(x, out):
        out.copy_(x * x.flip(0))

    def in_two_steps(a, b):
        return a.neg_() * b

    x = torch.randn(40)
    assert verdict(kernel, reference, (x, x)) == verdict(kernel, reference, (x, x.clone())) == "sound"
    result = lastbit.check(in_two_steps, lambda a, b: -a * b, (x, x))
    assert (result.verdict, kinds(result)[0]) == ("wrong", "strides")
    assert "a and b share memory" in str(result)


def test_a_write_through_one_argument_is_read_through_another():
    def reference(rows, whole):
        rows.mul_(3)
        return whole.sum(0)

    def too_early(rows, whole):
        total = whole.sum(0)
        rows.mul_(3)
        return total

    x = torch.randn(6, 20)
    assert lastbit.check(reference, reference, (x[:2], x)).basis == "formula"
    assert lastbit.check(too_early, reference, (x[:2], x)).outputs["output"] == "wrong"


def test_a_detached_alias_gets_no_gradient():
    x = torch.randn(50, requires_grad=True)
    assert lastbit.check(lambda a, b: a * b.detach(), torch.mul, (x, x.detach()), grad=True)


@pytest.mark.parametrize("grad", [False, True])
def test_strides_is_found_only_where_packing_cures(grad):
    x = torch.randn(12, 50)[:, 10:30]
    result = lastbit.check(lambda x: x.as_strided(x.shape, (20, 1)).sin(), lambda x: x.sin(), (x,), grad=grad)
    assert (result.verdict, kinds(result)[0]) == ("wrong", "strides")
    assert "x has strides [50, 1] for shape [12, 20] and a storage offset of 10" in str(result)
    assert "strides" not in kinds(lastbit.check(torch.cos, torch.sin, (x,), grad=grad))


def test_the_gaps_of_a_slice_hold_the_callers_values_in_every_run():
    x, seen = torch.full((6, 16), 7.0).half(), []
    x[:, :10] = torch.randn(6, 10)

    def kernel(x):
        seen.append(x.as_strided((5, 6), (16, 1), 10).unique().tolist())
        return eager_gate(x, x)

    lastbit.assert_accurate(kernel, lambda x: F.silu(x) * x, (x[:, :10],))
    assert seen == [[7]] * len(seen)


def whole_rows(x, width):
    if isinstance(x, np.ndarray):
        return np.lib.stride_tricks.as_strided(x, (len(x), width), x.strides)
    return x.as_strided([len(x), width], [width, 1])


def in_framework(name, array):
    if name == "paddle":
        return pytest.importorskip("paddle").to_tensor(array)
    return torch.from_numpy(array) if name == "torch" else array


@pytest.mark.parametrize("framework", ["torch", "numpy", "paddle"])
def test_the_last_row_has_its_padding_too(framework):
    padded = np.zeros((4, 32), np.float32)
    padded[:, :20] = np.random.default_rng(0).normal(size=(4, 20))
    x = in_framework(framework, padded)[:, :20]
    assert verdict(lambda x: whole_rows(x, 32).sum(1), lambda x: x.sum(1), (x,)) == "sound"


@pytest.mark.parametrize("framework", ["torch", "numpy", "paddle"])
def test_a_store_without_a_mask_is_found_even_if_it_stores_zeros(framework):
    def reference(out, x):
        out[:] = x * 2

    def unmasked(out, x):
        whole_rows(out, 32)[:, 20:] = 0
        reference(out, x)

    x = in_framework(framework, np.random.default_rng(0).normal(size=(4, 20)).astype(np.float32))
    out = in_framework(framework, np.zeros((4, 32), np.float32))[:, :20]
    assert lastbit.check(reference, reference, (out, x), strict=True)
    assert lastbit.check(reference, reference, (x * 0, x), strict=True)
    result = lastbit.check(unmasked, reference, (out, x), strict=True)
    assert (result.verdict, result.passed, kinds(result)) == ("sound", False, ["changes_input"])
    assert "writes to 48 elements" in str(result)


def test_a_store_past_the_end_of_a_buffer_is_found():
    def kernel(out, x):
        out.as_strided((128,), (1,)).copy_(F.pad(x, (0, 28)))

    result = lastbit.check(kernel, lambda out, x: out.copy_(x), (torch.empty(100), torch.randn(100)))
    assert "writes to 28 elements" in str(result)


def test_an_expanded_input_keeps_its_zero_stride():
    x, seen = torch.randn(1, 64).half().expand(8, 64), set()

    def kernel(x):
        seen.add(x.stride())
        return eager_gate(x, x)

    assert lastbit.check(kernel, lambda x: F.silu(x) * x, (x,), grad=True)
    assert seen == {(0, 1)}


def test_numpy_keeps_negative_strides_and_aliases():
    x, seen = np.random.default_rng(0).normal(size=(10, 12)).astype(np.float16), set()

    def kernel(a, b):
        seen.add((tuple(stride // a.itemsize for stride in a.strides), np.shares_memory(a, b)))
        return a * b * b

    assert lastbit.check(kernel, lambda a, b: a * b * b, (x[::-1, ::2], x[:, ::2]))
    assert lastbit.check(kernel, lambda a, b: a * b * b, (x[::-1, ::2], x[:, 1::2].copy()))
    assert seen == {((-12, 2), True), ((-12, 2), False)}


@pytest.mark.parametrize("grad", [False, True])
def test_paddle_keeps_strides_offsets_and_aliases(grad):
    paddle = pytest.importorskip("paddle")
    x, seen = paddle.to_tensor(np.random.default_rng(0).normal(size=(10, 12)).astype(np.float32))[2:, 3:8], set()

    def kernel(a, b):
        seen.add((tuple(a.strides), a.offset // a.element_size(), a.data_ptr() == b.data_ptr()))
        return paddle.tanh(a) * b

    assert lastbit.check(kernel, lambda a, b: torch.tanh(a) * b, (x, x), grad=grad)
    assert seen == {((12, 1), 27, True)}


def test_a_kernel_gets_memory_that_is_aligned_as_pytorchs_own():
    offsets = set()

    def kernel(x, y):
        offsets.update(tensor.data_ptr() % 64 for tensor in (x, y))
        return x * y

    assert lastbit.check(kernel, torch.mul, (torch.randn(5, 7), torch.randn(7, 5).T)).passed
    assert offsets == {0}
