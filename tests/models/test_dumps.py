import copy
import json
import runpy

import pytest
import torch
from model_zoo import convolutional, kinds, llama, paths, transformer

import lastbit


def dumped(folder, built, change=lambda model: None, record=lastbit.record):
    original, inputs = built
    change(port := copy.deepcopy(original))
    with record(port, folder), torch.no_grad():
        port(*inputs)
    return original


def edit(folder, change):
    dump = json.loads((folder / "dump.json").read_text())
    change(dump["data"])
    (folder / "dump.json").write_text(json.dumps(dump))


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (transformer, lambda model: model.bfloat16()),
        (convolutional, lambda model: None),
        (llama, lambda model: model.set_attn_implementation("sdpa")),
    ],
)
def test_a_right_dump_passes_and_brings_its_inputs(tmp_path, build, change):
    where = lastbit.locate(tmp_path, dumped(tmp_path / "step0" / "rank0", build(), change))
    assert (where.passed, where.unpaired) == (True, ((), ())), where


def test_bugs_in_a_dump_are_placed(tmp_path):
    def change(model):
        model.blocks[0].attention.scale *= 1.05
        model.blocks[1].mlp[0].weight.data[3] *= -1

    # The recorder is one file, which runs without the package.
    record = runpy.run_path(lastbit._record.__file__)["record"]
    where = lastbit.locate(str(tmp_path), dumped(tmp_path, transformer(), change, record))
    assert (paths(where), kinds(where.faults[1])[0]) == (["blocks.0.attention", "blocks.1.mlp.0"], "weights"), where


def test_a_bug_that_a_residual_dilutes_is_no_rearrangement(tmp_path):
    original, inputs = transformer(torch.bfloat16)
    original.blocks[1].attention.o.weight.data *= 0.01
    dumped(tmp_path, (original, inputs), lambda model: setattr(model.blocks[1].attention, "scale", 1.0))
    assert paths(lastbit.locate(tmp_path, original)) == ["blocks.1.attention"]


def test_a_dump_under_autocast(tmp_path):
    built = transformer(depth=1)
    with torch.autocast("cpu", torch.bfloat16):
        dumped(tmp_path, built)
    assert (where := lastbit.locate(tmp_path, built[0])).passed, where
    edit(tmp_path, lambda data: [entry.pop("autocast") for entry in data.values()])
    assert (where := lastbit.locate(tmp_path, built[0])).passed, where


def test_msprobe_may_leave_out_the_model_itself_and_record_operators(tmp_path):
    def as_msprobe(data):
        del data["Module.Transformer.forward.0"]
        data["Functional.relu.0.forward"] = data["Module.head.Linear.backward.0"] = {"input": [], "output": []}

    built = transformer()
    dumped(tmp_path, built, lambda model: setattr(model.blocks[1].norm1, "eps", 1e-3))
    edit(tmp_path, as_msprobe)
    (tmp_path / "construct.json").unlink()
    where = lastbit.locate(tmp_path, *built)
    assert (paths(where), where.unjudged) == (["blocks.1.norm1"], ()), where
    with pytest.raises(ValueError, match="does not hold the model's own inputs"):
        lastbit.locate(tmp_path, built[0])
    edit(tmp_path, lambda data: data.pop("Module.head.Linear.forward.0"))
    assert [part.path for part in lastbit.locate(tmp_path, *built).unjudged] == [""]


def test_a_module_whose_file_is_lost_is_named_and_no_pass(tmp_path):
    original = dumped(tmp_path, transformer())
    (tmp_path / "dump_tensor_data/Module.blocks.0.norm2.LayerNorm.forward.0.output.0.pt").unlink()
    (tmp_path / "dump_tensor_data/Module.blocks.1.mlp.0.Linear.forward.0.input.0.pt").write_bytes(b"PK")
    where = lastbit.locate(tmp_path, original)
    assert (where.passed, where.faults) == (False, ()), where
    assert [part.path for part in where.unjudged] == ["blocks.0.norm2", "blocks.1.mlp.0"]
    assert where.first.reason.endswith("forward.0.output.0.pt is missing")


def test_dumps_that_cannot_be_used(tmp_path):
    original = dumped(tmp_path / "step0", built := transformer(depth=1))
    with pytest.raises(FileExistsError):
        dumped(tmp_path / "step0", built)
    dumped(tmp_path / "step1", built)
    with pytest.raises(ValueError, match="holds 2 dumps: name one"):
        lastbit.locate(tmp_path, original)
    file = tmp_path / "step0/dump.json"
    file.write_text(file.read_text().replace("data_name", "Max"))
    with pytest.raises(ValueError, match=r"it holds no tensors .* needs the task tensor"):
        lastbit.locate(file.parent, original)
    file.write_text(file.read_text()[:500])
    with pytest.raises(ValueError, match=r"dump.json: .* only once its recorder has stopped"):
        lastbit.locate(file.parent, original)
