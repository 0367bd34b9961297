"""One suite for both executors: the interpreter, and PyTorch with and without float64."""

import pytest
import torch
import torch.nn.functional as F
from operator_zoo import WITHOUT_GRADIENT, ZOO, arguments
from rounded import attention, llama_rms_norm, rms_norm, rounding_attention

import lastbit
from lastbit._adapters import torch_adapter, torch_executor

EXECUTORS = ["torch", "torch-float32"]
# The only reasons for which the interpreter may take over.
EXCUSES = ("left to the interpreter", "the budget of this step has no formula", "more range than float32")
# In float32, their gradients cancel to nothing on large probes. The interpreter notices, and takes over.
SATURATING = {"sigmoid", "logsigmoid", "logaddexp"}


@pytest.fixture
def check(monkeypatch):
    def under(executor, *args, **options):
        monkeypatch.setenv("LASTBIT_EXECUTOR", executor)
        return lastbit.check(*args, **options)

    return under


@pytest.fixture
def results_changed_by(monkeypatch):
    def install(change):
        run = torch_executor.Executor.run

        def changed(self, *args):
            return [torch_adapter.to_native(change(torch_adapter.from_native(y, "cpu"))) for y in run(self, *args)]

        monkeypatch.setattr(torch_executor.Executor, "run", changed)

    return install


def about_the_device(result):
    return [why for why in result.skipped if why.startswith("device")]


def with_last_element_off(function):
    def kernel(*tensors):
        results = function(*tensors)
        first, *rest = results if isinstance(results, tuple) else (results,)
        last = (torch.arange(first.numel()) == first.numel() - 1).view(first.shape)
        first = torch.where(last, first.logical_not() if first.dtype == torch.bool else 2 * first.abs() + 3, first)
        return (first, *rest) if isinstance(results, tuple) else first

    return kernel


@pytest.mark.parametrize("name", ZOO)
def test_every_operator_gets_the_interpreters_verdict(check, name):
    function, *specs = ZOO[name]
    inputs, grad = arguments(specs, torch.bfloat16), name not in WITHOUT_GRADIENT
    for kernel, options in ((function, {"grad": grad}), (with_last_element_off(function), {"reruns": False})):
        expected = check("interpreter", kernel, function, inputs, **options)
        assert "device" not in expected.steps
        for executor in EXECUTORS:
            result = check(executor, kernel, function, inputs, **options)
            assert (result.outputs, result.row) == (expected.outputs, expected.row), result
            excuses = (*EXCUSES, "differs") if name in SATURATING and executor == "torch-float32" else EXCUSES
            assert all(any(excuse in why for excuse in excuses) for why in about_the_device(result)), result.skipped
            assert "device" in result.steps or about_the_device(result) or name in WITHOUT_GRADIENT


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_program_that_does_not_fit_the_device_runs_in_parts(check, monkeypatch, results_changed_by, executor):
    heads, sizes = [torch.randn(4, 2, 96, 32).bfloat16() for _ in "qkv"], []
    monkeypatch.setattr(torch_executor, "USUAL_MEMORY", 1 << 20)
    results_changed_by(lambda y: sizes.append(y.numel()) or y)
    result = check(executor, rounding_attention, attention, heads, reruns=False)
    assert (result.verdict, about_the_device(result)) == ("rounded", [])
    assert 0 < max(sizes) < heads[0].numel()
    assert check(executor, with_last_element_off(rounding_attention), attention, heads).verdict == "wrong"


def test_a_float32_truth_never_judges_a_float32_kernel(check):
    result = check("torch-float32", torch.exp, torch.exp, (torch.randn(50),))
    assert (result.verdict, "device" in result.steps) == ("sound", False)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_device_that_shares_the_kernels_bug_does_not_hide_it(check, results_changed_by, executor):
    results_changed_by(lambda y: y * 1.05)
    rows = torch.randn(64, 256).bfloat16(), torch.randn(256).bfloat16()
    for kernel, verdict in ((lambda *x: rms_norm(*x) * 1.05, "wrong"), (llama_rms_norm, "rounded")):
        result = check(executor, kernel, rms_norm, rows)
        assert (result.verdict, "device" in result.steps) == (verdict, False)
        assert "differs from the interpreter's" in about_the_device(result)[0]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_one_wrong_element_of_a_devices_truth_accuses_nobody(check, results_changed_by, executor):
    results_changed_by(lambda y: y.index_fill(0, torch.tensor(0), 1e-9))
    result = check(executor, F.silu, F.silu, (torch.randn(1 << 16).bfloat16(),))
    assert (result.verdict, "device" in result.steps) == ("sound", False)


def test_the_interpreter_takes_over_from_a_device_that_raises(check, results_changed_by):
    def refuse(_):
        raise NotImplementedError("no such operator here")

    results_changed_by(refuse)
    result = check("torch", F.silu, F.silu, (torch.randn(99).half(),))
    assert result.verdict == "sound"
    assert "no such operator here" in about_the_device(result)[0]


def test_the_callers_autocast_and_matmul_precision_do_not_reach_the_truth(check):
    factors = torch.randn(64, 512).half(), torch.randn(512, 64).half()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu", torch.float16):
            result = check("torch-float32", torch.matmul, torch.matmul, factors)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (result.passed, "device" in result.steps, about_the_device(result)) == (True, True, [])


def test_an_unknown_executor_is_refused(check):
    with pytest.raises(ValueError, match="LASTBIT_EXECUTOR is 'cuda'"):
        check("cuda", torch.exp, torch.exp, (torch.randn(5),))
