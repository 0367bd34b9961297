"""Judges model-written answers of thunlp/TritonBench with `check` and `hunt`, and with the peer tool ttsem.

    python benchmarks/tritonbench.py CHECKOUT --out DIR [--ttsem PYTHON]

The answers to its PyTorch tasks are taken in a seeded random order. One is kept if it launches a Triton kernel on the
first call of the task's own test, and does not raise there. A second run goes on from the results in DIR.

The answers are untrusted code. Those that name other modules, files or processes are left out, and each of the rest
runs in a child process with limits. That is no sandbox: use a container. ttsem needs bubblewrap.
"""

import argparse
import ast
import contextlib
import json
import multiprocessing
import os
import random
import resource
import runpy
import signal
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import triton
import triton.language as tl
from timing import heading, row
from torch.utils._pytree import tree_map_only

import lastbit

GPU = "h100"
# This line stands between a task's reference and its test.
SEPARATOR = "#" * 146
MODULES = {"torch", "triton", "numpy", "math", "typing", "collections", "functools", "numbers"}
FORBIDDEN_NAMES = {"open", "exec", "eval", "compile", "__import__", "globals", "breakpoint"}
FORBIDDEN_PARTS = {"os", "sys", "save", "savez", "tofile", "hub", "distributed", "multiprocessing", "cpp_extension"}
SECONDS_PER_ANSWER = 60
BYTES_PER_ANSWER = 12 * 2**30
WORST_FIRST = ("wrong", "lossy", "raises", "undecided", "pass")


def runnable(code: str, function: str) -> bool:
    """Whether it defines the function, has a launch, and names nothing that is forbidden."""
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError):
        return False
    imports = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imports += [f"{node.module}.{a.name}" for node in nodes if isinstance(node, ast.ImportFrom) for a in node.names]
    parts = {part for name in imports for part in name.split(".")}
    parts |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    return (
        all(name.split(".")[0] in MODULES for name in imports)
        and not parts & FORBIDDEN_PARTS
        and not any(isinstance(node, ast.Name) and node.id in FORBIDDEN_NAMES for node in nodes)
        and any(isinstance(node, ast.FunctionDef) and node.name == function for node in nodes)
        and any(isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript) for node in nodes)
    )


def answers(checkout: Path, seed: int) -> Iterator[tuple[str, Path, str]]:
    """Each runnable answer's name, task and code. A model's file has its answers in the order of the tasks."""
    tasks = json.loads((checkout / "data/TritonBench_T_v1.jsonl").read_text())
    found = [
        (path.stem.removeprefix("output_"), checkout / "data/TritonBench_T_v1" / task["file"], line)
        for path in sorted(checkout.glob("LLM_generated/Bench_T_*/*.jsonl"))
        for task, line in zip(tasks, path.read_bytes().splitlines(), strict=True)
    ]
    random.Random(seed).shuffle(found)
    for model, task, line in found:
        code = json.loads(line)["predict"].split("```python")[-1].split("```")[0]
        code = code.replace("<|im_end|>", "").replace("<|EOT|>", "")
        if runnable(code, task.stem):
            yield f"{task.stem}-{model}", task, code


def copied(call: tuple) -> tuple:
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone(), call)


def reference_and_calls(task: Path) -> tuple[Callable, list[tuple]]:
    """The task's reference, and the arguments of each call that its test makes to it."""
    Path("reference.py").write_text(task.read_text().split(SEPARATOR)[0])
    Path("test.py").write_text(task.read_text().split(SEPARATOR)[-1])
    names, calls = runpy.run_path("reference.py"), []

    def record(*inputs, **kwargs):
        call = copied((inputs, kwargs))
        result = names[task.stem](*inputs, **kwargs)
        calls.append(call)
        return result

    torch.manual_seed(0)
    runpy.run_path("test.py", {**names, task.stem: record})
    return names[task.stem], calls


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[-300:]}"


def summary(result) -> dict:
    findings = [{"kind": found.kind, "source": found.source, "fix": found.fix} for found in result.findings]
    return {"verdict": "pass" if result.passed else result.verdict, "reason": result.reason, "findings": findings}


def checked(candidate: Callable, reference: Callable, call: tuple, seconds: float) -> dict:
    try:
        result = lastbit.check(candidate, reference, call[0], kwargs=call[1], time_limit=seconds)
    except Exception as error:
        return {"verdict": "raises", "reason": described(error), "findings": []}
    return {**summary(result), "emulated": bool(result.emulated)}


def hunted(candidate: Callable, reference: Callable, call: tuple, tries: int, seconds: float) -> dict:
    try:
        found = lastbit.hunt(candidate, reference, call[0], tries=tries, kwargs=call[1], time_limit=seconds)
    except Exception as error:
        return {"verdict": "raises", "reason": described(error), "findings": [], "faults": []}
    faults = [{**summary(fault), "trigger": fault.trigger, "test": fault.test} for fault in found.faults]
    return {**summary(found), "faults": faults, "report": str(found)}


def judge(task: Path, answer: Path, options: argparse.Namespace) -> Iterator[dict]:
    """The parts of an answer's record, each as soon as it is known."""
    try:
        candidate = runpy.run_path(str(answer))[task.stem]
        reference, calls = reference_and_calls(task)
        inputs, kwargs = copied(calls[0])
        with contextlib.suppress(lastbit.KernelFault):
            candidate(*inputs, **kwargs)
    except Exception as error:
        yield {"left_out": described(error)}
        return
    start = time.perf_counter()
    checks = [checked(candidate, reference, calls[0], options.time_limit)]
    if not checks[0].get("emulated"):
        yield {"left_out": "no launch" if "emulated" in checks[0] else f"check raises {checks[0]['reason']}"}
        return
    checks += [checked(candidate, reference, call, options.time_limit) for call in calls[1:]]
    middle = time.perf_counter()
    yield {"checks": checks, "check_seconds": middle - start}
    hunt = hunted(candidate, reference, calls[0], options.tries, options.time_limit)
    yield {"hunt": hunt, "hunt_seconds": time.perf_counter() - middle}


def child(scratch: str, task: Path, answer: Path, options: argparse.Namespace) -> None:
    os.setsid()
    os.chdir(scratch)
    resource.setrlimit(resource.RLIMIT_AS, (BYTES_PER_ANSWER, BYTES_PER_ANSWER))
    record = {}
    with open("log", "w") as log, lastbit.emulate(GPU):
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        for part in judge(task, answer, options):
            record |= part
            Path("record.json").write_text(json.dumps(record))


def with_lastbit(task: Path, answer: Path, options: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        process = multiprocessing.get_context("fork").Process(target=child, args=(scratch, task, answer, options))
        start = time.perf_counter()
        process.start()
        process.join(SECONDS_PER_ANSWER)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        path = Path(scratch, "record.json")
        record = json.loads(path.read_text()) if path.exists() else {"left_out": f"exit status {process.exitcode}"}
    return {**record, "seconds": time.perf_counter() - start}


def with_ttsem(task: Path, answer: Path, options: argparse.Namespace) -> dict:
    """Its runs of a task's reference stay in the folder, and serve the task's other answers."""
    command = [options.ttsem, "-m", "ttsem", "judge", "--tritonbench", task, answer, "--json"]
    command += ["--out", options.out / "ttsem", f"--timeout={SECONDS_PER_ANSWER}"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    start = time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.PIPE, env=environment)
    return {**json.loads(done.stdout)["tritonbench"], "whole_seconds": time.perf_counter() - start}


def stored(path: Path, make: Callable[..., dict], *arguments) -> dict:
    if not path.exists():
        path.write_text(json.dumps(make(*arguments), indent=1))
    return json.loads(path.read_text())


@triton.jit
def exp_kernel(X, Y):
    tl.store(Y + tl.program_id(0), tl.exp(tl.load(X + tl.program_id(0))))


def warm_up() -> None:
    """Imports what a first check imports, so that no child has to."""

    def exp(x):
        y = torch.empty_like(x)
        exp_kernel[(len(x),)](x, y)
        return y

    lastbit.hunt(exp, torch.exp, (torch.randn(4),), tries=4, vary=("values",))


def worst(results: list[dict]) -> str:
    return min((result["verdict"] for result in results), key=WORST_FIRST.index)


def has_line(results: list[dict], name: str) -> bool:
    """Whether a finding names a line of the answer. Some name a line of the reference."""
    return any(f"{name}.py:" in (found["source"] or "") for result in results for found in result["findings"])


def report(records: dict[str, dict]) -> None:
    on_test, after_hunt, lines = Counter(), Counter(), Counter()
    for name, record in records.items():
        peer, checks = record.get("ttsem", {}).get("verdict", "not run"), record["checks"]
        hunt = record.get("hunt", {"verdict": "undecided", "faults": []})
        on_test[peer, worst(checks)] += 1
        after_hunt[peer, worst([*checks, hunt])] += 1
        if worst([*checks, hunt]) in ("wrong", "lossy"):
            lines[has_line(checks + hunt["faults"], name)] += 1
    for title, counts in (("the test's calls", on_test), ("after the hunt", after_hunt)):
        heading(f"ttsem, and lastbit: {title}", *WORST_FIRST)
        for peer in sorted({peer for peer, _ in counts}):
            row(peer, *(counts[peer, verdict] for verdict in WORST_FIRST))
    print(f"\n{lines[True]} of the {lines.total()} answers that are wrong or lossy have a line.")
    peers = [record["ttsem"] for record in records.values() if "ttsem" in record]
    heading("Seconds for each answer", "Median", "Mean")
    for title, source, key in (
        ("`check` on the test's calls", records.values(), "check_seconds"),
        ("`hunt`", records.values(), "hunt_seconds"),
        ("ttsem, without start-up and the reference", peers, "seconds"),
        ("ttsem's whole command", peers, "whole_seconds"),
    ):
        if seconds := [record[key] for record in source if record.get(key) is not None]:
            row(title, f"{statistics.median(seconds):.2f}", f"{statistics.mean(seconds):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="a checkout of thunlp/TritonBench")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the answers and their results")
    parser.add_argument("--ttsem", metavar="PYTHON", help="a Python that has ttsem")
    parser.add_argument("--answers", type=int, default=100, help="how many answers to keep")
    parser.add_argument("--tries", type=int, default=40)
    parser.add_argument("--time-limit", type=float, default=8, help="seconds for a check, and for a hunt")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.out = options.out.resolve()
    options.out.mkdir(parents=True, exist_ok=True)
    warm_up()
    records, left_out = {}, 0
    for name, task, code in answers(options.checkout.resolve(), options.seed):
        answer = options.out / f"{name}.py"
        answer.write_text(code)
        record = stored(options.out / f"{name}.lastbit.json", with_lastbit, task, answer, options)
        if "left_out" in record:
            left_out += 1
            continue
        if options.ttsem:
            record["ttsem"] = stored(options.out / f"{name}.ttsem.json", with_ttsem, task, answer, options)
        records[name] = record
        print(name, worst(record["checks"]), record.get("hunt", {}).get("verdict"), flush=True)
        if len(records) == options.answers:
            break
    print(f"\n{len(records)} answers were kept, and {left_out} raise or launch no kernel.")
    report(records)


if __name__ == "__main__":
    main()
