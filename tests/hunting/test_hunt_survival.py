"""Hunts that meet several faults, crashes, hangs, chance and limits."""

import ctypes
import dataclasses
import enum
import functools
import json
import os
import subprocess
import sys
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lastbit

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only there do a hunt's calls run in a copy")


def row_sum(x):
    return x.sum(-1)


def triggers(found):
    return {fault.trigger for fault in found.faults}


def assert_each_fails(found, candidate, reference):
    for fault in found.faults:
        assert not lastbit.check(candidate, reference, fault.inputs), fault
        names = {candidate.__name__: candidate, reference.__name__: reference}
        exec(fault.test, names)
        with pytest.raises(AssertionError, match=r"^(wrong|lossy)"):
            names["test_hunted_call"]()


def test_three_faults_get_three_triggers(tmp_path):
    def kernel(x):
        x = x.T.reshape(x.shape) if x.T.is_contiguous() else x
        return x[:, : x.shape[1] // 8 * 8].clamp(-100, 100).sum(-1)

    found = lastbit.hunt(kernel, row_sum, (torch.randn(8, 32),), tries=80)
    large = "x has a largest magnitude between 128 and 256"
    assert triggers(found) == {"x.shape[1] is not a multiple of 8", "x is transposed", large}
    assert (len(found.faults), found.trigger, found.test) == (3, found.faults[0].trigger, found.faults[0].test)
    assert all(trigger in str(found) for trigger in triggers(found))
    assert_each_fails(found, kernel, row_sum)
    told = json.loads(found.to_json())
    assert (told["passed"], {fault["trigger"] for fault in told["faults"]}) == (False, triggers(found))
    found.save(tmp_path)
    assert len(list(tmp_path.glob("test_hunted*.py"))) == 3


def test_sizes_that_must_be_equal_hide_nothing():
    def reference(q, k):
        return (q @ k.T).tril()

    def kernel(q, k):
        return (q @ k.T).tril(len(k) - len(q)) * (len(q) <= 100)

    found = lastbit.hunt(kernel, reference, (torch.randn(8, 4), torch.randn(8, 4)), tries=60, vary="shapes")
    assert triggers(found) == {"q.shape[0] differs from k.shape[0]", "q.shape[0] is larger than 100"}
    assert_each_fails(found, kernel, reference)


def test_chance_is_no_trigger():
    def kernel(x):
        return torch.where((x > 1) & (x < 1.004), 0, 2 * x)

    x = torch.randn(4, 16)
    found = lastbit.hunt(kernel, lambda x: 2 * x, (x,), tries=40, vary="shapes", reruns=False)
    assert found.verdict == "wrong"
    assert all(trigger.startswith("the call is") for trigger in triggers(found)), found


def test_a_bug_that_shows_on_some_values_gets_its_rule():
    def kernel(x):
        return x[:, : max(x.shape[1] // 8 * 8, 1)].amax(1)

    found = lastbit.hunt(kernel, lambda x: x.amax(1), (torch.randn(4, 16),), tries=12, vary="shapes")
    assert found.trigger.startswith("x.shape[1] is not a multiple of 8"), found


@on_linux
def test_a_crash_costs_one_try(tmp_path):
    def kernel(x):
        return ctypes.string_at(0) if x.shape[1] % 8 else x[:, :256].sum(-1)

    found = lastbit.hunt(kernel, row_sum, (torch.randn(4, 16),), tries=70, vary="shapes")
    wrong, crash = found.faults
    assert (wrong.trigger, crash.trigger) == ("x.shape[1] is larger than 256", "x.shape[1] is not a multiple of 8")
    assert (crash.verdict, crash.passed, crash.inputs[0].shape) == ("wrong", False, (1, 1))
    assert "on x=float32[4, " in crash.reason
    assert "Segmentation fault at test_hunt_survival.py" in crash.reason
    found.save(tmp_path)
    assert "also crashes when" in (tmp_path / "report.md").read_text()


@on_linux
def test_a_hang_costs_one_try():
    def kernel(x):
        while x.storage_offset() == 1:
            time.sleep(1)
        return x.sum(-1)

    found = lastbit.hunt(kernel, row_sum, (torch.randn(4, 16),), tries=20, vary="layouts", timeout=2)
    assert (found.passed, found.verdict, found.trigger) == (False, "undecided", "x starts one element into its memory")
    assert "it hangs in the hunt, on x=float32[4, 16]" in found.reason


def test_without_a_copy_the_fatal_call_is_named():
    script = """import os, numpy as np, lastbit
def kernel(x, p, dim): return np.linalg.norm(x, p, dim) if len(x) > 1 else os._exit(3)
lastbit.hunt(kernel, "p_norm", {"x": np.ones((4, 8), "f4"), "p": 2, "dim": 1}, vary="shapes", isolate=False)"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (run.returncode, "died in the hunt, on x=float32[1, 8]" in run.stderr) == (3, True), run.stderr


def test_a_kernel_whose_threads_are_not_copied_is_hunted_here():
    with ThreadPoolExecutor(1) as pool:
        found = lastbit.hunt(lambda x: pool.submit(row_sum, x).result(), row_sum, torch.randn(4, 8), tries=5, timeout=1)
    assert found, found


@on_linux
def test_a_kernel_that_needs_its_threads_only_for_new_shapes_does_not_hang():
    with ThreadPoolExecutor(1) as pool:
        prepare = functools.cache(lambda shape: pool.submit(len, shape).result())
        found = lastbit.hunt(lambda x: prepare(x.shape) and row_sum(x), row_sum, torch.randn(4, 8), tries=5, timeout=1)
    assert (found.passed, "it needs threads" in str(found.notes)) == (True, True), found


def test_rows_past_a_tile_are_tried_where_the_width_is_fixed():
    def kernel(x):
        assert x.shape[1] == 4096
        return torch.cat([x[:128] * 2, x[128:]])

    found = lastbit.hunt(kernel, lambda x: x * 2, torch.randn(4, 4096), vary="shapes", tries=60)
    assert (found.verdict, "x.shape[0]" in found.trigger) == ("wrong", True), found


def test_a_parameter_of_ones_is_also_made_negative():
    class Unsigned(torch.nn.RMSNorm):
        def forward(self, x):
            return F.rms_norm(x, [16], self.weight.abs(), self.eps)

    found = lastbit.hunt(Unsigned(16, 1e-6), torch.nn.RMSNorm(16, 1e-6), torch.randn(4, 16), vary="parameters", tries=5)
    assert found.trigger == "the parameter weight has the other sign"


def test_a_failure_on_other_valid_integers_is_no_pass_unless_they_are_held():
    index = torch.randint(32, (20,))
    inputs = {"x": torch.randn(32, 8), "first": index, "second": index.clone()}
    sides = (lambda x, first, second: 2 * x[first]), (lambda x, first, second: x[first] + x[second])
    found = lastbit.hunt(*sides, inputs, tries=10)
    assert (found.verdict, "other values of first, second" in found.reason) == ("undecided", True), found
    assert lastbit.hunt(*sides, inputs, tries=10, hold=["first", "second"])


@on_linux
@pytest.mark.parametrize(("width", "verdict"), [(None, "undecided"), (16, "wrong")])
def test_the_time_limit_keeps_what_was_found(width, verdict):
    parent = os.getpid()

    def kernel(x):
        if os.getpid() != parent and x.shape[1] == 1:
            time.sleep(1000)
        return x[:, :width].sum(-1)

    found = lastbit.hunt(kernel, row_sum, (torch.randn(4, 16),), vary="shapes", time_limit=3, timeout=1000)
    assert (found.verdict, "the time limit ended the hunt" in found.notes) == (verdict, True)


def test_a_memory_limit_is_no_pass():
    assert lastbit.hunt(row_sum, row_sum, (torch.randn(64, 64),), tries=5, memory_limit=1).verdict == "undecided"


def doubled(index, y):
    y[index] += y[index]


def doubled_in_turn(index, y):
    for row in index.flatten().tolist():
        y[row] += y[row]


def doubled_once(index, y):
    for row in set(index.flatten().tolist()):
        y[row] += y[row]


def last_rows(x):
    return x.float()[-5:].sum(0)


def last_rows_by_a_product(x):
    return (torch.arange(len(x)) >= len(x) - 5).float() @ x


def whole_sum(x):
    return x.sum(1, dtype=x.dtype)


def whole_sum_in_float32(x):
    return x.float().sum(1).to(x.dtype)


def padded_sum(x):
    return (x.as_strided((len(x), x.stride(0)), x.stride()) * (torch.arange(x.stride(0)) < x.shape[1])).sum(1)


@pytest.mark.parametrize(
    ("candidate", "reference", "make", "vary", "words"),
    [
        (doubled_in_turn, doubled, lambda: (torch.tensor([[3, 0, 5]]), torch.randn(8, 4)), "values", "repeats"),
        (last_rows_by_a_product, last_rows, lambda: (torch.randn(16, 4),), "specials", "never reads"),
        (whole_sum_in_float32, whole_sum, lambda: (torch.randint(-99, 99, (8, 16)).int(),), "values", "cannot hold"),
    ],
)
def test_rare_values_are_tried(candidate, reference, make, vary, words):
    found = lastbit.hunt(candidate, reference, make(), tries=20, vary=vary)
    assert [words in trigger for trigger in triggers(found)] == [True], found
    assert_each_fails(found, candidate, reference)


@pytest.mark.parametrize(
    ("candidate", "reference", "make"),
    [
        (doubled_once, doubled, lambda: (torch.tensor([[3, 0, 5]]), torch.randn(8, 4))),
        (
            lambda x, w: torch.einsum("nctk,ock->not", x.unfold(2, w.shape[2], 1), w),
            F.conv1d,
            lambda: torch.randn(2, 2, 2, 3),
        ),
        (
            lambda x: x.double().square().sum(1).int(),
            lambda x: whole_sum(x * x),
            lambda: (torch.randint(99, (4, 4)).int(),),
        ),
        (lambda x, m: x * m, lambda x, m: torch.where(m, x, 0), lambda: (torch.randn(16), torch.randn(16) > 0)),
    ],
    ids=["a written argument", "no channels", "an overflow", "a value that is read and dropped"],
)
def test_a_call_without_a_meaning_accuses_nobody(candidate, reference, make):
    found = lastbit.hunt(candidate, reference, tuple(x.clone() for x in make()), tries=130)
    assert found, found


def test_the_test_runs_whatever_the_arguments():
    @dataclasses.dataclass
    class Settings:
        bias: torch.Tensor
        mode: object

    def kernel(x, settings, *rest):
        return reference(x[:, :8], settings, *rest)

    def reference(x, settings, twice, pair, *rest):
        return twice(x.sum(1) + settings.bias.sum()) * pair.a if settings.mode.name == "SUM" else None

    factor = 2
    arguments = (
        Settings(torch.randn(3), enum.Enum("Mode", "SUM MAX").SUM),
        lambda x: torch.mul(x, factor),
        namedtuple("Pair", "a b")(np.float32(2), slice(None, float("inf"))),
        [torch.device("cpu"), torch.float16, F.gelu, functools.partial(F.silu), torch.nn.Tanh(), {1}, np.float32],
    )
    found = lastbit.hunt(kernel, reference, (torch.randn(4, 8), *arguments), tries=8, vary="shapes")
    exec(found.test, names := {"kernel": kernel, "reference": reference})
    with pytest.raises(AssertionError, match=r"^wrong"):
        names["test_hunted_call"]()
