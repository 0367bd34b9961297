"""Checkpoints that hold more than tensors, and folders of files in any format and split."""

import argparse
import collections
import gzip
import importlib.util
import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from cli_support import lastbit
from safetensors.torch import save_file

Pair = collections.namedtuple("Pair", ["first", "second"])
Single = collections.namedtuple("Single", ["x"])
ONES = torch.ones(4)


@pytest.fixture(autouse=True)
def sides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for side in "ab":
        Path(side).mkdir()


def passes(run):
    return {name: pair["passed"] for name, pair in json.loads(run.out).items()}


def looped(**attributes):
    namespace = argparse.Namespace(**attributes)
    namespace.itself = namespace
    return namespace


def save_legacy(content, path):
    torch.save(content, path, _use_new_zipfile_serialization=False)


def save_pickle(content, path):
    Path(path).write_bytes(pickle.dumps(content))


@pytest.mark.parametrize("save", [torch.save, save_legacy, save_pickle])
def test_tensors_are_found_in_any_object_and_the_rest_is_listed(diff, save):
    rest = {
        "loss": np.float64(0.5),
        "args": looped(lr=1, path=Path("x")),
        "version": torch.__version__,
        "labels": np.array(["cat", "dog"]),
        "seed": 2**80,
        "dtype": torch.float16,
    }
    for side, x in [("a", ONES), ("b", 2 * ONES)]:
        layer = torch.nn.Linear(1, 4, bias=False)
        layer.weight.data = x[:, None]
        holders = {"array": x.numpy(), "max": x[None].max(0), "pair": Pair(ONES, x), "state": looped(x=x)}
        save({"same": ONES, **holders, "queue": collections.deque([x]), "layer": layer, **rest}, f"{side}.pt")
    run = diff("a.pt", "b.pt", "--json")
    differing = ["array", "max.0", "pair.1", "state.x", "queue.0", "layer._parameters.weight"]
    assert passes(run) == dict.fromkeys(["same", "max.1", "pair.0"], True) | dict.fromkeys(differing, False)
    assert run.err.endswith(", ".join(rest) + "\n")


@pytest.mark.parametrize("save", [torch.save, save_legacy])
@pytest.mark.parametrize(
    "make",
    [
        lambda: ONES.to_sparse(),
        lambda: torch.quantize_per_tensor(ONES, 1.0, 0, torch.qint8),
        lambda: ONES.untyped_storage(),
        lambda: np.ones(2, np.longdouble),
        lambda: np.ma.ones(2),
    ],
)
def test_a_tensor_that_cannot_be_read_is_no_pass(diff, save, make):
    save({"w": torch.ones(2, dtype=torch.half), "odd": make()}, "x.pt")
    run = diff("x.pt", "x.pt")
    assert (run.status, run.out.startswith("INCOMPLETE")) == (2, True)
    assert ("x.pt: odd: " in run.out, "w: passes" in run.out) == (True, True)
    judged = lastbit("judge", "--op=p_norm", "--inputs=x.pt", "--output=x.pt")
    assert (judged.status, "x.pt: odd: " in judged.err) == (2, True)


@pytest.mark.parametrize("save", [torch.save, save_legacy])
@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_a_complex_tensor_differs_by_its_imaginary_part(diff, save, make):
    save({"same": make([1 + 2j, 3j]), "other": make([1 + 2j, 3j])}, "a.pt")
    save({"same": make([1 + 2j, 3j]), "other": make([1 - 2j, 3j])}, "b.pt")
    assert passes(diff("a.pt", "b.pt", "--json")) == {"same": True, "other": False}


def with_scale(x, scale):
    x.scale = scale
    return x


def test_the_attributes_of_a_tensor_are_listed(diff):
    torch.save({"x": with_scale(torch.ones(2), 2), "weight": with_scale(torch.nn.Parameter(torch.ones(2)), 2)}, "x.pt")
    run = diff("x.pt", "x.pt")
    assert (run.status, run.err.endswith("not compared: x.__dict__, weight.__dict__\n")) == (0, True)


def saved(content):
    torch.save(content, file := io.BytesIO())
    return file.getvalue()


HIDING_PLACES = {
    "set": lambda x: {x},
    "key": lambda x: {x: 1},
    "attribute": lambda x: with_scale(torch.ones(2), x),
    "array as an attribute": lambda x: with_scale(torch.nn.Parameter(torch.ones(2)), x.numpy()),
    "bytes": saved,
    "stream": lambda x: io.BytesIO(saved(x)),
}


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_tensor_in_an_odd_place_is_no_pass(diff, place, protocol):
    for side, scale in [("a", 1), ("b", 2)]:
        torch.save({"w": ONES, "odd": HIDING_PLACES[place](scale * ONES)}, f"{side}/x.pt", pickle_protocol=protocol)
    is_read = (place, protocol) == ("set", 4)
    assert [diff("a", "b").status, diff("a/x.pt", "b/x.pt").status] == [1 if is_read else 2] * 2


@pytest.mark.parametrize("lengths", [(4, 4, 4), (4, 900), (900, 4)])
def test_archives_in_a_row_are_not_taken_for_one(diff, lengths):
    """So `torch.distributed.checkpoint` writes its files."""
    Path("x.distcp").write_bytes(b"".join(saved(torch.ones(length)) for length in lengths))
    run = diff("x.distcp", "x.distcp")
    assert (run.status, "several zip archives" in run.err) == (2, True)


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "pack", "status"),
    [
        ("model.pt.gz", lambda x: gzip.compress(saved(x), mtime=0), 2),
        ("y.dat", lambda x: x.numpy().tobytes(), 2),
        ("exported.pt2", lambda x: zipped({"m/data/weights/weight_0": x.numpy().tobytes()}), 2),
        ("plot.png", lambda x: x.numpy().tobytes(), 0),
        ("notes", lambda x: f"\x1b[1m{x}".encode(), 0),
    ],
)
def test_unknown_binary_data_that_differs_is_no_pass(diff, name, pack, status):
    for side in "ab":
        np.save(f"{side}/x.npy", ONES)
        Path(side, name).write_bytes(pack(ONES))
    assert diff("a", "b").status == 0
    Path("b", name).write_bytes(pack(2 * ONES))
    run = diff("a", "b")
    assert (run.status, f"b/{name}: " in run.out) == (status, True)


@pytest.mark.parametrize(("member", "status"), [(b"{}", 0), (saved(ONES), 2)], ids=["text", "tensor"])
def test_other_members_of_an_npz(diff, member, status):
    np.savez("x.npz", x=ONES)
    with zipfile.ZipFile("x.npz", "a") as archive:
        archive.writestr("extra", member)
    run = diff("x.npz", "x.npz")
    assert (run.status, "extra" in run.out + run.err) == (status, True)


def test_a_legacy_file_that_is_cut_short_is_refused(diff):
    save_legacy({"w": ONES}, "x.pt")
    Path("x.pt").write_bytes(Path("x.pt").read_bytes()[:-1])
    run = diff("x.pt", "x.pt")
    assert (run.status, "truncated" in run.err) == (2, True)


def test_judge_takes_numpy_scalars_and_named_tuples():
    x = torch.randn(50)
    torch.save({"x": x, "p": np.float32(3)}, "inputs.pt")
    torch.save(collections.OrderedDict(output=torch.linalg.vector_norm(x.double(), 3).float()), "y.pt")
    assert lastbit("judge", "--op=p_norm", "--inputs=inputs.pt", "--output=y.pt").status == 0
    torch.save(Single(x), "inputs.pt")
    assert lastbit("judge", "--op=p_norm", "--attr=p=3", "--inputs=inputs.pt", "--output=y.pt").status == 0


PADDLE = """
import paddle
x = paddle.arange(6, dtype="float32").reshape([2, 3]) / 4
state = {"w": x, "low": x.astype("bfloat16"), "ids": x.astype("int64")}
for protocol in (2, 4):
    paddle.save(state, f"a/state{protocol}.pdparams", protocol=protocol)
    paddle.save({"layers": [x.T, state["low"]], "step": 3}, f"a/nested{protocol}.pdopt", protocol=protocol)
paddle.save(state["low"], "a/lone.pdtensor")
paddle.save(x.value().get_tensor(), "a/dense")
"""


@pytest.mark.skipif(importlib.util.find_spec("paddle") is None, reason="needs Paddle")
def test_files_of_paddle_save(diff):
    subprocess.run([sys.executable, "-c", PADDLE], check=True, capture_output=True)
    x = torch.arange(6.0).reshape(2, 3) / 4
    for protocol in (2, 4):
        torch.save({"w": x, "low": x.bfloat16(), "ids": x.long()}, f"b/state{protocol}.pt")
        torch.save({"layers": [x.T, x.bfloat16()]}, f"b/nested{protocol}.pt")
    torch.save(x.bfloat16(), "b/lone.pt")
    torch.save(x, "b/dense.pt")
    run = diff("a", "b", "--rule=bitwise", "--json")
    assert (run.status, len(passes(run))) == (0, 12), run.out
    assert [pair["note"] for pair in json.loads(run.out).values() if "note" in pair] == [], "the dtypes are equal"
    assert run.err.endswith("not compared: nested2/step, nested4/step\n")


def test_a_format_is_known_by_its_content(diff):
    for side, x in [("a", ONES), ("b", 2 * ONES)]:
        torch.save({"w": x}, f"{side}/zip.ckpt")
        save_legacy({"w": x}, f"{side}/legacy.pth.tar")
        save_file({"w": x}, f"{side}/safe.weights")
        save_pickle({"w": x.numpy()}, f"{side}/pickled")
        with open(f"{side}/zip.dat", "wb") as file:
            np.save(file, x)
        Path(f"{side}-linked").mkdir()
        np.save(f"{side}-linked/x.npy", x)
        Path(f"{side}/link").symlink_to(f"../{side}-linked")
    names = ["zip.ckpt", "zip.dat", "legacy", "safe", "pickled", "link/x"]
    assert passes(diff("a", "b", "--json")) == dict.fromkeys(names, False)


def test_raw_data_may_begin_like_a_pickle(diff):
    Path("x.bin").write_bytes(b"\x80\x02\x00\x00" * 4)
    assert diff("x.bin", "x.bin", "--dtype=int32").status == 0


def test_every_file_that_is_not_compared_is_listed(diff):
    for side in "ab":
        np.save(f"{side}/x.npy", ONES)
        Path(f"{side}/config.json").write_text(side)
        Path(f"{side}/model.gguf").write_text("GGUF")
        torch.save(argparse.Namespace(side=side), f"{side}/training_args.bin")
    Path("b/.cache").mkdir()
    run = diff("a", "b")
    listed = [line.split(":")[0].strip() for line in run.out.split("Not compared:\n")[1].split("\n\n")[0].splitlines()]
    both = [f"{side}/{name}" for side in "ab" for name in ("config.json", "training_args.bin")]
    assert (run.status, sorted(listed)) == (0, sorted([*both, "model.gguf", "b/.cache"]))
    assert len(diff("a", "b", "--json").err.splitlines()) == len(listed)

    Path("b/model.gguf").write_text("GGUF 2")
    run = diff("a", "b")
    assert (run.status, run.out.startswith("INCOMPLETE"), "b/model.gguf: " in run.out) == (2, True, True)


WEIGHTS = {name: torch.full((4,), float(nth)) for nth, name in enumerate(["embed", "up", "down", "head"])}
SPLITS = {
    "whole": {"model": WEIGHTS},
    "two": {"model-00001-of-00002": ["embed", "up", "down"], "model-00002-of-00002": ["head"]},
    "other two": {"model-00001-of-00002": ["head", "up", "down"], "model-00002-of-00002": ["embed"]},
    "renamed": {"part0": ["up"], "part1": ["head"], "rest": ["embed", "down"]},
    "other renamed": {"part0": ["head"], "part1": ["up", "embed", "down"]},
}


@pytest.mark.parametrize("ours", SPLITS)
@pytest.mark.parametrize("theirs", SPLITS)
def test_shards_are_matched_by_tensor_name(diff, ours, theirs):
    for side, split, weights in [("a", ours, WEIGHTS), ("b", theirs, {**WEIGHTS, "head": -WEIGHTS["head"]})]:
        for stem, names in SPLITS[split].items():
            save_file({name: weights[name] for name in names}, f"{side}/{stem}.safetensors")
    pairs = json.loads(diff("a", "b", "--json").out).values()
    assert sorted(pair["max_abs_diff"] for pair in pairs if pair["total_elements"]) == [0, 0, 0, 6]
    assert len(pairs) == 4
    torch.save(WEIGHTS, "whole.pt")
    assert (diff("a", "whole.pt").status, diff("whole.pt", "b").status) == (0, 1)


def test_a_missing_shard_is_no_pass(diff):
    for side in "ab":
        save_file(WEIGHTS, f"{side}/model-00001-of-00002.safetensors")
    run = diff("a", "b")
    assert (run.status, "only 1 of its 2 shards" in run.out) == (2, True)


@pytest.mark.parametrize(("first", "status"), [("part0.safetensors", 2), ("part0.bin", 0)])
def test_an_index_shows_a_missing_shard_unless_it_is_for_other_files(diff, first, status):
    for side in "ab":
        save_file(WEIGHTS, f"{side}/part0.safetensors")
        Path(side, "model.index.json").write_text(json.dumps({"weight_map": {"up": first, "gate": "part1"}}))
    run = diff("a", "b")
    assert (run.status, "a/part1: an index names it" in run.out) == (status, bool(status))


def test_files_that_repeat_a_name_are_matched_by_path(diff):
    for side, stems in [("a", ["step1", "step2"]), ("b", ["step1", "step3"])]:
        for stem in stems:
            save_file({"output": ONES}, f"{side}/{stem}.safetensors")
    assert passes(diff("a", "b", "--json")) == {"step1": True, "step2": False, "step3": False}
