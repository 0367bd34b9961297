"""Every row of the table, against real Paddle."""

import inspect
import re
from pathlib import Path

import pytest
from table_calls import CALLS, UNREFERENCED, lines

from lastbit._paddle import api, table
from lastbit._paddle.row import signature_of

DOCUMENT = Path(__file__).parents[2] / "docs/paddle.md"

# Paddle's gradients are wrong here, as docs/paddle.md shows.
FAULTY_GRADIENTS = """
lerp: f[6], f[6], f[6]
F.group_norm: f[2,3,3,6], 3, data_format="NHWC"
F.gaussian_nll_loss: f[4,6], f[4,6], f[4,6]
diagonal_scatter T.fill_diagonal_tensor: f[4,6], f[4], 1
diag_embed: f[3,4]
unfold: f[9], 0, 3, 2
linalg.cholesky_solve: f[4,2], f[4,4]
linalg.eigvals: f[4,4]
linalg.householder_product: f[4,3], f[3]
"""

# Paddle's erfinv loses small results. An eigenvector's gradient depends on its phase, which nothing fixes.
ERFINV = {'paddle.erfinv(Tensor([5,7],"float32"))': "lossy"}
# Probes show these faults, which docs/paddle.md lists.
MATRIX_EXP = {'paddle.linalg.matrix_exp(Tensor([4,4],"float32"))': "wrong"}
NORMS = {f'paddle.linalg.{name}(Tensor([3,4,5],"float32"), 3.0, 1)': "wrong" for name in ("norm", "vector_norm")}
EIG = {'paddle.linalg.eig(Tensor([4,4],"float32"))': "undecided"}


def failures(results):
    verdicts = {line: result.get("verdict", result.get("reason")) for line, result in results.items()}
    return {line: verdict for line, verdict in verdicts.items() if verdict not in ("sound", "rounded")}


def is_independent(result):
    return "own float64" not in result.get("obstacle", "")


@pytest.fixture(scope="module")
def forward(sweep):
    return sweep(lines(CALLS), "--impl=paddle", "--impl=torch")


def test_every_row_is_called():
    def rows(entries):
        return {table.row_of(line.partition("(")[0]) for line in lines(entries)}

    called = {line.partition("(")[0].removeprefix("paddle.") for line in lines(CALLS) + lines(UNREFERENCED)}
    assert set(table.ROWS) - called == set()
    assert all(row.reference for row in rows(CALLS))
    assert not any(row.reference for row in rows(UNREFERENCED))
    assert len({api.find(f"paddle.{name}") for name, row in table.ROWS.items() if row.reference}) >= 200


def test_rows_use_paddles_names():
    """A misspelt name would leave a tensor without valid values."""
    for name, row in table.ROWS.items():
        function = api.resolve(f"paddle.{name}")
        ours, theirs = inspect.signature(row.reference or function).parameters, signature_of(function)
        assert set(row.makers) <= set(ours), name
        needed = {name for name, parameter in list(ours.items())[1:] if parameter.default is parameter.empty}
        assert theirs is None or needed <= set(theirs.parameters), name


def test_paddle_agrees_with_every_row(forward):
    assert failures(forward.results()) == ERFINV | MATRIX_EXP
    assert [line for line, result in forward.results().items() if not is_independent(result)] == []


def test_torch_runs_every_row(forward):
    assert failures(forward.results("torch")) == {}
    assert all("torch_vs_paddle" in record["pairs"] for record in forward.records)


def test_gradients_agree_with_every_row(sweep):
    faulty = lines(FAULTY_GRADIENTS)
    results = sweep([line for line in lines(CALLS) if '"float' in line and line not in faulty], "--grad").results()
    assert failures(results) == ERFINV | EIG | NORMS
    assert all(map(is_independent, results.values()))


def test_functions_without_a_reference_get_valid_values(sweep):
    results = sweep(lines(UNREFERENCED)).results()
    assert {result["status"] for result in results.values()} == {"done"}


@pytest.mark.parametrize("options", ["", "--grad", "--draw large"])
def test_the_documented_faults_are_found(sweep, options):
    """Each table of faults stands under a heading that gives its options."""
    sections = re.split(r"^### ", DOCUMENT.read_text().partition("## Faults")[2], flags=re.M)[1:]
    (section,) = (text for text in sections if "".join(re.findall("`(.*)`", text.splitlines()[0])) == options)
    expected = dict(re.findall(r"^\| `(paddle\..*?)` \| `(\w+)` \|", section, flags=re.M))
    run = sweep(list(expected), *options.split())
    assert run.status == 1
    assert {line: result.get("verdict", result["status"]) for line, result in run.results().items()} == expected
