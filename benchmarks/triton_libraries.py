"""Judges Triton kernels of Liger-Kernel, flash-linear-attention and Inductor in bfloat16, with gradients, on a CPU.

It needs `pip install liger-kernel==0.8.7 fla-core==0.6.2`. Arguments choose kernels by parts of their names.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, wraps

import torch
import torch._inductor.config
import torch.nn.functional as F
from timing import heading, row
from torch import Tensor
from torch.utils._pytree import tree_map_only

import lastbit

ROWS, WIDTH, CLASSES, EPS = 24, 768, 3000, 1e-6
# Batch, tokens, heads and a head's width. The tokens fill one chunk of 64 and a part of the next.
HEADS = (1, 80, 2, 32)


@dataclass
class Case:
    name: str
    kernel: Callable
    reference: Callable
    inputs: tuple[Tensor, ...]
    grad: bool | tuple[str, ...] = True
    check_dtype: bool = True


def normal(*shape: int, scale: float = 1, mean: float = 0) -> Tensor:
    return (torch.randn(shape) * scale + mean).bfloat16()


def rows(count: int = 1) -> list[Tensor]:
    return [normal(ROWS, WIDTH) for _ in range(count)]


def gain(width: int = WIDTH) -> Tensor:
    return normal(width, scale=0.2, mean=1)


def targets() -> Tensor:
    return torch.randint(CLASSES, (ROWS,)).index_fill(0, torch.tensor([3, 17]), -100)


def angles(tokens: int, width: int) -> tuple[Tensor, Tensor]:
    turns = torch.outer(torch.arange(tokens), 1e4 ** -(torch.arange(0, width, 2) / width))
    return turns.cos().bfloat16(), turns.sin().bfloat16()


def in_float32(function: Callable) -> Callable:
    """A reference that computes in float32 at least, and rounds each result once."""

    def widen(x: Tensor) -> Tensor:
        return x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x

    @wraps(function)
    def reference(*inputs):
        return tree_map_only(Tensor, lambda y: y.to(inputs[0].dtype), function(*map(widen, inputs)))

    return reference


def first(kernel: Callable, **options) -> Callable:
    return lambda *inputs: kernel(*inputs, **options)[0]


@in_float32
def unit_rms(x):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt()


def rms_norm(x, weight):
    return unit_rms(x) * weight


def add_rms_norm(x, residual, weight):
    return rms_norm(x + residual, weight), x + residual


def layer_norm(x, weight, bias):
    return F.layer_norm(x, x.shape[-1:], weight, bias, EPS)


def group_norm(x, weight, bias):
    return F.group_norm(x, 4, weight, bias, EPS)


@in_float32
def poly_norm(x, weight, bias):
    return weight[0] * unit_rms(x**3) + weight[1] * unit_rms(x**2) + weight[2] * unit_rms(x) + bias


@in_float32
def gated_rms_norm(x, gate, weight):
    return rms_norm(x, weight) * F.silu(gate)


@in_float32
def l2_norm(x):
    return x * (x.square().sum(-1, keepdim=True) + EPS).rsqrt()


def dynamic_tanh(x, alpha, weight, bias):
    return (alpha * x).tanh() * weight + bias


def softmax(x):
    return x.softmax(-1)


def swiglu(gate, up):
    return F.silu(gate) * up


def geglu(gate, up):
    return F.gelu(gate, approximate="tanh") * up


def rotate(x, cos, sin):
    left, right = x.chunk(2, -1)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], -1)


def rope(q, k, cos, sin):
    return rotate(q, cos, sin), rotate(k, cos, sin)


@in_float32
def cross_entropy(logits, target):
    return F.cross_entropy(logits, target)


@in_float32
def capped_cross_entropy(logits, target):
    return F.cross_entropy(30 * (logits / 30).tanh(), target, label_smoothing=0.1)


def linear_cross_entropy(x, weight, target):
    return cross_entropy(x @ weight.T, target)


@in_float32
def kl_divergence(log_q, p):
    return (p * (p.clamp(min=1e-10).log() - log_q)).sum() / len(p)


@in_float32
def convolution(x, weight, bias):
    padded = F.pad(x.mT, (weight.shape[1] - 1, 0))
    return F.silu(F.conv1d(padded, weight[:, None], bias, groups=len(weight))).mT


@in_float32
def gated_attention(q, k, v, gate):
    state, outputs = 0, []
    for query, key, value, decay in zip(*(x.unbind(1) for x in (q, k, v, gate.exp())), strict=True):
        state = state * decay[..., None] + key[..., None] * value[..., None, :]
        outputs.append((query[..., None] * state).sum(-2))
    return torch.stack(outputs, 1) * q.shape[-1] ** -0.5


@in_float32
def delta_rule(q, k, v, beta):
    state, outputs = 0, []
    for query, key, value, rate in zip(*(x.unbind(1) for x in (q, k, v, beta)), strict=True):
        change = (value - (state * key[..., None]).sum(-2)) * rate[..., None]
        state = state + key[..., None] * change[..., None, :]
        outputs.append((query[..., None] * state).sum(-2))
    return torch.stack(outputs, 1) * q.shape[-1] ** -0.5


def liger() -> Iterator[Case]:
    from liger_kernel.transformers import functional as ops

    def rope_kernel(q, k, cos, sin):
        return ops.liger_rope(q, k, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2))

    yield Case("rms_norm", partial(ops.liger_rms_norm, eps=EPS), rms_norm, (*rows(), gain()))
    yield Case("add_rms_norm", partial(ops.liger_fused_add_rms_norm, eps=EPS), add_rms_norm, (*rows(2), gain()))
    yield Case("layer_norm", partial(ops.liger_layer_norm, eps=EPS), layer_norm, (*rows(), gain(), normal(WIDTH)))
    kernel = partial(ops.liger_group_norm, num_channels=16, num_groups=4, eps=EPS)
    # This one is truly `lossy`: it sums the gradients of weight and bias over the batch by atomic adds in bfloat16.
    yield Case("group_norm", kernel, group_norm, (normal(32, 16, 49), gain(16), normal(16)))
    yield Case("poly_norm", ops.liger_poly_norm, poly_norm, (*rows(), gain(3), normal()))
    yield Case("dyt", ops.liger_dyt, dynamic_tanh, (*rows(), gain(1), gain(), normal(WIDTH)))
    yield Case("softmax", ops.liger_softmax, softmax, (*rows(),))
    yield Case("swiglu", ops.liger_swiglu, swiglu, (*rows(2),))
    yield Case("geglu", ops.liger_geglu, geglu, (*rows(2),))
    yield Case("relu_squared", ops.liger_relu_squared, lambda x: x.relu().square(), (*rows(),))
    yield Case("rope", rope_kernel, rope, (normal(2, 4, 24, 64), normal(2, 2, 24, 64), *angles(24, 64)), ("q", "k"))
    loss = normal(ROWS, CLASSES, scale=2), targets()
    yield Case("cross_entropy", ops.liger_cross_entropy, cross_entropy, loss)
    kernel = partial(ops.liger_cross_entropy, softcap=30.0, label_smoothing=0.1)
    yield Case("capped_cross_entropy", kernel, capped_cross_entropy, loss)
    inputs = normal(ROWS, 64), normal(CLASSES, 64, scale=0.125), targets()
    yield Case(
        "linear_cross_entropy", ops.liger_fused_linear_cross_entropy, linear_cross_entropy, inputs, check_dtype=False
    )
    inputs = normal(ROWS, CLASSES).log_softmax(-1), normal(ROWS, CLASSES).softmax(-1)
    kernel = partial(ops.liger_kl_div, reduction="batchmean")
    yield Case("kl_div", kernel, kl_divergence, inputs, ("log_q",), check_dtype=False)


def fla() -> Iterator[Case]:
    from fla.modules import activations
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.fused_cross_entropy import cross_entropy_loss
    from fla.modules.norm import fused_norm_gate, l2norm, layernorm
    from fla.modules.rotary import rotary_embedding
    from fla.ops.delta_rule import chunk_delta_rule, fused_recurrent_delta_rule
    from fla.ops.gla import chunk_gla, fused_recurrent_gla

    def token_losses(logits, target):
        return F.cross_entropy(logits.float(), target, reduction="none")

    def rotary(x, cos, sin):
        return rotate(x, cos[:, None], sin[:, None])

    yield Case("rms_norm", partial(layernorm.rms_norm, bias=None, eps=EPS), rms_norm, (*rows(), gain()))
    yield Case("layer_norm", partial(layernorm.layer_norm, eps=EPS), layer_norm, (*rows(), gain(), normal(WIDTH)))
    kernel = partial(fused_norm_gate.rms_norm_gated, bias=None, eps=EPS)
    yield Case("gated_rms_norm", kernel, gated_rms_norm, (*rows(2), gain()))
    yield Case("l2_norm", l2norm.l2norm, l2_norm, (normal(*HEADS),))
    yield Case("swiglu", activations.swiglu, swiglu, (*rows(2),))
    yield Case("logsigmoid", activations.logsigmoid, F.logsigmoid, (*rows(),))
    yield Case("rotary", rotary_embedding, rotary, (normal(2, 24, 4, 64), *angles(24, 64)), ("x",))
    inputs = normal(2, 80, 96), normal(96, 4, scale=0.5), normal(96)
    yield Case("convolution", first(causal_conv1d, activation="silu"), convolution, inputs)
    yield Case("cross_entropy", first(cross_entropy_loss), token_losses, (normal(ROWS, CLASSES, scale=2), targets()))
    q, k, v, gate = normal(4, *HEADS)
    inputs = q, k, v, F.logsigmoid(gate) / 16
    yield Case("recurrent_gla", first(fused_recurrent_gla), gated_attention, inputs)
    yield Case("chunk_gla", first(chunk_gla), gated_attention, inputs)
    yield Case("chunk_gla_fast_decay", first(chunk_gla), gated_attention, (q, k, v, F.logsigmoid(gate)))
    inputs = l2_norm(q), l2_norm(k), v, normal(*HEADS[:3]).sigmoid()
    yield Case("recurrent_delta_rule", first(fused_recurrent_delta_rule), delta_rule, inputs)
    yield Case("chunk_delta_rule", first(chunk_delta_rule), delta_rule, inputs)


def inductor() -> Iterator[Case]:
    for function, inputs, grad in (
        (add_rms_norm, (*rows(2), gain()), True),
        (layer_norm, (*rows(), gain(), normal(WIDTH)), True),
        (softmax, (*rows(),), True),
        (geglu, (*rows(2),), True),
        (rope, (normal(2, 4, 24, 64), normal(2, 2, 24, 64), *angles(24, 64)), ("q", "k")),
        (cross_entropy, (normal(ROWS, CLASSES, scale=2), targets()), True),
    ):
        kernel = torch.compile(function, dynamic=False)
        yield Case(function.__name__, kernel, function, inputs, grad)


def cases() -> Iterator[tuple[str, Case]]:
    """To be used inside `lastbit.emulate`, since the libraries ask for a GPU when they are imported."""
    torch._inductor.config.cpu_backend = "triton"
    torch._inductor.config.compile_threads = 1
    for library in (liger, fla, inductor):
        torch.manual_seed(0)
        # All inputs are drawn before any check, so that a filter does not change them.
        for case in list(library()):
            yield f"{library.__name__}.{case.name}", case


def judge(case: Case):
    return lastbit.check(case.kernel, case.reference, case.inputs, grad=case.grad, check_dtype=case.check_dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("filters", nargs="*", default=[""], help="parts of names, such as fla. or rms_norm")
    filters = parser.parse_args().filters
    verdicts: Counter[str] = Counter()
    exact_runs, total_seconds = 0, 0.0
    heading("Kernel", "Verdict", "Exact run", "Seconds", "Reason")
    with lastbit.emulate("h100"):
        for name, case in cases():
            if not any(part in name for part in filters):
                continue
            start = time.perf_counter()
            result = judge(case)
            seconds, exact = time.perf_counter() - start, "exact" in result.steps
            row(name, result.verdict, "yes" if exact else "no", f"{seconds:.1f}", result.reason.partition("\n")[0])
            verdicts[result.verdict] += 1
            exact_runs, total_seconds = exact_runs + exact, total_seconds + seconds
    if not verdicts:
        parser.error(f"no kernel's name contains {' or '.join(filters)}")
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    row(f"All {verdicts.total()}", counts, exact_runs, f"{total_seconds:.0f}", "")


if __name__ == "__main__":
    main()
