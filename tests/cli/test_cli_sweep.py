"""A sweep that nothing stops: faults, interrupts, resuming, workers, filters and Ray."""

import importlib.util
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from cli_support import COMMAND, case, lastbit, norm_cases, records_in, results_of, tensor, write_cases

KERNELS = Path(__file__).with_name("faulty_kernels.py")
GATED = ["check", "cases.json", "--op=p_norm", "--impl=kernels.py:gated"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(KERNELS, "kernels.py")
    norm_cases(tmp_path / "cases.json", range(10, 16))


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


@contextmanager
def held_at_the_gate(*arguments):
    """A run that has come to the case of length 13, with the ids of its worker, that one's child and its parent."""
    Path("gate").touch()
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        try:
            wait_for(lambda: Path("waiting").exists() or run.poll() is not None)
            assert run.poll() is None, run.stderr.read()
            yield run, list(map(int, Path("waiting").read_text().split()))
        finally:
            Path("gate").unlink(missing_ok=True)
            run.kill()


def calls():
    return [line.split() for line in Path("calls").read_text().splitlines()]


FAULTS = {
    10: ("done", ""),
    11: ("crashed", "SIGABRT (signal 6); its output ends:\nlast words"),
    12: ("timeout", "no answer within 3 s"),
    13: ("error", "ValueError: no kernel for 13"),
    14: ("crashed", "SIGKILL (signal 9), as when memory runs out"),
    15: ("crashed", "SIGSEGV"),
    16: ("error", "SystemExit"),
    17: ("done", ""),
    18: ("error", "has shape [18], not []"),
    19: ("error", "has dtype float16, not float32"),
    20: ("done", "crashed or hung when called again"),
    21: ("error", "illegal memory access"),
    22: ("done", ""),
}


def test_a_fault_costs_one_implementation_one_case(tmp_path):
    norm_cases(tmp_path / "cases.json", FAULTS)
    implementations = ["--impl=lastbit", "--impl=kernels.py:faulty", "--impl=kernels.py:steady"]
    run = lastbit("check", "cases.json", "--op=p_norm", *implementations, "--timeout=3", out=tmp_path / "out")
    assert (run.status, run.err) == (1, "")
    assert run.labels("lastbit") == run.labels("steady") == ["sound"] * len(FAULTS)
    for record, (status, reason) in zip(run.records, FAULTS.values(), strict=True):
        result = record["impls"]["faulty"]
        assert (result["status"], reason in result["reason"]) == (status, True), result
        assert status == "done" or result["reason"].startswith(f"cases.json:{record['case_idx']}: ")
        assert "steady_vs_lastbit" in record["pairs"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_process_and_resumes(tmp_path, ending):
    out = tmp_path / "out"
    with held_at_the_gate(*GATED, "--out=out") as (run, (worker, child, _)):
        wait_for(lambda: len(records_in(out)) == 3)
        assert "another lastbit" in lastbit(*GATED, "--resume", out=out).err
        run.send_signal(ending)
        assert run.wait() == (130 if ending == signal.SIGINT else -signal.SIGKILL)
        wait_for(lambda: not is_running(worker) and not is_running(child))
    partial = lastbit("report", out)
    assert (partial.status, "3 cases never ran" in partial.out) == (2, True)

    # The third record is torn, as by a kill in the middle of its write.
    (out / "results.jsonl").write_bytes((out / "results.jsonl").read_bytes()[:-40])
    Path("calls").unlink()
    resumed = lastbit(*GATED, "--resume", out=out)
    assert {int(call[0]) for call in calls()} == {12, 13, 14, 15}
    assert (resumed.status, results_of(resumed.records)) == (
        0,
        results_of(lastbit(*GATED, out=tmp_path / "whole").records),
    )


@pytest.mark.parametrize("changed", ["cases.json", "kernels.py", "--seed=1"])
def test_resume_refuses_a_change(tmp_path, changed):
    first = lastbit(*GATED, "--only=1", out=tmp_path / "out").records
    if Path(changed).exists():
        Path(changed).write_text(Path(changed).read_text() + "# changed\n")
    run = lastbit(*GATED, "--resume", *[changed] * changed.startswith("-"), out=tmp_path / "out")
    assert (run.status, "has changed" in run.err, run.records) == (2, True, first)


def test_results_are_never_overwritten_silently(tmp_path):
    check = ["check", "cases.json", "--op=p_norm", "--save"]
    for _ in range(2):
        lastbit(*check)
    assert sorted(path.name for path in tmp_path.glob("lastbit-results*")) == ["lastbit-results", "lastbit-results-2"]
    out = tmp_path / "lastbit-results"
    refused = lastbit(*check, "--only=1", out=out)
    assert (refused.status, "--overwrite" in refused.err, len(refused.records)) == (2, True, 6)
    (out / "cases/mine.json").touch()
    assert len(lastbit(*check, "--only=1", "--overwrite", out=out).records) == 1
    assert sorted(path.name for path in (out / "cases").iterdir()) == ["cases-1-normal", "mine.json"]


def test_each_worker_has_one_device_and_the_others_go_on_while_it_waits(tmp_path):
    with held_at_the_gate(*GATED, "--devices=4,7", "--out=out") as (run, _):
        wait_for(lambda: len(records_in(tmp_path / "out")) == 5)
        Path("gate").unlink()
        assert run.wait() == 0
    assert sorted(devices for _, *devices in {tuple(call[1:]) for call in calls()}) == [["4", "4"], ["7", "7"]]
    assert results_of(records_in(tmp_path / "out")) == results_of(lastbit(*GATED, out=tmp_path / "one").records)


def test_shards_and_filters(tmp_path):
    shapes = [([4], "float16"), ([40], "float32"), ([400], "float16"), ([20, 200], "bfloat16"), ([8], "float32")]
    write_cases(tmp_path / "cases.json", [case(tensor(*shape), p=2) for shape in shapes])

    def taken(*options):
        run = lastbit("check", "cases.json", "--op=p_norm", "--jobs=2", "--overwrite", *options, out=tmp_path / "out")
        return [record["case_idx"] for record in run.records]

    assert [taken(f"--shard={nth}/3") for nth in (0, 1, 2, 3)] == [[3], [1, 4], [2, 5], [3]]
    assert taken("--only=1,3-4") == [1, 3, 4]
    assert taken("--dtype=half,bf16") == [1, 3, 4]
    assert taken("--min-elements=8", "--max-elements=400") == [2, 3, 5]


def test_paddle_lines_are_filtered_by_api(tmp_path):
    apis = ["paddle.sum", "paddle.Tensor.sum", "paddle.cumsum", "paddle.nn.functional.gelu"]
    write_cases(tmp_path / "configs.txt", [f'{api}(Tensor([64],"float32"), )' for api in apis])
    # The memory limit skips what the filter takes, so Paddle need not start.
    run = lastbit("check", "configs.txt", "--api=sum,paddle.nn.*", "--memory-limit=1", out=tmp_path / "out")
    assert [record["case_idx"] for record in run.records] == [1, 2, 4]


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="needs Ray")
def test_ray_loses_a_worker_and_gives_the_results_of_a_local_run(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"NPU": 1, "CPU": 3}')
    monkeypatch.delenv("RAYON_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    norm_cases(tmp_path / "cases.json", [10, 13, 11, 22])
    check = [*GATED, "--impl=kernels.py:faulty"]
    with held_at_the_gate(*check, "--ray", "--out=ray") as (run, (worker, child, actor)):
        os.kill(actor, signal.SIGKILL)
        wait_for(lambda: not is_running(worker) and not is_running(child))
        Path("gate").unlink()
        assert run.wait() == 1, run.stderr.read()
    assert {call[3] for call in calls()} == {"0"}, "Ray gives the worker its NPU"
    assert Path("threads").read_text() == "3 1", "its share of the node, unless the user chose"
    ours, local = records_in(tmp_path / "ray"), lastbit(*check, out=tmp_path / "local").records
    assert results_of(ours) == results_of(local)
