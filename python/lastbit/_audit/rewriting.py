"""Shows the calls that a test function makes, with their arguments.

A compiled extension reads and writes tensors without any ATen call, so only its caller knows what it got. While a test
runs, its function has other code, in which `f(x)` is `hook(f, x)()`.
"""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from _pytest.assertion.rewrite import rewrite_asserts

from lastbit._audit.statements import FUNCTIONS, tree_of

# A constant, which the hook replaces in the compiled code.
PLACEHOLDER = "the hook of lastbit's audit"


class Hooking(ast.NodeTransformer):
    def visit_Lambda(self, node: ast.Lambda) -> ast.Lambda:
        return node

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        hook = ast.copy_location(
            ast.Attribute(ast.copy_location(ast.Constant(PLACEHOLDER), node), "__call__", ast.Load()), node
        )
        prepared = ast.copy_location(ast.Call(hook, [node.func, *node.args], node.keywords), node)
        return ast.copy_location(ast.Call(prepared, [], []), node)


def part_around(body: list[ast.stmt], line: int) -> list[ast.stmt]:
    """A copy of the statement that has a line. Of a class it keeps only that method."""
    for statement in body:
        first = min(own.lineno for own in (statement, *getattr(statement, "decorator_list", ())))
        if first <= line <= (statement.end_lineno or 0):
            if not isinstance(statement, ast.ClassDef):
                return [copy.deepcopy(statement)]
            part = copy.copy(statement)
            part.body, part.bases, part.decorator_list = (
                part_around(statement.body, line) or [ast.copy_location(ast.Pass(), statement)],
                [],
                [],
            )
            return [part]
    return []


def codes_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from codes_in(constant)


def key_of(code: CodeType) -> tuple[Any, ...]:
    return code.co_name, code.co_firstlineno, code.co_freevars, code.co_varnames[: code.co_argcount]


def with_hook(code: CodeType, hook: Callable[..., Any], originals: dict[Any, CodeType]) -> CodeType:
    """Inner functions get their own code back, since a compiler may read them."""

    def replaced(constant: Any) -> Any:
        if not isinstance(constant, CodeType):
            return hook if isinstance(constant, str) and constant == PLACEHOLDER else constant
        if constant.co_name.startswith("<") or key_of(constant) not in originals:
            return with_hook(constant, hook, originals)
        return originals[key_of(constant)]

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))


@functools.lru_cache(maxsize=256)
def rewritten(code: CodeType, path: str, hook: Callable[..., Any], has_pytests_asserts: bool) -> CodeType:
    """The code itself where its source is not at hand."""
    tree = tree_of(path)
    module = ast.Module(part_around(tree.body, code.co_firstlineno) if tree else [], [])
    if has_pytests_asserts:
        rewrite_asserts(module, b"")
    for function in (own for own in ast.walk(module) if isinstance(own, FUNCTIONS)):
        first = min(own.lineno for own in (function, *function.decorator_list))
        if (function.name, first) == (code.co_name, code.co_firstlineno):
            function.body = [Hooking().visit(statement) for statement in function.body]
    flags = code.co_flags & __future__.annotations.compiler_flag
    compiled = compile(module, path, "exec", flags, dont_inherit=True)
    own = next((own for own in codes_in(compiled) if key_of(own) == key_of(code)), None)
    return code if own is None else with_hook(own, hook, {key_of(inner): inner for inner in codes_in(code)})


def hooked_code(function: FunctionType, hook: Callable[..., Any]) -> CodeType:
    code = function.__code__
    return rewritten(code, code.co_filename, hook, "@pytest_ar" in function.__globals__)


def hooked_copy(function: FunctionType, hook: Callable[..., Any]) -> FunctionType:
    own = FunctionType(
        hooked_code(function, hook), function.__globals__, None, function.__defaults__, function.__closure__
    )
    own.__kwdefaults__, own.__qualname__ = function.__kwdefaults__, function.__qualname__
    return own


@contextlib.contextmanager
def hooked(function: FunctionType, hook: Callable[..., Any]) -> Iterator[None]:
    """For a function that others call, as pytest and decorators call a test."""
    code, function.__code__ = function.__code__, hooked_code(function, hook)
    try:
        yield
    finally:
        function.__code__ = code
