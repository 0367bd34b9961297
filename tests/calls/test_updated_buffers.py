"""Running statistics and other buffers that the reference updates."""

import copy

import pytest
import torch
import torch.nn.functional as F
from opacity import opaque
from torch import nn

import lastbit

wrappers = pytest.mark.parametrize(
    "wrap", [lambda m: m, lambda m: m.forward, lambda m: lambda x: m(x)], ids=["itself", "method", "closure"]
)


class Fused(nn.BatchNorm2d):
    """It keeps no counter."""

    def forward(self, x):
        def steps(x, weight, bias):
            return F.batch_norm(x, self.running_mean, self.running_var, weight, bias, True, self.momentum)

        return opaque(steps)(x, self.weight, self.bias)


class Forgetful(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x, None, None, self.weight, self.bias, True)


class Renamed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.ones(8)), nn.Parameter(torch.zeros(8))
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("variance", torch.ones(8))

    def forward(self, x):
        return F.batch_norm(x, self.mean, self.variance, self.gamma, self.beta, True, 0.5)


class Average(nn.Module):
    def __init__(self, decay):
        super().__init__()
        self.decay = decay
        self.register_buffer("average", torch.ones(6))

    def forward(self, x):
        self.average = self.decay * self.average + (1 - self.decay) * x.detach().mean((0, 1, 2))
        return x.sin()


def failing(result):
    return {name for name, own in result.outputs.items() if own != "sound"}


def omitted(result):
    return [line for line in result.skipped if line.startswith("update")]


def is_fresh(module, fresh):
    return all(torch.equal(x, fresh.state_dict()[name]) for name, x in module.state_dict().items())


@pytest.fixture
def x():
    return (torch.randn(4, 8, 6, 6),)


@wrappers
@pytest.mark.parametrize("grad", [False, True])
def test_running_statistics_are_outputs(wrap, grad, x):
    modules = right, wrong, theirs = nn.BatchNorm2d(8), Fused(8, momentum=0.9), nn.BatchNorm2d(8)
    result = lastbit.check(wrap(right), wrap(theirs), x, grad=grad)
    assert (result.verdict, result.basis) == ("sound", "formula")
    assert list(result.outputs)[:4] == ["output", "running_mean", "running_var", "num_batches_tracked"]
    result = lastbit.check(wrap(wrong), wrap(theirs), x, grad=grad)
    assert (result.verdict, failing(result)) == ("wrong", {"running_mean", "running_var"})
    assert all(is_fresh(module, nn.BatchNorm2d(8)) for module in modules)


@wrappers
def test_a_counter_need_not_be_kept_but_statistics_must(wrap, x):
    result = lastbit.check(wrap(Fused(8)), wrap(nn.BatchNorm2d(8)), x, grad=True)
    assert (result.verdict, "running_var" in result.outputs) == ("sound", True)
    assert omitted(result) == ["update of num_batches_tracked: the kernel does not keep it up to date"]
    assert failing(lastbit.check(wrap(Forgetful(8)), wrap(nn.BatchNorm2d(8)), x)) == {"running_mean", "running_var"}


@wrappers
@pytest.mark.parametrize("make", [Renamed, lambda: nn.BatchNorm2d(8, track_running_stats=False)])
def test_a_state_under_another_name_or_none_is_not_judged(wrap, make, x):
    ours = make()
    result = lastbit.check(wrap(ours), wrap(nn.BatchNorm2d(8)), x, grad=True)
    assert (result.verdict, "grad_bias" in result.outputs, is_fresh(ours, make())) == ("sound", True, True)
    assert omitted(result) == [
        "update of running_mean, running_var, num_batches_tracked: the kernel has no buffer of that name and value"
    ]


def test_one_module_on_both_sides(x):
    norm = nn.BatchNorm2d(8)

    def kernel(momentum):
        return lambda x: F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, True, momentum)

    assert lastbit.check(norm, norm, x).verdict == "sound"
    assert lastbit.check(opaque(kernel(0.1)), lambda x: norm(x), x).verdict == "sound"
    assert lastbit.check(opaque(kernel(0.2)), lambda x: norm(x), x).verdict == "wrong"
    result = lastbit.check(lambda x: F.batch_norm(x, None, None, norm.weight, norm.bias, True), norm, x)
    assert (result.verdict, len(omitted(result)), is_fresh(norm, nn.BatchNorm2d(8))) == ("sound", 1, True)


@wrappers
@pytest.mark.parametrize("grad", [False, True])
def test_a_buffer_that_is_assigned(wrap, grad, x):
    theirs = Average(0.75)
    buffer = theirs.average
    result = lastbit.check(wrap(Average(0.75)), wrap(theirs), x, grad=grad)
    assert (result.verdict, result.basis) == ("sound", "formula")
    assert failing(lastbit.check(wrap(Average(0.5)), wrap(theirs), x, grad=grad)) == {"average"}
    assert theirs.average is buffer


def test_equal_buffers_in_another_order(x):
    theirs = nn.Sequential(nn.BatchNorm2d(8), nn.Softplus(), nn.BatchNorm2d(8))
    a, b = nn.BatchNorm2d(8), nn.BatchNorm2d(8)
    result = lastbit.check(lambda x: a(F.softplus(b(x))), theirs, x)
    assert (result.verdict, len(result.outputs)) == ("sound", 7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm2d(8, momentum=None),
        lambda: nn.BatchNorm2d(8).eval(),
        lambda: nn.InstanceNorm2d(8, track_running_stats=True),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)),
    ],
)
def test_pytorchs_own_modules_pass(make, dtype, x):
    theirs = make().to(dtype)
    ours = copy.deepcopy(theirs)
    result = lastbit.check(lambda x: ours(x), lambda x: theirs(x), (x[0].to(dtype),), grad=True)
    assert result.passed, result
    assert is_fresh(ours, theirs)


def test_a_module_behind_an_opaque_reference_is_put_back(x):
    norm = nn.BatchNorm2d(8)
    lastbit.check(lambda x: norm(x), opaque(lambda x: norm(x)), x)
    assert is_fresh(norm, nn.BatchNorm2d(8))


def test_a_module_without_a_counterpart_is_put_back(x):
    extra = nn.BatchNorm2d(8)
    assert lastbit.check(opaque(lambda x: (extra(x), x.sin())[1]), torch.sin, x).verdict == "sound"
    assert is_fresh(extra, nn.BatchNorm2d(8))
