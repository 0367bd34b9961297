"""The table that `explain` gives for a file of lines, on real Paddle and PyTorch."""

import re

import pytest
from table_calls import config

LINES = [
    "add(f[16,24], f[16,24])",
    "add(f[5], f[5])",
    "add(i[3], i[3])",
    "sum(f[16,100], 1)",
    "F.relu(f[16,24])",
    "F.avg_pool2d(f[1,1,6,6], 3, 2, 1, divisor_override=4)",
    "reduce_as(f[3,6,4], f[6,4])",
    "F.hardsigmoid(f[16,24])",
]


@pytest.fixture(scope="module")
def run(sweep):
    return sweep([config(line) for line in LINES], verb="explain")


def row(run, operator, dtype="float32"):
    """Lines, forward, gradient and result."""
    (found,) = re.findall(rf"^\| {operator} \| {dtype} \| (.*) \|$", run.report, flags=re.M)
    assert re.search(rf"^{operator} +{dtype} ", run.output, flags=re.M)
    return found.split(" | ")


def test_equal_bits_need_no_search(run):
    assert row(run, "add") == ["2", "100%", "100%", "same bits"]
    assert row(run, "add", "int64") == ["1", "100%", "-", "same bits, but of only 3 elements"]
    assert "plan" not in run.records[0]["impls"]["paddle"]
    assert "paddle has the bits of torch in 2 of 7 rows" in run.output


def test_another_order_of_a_sum_is_a_change(run):
    _, forward, gradient, result = row(run, "sum")
    assert (forward != "100%", gradient) == (True, "100%")
    assert result.startswith("must change, see line 4<br>")
    assert "lanes" in result


def test_the_sign_of_zeros_is_named(run):
    """Paddle multiplies the upstream gradient by 0, and PyTorch writes +0."""
    _, forward, gradient, result = row(run, "nn.functional.relu")
    assert (forward, gradient != "100%") == ("100%", True)
    assert result == "must change only the sign of zeros, see line 5"


def test_a_row_says_why_it_has_no_changes(run):
    assert row(run, "nn.functional.avg_pool2d")[3] == "paddle is wrong, see line 6"
    assert row(run, "nn.functional.hardsigmoid")[3].startswith("compared only with a formula")
    assert re.match("not compared .*has no reference", row(run, "reduce_as")[3])
