"""The memory of a sweep's supervisor, and of `diff` on large files. Linux only."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import heading, row

MIB = 1 << 20


def watched(*arguments: object, most_allocated: int = resource.RLIM_INFINITY) -> tuple[float, float, float]:
    """Seconds, then the peaks in MiB of resident memory and of the part that is no mapped file."""
    command = [sys.executable, "-m", "lastbit", *map(str, arguments)]
    start, peaks = time.perf_counter(), {"VmHWM": 0, "RssAnon": 0}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (most_allocated, most_allocated))
        while process.poll() is None:
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                name, _, value = line.partition(":")
                if name in peaks:
                    peaks[name] = max(peaks[name], int(value.split()[0]))
            time.sleep(0.005)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start, peaks["VmHWM"] / 1024, peaks["RssAnon"] / 1024


def supervisor(counts: tuple[int, ...] = (10_000, 100_000)) -> None:
    """The whole command, with its reports. The built-in kernels run inside the supervisor."""
    heading("`p_norm` cases", "Peak resident memory", "Cases a second")
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            with open(cases := Path(folder, "cases.jsonl"), "w") as file:
                for nth in range(count):
                    x = {"name": "x", "type": "tensor", "dtype": "float16", "shape": [1 + nth % 7, 2 + nth % 101]}
                    print(json.dumps({"inputs": [x, {"name": "p", "type": "attr", "value": 2}]}), file=file)
            seconds, resident, _ = watched("check", cases, "--op=p_norm", "--out", Path(folder, "results"))
        row(f"{count:,}", f"{resident:.1f} MiB", f"{count / seconds:,.0f}")


def diff(gibibytes: int = 4) -> None:
    """The system refuses the process more than 256 MiB of writable memory, so no peak is missed."""
    heading("`diff` of two float32 files", "Peak allocated memory", "Time")
    block = np.random.default_rng(0).standard_normal(16 * MIB, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("actual.npy", "expected.npy")]
        for path, values in zip(paths, (np.nextafter(block, np.float32(9)), block), strict=True):
            header = {"descr": "<f4", "fortran_order": False, "shape": (16 * gibibytes, len(block))}
            with open(path, "wb") as file:
                np.lib.format.write_array_header_1_0(file, header)
                for _ in range(16 * gibibytes):
                    values.tofile(file)
        seconds, _, allocated = watched("diff", *paths, most_allocated=256 * MIB)
    row(f"{gibibytes} GiB each", f"{allocated:.1f} MiB", f"{seconds:.1f} s")
