"""Products, solvers, factorizations and Fourier transforms."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from lastbit._paddle.row import Row, binary, require, unary, under
from lastbit._paddle.values import Slot, filled, finite, held, numbers, within


def transposed(x: Any, flag: bool) -> Any:
    return x.mT if flag and x.ndim > 1 else x


def matmul(x: Any, y: Any, transpose_x: bool, transpose_y: bool) -> Any:
    return transposed(x, transpose_x) @ transposed(y, transpose_y)


def affine(x: Any, weight: Any, bias: Any) -> Any:
    if weight.ndim == 2 and bias is not None and bias.shape == weight.shape[1:]:
        return torch.nn.functional.linear(x, weight.mT, bias)
    return x @ weight if bias is None else x @ weight + bias


def tensordot(x: Any, y: Any, axes: Any) -> Any:
    if isinstance(axes, int):
        ours, theirs = list(range(x.ndim - axes, x.ndim)), list(range(axes))
    elif axes and isinstance(axes[0], (list, tuple)):
        ours, theirs = list(axes[0]), list(axes[1]) if len(axes) > 1 else []
    else:
        ours, theirs = list(axes), []
    # The shorter list goes on as the longer one does.
    ours, theirs = ours + theirs[len(ours) :], theirs + ours[len(theirs) :]
    require(all(isinstance(axis, int) and axis >= 0 for axis in ours + theirs), "these axes")
    return torch.tensordot(x, y, (ours, theirs))


def stft(
    x: Any,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: Any,
    center: bool,
    pad_mode: str,
    normalized: bool,
    onesided: bool | None,
) -> Any:
    window = x.real.new_ones(win_length or n_fft) if window is None else window
    return torch.stft(x, n_fft, hop_length, win_length, window, center, pad_mode, normalized, onesided, True)


def inner(x: Any, y: Any) -> Any:
    return x * y if x.ndim == 0 or y.ndim == 0 else torch.inner(x, y)


def cross(x: Any, y: Any, axis: int) -> Any:
    return torch.linalg.cross(x, y, dim=list(x.shape).index(3) if axis in (9, None) else axis)


def dominant(slot: Slot, call: Any) -> Any:
    """A heavy diagonal keeps a matrix well conditioned."""
    rows, columns = slot.shape[-2:]
    return np.tanh(np.nan_to_num(slot.values())) / max(rows, 1) + 2 * np.eye(rows, columns)


def definite(slot: Slot, call: Any) -> Any:
    values = dominant(slot, call)
    return (values + values.swapaxes(-1, -2)) / 2


def of_lower_rank(slot: Slot, call: Any) -> Any:
    """Singular values are 0 or at least 1, so that no tolerance is near one."""
    rows, columns = slot.shape[-2:]
    values = definite(slot, call) if rows == columns else dominant(slot, call) / 2 + np.eye(rows, columns)
    is_kept = np.arange(max(rows, columns)) < slot.random.integers(1, min(rows, columns) + 1, (*slot.shape[:-2], 1))
    return values * is_kept[..., :rows, None] * is_kept[..., None, :columns]


def matrix_rank(x: Any, tol: Any, hermitian: bool, atol: Any, rtol: Any) -> Any:
    limits = [limit for limit in (tol, atol, rtol) if limit is not None]
    require(all(torch.is_tensor(limit) or 1e-5 < limit < 0.25 for limit in limits), "this tolerance")
    require(x.numel() > 0, "an empty tensor")
    shape = torch.broadcast_shapes(x.shape[:-2], *(limit.shape for limit in limits if torch.is_tensor(limit)))
    return (torch.linalg.svdvals(x.detach()) > 0.5).sum(-1).expand(shape)


def triangular(slot: Slot, call: Any) -> Any:
    return (np.triu if call.upper else np.tril)(dominant(slot, call))


def solve(x: Any, y: Any, left: bool) -> Any:
    require(y.ndim == 1 or y.ndim >= x.ndim, "a batch of vectors")
    return torch.linalg.solve(x, y, left=left)


def triangular_solve(x: Any, y: Any, upper: bool, transpose: bool, unitriangular: bool) -> Any:
    return torch.linalg.solve_triangular(
        transposed(x, transpose), y, upper=upper != transpose, unitriangular=unitriangular
    )


def cov(x: Any, rowvar: bool, ddof: bool) -> Any:
    return torch.cov(transposed(x, not rowvar), correction=int(ddof))


def qr(x: Any, mode: str) -> Any:
    return torch.linalg.qr(x, mode)[1] if mode == "r" else tuple(torch.linalg.qr(x, mode))


def lu(x: Any, pivot: bool, get_infos: bool) -> Any:
    require(pivot and not get_infos, "these options")
    return tuple(torch.linalg.lu_factor(x))


def lu_unpack(x: Any, y: Any, unpack_ludata: bool, unpack_pivots: bool) -> Any:
    require(unpack_ludata and unpack_pivots, "results that are left unset")
    return tuple(torch.lu_unpack(x, y.int()))


def transform(name: str) -> Row:
    function = getattr(torch.fft, name)
    if name[-1] in "2n":
        return Row(lambda x, s, axes, norm: function(x, s, axes, norm), x=finite)
    return Row(lambda x, n, axis, norm: function(x, n, axis, norm), x=finite)


conditioned = filled(dominant)
# A rerun that changed single elements would break the symmetry.
symmetric = held(filled(definite))

ROWS = {
    "matmul": Row(matmul),
    "Tensor.__matmul__": binary(torch.matmul),
    "Tensor.__rmatmul__": Row(lambda x, y: y @ x),
    "mm": Row(lambda x, mat2: x @ mat2),
    "bmm": binary(torch.bmm),
    "mv": Row(lambda x, vec: torch.mv(x, vec)),
    "dot": Row(lambda x, y: (x * y).sum(-1, dtype=x.dtype)),
    "vecdot": Row(lambda x, y, axis: (x.conj() * y).sum(axis)),
    "inner": Row(inner),
    "outer": Row(lambda x, y: torch.outer(x.flatten(), y.flatten())),
    "kron": Row(lambda x, y: torch.kron(x.contiguous(), y.contiguous())),
    "cross": Row(cross),
    "addmm": Row(lambda addend, x, y, beta, alpha: torch.addmm(addend, x, y, beta=beta, alpha=alpha)),
    "einsum": Row(lambda equation, operands: torch.einsum(equation, *operands)),
    "tensordot": Row(tensordot, axes=numbers(lambda _, count: range(count))),
    "nn.functional.linear": Row(affine),
    "nn.functional.bilinear": Row(
        lambda x1, x2, weight, bias: (
            torch.einsum("bi,oij,bj->bo", x1, weight, x2) + (0 if bias is None else bias.flatten())
        )
    ),
    "signal.stft": Row(stft, window=held()),
    **under(
        "linalg",
        {
            "multi_dot": Row(lambda matrices: torch.linalg.multi_dot(matrices)),
            "matrix_power": Row(lambda x, n: torch.linalg.matrix_power(x, n), x=conditioned),
            "inv": unary(torch.linalg.inv, x=conditioned),
            "det": unary(torch.linalg.det, x=conditioned),
            "slogdet": Row(lambda x: torch.stack(torch.linalg.slogdet(x)), x=conditioned),
            "solve": Row(solve, x=conditioned),
            "triangular_solve": Row(triangular_solve, x=conditioned),
            "cholesky": Row(lambda x, upper: torch.linalg.cholesky(x, upper=upper), x=symmetric),
            "cholesky_solve": Row(lambda x, y, upper: torch.cholesky_solve(x, y, upper), y=held(conditioned)),
            "eigvalsh": Row(lambda x, UPLO: torch.linalg.eigvalsh(x, UPLO), x=symmetric),
            "eigh": Row(lambda x, UPLO: tuple(torch.linalg.eigh(x, UPLO)), x=symmetric),
            "eig": Row(lambda x: tuple(torch.linalg.eig(x)), x=finite),
            "eigvals": unary(torch.linalg.eigvals, x=finite),
            "qr": Row(qr, x=finite),
            "svd": Row(lambda x, full_matrices: tuple(torch.linalg.svd(x, full_matrices)), x=finite),
            "lu": Row(lu, x=finite),
            "lu_unpack": Row(
                lu_unpack, y=filled(lambda slot, call: slot.random.integers(0, call.x.shape[-2], slot.shape) + 1)
            ),
            "cholesky_inverse": Row(lambda x, upper: torch.cholesky_inverse(x, upper), x=held(filled(triangular))),
            "householder_product": Row(lambda x, tau: torch.linalg.householder_product(x, tau), x=finite, tau=finite),
            "matrix_exp": unary(torch.linalg.matrix_exp, x=conditioned),
            "svdvals": unary(torch.linalg.svdvals, x=finite),
            "pinv": unary(torch.linalg.pinv, x=conditioned),
            "cond": Row(lambda x, p: torch.linalg.cond(x, p), x=conditioned),
            "matrix_rank": Row(
                matrix_rank,
                x=held(filled(of_lower_rank)),
                **dict.fromkeys(("tol", "atol", "rtol"), held(within(0.01, 0.1))),
            ),
            "cov": Row(cov, x=finite),
            "corrcoef": Row(lambda x, rowvar: torch.corrcoef(transposed(x, not rowvar)), x=finite),
        },
    ),
    **{
        f"fft.{name}": transform(name)
        for kind in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
        for name in (kind, f"{kind}2", f"{kind}n")
    },
    "fft.fftshift": Row(lambda x, axes: torch.fft.fftshift(x, axes)),
    "fft.ifftshift": Row(lambda x, axes: torch.fft.ifftshift(x, axes)),
}
