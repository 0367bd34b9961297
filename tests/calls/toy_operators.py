"""The fused operators of accelerators, for the toy device. Each backward pass is autograd's."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F

aten = torch.ops.aten
# A workspace holds the number of the call that made it.
CALLS = []
# The operators that were given values on which CUDA's kernels assert.
ASSERTED = []
# A test plants a bug with it.
RMS_NORM = SimpleNamespace(factor=1.0)


def vjp(function, inputs, upstream):
    """Inside a device's operator, autograd has to be let back in."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        leaves = [x.detach().requires_grad_() for x in inputs]
        pairs = [(y, g) for y, g in zip(function(*leaves), upstream, strict=True) if g is not None]
        return torch.autograd.grad([y for y, _ in pairs], leaves, [g for _, g in pairs])


def workspace(state, gates, *inputs):
    CALLS.append(inputs)
    return torch.full((len(state), gates * state.shape[1]), len(CALLS) - 1.0)


def biased(gates, bias):
    return gates if bias is None else gates + bias


def lstm(gates, cell):
    i, f, g, o = gates.chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def lstm_cell(given, recalled, cell, given_bias=None, recalled_bias=None):
    gates = biased(given, given_bias) + biased(recalled, recalled_bias)
    return *lstm(gates, cell), workspace(cell, 4, gates, cell)


def lstm_cell_backward(grad_hy, grad_cy, cx, cy, saved, has_bias):
    gates, cell = vjp(lstm, CALLS[int(saved[0, 0])], (grad_hy, grad_cy))
    return gates, cell, gates.sum(0) if has_bias else None


def gru(given, recalled, state):
    (r, z, n), (hr, hz, hn) = given.chunk(3, 1), recalled.chunk(3, 1)
    return (torch.lerp((n + (r + hr).sigmoid() * hn).tanh(), state, (z + hz).sigmoid()),)


def gru_cell(given, recalled, state, given_bias=None, recalled_bias=None):
    inputs = (biased(given, given_bias), biased(recalled, recalled_bias), state)
    return *gru(*inputs), workspace(state, 5, *inputs)


def gru_cell_backward(upstream, saved, has_bias):
    given, recalled, state = vjp(gru, CALLS[int(saved[0, 0])], (upstream,))
    return given, recalled, state, *((given.sum(0), recalled.sum(0)) if has_bias else (None, None))


def batch_norm_backward(x, upstream, weight, mean, variance, saved_mean, saved_rstd, eps):
    saved = (saved_mean, saved_rstd)
    return aten.native_batch_norm_backward(upstream, x, weight, mean, variance, *saved, True, eps, [True] * 3)


def attend(q, k, v, bias):
    scores = q @ k.mT / q.shape[-1] ** 0.5 + bias
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def efficient_attention(q, k, v, bias, *_, **__):
    output, logsumexp = attend(q, k, v, bias)
    return output, F.pad(logsumexp, (0, -q.shape[2] % 32)), torch.tensor(0), torch.tensor(0)


def overrideable_attention(q, k, v, bias, *_, **__):
    return *attend(q, k, v, bias), None, None, q.shape[2], k.shape[2], torch.tensor(0), torch.tensor(0), None


def attention_backward(upstream, q, k, v, bias, *_, **__):
    return vjp(attend, (q, k, v, bias), (upstream, None))


def from_lower_right(q, k, v):
    is_seen = torch.ones(q.shape[2], k.shape[2]).tril(k.shape[2] - q.shape[2]).bool()
    output, logsumexp = attend(q, k, v, torch.where(is_seen | ~is_seen.any(-1, keepdim=True), 0, -torch.inf))
    return output * is_seen.any(-1, keepdim=True), logsumexp


def flash_attention(q, k, v, *_, **__):
    """Always causal."""
    nothing = torch.empty(0)
    return *from_lower_right(q, k, v), None, None, q.shape[2], k.shape[2], torch.tensor(0), torch.tensor(0), nothing


def flash_attention_backward(upstream, q, k, v, *_, **__):
    return vjp(from_lower_right, (q, k, v), (upstream, None))


def asserting(op):
    def call(*args, **kwargs):
        try:
            return op(*args, **kwargs)
        except (RuntimeError, IndexError):
            ASSERTED.append(op)
            raise RuntimeError("CUDA error: device-side assert triggered") from None

    return call


def batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    """As CUDA's, it gives statistics in evaluation too."""
    y, *statistics = aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    return y, *(statistics if training else (mean.clone(), (variance + eps).rsqrt()))


def embedding_bag(weight, indices, offsets, *settings):
    """As CUDA's, it gives each index's bag and each bag's size in every mode."""
    sizes = torch.diff(offsets, append=torch.tensor([len(indices)]))
    return aten._embedding_bag(weight, indices, offsets, *settings)[0], sizes.repeat_interleave(sizes), sizes, sizes[:0]


def rms_norm(x, shape, weight, eps):
    rstd = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * rstd * weight * RMS_NORM.factor, rstd


def block_product(a, b, of_a, of_b, dtype):
    """Each scale has the summed axis last, and a row for each of its factor's rows or for each 128."""

    def scaled(x, scales):
        rows = torch.arange(len(x)) // (1 if len(scales) == len(x) else 128)
        return x.float() * scales[rows[:, None], torch.arange(x.shape[1]) // 128]

    return (scaled(a, of_a) @ scaled(b.T, of_b).T).to(dtype)


def scaled_mm(a, b, of_a, of_b, bias, of_result, dtype, *_):
    return block_product(a, b, of_a, of_b.T, dtype)


def scaled_mm_v2(a, b, of_a, recipe_a, _a, of_b, recipe_b, _b, bias, dtype, *_):
    sides = ((of_a[0], recipe_a[0]), (of_b[0], recipe_b[0]))
    return block_product(a, b, *(x.T if n == F.ScalingType.BlockWise128x128.value else x for x, n in sides), dtype)


FUSED = {
    **{op: asserting(op) for op in (aten.binary_cross_entropy.default, aten.index.Tensor)},
    aten.native_batch_norm.default: batch_norm,
    aten._native_batch_norm_legit_no_training.default: lambda *args: batch_norm(*args[:5], False, *args[5:]),
    aten._embedding_bag.default: embedding_bag,
    aten._fused_rms_norm.default: rms_norm,
    aten._scaled_mm.default: scaled_mm,
    aten._scaled_mm_v2.default: scaled_mm_v2,
    aten._scaled_dot_product_flash_attention.default: flash_attention,
    aten._scaled_dot_product_flash_attention_backward.default: flash_attention_backward,
    aten._thnn_fused_lstm_cell.default: lstm_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: lstm_cell_backward,
    aten._thnn_fused_gru_cell.default: gru_cell,
    aten._thnn_fused_gru_cell_backward.default: gru_cell_backward,
    aten.miopen_batch_norm.default: aten.native_batch_norm,
    aten.miopen_batch_norm_backward.default: batch_norm_backward,
    aten._scaled_dot_product_efficient_attention.default: efficient_attention,
    aten._scaled_dot_product_efficient_attention_backward.default: attention_backward,
    aten._scaled_dot_product_fused_attention_overrideable.default: overrideable_attention,
    aten._scaled_dot_product_fused_attention_overrideable_backward.default: attention_backward,
}
