"""Plans that release c040fd9 found and saved. `digests.json` has the results that the same release gave for them."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

import lastbit

FOLDER = Path(__file__).with_name("stored")
DIGESTS = json.loads((FOLDER / "digests.json").read_text())


def digest(path):
    inputs = []
    for nth, own in enumerate(json.loads(path.read_text())["formula"]["inputs"]):
        counter = torch.arange(torch.Size(own["shape"]).numel()) + 1000 * nth
        values = (counter * counter * 7919 % 100003).double() / 25013 - 2
        inputs.append(values.reshape(own["shape"]).to(getattr(torch, own["dtype"])))
    outputs = lastbit.Plan.load(path).run(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return hashlib.sha256(b"".join(y.double().numpy().tobytes() for y in outputs)).hexdigest()


@pytest.mark.parametrize("name", DIGESTS)
def test_a_plan_of_version_2_gives_its_bits_also_when_saved_again(name, tmp_path):
    assert json.loads((FOLDER / name).read_text())["version"] == 2
    lastbit.Plan.load(FOLDER / name).save(tmp_path / name)
    assert digest(FOLDER / name) == digest(tmp_path / name) == DIGESTS[name]
