"""Files that NumPy, PyTorch and safetensors wrote, read back by `diff` and `judge`."""

import json
import os
import pickle
import struct
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
import torch
from cli_support import case, lastbit, tensor, write_cases
from safetensors.torch import save_file

NUMPY_DTYPES = [
    "float64",
    "float32",
    "float16",
    "bool",
    *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)),
]
DTYPES = [*NUMPY_DTYPES, "bfloat16", "float8_e4m3fn", "float8_e5m2"]
SHAPE = (2, 3, 4, 5)


def random_bits(dtype):
    """Any pattern, NaN and subnormals too."""
    dtype = getattr(torch, dtype)
    size = (*SHAPE[:-1], SHAPE[-1] * dtype.itemsize)
    bits = np.random.default_rng(0).integers(0, 2 if dtype == torch.bool else 256, size, dtype=np.uint8)
    return torch.from_numpy(bits).view(dtype)


def raw_bytes(x):
    return x.contiguous().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()


def as_numpy(x):
    name = str(x.dtype).removeprefix("torch.")
    return np.frombuffer(raw_bytes(x), getattr(ml_dtypes, name, name)).reshape(x.shape)


@pytest.fixture
def holds(diff, tmp_path):
    """Holds a file to a tensor's bare bytes, and to the same bytes with one bit changed."""

    def check(path, x):
        content, bare = bytearray(raw_bytes(x)), tmp_path / "bare.bin"
        options = ["--rule=bitwise", "--json", f"--dtype={x.dtype}", f"--shape={list(x.shape)}"]
        bare.write_bytes(content)
        run = diff(path, bare, *options)
        assert run.status == 0, (path.name, run.out, run.err)
        [pair] = json.loads(run.out).values()
        assert (pair["total_elements"], pair["bit_equal_ratio"], pair.get("note")) == (x.numel(), 1, None)
        if content:
            content[int(x.double().flatten().isfinite().nonzero()[-1]) * x.element_size()] ^= 1
            bare.write_bytes(content)
            assert diff(path, bare, *options).status == 1

    return check


def layouts(x):
    channels_last = x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    return [x, x.transpose(0, 3), x[1:, :, 1::2, 2:], channels_last, x[1, 2, :1].expand(3, 5), x[1, 1, 1, 1], x[:, :0]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_and_layout_reads_back(holds, tmp_path, dtype):
    if dtype in ("uint16", "uint32", "uint64") and torch.__version__ < "2.6":
        pytest.skip("PyTorch 2.5 cannot save it")
    for x in layouts(random_bits(dtype)):
        torch.save(x, tmp_path / "x.pt")
        save_file({"x": x.contiguous()}, tmp_path / "x.safetensors")
        array = as_numpy(x)
        np.save(tmp_path / "x.npy", array)
        np.save(tmp_path / "fortran.npy", array.copy(order="F"))
        np.savez(tmp_path / "x.npz", array)
        np.savez_compressed(tmp_path / "compressed.npz", x=array)
        torch.save(x, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
        for name in ("x.pt", "legacy.pt", "x.safetensors", "x.npy", "fortran.npy", "x.npz", "compressed.npz"):
            holds(tmp_path / name, x)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("dtype", DTYPES)
def test_pickled_arrays_read_back(holds, tmp_path, dtype, protocol):
    x = random_bits(dtype)
    array, order = as_numpy(x).copy(), (1, 3, 0, 2)
    forms = [(array, x), (array.copy(order="F"), x), (array.transpose(order), x.permute(order)), (array[:0], x[:0])]
    if dtype in NUMPY_DTYPES:
        forms.append((array.byteswap().view(array.dtype.newbyteorder()), x))
        forms += [(x[1:, 1], x[1:, 1])] * (not dtype.startswith("uint"))
    for saved, expected in forms:
        (tmp_path / "x.pkl").write_bytes(pickle.dumps(saved, protocol))
        holds(tmp_path / "x.pkl", expected)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_npy_in_the_other_byte_order_and_every_version(holds, tmp_path, dtype):
    x = random_bits(dtype)
    swapped = as_numpy(x).byteswap().view(np.dtype(dtype).newbyteorder())
    for version in [(1, 0), (2, 0), (3, 0)]:
        with open(tmp_path / "x.npy", "wb") as file:
            np.lib.format.write_array(file, swapped, version)
        holds(tmp_path / "x.npy", x)


def test_bfloat16_saved_as_integers_or_void(holds, diff, tmp_path):
    x = random_bits("bfloat16")
    np.save(tmp_path / "integers.npy", as_numpy(x).view(np.uint16))
    holds(tmp_path / "integers.npy", x)
    np.save(tmp_path / "void.npy", as_numpy(x))
    torch.save(x, tmp_path / "x.pt")
    assert diff(tmp_path / "void.npy", tmp_path / "x.pt", "--rule=bitwise").status == 0


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_nested_checkpoints_are_matched_by_name(diff, tmp_path, protocol):
    torch.manual_seed(0)
    state, x = torch.nn.Linear(3, 2).state_dict(), torch.randn(300)
    saved = OrderedDict(model=state, epoch=3, views=[torch.nn.Parameter(x[7:]), x[:7]], shape=x.shape, ours=x)
    torch.save(saved, tmp_path / "a.pt", pickle_protocol=protocol)
    flat = {"views.1": x[:7], "views.0": x[7:], "theirs": x, **{f"model.{name}": w for name, w in state.items()}}
    np.savez(tmp_path / "b.npz", **flat)
    run = diff(tmp_path / "a.pt", tmp_path / "b.npz", "--json", "--rule=bitwise")
    failures = {name: pair["failures"] for name, pair in json.loads(run.out).items()}
    assert failures == {name: [] for name in flat} | {
        "ours": ["missing from EXPECTED"],
        "theirs": ["missing from ACTUAL"],
    }
    assert run.status == 1


def test_folders_are_matched_by_path_and_raw_data_takes_the_other_shape(diff, tmp_path):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    for side in "ab":
        (tmp_path / side / "layer 1").mkdir(parents=True)
    x.tofile(tmp_path / "a/layer 1/out.bin")
    torch.save(torch.from_numpy(x), tmp_path / "b/layer 1/out.pt")
    np.save(tmp_path / "a/loss.npy", x)
    np.save(tmp_path / "b/loss.npy", x + (x == 4))
    pairs = json.loads(diff(tmp_path / "a", tmp_path / "b", "--dtype=fp32", "--json").out)
    assert {name: pair["passed"] for name, pair in pairs.items()} == {"layer 1/out": True, "loss": False}
    assert pairs["loss"]["worst_index"] == [1, 1]


@pytest.mark.parametrize(
    ("shape", "rearranged", "note"),
    [
        ((6, 7), lambda x: x.T, "a transposed twin"),
        ((7, 7), lambda x: x.T, "a transposed twin"),
        ((2, 3, 4, 5), lambda x: x.transpose(0, 2, 3, 1), "a channels-last twin"),
        ((2, 3, 4, 5), lambda x: x.transpose(0, 2, 3, 1).reshape(x.shape), "its memory is read as shape [2, 4, 5, 3]"),
        ((6, 7), lambda x: x.T[::-1], None),
    ],
)
def test_twins(diff, tmp_path, shape, rearranged, note):
    x = np.random.default_rng(0).normal(size=shape)
    np.save(tmp_path / "a.npy", rearranged(x) * 1.0001)
    np.save(tmp_path / "b.npy", x)
    run = diff(tmp_path / "a.npy", tmp_path / "b.npy")
    assert run.status == 1
    assert note in run.out if note else "twin" not in run.out


def npy(header, data=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data


def safetensors(header, data=b""):
    text = header if isinstance(header, str) else json.dumps(header)
    return struct.pack("<Q", len(text)) + text.encode() + data


HEADER = "{'descr': '%s', 'fortran_order': False, 'shape': %s}"
ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.npy", b"", "does not begin"),
        ("x.npy", npy(HEADER % ("<f4", (3,)), bytes(11)), "truncated"),
        ("x.npy", npy(HEADER % ("<f4", (3,)), bytes(13)), "13 follow"),
        ("x.npy", npy(HEADER % ("<f4", (2**40,))), "truncated"),
        ("x.npy", npy(HEADER % ("<f4", (2**40, 2**40))), "overflows"),
        ("x.npy", npy(HEADER % ("|O", (1,)), bytes(8)), "not a number type"),
        ("x.npy", npy(HEADER % ("<U2", (1,)), bytes(8)), "not a number type"),
        ("x.npy", npy("{'shape': " + "(" * 5000), "records"),
        ("x.npy", b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "header claims"),
        ("x.safetensors", struct.pack("<Q", 2**60), "header claims"),
        ("x.safetensors", safetensors({"x": ENTRY}, bytes(7)), "truncated"),
        ("x.safetensors", safetensors({"x": ENTRY, "y": ENTRY}, bytes(8)), "invalid offset"),
        ("x.safetensors", safetensors({"x": ENTRY}, bytes(9)), "says 8 bytes"),
        ("x.safetensors", safetensors({"x": {**ENTRY, "shape": [3]}}, bytes(8)), "invalid shape"),
        ("x.safetensors", safetensors('{"x":' + "[" * 100_000), "bad header"),
        ("x.pt", b"PK\x03\x04" + bytes(40), "damaged or truncated"),
        ("x.pt", b"\x80\x02\x8a\x0a", "malformed or truncated"),
        ("x.pt", b"version 1", "does not begin"),
        ("x.bin", bytes(8), "name its dtype"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_bad_files_are_refused_by_name(diff, tmp_path, name, content, cause):
    (path := tmp_path / name).write_bytes(content)
    run = diff(path, path)
    assert (run.status, run.out) == (2, "")
    assert run.err.startswith(f"lastbit: {path}: ")
    assert cause in run.err


@pytest.mark.parametrize(
    "header",
    [
        "{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 1L), }   \n",
        '{"shape":(2,1),"descr":"=f4","fortran_order":False}\0\0',
    ],
)
def test_npy_headers_of_other_writers(holds, tmp_path, header):
    x = torch.tensor([[1.0], [2.0]])
    (tmp_path / "x.npy").write_bytes(npy(header, raw_bytes(x)))
    holds(tmp_path / "x.npy", x)


def test_a_safetensors_header_may_be_as_long_as_its_library_allows(holds, tmp_path):
    x = torch.randn(3)
    save_file({"x": x}, tmp_path / "x.safetensors", metadata={"notes": "a" * (20 << 20)})
    holds(tmp_path / "x.safetensors", x)


def test_bombs_are_refused(diff, tmp_path):
    np.savez_compressed(tmp_path / "zeros.npz", x=np.zeros(257 << 20, np.uint8))
    deep = wide = [torch.ones(1)]
    for _ in range(40):
        deep = [deep]
    for _ in range(30):
        wide = [wide, wide]
    for name, content in [("deep", deep), ("wide", wide), ("expanded", torch.ones(1).expand(1 << 40))]:
        torch.save(content, tmp_path / f"{name}.pt")
    causes = {"zeros.npz": "inflate", "deep.pt": "nests deeper", "wide.pt": "objects", "expanded.pt": "far larger"}
    for name, cause in causes.items():
        run = diff(tmp_path / name, tmp_path / name)
        assert (run.status, cause in run.err) == (2, True), run.err


def test_a_pickle_is_never_run(diff, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"x": torch.ones(1), "other": MakesAFolder()}, tmp_path / "x.pt")
    run = diff(tmp_path / "x.pt", tmp_path / "x.pt")
    assert (run.status, "not compared: other" in run.err, (tmp_path / "ran").exists()) == (0, True, False)


def test_judge_takes_any_format_and_pairs_outputs_by_name(tmp_path):
    torch.manual_seed(0)
    x, upstream = torch.randn(2, 6, 40).half(), torch.randn(2, 6, 40).half()
    y = torch.nn.functional.group_norm(wide := x.double().requires_grad_(), 3)
    y, gradient = y.detach().half(), torch.autograd.grad(y, wide, upstream.double())[0].half()
    np.savez(tmp_path / "inputs.npz", x=x, upstream=upstream)
    y.numpy().tofile(tmp_path / "forward.bin")
    torch.save({"grad_x": gradient}, tmp_path / "backward.pt")
    save_file({"output": y, "grad_x": -gradient}, tmp_path / "both.safetensors")
    judge = ["judge", "--op=group_norm", "--attr=num_groups=3", "--raw-dtype=half", "--output"]
    outputs = ["forward.bin", "backward.pt", "npu=both.safetensors"]
    run = lastbit(*judge, *outputs, "--inputs=inputs.npz", cwd=tmp_path, out=tmp_path / "out")
    assert [run.labels(name) for name in ("forward", "backward", "npu")] == [["sound"], ["sound"], ["wrong"]]
    passed = {name: pair["passed"] for name, pair in run.records[0]["pairs"].items()}
    assert (run.status, passed) == (1, {"npu_vs_forward": True, "npu_vs_backward": False})

    np.save(tmp_path / "x.npy", x)
    assert lastbit(*judge, "forward.bin", "--inputs=x.npy", cwd=tmp_path).status == 0
    assert not list(tmp_path.glob("lastbit-results*"))
    for output, cause in [("missing.npy", "missing.npy: No such file"), ("backward.pt", "no upstream gradient")]:
        run = lastbit(*judge, output, "--inputs=x.npy", cwd=tmp_path)
        assert (run.status, cause in run.err) == (2, True), run.out


JOINED = """
import torch

class Model(torch.nn.Module):
    def forward(self, first, rest, dim=0):
        return first - torch.cat(list(rest), dim), first.sum(dim)
"""


def test_judge_binds_saved_lists_and_positions_and_does_not_guess_at_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "joined.py").write_text(JOINED)
    rest = {"name": "rest", "type": "tensor_list", "dtype": "float32", "shapes": [[2, 1], [2, 2]]}
    write_cases(tmp_path / "joined.json", [case(tensor([2, 3], name="first"), rest, dim=1)])
    saved = lastbit("check", "joined.json", "--save", out=tmp_path / "out").folder / "cases/joined-1-normal"

    def judge(inputs, outputs):
        return lastbit("judge", "--reference=joined.py", "--inputs", inputs, "--output", outputs)

    assert judge(saved / "inputs.safetensors", saved / "torch.safetensors").out.startswith("PASS  torch is sound")
    a, b = torch.arange(6.0), torch.ones(2, 3)
    torch.save([a, b], "inputs.pt")
    torch.save([a - 1, a.sum()], "outputs.pt")
    assert judge("inputs.pt", "outputs.pt").status == 0
    save_file({"left": a, "another": b}, "renamed.safetensors")
    run = judge("renamed.safetensors", "outputs.pt")
    assert (run.status, "but Model takes first, rest, dim" in run.err) == (2, True)


def test_judge_uses_what_a_checkpoint_holds_beside_tensors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, bias = torch.randn(2, 6, 40), torch.randn(6)
    torch.save(torch.nn.functional.group_norm(x, 3, None, bias, 0.5), "y.pt")

    def judge(inputs, *options):
        torch.save(inputs, "inputs.pt")
        return lastbit("judge", "--op=group_norm", "--inputs=inputs.pt", "--output=y.pt", *options)

    named = {"x": x, "weight": None, "bias": bias, "num_groups": 3, "eps": 0.5}
    assert (judge(named).status, judge(named, "--attr=eps=0.1").status) == (0, 1)
    assert judge((x, None, bias), "--attr=num_groups=3", "--attr=eps=0.5").status == 0
    refused = judge((x, 3, None, bias))
    assert (refused.status, "item 1 is no tensor" in refused.err) == (2, True)
    assert "are not compared" in lastbit("diff", "inputs.pt", "inputs.pt").err
