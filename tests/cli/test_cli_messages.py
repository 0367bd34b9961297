"""`judge` and `diff` blame the right thing, and say it once."""

import numpy as np
import pytest
import torch
from cli_support import lastbit

REFERENCE = """
import torch

class Model(torch.nn.Module):
    def forward(self, x, w):
        return torch.nn.functional.rms_norm(x, w.shape, w, 1e-6)
"""


@pytest.fixture
def right(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, w = torch.randn(8, 64).half(), torch.randn(64).half()
    np.savez("in.npz", x=x.numpy(), w=w.numpy())
    (tmp_path / "ref.py").write_text(REFERENCE)
    return torch.nn.functional.rms_norm(x.float(), (64,), w.float(), 1e-6).half().numpy()


def judge(output, *options):
    np.save("y.npy", output)
    return lastbit("judge", "--inputs=in.npz", "--output=y.npy", *(options or ["--reference=ref.py"]))


def test_a_row_of_zeros_is_not_called_a_small_factor(right):
    right[-1] = 0
    run = judge(right)
    assert run.status == 1
    assert [words in run.out for words in ("as if never written", "worst at [7, ", "systematic")] == [True, True, False]


def test_an_output_of_another_shape_is_the_output_files_fault(right):
    run = judge(right.T.copy())
    assert "error: y.npy: output has shape [64, 8], not [8, 64]\n    next: save the output with" in run.out


@pytest.mark.parametrize(("source", "words"), [("x = 1", "ref.py defines no Model"), ("def", "ref.py: SyntaxError")])
def test_a_broken_reference_is_blamed_once(right, tmp_path, source, words):
    (tmp_path / "ref.py").write_text(source)
    run = judge(right)
    assert (run.status, (run.out + run.err).count(words), "in.npz" in run.err) == (2, 1, False), run


def test_a_missing_attribute_names_its_option(right):
    run = judge(right, "--op=group_norm")
    assert (run.status, (run.out + run.err).count("--attr num_groups=N")) == (2, 1), run


def test_diff_says_what_mere_is(right, diff):
    np.save("y.npy", right)
    assert "mean relative error (MERE) 0," in diff("y.npy", "y.npy").out
