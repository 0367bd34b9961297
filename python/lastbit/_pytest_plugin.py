"""Summarises a test run's verdicts, and offers strictness and a report folder."""

from __future__ import annotations

import json
import os
import sys
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

from lastbit import _native
from lastbit._api.check import SESSION

PROPERTY = "lastbit_results"
MOST_LISTED = 20


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("lastbit")
    group.addoption("--lastbit-strict", action="store_true", help="fail `rounded` verdicts and changed inputs too")
    group.addoption(
        "--lastbit-report", metavar="DIR", help="write results.jsonl and the reports to DIR, replacing earlier ones"
    )


def pytest_configure(config: pytest.Config) -> None:
    collector, was_strict = Collector(config), SESSION.strict
    config.pluginmanager.register(collector)
    SESSION.strict = was_strict or config.getoption("--lastbit-strict")
    SESSION.listeners.append(collector.note)

    def restore() -> None:
        SESSION.strict = was_strict
        SESSION.listeners.remove(collector.note)

    config.add_cleanup(restore)


class Collector:
    """Records travel on the tests' reports, so they also arrive from pytest-xdist's workers."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.pending: list[dict[str, Any]] = []
        self.records: list[dict[str, Any]] = []

    def note(self, outcomes: dict[str, Any], tensors: list[Any], strict: bool) -> None:
        described = [(str(getattr(x, "dtype", "")).rpartition(".")[2], list(getattr(x, "shape", ()))) for x in tensors]
        dtype, shape = next(iter(described), ("", []))
        frameworks: list[str] = [name for name in ("lastbit", "torch", "paddle") if name in sys.modules]
        versions = {name: str(sys.modules[name].__version__) for name in frameworks}
        run = {"versions": versions, "threads": os.cpu_count() or 1, "strict": strict}
        self.pending.append(
            {
                "schema": 1,
                "draw": "given",
                "seed": 0,
                "weak": outcomes.get("weak", False),
                "pairs": {},
                "run": run,
                "shape": shape,
                "dtype": dtype,
                "call": ", ".join(f"{dtype} {shape}" for dtype, shape in described),
                "impls": {"candidate": outcomes},
            }
        )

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

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.records += getattr(report, PROPERTY, [])

    def pytest_sessionfinish(self) -> None:
        seen: Counter[str] = Counter()
        for record in self.records:
            seen[test := record["id"]] += 1
            record["id"] = test if seen[test] == 1 else f"{test}~{seen[test]}"
        if (folder := self.config.getoption("--lastbit-report")) and not hasattr(self.config, "workerinput"):
            _native.write_report(folder, [json.dumps(record) for record in self.records])

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self.records:
            return
        verdicts = [(record["impls"]["candidate"].get("verdict", "error"), record) for record in self.records]
        counts = Counter(verdict for verdict, _ in verdicts) + Counter(
            weak=sum(record["weak"] for record in self.records)
        )
        terminalreporter.section("lastbit")
        terminalreporter.line(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
        notable = sorted(
            (pair for pair in verdicts if pair[0] != "sound" or pair[1]["weak"]),
            key=lambda pair: pair[0] in ("sound", "rounded"),
        )
        for verdict, record in notable[:MOST_LISTED]:
            terminalreporter.line(f"{verdict:10}{record['id']}{' (weak)' if record['weak'] else ''}")
        if len(notable) > MOST_LISTED:
            terminalreporter.line(f"and {len(notable) - MOST_LISTED} more")
        if folder := self.config.getoption("--lastbit-report"):
            terminalreporter.line(f"report: {os.path.join(folder, 'report.html')}")
