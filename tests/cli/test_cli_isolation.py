"""What one implementation, or the machine, does must not decide another's result."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest
from cli_support import case, lastbit, norm_cases, tensor, write_cases
from safetensors.numpy import load_file

CHECK = ["check", "cases.json", "--op=p_norm", "--case-folders=0"]
NORM = """
import os, sys
import numpy as np
def norm(x, scale=1):
    return np.asarray(scale * np.linalg.norm(x.astype("f8")), x.dtype)
def steady(x, p):
    print("steady speaks")
    print("steady warns", file=sys.stderr)
    os.write(1, b"steady writes")
    return norm(x)
"""
SOUND, WRONG = ["sound"] * 4, ["wrong"] * 4


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    norm_cases(tmp_path / "cases.json", range(10, 14))
    return tmp_path / "out"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def beside_a_steady_one(source, out, *options, **more):
    write({"k.py": NORM + source})
    return lastbit(*CHECK, "--impl=k.py:f", "--impl=k.py:steady", *options, out=out, **more)


USE = "\ndef f(x, p): return norm(x, helper.SCALE)"
LAYOUTS = {
    "beside": ("helper.py", "import helper" + USE),
    "inside the call": ("helper.py", "def f(x, p):\n    import helper\n    return norm(x, helper.SCALE)"),
    "in a namespace package": ("lib/helper.py", "from lib import helper" + USE),
    "on a path of its own": ("lib/helper.py", "sys.path += [os.path.dirname(__file__) + '/lib']\nimport helper" + USE),
    "through a common module": ("helper.py", "import common as helper" + USE),
}
SIDES = ["--impl=old=old/kernel.py:f", "--impl=new=new/kernel.py:f"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_folder_has_its_own_imports_and_resume_notices_an_edit(out, layout):
    helper, source = LAYOUTS[layout]
    write({"common.py": "from helper import SCALE", f"old/{helper}": "SCALE = 1", f"new/{helper}": "SCALE = 2"})
    write({"old/kernel.py": NORM + source, "new/kernel.py": NORM + source})
    lastbit(*CHECK, *SIDES, "--only=1-2", out=out)
    write({"new/unused.py": ""})
    run = lastbit(*CHECK, *SIDES, "--resume", out=out)
    assert (run.labels("old"), run.labels("new")) == (SOUND, WRONG)

    edited = Path("new", helper)
    before = edited.stat()
    edited.write_text("SCALE = 1")
    os.utime(edited, ns=(before.st_atime_ns, before.st_mtime_ns))
    run = lastbit(*CHECK, *SIDES, "--resume", out=out)
    assert (run.status, f"{edited} has changed" in run.err) == (2, True)
    assert lastbit(*CHECK, *SIDES, "--overwrite", out=out).labels("new") == SOUND


@pytest.mark.parametrize("how", ["sys.path.insert(0, %r)", "sys.path.append(%r)"])
@pytest.mark.parametrize("imported", ["helper", "common as helper"])
def test_files_of_one_folder_may_choose_different_checkouts(out, how, imported):
    write({"v1/helper.py": "SCALE = 1", "v2/helper.py": "SCALE = 2", "common.py": "from helper import SCALE"})
    write({f"k{n}.py": f"{NORM}{how % f'v{n}'}\nimport {imported}{USE}" for n in (1, 2)})
    run = lastbit(*CHECK, "--impl=old=k1.py:f", "--impl=new=k2.py:f", out=out)
    assert (run.labels("old"), run.labels("new")) == (SOUND, WRONG)


@pytest.mark.parametrize("how", ["insert(0, 'lib')", "append('lib')"])
@pytest.mark.parametrize("more", ["", "import helper"])
def test_a_shared_module_runs_once_and_sets_the_path_of_each_file(out, how, more):
    once = "import os, sys\nassert 'LOADED' not in os.environ\nos.environ['LOADED'] = '1'\n"
    write({"paths.py": f"{once}sys.path.{how}\n{more}", "lib/helper.py": "SCALE = 1"})
    write({file: f"{NORM}import paths, helper{USE}" for file in ("k1.py", "k2.py")})
    run = lastbit(*CHECK, "--impl=old=k1.py:f", "--impl=new=k2.py:f", out=out)
    assert (run.labels("old"), run.labels("new")) == (SOUND, SOUND)


@pytest.mark.parametrize("elsewhere", [".", "installed"])
def test_the_helper_beside_a_file_comes_before_any_other(out, monkeypatch, elsewhere):
    monkeypatch.setenv("PYTHONPATH", f"{Path('installed').absolute()}:{os.environ.get('PYTHONPATH', '')}".strip(":"))
    write({f"{elsewhere}/helper.py": "SCALE = 1", "new/helper.py": "SCALE = 2"})
    write({f"{side}/kernel.py": f"{NORM}import helper{USE}" for side in ("old", "new")})
    run = lastbit(*CHECK, *SIDES, out=out)
    assert (run.labels("old"), run.labels("new")) == (SOUND, WRONG)


@pytest.mark.parametrize("wanted", ["SCALE", "ONLY_IN_THE_CHECKOUT"])
def test_a_checkout_on_the_path_comes_before_the_installed_package(out, wanted):
    write({"checkout/iniconfig/__init__.py": "SCALE = ONLY_IN_THE_CHECKOUT = 2"})
    write({"old/kernel.py": f"{NORM}import iniconfig as helper\nhelper.SCALE = 1{USE}"})
    write({"new/kernel.py": f"{NORM}sys.path.insert(0, 'checkout')\nimport iniconfig as helper\nhelper.{wanted}{USE}"})
    run = lastbit(*CHECK, *SIDES, out=out)
    assert (run.labels("old"), run.labels("new")) == (SOUND, WRONG)


def test_a_package_that_both_sides_import_is_loaded_once_and_no_file_hides_a_library(out):
    once = "import os\nassert 'LOADED' not in os.environ\nos.environ['LOADED'] = '1'\nfrom . import helper"
    write({"project/__init__.py": once, "project/helper.py": "SCALE = 1"})
    write({"new/colorsys.py": "1 / 0", "new/jinja2.py": f"{NORM}import colorsys\nfrom jinja2 import Template\n"})
    source = "from project import helper" + USE
    write({"old/kernel.py": NORM + source, "new/jinja2.py": Path("new/jinja2.py").read_text() + source})
    run = lastbit(*CHECK, SIDES[0], "--impl=new=new/jinja2.py:f", out=out)
    assert (run.labels("old"), run.labels("new")) == (SOUND, SOUND)


def test_a_broken_helper_fails_only_the_file_that_imports_it(out):
    write({"k/helper.py": "def (", "k/bad.py": "import helper", "k/good.py": NORM})
    run = lastbit(*CHECK, "--impl=k/bad.py:f", "--impl=k/good.py:steady", out=out)
    assert (run.labels("f"), run.labels("steady")) == (["error"] * 4, SOUND)


def test_the_reference_has_its_own_imports(out):
    model = "import torch\nclass Model{}(torch.nn.Module):\n    def forward(self, x, p):\n"
    model += "        import helper\n        return x * helper.SCALE"
    write({"task/model.py": model.format(""), "task/helper.py": "SCALE = 1"})
    write({"new/model.py": model.format("New"), "new/helper.py": "SCALE = 2"})
    implementations = ["--impl=new=new/model.py", "--impl=torch"]
    run = lastbit("check", "cases.json", "--reference=task/model.py", *implementations, "--case-folders=0", out=out)
    assert (run.labels("torch"), run.labels("new")) == (SOUND, WRONG)


OPERATOR = """
import torch
@torch.library.custom_op("ours::norm", mutates_args=())
def norm(x: torch.Tensor) -> torch.Tensor:
    return (%d * x.double().norm()).to(x.dtype)
"""


@pytest.mark.parametrize("start", ["import helper\ndef f(x, p):", "def f(x, p):\n    import helper"])
def test_custom_operators_of_one_name_are_each_side_s_own(out, start):
    write({"old/helper.py": OPERATOR % 1, "new/helper.py": OPERATOR % 2})
    source = f"import torch\n{start}\n    return torch.ops.ours.norm(x)"
    write({"old/kernel.py": source, "new/kernel.py": source, "old/other.py": source})
    run = lastbit(*CHECK, *SIDES, "--impl=other=old/other.py:f", out=out)
    assert (run.labels("old"), run.labels("new"), run.labels("other")) == (SOUND, WRONG, SOUND)


@pytest.mark.parametrize("child", ["sys.exit(0)", "pass", "raise ValueError", "import time; time.sleep(600)"])
def test_a_fork_neither_doubles_nor_loses_a_record(out, child):
    source = f"def f(x, p):\n    if os.fork() == 0:\n        {child}\n    return norm(x, 1 + (len(x) > 11))"
    run = beside_a_steady_one(source, out)
    assert [record["case_idx"] for record in run.records] == [1, 2, 3, 4]
    assert (run.status, run.labels("f"), run.labels("steady")) == (1, SOUND[:2] + WRONG[:2], SOUND)


def test_a_record_for_another_case_is_not_accepted(out, tmp_path):
    """The worker is behind a filter that repeats each answer."""
    twice = "import sys\nfor line in sys.stdin: print(line * (1 + line.startswith('{\"Done')), end='', flush=True)"
    write({"twice.py": twice, "python": f'#!/bin/sh\n"{sys.executable}" "$@" | "{sys.executable}" twice.py'})
    Path("python").chmod(0o755)
    environment = {**os.environ, "LASTBIT_PYTHON": str(tmp_path / "python")}
    run = beside_a_steady_one("def f(x, p): return norm(x, 1 + (len(x) > 11))", out, env=environment)
    assert ([record["case_idx"] for record in run.records], run.labels("f")) == ([1, 2, 3, 4], SOUND[:2] + WRONG[:2])


@pytest.mark.parametrize(
    "deed",
    [
        "sys.stdout.close(); sys.stderr.close()",
        "os.close(1); os.close(2)",
        "sys.stdout = os.fdopen(1, 'w')",
        "import io; sys.stdout = io.TextIOWrapper(sys.stdout.detach())",
        "sys.stdout = None",
    ],
)
def test_closed_streams_are_open_for_the_next(out, deed):
    run = beside_a_steady_one(f"def f(x, p):\n    {deed}\n    return norm(x)", out)
    assert (run.labels("f"), run.labels("steady")) == (SOUND, SOUND)


def test_a_crash_quotes_only_what_the_crashing_call_printed(out):
    write({"k.py": NORM + "def f(x, p):\n    if len(x) % 2: print('my words')\n    os.abort()"})
    run = lastbit(*CHECK, "--impl=k.py:steady", "--impl=k.py:f", "--only=1-2", out=out)
    endings = [record["impls"]["f"]["reason"].partition("(signal 6)")[2] for record in run.records]
    assert endings == ["", "; its output ends:\nmy words"]


LEAK = """
kept = {}
def f(x, p):
    kept[len(x)] = None
    if len(kept) > 1 or len(x) == 12:
        kept["what a failed call leaves"] = None
        raise %s
    return norm(x)
"""


@pytest.mark.parametrize("error", ["MemoryError", "RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')"])
def test_a_worker_that_ran_out_of_memory_is_replaced(out, error):
    run = beside_a_steady_one(LEAK % error, out)
    assert (run.labels("f"), run.labels("steady")) == (["sound", "sound", "error", "sound"], SOUND)


STICKY = """
calls, spoiled = 0, False
def f(x, p):
    global calls, spoiled
    calls += 1
    spoiled |= calls > %d
    return next_one(x, p)
def next_one(x, p):
    if spoiled:
        raise RuntimeError("[Error]: The aicore execution %s.")
    return norm(x)
"""


@pytest.mark.parametrize(("good_calls", "words"), [(0, "is abnormal"), (0, "times out"), (1, "is abnormal")])
def test_a_spoiled_device_is_not_blamed_on_the_next_kernel(out, good_calls, words):
    run = beside_a_steady_one(STICKY % (good_calls, words), out, "--impl=k.py:next_one", "--only=1")
    assert (run.labels("f"), run.labels("next_one")) == (["error"], ["sound"])
    reason = run.records[0]["impls"]["f"]["reason"]
    assert (words in reason, "in a rerun" in reason) == (True, good_calls > 0), reason


@pytest.mark.parametrize(("kills", "status"), [(10, 0), (99, 2)])
def test_a_worker_that_is_killed_as_it_starts_is_started_again(out, tmp_path, kills, status):
    killer = f'echo >> starts\n[ $(wc -l < starts) -gt {kills} ] || kill -9 $$\nexec "{sys.executable}" "$@"'
    write({"python": f"#!/bin/sh\n{killer}"})
    Path("python").chmod(0o755)
    run = beside_a_steady_one("f = steady", out, env={**os.environ, "LASTBIT_PYTHON": str(tmp_path / "python")})
    assert (run.status, "SIGKILL" in run.err, "Python package" in run.err) == (status, bool(status), False)


@pytest.mark.parametrize("implementation", ["lastbit", "k.py:steady"])
def test_a_full_disk_leaves_whole_files_and_resume_finishes(out, implementation):
    write({"k.py": NORM})
    norm_cases(Path("cases.json"), [10, 100_000, 12])
    check = [*CHECK, f"--impl=ours={implementation}", "--save"]
    full = lastbit(*check, out=out, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99_999, 99_999)))
    assert (full.status, "inputs.safetensors: File too large" in full.err, "--resume" in full.err) == (2, True, True)
    assert (len(full.records), list(out.glob("cases/cases-2-normal/*"))) == (1, [])
    resumed = lastbit(*check, "--resume", out=out)
    assert (resumed.status, resumed.out.splitlines()[:2]) == (0, ["PASS  ours is sound on all 3 cases.", ""])
    assert [len(load_file(path)["x"]) for path in sorted(out.glob("cases/*/inputs.safetensors"))] == [10, 100_000, 12]


def test_records_of_other_cases_do_not_stand_in_for_missing_ones(out):
    lastbit(*CHECK, "--only=1-2", out=out)
    lastbit(*CHECK, "--only=3-4", "--resume", out=out)
    results = out / "results.jsonl"
    results.write_text("".join(results.read_text().splitlines(keepends=True)[:3]))
    run = lastbit("report", out)
    assert (run.status, "1 case never ran" in run.out) == (2, True)


@pytest.mark.parametrize(
    ("allocation", "devices", "seen"),
    [("4,5", "1", "5"), ("GPU-a,GPU-b", "0", "GPU-a"), ("4,5", "4", "4"), ("", "1", ""), ("4,5", "2", None)],
)
def test_devices_are_counted_within_the_allocation(out, monkeypatch, allocation, devices, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allocation)
    source = "def f(x, p): raise ValueError(repr(os.environ['CUDA_VISIBLE_DEVICES']))"
    run = beside_a_steady_one(source, out, f"--devices={devices}", "--only=1")
    if seen is None:
        assert (run.status, "from 0 to 1: CUDA_VISIBLE_DEVICES=4,5" in run.err, out.exists()) == (2, True, False)
    else:
        assert f"ValueError: {seen!r}" in run.records[0]["impls"]["f"]["reason"]


@pytest.mark.parametrize(
    "grant", [{"SLURM_MEM_PER_NODE": "100"}, {"SLURM_MEM_PER_CPU": "25", "SLURM_CPUS_ON_NODE": "4"}]
)
def test_the_memory_limit_follows_slurm(out, grant):
    write_cases(Path("cases.json"), [case(tensor([1 << 23]), p=2)])
    run = lastbit(*CHECK, out=out, env={**os.environ, **grant})
    assert run.records[0]["impls"]["lastbit"]["reason"].endswith("limit of 20.00 MiB")


def test_a_triton_file_is_for_the_npu_where_there_is_one(tmp_path):
    """With a stand-in for torch_npu, which only says that there is a device."""
    write({"torch_npu.py": "import torch, types\ntorch.npu = types.SimpleNamespace(is_available=lambda: True)"})
    write({"k/direct.py": "def f(): import triton", "k/wrapper.py": "import direct", "k/plain.py": "import torch"})
    script = "from lastbit._worker.files import device_of\n"
    script += "print([device_of(f'k/{name}.py', 'torch') for name in ('direct', 'wrapper', 'plain')])"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "['npu', 'npu', 'cpu']\n", done.stderr
