"""Threads, forks, interrupts, and the caller's modules."""

import copy
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from call_support import verdict

import lastbit


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.tables = torch.nn.BatchNorm1d(8), {}

    def forward(self, x):
        self.last = x
        return self.norm(x) * self.tables.setdefault(x.dtype, torch.arange(8).to(x.dtype))


def test_modules_are_as_the_caller_left_them():
    reference, candidate = Stateful(), Stateful()
    candidate.norm.running_mean += 1
    modules = (reference, candidate)
    before = [(copy.deepcopy(module.state_dict()), list(module.parameters())) for module in modules]
    assert lastbit.check(candidate, reference, (torch.randn(20, 8),), grad=True)
    assert lastbit.check(candidate.forward, reference.forward, (torch.randn(20, 8),))
    for module, (state, parameters) in zip(modules, before, strict=True):
        torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
        assert [id(p) for p in module.parameters()] == [id(p) for p in parameters]
        assert (module.tables, hasattr(module, "last"), parameters[0].grad) == ({}, False, None)


def test_a_module_keeps_its_state_from_one_run_to_the_next():
    class NeverCleared(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(30))

        def forward(self, x):
            return self.total.add_(x.sum(0))

    kernel = NeverCleared()
    result = lastbit.check(kernel, lambda x: x.sum(0), (torch.randn(4, 30),))
    assert "nondeterministic" in [finding.kind for finding in result.findings]
    assert not kernel.total.any()


class Growing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.past, self.total = torch.randn(3, 16).half(), torch.zeros(16).half()

    def forward(self, x):
        self.past = torch.cat([self.past, x])
        return (self.past * self.past.sigmoid()).sum(0) * self.total.add_(x[0])


def test_where_the_reference_keeps_a_state_every_run_starts_from_the_callers():
    reference = Growing()
    kernel = copy.deepcopy(reference)
    result = lastbit.check(kernel, reference, (torch.randn(1, 16).half(),))
    assert (result.verdict, result.basis) == ("rounded", "formula"), result
    assert [(len(module.past), bool(module.total.any())) for module in (kernel, reference)] == [(3, False)] * 2


class Layer:
    def __init__(self):
        self.keys = torch.zeros(8, 16).half()


@pytest.mark.parametrize("base", [object, torch.nn.Module])
def test_an_object_that_is_passed_is_the_same_in_every_run(base):
    class Cache(base):
        def __init__(self):
            super().__init__()
            self.layers, self.length = [Layer()], 0

    def decode(x, cache, shift=0):
        keys = cache.layers[0].keys
        keys[cache.length] += x
        cache.length += 1
        return (keys * keys.sigmoid()).sum(0) * (cache.length + shift)

    inputs = _, cache = torch.randn(16).half(), Cache()
    result = lastbit.check(decode, decode, inputs)
    assert (result.verdict, result.basis, cache.length, cache.layers[0].keys.any()) == ("rounded", "formula", 0, False)
    assert any("inside a module or other object" in step for step in result.skipped)
    assert verdict(lambda x, cache: decode(x, cache, 1), decode, inputs) == "wrong"


def test_threads_may_share_a_module():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.GELU())
    weight, inputs = model[0].weight, list(torch.randn(12, 4, 16))

    def judged(nth):
        kernel = [model, lambda x: model(x), lambda x: model(x) + 0.1][nth % 3]
        return verdict(kernel, model if nth % 3 == 0 else lambda x: model(x), (inputs[nth],), grad=True)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(judged, range(12))) == ["sound", "sound", "wrong"] * 4
    assert model[0].weight is weight


def test_a_kernel_runs_on_the_callers_thread():
    threads = set()

    def kernel(x):
        threads.add(threading.get_ident())
        return x * x.sigmoid()

    lastbit.check(kernel, torch.nn.functional.silu, (torch.randn(99).half(),))
    assert threads == {threading.get_ident()}


FORKING = """
import multiprocessing, torch, lastbit
def work(_=None):
    x = torch.randn(1500, 1024)
    return lastbit.check(torch.sin, torch.sin, (x,), grad=True).verdict, lastbit.compare(x, x).passed
torch.set_num_threads(2)
work()
with multiprocessing.get_context("fork").Pool(1) as pool: print(*pool.apply_async(work).get(60))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forking is unsafe elsewhere")
def test_a_check_works_after_a_fork():
    run = subprocess.run(
        [sys.executable, "-c", FORKING], env={**os.environ, "RAYON_NUM_THREADS": "2"}, capture_output=True
    )
    assert run.stdout.split() == [b"sound", b"True"], run.stderr


TRACING = """
import sys, torch, lastbit
def function(x): return torch.nn.functional.silu(x.exp() - x.mean()).softmax(-1).clamp(max=x.sigmoid())
result = lastbit.check(function, function, (torch.randn(8, 9),), grad=True)
print(result.basis, {"torch._dynamo", "triton"} & {*sys.modules})
"""


def test_tracing_leaves_the_choice_of_tritons_interpreter_open():
    run = subprocess.run([sys.executable, "-c", TRACING], capture_output=True, text=True)
    assert run.stdout == "formula set()\n", run.stderr


ENDLESS = """
import signal, torch, lastbit
# A shell starts its background jobs with interrupts ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
def kernel(x):
    print("called", flush=True)
    return x[0, :1].clone()
def reference(x):
    rows = x.sin()
    for _ in range(200):
        rows = rows @ rows
    return rows.sum().view(1)
try:
    lastbit.check(kernel, reference, (torch.randn(3000, 3000),))
except KeyboardInterrupt:
    print("interrupted", lastbit.check(torch.sin, torch.sin, (torch.randn(9),)).verdict)
"""


def test_an_interrupt_ends_a_truth_that_would_take_minutes():
    with subprocess.Popen([sys.executable, "-c", ENDLESS], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "called\n"
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[0] == "interrupted sound\n"
        finally:
            process.kill()
