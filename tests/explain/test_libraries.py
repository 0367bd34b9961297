"""A library's own functions are named, borrowed, and warned of."""

import json
import subprocess
import sys

import numpy as np
import paddle
import pytest
import torch
import torch.nn.functional as F
from libraries import sleef, with_library

import lastbit

TASK = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.lgamma() * x

def get_init_inputs():
    return []

def get_inputs():
    return [torch.rand(4096) + 0.5]

def kernel(x):
    return torch.lgamma(x) * x
"""


def numpy_softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def softmax(x):
    return x.softmax(-1)


def off_by(units, function, x):
    """A correctly rounded function, with every other result moved up."""
    bits = function(x.double()).float().view(torch.int32)
    return (bits + units * (x.view(torch.int32) & 1)).view(torch.float32)


def test_borrowing_proves_that_only_the_function_differs(tmp_path):
    x, fresh = torch.randn(2, 32, 200).numpy()
    plain, why = (lastbit.explain(numpy_softmax, softmax, (x,), borrow=borrow) for borrow in (False, True))
    assert (plain.matched < 0.99, why.matched) == (True, 1)
    assert "exp is what differs: that of numpy is up to" in str(plain)
    assert "Borrowed, it gives 100% equal bits" in str(plain)
    assert ("borrowed from" in str(plain.plan), "borrowed from numpy" in str(why.plan)) == (False, True)
    assert "The plan takes exp from numpy" in why.emit("c")

    path = tmp_path / "plan.json"
    why.plan.save(path)
    assert np.array_equal(lastbit.Plan.load(path).run(fresh), numpy_softmax(fresh))
    run = subprocess.run([sys.executable, "-m", "lastbit", "check", path, f"--impl=plan:{path}"], capture_output=True)
    assert b"borrows exp from numpy, so it runs only from Python" in run.stderr

    path.write_text(path.read_text().replace('"numpy"', '"os"'))
    with pytest.raises(ValueError, match="cannot borrow from 'os'"):
        lastbit.Plan.load(path).run(fresh)


@pytest.mark.parametrize(
    ("words", "kernel", "reference"),
    [
        (
            "exp is what differs, as far as the bits tell: off by up to 3 units",
            lambda x: x / (1 + off_by(3, torch.exp, -x)),
            F.silu,
        ),
        (
            "rsqrt is what differs, as far as the bits tell: off by up to 2 units",
            lambda x: off_by(2, torch.rsqrt, x * x + 1) * x,
            lambda x: (x * x + 1).rsqrt() * x,
        ),
    ],
)
def test_names_a_private_function_and_by_how_much_it_is_off(words, kernel, reference):
    assert words in str(lastbit.explain(kernel, reference, (torch.randn(32, 200),)))


@pytest.mark.parametrize(("function", "shape"), [(softmax, (32, 200)), (F.silu, (32, 200)), (F.silu, (3, 61))])
def test_names_the_library_in_pytorchs_kernels_and_their_scalar_tails(function, shape):
    sleef("exp")
    torch.manual_seed(0)
    why = lastbit.explain(function, function, (torch.randn(shape),))
    assert (why.matched, "from SLEEF" in str(why)) == (1, True)


def spread(name):
    """Ordinary, large and small values, of both signs unless the function is a logarithm or a power."""
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((3, 8192)) * [[1], [20], [1e-3]]).astype(np.float32).ravel().clip(-80, 80)
    return abs(x) if name.startswith(("log", "pow")) or name.endswith("sqrt") else x


@pytest.mark.parametrize(
    ("library", "name"),
    [("sleef", name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sinh", "cosh", "pow")]
    + [("eigen", name) for name in ("exp", "expm1", "tanh", "erf", "pow", "sqrt", "rsqrt")]
    + [("libm", name) for name in ("log", "log1p", "atan", "sinh")],
)
def test_a_library_function_has_the_real_librarys_bits(library, name):
    x, exponent = spread(name), [1.7] * (name == "pow")
    if library == "sleef":
        real = sleef(name)(x, *exponent)
    else:
        real = getattr(paddle, name)(paddle.to_tensor(x), *exponent).numpy()
    plan = with_library(library, name, lambda x: getattr(torch, name)(x, *exponent), x)
    assert (plan.run(x) == real).mean() > 0.9995


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (lambda x: F.silu(x) * 1.00001, F.silu),
        (lambda x: off_by(1, F.silu, x), F.silu),
        (
            lambda x: x * (x.square().sort(1)[0].sum(1, keepdim=True)).double().rsqrt().float(),
            lambda x: x * x.square().sum(1, keepdim=True).rsqrt(),
        ),
    ],
    ids=["a wrong factor", "an error after the function", "a sum in an unknown order"],
)
def test_blames_no_function_for_something_else(kernel, reference):
    why = lastbit.explain(kernel, reference, (torch.randn(32, 200),))
    assert (why.matched < 0.99, "what differs" in str(why)) == (True, False)


def test_finds_a_sigmoid_in_place_of_tanh():
    def kernel(x):
        return x * (2 / (1 + (-2 * x).double().exp().float()))

    why = lastbit.explain(kernel, lambda x: x * (1 + x.tanh()), (torch.randn(4096),))
    assert (why.matched, "a sigmoid in place of tanh, at " in str(why.plan)) == (1, True)


def test_differences_warn_of_plans_that_do_not_match(tmp_path):
    def by_hand(x):
        return x * 0.5 * (1 + off_by(1, torch.erf, x * 0.5**0.5))

    first, second = (lastbit.explain(kernel, F.gelu, (torch.randn(8192),)).plan for kernel in (F.gelu, by_hand))
    second.save(tmp_path / "plan.json")
    lines = first.differences(lastbit.Plan.load(tmp_path / "plan.json"))
    assert [line.split(" plan gives only")[0] for line in lines] == ["warning: the first", "warning: the second"]
    assert all("erf is what differs" in line for line in lines)
    assert json.loads(second.to_json())["fit"]["matched"] < 0.99


def test_differences_say_where_a_form_applies():
    def divided(a, b):
        return a / b + b / a

    def mixed(a, b):
        return a / b + b * (1 / a)

    first, second = (lastbit.explain(f, divided, tuple(torch.randn(2, 4096))).plan for f in (divided, mixed))
    assert [(change.before, change.after) for change in first.changes(second)] == [("b / a", "b * (1 / a)")]


def test_the_command_line_borrows(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    command = [sys.executable, "-m", "lastbit", "explain", "task.py", "--impl=task.py:kernel", "--overwrite"]
    plain, borrowing = (
        subprocess.run([*command, *flag], cwd=tmp_path, capture_output=True, text=True).stdout
        for flag in ([], ["--borrow"])
    )
    assert ("no plan matches" in plain, "borrowed from torch" in plain) == (True, False)
    assert ("this plan gives 100%" in borrowing, "borrowed from torch" in borrowing) == (True, True)
