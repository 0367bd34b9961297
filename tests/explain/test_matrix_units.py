import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from integer_units import UNITS, matmul

import lastbit

E4M3 = torch.float8_e4m3fn


def spread(*shape, dtype, seed):
    """Values of many sizes, with zeros and subnormals."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator) * 2.0 ** torch.randint(-7, 3, shape, generator=generator)
    return (values * (torch.rand(shape, generator=generator) > 0.05)).to(dtype)


def factors(dtype, rows=12, terms=70, columns=9):
    return spread(rows, terms, dtype=dtype, seed=0), spread(terms, columns, dtype=dtype, seed=1)


def positive(dtype, terms):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.rand(shape, generator=generator).to(dtype) for shape in [(8, terms), (terms, 8)])


def product(a, b):
    return a.float() @ b.float()


def with_bias(a, b, c):
    return torch.addmm(c.float(), a.float(), b.float()).to(c.dtype)


def on(gpu, reference):
    return lambda *inputs: lastbit.Plan.named(gpu, reference, inputs).run(*inputs)


@pytest.mark.parametrize(("gpu", "dtype"), UNITS)
def test_a_gpus_plan_gives_the_bits_of_the_integer_model(gpu, dtype):
    inputs = (*factors(dtype, 3, 70, 67), spread(3, 67, dtype=torch.float32, seed=2))
    assert torch.equal(on(gpu, with_bias)(*inputs), matmul(gpu, *inputs))


@pytest.mark.parametrize(("gpu", "dtype"), [("v100", torch.float16), ("h100", E4M3), ("h100:mma", torch.float8_e5m2)])
def test_a_float16_total(gpu, dtype):
    inputs = (*factors(dtype), spread(12, 9, dtype=torch.float16, seed=2))
    expected = matmul(gpu, *inputs, wide=torch.float16)
    assert torch.equal(on(f"{gpu}:float16", with_bias)(*inputs), expected)
    why = lastbit.explain(expected, with_bias, inputs)
    assert (why.matched, "with a float16 total" in str(why.plan)) == (1, True)


@pytest.mark.parametrize(("gpu", "dtype"), UNITS)
def test_names_the_unit_from_saved_outputs(gpu, dtype):
    inputs = (*factors(dtype, 24), spread(24, 9, dtype=torch.float32, seed=2))
    why = lastbit.explain(matmul(gpu, *inputs), with_bias, inputs)
    assert why.matched == 1
    assert gpu.split(":")[0].upper() in str(why.plan)
    assert ("no recording confirms it" in str(why.plan)) == (gpu in ("b200", "mi200", "mi300"))
    assert ("recordings confirm it only for B200" in str(why.plan)) == ("hopper-fp8-mma" in str(why.plan))


@pytest.mark.parametrize(
    ("dtype", "options", "stretches", "words"),
    [
        (E4M3, "promote=128", [128], "moved to float32 every 128 products"),
        (torch.float16, "split=3", [352], "split-K in parts of 352"),
        (torch.float16, "promote=64:split=2", [512, 64], "every 64 products, split-K in parts of 512"),
    ],
)
def test_promotion_and_split_k(dtype, options, stretches, words):
    inputs = factors(dtype, 8, 1000, 12)
    expected = matmul("h100", *inputs, stretches=stretches)
    assert torch.equal(on(f"h100:{options}", product)(*inputs), expected)
    why = lastbit.explain(expected, product, inputs)
    assert (why.matched, words in str(why.plan)) == (1, True)


def test_scales_come_after_the_unit():
    def by_blocks(a, b, scales):
        return (a.float() * scales.repeat_interleave(128, 1)) @ b.float()

    (a, b), scales = factors(E4M3, 8, 256, 8), 0.5 + torch.rand(8, 2, generator=torch.Generator().manual_seed(0))
    first, second = (matmul("h100", a[:, k : k + 128], b[k : k + 128]) for k in (0, 128))
    expected = first * scales[:, :1] + second * scales[:, 1:]
    assert torch.equal(on("h100", by_blocks)(a, b, scales), expected)
    assert lastbit.explain(expected, by_blocks, (a, b, scales)).matched == 1


def test_infinities_and_nans_come_through():
    a, b = torch.ones(3, 40).half(), torch.ones(40, 2).half()
    a[0, 3], a[1, 5], b[3, 1] = torch.inf, torch.nan, -1
    for gpu in ("h100", "mi200", "mi300"):
        torch.testing.assert_close(on(gpu, product)(a, b), product(a, b), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("gpu", "dtype"), UNITS)
def test_a_right_kernel_on_any_unit_passes_and_a_wrong_one_does_not(gpu, dtype):
    kernel = on(f"{gpu}:promote=128" if dtype.itemsize == 1 else gpu, product)
    heavy_tailed = tuple(x.float().abs().to(dtype) for x in factors(dtype, 8, 2048, 8))
    # The simulation runs on a CPU, which has no TF32.
    options = {"precision": "tf32"} if dtype == torch.float32 else {}
    for inputs in (positive(dtype, 4096), heavy_tailed, factors(dtype, 8, 512, 8)):
        assert lastbit.check(kernel, product, inputs, **options).passed
    assert not lastbit.check(lambda a, b: kernel(a, b) * 0.99, product, positive(dtype, 1024), **options).passed


@pytest.mark.parametrize("gpu", ["h100", "ada"])
@pytest.mark.parametrize("reference", [product, lambda a, b: (a.float() * 0.37) @ (b.float() / 3)])
def test_an_8_bit_total_that_is_never_promoted_is_lossy(gpu, reference):
    inputs = positive(E4M3, 4096)
    assert (on(gpu, reference)(*inputs) < 0.98 * reference(*inputs)).all()
    result = lastbit.check(on(gpu, reference), reference, inputs)
    assert (result.verdict, "never promoted" in str(result)) == ("lossy", True)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("h900", "unknown plan"),
        ("h100:fast", "unknown option"),
        ("h100:split=0", "positive whole number"),
        ("h100:promote=48", "48 is no multiple"),
        ("a100", "no matrix unit for float8"),
        ("mi300:float16", "no float16 total"),
    ],
)
def test_refuses_what_no_gpu_does(name, cause):
    with pytest.raises(ValueError, match=cause):
        lastbit.Plan.named(name, product, factors(E4M3))


def test_a_saved_plan_keeps_its_unit_and_a_damaged_one_is_refused(tmp_path):
    inputs, path = factors(E4M3), tmp_path / "plan.json"
    lastbit.Plan.named("h100:promote=32", product, inputs).save(path)
    assert torch.equal(lastbit.Plan.load(path).run(*inputs), matmul("h100", *inputs, stretches=[32]))
    saved = json.loads(path.read_text())
    ((node, step),) = saved["steps"].items()
    for damage, cause in [({"name": "x"}, "unknown matrix unit"), ({"promote": 0}, "no multiple")]:
        path.write_text(json.dumps(saved | {"steps": {node: {"unit": step["unit"] | damage}}}))
        with pytest.raises(ValueError, match=cause):
            lastbit.Plan.load(path)


def test_the_command_line_runs_a_gpus_plan_and_names_its_unit(tmp_path):
    task = Path(__file__).parents[2] / "examples/alignment/matmul.py"
    options = ["--impl=plan:h100", "--impl=plan:a100:split=2", "--out", tmp_path / "results"]
    run = subprocess.run([sys.executable, "-m", "lastbit", "explain", task, *options], capture_output=True, text=True)
    assert (run.returncode, run.stdout.count("gives 100% equal bits")) == (0, 2), run
    assert 'change `matmul(a @ b, "on the matrix unit hopper' in run.stdout
    assert 'to `matmul(a @ b, "on the matrix unit ampere (A100, A2, ADA, L40S) with a float32 total, m' in run.stdout


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_tf32_passes_under_a_16_bit_result(draw, dtype):
    def reference(a, b):
        return (a @ b).to(dtype)

    inputs = draw(64, 64), draw(64, 64)
    on_h100 = lastbit.Plan.named("h100", reference, inputs).run
    assert lastbit.check(on_h100, reference, inputs, precision="tf32").passed
    assert not lastbit.check(lambda a, b: on_h100(a * 1.01, b), reference, inputs, precision="tf32").passed
