"""Makes each of a hunt's tries, in a copy of the process where it can, and says what a death there means."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Callable
from dataclasses import replace

from lastbit._call import limits
from lastbit._call.faults import noticing_faults, raising_faults
from lastbit._hunt.attempts import Attempt, Trial, attempt, has_meaning
from lastbit._hunt.drafts import Draft
from lastbit._hunt.isolation import Copy, Death, Stopwatch, witness
from lastbit._hunt.subject import Call, Subject
from lastbit._results.outcome import Outcome

DEFAULT_TIMEOUT = 10.0
# Beyond the timeout, a run may take this many times as long for each element as on the example.
MAX_SLOWDOWN = 20
# A call with more than this many times the example's work may only be slow, so it is not said to hang.
MAX_WORK_OF_A_HANG = 8


class Executor(contextlib.ExitStack):
    def __init__(self, subject: Subject, example: Attempt | Callable[[Subject], Attempt]) -> None:
        """`example` is the attempt on the user's call, or makes it."""
        super().__init__()
        self.example, self.stopwatch, self.notes = example, Stopwatch(), list[str]()
        self.subject = subject
        subject.watch = self.stopwatch.running
        self.make_call: Callable[[Draft], Call] = lambda _: subject.example
        self.copy: Copy | None = None
        self.announce, self.example_seconds = subject.announce, 0.0

    def isolate(self) -> None:
        """A device, and threads that the kernel has started, do not work in a copy. The example shows that."""
        subject = self.subject
        is_on_cpu = set(subject.devices) <= {"cpu"} and subject.framework in ("torch", "numpy", "paddle")
        if subject.isolates and is_on_cpu and sys.platform == "linux":
            copy = Copy(self.in_copy, self.stopwatch)
            self.callback(copy.stop)
            if copy.ask(None, min(subject.timeout, DEFAULT_TIMEOUT) + 2 * subject.example_seconds) is True:
                self.copy, self.example_seconds = copy, self.stopwatch.last
                return
            copy.stop()
        self.stay_here()

    def stay_here(self) -> None:
        self.copy = None
        if not self.subject.is_supervised:
            self.announce = self.enter_context(witness())

    def use(self, make_call: Callable[[Draft], Call]) -> None:
        """The next copy knows it too."""
        self.make_call = make_call
        if self.copy is not None:
            self.copy.stop()

    def can_run_example(self) -> bool:
        subject = self.subject
        try:
            with subject.sides(subject.example) as sides:
                problem, runner = subject.pose(*sides, subject.arguments, subject.grad)
                if runner.main_device != "cpu":
                    return False
                problem.first_run(subject.watched(replace(runner, once=True)))
        except Exception:
            return False
        return True

    def in_copy(self, trial: Trial | None) -> tuple[Attempt, bool] | bool:
        """Tensors do not travel, so of the call there is only whether its gradients were left out."""
        if trial is None:
            return self.can_run_example()
        with raising_faults():
            found = self.here(trial)
        return replace(found, call=None), found.call is not None and found.call.draft.forward_only

    def here(self, trial: Trial) -> Attempt:
        subject = replace(self.subject, reruns=self.subject.reruns and trial.reruns)
        if trial.draft is None:
            return self.example(subject) if callable(self.example) else self.example
        try:
            with noticing_faults(f"in the hunt, on {trial.described}"):
                return attempt(subject, self.make_call(trial.draft), trial)
        except Exception as error:
            raise RuntimeError(f"in the hunt, on {trial.described}: {error}") from error

    def call_of(self, trial: Trial, forward_only: bool) -> Call:
        draft = trial.draft and replace(trial.draft, forward_only=trial.draft.forward_only or forward_only)
        return self.make_call(draft) if draft else self.subject.example

    def run(self, trial: Trial, work: float = 1.0, expects: str = "") -> Attempt:
        """`work` is in multiples of the example's. `expects` is the outcome of the fault that is being explained."""
        limits.pause("hunting")
        self.announce(described := trial.described)
        if self.copy is None:
            return self.here(trial)
        timeout = self.subject.timeout / (20 if expects == "timeout" else 1)
        timeout += MAX_SLOWDOWN * self.example_seconds * max(work, 1)
        try:
            was_used, answer = bool(self.copy.pid), self.copy.ask(trial, timeout)
        except limits.OutOfTime:
            if (seconds := self.stopwatch.current) > 1 + MAX_SLOWDOWN * self.example_seconds * max(work, 1):
                self.notes.append(f"it may hang: when time ran out, it had run for {seconds:.0f} s on {described}")
            raise
        if isinstance(answer, Death) and answer.lacks_threads:
            self.notes.append("it needs threads that a copy of the process lacks, so the calls were made in this one")
            self.stay_here()
            return self.run(trial, work, expects)
        if isinstance(answer, Death) and not answer.is_hang and was_used and expects != "crashed":
            # An earlier call may have corrupted the heap.
            first, answer = answer, self.copy.ask(trial, timeout)
            if not isinstance(answer, Death):
                self.notes.append(f"the process died once ({first.cause}) on {described}, but not on that call alone")
        if not isinstance(answer, Death):
            found: Attempt = answer[0]
            return replace(found, call=self.call_of(trial, answer[1])) if found.status == "failed" else found
        # The first run on the example was made before.
        if answer.runs > (trial.draft is not None) and trial.reruns and self.subject.reruns:
            self.notes.append(f"it dies when called again with other values ({answer.cause}), so it was called once")
            return self.run(trial._replace(reruns=False), work, expects)
        return self.after_death(answer, self.call_of(trial, False), described, work)

    def after_death(self, death: Death, call: Call, described: str, work: float) -> Attempt:
        if death.runs == 0:
            self.notes.append(f"the reference died ({death.cause}) on {described}")
            return Attempt("invalid")
        # The system kills a process that takes too much memory, which may be the judge's.
        is_killed = death.cause.startswith(signal.strsignal(signal.SIGKILL) or "")
        if is_killed or (death.is_hang and work > MAX_WORK_OF_A_HANG):
            return Attempt("refused", error=death.cause)
        if not has_meaning(self.subject, call):
            return Attempt("invalid")
        reason = f"it {'hangs' if death.is_hang else 'crashes'} in the hunt, on {described}: {death.cause}"
        return Attempt("failed", call, Outcome.without_verdict("timeout" if death.is_hang else "crashed", reason))
