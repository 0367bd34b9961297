"""The printed changes are applied to kernels in Paddle's form, which then have PyTorch's bits."""

import ast
import re

import numpy as np
import paddle
import pytest
import torch
import torch.nn.functional as F
from libraries import sleef

import lastbit


def from_paddle(function):
    return lambda x, *others: function(paddle.to_tensor(x), *map(float, others)).numpy()


def in_float64(function):
    return lambda *args: function(*(np.float32(arg).astype(np.float64) for arg in args)).astype(np.float32)


def ordered_sum(terms, order):
    if order == "added in float32 one by one":
        return terms.cumsum(1)[:, -1:]
    lanes = int(re.fullmatch(r"added in float32 in (\d+) lanes, then by halves", order)[1])
    totals = terms.reshape(len(terms), -1, lanes).cumsum(1)[:, -1]
    while totals.shape[1] > 1:
        totals = np.add(*np.hsplit(totals, 2))
    return totals


FUNCTIONS = {
    "eigen_exp": from_paddle(paddle.exp),
    "eigen_tanh": from_paddle(paddle.tanh),
    "eigen_pow": from_paddle(paddle.pow),
    "sleef_exp": lambda x: sleef("exp")(x),
    "libm_pow": in_float64(np.power),
    "pow": in_float64(np.power),
    "tanh": in_float64(np.tanh),
    "fma": in_float64(lambda a, b, c: a * b + c),
    "square": np.square,
    "sign": np.sign,
    "where": np.where,
    "max": lambda x: x.max(1, keepdims=True),
    "sum": ordered_sum,
}

KERNELS = {
    "divide": (
        lambda x, y: x / y,
        """
output = x / y
grad_x = upstream / y
grad_y = -upstream * output / y
""",
    ),
    "tanh": (
        lambda x: x.tanh(),
        """
output = eigen_tanh(x)
grad_x = upstream * (1 - output * output)
""",
    ),
    "SiLU": (
        lambda x: F.silu(x),
        """
output = x * (1 / (1 + eigen_exp(-x)))
grad_x = upstream * (1 / (1 + eigen_exp(-x)) * (1 + x * eigen_exp(-x) / (1 + eigen_exp(-x))))
""",
    ),
    "softmax": (
        lambda x: x.softmax(1),
        """
max = max(x)
denominator = sum(eigen_exp(x - max), "added in float32 in 4 lanes, then by halves")
output = eigen_exp(x - max) * (1 / denominator)
grad_x = (upstream - sum(upstream * output, "added in float32 in 4 lanes, then by halves")) * output
""",
    ),
    "p-norm": (
        lambda x: torch.linalg.vector_norm(x, 3.0, 1, keepdim=True),
        """
sum = sum(pow(abs(x), 3), "added in float32 one by one")
norm = eigen_pow(sum, 1 / 3)
grad_x = eigen_pow(abs(x), 2) * sign(x) / eigen_pow(norm, 2) * upstream
""",
    ),
}


class Kernel:
    """Lines of NumPy code. Calls and variables may have the same names."""

    def __init__(self, source):
        self.code = ast.parse(source)
        self.results = [line.targets[0].id for line in self.code.body]

    def value(self, expression, values):
        text = re.sub(r"\b(?!abs)(\w+)\(", r"FUNCTIONS['\1'](", ast.unparse(expression))
        return eval(text, {"FUNCTIONS": FUNCTIONS}, values)

    def run(self, *inputs, upstream=np.float32(1)):  # noqa: B008
        values = dict(zip("xy", inputs, strict=False), upstream=upstream)
        for name, line in zip(self.results, self.code.body, strict=True):
            values[name] = self.value(line.value, values)
        return values

    def outputs(self, *inputs, upstream):
        values = self.run(*inputs, upstream=upstream)
        return [values[name] for name in self.results if name in ("output", "norm") or name.startswith("grad_")]

    def as_function(self):
        kernel = self

        class Function(torch.autograd.Function):
            @staticmethod
            def forward(context, *inputs):
                context.inputs = [x.detach().numpy() for x in inputs]
                return torch.from_numpy(kernel.outputs(*context.inputs, upstream=np.float32(1))[0])

            @staticmethod
            def backward(context, upstream):
                return tuple(map(torch.from_numpy, kernel.outputs(*context.inputs, upstream=upstream.numpy())[1:]))

        return Function.apply

    def replace(self, before, after, values):
        """Puts `after` wherever the code computes `before`, in whatever order it writes a product's factors."""
        wanted, kernel, places = self.value(ast.parse(before), values), self, []

        class Replacing(ast.NodeTransformer):
            def visit(self, node):
                if isinstance(node, ast.BinOp | ast.Call) and np.array_equal(kernel.value(node, values), wanted):
                    places.append(node)
                    return ast.parse(after, mode="eval").body
                return self.generic_visit(node)

        Replacing().visit(self.code)
        assert places, before


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", KERNELS)
def test_the_printed_changes_give_pytorchs_bits(name):
    reference, kernel = KERNELS[name][0], Kernel(KERNELS[name][1])
    torch.manual_seed(0)
    inputs, fresh = (tuple(torch.randn(reference.__code__.co_argcount, 256, 64)) for _ in range(2))
    ours, theirs = (lastbit.explain(f, reference, inputs, grad=True) for f in (kernel.as_function(), reference))

    leaves = [x.clone().requires_grad_() for x in fresh]
    output = reference(*leaves)
    upstream = torch.randn_like(output)
    wanted = [y.detach().numpy() for y in (output, *torch.autograd.grad(output, leaves, upstream))]
    arrays = [x.numpy() for x in fresh]

    def share():
        pairs = zip(kernel.outputs(*arrays, upstream=upstream.numpy()), wanted, strict=True)
        return np.concatenate([(a == b).ravel() for a, b in pairs]).mean()

    assert share() < 0.95
    printed = [line for line in ours.plan.differences(theirs.plan) if not line.startswith("warning")]
    for line in printed:
        before, after, reached = re.fullmatch(r"in \w+, change `(.+)` to `(.+)`: .* to ([\d.]+)%.*", line).groups()
        kernel.replace(before, after, kernel.run(*arrays, upstream=upstream.numpy()))
        assert share() == pytest.approx(float(reached) / 100, abs=0.04)
    assert share() > 0.995


def two_lines(a, b, c):
    product = a * b
    quotient = product / c
    return quotient + a


def test_a_change_names_the_line_of_a_kernel_in_pytorch():
    def wanted(a, b, c):
        return a * (b / c) + a

    inputs = tuple(torch.randn(3, 4096))
    first, second = (lastbit.explain(kernel, wanted, inputs).plan for kernel in (two_lines, wanted))
    [change] = first.changes(second)
    assert (change.before in ("a * b / c", "b * a / c"), change.after, change.matched) == (True, "a * (b / c)", 1)
    assert change.source.endswith(f"test_changes.py:{two_lines.__code__.co_firstlineno + 2}")


def test_a_change_that_the_first_kernel_may_have_already_says_so():
    def wide(x):
        return x / (x * x).sum(1, keepdim=True)

    def narrow(x):
        return x / (x * x).sum(1, keepdim=True).bfloat16()

    torch.manual_seed(0)
    first, second = (lastbit.explain(kernel, wide, (torch.randn(64, 128),)).plan for kernel in (narrow, wide))
    for change in first.changes(second):
        assert change.uncertain == ("bfloat16" not in change.before)
    assert first.changes(second)[-1].matched == 1


def test_says_when_a_plan_holds_only_for_small_inputs():
    x = (torch.randn(4096),)
    plain, clipped = (lastbit.explain(f, torch.square, x) for f in (torch.square, lambda x: x.clamp(-20, 20).square()))
    assert (clipped.matched, "32 times as large" in str(clipped), "times as large" in str(plain)) == (1, True, False)


def test_plans_of_other_shapes_are_not_compared():
    first, second = (lastbit.explain(torch.neg, torch.neg, (torch.randn(size),)).plan for size in (8, 9))
    assert "explain both kernels on the same call" in first.differences(second)[0]
    with pytest.raises(ValueError, match="other inputs or outputs"):
        first.changes(second)


def test_a_term_that_the_kernel_leaves_out_is_called_a_fault():
    def reference(a, b):
        return a * b - a.abs() + b

    inputs = tuple(torch.randn(2, 4096))
    wrong, right = (lastbit.explain(kernel, reference, inputs) for kernel in (lambda a, b: a * b + b, reference))
    assert (wrong.matched, "a fault" in str(right)) == (1, False)
    assert "a fault in the mathematics: the kernel leaves out |a|" in str(wrong).splitlines()[1]
    warning, change = wrong.plan.differences(right.plan)
    assert ("leaves out |a|" in warning, "`a * b - abs(a) + b`" in change) == (True, True)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: F.layer_norm(x, (96,)), [(48, 96)]),
        (lambda x: F.group_norm(x, 2), [(16, 6, 4, 8)]),
    ],
    ids=["LayerNorm", "GroupNorm"],
)
def test_matches_pytorchs_backward_passes_with_their_saved_statistics(function, shapes):
    torch.manual_seed(0)
    inputs, [fresh] = ([torch.randn(shape) for shape in shapes] for _ in range(2))
    why, upstream = lastbit.explain(function, function, inputs, grad=True), torch.randn(shapes[0])
    output = function(fresh.requires_grad_())
    ours = why.run(fresh.detach(), upstream=upstream)
    assert (torch.equal(ours[0], output), torch.equal(ours[1], *torch.autograd.grad(output, fresh, upstream))) == (
        True,
        True,
    )
