"""2-norms that misbehave on cases of certain lengths. They note what they see in the working folder."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

calls, spoiled = 0, False


def steady(x, p):
    if spoiled:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    return np.asarray(np.linalg.norm(x.astype(np.float64)), x.dtype)


def faulty(x, p):
    global calls, spoiled
    match len(x):
        case 11:
            print("last words", file=sys.stderr)
            os.abort()
        case 12:
            time.sleep(600)
        case 13:
            raise ValueError("no kernel for 13")
        case 14:
            os.kill(os.getpid(), signal.SIGKILL)
        case 15:
            ctypes.string_at(0)
        case 16:
            sys.exit(3)
        case 17:
            os.write(1, b'{"Done": \xff\n' * 100_000)
            assert sys.stdin.read() == ""
        case 18:
            return x
        case 19:
            return steady(x, p).astype(np.float16)
        case 20:
            calls += 1
            if calls > 1:
                os.abort()
        case 21:
            spoiled = True
    return steady(x, p)


def gated(x, p):
    """Notes each call. On length 13 it starts a child and waits, for as long as there is a file named `gate`."""
    with open("calls", "a") as log:
        print(
            len(x),
            os.getpid(),
            os.environ.get("CUDA_VISIBLE_DEVICES"),
            os.environ.get("ASCEND_RT_VISIBLE_DEVICES"),
            file=log,
        )
    Path("threads").write_text(f"{os.environ.get('RAYON_NUM_THREADS')} {os.environ.get('OMP_NUM_THREADS')}")
    if len(x) == 13 and Path("gate").exists():
        child = subprocess.Popen(["sleep", "600"])
        Path("pids").write_text(f"{os.getpid()} {child.pid} {os.getppid()}")
        Path("pids").rename("waiting")
        while Path("gate").exists():
            time.sleep(0.02)
        child.kill()
    return steady(x, p)
