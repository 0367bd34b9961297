"""`time_limit`, `memory_limit`, and the progress bar. No test depends on how fast the machine is."""

import io
import math
import subprocess
import sys
import time

import pytest
import torch
import torch.nn.functional as F
from rounded import attention, llama_rms_norm, rms_norm, rounding_attention

import lastbit
from lastbit._call import progress

LIMIT = 3


def slow_in_reruns(function):
    calls = []

    def kernel(*inputs):
        calls.append(None)
        time.sleep(LIMIT * (len(calls) == 2))
        return function(*inputs)

    return kernel


@pytest.fixture
def rows():
    inputs = torch.randn(64, 256).bfloat16(), torch.randn(256).bfloat16()
    # The first check of a process imports much.
    assert lastbit.check(llama_rms_norm, rms_norm, inputs, time_limit=math.inf).passed
    return inputs


def test_a_check_that_is_cut_short_never_passes(rows):
    result = lastbit.check(slow_in_reruns(llama_rms_norm), rms_norm, rows, time_limit=LIMIT)
    assert (result.verdict, result.passed) == ("undecided", False)
    assert f"the time limit of {LIMIT} s was reached" in str(result)


def test_an_error_that_was_found_in_time_is_shown(rows):
    kernel = slow_in_reruns(lambda x, weight: llama_rms_norm(x, weight.flip(0)))
    result = lastbit.check(kernel, rms_norm, rows, time_limit=LIMIT)
    assert not result.passed
    assert all(words in str(result) for words in ("beyond the budget", "time limit", "worst at")), result


def test_a_reference_that_never_ends_is_stopped_even_if_it_catches_errors():
    def endless(x):
        while True:
            try:
                x = x.sin()
            except Exception:
                continue

    with pytest.raises(AssertionError, match=r"time limit of 0\.2 s was reached while the reference was traced"):
        lastbit.assert_accurate(torch.sin, endless, (torch.randn(4),), time_limit=0.2)


def test_work_is_planned_to_fit_the_memory_limit():
    heads = [torch.randn(1, 4, 1024, 32).bfloat16() for _ in "qkv"]
    # The scores alone take 32 MiB in float64.
    assert lastbit.check(rounding_attention, attention, heads, memory_limit="32M").verdict == "rounded"
    assert (
        lastbit.check(lambda q, k, v: attention(q * 1.1, k, v), attention, heads, memory_limit="32M").verdict == "wrong"
    )


@pytest.mark.parametrize("limit", [1, "64K", "1M", "4M"])
def test_too_little_memory_passes_no_hidden_bug(limit):
    result = lastbit.check(
        lambda x: F.silu(x.clamp(max=20)), F.silu, (torch.randn(512, 1024).half(),), memory_limit=limit
    )
    assert result.verdict == "undecided"
    assert "memory" in str(result)


def test_no_memory_limit_passes_a_bug_that_only_a_wider_run_shows():
    def unbiased(x):
        return ((x.float() - x.float().mean(-1, keepdim=True)) * (x.float().var(-1, keepdim=True) + 1e-5).rsqrt()).to(x)

    x, reference = torch.randn(256, 4095).bfloat16(), lambda x: F.layer_norm(x, (4095,))
    results = [lastbit.check(unbiased, reference, (x,), memory_limit=size << 20) for size in (8, 16, 23, 24, 48)]
    assert [result.passed for result in results] == [False] * 5
    assert ("needs a memory_limit of 24 MiB" in results[1].reason, results[-1].verdict) == (True, "wrong")


@pytest.mark.parametrize(
    ("name", "value"),
    [("time_limit", value) for value in (0, -1, math.nan, "5", True)]
    + [("memory_limit", value) for value in (0, -1, math.inf, "much", "", True)],
)
def test_a_bad_limit_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name} is "):
        lastbit.check(torch.exp, torch.exp, (torch.randn(4),), **{name: value})


STARVED = """
import resource, torch, lastbit
torch.set_num_threads(1)
x = torch.randn(1 << 24).half()
kernel = lambda x: x[:1].float().expand(len(x)).half()
reference = lambda x: x.cumsum(0).sort().values.cumsum(0)
lastbit.check(kernel, reference, (x[:9],), reruns=False)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (400 << 20), -1))
try:
    lastbit.check(kernel, reference, (x,), reruns=False)
except MemoryError as error:
    print(error)
print(lastbit.check(torch.exp, torch.exp, (x[:9],)).verdict)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_system_without_memory_raises_and_the_process_goes_on():
    run = subprocess.run([sys.executable, "-c", STARVED], capture_output=True, text=True)
    assert "the system has no memory for" in run.stdout, run
    assert run.stdout.endswith("sound\n"), run


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_gets_a_progress_bar_and_it_is_wiped(rows, monkeypatch, is_terminal):
    stream = io.StringIO()
    monkeypatch.setattr(stream, "isatty", lambda: is_terminal, raising=False)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert lastbit.check(llama_rms_norm, rms_norm, rows).passed
    frames = [frame for frame in stream.getvalue().split("\r") if frame]
    assert [frames[0][:9], frames[-1].strip()] == ["lastbit [", ""] if is_terminal else frames == []
