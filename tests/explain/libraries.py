"""The real libraries' functions, and plans that name them."""

import ctypes
import json
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import lastbit

SHIM = """
#include <immintrin.h>
__m256 NAME(__m256, __m256);
void run(float *x, float *y, long count) {
    for (long at = 0; at < count; at += 8)
        _mm256_storeu_ps(x + at, NAME(_mm256_loadu_ps(x + at), _mm256_loadu_ps(y + at)));
}
"""


@cache
def sleef(name):
    """The function inside PyTorch's own library. It takes arrays of whole vectors."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("SLEEF is called through AVX2")
    library = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-mavx2", "-shared", "-fPIC", f"-DNAME=Sleef_{name}f8_u10avx2", "-xc", "-", "-xnone", library]
        subprocess.run([*command, "-o", "shim.so"], input=SHIM.encode(), cwd=folder, check=True)
        shim = ctypes.CDLL(f"{folder}/shim.so")

    def function(x, y=0):
        x, y = np.array(x, np.float32, order="C"), np.full(x.shape, y, np.float32)
        shim.run(ctypes.c_void_p(x.ctypes.data), ctypes.c_void_p(y.ctypes.data), ctypes.c_long(x.size))
        return x

    return function


def with_library(library, name, reference, *inputs):
    """The reference's plan, with its function `name` from a library."""
    saved = json.loads(lastbit.Plan.named("accurate", reference, inputs).to_json())
    nodes = [nth for nth, node in enumerate(saved["formula"]["nodes"]) if node["op"] == {"map": name}]
    saved["steps"] = {key: {"library": library} for key in nodes}
    return lastbit.Plan(lastbit._native.Plan(json.dumps(saved)))
