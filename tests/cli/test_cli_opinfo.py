"""PyTorch's operator database as a source of cases."""

from cli_support import lastbit

FAULTY_BACKEND = """
import torch

def halved(x, *args, **kwargs):
    return torch.linalg.eigvalsh(x, *args, **kwargs) / 2
"""


def test_the_report_has_a_matrix_of_operators_by_dtype(tmp_path):
    (tmp_path / "backend.py").write_text(FAULTY_BACKEND)
    chosen = ["--api=linalg.eigvalsh", "--dtype=float32,complex64", "--grad", "--case-folders=0"]
    run = lastbit(
        "check", "opinfo", *chosen, "--impl=torch", f"--impl={tmp_path}/backend.py:halved", out=tmp_path / "o"
    )
    right, faulty = (tmp_path / "o/operators.md").read_text().split("## ")[1:]
    assert run.status == 1
    assert "| linalg.eigvalsh | sound | sound |" in right
    assert "| linalg.eigvalsh | **wrong** | **wrong** |" in faulty
