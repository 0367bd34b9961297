"""The docs' examples run, their links lead somewhere, and what is generated or declared is not stale."""

import ast
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lastbit import _native
from lastbit._lowering.table import RULES

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

# The exit status of each command on a page, in order.
STATUSES = {
    "README.md": [1],
    "explaining.md": [0, 0],
    "hunting.md": [1],
    "models.md": [1, 1],
    "operators.md": [0],
    "paddle.md": [1, 0],
    "rules-and-formats.md": [0, 0, 1],
    "sweeps.md": [1, 0, 1, 1, 1],
}


@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    namespace, statuses = {"__name__": "example"}, []
    for found in re.finditer(r"^```(python|console)\n(.*?)^```", text := page.read_text(), re.DOTALL | re.MULTILINE):
        language, block = found.groups()
        if language == "python":
            # Triton reads a kernel's source from the page, by its line numbers.
            exec(compile("\n" * text.count("\n", 0, found.start(2)) + block, str(page), "exec"), namespace)
            continue
        for arguments in re.findall(r"^\$ (?:lastbit|cargo run --release --) (.*)", block, re.MULTILINE):
            run = subprocess.run([sys.executable, "-m", "lastbit", *shlex.split(arguments)], capture_output=True)
            assert b"Traceback" not in run.stderr, (arguments, run.stderr)
            statuses.append(run.returncode)
    assert statuses == STATUSES.get(page.name, [])


@pytest.mark.parametrize("name", ["README.md", "README.zh-CN.md"])
def test_the_first_example_fails_as_the_readme_says(name):
    code, message = re.findall(r"^```(?:python|text)\n(.*?)^```", (ROOT / name).read_text(), re.DOTALL | re.MULTILINE)[
        :2
    ]
    exec(code, example := {})
    with pytest.raises(AssertionError) as failure:
        example["test_my_kernel"]()
    assert f"AssertionError: {failure.value}".startswith(message.strip())
    x = torch.randn(64, 512).half()
    torch.testing.assert_close(example["my_kernel"](x), example["rms_norm"](x))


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
