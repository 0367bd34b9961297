"""Reads from the source what a comparison is for."""

from __future__ import annotations

import ast
import enum
import functools
import linecache
import os
import unittest
from types import FrameType

import _pytest
import numpy as np

from lastbit._lowering.origins import LIBRARIES

# Their comparisons are made for whoever called them.
LIBRARY_FOLDERS = (*LIBRARIES, *(os.path.dirname(own.__file__ or "") + os.sep for own in (_pytest, unittest, np)))
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Role(enum.Enum):
    # The test fails unless the two tensors are close by this comparison.
    REQUIRED = enum.auto()
    # If they are, the others are skipped, as after `or` or an early `return`.
    SHORTCUT = enum.auto()
    # Any other branch of a function that asserts.
    BRANCH = enum.auto()
    NONE = enum.auto()


@functools.lru_cache(maxsize=8)
def tree_of(path: str) -> ast.Module | None:
    try:
        return ast.parse("".join(linecache.getlines(path)), path)
    except (SyntaxError, ValueError):
        return None


def fails(node: ast.AST) -> bool:
    """Whether it is a statement that can fail a test."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        name = ast.unparse(node.value.func).rpartition(".")[2].lower()
        return "assert" in name or name == "fail"
    return isinstance(node, (ast.Assert, ast.Raise))


def role_of(statement: ast.stmt, function: ast.AST | None) -> Role:
    if fails(statement):
        has_or = isinstance(test := getattr(statement, "test", None), ast.BoolOp) and isinstance(test.op, ast.Or)
        return Role.SHORTCUT if has_or else Role.REQUIRED
    in_assertion = function is not None and any(map(fails, ast.walk(function)))
    if isinstance(statement, ast.If):
        always_fail = (own for own in (*statement.body, *statement.orelse) if fails(own))
        if any(not isinstance(own, ast.Assert) or isinstance(own.test, ast.Constant) for own in always_fail):
            return Role.REQUIRED
        last = statement.body[-1]
        if isinstance(last, ast.Return) and isinstance(last.value, ast.Constant) and last.value.value is False:
            return Role.REQUIRED
        if in_assertion:
            return Role.SHORTCUT if isinstance(last, (ast.Return, ast.Continue)) else Role.BRANCH
        return Role.NONE
    is_result = isinstance(statement, (ast.Assign, ast.AnnAssign, ast.AugAssign)) and in_assertion
    return Role.REQUIRED if is_result or isinstance(statement, ast.Return) else Role.NONE


@functools.lru_cache(maxsize=4096)
def statement_at(path: str, line: int) -> tuple[Role, str]:
    """The role of the innermost statement on a line, and its source."""
    node: ast.AST | None = tree_of(path)
    statement = function = None
    while node is not None:
        function = node if isinstance(node, FUNCTIONS) else function
        statement = node if isinstance(node, ast.stmt) else statement
        blocks = (own for own in ast.iter_child_nodes(node) if isinstance(own, (ast.stmt, ast.excepthandler)))
        node = next((own for own in blocks if own.lineno <= line <= (own.end_lineno or 0)), None)
    if statement is None:
        return Role.NONE, ""
    return role_of(statement, function), ast.unparse(statement).partition("\n")[0][:300]


@functools.lru_cache(maxsize=1024)
def has_assertion(path: str, line: int) -> bool:
    """Whether the function that begins on a line asserts something itself."""
    tree = tree_of(path)
    functions = (own for own in ast.walk(tree) if isinstance(own, FUNCTIONS)) if tree else ()
    return any(own.lineno == line and any(map(fails, ast.walk(own))) for own in functions)


def users_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
        frame = frame.f_back
    return frame


def is_pytorchs(frame: FrameType | None, users: FrameType | None) -> bool:
    """Whether PyTorch's own Python code lies between the two frames."""
    while frame is not None and frame is not users:
        if frame.f_code.co_filename.startswith(LIBRARIES[0]):
            return True
        frame = frame.f_back
    return False


def role_in(frame: FrameType | None) -> Role:
    return Role.NONE if frame is None else statement_at(frame.f_code.co_filename, frame.f_lineno)[0]


def asserts_at(frame: FrameType | None) -> bool:
    """Whether the running statement is an `assert`, so that what it reads steers nothing."""
    return frame is not None and statement_at(frame.f_code.co_filename, frame.f_lineno)[1].startswith("assert ")
