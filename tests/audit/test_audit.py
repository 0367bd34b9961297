"""`pytest --lastbit-audit`, on real runs of pytest."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[1]

CONFTEST = """
import hashlib, random
import numpy as np, pytest, torch
import lastbit._audit.tape

lastbit._audit.tape.MAX_STEPS = 1000
random.seed(0), np.random.seed(0)

@pytest.fixture(autouse=True)
def note_what_a_test_leaves(request):
    x = request.getfixturevalue("x") if "x" in request.fixturenames else torch.zeros(1)
    yield
    left = x.numpy().tobytes() + torch.get_rng_state().numpy().tobytes()
    with open("left.txt", "a") as file:
        print(request.node.name, hashlib.sha256(left).hexdigest(), random.random(), np.random.rand(), file=file)
"""


def run_pytest(folder, *options):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--color=no", "-rA", *map(str, options)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def outcomes(run):
    return sorted(re.findall(r"^(?:PASSED|FAILED|ERROR) \S+", run.stdout, re.MULTILINE))


def lines_in(folder):
    return [json.loads(line) for line in (folder / "audit.jsonl").read_text().splitlines()]


def suite_in(folder):
    shutil.copy(HERE / "ordinary_suite.py", folder / "test_suite.py")
    (folder / "conftest.py").write_text(CONFTEST)
    return folder


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    folder = suite_in(tmp_path_factory.mktemp("audited"))
    # The flag must not take the path after it for its value.
    return folder, run_pytest(folder, "--lastbit-report", "out", "--lastbit-audit", "test_suite.py")


@pytest.fixture(scope="module")
def line(audited):
    lines = lines_in(audited[0] / "out")

    def of(name):
        (own,) = (line for line in lines if line["test"].endswith(f"::test_{name}"))
        return own

    return of


def test_it_changes_no_outcome_tensor_or_random_number(audited, tmp_path):
    plain = run_pytest(suite_in(tmp_path))
    assert outcomes(audited[1]) == outcomes(plain)
    assert [own for own in outcomes(plain) if "PASSED" not in own] == [
        "FAILED test_suite.py::test_fails_a_right_kernel"
    ]
    assert (audited[0] / "left.txt").read_text() == (tmp_path / "left.txt").read_text()


@pytest.mark.parametrize(
    ("name", "verdict", "flags", "is_rerun"),
    [
        ("cases[8]", "sound", [], True),
        ("cases[16]", "sound", [], False),
        ("reference_first", "wrong", [], True),
        ("only_a_probe_shows_it", "wrong", [], True),
        ("in_place", "sound", [], True),
        ("gradient[1]", "sound", [], True),
        ("gradient[1.002]", "wrong", [], True),
        ("modules_from_one_seed", "sound", [], True),
        ("kernel_gets_a_cast", "rounded", [], True),
        ("ratio", "sound", [], True),
        ("early_return", "sound", [], True),
        ("counted_mismatches", "sound", [], True),
        ("cosine", "rounded", [], True),
        ("decibels", "rounded", [], True),
        ("scalars", "sound", [], True),
        ("largest", "sound", [], True),
        ("vacuous", "sound", ["vacuous"], True),
        ("flaky", "sound", ["flaky"], True),
        ("zeros_are_right", "sound", [], True),
        ("compiled", "sound", [], False),
        ("tensors_in_an_object", "sound", [], False),
        ("measured_in_numpy", "sound", [], True),
        ("asserted_in_numpy", "sound", [], True),
        ("copied_arrays", "sound", [], True),
        ("input_for_another_result", "wrong", [], True),
        ("few_sums", "sound", ["flaky"], True),
        ("forgotten_clone", "undecided", ["vacuous"], True),
        ("forgotten_abs", "sound", ["vacuous"], True),
        ("settings[2e-06]", "wrong", [], True),
        ("quantised", "rounded", [], False),
        ("fails_a_right_kernel", "sound", ["flaky"], True),
    ],
)
def test_verdicts_and_flags(line, name, verdict, flags, is_rerun):
    own = line(name)
    assert (own["verdict"], own["flags"], own["one_run"] is None) == (verdict, flags, is_rerun), own


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("no_ancestry", "not computed from the kernel's inputs"),
        ("two_kernels", "both sides are kernels"),
        ("reference_reads_a_number", "read into Python"),
        ("noise_of_its_own", "random values"),
        ("shifted_input", "the test computes"),
        ("reference_in_numpy", "not computed by PyTorch"),
        ("too_large", "too large"),
    ],
)
def test_what_cannot_be_judged_says_why(line, name, reason):
    assert line(name)["verdict"] == "undecided"
    assert reason in line(name)["reason"]


def test_a_bug_is_named_at_the_references_line(line):
    own = line("only_a_probe_shows_it")
    assert "1e-05 in place of 1e-06 (eps)" in own["reason"]
    source = (HERE / "ordinary_suite.py").read_text().splitlines()
    assert "rsqrt" in source[int(re.match(r"at test_suite.py:(\d+)", own["details"][0])[1]) - 1]
    assert "assert_close" in source[own["line"] - 1]


def test_inputs_with_a_structure_keep_it(line):
    assert "no input of plain random floats" in line("inputs_with_structure")["one_run"]
    assert line("inputs_with_structure")["verdict"] != "wrong"


@pytest.mark.parametrize("name", ["wants_a_difference", "exempt"])
def test_what_is_left_out(audited, name):
    assert not [own for own in lines_in(audited[0] / "out") if name in own["test"]]


def test_a_loop_is_audited_at_both_ends(audited):
    lines = [own for own in lines_in(audited[0] / "out") if own["test"].endswith("test_loop")]
    assert [own["verdict"] for own in lines] == ["sound"] * 7 + ["wrong"]
    assert "not judged: 4 earlier passes of this line" in lines[-1]["details"]


@pytest.mark.parametrize(
    ("name", "tolerance", "scale"),
    [
        ("in_place", "atol=0, rtol=1e-5", 1e-5),
        ("ratio", "ratio=0.02", 0.02),
        ("counted_mismatches", "atol=0.2, rtol=0.02", 0.075),
        ("cosine", "> 0.99", 1),
        ("decibels", "> 20", 0.1),
        ("largest", "< 0.01", 0.01),
        ("measured_in_numpy", "< 0.01", 0.01),
        ("asserted_in_numpy", None, 0.03),
        ("isclose", "atol=0.001, rtol=0.01", 0.011),
        ("cosine_of_tensors", "< 0.001", 1),
    ],
)
def test_tolerances_are_read_in_the_tests_own_form(line, name, tolerance, scale):
    assert line(name)["tolerance"] == tolerance
    assert line(name)["scale_passed"] == pytest.approx(scale, rel=0.15)


def test_a_limit_that_was_not_seen_gets_no_advice(line):
    assert (line("early_return")["tolerance"], line("early_return")["suggested"]) == (None, None)


def test_suggested_tolerances_can_be_pasted(line, tmp_path):
    source = (HERE / "ordinary_suite.py").read_text().splitlines()
    pasted = {
        "ratio": "ratio=0.02",
        "counted_mismatches": "rtol=0.02, atol=0.2",
        "cosine": "> 0.99",
        "decibels": "> 20",
        "vacuous": "atol=0.01, rtol=0.01",
        "flaky": "< 0.02",
        "fails_a_right_kernel": "atol=0, rtol=0",
    }
    for name, old in pasted.items():
        nth = line(name)["line"] - 1
        assert old in source[nth]
        source[nth] = source[nth].replace(old, line(name)["suggested"])
    seeds = "@pytest.fixture(autouse=True, params=range(30))\ndef x(request):\n    torch.manual_seed(request.param)"
    text = "\n".join(source).replace("@pytest.fixture(autouse=True)\ndef x():\n    torch.manual_seed(0)", seeds)
    (tmp_path / "test_suite.py").write_text(text)
    run = run_pytest(tmp_path, *(f"test_suite.py::test_{name}" for name in pasted))
    assert f" {30 * len(pasted)} passed" in run.stdout, run.stdout


def test_the_worst_comes_first_in_the_terminal_and_the_page(audited):
    summary = audited[1].stdout.partition(" lastbit audit ")[2]
    labels = re.findall(r"^  line \d+: (\w+)", summary, re.MULTILINE)
    assert labels == ["wrong"] * 6 + ["vacuous"] * 3 + ["flaky"] * 3
    page = (audited[0] / "out/report.html").read_text()
    assert re.findall(r"<h3>(.*?)</h3>", page)[:12] == re.findall(r"^test_suite.py::\S+$", summary, re.MULTILINE)
    assert "&lt;script&gt;" in page
    assert "<script" not in page


def test_enforce_under_xdist_fails_only_what_is_wrong(audited, tmp_path):
    run = run_pytest(suite_in(tmp_path), "--lastbit-audit=enforce", "--lastbit-report", "out", "-n", 2)
    failed = {own.rpartition("::test_")[2] for own in outcomes(run) if own.startswith("FAILED")}
    wrong = {"reference_first", "only_a_probe_shows_it", "gradient[1.002]", "input_for_another_result"}
    wrong |= {"settings[2e-06]", "loop"}
    assert failed == wrong | {"fails_a_right_kernel"}
    assert "1e-05 in place of 1e-06" in run.stdout.partition(" lastbit audit ")[0]
    verdicts = ({(own["test"], own["verdict"]) for own in lines_in(x / "out")} for x in (tmp_path, audited[0]))
    assert next(verdicts) == next(verdicts)


TRITON_SUITE = """
import lastbit, torch, triton, triton.language as tl

@triton.jit
def softplus(x, y, n, THRESHOLD: tl.constexpr):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    v = tl.load(x + i, i < n).to(tl.float32)
    tl.store(y + i, tl.where(v > THRESHOLD, v, tl.log(1 + tl.exp(v))), i < n)

def compare(threshold):
    x = torch.randn(1000, device="cuda", dtype=torch.bfloat16)
    y = torch.empty_like(x)
    softplus[(4,)](x, y, 1000, threshold)
    torch.testing.assert_close(y, torch.nn.functional.softplus(x), atol=0.1, rtol=0.1)

def test_right():
    compare(20)

def test_wrong():
    compare(2)

def test_with_check():
    lastbit.assert_accurate(torch.exp, torch.exp, (torch.randn(64),))
"""


def test_together_with_emulation_and_with_checks(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    (tmp_path / "test_triton.py").write_text(TRITON_SUITE)
    run = run_pytest(tmp_path, "--lastbit-audit", "--lastbit-emulate", "h100", "--lastbit-report", "out")
    assert run.returncode == 0, run.stdout
    found = [(own["verdict"], own["one_run"]) for own in lines_in(tmp_path / "out")]
    assert found == [("sound", None), ("wrong", None)]
    assert "test_with_check" in (tmp_path / "out/checks.html").read_text()
    assert "lastbit audit" in (tmp_path / "out/report.html").read_text()


NO_LEAK = """
import gc, pytest, torch

@pytest.mark.parametrize("rows", [1, 2, 3])
def test_exp(rows):
    x = torch.randn(rows, 977)
    torch.testing.assert_close(torch.exp2(x * 1.4426950408889634), x.exp())

def test_nothing_is_kept():
    gc.collect()
    assert not [x.shape for x in gc.get_objects() if type(x) is torch.Tensor and x.numel() % 977 == 0 < x.numel()]
"""


def test_no_tensor_outlives_its_test(tmp_path):
    (tmp_path / "test_leak.py").write_text(NO_LEAK)
    run = run_pytest(tmp_path, "--lastbit-audit")
    assert "3 sound" in run.stdout
    assert run.returncode == 0, run.stdout


def test_the_example_prints_what_the_docs_show(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    printed = run_pytest(tmp_path, "examples/audit", "--lastbit-audit").stdout
    for page in ("README.md", "README.zh-CN.md"):
        (shown,) = re.findall(
            r"^\$ pytest examples/audit --lastbit-audit\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M
        )
        # Another processor's last bits may move a figure.
        assert re.sub(r"[\d.e-]{2,}", "", shown) in re.sub(r"[\d.e-]{2,}", "", printed)


IN_PLACE = """
import torch

def test_same():
    x = torch.randn(8, 8)
    y = x
    x.mul_(2)
    torch.testing.assert_close(x, y)

def test_copy():
    x = torch.randn(8, 8).mul_(2)
    torch.testing.assert_close(x.clone(), x)
"""


def test_a_tensor_changed_in_place_and_compared_with_itself_needs_a_clone(tmp_path):
    (tmp_path / "test_in_place.py").write_text(IN_PLACE)
    run = run_pytest(tmp_path, "--lastbit-report", "out", "--lastbit-audit")
    found = [(own["verdict"], own["flags"], own["cause"]) for own in lines_in(tmp_path / "out")]
    assert found == [("undecided", ["vacuous"], "aliased"), ("sound", [], None)]
    assert "next: clone the input before an in-place call" in run.stdout
    assert "lower the tolerance" not in run.stdout
