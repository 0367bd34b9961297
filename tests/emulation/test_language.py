"""Emulated kernels give what PyTorch gives."""

import math

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

import lastbit

pytestmark = [pytest.mark.usefixtures("emulated"), pytest.mark.filterwarnings("ignore:tl.make_block_ptr")]


@triton.jit
def mapping(Out, X, Y, function: tl.constexpr, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(Out + at, function(tl.load(X + at), tl.load(Y + at)))


def mapped(function, x, y=None, dtype=None):
    out = torch.empty(x.shape, dtype=dtype or x.dtype)
    mapping[(1,)](out, x, x if y is None else y, function, x.numel())
    return out


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@triton.jit
def arithmetic(x, y):
    return (x + y) * x - y


@triton.jit
def first(x, y):
    return x


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_every_step_rounds_to_its_dtype(dtype):
    x, y = (torch.randn(4096).mul(torch.randn(4096).mul(4).exp()).to(dtype) for _ in range(2))
    assert_same(mapped(arithmetic, x, y), (x + y) * x - y)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_casts_round_to_nearest_and_saturate_in_eight_bits(dtype):
    x, largest = torch.randn(8192) * torch.randn(8192).mul(5).exp(), torch.finfo(dtype).max
    expected = (x.clamp(-largest, largest) if dtype.itemsize == 1 else x).to(dtype)
    assert_same(mapped(first, x, dtype=dtype).float(), expected.float())
    assert_same(mapped(first, expected, dtype=torch.float32), expected.float())


@triton.jit
def integers(x, y):
    return (x * x + (x // y) - (x % y)) ^ (x >> 3) ^ (y << 5) ^ tl.maximum(x, y)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64])
def test_integers_wrap_and_divide_toward_zero(dtype):
    x, y = (torch.randint(-torch.iinfo(dtype).max, torch.iinfo(dtype).max, (1024,), dtype=dtype) for _ in range(2))
    y = (y >> (4 * dtype.itemsize)) | 1
    expected = (x * x + x.div(y, rounding_mode="trunc") - x.fmod(y)) ^ (x >> 3) ^ (y << 5) ^ x.maximum(y)
    assert_same(mapped(integers, x, y), expected)


@triton.jit
def functions(x, y):
    own = tl.exp(x) + tl.exp2(x) + tl.log(y) + tl.log2(y) + tl.sqrt(y) + tl.erf(x) + tl.cos(x) + tl.rsqrt(y)
    return (
        own
        + libdevice.tanh(x)
        + libdevice.pow(y, x)
        + libdevice.erfinv(y / 3)
        + libdevice.rint(x)
        + libdevice.lgamma(y)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_library_functions(dtype):
    x, y = torch.randn(512, dtype=dtype), torch.rand(512, dtype=dtype) + 1
    own = x.exp() + x.exp2() + y.log() + y.log2() + y.sqrt() + x.erf() + x.cos() + y.rsqrt()
    expected = own + x.tanh() + y**x + (y / 3).erfinv() + x.round() + y.lgamma()
    torch.testing.assert_close(mapped(functions, x, y), expected, rtol=0, atol=200 * torch.finfo(dtype).eps)


@triton.jit
def chain(a, b, c, d):
    return a * c, b * c + d


@triton.jit
def recurrence(x, y):
    return tl.associative_scan((x, y), 0, chain)[1]


@triton.jit
def sums_from_the_end(x, y):
    return tl.cumsum(x.reshape(4, 8, 2), 1, reverse=True).reshape(64)


@triton.jit
def ordered(x, y):
    return tl.sort(x.reshape(4, 16), descending=True).reshape(64)


@triton.jit
def reductions(x, y):
    block = x.reshape(8, 8)
    return (tl.trans(block) + tl.sum(block, 0)[None, :] + tl.argmax(block, 1)[:, None]).reshape(64)


def test_scans_sorts_and_reductions():
    x, y = torch.randn(2, 64, dtype=torch.float64)
    states = [y[0]]
    for factor, term in zip(x[1:], y[1:], strict=True):
        states.append(states[-1] * factor + term)
    torch.testing.assert_close(mapped(recurrence, x, y), torch.stack(states))
    torch.testing.assert_close(mapped(sums_from_the_end, x), x.view(4, 8, 2).flip(1).cumsum(1).flip(1).flatten())
    assert_same(mapped(ordered, x.bfloat16()), x.bfloat16().view(4, 16).sort(descending=True).values.flatten())
    block = x.view(8, 8)
    torch.testing.assert_close(mapped(reductions, x), (block.T + block.sum(0) + block.argmax(1)[:, None]).flatten())


@triton.jit
def product_kernel(A, B, C, K: tl.constexpr, PRECISION: tl.constexpr):
    lines, terms = tl.arange(0, 64), tl.arange(0, K)
    a, b = tl.load(A + lines[:, None] * K + terms), tl.load(B + terms[:, None] * 64 + lines)
    tl.store(C + lines[:, None] * 64 + lines, tl.dot(a, b, input_precision=PRECISION))


def product_error(dtype, precision=None):
    a, b, c = torch.randn(64, 128).to(dtype), torch.randn(128, 64).to(dtype), torch.empty(64, 64)
    product_kernel[(1,)](a, b, c, 128, precision)
    return (c - a.double() @ b.double()).abs().max()


def test_products_have_the_errors_of_their_matrix_unit():
    assert product_error(torch.bfloat16) < 3e-5 and product_error(torch.float32, "ieee") < 3e-5
    assert 1e-3 < product_error(torch.float32) < 0.1
    assert 1e-3 < product_error(torch.float8_e4m3fn) < 0.1
    with lastbit.emulate("b200"):
        assert product_error(torch.float8_e4m3fn) < 3e-5


@triton.jit
def scaled_kernel(A, Scales, B, C):
    lines, terms = tl.arange(0, 32), tl.arange(0, 64)
    a, scales = tl.load(A + lines[:, None] * 32 + lines), tl.load(Scales + lines[:, None] * 2 + tl.arange(0, 2))
    b = tl.load(B + terms[:, None] * 32 + lines)
    tl.store(C + lines[:, None] * 32 + lines, tl.dot_scaled(a, scales, "e2m1", b, None, "bf16"))


def test_a_scaled_product_unpacks_its_codes():
    codes, scales = torch.randint(16, (32, 64)), torch.randint(124, 130, (32, 2))
    a = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
    b, c = torch.randn(64, 32).bfloat16(), torch.empty(32, 32)
    scaled_kernel[(1,)]((codes[:, ::2] + 16 * codes[:, 1::2]).byte(), scales.byte(), b, c)
    torch.testing.assert_close(
        c, a * (scales - 127.0).exp2().repeat_interleave(32, 1) @ b.float(), rtol=1e-5, atol=1e-4
    )


@triton.jit
def windows_kernel(source, X, Out, rows, columns):
    block = tl.make_block_ptr(X, (rows, columns), (columns, 1), (0, 0), (8, 16), (1, 0))
    moved = tl.load(tl.advance(block, (8, 16)), boundary_check=(0, 1), padding_option="zero")
    target = tl.make_tensor_descriptor(Out, [rows, columns], [columns, 1], [8, 16])
    target.store([8, 16], source.load([0, 0]) + moved)


def test_block_pointers_and_descriptors_stop_at_the_edge():
    x, out = torch.randn(12, 24), torch.zeros(12, 24)
    windows_kernel[(1,)](TensorDescriptor.from_tensor(x, [8, 16]), x, out, 12, 24)
    assert_same(out, torch.nn.functional.pad(x[:4, :8] + x[8:, 16:], (16, 0, 8, 0)))


@triton.jit
def counting_kernel(X, Counts, Largest):
    x = tl.load(X + tl.program_id(0) * 64 + tl.arange(0, 64))
    tl.atomic_add(Counts + tl.abs(x).to(tl.int32), 1)
    tl.atomic_max(Largest, tl.max(x))


def test_atomics_take_turns():
    x, counts, largest = torch.randn(512), torch.zeros(8, dtype=torch.int32), torch.tensor(-math.inf)
    counting_kernel[(8,)](x, counts, largest)
    assert counts.tolist() == x.abs().int().bincount(minlength=8).tolist() and largest == x.max()


@triton.jit
def philox_words(x, y):
    return tl.philox(0, x * 0, x * 0, x * 0, x * 0)[0].to(tl.int32, bitcast=True)


def test_random_numbers_are_those_of_philox():
    """The first word for a key and a counter of zeros is Random123's published test vector."""
    assert mapped(philox_words, torch.zeros(2, dtype=torch.int32)).tolist() == [0x6627E8D5] * 2


@triton.jit
def packed_bytes(x, y):
    text: tl.constexpr = "{ .reg .b32 t; lop3.b32 t, $1, 0x0f0f0f0f, $2, 0xea; prmt.b32 $0, t, 0, 0x0123; }"
    return tl.inline_asm_elementwise(text, "=r,r,r", [x, y], dtype=tl.uint8, is_pure=True, pack=4)


@triton.jit
def two_halves(x, y):
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [x, y], tl.int32, True, 1)


def test_inline_ptx():
    x, y = torch.randint(256, (2, 64), dtype=torch.uint8)
    assert_same(mapped(packed_bytes, x, y), ((x & 15) | y).view(-1, 4).flip(1).flatten())
    x, y = torch.randn(2, 64)
    assert_same(mapped(two_halves, x, y, torch.int32).view(torch.bfloat16), torch.stack([x, y], 1).flatten().bfloat16())


@triton.jit
def thread_number(x, y):
    return tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r,r", [x], tl.int32, True, 1)


def test_what_cannot_be_emulated_is_refused_by_name_and_line():
    line = thread_number.fn.__code__.co_firstlineno + 2
    with pytest.raises(NotImplementedError, match=rf"test_language.py:{line}: the PTX `mov.u32 \$0, %tid.x`"):
        mapped(thread_number, torch.zeros(2, dtype=torch.int32))


@triton.jit
def collatz(number):
    if number % 2 == 0:
        return number // 2
    return 3 * number + 1


@triton.jit
def control_kernel(Table, Out):
    if tl.program_id(0) == 2:
        return
    number, steps = tl.load(tl.load(Table + tl.program_id(0)).to(tl.pointer_type(tl.int32))), 0
    while number != 1:
        number, steps = collatz(number), steps + 1
    a, b = 0, 1
    for _ in range(10, 0, -2):
        a, b = b, a + b
    tl.store(Out + tl.program_id(0), 100 * steps + a)


def test_branches_loops_and_a_table_of_pointers():
    numbers, out = [torch.tensor(start, dtype=torch.int32) for start in (27, 6, 7)], torch.zeros(3, dtype=torch.int32)
    control_kernel[(3,)](torch.tensor([number.data_ptr() for number in numbers]), out)
    assert out.tolist() == [11105, 805, 0]
