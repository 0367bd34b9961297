import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from planted import FAMILIES, Plant

import lastbit

HALVES = [torch.float16, torch.bfloat16]


def normal(*shape, dtype=torch.float16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def equal_share(ours, theirs):
    return lastbit.compare(ours, theirs).bit_equal_ratio


def norm(x, p, dim):
    return torch.linalg.vector_norm(x, p, dim)


@pytest.mark.parametrize("reference", [norm, "p_norm"])
@pytest.mark.parametrize("p", [0.5, 1.5, 2, 2.3, 3])
@pytest.mark.parametrize("dtype", HALVES)
def test_recovers_pytorchs_p_norm_gradient(dtype, p, reference):
    why = lastbit.explain(norm, reference, (normal(48, 256, dtype=dtype), p, 1), grad=True)
    assert why.matched >= 0.999
    assert ("exponent, rounded to" in str(why.plan)) == (p == 2.3)

    x, upstream = normal(48, 256, dtype=dtype, seed=1).requires_grad_(), normal(48, dtype=dtype, seed=2)
    (expected,) = torch.autograd.grad(norm(x, p, 1), x, upstream)
    assert equal_share(why.run(x, p, 1, upstream=upstream)[1], expected) >= 0.999


@pytest.mark.parametrize("dtype", HALVES)
def test_recovers_pytorchs_pooling_gradient(dtype):
    why = lastbit.explain(
        F.adaptive_avg_pool2d, "adaptive_avg_pool2d", (normal(4, 8, 13, 11, dtype=dtype), (5, 3)), True
    )
    assert why.matched == 1
    assert "upstream / window height" in str(why.plan)
    assert "one by one" in str(why.plan)

    x = normal(4, 8, 13, 11, dtype=dtype, seed=1).requires_grad_()
    (expected,) = torch.autograd.grad(F.adaptive_avg_pool2d(x, (5, 3)).sum(), x)
    assert torch.equal(why.run(x)[1], expected)


def test_recovers_planted_plans():
    missed, plants = [], [Plant(family, seed) for family, seed in itertools.product(FAMILIES, range(12))]
    for plant in plants:
        why, fresh = lastbit.explain(plant, plant.reference, plant.inputs(0)), plant.inputs(1)
        if equal_share(why.run(*fresh), plant(*fresh)) < 0.99:
            missed.append((plant, why))
    assert len(missed) <= 0.05 * len(plants), missed


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def stored_statistics(x):
    variance, mean = torch.var_mean(x.float(), -1, keepdim=True, correction=0)
    return ((x.float() - mean.to(x.dtype)) * (variance + 1e-5).rsqrt().to(x.dtype)).to(x.dtype)


def one_pass(x):
    def mean(terms):
        return terms.reshape(len(x), -1, 16).cumsum(1, dtype=np.float32)[:, -1].cumsum(1)[:, -1:] / x.shape[1]

    rows = x.float().numpy()
    variance = mean(rows * rows) - mean(rows) ** 2
    return torch.from_numpy((rows - mean(rows)) / np.sqrt(variance + np.float32(1e-5))).to(x.dtype)


def test_names_stored_statistics_and_nothing_else():
    steps = str(lastbit.explain(stored_statistics, layer_norm, (normal(32, 512) + 20,)).plan).splitlines()
    rounded = [step.split(":")[0] for step in steps if "rounded" in step]
    assert rounded == ["stored mean, rounded to float16", "rstd, rounded to float16"]


@pytest.mark.parametrize("mean", [0, -90])
def test_names_a_one_pass_variance_even_where_the_inputs_hide_it(mean):
    why = lastbit.explain(one_pass, layer_norm, (normal(16, 2048) + mean,))
    assert "one-pass variance" in str(why.plan)
    assert why.matched >= 0.999


@pytest.mark.parametrize(
    ("words", "kernel"),
    [
        ("in float32 one by one", lambda x: x.cumsum(1)[:, -1]),
        ("in blocks of 32, then one by one", lambda x: x.reshape(len(x), -1, 32).cumsum(2)[..., -1].cumsum(1)[:, -1]),
        ("in 8 lanes, then one by one", lambda x: x.reshape(len(x), -1, 8).cumsum(1)[:, -1].cumsum(1)[:, -1]),
        ("in float16 one by one", lambda x: x.astype(np.float16).cumsum(1)[:, -1].astype(np.float32)),
    ],
)
def test_finds_the_order_and_the_accumulator_of_a_sum(words, kernel):
    dtype = torch.float16 if "float16" in words else torch.float32
    x = normal(64, 256, dtype=dtype)
    why = lastbit.explain(lambda x: torch.from_numpy(kernel(x.float().numpy())).to(dtype), lambda x: x.sum(1), (x,))
    assert words in str(why.plan)
    assert why.matched == 1


def test_finds_a_fused_multiply_add_and_tf32():
    inputs = tuple(normal(64, 64, dtype=torch.float32, seed=seed) for seed in range(3))
    fused = lastbit.explain(lambda a, b, c: (a.double() * b + c).float(), lambda a, b, c: a * b + c, inputs)
    assert (fused.matched, "fused" in str(fused.plan)) == (1, True)

    def truncated(a, b):
        return torch.matmul(*((x.view(torch.int32) & -8192).view(torch.float32).double() for x in (a, b))).float()

    product = lastbit.explain(truncated, torch.matmul, inputs[:2])
    assert (product.matched, "truncated to tf32" in str(product.plan)) == (1, True)


def test_says_when_nothing_matches():
    why = lastbit.explain(lambda x: x.softmax(-1) * 1.01, lambda x: x.softmax(-1), (normal(8, 64),))
    assert why.matched < 0.5
    assert str(why).startswith("no plan matches; the nearest gives")


def test_says_what_the_data_cannot_tell():
    whole = torch.arange(-8.0, 8).half()
    why = lastbit.explain(whole * whole + whole, lambda x: x * x + x, (whole,))
    assert any("cannot tell" in sentence and "x^2" in sentence for sentence in why.ambiguities)


def test_explains_saved_outputs_and_confirms_on_the_rest():
    x = normal(64, 512) + 20
    saved = stored_statistics(x)
    assert lastbit.explain(saved, layer_norm, (x,)).matched >= 0.999
    saved[32:] = layer_norm(x)[32:]
    assert lastbit.explain(saved, layer_norm, (x,)).matched < 0.9


def test_differences_are_the_change_to_make():
    def eager(x):
        return torch.sigmoid(x) * x + x

    def wide_product(x):
        return (torch.sigmoid(x).float() * x + x).half()

    first, second = (lastbit.explain(kernel, eager, (normal(4096),)).plan for kernel in (wide_product, eager))
    [added], [dropped] = first.changes(second), second.changes(first)
    assert (added.after, added.matched) == (f"float16({added.before})", 1)
    assert (dropped.before, dropped.after) == (added.after, added.before)
    assert first.differences(first) == []


def test_a_large_case_is_searched_on_its_first_rows():
    why = lastbit.explain(norm, "p_norm", (normal(2048, 2048), 2.3, 1), grad=True)
    assert why.matched >= 0.99


def test_weights_are_part_of_the_plan_and_results_come_in_the_callers_kind():
    module = torch.nn.LayerNorm(64).half()
    torch.nn.init.normal_(module.weight, generator=torch.Generator().manual_seed(0))
    why = lastbit.explain(module, module, (normal(16, 64),))
    result = why.run(normal(16, 64, seed=1).numpy())
    assert isinstance(result, np.ndarray)
    assert equal_share(result, module(normal(16, 64, seed=1))) >= 0.99
    with pytest.raises(ValueError, match=r"has shape \[8, 64\], not \[16, 64\]"):
        why.run(normal(8, 64))


def test_a_plan_refuses_other_attributes_than_it_was_found_with():
    x = torch.randn(16, 64).half()
    why = lastbit.explain(torch.mul, torch.mul, (x, 3.0))
    assert torch.equal(why.run(x), 3 * x)
    with pytest.raises(ValueError, match=r"found with input_1 = 3\.0, not 2\.0"):
        why.run(x, 2.0)


def test_a_plan_of_the_first_format_version_still_gives_its_bits():
    plan, x = lastbit.Plan.load(Path(__file__).with_name("stored_statistics.v1.json")), normal(4, 64) + 20
    assert torch.equal(plan.run(x), stored_statistics(x))


def test_a_first_version_plan_that_numbers_its_formats_keeps_them(tmp_path):
    plan, x = lastbit.Plan.load(Path(__file__).with_name("float8_casts.v1.json")), torch.linspace(-4, 4, 64).half()
    expected = (x * 3).to(torch.float8_e4m3fn).float() + (x.float() * 5).to(torch.float8_e5m2).float()
    plan.save(tmp_path / "plan.json")
    assert '"float8_e5m2"' in (tmp_path / "plan.json").read_text()
    assert torch.equal(plan.run(x), expected)
    assert torch.equal(lastbit.Plan.load(tmp_path / "plan.json").run(x), expected)


def test_a_plan_survives_saving_and_a_damaged_one_is_refused(tmp_path):
    x, path = normal(4, 64) + 20, tmp_path / "plan.json"
    why = lastbit.explain(stored_statistics, layer_norm, (x,))
    why.plan.save(path)
    assert str(lastbit.Plan.load(path)) == str(why.plan)
    saved = json.loads(path.read_text())
    for damage, cause in [
        ({"version": 99}, "version"),
        ({"steps": {"999": {}}}, "node 999"),
        ({"formula": 1}, "not a"),
    ]:
        path.write_text(json.dumps(saved | damage))
        with pytest.raises(ValueError, match=f"plan.json: .*{cause}"):
            lastbit.Plan.load(path)


def test_refuses_a_reference_without_a_formula_and_outputs_of_another_shape():
    x = normal(8, 8, dtype=torch.float32)
    with pytest.raises(ValueError, match="no formula"):
        lastbit.explain(torch.matrix_exp, torch.matrix_exp, (x,))
    with pytest.raises(ValueError, match=r"has shape \[8\], not \[8, 8\]"):
        lastbit.explain(lambda x: x[0], torch.exp, (x,))
