"""A progress bar, on a terminal or in a notebook, once a run has taken a while."""

from __future__ import annotations

import shutil
import sys
import time

QUIET_SECONDS = 2
WIDTH = 24


class Progress:
    def __init__(self, total: int) -> None:
        self.total, self.done, self.start, self.length = total, -1, time.monotonic(), 0
        self.is_seen = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self.length:
            self.show("")

    def advance(self, name: str) -> None:
        self.done += 1
        if self.is_seen and time.monotonic() - self.start > QUIET_SECONDS:
            bar = "#" * (WIDTH * self.done // self.total)
            self.show(
                f"lastbit [{bar:{WIDTH}}] {self.done}/{self.total} {name}"[: shutil.get_terminal_size().columns - 1]
            )

    def show(self, line: str) -> None:
        print(f"\r{line:{self.length}}\r", end="", file=sys.stderr, flush=True)
        self.length = len(line)
