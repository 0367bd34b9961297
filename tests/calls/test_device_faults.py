"""What would end a device's work: its faults, and the values that its kernels assert on."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F

import lastbit
from lastbit._lowering.ranges import OutOfRange, RangeChecks

FAULT = "CUDA error: unspecified launch failure"


def raising_from(nth, message, function=F.silu):
    """With the list of its calls."""
    calls = []

    def kernel(x):
        calls.append(x)
        if len(calls) > nth:
            raise RuntimeError(message)
        return function(x)

    return kernel, calls


@pytest.mark.parametrize("judge", [lastbit.check, lastbit.hunt, lastbit.explain])
@pytest.mark.parametrize("message", [FAULT, "[Error]: The vector core execution is abnormal."])
def test_a_fault_in_a_rerun_ends_the_work(judge, message):
    kernel, calls = raising_from(1, message)
    with pytest.raises(RuntimeError) as raised:
        judge(kernel, F.silu, (torch.randn(32, 64).half(),))
    assert (message in str(raised.value), len(calls)) == (True, 2)


def test_a_fault_in_the_first_run_is_raised_as_it_is():
    with pytest.raises(RuntimeError, match=f"^{FAULT}$"):
        lastbit.check(raising_from(0, FAULT)[0], F.silu, (torch.randn(64),))


def test_a_fault_behind_the_kernels_own_error_counts():
    faulting, _ = raising_from(1, FAULT)

    def kernel(x):
        try:
            return faulting(x)
        except RuntimeError as error:
            raise ValueError("my kernel failed") from error

    with pytest.raises(RuntimeError, match="in a rerun: my kernel failed"):
        lastbit.check(kernel, F.silu, (torch.randn(64),))


def test_a_harmless_cuda_error_is_a_refusal():
    advice = "Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
    kernel, _ = raising_from(1, f"CUDA error: invalid configuration argument\n{advice}")
    assert lastbit.check(kernel, F.silu, (torch.randn(64),)).passed


@pytest.mark.parametrize(("good_calls", "place"), [(0, "in 1"), (4, "in 1: in a rerun")])
def test_locate_names_the_module_that_faults(good_calls, place):
    original = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.SiLU(), torch.nn.Linear(8, 8))
    port = copy.deepcopy(original)
    port[1].forward, calls = raising_from(good_calls, FAULT)
    with pytest.raises(RuntimeError, match=f"^{place}: {FAULT}"):
        lastbit.locate(port, original, torch.randn(16, 8))
    assert len(calls) == good_calls + 1


def asserted(x):
    torch._assert_async(((x >= 0) & (x <= 1)).all())
    return x * 3


TABLE = torch.randn(40, 3)
# On a CPU each raises for some values.
PICKY = {
    "probabilities": lambda x: F.binary_cross_entropy(x, x.flip(0), reduction="none"),
    "computed probabilities": lambda x: F.binary_cross_entropy(x * 0.5 + 0.25, x.sigmoid(), reduction="none"),
    "index": lambda x: TABLE[(x * 32).long()] * x[..., None],
    "embedding": lambda x: F.embedding((x * 32).long(), TABLE) * x[..., None],
    "gather": lambda x: x.gather(1, (x * 32).long()),
    "classes": lambda x: F.cross_entropy(x, (x[:, 0] * 32).long(), reduction="none"),
    "assert": asserted,
}


@pytest.mark.parametrize("name", PICKY)
@pytest.mark.parametrize("judge", [lastbit.check, functools.partial(lastbit.hunt, tries=20)], ids=["check", "hunt"])
def test_a_kernel_gets_no_values_that_the_reference_refuses(name, judge):
    reference, refused, calls = PICKY[name], [], []

    def kernel(x):
        calls.append(x)
        try:
            return reference(x)
        except (RuntimeError, IndexError) as error:
            refused.append(error)
            raise

    result = judge(kernel, reference, (torch.rand(16, 64),))
    assert (result.passed, result.basis, refused, len(calls) > 1) == (True, "formula", [], True), result


# Each takes a tensor of shape [3, 5], and one index.
INDEXED = {
    "index": lambda x, i: x[:, i],
    "index after a mask": lambda x, i: x[None][torch.tensor([True]), i],
    "index_put_": lambda x, i: x.index_put_((i,), x[0].clone()),
    "take": torch.take,
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x.gather(-1, i[None]),
    "scatter_": lambda x, i: x.scatter_(1, i[None], 2.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i[None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[None], x, "amax"),
    "index_select": lambda x, i: x.index_select(1, i),
    "index_add": lambda x, i: x.index_add(0, i, x[:1]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:1]),
    "index_fill": lambda x, i: x.index_fill(1, i, 2.0),
    "nll_loss": lambda x, i: F.nll_loss(x[:1], i, ignore_index=-7),
    "nll_loss2d": lambda x, i: F.nll_loss(x[None, :, :1, None], i[None, None], ignore_index=9),
    "binary_cross_entropy": lambda x, i: F.binary_cross_entropy(x[0, :1], i / 4),
    "bernoulli": lambda x, i: torch.bernoulli(i / 4),
    "bernoulli_": lambda x, i: x.bernoulli_().bernoulli_(0.5).bernoulli_(i / 4),
    "multinomial": lambda x, i: torch.multinomial(torch.cat([x[0], i]), 1),
    "poisson": lambda x, i: torch.poisson(i / 4),
}


@pytest.mark.parametrize("name", INDEXED)
def test_each_range_is_that_of_pytorchs_cpu_kernel(name):
    def refused(error, surroundings):
        for value in range(-17, 17):
            try:
                with surroundings():
                    INDEXED[name](torch.rand(3, 5), torch.tensor([value]))
            except error:
                yield value

    by_pytorch = list(refused((RuntimeError, IndexError), contextlib.nullcontext))
    assert list(refused(OutOfRange, RangeChecks)) == by_pytorch != []


def test_a_large_reference_is_run_only_as_far_as_its_last_check_of_a_float():
    finished = []

    def loss(p, target):
        y = F.binary_cross_entropy(p, target, reduction="none")
        finished.append("loss")
        return y

    def classes(x, labels):
        finished.append("classes")
        return F.cross_entropy(x, labels, reduction="none")

    p = torch.rand(1024, 1024)
    assert lastbit.check(lambda *x: F.binary_cross_entropy(*x, reduction="none"), loss, (p, p.flip(0))).passed
    assert lastbit.check(lambda *x: F.cross_entropy(*x, reduction="none"), classes, (p, torch.arange(1024))).passed
    # Each is traced once.
    assert finished == ["loss", "classes"]
