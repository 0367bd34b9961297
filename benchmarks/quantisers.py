"""References for block-scaled formats, written from their definitions. The tests use them too."""

from typing import Any

import torch

import lastbit

Tensor = torch.Tensor

# The largest value, its exponent, and the fraction bits.
ELEMENTS = {"e4m3": (448, 8, 3), "e5m2": (57344, 15, 2), "e2m1": (6, 2, 1), "e3m2": (28, 4, 2), "e2m3": (7.5, 2, 3)}


def blocks(x: Tensor, size: int = 32) -> Tensor:
    return x.float().unflatten(-1, (-1, size))


def pack(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def shared_exponent(top: Tensor, element: str, rule: str) -> Tensor:
    largest, emax, fraction_bits = ELEMENTS[element]
    rules = {
        "floor": lambda: top.log2().floor() - emax,
        "ceil": lambda: top.log2().ceil() - emax,
        "rceil": lambda: (top / largest).log2().ceil(),
        "even": lambda: (parts := top.frexp())[1] - 1.0 + (2 * parts[0] >= 2 - 2 ** -(fraction_bits + 1)) - emax,
        "quotient": lambda: (top / largest).log2().floor(),
        "bare": lambda: top.log2().floor(),
    }
    return rules[rule]().clamp(-127, 127)


def mx(x: Tensor, element: str = "e4m3", rule: str = "floor", **cast: Any) -> tuple[Tensor, Tensor]:
    """The e8m0 scales, and the codes: float8 values, or bytes."""
    scale = shared_exponent(blocks(x).abs().amax(-1, keepdim=True), element, rule).exp2()
    codes = lastbit.quantize(blocks(x) / scale, element, **{"saturate": True, **cast}, codes=True).flatten(-2)
    dtype = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}.get(element, torch.uint8)
    return scale.squeeze(-1).to(torch.float8_e8m0fnu), (pack(codes) if element == "e2m1" else codes).view(dtype)


def from_mx(scale: Tensor, codes: Tensor, element: str = "e4m3") -> Tensor:
    codes = unpack(codes) if element == "e2m1" else codes.view(torch.uint8)
    return (blocks(lastbit.dequantize(codes, element)) * scale.float()[..., None]).flatten(-2)


def as_mx(x: Tensor, element: str = "e4m3", rule: str = "floor") -> Tensor:
    return from_mx(*mx(x, element, rule), element)


def tensor_scale(x: Tensor) -> Tensor:
    return x.float().abs().max() / (448 * 6)


def nvfp4(x: Tensor, overall: Tensor) -> tuple[Tensor, Tensor]:
    scale = (blocks(x, 16).abs().amax(-1) / 6 / overall).clamp(2**-6, 448).to(torch.float8_e4m3fn)
    codes = lastbit.quantize(blocks(x, 16) / (scale.float() * overall)[..., None], "e2m1", codes=True)
    return scale, pack(codes.flatten(-2))


def from_nvfp4(scale: Tensor, packed: Tensor, overall: Tensor | float) -> Tensor:
    return (blocks(lastbit.dequantize(unpack(packed), "e2m1"), 16) * scale.float()[..., None]).flatten(-2) * overall


def as_nvfp4(x: Tensor) -> Tensor:
    return from_nvfp4(*nvfp4(x, tensor_scale(x)), tensor_scale(x))


def as_fp8(x: Tensor, dim: Any = ()) -> Tensor:
    scale = x.float().abs().amax(dim, keepdim=True) / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def as_integers(x: Tensor, largest: int, dim: Any = -1) -> Tensor:
    scale = x.float().abs().amax(dim, keepdim=True) / largest
    return (x.float() / scale).round() * scale
