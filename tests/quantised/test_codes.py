"""Quantisers and dequantising products: right forms pass, and the usual slips are named."""

from functools import partial

import pytest
import quantisers as q
import torch
import torch.nn.functional as F

import lastbit

FP8 = torch.float8_e4m3fn
GRID = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape).to(dtype)


def per_token(x, cast=lambda y: y.clamp(-448, 448).to(FP8), largest=448, divide=lambda x, scale: x / scale):
    scale = x.float().abs().amax(-1, keepdim=True) / largest
    return cast(divide(x.float(), scale)), scale


def int8(x, rounding=torch.round, **how):
    return per_token(x, lambda y: rounding(y).clamp(-127, 127).to(torch.int8), 127, **how)


def by_reciprocal(x, scale):
    return x * (1 / scale)


def by_search(x, right=False):
    scale = q.shared_exponent(q.blocks(x).abs().amax(-1, keepdim=True), "e2m1", "floor").exp2()
    index = torch.bucketize((q.blocks(x) / scale).abs(), (GRID[1:] + GRID[:-1]) / 2, right=right)
    return (GRID[index] * q.blocks(x).sign() * scale).flatten(-2).to(x.dtype)


def gptq(x, packed, zeros, scales, shifts=range(0, 32, 4), zero_offset=0, group=lambda scales: scales):
    codes = torch.stack([packed >> shift & 15 for shift in shifts], 1).flatten(0, 1)
    zero = torch.stack([zeros >> shift & 15 for shift in range(0, 32, 4)], -1).flatten(1) + zero_offset
    weight = (codes.view(len(scales), -1, codes.shape[1]) - zero[:, None]) * group(scales).float()[:, None]
    return (x.float() @ weight.flatten(0, 1)).to(x.dtype)


def gptq_inputs():
    packed, zeros = (torch.randint(-(2**31), 2**31, shape, dtype=torch.int32) for shape in [(32, 64), (4, 8)])
    return normal(8, 256, dtype=torch.float16), packed, zeros, (torch.rand(4, 64) / 50 + 0.01).half()


def norm_then(quantiser, narrow=False):
    def fused(x):
        y = F.rms_norm(x.float(), x.shape[-1:], eps=1e-6)
        return quantiser(y.to(x.dtype) if narrow else y)

    return fused


def nvfp4(x):
    return q.nvfp4(x, torch.tensor(0.002))


def scaled_mm(a, b, row, column):
    return torch._scaled_mm(a, b.T, row, column, out_dtype=torch.bfloat16)


def fp8_factors():
    return normal(32, 128, dtype=FP8), normal(48, 128, dtype=FP8), torch.rand(32, 1) + 0.1, torch.rand(1, 48) + 0.1


def activations(dtype=torch.bfloat16):
    return lambda: (normal(64, 256, dtype=dtype),)


RIGHT = {
    "fp8 by a reciprocal": (partial(per_token, divide=by_reciprocal), per_token, activations()),
    "int8 by a reciprocal": (partial(int8, divide=by_reciprocal), int8, activations()),
    "int8 in float32": (partial(int8, divide=by_reciprocal), int8, activations(torch.float32)),
    "a table of values": (by_search, by_search, activations()),
    "a norm stored before fp8": (norm_then(per_token, True), norm_then(per_token), activations()),
    "a norm stored before mxfp4": (
        norm_then(partial(q.mx, element="e2m1"), True),
        norm_then(partial(q.mx, element="e2m1")),
        activations(),
    ),
    "a norm stored before nvfp4": (norm_then(nvfp4, True), norm_then(nvfp4), activations()),
    "gptq": (gptq, gptq, gptq_inputs),
    "row scales": (
        lambda a, b, row, column: (a.float() * row).bfloat16() @ (b.float().T * column).bfloat16(),
        scaled_mm,
        fp8_factors,
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_right_kernels_pass(name):
    kernel, reference, inputs = RIGHT[name]
    result = lastbit.check(kernel, reference, inputs())
    assert (result.passed, result.basis) == (True, "formula"), result


def repacked(change):
    def kernel(x):
        scale, packed = q.mx(x, "e2m1")
        return scale, q.pack(change(q.unpack(packed)))

    return kernel


def floored(x, least=1e-10):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=least) / 448
    return (x.float() / scale).clamp(-448, 448).to(FP8), scale


def static_fp8(x, scale, limit=448):
    return (x.float() / scale).clamp(-limit, limit).to(FP8)


mxfp4 = partial(q.mx, element="e2m1")

SLIPS = {
    "ties rounded away from zero": (partial(mxfp4, rounding="ties_away"), mxfp4, activations()),
    "ties rounded toward zero": (partial(q.mx, rounding="ties_toward_zero"), q.mx, activations()),
    "ties rounded away from zero; the given inputs hide that": (
        partial(mxfp4, rounding="ties_away"),
        mxfp4,
        activations(torch.float32),
    ),
    "with ties rounded away": (partial(by_search, right=True), by_search, activations()),
    "truncation in place of rounding": (partial(q.mx, rounding="toward_zero"), q.mx, activations()),
    "with truncation": (partial(int8, rounding=torch.trunc), int8, activations()),
    "without saturation": (partial(q.mx, saturate=False), q.mx, activations()),
    "without saturation: the clamp": (
        partial(static_fp8, limit=1e30),
        static_fp8,
        lambda: (normal(64, 256), torch.tensor(0.1)),
    ),
    "it shows with a row of zeros": (per_token, partial(floored, least=1e-30), activations()),
    "it shows with x scaled to about 6e-8": (partial(floored, least=1e-4), floored, activations()),
    "the scale rule floor(log2(amax / 6))": (partial(mxfp4, rule="quotient"), mxfp4, activations()),
    "without the element's largest exponent": (partial(q.mx, rule="bare"), q.mx, activations()),
    "the two of each byte exchanged": (
        repacked(lambda codes: codes.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)),
        mxfp4,
        activations(),
    ),
    "element j beside element j + 16": (
        repacked(lambda codes: codes.unflatten(-1, (-1, 2, 16)).mT.flatten(-3)),
        mxfp4,
        activations(),
    ),
    "only the sign of a zero": (repacked(lambda codes: codes.masked_fill(codes == 8, 0)), mxfp4, activations()),
    "nibble order in packed: the highest": (partial(gptq, shifts=range(28, -1, -4)), gptq, gptq_inputs),
    "of each 8, the even ones first": (partial(gptq, shifts=[0, 8, 16, 24, 4, 12, 20, 28]), gptq, gptq_inputs),
    "a zero point off by one: one too large": (partial(gptq, zero_offset=1), gptq, gptq_inputs),
    "wrong block: the next along axis 0 of scales": (partial(gptq, group=lambda s: s.roll(-1, 0)), gptq, gptq_inputs),
    "wrong block: always the first along axis 0 of row": (
        lambda a, b, row, column: (a.float() @ b.float().T * row[0] * column).bfloat16(),
        scaled_mm,
        fp8_factors,
    ),
}


@pytest.mark.parametrize("words", SLIPS)
def test_slips_are_named(words):
    kernel, reference, inputs = SLIPS[words]
    result = lastbit.check(kernel, reference, inputs())
    assert result.verdict == "wrong" and words in result.reason, result


def test_codes_must_go_with_the_scale_that_the_kernel_returns():
    # Every block's largest value puts its scale on a tie, which a kernel may break either way.
    x = torch.rand(64, 16) * 6
    x[:, 0] = 6 * 1.0625 * 0.3
    x[:, 1:] *= 0.3

    def tipped(codes_too):
        def kernel(x, overall):
            scale, codes = q.nvfp4(x, overall)
            up, down = (q.nvfp4(x * (1 + tip), overall)[0] for tip in (2**-22, -(2**-22)))
            other = torch.where(scale.float() == up.float(), down.float(), up.float())
            own = q.pack(lastbit.quantize(x / (other * overall), "e2m1", codes=True))
            return other.to(FP8), own if codes_too else codes

        return kernel

    inputs = x, torch.tensor(0.3)
    assert lastbit.check(tipped(True), q.nvfp4, inputs).verdict == "sound"
    assert lastbit.check(tipped(False), q.nvfp4, inputs).outputs == {"output_0": "sound", "output_1": "wrong"}


def test_reruns_keep_narrow_inputs_finite_and_a_scale_a_power_of_two():
    seen = []

    def kernel(a, b, scale):
        seen.append((a.float(), scale.float()))
        return ((a.float() * scale).bfloat16() @ b.bfloat16().T) * 0.3

    def reference(a, b, scale):
        return ((a.float() * scale) @ b.float().T * 0.3).bfloat16()

    a, scale = normal(32, 128, dtype=FP8), torch.randint(-8, -2, (32, 1)).exp2()
    assert lastbit.check(kernel, reference, (a, normal(48, 128, dtype=FP8), scale)).verdict == "rounded"
    assert all(x.isfinite().all() and (s.frexp().mantissa == 0.5).all() for x, s in seen)
    assert any(0.3 < (x != a.float()).float().mean() < 0.7 for x, _ in seen)


def int4_product():
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (80, 64), dtype=torch.int32), 1)
    return lambda x, packed, p: torch._weight_int4pack_mm_for_cpu(x, packed, 32, p), (
        normal(4, 64),
        packed,
        normal(2, 80, 2),
    )


def integers(*shape, dtype=torch.int8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def scaled_mm_v2(a, b, row, column):
    kind = F.ScalingType.TensorWise
    return F.scaled_mm(a, b.T, row[:1, 0], kind, column[0, :1], kind)


LOWERED = {
    "shifts that overflow": lambda: (lambda x: (x << 3) ^ ~(x >> 2) | 5, (integers(64),)),
    "bytes that wrap": lambda: (lambda x: (x - 200) * 3, (integers(64, dtype=torch.uint8),)),
    "a narrowing cast": lambda: (lambda x: x.to(torch.int8), (integers(64, dtype=torch.int32),)),
    "words as bytes": lambda: (lambda x: x.view(torch.uint8)[:, 1::3] + 0, (integers(4, 6, dtype=torch.int32),)),
    "bytes as words": lambda: (lambda x: x.view(torch.int32) >> 1, (integers(4, 16),)),
    "an exponent's bits": lambda: (lambda x: (x.view(torch.int16) & 0x7F80).view(x.dtype), (normal(64),)),
    "packed pairs": lambda: (
        lambda x: lastbit.dequantize(q.unpack(x.view(torch.uint8)), "e2m1"),
        (integers(4, 8).view(torch.float4_e2m1fn_x2),),
    ),
    "frexp": lambda: (torch.frexp, (torch.cat([torch.randn(64), torch.tensor([0, 4, torch.inf])]),)),
    "ldexp": lambda: (torch.ldexp, (torch.randn(64), integers(64).int() // 8)),
    "searchsorted": lambda: (torch.searchsorted, (torch.randn(4, 9).sort().values, torch.randn(4, 30))),
    "fnuz": lambda: (lambda x: x.to(torch.float8_e4m3fnuz), (normal(256),)),
    "fake_quantize": lambda: (
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.01, 3, -128, 127),
        (torch.randn(256),),
    ),
    "_int_mm": lambda: (torch._int_mm, (integers(32, 64), integers(64, 16))),
    "_weight_int8pack_mm": lambda: (torch._weight_int8pack_mm, (normal(4, 64), integers(16, 64), normal(16))),
    "_weight_int4pack_mm_for_cpu": int4_product,
    "_scaled_mm": lambda: (scaled_mm, fp8_factors()),
    "scaled_mm": lambda: (scaled_mm_v2, fp8_factors()),
}


@pytest.mark.parametrize("name", LOWERED)
def test_what_quantised_references_use_has_a_formula(name):
    function, inputs = LOWERED[name]()
    result = lastbit.check(function, function, inputs)
    assert (result.passed, result.basis) == (True, "formula"), result
