"""What ARCHITECTURE.md says of the Python package's imports, and of the table of next steps."""

import ast
import graphlib
import typing
from pathlib import Path

import tomllib

from lastbit._results.outcome import Cause, Outcome

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "python/lastbit").rglob("*.py")
}
STEPS = tomllib.loads((ROOT / "crates/lastbit/src/report/next_steps.toml").read_text())


def imports_in(node):
    """Those inside functions and those of `import_module` count too. Those for annotations do not."""
    match node:
        case ast.If(test=ast.Name(id="TYPE_CHECKING")):
            return
        case ast.Import(names=names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(module=module, names=names):
            inner = [f"{module}.{alias.name}" for alias in names if alias.name != "_native"]
            yield from (name if name in MODULES else module for name in inner)
        case ast.Call(func=ast.Attribute(attr="import_module"), args=[ast.Constant(value=name)]):
            yield name
    for child in ast.iter_child_nodes(node):
        yield from imports_in(child)


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: MODULES.keys() & imports_in(ast.parse(path.read_text())) for name, path in MODULES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("lastbit._results.outcome") < order.index("lastbit._api.check")


def test_each_cause_of_undecided_has_its_next_step():
    for cause in typing.get_args(Cause):
        assert Outcome.undecided(cause, "why").message() == f"undecided: why\n  next: {STEPS['cause'][cause]}"


def test_the_manual_lists_each_finding_that_has_a_next_step():
    manual = (ROOT / "docs/verdicts.md").read_text()
    assert [kind for kind in STEPS["finding"] if f"`{kind}`" not in manual] == []
