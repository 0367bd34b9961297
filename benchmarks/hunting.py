"""Hunts on PyTorch's own kernels, where every alarm is either a false one or a fault of PyTorch."""

import time
from collections import Counter
from functools import partial

import torch
import torch.nn.functional as F
from timing import heading, name_of, row

import lastbit

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
M, IMAGE, HEADS = (16, 64), (2, 8, 12, 12), (2, 4, 16, 16)


def below(limit, *shape):
    return lambda dtype: torch.randint(limit, shape)


def unit(*shape):
    return lambda dtype: (0.05 + 0.9 * torch.rand(shape)).to(dtype)


def mask(*shape):
    return lambda dtype: torch.rand(shape) > 0.3


def segment_sums(x, lengths):
    return torch.stack([part.sum(0) for part in x.split(lengths.tolist())])


POINTWISE = (F.relu, F.gelu, F.silu, F.mish, F.softplus, F.hardswish, F.elu, F.logsigmoid, torch.tanh, torch.expm1)

# A function, and for each argument the shape of a normal tensor or a maker.
OPERATORS = {
    **{function.__name__: (function, M) for function in POINTWISE},
    "log": (torch.log, unit(*M)),
    "clamp": (lambda x, low=-0.5, high=1.5: x.clamp(low, high), M),
    "maximum": (torch.maximum, M, M),
    "logaddexp": (torch.logaddexp, M, M),
    "lerp": (torch.lerp, M, M, unit(*M)),
    "where": (torch.where, mask(*M), M, M),
    "sum": (lambda x, dim=1: x.sum(dim), M),
    "var": (lambda x, dim=1: x.var(dim), M),
    "amax": (lambda x, dim=1: x.amax(dim), M),
    "logsumexp": (lambda x, dim=1: x.logsumexp(dim), M),
    "vector_norm": (lambda x, p=2.0: torch.linalg.vector_norm(x, p, -1), M),
    "cumsum": (lambda x, dim=1: x.cumsum(dim), M),
    "topk": (lambda x, k=4: x.topk(k), M),
    "sort": (torch.sort, M),
    "softmax": (lambda x, dim=-1: x.softmax(dim), M),
    "log_softmax": (lambda x, dim=-1: x.log_softmax(dim), M),
    "matmul": (torch.matmul, (32, 32), (32, 32)),
    "linear": (F.linear, M, (24, 64), (24,)),
    "bmm": (torch.bmm, (4, 8, 16), (4, 16, 8)),
    "conv1d": (partial(F.conv1d, padding=1), (2, 4, 32), (6, 4, 3)),
    "conv2d": (partial(F.conv2d, stride=2), IMAGE, (4, 8, 3, 3), (4,)),
    "conv_transpose2d": (partial(F.conv_transpose2d, stride=2), IMAGE, (8, 4, 3, 3)),
    "avg_pool2d": (partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1), IMAGE),
    "max_pool2d": (partial(F.max_pool2d, kernel_size=2), IMAGE),
    "adaptive_avg_pool2d": (partial(F.adaptive_avg_pool2d, output_size=4), IMAGE),
    "interpolate": (partial(F.interpolate, scale_factor=2, mode="bilinear"), IMAGE),
    "layer_norm": (lambda x, w, b, eps=1e-5: F.layer_norm(x, w.shape, w, b, eps), M, (64,), (64,)),
    "rms_norm": (lambda x, w, eps=1e-6: F.rms_norm(x, w.shape, w, eps), M, (64,)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 4, w, b), IMAGE, (8,), (8,)),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), IMAGE, (8,), (8,)),
    "normalize": (F.normalize, M),
    "cross_entropy": (F.cross_entropy, M, below(64, 16)),
    "binary_cross_entropy_with_logits": (F.binary_cross_entropy_with_logits, M, unit(*M)),
    "huber_loss": (F.huber_loss, M, M),
    "attention": (partial(F.scaled_dot_product_attention, is_causal=True), HEADS, HEADS, HEADS),
    "masked attention": (F.scaled_dot_product_attention, HEADS, HEADS, HEADS, mask(16, 16)),
    "embedding": (F.embedding, below(50, 4, 6), (50, 16)),
    "gather": (lambda x, index: x.gather(1, index), M, below(64, 16, 8)),
    "index_add": (lambda x, index, new: x.index_add(0, index, new), M, below(16, 8), (8, 64)),
    "split and sum": (segment_sums, M, lambda dtype: torch.tensor([4, 4, 8])),
}


def false_alarms(tries: int, verbose: bool) -> None:
    """The dtypes take turns, and every second operator has its gradients judged too."""
    verdicts, calls, shared, start = Counter(), 0, 0, time.process_time()
    for nth, (name, (function, *specs)) in enumerate(OPERATORS.items()):
        torch.manual_seed(nth)
        dtype, grad = DTYPES[nth % 3], nth % 2 == 0
        inputs = [torch.randn(spec).to(dtype) if isinstance(spec, tuple) else spec(dtype) for spec in specs]
        found = lastbit.hunt(function, function, inputs, grad=grad, tries=tries)
        verdicts["passed" if found else found.verdict] += 1
        calls += sum(found.tried.values())
        shared += any(note.startswith("the reference fails too") for note in found.notes)
        if verbose or not found:
            shown = found.notes if found else [str(found).partition("\n\n")[0]]
            print(f"{name}, {name_of(dtype)}{', gradients' * grad}: {found.verdict}", *shown, sep="\n  ", flush=True)
    heading("Operators", "Calls judged", "Pass", "Fail", "Undecided", "Pass with a loss of their own", "CPU time")
    failing, seconds = verdicts["wrong"] + verdicts["lossy"], time.process_time() - start
    row(len(OPERATORS), calls, verdicts["passed"], failing, verdicts["undecided"], shared, f"{seconds:.0f} s")
