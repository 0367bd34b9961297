"""Narrow formats in tensor files and in case files."""

import json

import en_dtypes
import ml_dtypes
import numpy as np
import pytest
import torch
from cli_support import case, lastbit, tensor, write_cases
from safetensors.torch import load_file, save_file

IN_TORCH = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"]
CODES = np.arange(256, dtype=np.uint8).reshape(8, 32)


def values_of(name):
    if name == "float4_e2m1fn_x2":
        return np.stack([CODES & 15, CODES >> 4], -1).reshape(8, 64).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return CODES.view(getattr(ml_dtypes, name)).astype(np.float32)


def assert_equal(run, count):
    assert run.status == 0, (run.out, run.err)
    assert [(pair["total_elements"], pair["bit_equal_ratio"]) for pair in json.loads(run.out).values()] == [(count, 1)]


@pytest.mark.parametrize("name", IN_TORCH)
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_pytorchs_files_hold_the_values(diff, tmp_path, name, save):
    save({"x": torch.from_numpy(CODES).view(getattr(torch, name))}, tmp_path / "x")
    np.save(tmp_path / "y.npy", values := values_of(name))
    assert_equal(diff(tmp_path / "x", tmp_path / "y.npy", "--rule=bitwise", "--json"), values.size)


@pytest.mark.parametrize("dtype", [ml_dtypes.float6_e3m2fn, ml_dtypes.float4_e2m1fn, en_dtypes.hifloat8])
def test_numpys_files_hold_them_given_the_dtype(diff, tmp_path, dtype):
    x = np.linspace(-7, 7, 64, dtype=np.float32).astype(dtype)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", x.astype(np.float32))
    assert_equal(diff(tmp_path / "x.npy", tmp_path / "y.npy", "--rule=bitwise", "--json", f"--dtype={x.dtype}"), 64)


def test_bytes_are_read_as_the_named_format(diff, tmp_path):
    save_file({"x": torch.from_numpy(CODES)}, tmp_path / "x")
    np.save(tmp_path / "y.npy", values_of("float8_e4m3fnuz"))
    assert_equal(diff(tmp_path / "x", tmp_path / "y.npy", "--rule=bitwise", "--json", "--dtype=e4m3fnuz"), 256)


def test_six_bit_safetensors_are_packed_from_the_lowest_bit(diff, tmp_path):
    header = json.dumps({"x": {"dtype": "F6_E2M3", "shape": [64], "data_offsets": [0, 48]}}).encode()
    data = sum(code << 6 * code for code in range(64)).to_bytes(48, "little")
    (tmp_path / "x").write_bytes(len(header).to_bytes(8, "little") + header + data)
    np.save(tmp_path / "y.npy", CODES.ravel()[:64].view(ml_dtypes.float6_e2m3fn).astype(np.float32))
    assert_equal(diff(tmp_path / "x", tmp_path / "y.npy", "--rule=bitwise", "--json"), 64)


def test_a_case_file_draws_and_saves_them(tmp_path):
    (tmp_path / "kernels.py").write_text(
        "import torch, lastbit\n"
        "def reference(x, scale):\n"
        "    codes = x.view(torch.uint8)\n"
        "    return lastbit.dequantize(torch.stack([codes & 15, codes >> 4], -1).flatten(1), 'e2m1') * scale.float()\n"
        "def exchanged(x, scale):\n"
        "    return reference(x, scale).unflatten(1, (-1, 2)).flip(-1).flatten(1)\n"
        "class Model(torch.nn.Module):\n"
        "    forward = staticmethod(reference)\n"
    )
    cases = write_cases(tmp_path / "c.jsonl", [case(tensor([16, 16], "e2m1x2"), tensor([16, 1], "e8m0", "scale"))])
    options = [f"--reference={tmp_path}/kernels.py", f"--impl={tmp_path}/kernels.py:exchanged"]
    run = lastbit("check", cases, *options, "--save", out=tmp_path / "out")
    assert "another nibble order in x" in run.records[0]["impls"]["exchanged"]["reason"], run.out
    saved = load_file(next(run.folder.glob("cases/*/inputs.safetensors")))
    assert (saved["x"].dtype, saved["x"].shape) == (torch.float4_e2m1fn_x2, (16, 16))
    assert saved["scale"].float().isfinite().all()
