"""Accesses outside a tensor, races, waiting, and memory that nothing wrote."""

import linecache

import pytest
import torch
import triton
import triton.language as tl

import lastbit


def text_at(source):
    name, _, number = source.rpartition(":")
    assert name == "test_memory_faults.py"
    return linecache.getline(__file__, int(number)).strip()


@triton.jit
def copy_kernel(X, Y, count, shift, MASKED: tl.constexpr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(X + at + shift, mask=at < count)
    if MASKED:
        tl.store(Y + at, x, mask=at < count)
    else:
        tl.store(Y + at, x)


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize(
    ("shift", "masked", "words", "line"),
    [
        (0, False, "program 1 writes 28 elements past the end of `Y`", "tl.store(Y + at, x)"),
        (-3, True, "program 0 reads 3 elements before the start of `X`", "x = tl.load"),
        (2**60, True, "program 0 reads", "x = tl.load"),
    ],
)
def test_an_access_outside_is_refused_and_touches_nothing(shift, masked, words, line):
    memory = torch.zeros(200).numpy()
    with pytest.raises(lastbit.KernelFault, match=words) as fault:
        copy_kernel[(2,)](torch.ones(100), torch.from_numpy(memory[:100]), 100, shift, masked)
    assert fault.value.kind == "out_of_bounds" and text_at(fault.value.source).startswith(line)
    assert not memory[100:].any()


def copy(x):
    y = torch.empty_like(x)
    copy_kernel[(triton.cdiv(len(x), 64),)](x.contiguous(), y, len(x), 0, False)
    return y


def test_a_right_result_does_not_excuse_it():
    result = lastbit.check(copy, torch.clone, (torch.randn(100),))
    assert (result.verdict, result.findings[0].kind, result.emulated) == ("wrong", "out_of_bounds", "H100")
    assert result.findings[0].fix.endswith("+ tl.store(Y + at, x, mask=at < count)")
    assert lastbit.check(copy, torch.clone, (torch.randn(100),), reruns=False).verdict == "wrong"


def test_a_hunt_finds_the_size_at_which_it_happens():
    found = lastbit.hunt(copy, torch.clone, (torch.randn(128),), tries=20, vary="shapes")
    assert found.findings[0].kind == "out_of_bounds" and "64" in found.trigger


@triton.jit
def total_kernel(X, Total, Lock, WAY: tl.constexpr):
    x = tl.load(X + tl.program_id(0))
    if WAY == "atomic":
        tl.atomic_add(Total, x)
    elif WAY == "same value":
        tl.store(Total, tl.sum(tl.load(X + tl.arange(0, 8))))
    elif WAY == "cleared by the first":
        if tl.program_id(0) == 0:
            tl.store(Total, 0.0)
        tl.atomic_add(Total, x)
    elif WAY == "last one adds":
        tl.store(X + tl.program_id(0), x + 1)
        if tl.atomic_add(Lock, 1) == 7:
            tl.store(Total, tl.sum(tl.load(X + tl.arange(0, 8))) - 8)
    elif WAY == "from the last to the first":
        while tl.load(Lock, volatile=True) != 7 - tl.program_id(0):
            pass
        tl.store(Total, tl.load(Total) + x)
        tl.atomic_add(Lock, 1)
    else:
        if WAY != "no lock":
            while tl.atomic_cas(Lock, 0, 1) == 1:
                pass
        if WAY == "unlocked early":
            tl.atomic_xchg(Lock, 0)
        tl.store(Total, tl.load(Total) + x)
        if WAY == "lock":
            tl.atomic_xchg(Lock, 0)


def total(way):
    out = torch.zeros(())
    total_kernel[(8,)](torch.arange(1.0, 9.0), out, torch.zeros((), dtype=torch.int32), way)
    return out.item()


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("way", ["atomic", "same value", "lock", "last one adds", "from the last to the first"])
def test_programs_that_agree_on_an_order_do_not_race(way):
    assert total(way) == 36


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize(
    ("way", "kind"),
    [("no lock", "race"), ("unlocked early", "race"), ("cleared by the first", "race"), ("never unlocked", "hang")],
)
def test_programs_that_do_not(way, kind):
    with pytest.raises(lastbit.KernelFault) as fault:
        total(way)
    assert fault.value.kind == kind
    assert ("Total" if kind == "race" else "") in text_at(fault.value.source)


@triton.jit
def endless_kernel(X):
    count = 1
    while count != 0:
        count += 2
        tl.store(X + tl.arange(0, 1 << 16), count, mask=count == 0)


@pytest.mark.usefixtures("emulated")
def test_a_kernel_that_never_ends_is_stopped():
    with pytest.raises(RuntimeError, match=r"test_memory_faults.py:\d+: program 0 was stopped"):
        endless_kernel[(1,)](torch.zeros(1 << 16, dtype=torch.int32))


@triton.jit
def largest_kernel(Padded, Out, width, WAY: tl.constexpr):
    lanes = tl.arange(0, 64)
    row = tl.load(Padded + tl.program_id(0) * 64 + lanes)
    if WAY == "dropped":
        row = tl.where(lanes < width, row, float("-inf"))
    tl.store(Out + tl.program_id(0), tl.max(row))


def largest(way):
    def kernel(x):
        padded, out = x.new_empty(len(x), 64), x.new_empty(len(x))
        padded[:, : x.shape[1]] = x
        largest_kernel[(len(x),)](padded, out, x.shape[1], way)
        return out

    return lastbit.check(kernel, lambda x: x.amax(1), (torch.randn(8, 50),))


def test_unwritten_memory_counts_only_where_the_result_depends_on_it():
    assert largest("dropped").verdict == "sound"
    # The maximum passes over the NaN that is there, so the result is right.
    result = largest("used")
    assert (result.verdict, result.findings[0].kind) == ("wrong", "unwritten")
    assert text_at(result.findings[0].source).startswith("row = tl.load")


@pytest.mark.usefixtures("emulated")
def test_without_a_verdict_it_is_a_warning():
    with pytest.warns(RuntimeWarning, match="reads elements of `X` that nothing has written"):
        copy(torch.empty(64))
