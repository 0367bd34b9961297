"""Models of eight published bugs in quantised kernels, judged by lastbit and by three projects' tolerances."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import quantisers as q
import torch
from timing import heading, row

import lastbit

Tensor = torch.Tensor
FP8 = torch.float8_e4m3fn


@dataclass
class Bug:
    source: str
    faulty: Callable[..., Any]
    repaired: Callable[..., Any]
    reference: Callable[..., Any]
    inputs: Callable[[], tuple[Tensor, ...]]
    bits: int
    # For a quantiser: from its outputs back to values. The tolerances see those.
    restored: Callable[..., Tensor] | None = None


def activations() -> tuple[Tensor]:
    return (torch.randn(128, 512).bfloat16(),)


def mx_by_bits(x: Tensor, element: str, less: int = 0, ties: str | None = None) -> tuple[Tensor, Tensor]:
    """The floor rule as kernels write it, on the maximum's exponent field."""
    top = q.blocks(x).abs().amax(-1, keepdim=True)
    biased = ((top.view(torch.int32) >> 23) - q.ELEMENTS[element][1] + less).clamp(0, 254)
    scaled = q.blocks(x) * ((254 - biased) << 23).view(torch.float32)
    codes = lastbit.quantize(scaled, element, rounding=ties, saturate=True, codes=True).flatten(-2)
    scale = biased.squeeze(-1).to(torch.uint8).view(torch.float8_e8m0fnu)
    return scale, q.pack(codes) if element == "e2m1" else codes.view(FP8)


def software_cast(x: Tensor, faulty: bool) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    scaled = x.float() / scale
    step = (scaled.abs().log2().floor().clamp(min=-6) - 3).exp2()
    if faulty:
        size = torch.where(scaled.abs() >= 256, 448, (scaled.abs() / step + 0.5).floor() * step)
        return scale, size.copysign(scaled).to(FP8)
    return scale, ((scaled / step).round() * step).clamp(-448, 448).to(FP8)


def per_token(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(-1, keepdim=True) / 448
    return scale, (x.float() / scale).clamp(-448, 448).to(FP8)


def nvfp4_operands() -> tuple[Tensor, ...]:
    weight = torch.randn(96, 512) * 0.02
    return (torch.randn(16, 512) * 2).half(), *q.nvfp4(weight, q.tensor_scale(weight)), q.tensor_scale(weight)


def nvfp4_product(x: Tensor, scale: Tensor, packed: Tensor, overall: Tensor) -> Tensor:
    return (x.float() @ q.from_nvfp4(scale, packed, overall).T).to(x.dtype)


def scaled_last(x: Tensor, scale: Tensor, packed: Tensor, overall: Tensor, faulty: bool) -> Tensor:
    product = x.float() @ q.from_nvfp4(scale, packed, 1).T
    return ((product.half() if faulty else product) * overall).to(x.dtype)


def padded_tiles(x: Tensor, scale: Tensor, packed: Tensor, overall: Tensor, faulty: bool) -> Tensor:
    """Pads the summed axis to whole tiles, the data with zeros. Stale memory holds NaN, as lastbit fills it."""
    scales = torch.full((len(scale), scale.shape[1] + 4), torch.nan if faulty else 0).to(FP8)
    scales[:, :-4] = scale
    pad = torch.nn.functional.pad
    return nvfp4_product(pad(x, (0, 64)), scales, pad(packed, (0, 32)), overall)


def long_context() -> tuple[Tensor, Tensor]:
    """Attention weights before they are normalised, and values with a mean."""
    scores = torch.randn(16, 16384) / 2
    return (scores - scores.amax(-1, keepdim=True)).exp().to(FP8), (torch.randn(16384, 64) + 1).to(FP8)


def weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    return (weights.float() @ values.float() / weights.float().sum(-1, keepdim=True)).bfloat16()


def on_unit(name: str) -> Callable[..., Tensor]:
    return lambda *inputs: lastbit.Plan.named(name, weighted_sum, inputs).run(*inputs)


def gptq_operands() -> tuple[Tensor, ...]:
    packed, zeros = torch.randint(256, (96, 256), dtype=torch.uint8), torch.randint(6, 10, (96, 4), dtype=torch.uint8)
    return torch.randn(16, 512).half(), packed, q.pack(zeros), (torch.rand(96, 4) / 200 + 0.002).half()


def gptq(x: Tensor, packed: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
    weight = (q.blocks(q.unpack(packed), 128) - q.unpack(zeros)[..., None]) * scales[..., None]
    return (x.float() @ weight.flatten(1).T).to(x.dtype)


def gptq_in_half(x: Tensor, packed: Tensor, zeros: Tensor, scales: Tensor, added: int) -> Tensor:
    weight = (q.blocks(q.unpack(packed), 128) - (q.unpack(zeros) + added)[..., None]).to(x.dtype) * scales[..., None]
    return (x.float() @ weight.flatten(1).float().T).to(x.dtype)


def pair(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return partial(function, faulty=True), partial(function, faulty=False)


mxfp4, mxfp4_kernel, from_mxfp4 = (partial(function, element="e2m1") for function in (q.mx, mx_by_bits, q.from_mx))
mxfp8_kernel = partial(mx_by_bits, element="e4m3")

BUGS = {
    "MXFP4 scale from floor(log2(amax / 6))": Bug(
        "vLLM 43557", partial(mxfp4, rule="quotient"), mxfp4_kernel, mxfp4, activations, 4, from_mxfp4
    ),
    "MXFP8 scale without emax": Bug(
        "vLLM 53110", partial(mxfp8_kernel, less=8), mxfp8_kernel, q.mx, activations, 8, q.from_mx
    ),
    "MXFP4 rounds ties up": Bug(
        "aiter 2247", partial(mxfp4_kernel, ties="ties_away"), mxfp4_kernel, mxfp4, activations, 4, from_mxfp4
    ),
    "e4m3 cast saturates the top binade": Bug(
        "SGLang 40581", *pair(software_cast), per_token, activations, 8, lambda scale, codes: codes.float() * scale
    ),
    "NVFP4 in float16 before the overall scale": Bug(
        "vLLM 37135", *pair(scaled_last), nvfp4_product, nvfp4_operands, 4
    ),
    "NVFP4 reads unwritten padding scales": Bug("vLLM 45741", *pair(padded_tiles), nvfp4_product, nvfp4_operands, 4),
    "Hopper's fp8 total is never promoted": Bug(
        "flash-attention 2250", on_unit("h100"), on_unit("h100:promote=128"), weighted_sum, long_context, 8
    ),
    "GPTQ v2 zeros read as v1": Bug(
        "vLLM 26092", partial(gptq_in_half, added=1), partial(gptq_in_half, added=0), gptq, gptq_operands, 4
    ),
}


def tolerances(bug: Bug, kernel: Callable[..., Any], inputs: tuple[Tensor, ...]) -> list[bool]:
    """Whether vLLM's, FlashInfer's and DeepGEMM's GEMM tolerances pass it. The last two look at unquantised values."""
    values = (lambda outputs: bug.restored(*outputs)) if bug.restored else (lambda output: output)
    y, expected = (values(function(*inputs)).double().flatten() for function in (kernel, bug.reference))
    exact = inputs[0].double().flatten() if bug.restored else expected
    rtol, atol, cosine, difference = (0.5, 0.15, 0.99, 0.001) if bug.bits == 8 else (0.1, 0.1, 0.97, 0.02)
    return [
        torch.allclose(y, expected, rtol, atol),
        bool(torch.cosine_similarity(y, exact, 0) > cosine),
        bool((y - exact).square().sum() / (y.square() + exact.square()).sum() < difference),
    ]


def real_bugs(seeds: int) -> None:
    """Each cell has the faulty kernel's result, and then the repaired one's."""
    heading("Bug", "Report", "lastbit", "vLLM", "FlashInfer", "DeepGEMM")
    for name, bug in BUGS.items():
        cells: list[list[set[str]]] = [[set(), set()] for _ in range(4)]
        for seed in range(seeds):
            torch.manual_seed(seed)
            inputs = bug.inputs()
            for side, kernel in enumerate((bug.faulty, bug.repaired)):
                others = ["passes" if passes else "fails" for passes in tolerances(bug, kernel, inputs)]
                for cell, result in zip(
                    cells, [lastbit.check(kernel, bug.reference, inputs).verdict, *others], strict=True
                ):
                    cell[side].add(result)
        row(name, bug.source, *(", ".join(" or ".join(sorted(side)) for side in cell) for cell in cells))
