"""Orders of summation are recovered by probing. Each plan is held against the real kernel, on inputs of its own."""

import json
import random
import runpy
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch
import torch.nn.functional as F

import lastbit

KINDS = {"torch": lambda x: x, "numpy": lambda x: x.numpy(), "paddle": lambda x: paddle.to_tensor(x.numpy())}


def draw(shapes, kind="torch", dtype=torch.float32):
    return tuple(KINDS[kind](torch.randn(shape, dtype=dtype)) for shape in shapes)


def explained(kernel, reference, shapes, kind="torch", dtype=torch.float32):
    why, fresh = lastbit.explain(kernel, reference, draw(shapes, kind, dtype)), draw(shapes, kind, dtype)
    assert why.matched == 1, why
    assert np.array_equal(why.run(*fresh), kernel(*fresh))
    return why


def row_sums(x):
    return x.sum(1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(64, 768), (37, 1001), (70, 100)])
@pytest.mark.parametrize("axis", [0, 1])
def test_sums_and_means_of_the_frameworks(kind, shape, axis):
    for reduce in (lambda x: x.sum(axis), lambda x: x.mean(axis)):
        explained(reduce, reduce, [shape], kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("m", "k", "n"), [(64, 768, 64), (37, 301, 29), (5, 100, 70), (1, 300, 50)])
def test_matrix_products_of_the_frameworks(kind, m, k, n):
    explained(lambda a, b: a @ b, torch.mm, [(m, k), (k, n)], kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_sum_takes_fewer_calls_than_it_has_terms(kind):
    calls = []
    explained(lambda x: calls.append(0) or x.sum(), torch.sum, [(20011,)], kind)
    assert len(calls) < 2000


def test_float64():
    explained(row_sums, row_sums, [(20, 300)], dtype=torch.float64)
    explained(torch.mm, torch.mm, [(20, 100), (100, 20)], dtype=torch.float64)


def shuffled_tree(terms, seed):
    """A sum along the last axis, in an order that no kernel would use."""

    def add(x):
        choices, pool = random.Random(seed), list(np.moveaxis(x, -1, 0))
        for _ in range(terms - 1):
            pool.append(pool.pop(choices.randrange(len(pool))) + pool.pop(choices.randrange(len(pool))))
        return pool[0]

    return add


@pytest.mark.parametrize("seed", range(3))
def test_any_tree_alone_and_inside_a_formula(seed):
    add = shuffled_tree(41, seed)

    def layer_norm(x):
        centred = x - (add(x) / 41)[:, None]
        return centred / np.sqrt(add(centred * centred) / 41 + np.float32(1e-5))[:, None]

    def softmax(x):
        weights = np.exp((x - x.max(1, keepdims=True)).astype(np.float64)).astype(np.float32)
        return weights / add(weights)[:, None]

    for kernel, reference in [
        (add, row_sums),
        (lambda x: np.sqrt(add(x * x)), lambda x: x.norm(dim=1)),
        (softmax, lambda x: x.softmax(1)),
        (layer_norm, lambda x: F.layer_norm(x, [41])),
    ]:
        explained(kernel, reference, [(64, 41)], "numpy")


def test_a_chain_from_the_last_term_back_takes_few_calls():
    calls = []
    explained(lambda x: calls.append(0) or x[:, ::-1].cumsum(1)[:, -1], row_sums, [(32, 600)], "numpy")
    assert len(calls) < 150


def with_a_tail(x):
    return np.concatenate(
        [x[:-3].reshape(-1, 3, 16, 32).cumsum(2)[:, :, -1].cumsum(1)[:, -1].cumsum(1)[:, -1], x[-3:].cumsum(1)[:, -1]]
    )


def test_describes_each_tree_and_saves_it_compactly(tmp_path):
    why = explained(with_a_tail, row_sums, [(35, 1536)], "numpy")
    assert "in 32 lanes, in blocks of 16 [32 sums of (3 sums 512 apart of (16 terms 32 apart))]" in str(why.plan)
    assert "results 32:35 of every 35 one by one" in str(why.plan)
    why.plan.save(tmp_path / "plan.json")
    assert (tmp_path / "plan.json").stat().st_size < 1500
    (x,) = draw([(35, 1536)], "numpy")
    assert np.array_equal(lastbit.Plan.load(tmp_path / "plan.json").run(x), with_a_tail(x))


@pytest.mark.parametrize(
    "damage",
    [
        {"trees": [[{"at": 1, "count": 41, "step": 1}]]},
        {"trees": [[{"at": 0, "count": 41, "step": 0}]]},
        {"trees": [[{"at": 0, "count": 2**63, "step": -(2**63), "of": []}]]},
        {"trees": []},
        {"stretches": []},
        {"stretches": [[0, 0]]},
        {"stretches": [[5, 0], [5, 0]]},
    ],
)
def test_a_damaged_tree_is_refused(damage, tmp_path):
    saved = json.loads(lastbit.explain(shuffled_tree(41, 0), row_sums, draw([(64, 41)], "numpy")).plan.to_json())
    next(iter(saved["steps"].values()))["trees"] |= damage
    (tmp_path / "plan.json").write_text(json.dumps(saved))
    with pytest.raises(ValueError, match=r"step for node .*tree"):
        lastbit.Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w, b: F.layer_norm(x, [1001], w, b), [(16, 1001), (1001,), (1001,)]),
        (lambda x, w, b: F.layer_norm(x, [4096], w, b), [(8, 4096), (4096,), (4096,)]),
        (lambda x, w: F.rms_norm(x, [300], w, 1e-6), [(32, 300), (300,)]),
        (lambda x: x.norm(dim=1), [(64, 300)]),
        (F.linear, [(32, 500), (24, 500), (24,)]),
        (lambda x, w, b: F.conv2d(x, w, b, padding=1), [(2, 16, 9, 9), (24, 16, 3, 3), (24,)]),
        (torch.dot, [(2003,), (2003,)]),
    ],
    ids=["layer norm", "long layer norm", "rms norm", "norm", "linear", "convolution", "dot"],
)
def test_sums_inside_pytorchs_kernels(function, shapes):
    explained(function, function, shapes)


def test_welfords_update():
    def variance(x):
        mean, squares = np.zeros((2, len(x)), np.float32)
        for count, column in enumerate(x.T, 1):
            delta = column - mean
            mean = mean + delta / np.float32(count)
            squares = squares + delta * (column - mean)
        return squares / np.float32(x.shape[1] - 1)

    assert "by Welford's update" in str(explained(variance, lambda x: x.var(1), [(128, 50)], "numpy").plan)


def test_an_order_that_depends_on_the_values_gets_no_plan():
    why = lastbit.explain(lambda x: np.sort(x, 1).cumsum(1)[:, -1], row_sums, draw([(64, 100)], "numpy"))
    assert str(why).startswith("no plan matches")


def test_a_kernel_may_refuse_the_probes():
    def fussy(x):
        assert abs(x).max() < 100
        return x.cumsum(1)[:, -1]

    assert "one by one" in str(explained(fussy, row_sums, [(64, 100)], "numpy").plan)


def test_says_when_a_sum_is_too_long_to_probe():
    why = lastbit.explain(lambda x: np.sqrt((x * x).sum()), torch.linalg.vector_norm, draw([(9000,)], "numpy"))
    assert any("too many terms" in sentence for sentence in why.ambiguities)


def test_the_example_goes_from_paddles_sum_to_c_with_pytorchs_bits(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/alignment/sum.py"))
    lines = capsys.readouterr().out.splitlines()
    assert int(lines[0].removeprefix("Paddle against PyTorch: ").removesuffix("%")) < 50
    assert lines[1].startswith('in output, change `sum(x, "added in float32 one by one")` to `sum(x, "added in')
    assert lines[-1] == "The C against PyTorch, on fresh inputs: 100%"


def test_a_claim_on_few_results_holds_on_many():
    def kernel(x):
        return x.logsumexp(1)

    for seed in (1, 3):
        torch.manual_seed(seed)
        found = lastbit.explain(kernel, kernel, (torch.randn(4, 100),))
        share = sum((found.plan.run(x) == kernel(x)).float().mean() for x in torch.randn(100, 4, 100)) / 100
        assert share >= found.matched - 0.04


def test_constant_inputs_confirm_nothing():
    assert "cannot confirm" in str(lastbit.explain(lambda x: x.sum(1), lambda x: x.sum(1), (torch.zeros(8, 100),)))
