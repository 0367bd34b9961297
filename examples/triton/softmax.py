"""A Triton softmax, and its test.

pytest --lastbit-emulate h100 examples/triton/softmax.py    # without a GPU
"""

import torch
import triton
import triton.language as tl

import lastbit

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def softmax_rows(source, target, columns, BLOCK: tl.constexpr, PADDING: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    places, inside = tl.program_id(0) * columns + lanes, lanes < columns
    x = tl.load(source + places, inside, PADDING).to(tl.float32)
    exponentials = tl.exp(x - tl.max(x, 0))
    tl.store(target + places, exponentials / tl.sum(exponentials, 0), inside)


def softmax(x, padding=float("-inf")):
    x, y = x.contiguous(), torch.empty(x.shape, dtype=x.dtype, device=x.device)
    softmax_rows[(x.shape[0],)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]), padding)
    return y


def test_softmax():
    x = torch.randn(16, 1023, dtype=torch.float16, device=DEVICE)
    lastbit.assert_accurate(softmax, lambda x: x.softmax(-1), (x,))


def test_a_lane_padded_with_zero_is_caught():
    """The one padded lane moves every result by 0.06%, which assert_close lets through."""
    x = torch.randn(16, 1023, dtype=torch.float16, device=DEVICE)
    torch.testing.assert_close(softmax(x, padding=0.0), x.softmax(-1))
    assert lastbit.check(lambda x: softmax(x, padding=0.0), lambda x: x.softmax(-1), (x,)).verdict == "wrong"
