"""Writes docs/reference: the API from its docstrings, and the command line from its help.

The pages are committed, so that they can be read without building the site.
"""

import inspect
import re
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

import lastbit

FOLDER = Path(__file__).parents[1] / "docs/reference"
NOTICE = "<!-- Generated: python scripts/write_reference.py -->"

FUNCTIONS = "check assert_accurate hunt explain compare locate watch record invariance emulate quantize dequantize"
COLUMNS = {"parameters": "Argument", "attributes": "Field", "raises": "Raises"}


def signature(name: str, function: Any) -> str:
    """Without annotations: most are `Any`, since a tensor may be of any framework."""
    given = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    bare = inspect.Signature([x.replace(annotation=x.empty) for x in given])
    return f"```py\n{textwrap.fill(f'{name}{bare}', 80, subsequent_indent='    ', break_on_hyphens=False)}\n```"


def description(thing: Any) -> Iterator[str]:
    for section in griffe.Docstring(inspect.getdoc(thing) or "").parse("google", warnings=False):
        if section.kind.value == "text":
            yield section.value
            continue
        names = [x.annotation if section.kind.value == "raises" else x.name for x in section.value]
        meanings = [" ".join(x.description.split()) for x in section.value]
        rows = [f"| `{name}` | {meaning} |" for name, meaning in zip(names, meanings, strict=True)]
        yield "\n".join([f"| {COLUMNS[section.kind.value]} | Meaning |", "|---|---|", *rows])


def entry(name: str, thing: Any, level: int = 3) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if inspect.isroutine(thing):
        yield signature(name if level > 3 else f"lastbit.{name}", thing)
    yield from description(thing)
    if inspect.isclass(thing):
        for method in vars(thing):
            if not method.startswith("_") and inspect.isroutine(getattr(thing, method)):
                yield from entry(f"{name}.{method}", getattr(thing, method), level + 1)


def api() -> Iterator[str]:
    yield from ("# Python API", NOTICE, "## Functions")
    types = [name for name in lastbit.__all__ if inspect.isclass(getattr(lastbit, name))]
    others = sorted({*lastbit.__all__} - {*FUNCTIONS.split(), *types, "ops"})
    for name in [*FUNCTIONS.split(), *others]:
        yield from entry(name, getattr(lastbit, name))
    yield "## Results"
    for name in sorted(types, key=lambda name: name != "Result"):
        yield from entry(name, getattr(lastbit, name))
    yield "## Built-in kernels"
    yield from description(lastbit.ops)
    for prefix, module in (("ops", lastbit.ops), ("ops.cuda", lastbit.ops.cuda)):
        for name in module.__all__:
            if inspect.isroutine(function := getattr(module, name)):
                yield from entry(f"{prefix}.{name}", function)


def help_of(*command: str) -> str:
    return subprocess.run([sys.executable, "-m", *command, "--help"], capture_output=True, text=True, check=True).stdout


def cli() -> Iterator[str]:
    yield from ("# Command line", NOTICE)
    overview = help_of("lastbit")
    commands = re.findall(r"^  (\w+)", overview.split("Commands:\n")[1].split("\n\n")[0], re.MULTILINE)
    for command in (["lastbit"], *(["lastbit", name] for name in commands if name != "help")):
        yield f"## `{' '.join(command)}`"
        yield from help_as_markdown(help_of(*command))
    yield "## `pytest`"
    yield from help_as_markdown(re.search(r"^lastbit:\n.*?\n\n", help_of("pytest"), re.MULTILINE | re.DOTALL)[0])


def help_as_markdown(text: str) -> Iterator[str]:
    """Lists of options become tables. Usage and examples stay as they are."""
    for paragraph in re.split(r"\n\n(?=\S)", text.strip()):
        title, _, body = paragraph.partition("\n")
        if title.startswith("Usage:"):
            yield f"```text\n{paragraph.removeprefix('Usage: ')}\n```"
        elif title.startswith("Example"):
            yield from (title, f"```sh\n{textwrap.dedent(body)}\n```")
        elif title.endswith(":"):
            items = (re.split(r"\s{2,}", item.strip(), maxsplit=1) for item in re.split(r"\n(?= {2,6}\S)", body))
            cells = [(name, " ".join("".join(rest).split()).replace("|", "&#124;")) for name, *rest in items]
            yield "\n".join([f"| {title[:-1]} | Meaning |", "|---|---|", *(f"| `{a}` | {b} |" for a, b in cells)])
        else:
            yield paragraph


def pages() -> dict[Path, str]:
    return {FOLDER / "api.md": "\n\n".join(api()) + "\n", FOLDER / "cli.md": "\n\n".join(cli()) + "\n"}


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page, encoding="utf-8")
