"""`check` with gradients on a long recurrence and on a loss over many classes, at a tenth of their size and whole."""

import multiprocessing
import time
from functools import partial

import torch
import torch.nn.functional as F
from checks import added_memory
from rounded import Function, usual_check
from timing import best_times, heading, row
from torch import Tensor

import lastbit

Case = tuple[Function, Function, tuple[Tensor, ...]]
CHUNK = 50


def by_head(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2).to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]


def stepwise_delta_rule(*inputs: Tensor) -> Tensor:
    q, k, v, beta, gate = by_head(*inputs)
    state, outputs = v.new_zeros(*k.shape[:2], k.shape[-1], v.shape[-1]), []
    for step in range(k.shape[2]):
        key, state = k[:, :, step, :, None], state * gate[:, :, step, None, None].exp()
        change = (v[:, :, step] - (state * key).sum(-2)) * beta[:, :, step, None]
        state = state + key * change[:, :, None]
        outputs.append((q[:, :, step, None] @ state).squeeze(-2))
    return (torch.stack(outputs, 1) * k.shape[-1] ** -0.5).to(inputs[0].dtype)


def chunked_delta_rule(*inputs: Tensor) -> Tensor:
    """Rounds the factors of its products, as a kernel for matrix units does."""

    def rounded(x: Tensor) -> Tensor:
        return x.to(inputs[0].dtype).to(x.dtype)

    tensors, outputs = by_head(*inputs), []
    state = tensors[0].new_zeros(*tensors[0].shape[:2], inputs[1].shape[-1], inputs[2].shape[-1])
    one, above = torch.eye(CHUNK, dtype=state.dtype), torch.ones(CHUNK, CHUNK).triu(1).bool()
    for q, k, v, beta, gate in zip(*(x.split(CHUNK, 2) for x in tensors), strict=True):
        beta, gate = beta[..., None], gate.cumsum(-1)[..., None]
        decay = (gate - gate.mT).masked_fill(above, -torch.inf).exp()
        inverse = rounded(torch.linalg.solve_triangular(one + ((k * beta) @ k.mT * decay).tril(-1), one, upper=False))
        changes = rounded(inverse @ (v * beta) - rounded(inverse @ (k * beta * gate.exp())) @ rounded(state))
        outputs.append((q * gate.exp()) @ rounded(state) + rounded(q @ k.mT * decay) @ changes)
        state = state * gate[..., -1:, :].exp() + (k * (gate[..., -1:, :] - gate).exp()).mT @ changes
    return (torch.cat(outputs, 2).transpose(1, 2) * inputs[1].shape[-1] ** -0.5).to(inputs[0].dtype)


def delta_rule(tenths: int) -> Case:
    q, k, v = torch.randn(3, 2, 50 * tenths, 3, 60)
    beta, gate = torch.rand(2, *q.shape[:3])
    inputs = F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, beta.sigmoid(), F.logsigmoid(gate)
    return chunked_delta_rule, stepwise_delta_rule, tuple(x.half() for x in inputs)


def cross_entropy(tenths: int) -> Case:
    rows = 2048 * tenths // 10
    loss = partial(F.cross_entropy, target=torch.randint(32000, (rows,)))
    return loss, loss, (torch.randn(rows, 32000, dtype=torch.bfloat16),)


CASES = {"Gated delta rule, 2 x 500 x 3 x 60": delta_rule, "PyTorch's cross entropy, 2048 x 32000": cross_entropy}


def cost(name: str, tenths: int) -> tuple[str, float, float, int]:
    torch.manual_seed(0)
    lastbit.check(torch.exp, torch.exp, (torch.randn(4),), grad=True)
    case, results, start = CASES[name](tenths), [], time.perf_counter()
    added = added_memory(lambda: results.append(lastbit.check(*case, grad=True)))
    ours = time.perf_counter() - start
    return results[0].verdict, ours, best_times([partial(usual_check, *case, True)], 2)[0], added


def long_cases() -> None:
    heading("With gradients", "Verdict", "`check`", "By hand", "Times slower", "Growth", "Added memory", "Growth")
    # A process of its own for each, so that no freed memory of another is reused.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in CASES:
            (_, short, _, little), (verdict, long, by_hand, much) = (pool.apply(cost, (name, n)) for n in (1, 10))
            times = f"{long:.1f} s", f"{by_hand:.2f} s", f"{long / by_hand:.1f}", f"{long / short:.1f}"
            row(name, f"`{verdict}`", *times, f"{much / 2**30:.2f} GiB", f"{much / little:.1f}")
