"""From "Paddle's float32 sum and PyTorch's differ" to C that has PyTorch's bits. It needs a C compiler."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import paddle
import torch

import lastbit


def row_sums(x):
    return x.sum(1)


def equal_share(ours, theirs):
    return f"{lastbit.compare(np.asarray(ours), np.asarray(theirs)).bit_equal_ratio:.0%}"


def compiled(source):
    folder = Path(tempfile.mkdtemp())
    (folder / "sum.c").write_text(source)
    subprocess.run(
        ["cc", "-O2", "-ffp-contract=off", "-shared", "-fPIC", "sum.c", "-o", "sum.so"], cwd=folder, check=True
    )
    return ctypes.CDLL(str(folder / "sum.so")).kernel


x, fresh = np.random.default_rng(0).standard_normal((2, 256, 1000), dtype=np.float32)
print("Paddle against PyTorch:", equal_share(row_sums(paddle.to_tensor(x)), row_sums(torch.from_numpy(x))))

of_paddle = lastbit.explain(row_sums, row_sums, (paddle.to_tensor(x),))
of_torch = lastbit.explain(row_sums, row_sums, (torch.from_numpy(x),))
print(*of_paddle.plan.differences(of_torch.plan), sep="\n")

source, sums = of_torch.emit("c"), np.empty(256, np.float32)
print(source)
compiled(source)(ctypes.c_void_p(fresh.ctypes.data), ctypes.c_void_p(sums.ctypes.data))
print("The C against PyTorch, on fresh inputs:", equal_share(sums, row_sums(torch.from_numpy(fresh))))
