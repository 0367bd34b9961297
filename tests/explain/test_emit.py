"""Emitted source is run, and must give the plan's bits."""

import contextlib
import ctypes
import json
import re
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from libraries import with_library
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


def with_gradients(function, dtype, *shapes, change=lambda x: x):
    """`change` makes the first input of the run differ from that of the search."""
    inputs = tuple(normal(shape, dtype, seed) for seed, shape in enumerate(shapes))
    plan = lastbit.explain(function, function, inputs, grad=True).plan
    return plan, (change(inputs[0]), *inputs[1:], normal(function(*inputs).shape, dtype, 9))


def accurate(function, *inputs):
    return lastbit.Plan.named("accurate", function, inputs), inputs


def with_step(planned, op, step):
    """The plan with another step for each node of one kind."""
    saved = json.loads(planned[0].to_json())
    nodes = [str(nth) for nth, node in enumerate(saved["formula"]["nodes"]) if op in str(node["op"])]
    assert nodes
    saved["steps"].update(dict.fromkeys(nodes, step))
    return lastbit.Plan(lastbit._native.Plan(json.dumps(saved))), planned[1]


def from_library(library, name, *others):
    x = normal((9, 50), torch.float32) * 4
    return with_library(library, name, lambda x: getattr(torch, name)(x, *others), x), (x,)


def added(order, accumulator="float32"):
    return {"sum": {"accumulator": accumulator, "order": order}}


def matmul(step, dtype=torch.float32):
    return with_step(accurate(torch.bmm, normal((2, 3, 21), dtype), normal((2, 21, 5), dtype, 1)), "contract", step)


def from_bias(step):
    """The search finds where a bias goes only from the bits, so it is moved into the product here."""
    plan, inputs = accurate(lambda a, b, c: (a @ b, -c), *(normal(shape, torch.float32) for shape in SHAPES_WITH_BIAS))
    saved = json.loads(plan.to_json())
    nodes = saved["formula"]["nodes"]
    next(node for node in nodes if node["op"] == "contract")["args"].append(
        [n["op"] for n in nodes].index({"input": 2})
    )
    return with_step((lastbit.Plan(lastbit._native.Plan(json.dumps(saved))), inputs), "contract", step)


def with_ties_and_nan(x):
    return (x.round() + 0.0).where(x < 1.8, torch.nan)


def scattered(x, index, updates):
    return x.scatter(1, index, updates), x.scatter_add(1, index, updates), x.gather(1, index), x.argmin(0), x > 0


def embedding_gradient():
    inputs = (torch.tensor([[3, 0, 3, 3], [1, 3, 0, 3]]), normal((5, 6), torch.float32))
    plan = lastbit.explain(F.embedding, F.embedding, inputs, grad=True).plan
    return with_step((plan, (*inputs, normal((2, 4, 6), torch.float32, 1))), "scatter", added("sequential", "bfloat16"))


SHAPES_WITH_BIAS = [(1, 3, 21), (1, 21, 5), (1, 3, 5)]
# Two of every five results add fused products and then rounded ones. The others add three fused chains.
TREES = {
    "trees": [
        [
            {"at": 0, "count": 15, "step": 1},
            {"at": 15, "count": 6, "step": 1, "of": [{"at": 0, "count": 1, "step": 1}]},
        ],
        [{"at": 0, "count": 3, "step": 1, "of": [{"at": 0, "count": 7, "step": 3}]}],
    ],
    "stretches": [[2, 0], [5, 1]],
}
IMAGE = (2, 2, 7, 6)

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
    "Eigen's tanh": partial(from_library, "eigen", "tanh"),
    "Eigen's exp": partial(from_library, "eigen", "exp"),
    "oneDNN's exp": partial(from_library, "onednn", "exp"),
    "group norm's float32 gradient": partial(with_gradients, lambda x: F.group_norm(x, 2), torch.float32, (8, 4, 16)),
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
    "float64 sum": lambda: accurate(lambda x: x.sum(1), normal((9, 50), torch.float64)),
    "rows and columns": lambda: accurate(lambda x: x.sum(0) * x - x.mean(1), normal((8, 8), torch.float32)),
    "adaptive pool": partial(with_gradients, partial(F.adaptive_avg_pool2d, output_size=(3, 4)), torch.float32, IMAGE),
    "average pool": partial(with_gradients, lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), torch.bfloat16, IMAGE),
    "max pool": partial(
        with_gradients, lambda x: F.max_pool2d(x, 3, 2, 1), torch.float32, IMAGE, change=with_ties_and_nan
    ),
    "max pool's indices": lambda: accurate(
        partial(F.adaptive_max_pool2d, output_size=4, return_indices=True),
        with_ties_and_nan(normal(IMAGE, torch.float16)),
    ),
    "linear": partial(with_gradients, F.linear, torch.float32, (4, 9), (3, 9), (3,)),
    "convolution": lambda: accurate(
        partial(F.conv2d, stride=2, padding=1), normal(IMAGE, torch.float16), normal((3, 2, 3, 2), torch.float16)
    ),
    "attention": lambda: accurate(lambda q, k: (q @ k.T).softmax(1) @ k, *normal((2, 6, 4), torch.float32)),
    "matmul in lanes": partial(from_bias, added({"lanes": {"count": 8, "width": 4, "finish": "sequential"}})),
    "matmul by trees": partial(from_bias, {"trees": TREES}),
    "matmul in float64": partial(matmul, added("sequential", "float64"), torch.float64),
    "rounded factors": partial(matmul, {"factors": {"round": "tf32"}}),
    "truncated factors": partial(matmul, {"factors": {"truncate": "tf32"}, **added("sequential", "float16")}),
    "layer norm's weights": partial(
        with_gradients, lambda x, w, b: F.layer_norm(x, [20], w, b), torch.float16, (3, 20), (20,), (20,)
    ),
    "group norm's weights": partial(
        with_gradients, lambda x, w, b: F.group_norm(x, 2, w, b), torch.bfloat16, (2, 6, 5), (6,), (6,)
    ),
    "rms norm's weight": partial(with_gradients, lambda x, w: F.rms_norm(x, [12], w), torch.float32, (12, 12), (12,)),
    "indices": lambda: accurate(
        scattered, normal((3, 5), torch.float32), torch.tensor([[4, 0], [1, 2], [0, 3]]), normal((3, 2), torch.float32)
    ),
    "embedding's gradient": embedding_gradient,
    "concatenation": lambda: accurate(
        lambda x: torch.cat([-x[:, 3:], x.T.reshape(4, 6)[:, :3]], 1).flip(0), normal((4, 6), torch.float16)
    ),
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


def run_compiled(source, compiler, entry, planned, folder):
    _, inputs, expected = planned
    flags = ["-O1", "-ffp-contract=off", "-shared", "-fPIC", "-Wall", "-Werror", "-Wno-unused-variable"]
    subprocess.run([*compiler, *flags, "-", "-o", "plan.so", "-lm"], input=source.encode(), cwd=folder, check=True)
    outputs = tuple(torch.zeros_like(y) for y in expected)
    ctypes.CDLL(str(folder / "plan.so"))[entry](*(ctypes.c_void_p(x.data_ptr()) for x in inputs + outputs))
    assert_same_bits(outputs, expected)


@pytest.mark.parametrize("name", CASES)
def test_c(name, tmp_path):
    run_compiled(case(name)[0].emit("c"), ["cc", "-xc"], "kernel", case(name), tmp_path)


@pytest.mark.parametrize(
    "function", [("libm", "sinh"), ("mkl", "exp"), ("sleef", "exp"), ("sleef", "tanh"), ("eigen", "pow", 5)]
)
def test_c_has_the_bits_of_a_library_function(function, tmp_path):
    plan, inputs = from_library(*function)
    run_compiled(plan.emit("c"), ["cc", "-xc"], "kernel", (plan, inputs, (plan.run(*inputs),)), tmp_path)


# Runs CUDA on the host, in blocks of one thread.
HOST_CUDA = """
#include <math.h>
#include <stdlib.h>
#define __global__
#define __device__
#define __shared__
#define __syncthreads()
#define __fmul_rn(a, b) ((a) * (b))
#define cudaMalloc(pointer, bytes) *pointer = malloc(bytes)
#define cudaFree free
#define cudaGetLastError() 0
#define LAUNCH(blocks) for (gridDim.x = blocks, blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
typedef int cudaError_t;
static struct { unsigned x; } gridDim, blockIdx, blockDim = {1}, threadIdx;
"""


@pytest.mark.parametrize("name", ["lanes", "welford", "adaptive pool", "max pool", "linear", "rms norm's weight"])
def test_cuda_on_the_host(name, tmp_path):
    source = re.sub(r"(\w+)<<<(\d+), \d+>>>", r"LAUNCH(\2) \1", case(name)[0].emit("cuda"))
    run_compiled(HOST_CUDA + source, ["c++", "-xc++"], "run", case(name), tmp_path)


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
        (lambda x: x.cumsum(1), "its sum is a running total"),
        (lambda x: x.sort().values, "its argsort sorts"),
        (lambda x: x.double() @ x.double(), "its matmul is added in float64 in an unknown order"),
        (lambda x: x.long() * 3, "works on integers that float64 may not hold exactly"),
    ],
)
def test_refuses_what_would_not_be_exact(function, cause):
    with pytest.raises(ValueError, match=f"cannot emit this plan: .*{cause}"):
        accurate(function, normal((8, 8), torch.float64))[0].emit("cuda")


def test_refuses_a_matrix_unit():
    with pytest.raises(ValueError, match="its matmul runs on the matrix unit hopper"):
        lastbit.Plan.named("h100", torch.mm, tuple(normal((2, 32, 32), torch.float16))).emit("triton")


def test_fused_multiply_adds_in_float64(tmp_path):
    plan, inputs = matmul({"trees": TREES}, torch.float64)
    run_compiled(plan.emit("c"), ["cc", "-xc"], "kernel", (plan, inputs, (plan.run(*inputs),)), tmp_path)
    with pytest.raises(ValueError, match="in float64, which PyTorch lacks"):
        plan.emit("torch")


def test_a_fused_multiply_add_rounds_once_in_pytorch():
    namespace = {}
    exec(case("fused")[0].emit("torch"), namespace)
    # The product is a tie in float32, and the addend is too small to show in float64.
    factor = torch.tensor([1 + 2.0**-12])
    assert namespace["fma"](factor, factor, torch.tensor([2.0**-80])).item() == 1 + 2.0**-11 + 2.0**-23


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
