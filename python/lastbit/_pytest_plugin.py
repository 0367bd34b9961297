"""Summarises a test run's verdicts, and offers strictness and a report folder."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
from collections import Counter
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from lastbit import _native
from lastbit._api.emulate import emulate
from lastbit._results.outcome import Outcome, Status
from lastbit._results.records import SESSION, record_of
from lastbit._triton.state import DEFAULT_GPU

PROPERTY = "lastbit_results"
MAX_LISTED = 20


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("lastbit")
    group.addoption("--lastbit-strict", action="store_true", help="fail `rounded` verdicts and changed inputs too")
    group.addoption(
        "--lastbit-emulate",
        metavar="GPU",
        nargs="?",
        const=DEFAULT_GPU,
        help=f'run Triton kernels and device="cuda" on the CPU, as that GPU would ({DEFAULT_GPU} by default)',
    )
    group.addoption(
        "--lastbit-report", metavar="DIR", help="write results.jsonl and the reports to DIR, replacing earlier ones"
    )
    # Two flags, since one with an optional value would take the path after it for that value.
    for flag, mode, meaning in (
        ("--lastbit-audit", "report", "judge every assertion on two tensors, and fail nothing"),
        ("--lastbit-audit=enforce", "enforce", "also fail the tests whose kernel is wrong or lossy"),
    ):
        group.addoption(flag, action="store_const", const=mode, dest="lastbit_audit", help=meaning)
    group.addoption(
        "--lastbit-audit-time", type=float, default=60, metavar="SECONDS", help="the audit's limit for one assertion"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may already ask whether there is a GPU."""
    if (gpu := early_config.known_args_namespace.lastbit_emulate) is not None:
        emulation = contextlib.ExitStack()
        early_config.add_cleanup(emulation.close)
        try:
            emulation.enter_context(emulate(gpu))
        except (ValueError, ImportError) as error:
            raise pytest.UsageError(f"--lastbit-emulate: {error}") from error


def pytest_report_header(config: pytest.Config) -> str | None:
    gpu = config.getoption("--lastbit-emulate")
    return gpu and f"lastbit: Triton and CUDA are emulated on the CPU, for the {gpu.upper()}"


def pytest_configure(config: pytest.Config) -> None:
    collector, was_strict = Collector(config), SESSION.strict
    config.pluginmanager.register(collector)
    SESSION.strict = was_strict or config.getoption("--lastbit-strict")
    SESSION.listeners.append(collector.note)

    def restore() -> None:
        SESSION.strict = was_strict
        SESSION.listeners.remove(collector.note)

    config.add_cleanup(restore)
    config.addinivalue_line("markers", "lastbit_no_audit: --lastbit-audit leaves this test alone")
    if config.getoption("--lastbit-audit"):
        config.pluginmanager.register(importlib.import_module("lastbit._audit.plugin").Audit(config, collector))


def record_of_call(outcome: Outcome, tensors: Sequence[Any], strict: bool) -> dict[str, Any]:
    described = [(str(getattr(x, "dtype", "")).rpartition(".")[2], list(getattr(x, "shape", ()))) for x in tensors]
    dtype, shape = next(iter(described), ("", []))
    call = ", ".join(f"{dtype} {shape}" for dtype, shape in described)
    return record_of(outcome, strict, shape=shape, dtype=dtype, call=call)


def without_verdict(test: str, status: Status, reason: str) -> dict[str, Any]:
    record = record_of_call(Outcome.without_verdict(status, reason), [], False)
    return {**record, "id": test, "source": test.partition("::")[0]}


def outcome_in(record: dict[str, Any]) -> Outcome:
    return Outcome(record["impls"]["candidate"])


class Collector:
    """Records travel on the tests' reports, so they also arrive from pytest-xdist's workers."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.pending: list[dict[str, Any]] = []
        self.records: list[dict[str, Any]] = []
        # The tests that failed in a way which no record shows.
        self.failures: list[dict[str, Any]] = []
        is_dry = config.getoption("--collect-only") or config.getoption("setuponly", False)
        is_writer = not is_dry and not hasattr(config, "workerinput")
        self.folder = config.getoption("--lastbit-report") if is_writer else None
        # A test may change the working folder.
        self.folder = self.folder and os.path.join(config.invocation_params.dir, self.folder)
        self.has_started, self.finished = False, 0
        self.page: Path | None = None

    def note(self, outcome: Outcome, tensors: Sequence[Any], strict: bool) -> None:
        self.pending.append(record_of_call(outcome, tensors, strict))

    # The newer `wrapper=True` would break every pytest run under pluggy 1.0.
    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        outcome = yield
        report = outcome.get_result()
        source, line, _ = item.location
        setattr(
            report,
            PROPERTY,
            [{**record, "id": item.nodeid, "source": source, "case_idx": (line or 0) + 1} for record in self.pending],
        )
        self.pending = []

    def write(self, records: list[dict[str, Any]], unfinished: int) -> None:
        seen: Counter[str] = Counter()
        for record in records:
            seen[test := record["id"]] += 1
            record["id"] = test if seen[test] == 1 else f"{test}~{seen[test]}"
            record["run"]["planned"] = len(records) + unfinished
        if self.folder:
            try:
                self.page = _native.write_report(self.folder, [json.dumps(record) for record in records])
            except ValueError as error:
                self.folder = None
                pytest.exit(f"lastbit: {error}", pytest.ExitCode.USAGE_ERROR)

    def pytest_runtest_logstart(self) -> None:
        if not self.has_started:
            # If a kernel kills pytest, this is what remains, and not the last run's pass.
            self.has_started = True
            self.write([without_verdict("pytest", "skipped", "the tests are still running, or pytest has died")], 1)

    def pytest_runtest_logfinish(self) -> None:
        self.finished += 1

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.failures.append(without_verdict(report.nodeid, "error", report.longreprtext[-2000:]))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        own = getattr(report, PROPERTY, [])
        self.records += own
        if report.failed and all(outcome_in(record).passes_when(record["run"]["strict"]) for record in own):
            # pytest-xdist reports the death of a worker outside the three phases.
            status: Status = "error" if report.when in ("setup", "call", "teardown") else "crashed"
            cause = getattr(getattr(report.longrepr, "reprcrash", None), "message", report.longreprtext)
            self.failures.append(without_verdict(report.nodeid, status, cause[:2000]))

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self.has_started or self.failures:
            is_cut_short = exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
            unfinished = max(session.testscollected - self.finished, 1) if is_cut_short else 0
            self.write(self.records + self.failures, unfinished)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.folder and self.page is None:
            terminalreporter.line(f"lastbit: no test ran, so {self.folder} is as it was")
        if not self.records:
            return
        verdicts = [(outcome_in(record).verdict, record) for record in self.records]
        counts = Counter(verdict for verdict, _ in verdicts) + Counter(
            weak=sum(record["weak"] for record in self.records)
        )
        terminalreporter.section("lastbit")
        terminalreporter.line(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
        notable = sorted(
            (pair for pair in verdicts if pair[0] != "sound" or pair[1]["weak"]),
            key=lambda pair: outcome_in(pair[1]).passes,
        )
        for verdict, record in notable[:MAX_LISTED]:
            terminalreporter.line(f"{verdict:10}{record['id']}{' (weak)' if record['weak'] else ''}")
        if len(notable) > MAX_LISTED:
            terminalreporter.line(f"and {len(notable) - MAX_LISTED} more")
        if self.page is not None:
            terminalreporter.line(f"report: {self.page}")
