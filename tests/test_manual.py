"""The docs' examples run, their links lead somewhere, and what is generated or declared is not stale."""

import ast
import inspect
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lastbit
from lastbit import _native
from lastbit._lowering.table import RULES

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# The exit status of each command on a page, in order.
STATUSES = {
    "README.md": [0, 1],
    "explaining.md": [0, 0],
    "fair-case.md": [0, 1],
    "grading.md": [1],
    "models.md": [1, 1],
    "operators.md": [0],
    "paddle.md": [1, 1],
    "saved-tensors.md": [0, 0, 1],
    "sweeps.md": [1, 0, 1, 1],
    "tutorial.md": [0],
}
TRANSLATIONS = [page for page in PAGES if ".zh-CN" in page.name]
# These pages quote the output of their examples, so each quoted line must be one that was printed.
QUOTING = {"README.md", "tutorial.md", "fair-case.md", "match-pytorch.md", "wrong-gradient.md"}
PROGRAMS = {"lastbit": "lastbit", "cargo run --": "lastbit", "pytest": "pytest"}


def blocks_of(page):
    return list(re.finditer(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [x for x in PAGES if x not in TRANSLATIONS], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    namespace, statuses, quoted = {"__name__": "example"}, [], []
    for found in blocks_of(page):
        language, block = found.groups()
        if language == "python":
            # Triton reads a kernel's source from the page, by its line numbers.
            exec(compile("\n" * found.string.count("\n", 0, found.start(2)) + block, str(page), "exec"), namespace)
        elif language in ("console", "text"):
            quoted += [line for line in block.splitlines() if not line.startswith("$") and "example.py" not in line]
            for program, arguments in re.findall(rf"^\$ ({'|'.join(PROGRAMS)}) (.*)", block, re.MULTILINE):
                command = [sys.executable, "-m", PROGRAMS[program], *shlex.split(arguments)]
                run = subprocess.run(command, capture_output=True, text=True)
                assert "Traceback" not in run.stderr, (arguments, run.stderr)
                statuses.append(run.returncode)
                print(run.stdout)
    for name in [name for name in namespace if name.startswith("test_")]:
        namespace[name]()
    assert statuses == STATUSES.get(page.name, [])
    if page.name in QUOTING:
        printed = without_numbers(capsys.readouterr().out)
        assert [line for line in quoted if without_numbers(line) not in printed] == []


def without_numbers(text):
    """Their last digits depend on the processor."""
    return re.sub(r"\d[\d.e-]*", "0", text)


@pytest.mark.parametrize("page", TRANSLATIONS, ids=lambda page: page.name)
def test_a_translation_has_the_same_examples(page):
    original = page.with_name(page.name.replace(".zh-CN", ""))
    assert [block[0] for block in blocks_of(page)] == [block[0] for block in blocks_of(original)]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_list_of_operators_is_current(load_module):
    listed = (ROOT / "docs/ops.md").read_text()
    assert listed == load_module(ROOT / "scripts/list_ops.py").page()
    assert all(f"`{name}`" in listed for name in RULES)


def test_the_reference_is_current(load_module):
    for path, page in load_module(ROOT / "scripts/write_reference.py").pages().items():
        assert path.read_text() == page, "run `python scripts/write_reference.py`"


@pytest.mark.parametrize("name", [name for name in lastbit.__all__ if name != "ops"])
def test_each_argument_and_field_is_described(name):
    thing = getattr(lastbit, name)
    if inspect.isclass(thing):
        fields = {
            *vars(thing).get("__annotations__", ()),
            *(x for x in vars(thing) if not callable(getattr(thing, x, None))),
        }
        described = "".join(inspect.getdoc(kind) for kind in thing.__mro__)
    else:
        fields = inspect.signature(thing).parameters
        described = thing.__doc__ + (lastbit.check.__doc__ if "`check`" in thing.__doc__ else "")
    assert [x for x in fields if not x.startswith("_") and f"    {x}: " not in described] == []


def test_each_kind_of_finding_has_advice():
    kinds = re.findall(r'\w+ "(\w+)",', (ROOT / "crates/core/src/verdict/diagnose/finding.rs").read_text())
    rows = "".join(re.findall(r"^\|[^|]*", (ROOT / "docs/verdicts.md").read_text(), re.MULTILINE))
    assert kinds and [kind for kind in kinds if f"`{kind}`" not in rows] == []


def declared(body):
    names = (getattr(node, "name", None) or getattr(getattr(node, "target", None), "id", "_") for node in body)
    return {name for name in names if not name.startswith("_")}


def public(thing):
    return {name for name in vars(thing) if not name.startswith("_")}


@pytest.mark.parametrize(("stub", "module"), [("_native.pyi", _native), ("_native_ops.pyi", _native.ops)])
def test_the_stubs_declare_what_the_extension_has(stub, module):
    body = ast.parse((ROOT / "python/lastbit" / stub).read_text()).body
    assert declared(body) == public(module) - {"ops"}
    for node in body:
        if isinstance(node, ast.ClassDef):
            assert declared(node.body) == public(getattr(module, node.name))
