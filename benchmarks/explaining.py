"""How well, and how soon, `explain` finds the frameworks' own rounding."""

import functools
import itertools
import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle
import torch
import torch.nn.functional as F
from timing import best_times, heading, name_of, row

import lastbit

KINDS: dict[str, Callable[[torch.Tensor], Any]] = {
    "PyTorch": lambda x: x,
    "NumPy": lambda x: x.numpy(),
    "Paddle": lambda x: paddle.to_tensor(x.numpy()),
}
Shapes = Sequence[tuple[int, ...]]


def gradients() -> None:
    heading("PyTorch's gradient, from the built-in formula", "Equal bits on fresh inputs", "Search")
    for dtype in (torch.float16, torch.bfloat16):
        x, images = torch.randn(256, 1024).to(dtype), torch.randn(8, 16, 28, 28).to(dtype)
        norms = [(f"p = {p}", torch.linalg.vector_norm, "p_norm", (x, p, 1)) for p in (0.5, 1.5, 2, 2.3, 3)]
        pooling = ("pooling to 5 x 9", F.adaptive_avg_pool2d, "adaptive_avg_pool2d", (images, (5, 9)))
        for name, *call in itertools.chain(norms, [pooling]):
            start = time.perf_counter()
            why = lastbit.explain(*call, grad=True)
            row(f"{name}, {name_of(dtype)}", f"{why.matched:.2%}", f"{time.perf_counter() - start:.1f} s")


def measured(kernel: Callable[..., Any], reference: Callable[..., Any], kind: str, cases: Sequence[Shapes]) -> str:
    """The least share of equal bits over the cases, and the functions that were named."""
    shares, causes = [], set()
    for shapes in cases:
        inputs = tuple(KINDS[kind](torch.randn(shape)) for shape in shapes)
        why = lastbit.explain(kernel, reference, inputs)
        shares.append(why.matched)
        if named := re.search(r"(\w+) is what differs(.*) gives ([\d.]+%)", str(why)):
            causes.add(f"{named[3]} with `{named[1]}` {'borrowed' if 'Borrowed' in named[2] else 'freed'}")
        elif why.matched < 1:
            causes.add("no cause named")
    return "; ".join([f"{min(shares):.1%}", *sorted(causes)])


def numpy_softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    if isinstance(x, np.ndarray):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + np.float32(1e-5)) * weight + bias
    return (F if isinstance(x, torch.Tensor) else paddle.nn.functional).layer_norm(x, x.shape[-1:], weight, bias)


def float32_kernels() -> None:
    heading("Float32 kernel", *KINDS)
    P, tanh_gelu = paddle.nn.functional, functools.partial(F.gelu, approximate="tanh")
    tables = [[(64, 768)], [(37, 1001)], [(70, 100)], [(16, 5000)], [(3000, 67)]]
    products = [
        [(m, k), (k, n)] for m, k, n in [(64, 768, 64), (37, 1001, 29), (5, 100, 70), (256, 2048, 256), (1, 300, 50)]
    ]
    kernels: list[tuple[str, Sequence[Callable[..., Any] | None], Sequence[Shapes]]] = [
        ("`sum(0)`", [lambda x: x.sum(0)] * 3, tables),
        ("`sum(1)`", [lambda x: x.sum(1)] * 3, tables),
        ("`sum()`", [lambda x: x.sum()] * 3, tables),
        ("`mean(0)`", [lambda x: x.mean(0)] * 3, tables),
        ("`mean(1)`", [lambda x: x.mean(1)] * 3, tables),
        ("`mm`", [lambda a, b: a @ b] * 3, products),
        ("LayerNorm", [layer_norm] * 3, [[shape, shape[1:], shape[1:]] for (shape,) in tables[:3]]),
        ("Softmax", [lambda x: x.softmax(-1), numpy_softmax, P.softmax], tables[:3]),
        ("SiLU", [F.silu, lambda x: x / (1 + np.exp(-x)), P.silu], tables[:3]),
        ("GELU", [F.gelu, None, P.gelu], tables[:3]),
        (
            "GELU by `tanh`",
            [
                tanh_gelu,
                lambda x: 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))),
                lambda x: P.gelu(x, True),
            ],
            tables[:3],
        ),
    ]
    for name, functions, cases in kernels:
        reference = functions[0]
        assert reference
        row(name, *(measured(f, reference, kind, cases) if f else "" for f, kind in zip(functions, KINDS, strict=True)))


def alignment() -> None:
    heading("Float32 operator with its gradient", "Paddle", "PyTorch", "Search")
    P, rows, images = paddle.nn.functional, [(32, 128)], [(8, 16, 8, 8)]
    names = [
        "silu",
        "gelu",
        "softmax",
        "log_softmax",
        "tanh",
        "sigmoid",
        "softplus",
        "elu",
        "mish",
        "hardswish",
        "softsign",
        "normalize",
    ]
    pairs = [(name, getattr(P, name), getattr(F, name), rows) for name in names[2:]]
    pairs += [(name, getattr(P, name), functools.partial(getattr(F, name), dim=1), rows) for name in names[:2]]
    pairs += [
        ("mean", lambda x: x.mean(1), lambda x: x.mean(1), rows),
        ("var", lambda x: x.var(1), lambda x: x.var(1), rows),
        ("logsumexp", lambda x: x.logsumexp(1), lambda x: x.logsumexp(1), rows),
        ("divide", paddle.divide, torch.div, rows * 2),
        ("3-norm", lambda x: paddle.linalg.norm(x, 3.0, 1), lambda x: x.norm(3.0, 1), [(256, 64)]),
        ("pooling", lambda x: P.adaptive_avg_pool2d(x, 5), lambda x: F.adaptive_avg_pool2d(x, 5), images),
        ("instance_norm", P.instance_norm, F.instance_norm, images),
        ("layer_norm", layer_norm, layer_norm, [*rows, (128,), (128,)]),
        (
            "group_norm",
            lambda x, w, b: P.group_norm(x, 4, weight=w, bias=b),
            lambda x, w, b: F.group_norm(x, 4, w, b),
            [*images, (16,), (16,)],
        ),
    ]
    for name, ours, theirs, shapes in pairs:
        torch.manual_seed(0)
        inputs, start = [torch.randn(shape) for shape in shapes], time.perf_counter()
        sides = (ours, [KINDS["Paddle"](x) for x in inputs]), (theirs, inputs)
        shares = [lastbit.explain(kernel, theirs, tuple(tensors), grad=True).matched for kernel, tensors in sides]
        row(f"`{name}`", *(f"{share:.2%}" for share in shares), f"{time.perf_counter() - start:.1f} s")


def attention() -> None:
    heading("PyTorch's attention, 2 heads of 64", "Equal bits on fresh inputs", "Search")
    for keys, causal, dtype in [
        (256, False, torch.float16),
        (1024, False, torch.bfloat16),
        (1024, True, torch.bfloat16),
    ]:
        kernel, start = functools.partial(F.scaled_dot_product_attention, is_causal=causal), time.perf_counter()
        why = lastbit.explain(kernel, kernel, tuple(torch.randn(3, 1, 2, keys, 64).to(dtype)))
        name = f"{keys} keys, {'causal, ' * causal}{name_of(dtype)}"
        row(name, f"{why.matched:.2%}", f"{time.perf_counter() - start:.1f} s")


def matrix_units() -> None:
    heading("Simulating 512 x 512 x 512", "Time")
    for gpu, dtype in [
        ("v100", torch.float16),
        ("h100", torch.float16),
        ("h100", torch.float8_e4m3fn),
        ("mi300", torch.float16),
    ]:
        inputs = tuple(torch.randn(2, 512, 512).to(dtype))
        plan = lastbit.Plan.named(gpu, lambda a, b: a.float() @ b.float(), inputs)
        row(f"`{gpu}`, {name_of(dtype)}", f"{best_times([functools.partial(plan.run, *inputs)], 3)[0]:.2f} s")


def explaining() -> None:
    gradients()
    float32_kernels()
    alignment()
    attention()
    matrix_units()
