"""The part of the pytest plugin that `--lastbit-audit` turns on."""

from __future__ import annotations

import contextlib
import inspect
import json
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from lastbit import _native
from lastbit._audit import hooks
from lastbit._audit.assertions import Watcher
from lastbit._audit.auditing import Auditor
from lastbit._audit.tape import Site

PROPERTY = "lastbit_audit"


class Audit:
    """Lines travel on the tests' reports, so they also arrive from pytest-xdist's workers. They gather in a file."""

    def __init__(self, config: pytest.Config, collector: Any) -> None:
        self.config, self.collector = config, collector
        if not (seconds := config.getoption("--lastbit-audit-time")) > 0:
            raise pytest.UsageError(f"--lastbit-audit-time is {seconds:g}; it must be a number of seconds above zero")
        self.auditor = Auditor(str(config.rootpath), seconds)
        self.is_enforced = config.getoption("--lastbit-audit") == "enforce"
        self.pending: list[dict[str, Any]] = []
        self.summary = ""
        self.page: Path | None = None
        config.add_cleanup((undo := contextlib.ExitStack()).close)
        self.lines = Path(undo.enter_context(tempfile.TemporaryDirectory()), "audit.jsonl")
        self.lines.touch()
        hooks.install(undo)

    # Innermost, so that what other plugins set up for a test still holds when its kernels are called again.
    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, None]:
        if item.get_closest_marker("lastbit_no_audit") is not None:
            yield
            return
        test = inspect.unwrap(getattr(item, "function", len))
        code = getattr(test, "__code__", None)
        watcher = Watcher(Site(code.co_filename, code.co_firstlineno) if code else Site(str(item.path), 0))
        with hooks.watching(watcher, test):
            outcome = yield
        # A `unittest.TestCase` keeps its failures to itself until the report is made.
        has_passed = outcome.excinfo is None and not getattr(item, "_excinfo", None)
        if outcome.excinfo is None or isinstance(outcome.excinfo[1], (Exception, pytest.fail.Exception)):
            self.pending = self.auditor.lines(watcher, item.nodeid, has_passed)
        watcher.clear()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        report = (yield).get_result()
        lines, self.pending = self.pending, []
        setattr(report, PROPERTY, lines)
        faults = [line for line in lines if line["verdict"] in ("wrong", "lossy")]
        if self.is_enforced and faults and report.passed:
            said = (
                [f"{own['file']}:{own['line']}: {own['verdict']}: {own['reason']}", *own["details"]] for own in faults
            )
            report.outcome, report.longrepr = "failed", "\n".join("\n  ".join(own) for own in said)

    # After pytest-xdist has sent the report on.
    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # pytest keeps every report to the end.
        lines = vars(report).pop(PROPERTY, ())
        # pytest-rerunfailures reports each attempt.
        if lines and str(report.outcome) != "rerun":
            with self.lines.open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(line) + "\n" for line in lines)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_sessionfinish(self) -> Generator[None, Any, None]:
        # A suite that never calls `check` gets no reports on checks. Those come first.
        if not (collector := self.collector).records:
            collector.failures = []
        yield
        is_refused = collector.folder is None and self.config.getoption("--lastbit-report")
        if hasattr(self.config, "workerinput") or not collector.has_started or is_refused:
            return
        checks, is_verbose = collector.page if collector.records else None, self.config.getoption("verbose") > 0
        self.summary, pages = _native.report_audit(self.lines, collector.folder, checks, is_verbose)
        if pages is not None:
            self.page, collector.page = pages[0], pages[1] or pages[0]

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.summary:
            terminalreporter.section("lastbit audit")
            terminalreporter.line(self.summary)
            if self.page is not None:
                terminalreporter.line(f"report: {self.page}")
