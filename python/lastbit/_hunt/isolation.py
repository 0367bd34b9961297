"""Runs a hunt's calls in a forked copy of this process, so that a crash or a hang costs one try."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import importlib
import mmap
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lastbit._call import limits

POLL_SECONDS = 0.05
# After the time limit the copy gets this long to hand over what it has found.
GRACE_SECONDS = 0.5
# A kernel whose stack has one of these is being compiled or loaded, which may take this long.
COMPILERS = re.compile(r"convert_frame|compile_fx|triton/compiler|cpp_extension|numba/|subprocess\.py|importlib")
MAX_COMPILE_SECONDS = 300
FRAME = re.compile(r'File "(.*)", line (\d+)')

# It prints the last line that it got, unless that is empty.
CRASH_REPORTER = "import sys\nlast = ''\nfor last in sys.stdin: pass\nsys.stderr.write(last.lstrip())"


class Death(NamedTuple):
    """How the copy ended without an answer."""

    is_hang: bool
    # Such as "SIGSEGV at kernel.py:12".
    cause: str
    # How many runs of the kernel had begun.
    runs: int
    # It waited inside a library, with every thread idle. That may be for a thread which was not copied.
    lacks_threads: bool = False


def stop_openmp() -> bool:
    """GNU OpenMP would wait in the copy for threads that were not copied. It starts them again when it needs them."""
    paths = set(re.findall(r"/.*/libgomp[^/\n]*$", Path("/proc/self/maps").read_text(errors="replace"), re.MULTILINE))
    pauses = [getattr(ctypes.CDLL(path), "omp_pause_resource_all", None) for path in paths if os.path.exists(path)]
    return [pause and pause(2) for pause in pauses] == [0] * len(paths)


def is_winding_up() -> bool:
    own = limits.for_core()
    return own.time is not None and own.time - POLL_SECONDS < own.elapsed < own.time + GRACE_SECONDS


def flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


class Stopwatch:
    """Tells this process when the kernel runs in the copy."""

    def __init__(self) -> None:
        # How many runs have begun, when the current one did or 0, and how long the last one took.
        self.shared = np.frombuffer(mmap.mmap(-1, 24), np.float64)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.shared[:2] = self.shared[0] + 1, time.monotonic()
        try:
            yield
        finally:
            self.shared[1:] = 0, time.monotonic() - self.shared[1]

    def reset(self) -> None:
        self.shared[:] = 0

    @property
    def runs(self) -> int:
        return int(self.shared[0])

    @property
    def current(self) -> float:
        start = float(self.shared[1])
        return start and time.monotonic() - start

    @property
    def last(self) -> float:
        return float(self.shared[2])


class Copy:
    """Answers requests with `function`, which need not be picklable. It is forked again after a death."""

    def __init__(self, function: Callable[[Any], Any], stopwatch: Stopwatch) -> None:
        self.function, self.stopwatch, self.pid = function, stopwatch, 0

    def start(self) -> None:
        self.connection, theirs = Pipe()
        self.stacks = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        flush()
        has_threads = stop_openmp()
        self.pid = os.fork()
        if self.pid:
            theirs.close()
            return
        try:
            self.connection.close()
            if not has_threads and "torch" in sys.modules:
                sys.modules["torch"].set_num_threads(1)
            self.serve(theirs)
        finally:
            os._exit(0)

    def serve(self, connection: Connection) -> None:
        resource = importlib.import_module("resource")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # PR_SET_PDEATHSIG: a kernel that hangs must not outlive the hunt.
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)
        if (own := limits.CURRENT.get()) is not None:
            own.progress.is_seen = False
        # A framework's own handler would print a report for each crash.
        faulthandler.disable()
        for number in (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL):
            signal.signal(number, signal.SIG_DFL)
        faulthandler.enable(self.stacks, all_threads=False)
        faulthandler.register(signal.SIGUSR2, self.stacks, all_threads=False)
        while True:
            request = connection.recv()
            try:
                answer = self.function(request)
            except limits.OutOfTime as error:
                answer = error
            except Exception as error:
                # It is raised again in the caller.
                answer = RuntimeError(str(error))
                answer.__dict__["__notes__"] = [traceback.format_exc()]
            flush()
            connection.send_bytes(pickle.dumps(answer))

    def stop(self) -> int:
        """Returns its exit code, or minus the signal that ended it."""
        pid, self.pid = self.pid, 0
        if not pid:
            return 0
        os.kill(pid, signal.SIGKILL)
        self.connection.close()
        self.stacks.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def stack(self) -> str:
        """What the copy has printed of its stack since the last look."""
        self.stacks.seek(0)
        text = self.stacks.read().decode(errors="replace")
        self.stacks.seek(0)
        self.stacks.truncate()
        return text

    def has_ended(self) -> bool:
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def is_idle(self) -> bool:
        with contextlib.suppress(OSError):
            threads = Path(f"/proc/{self.pid}/task").glob("*/stat")
            return all(stat.read_bytes().rpartition(b")")[2].split()[0] == b"S" for stat in threads)
        return False

    def hang(self, stack: str, seconds: float) -> Death:
        is_idle, cause = self.is_idle(), f"no answer within {seconds:.3g} s{line_in(stack)}"
        self.stop()
        advice = "; it is idle, so if it waits for a thread of its own, give isolate=False" * is_idle
        is_in_library = any(is_library(path) for path, _ in FRAME.findall(stack)[:1])
        return Death(True, cause + advice, self.stopwatch.runs, is_idle and is_in_library)

    def ask(self, request: Any, timeout: float) -> Any:
        """The answer, or a `Death`. `timeout` is for each run of the kernel."""
        if not self.pid:
            self.start()
        self.stopwatch.reset()
        with contextlib.suppress(EOFError, OSError):
            self.connection.send(request)
            allowed = timeout
            while not self.connection.poll(POLL_SECONDS):
                if not is_winding_up():
                    limits.pause("hunting")
                if self.has_ended():
                    raise EOFError
                if self.stopwatch.current > allowed:
                    os.kill(self.pid, signal.SIGUSR2)
                    time.sleep(POLL_SECONDS)
                    if not COMPILERS.search(stack := self.stack()) or allowed > MAX_COMPILE_SECONDS:
                        return self.hang(stack, allowed)
                    allowed += timeout
            answer = self.connection.recv()
            if isinstance(answer, BaseException):
                raise answer
            return answer
        stack, code = self.stack(), self.stop()
        cause = (signal.strsignal(-code) or f"signal {-code}") if code < 0 else f"exit status {code}"
        return Death(False, cause + line_in(stack), self.stopwatch.runs)


def is_library(path: str) -> bool:
    return path.startswith((os.path.dirname(os.__file__), str(Path(__file__).parents[1]))) or "site-packages" in path


def line_in(stack: str) -> str:
    """The innermost line of the user's code."""
    own = (f" at {os.path.basename(path)}:{line}" for path, line in FRAME.findall(stack) if not is_library(path))
    return next(own, "")


@contextlib.contextmanager
def witness() -> Iterator[Callable[[str], None]]:
    """Where no copy can run the kernel: a small process that names the last call if this one dies."""
    command = [sys.executable, "-I", "-S", "-c", CRASH_REPORTER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, bufsize=1, start_new_session=True) as process:

        def tell(line: str) -> None:
            with contextlib.suppress(OSError):
                print(line, file=process.stdin)

        try:
            yield lambda call: tell(f"lastbit: the process died in the hunt, on {call}")
        finally:
            tell("")
