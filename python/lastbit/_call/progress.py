"""A progress bar, on a terminal or in a notebook, once a run has taken a while."""

from __future__ import annotations

import shutil
import sys
import threading
import time

QUIET_SECONDS = 2
# The bar is drawn again no more often than this.
FRAME_SECONDS = 0.1
WIDTH = 24

# Only the outermost bar is drawn.
TERMINAL = threading.Lock()


class Progress:
    def __init__(self, total: int = 0) -> None:
        self.total, self.done, self.start, self.drawn, self.length = total, -1, time.monotonic(), 0.0, 0
        self.is_seen = False

    def __enter__(self) -> Progress:
        has_reader = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self.is_seen = has_reader and TERMINAL.acquire(blocking=False)
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_seen:
            TERMINAL.release()
        if self.length:
            self.write("")

    def advance(self, name: str) -> None:
        self.done += 1
        self.show(self.done, self.total, f"{self.done}/{self.total} {name}")

    def show(self, done: int, total: int, doing: str) -> None:
        if not self.is_seen or (now := time.monotonic()) < max(self.start + QUIET_SECONDS, self.drawn + FRAME_SECONDS):
            return
        bar, self.drawn = "#" * (WIDTH * done // max(total, 1)), now
        line = f"lastbit [{bar:{WIDTH}}] {now - self.start:.0f} s, {doing or 'working'}"
        self.write(line[: shutil.get_terminal_size().columns - 1])

    def write(self, line: str) -> None:
        print(f"\r{line:{self.length}}\r", end="", file=sys.stderr, flush=True)
        self.length = len(line)
