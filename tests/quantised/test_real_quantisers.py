"""torchao's and gguf's quantisers, against references of our own."""

import functools
import itertools

import gguf
import pytest
import quantisers as q
import torch
import torch.nn.functional as F
from torchao.prototype.mx_formats import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor, QuantizeTensorToMXKwargs, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, nvfp4_quantize

import lastbit

ELEMENTS = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m1": torch.float4_e2m1fn_x2,
    "e3m2": "fp6_e3m2",
    "e2m3": "fp6_e2m3",
}
RULES = ("floor", "ceil", "rceil", "even")


def torchao_mx(element, rule):
    return lambda x: to_mx(x, ELEMENTS[element], 32, ScaleCalculationMode[rule.upper()])


def assert_passes(result, verdicts=("sound",)):
    assert (result.verdict in verdicts, result.basis) == (True, "formula"), result


@pytest.mark.parametrize(("element", "rule"), itertools.product(ELEMENTS, RULES))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_mx_quantisers_are_sound(element, rule, dtype):
    reference = functools.partial(q.mx, element=element, rule=rule)
    assert_passes(lastbit.check(torchao_mx(element, rule), reference, (torch.randn(32, 256, dtype=dtype),)))


@pytest.mark.parametrize("element", ["e4m3", "e2m1"])
@pytest.mark.parametrize(("rule", "wanted"), itertools.permutations(RULES, 2))
@pytest.mark.parametrize("reference", [lambda *given: lambda x: q.mx(x, *given), torchao_mx], ids=["own", "torchao"])
def test_each_scale_rule_is_told_from_the_others(element, rule, wanted, reference):
    result = lastbit.check(torchao_mx(element, rule), reference(element, wanted), (torch.randn(64, 256).bfloat16(),))
    assert result.verdict == "wrong"
    assert f"the scale rule {rule} (" in result.reason and f"in place of {wanted} (" in result.reason, result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_nvfp4_quantiser_is_sound(dtype):
    x = torch.randn(64, 256, dtype=dtype)
    assert_passes(lastbit.check(lambda x, g: nvfp4_quantize(x, 16, g), q.nvfp4, (x, q.tensor_scale(x))))


def mx_linear(element, rule="floor"):
    def linear(x, weight):
        how = {"elem_dtype": ELEMENTS[element], "scaling_mode": ScaleCalculationMode[rule.upper()]}
        return F.linear(x, MXTensor.to_mx(weight, **how, act_quant_kwargs=QuantizeTensorToMXKwargs(**how)))

    return linear


def nvfp4_linear(x, weight):
    return F.linear(x, NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=q.tensor_scale(weight)))


@pytest.mark.parametrize("element", ["e4m3", "e2m1"])
def test_the_emulated_mx_linear(element):
    def reference(x, weight):
        return F.linear(q.as_mx(x, element), q.as_mx(weight, element)).to(x.dtype)

    inputs = torch.randn(32, 256).bfloat16(), torch.randn(64, 256).bfloat16()
    assert_passes(lastbit.check(mx_linear(element), reference, inputs))
    assert "the scale rule rceil " in lastbit.check(mx_linear(element, "rceil"), reference, inputs).reason
    scheme = "mxfp8" if element == "e4m3" else "mxfp4"
    assert_passes(lastbit.check(mx_linear(element), F.linear, inputs, precision=scheme), ["rounded"])


def test_the_emulated_nvfp4_linear():
    inputs = torch.randn(32, 256).bfloat16(), torch.randn(64, 256).bfloat16()
    result = lastbit.check(nvfp4_linear, lambda x, w: F.linear(x.float(), q.as_nvfp4(w)).to(x.dtype), inputs)
    assert_passes(result, ["sound", "rounded"])
    assert_passes(lastbit.check(nvfp4_linear, F.linear, inputs, precision="nvfp4"), ["rounded"])


def halves(codes):
    return codes[..., :16] | codes[..., 16:] << 4


def q8_0(x):
    scale = q.blocks(x).abs().amax(-1, keepdim=True) / 127
    scaled = q.blocks(x) / scale
    codes = (scaled.sign() * (scaled.abs() + 0.5).floor()).to(torch.int8)
    return torch.cat([scale.half().view(torch.uint8), codes.view(torch.uint8)], -1).flatten(-2)


def q4_0(x):
    scale = q.blocks(x).gather(-1, q.blocks(x).abs().argmax(-1, keepdim=True)) / -8
    codes = (q.blocks(x) / scale + 8.5).floor().clamp(max=15).to(torch.uint8)
    return torch.cat([scale.half().view(torch.uint8), halves(codes)], -1).flatten(-2)


def mxfp4(x):
    exponent = q.shared_exponent(q.blocks(x).abs().amax(-1, keepdim=True), "e2m1", "floor")
    codes = lastbit.quantize(q.blocks(x) / exponent.exp2(), "e2m1", rounding="ties_toward_zero", codes=True)
    return torch.cat([(exponent + 127).to(torch.uint8), halves(codes.masked_fill(codes == 8, 0))], -1).flatten(-2)


def from_q4_0(packed):
    scale, codes = packed.unflatten(-1, (-1, 18)).split([2, 16], -1)
    values = torch.cat([codes & 15, codes >> 4], -1).float() - 8
    return (values * scale.contiguous().view(torch.float16).float()).flatten(-2)


@pytest.mark.parametrize("reference", [q8_0, q4_0, mxfp4])
def test_gguf_quantisers(reference):
    def kernel(x):
        return gguf.quantize(x, gguf.GGMLQuantizationType[reference.__name__.upper()])

    def spoilt(x):
        packed = kernel(x)
        packed[::3, 7] ^= 1
        return packed

    x = torch.randn(32, 256).numpy()
    assert_passes(lastbit.check(kernel, reference, (x,)))
    assert lastbit.check(spoilt, reference, (x,)).verdict == "wrong"


def test_gguf_dequantises():
    packed = gguf.quantize(torch.randn(32, 256).numpy(), gguf.GGMLQuantizationType.Q4_0)
    assert_passes(lastbit.check(lambda x: gguf.dequantize(x, gguf.GGMLQuantizationType.Q4_0), from_q4_0, (packed,)))
