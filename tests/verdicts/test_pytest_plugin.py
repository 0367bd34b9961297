import json

import pytest

TESTS = """
import torch, lastbit
x = torch.linspace(-3, 3, 999).half()
silu = torch.nn.functional.silu
def test_sound(): lastbit.assert_accurate(silu, silu, (x,))
def test_rounded(): lastbit.assert_accurate(lambda x: x * x.sigmoid(), silu, (x,))
def test_wrong(): lastbit.assert_accurate(torch.relu, silu, (x,))
"""


def test_the_summary_and_the_report(pytester):
    pytester.makepyfile(TESTS)
    result = pytester.runpytest_inprocess("--lastbit-report", "report")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*= lastbit =*", "1 sound, 1 rounded, 1 wrong", "wrong *::test_wrong"])
    records = map(json.loads, (pytester.path / "report/results.jsonl").read_text().splitlines())
    assert [record["impls"]["candidate"]["verdict"] for record in records] == ["sound", "rounded", "wrong"]
    assert "test_wrong" in (pytester.path / "report/report.html").read_text()


def test_strict_fails_rounded(pytester):
    pytester.makepyfile(TESTS)
    pytester.runpytest_inprocess("--lastbit-strict").assert_outcomes(passed=1, failed=2)


def test_a_kernel_that_raises_is_an_error_in_the_reports(pytester):
    pytester.makepyfile("import torch, lastbit\ndef test_it(): lastbit.check(lambda x: x[9], torch.sin, torch.ones(2))")
    result = pytester.runpytest_inprocess("--lastbit-report", "report")
    result.stdout.fnmatch_lines(["1 error", "error *::test_it"])
    outcomes = json.loads((pytester.path / "report/results.jsonl").read_text())["impls"]["candidate"]
    assert (outcomes["status"], outcomes["reason"].startswith("IndexError: index 9")) == ("error", True)


SOUND = "import os, pytest, torch, lastbit\ndef test_ok(): lastbit.check(torch.sin, torch.sin, torch.ones(2))\n"


@pytest.mark.parametrize(
    ("test", "status"),
    [
        ("def test_raises(): raise KeyError", "FAIL"),
        ("def test_lacks(a_fixture): pass", "FAIL"),
        ("raise ImportError", "FAIL"),
        ("def test_stops(): pytest.exit('enough')", "INCOMPLETE"),
    ],
)
def test_no_report_passes_a_test_that_did_not(pytester, test, status):
    pytester.makepyfile(SOUND + test)
    pytester.runpytest_inprocess("--lastbit-report", "report")
    assert (pytester.path / "report/report.md").read_text().startswith(f"## lastbit: {status}")


def test_the_last_results_outlast_a_run_without_tests_but_not_a_crash(pytester):
    pytester.makepyfile(SOUND + "def test_dies(): os._exit(1)")
    pytester.runpytest_inprocess("--lastbit-report", "report", "-k", "ok")
    results = (pytester.path / "report/results.jsonl").read_text()
    for options in (["--collect-only"], ["--setup-plan"], ["-k", "nothing"]):
        pytester.runpytest_inprocess("--lastbit-report", "report", *options)
        assert (pytester.path / "report/results.jsonl").read_text() == results != ""
    pytester.runpytest_subprocess("--lastbit-report", "report")
    assert (pytester.path / "report/report.md").read_text().startswith("## lastbit: INCOMPLETE")
