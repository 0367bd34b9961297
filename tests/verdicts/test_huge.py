"""More than 2^31 elements. These need 14 GiB and some minutes: `pytest -m huge`."""

import resource

import pytest
import torch

import lastbit
from lastbit import ops

pytestmark = pytest.mark.huge

ROWS, COLUMNS = (1 << 19) + 1, 4096
GIB = 1 << 30


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


@pytest.fixture(scope="module")
def x():
    torch.set_num_threads(2)
    yield torch.randn(3, COLUMNS).half().repeat(ROWS // 3, 1)
    torch.set_num_threads(1)


def last_element_off(x):
    y = torch.square(x)
    y[-1, -1] += 1
    return y


def test_a_bug_in_the_last_element_is_caught_in_little_memory(x):
    before = peak_memory()
    assert x.numel() > 1 << 31
    assert lastbit.check(torch.square, torch.square, (x,), reruns=False).verdict == "sound"
    result = lastbit.check(last_element_off, torch.square, (x,))
    assert (result.verdict, f"worst at [{ROWS - 1}, {COLUMNS - 1}]" in str(result)) == ("wrong", True)
    beyond = peak_memory() - before - 2 * x.nbytes
    print(f"{beyond / GIB:.2f} GiB beyond the input, one copy of it and the output")
    assert beyond < GIB


def test_a_bug_that_only_a_probe_shows_does_not_pass_where_none_can_be_made(x):
    assert lastbit.check(lambda x: x.clamp(max=30), torch.clone, (x,)).row == "not_probed"
    # On both sides of the bytes that earlier runs may keep.
    for rows in (1 << 15, 1 << 17):
        assert lastbit.check(lambda x: x.clamp(max=30), torch.clone, (x[:rows],)).verdict == "wrong"


def test_compare(x):
    changed = x.clone()
    changed[-1, -1] += 1
    assert lastbit.compare(changed, x).worst_index == (ROWS - 1, COLUMNS - 1)


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x: ops.p_norm(x, 3, 1),
        lambda x: ops.p_norm_backward(x[:, 0].clone(), x, ops.p_norm(x, 3, 1), 3, 1),
        lambda x: ops.adaptive_avg_pool2d(x.view(-1, 1, 64, 64), (5, 3)),
        lambda x: ops.adaptive_avg_pool2d_backward(x[:, :15].reshape(-1, 1, 5, 3), x.view(-1, 1, 64, 64)),
        lambda x: ops.group_norm(x.view(-1, 8, 512), 2),
        lambda x: ops.group_norm_backward(x.view(-1, 8, 512), x.view(-1, 8, 512), 2)[0],
    ],
)
def test_the_kernels_give_every_row_what_they_give_it_alone(x, kernel):
    alone = kernel(x[:3])
    for rows in kernel(x).split(3 << 12):
        assert torch.equal(rows.view(-1, *alone.shape), alone.expand(len(rows) // 3, *alone.shape))
