"""The speed of a sweep over Paddle config lines."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import heading, row

CALLS = (
    'paddle.Tensor.__add__(Tensor([{a}, {b}],"float32"), Tensor([{b}],"float32"), )',
    'paddle.matmul(Tensor([{a}, 16],"float32"), Tensor([16, {b}],"float32"), )',
    'paddle.nn.functional.softmax(Tensor([{a}, {b}],"float32"), axis=-1, )',
    'paddle.Tensor.reshape(Tensor([{a}, {b}],"float16"), list[{b},-1,], )',
    'paddle.mean(Tensor([{a}, {b}],"float64"), axis=0, )',
    'paddle.gather(Tensor([{a}, {b}],"float32"), Tensor([5],"int64"), )',
    'paddle.nn.functional.layer_norm(Tensor([{a}, {b}],"float32"), {b}, )',
    'paddle.nn.functional.conv2d(Tensor([1, 3, {a}, {b}],"float32"), Tensor([4, 3, 3, 3],"float32"), padding=1, )',
)


def seconds_for(count: int, *options: str, status: int = 0) -> float:
    """No two lines have the same shape, so no formula is reused."""
    with tempfile.TemporaryDirectory() as folder:
        lines = (CALLS[nth % len(CALLS)].format(a=4 + nth % 61, b=4 + nth // 61) for nth in range(count))
        (cases := Path(folder, "calls.txt")).write_text("\n".join(lines))
        command = [sys.executable, "-m", "lastbit", "check", str(cases), "--out", f"{folder}/results", *options]
        start = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != status:
            raise RuntimeError(f"the sweep ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
        return time.perf_counter() - start


def small_cases(count: int = 2000) -> None:
    """The whole command with one worker: its start, the imports of both frameworks, and the reports."""
    heading("Small Paddle cases, each with a new shape", "Cases a second")
    row("forward", f"{count / seconds_for(count):.0f}")
    row("with `--grad`", f"{count / seconds_for(count, '--grad'):.0f}")


def parsing(count: int = 1_000_000) -> None:
    """The whole command, with a filter that no line passes."""
    heading("Config lines parsed", "Lines a second")
    row(f"{count:,}", f"{count / seconds_for(count, '--api=none', status=2):,.0f}")
