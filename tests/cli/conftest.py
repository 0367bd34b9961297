from functools import partial

import pytest
from cli_support import EXAMPLE, ROOT, in_process, lastbit


@pytest.fixture
def diff(capfd):
    return partial(in_process, capfd, "diff")


@pytest.fixture(scope="session")
def story(tmp_path_factory):
    """The GroupNorm example, with PyTorch and its three kernels."""
    names = ("one_pass", "saved_statistics", "whole_tiles")
    kernels = [f"--impl={EXAMPLE / 'kernels.py'}:{name}" for name in names]
    out = tmp_path_factory.mktemp("story")
    return lastbit("check", EXAMPLE / "cases.jsonl", "--op=group_norm", "--impl=torch", *kernels, out=out)


@pytest.fixture(scope="session")
def located(tmp_path_factory):
    """The example of a whole model, whose port has one wrong epsilon."""
    files = (ROOT / "examples/model" / name for name in ("port.py", "original.py"))
    return lastbit("locate", *files, out=tmp_path_factory.mktemp("located"))
