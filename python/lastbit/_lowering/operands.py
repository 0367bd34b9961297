"""Reads from a function's bytecode which operands of a call or an operator are plain names, and looks those up.

Bytecode needs no source file, and cannot be out of date. Whatever is not understood counts as an expression.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections import namedtuple
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any, NamedTuple

import torch


class Name(NamedTuple):
    """Such as `self.config.eps`."""

    parts: tuple[str, ...]
    is_global: bool


class Literal(NamedTuple):
    value: Any


class Step(NamedTuple):
    """One call or operator. Operands that are expressions are left out."""

    operands: tuple[Name | Literal, ...]
    is_operator: bool


CALLS = frozenset({"PRECALL", "CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_METHOD"})
OPERATORS = ("BINARY_", "INPLACE_", "COMPARE_OP")
LOCAL_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME")
# These leave the stack as it is, and these change its order.
NEUTRAL = frozenset({"KW_NAMES", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "RESUME"})
SHUFFLES = ("COPY", "SWAP", "ROT_", "DUP_", "UNPACK_")

# Slots and the fields of a named tuple: reading them runs no Python code.
FIELDS = (MemberDescriptorType, type(namedtuple("Row", "field").field))  # type: ignore[attr-defined]


def pushed(instruction: dis.Instruction, effect: int) -> list[Name | Literal | None] | None:
    """What an instruction that takes nothing from the stack puts there. None for any other instruction."""
    name, value = instruction.opname, instruction.argval
    if name.startswith(LOCAL_LOADS):
        return [Name((part,), False) for part in (value if isinstance(value, tuple) else [value])]
    if name == "LOAD_GLOBAL":
        # With a second entry, it is the function of a call.
        return [Name((value,), True)] if effect == 1 else [None] * effect
    if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return [Literal(value)]
    return [None] if name == "PUSH_NULL" else None


def steps_of(code: CodeType) -> dict[int, Step]:
    """By the offset of their instruction. It follows the stack, with None for an expression."""
    steps: dict[int, Step] = {}
    stack: list[Name | Literal | None] = []
    # Python 3.11 splits a call in two, and either half may be the one that runs it.
    first_half: tuple[int, int] | None = None
    for instruction in dis.get_instructions(code):
        name, effect = instruction.opname, dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if instruction.is_jump_target or name.startswith(SHUFFLES):
            stack = []
        if name in NEUTRAL:
            continue
        if name == "PRECALL":
            first_half = instruction.offset, effect
        elif (entries := pushed(instruction, effect)) is not None:
            stack += entries
        elif name == "LOAD_ATTR" and effect == 0 and stack and isinstance(owner := stack[-1], Name):
            stack[-1] = owner._replace(parts=(*owner.parts, instruction.argval))
        else:
            offset, earlier = first_half or (instruction.offset, 0)
            count, first_half = max(1 - effect - earlier, 1), None
            stack, taken = stack[:-count], stack[-count:]
            stack += [None] * (count + effect + earlier)
            if name in CALLS or name.startswith(OPERATORS) or name == "STORE_SUBSCR":
                operands = tuple(x for x in taken if x is not None)
                steps[offset] = steps[instruction.offset] = Step(operands, name.startswith(OPERATORS))
    return steps


@functools.lru_cache(maxsize=1024)
def steps_by_unit(code: CodeType) -> list[Step | None]:
    """An entry for each two bytes. A running frame may point into the cache that follows its instruction."""
    steps, starts = steps_of(code), {instruction.offset for instruction in dis.get_instructions(code)}
    units: list[Step | None] = []
    for offset in range(0, len(code.co_code), 2):
        units.append(steps.get(offset) if offset in starts else units[-1])
    return units


def running_step(frame: FrameType) -> Step | None:
    return steps_by_unit(frame.f_code)[frame.f_lasti // 2]


def stored_attribute(owner: Any, name: str) -> Any:
    """The attribute as it is stored, so a property stays a property. None where there is none."""
    found = inspect.getattr_static(owner, name, None)
    if type(found) in FIELDS and not issubclass(type(owner), type):
        try:
            return found.__get__(owner)
        except (AttributeError, TypeError):
            return None
    if found is None and issubclass(type(owner), torch.nn.Module):
        children = inspect.getattr_static(owner, "_modules", None)
        return children.get(name) if issubclass(type(children), dict) else None
    return found


def value_of(name: Name, frame: FrameType) -> Any:
    """None where only the user's code could tell."""
    first, *attributes = name.parts
    scope = frame.f_globals if name.is_global else frame.f_locals
    value = scope.get(first)
    for attribute in attributes:
        value = stored_attribute(value, attribute)
    return value
