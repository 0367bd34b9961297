"""Emitted source is run, and must give the plan's bits."""

import contextlib
import ctypes
import json
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from planted import Plant, geglu, layer_norm, softmax

import lastbit


def normal(shape, dtype, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def planted(family, seed):
    plant = Plant(family, seed)
    return lastbit.explain(plant, plant.reference, plant.inputs(0)).plan, plant.inputs(1)


def found(function, dtype, *shapes):
    inputs = tuple(normal(shape, dtype, seed) for seed, shape in enumerate(shapes))
    return lastbit.explain(function, function, inputs).plan, inputs


def p_norm_gradient(dtype, p, dim):
    function, x = partial(torch.linalg.vector_norm, ord=p, dim=dim), normal((3, 40, 5), dtype)
    x[0, 0, 0] = 0
    return lastbit.explain(function, function, (x,), grad=True).plan, (x, normal(function(x).shape, dtype, 1))


def ordered(order, accumulator="float32", fused=False):
    """A float32 sum of products, where every order and every fusion shows in the bits."""

    def dot(a, b):
        return (a * b).sum(1)

    inputs = (normal((6, 100), torch.float32), normal((6, 100), torch.float32, 1))
    saved = json.loads(lastbit.explain((inputs[0] * inputs[1]).double().sum(1).float(), dot, inputs).plan.to_json())
    ops = [str(node["op"]) for node in saved["formula"]["nodes"]]
    product, total = (next(nth for nth, op in enumerate(ops) if name in op) for name in ("mul", "reduce"))
    saved["steps"] = {product: {"fused": fused}, total: {"sum": {"accumulator": accumulator, "order": order}}}
    return lastbit.Plan(lastbit._native.Plan(json.dumps(saved))), inputs


def probed(function, *shapes):
    plan, inputs = found(function, torch.float32, *shapes)
    assert '"trees"' in plan.to_json()
    return plan, inputs


def fused_pointwise():
    inputs = tuple(normal(shape, torch.float32, seed) for seed, shape in enumerate([(3, 5, 7), (5, 1), (7,)]))
    return lastbit.explain(lambda a, b, c: (c - a.double() * b).float(), lambda a, b, c: c - a * b, inputs).plan, inputs


CASES = {
    "softmax": partial(planted, softmax, 0),
    "layer norm": partial(planted, layer_norm, 1),
    "geglu": partial(planted, geglu, 5),
    "tanh gelu": partial(found, partial(F.gelu, approximate="tanh"), torch.bfloat16, (1500,)),
    "softplus": partial(found, F.softplus, torch.float16, (9, 11)),
    "float64": partial(found, lambda x: x / (x * x + 0.1).sqrt().amax(1, keepdim=True), torch.float64, (4, 9)),
    "group norm": partial(found, lambda x, w, b: F.group_norm(x, 2, w, b), torch.float16, (2, 6, 5, 3), (6,), (6,)),
    "p-norm gradient": partial(p_norm_gradient, torch.float16, 2.3, 1),
    "max-norm gradient": partial(p_norm_gradient, torch.bfloat16, float("inf"), 2),
    "flipped, with NaN": partial(found, lambda x: torch.maximum(x.log(), x.flip(1)).amax(1), torch.float16, (9, 2)),
    "fused": fused_pointwise,
    "trees with a tail": partial(probed, lambda x: x.sum(0), (37, 35)),
    "tree of products": partial(probed, torch.dot, (75,), (75,)),
    "welford": partial(probed, lambda x: F.layer_norm(x, [139]), (4, 139)),
    "exact": partial(ordered, "exact", fused=True),
    "sequential": partial(ordered, "sequential", fused=True),
    "narrow": partial(ordered, "sequential", "bfloat16"),
    "pairwise": partial(ordered, "pairwise"),
    "lanes": partial(ordered, {"lanes": {"count": 32, "width": 8, "finish": "halving"}}, fused=True),
    "odd lanes": partial(ordered, {"lanes": {"count": 6, "width": 8, "finish": "sequential"}}, "float16"),
    "blocks": partial(ordered, {"blocks": {"size": 16, "finish": "pairwise"}}),
}


@cache
def case(name):
    plan, inputs = CASES[name]()
    return plan, inputs, as_tuple(plan.run(*inputs))


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def assert_same_bits(outputs, expected):
    for ours, theirs in zip(as_tuple(outputs), expected, strict=True):
        assert (ours.dtype, lastbit.compare(ours, theirs).bit_equal_ratio) == (theirs.dtype, 1)


@pytest.mark.parametrize("name", CASES)
def test_c(name, tmp_path):
    plan, inputs, expected = case(name)
    (tmp_path / "plan.c").write_text(plan.emit("c"))
    flags = ["-O1", "-ffp-contract=off", "-shared", "-fPIC", "-Wall", "-Werror", "-Wno-unused-variable"]
    subprocess.run(["cc", *flags, "plan.c", "-o", "plan.so", "-lm"], cwd=tmp_path, check=True)
    outputs = tuple(torch.zeros_like(y) for y in expected)
    ctypes.CDLL(str(tmp_path / "plan.so")).kernel(*(ctypes.c_void_p(x.data_ptr()) for x in inputs + outputs))
    assert_same_bits(outputs, expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("language", ["torch", "triton"])
def test_python(language, name, tmp_path, load_module):
    plan, inputs, expected = case(name)
    pytest.importorskip(language, minversion="3.6" if language == "triton" else None)
    (tmp_path / "emitted.py").write_text(plan.emit(language))
    with lastbit.emulate() if language == "triton" else contextlib.nullcontext():
        assert_same_bits(load_module(tmp_path / "emitted.py").run(*inputs), expected)


@pytest.fixture(scope="module")
def compile_cuda():
    """NVRTC and the CUDA headers come with PyTorch's CUDA build."""
    library = next((path for root in sys.path for path in Path(root).glob("nvidia/*/lib/libnvrtc.so*")), None)
    if library is None:
        pytest.skip("NVRTC is not installed")
    ctypes.CDLL(str(next(library.parent.glob("libnvrtc-builtins.so*"))), ctypes.RTLD_GLOBAL)
    nvrtc = ctypes.CDLL(str(library))
    options = [b"-arch=compute_80", *(f"-I{path}".encode() for path in library.parents[2].glob("*/include"))]

    def errors(source):
        program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"plan.cu", 0, None, None)
        status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
        nvrtc.nvrtcGetProgramLog(program, log)
        return (log.value.decode() or f"status {status}") if status else None

    assert errors("not CUDA")
    return errors


@pytest.mark.parametrize("name", CASES)
def test_cuda_compiles(name, compile_cuda):
    assert compile_cuda(case(name)[0].emit("cuda")) is None


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x @ x, "its matmul is neither pointwise"),
        (lambda x: x.sum(0) + x.sum(1), "more than one kind of row"),
        (lambda x: x.cumsum(1), "its sum is neither pointwise"),
        (lambda x: x > 0, "output is bool"),
    ],
)
def test_refuses_other_formulas(function, cause):
    with pytest.raises(ValueError, match=f"cannot emit this plan: .*{cause}"):
        found(function, torch.float16, (8, 8))[0].emit("cuda")


def test_a_value_is_not_named_as_the_function_that_gives_it(compile_cuda):
    plan, _ = found(lambda x: x.atan() * x.round() * x.fmod(0.3), torch.float16, (64,))
    assert compile_cuda(plan.emit("cuda")) is None


def test_names_from_the_reference_stay_identifiers():
    inputs = {"int": normal((4,), torch.float16), "a b\n*/": normal((4,), torch.float16, 1)}

    def product(**tensors):
        return tensors["int"] * tensors["a b\n*/"]

    namespace = {}
    exec(lastbit.explain(product, product, inputs).emit("torch"), namespace)
    assert torch.equal(namespace["run"](*inputs.values()), product(**inputs))
