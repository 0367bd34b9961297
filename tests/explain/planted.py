"""Kernels with rounding points of our choosing, written in PyTorch. `r(name, value)` may round a value."""

import random

import torch
import torch.nn.functional as F


def softmax(r, x):
    shifted = r("shifted", x - x.amax(-1, keepdim=True))
    exponential = r("exponential", shifted.exp())
    total = r("total", exponential.sum(-1, keepdim=True))
    return exponential * r("reciprocal", 1 / total) if r.chooses("by reciprocal") else exponential / total


def layer_norm(r, x, weight, bias):
    centred = r("centred", x - r("mean", x.mean(-1, keepdim=True)))
    variance = r("variance", r("square", centred * centred).mean(-1, keepdim=True))
    shifted = r("shifted", variance + 1e-5)
    normalised = (
        centred / r("std", shifted.sqrt()) if r.chooses("by division") else centred * r("rstd", shifted.rsqrt())
    )
    return r("scaled", r("normalised", normalised) * weight) + bias


def rms_norm(r, x, weight):
    rstd = r("rstd", r("shifted", r("mean square", r("square", x * x).mean(-1, keepdim=True)) + 1e-5).rsqrt())
    return x * r("scale", rstd * weight) if r.chooses("weight first") else r("normalised", x * rstd) * weight


def swiglu(r, gate, up):
    denominator = r("denominator", 1 + r("exponential", (-gate).exp()))
    silu = gate * r("sigmoid", 1 / denominator) if r.chooses("by sigmoid") else gate / denominator
    return r("silu", silu) * up


def geglu(r, gate, up):
    gauss = r("cdf", 1 + r("erf", r("argument", gate * 0.5**0.5).erf()))
    return r("gelu", gate * 0.5 * gauss) * up


ROWS, VECTOR = (24, 200), (200,)
FAMILIES = {
    softmax: (lambda x: x.softmax(-1), [ROWS]),
    layer_norm: (lambda x, weight, bias: F.layer_norm(x, VECTOR, weight, bias), [ROWS, VECTOR, VECTOR]),
    rms_norm: (lambda x, weight: F.rms_norm(x, VECTOR, weight, 1e-5), [ROWS, VECTOR]),
    swiglu: (lambda gate, up: F.silu(gate) * up, [ROWS, ROWS]),
    geglu: (lambda gate, up: F.gelu(gate) * up, [ROWS, ROWS]),
}


class Plant:
    """One family under a random plan. It is the kernel."""

    def __init__(self, family, seed):
        self.family, self.random, self.choices = family, random.Random(seed), {}
        self.dtype = self.random.choice([torch.float16, torch.bfloat16])
        self.reference, self.shapes = FAMILIES[family]

    def chooses(self, name):
        return self.choices.setdefault(name, self.random.random() < 0.5)

    def inputs(self, seed):
        generator = torch.Generator().manual_seed(seed)
        return tuple((0.5 + 1.5 * torch.randn(shape, generator=generator)).to(self.dtype) for shape in self.shapes)

    def __call__(self, *inputs):
        def r(name, value):
            return value.to(self.dtype).float() if self.chooses(name) else value

        r.chooses = self.chooses
        return self.family(r, *(x.float() for x in inputs)).to(self.dtype)

    def __repr__(self):
        return f"{self.family.__name__} in {self.dtype}: {[name for name, chosen in self.choices.items() if chosen]}"
