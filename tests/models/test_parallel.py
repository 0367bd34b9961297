import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

MLP = "model.layers.1.mlp"


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    command = [sys.executable, Path(__file__).with_name("ranks.py"), tmp_path_factory.mktemp("ranks") / "store"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    processes = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, env=environment) for rank in "01"]
    try:
        return [json.loads(process.communicate(timeout=600)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize(
    "name",
    [
        "dtensor",
        "by hand",
        "by hand in bfloat16",
        "by tokens",
        "fsdp of experts",
        "fsdp",
        "fsdp in bfloat16",
        "ddp",
        "ddp in float16",
        "watch",
    ],
)
def test_a_right_parallel_model_passes_on_every_rank(ranks, name):
    assert all(rank[name]["passed"] for rank in ranks), [rank[name]["text"] for rank in ranks]


@pytest.mark.parametrize(
    ("name", "path", "phase", "cause"),
    [
        ("no forward all-reduce", MLP, "forward", "a missing all-reduce, since the sum over 2 ranks"),
        ("two forward all-reduces", MLP, "forward", "2 times the single model's: a doubled all-reduce"),
        ("no backward all-reduce", MLP, "backward", "a missing all-reduce, since the sum over 2 ranks"),
        ("two backward all-reduces", MLP, "backward", "2 times the single model's: a doubled all-reduce"),
        ("fsdp sums", "model.layers.1", "backward", "a sum in place of a mean"),
        ("ddp does not reduce", "module", "backward", "a missing all-reduce, since the mean over 2 ranks"),
        ("fsdp with another epsilon", "model.norm", "forward", "1e-05 in place of 1e-06"),
    ],
)
def test_a_fault_is_named_on_every_rank(ranks, name, path, phase, cause):
    for rank in ranks:
        assert [(*place, cause in reason) for *place, reason in rank[name]["faults"]] == [(path, phase, True)], rank[
            name
        ]["text"]
