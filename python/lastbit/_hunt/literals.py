"""Python source for the arguments of a call that are no tensors."""

from __future__ import annotations

import ast
import dataclasses
import enum
import functools
import inspect
import keyword
import sys
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from lastbit._call.arguments import is_tensor


class Code:
    """Prints as it is."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


def home_of(value: Any) -> tuple[str, str] | None:
    """The module that a test can import a function or a class from, and its name there."""
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", "")
    names = (name, getattr(value, "__name__", ""))
    for module in (str(getattr(value, "__module__", "")), "torch", "torch.nn.functional", "numpy"):
        # A script, and a file that was run by its path, cannot be imported.
        is_file = module == "__main__" or module.startswith("lastbit_user_")
        home: Any = sys.modules.get(module)
        for own in names if getattr(home, "__spec__", None) and not is_file else ():
            if functools.reduce(lambda x, part: getattr(x, part, None), own.split("."), home) is value:
                return module, own
    return None


def definition_of(function: FunctionType) -> ast.Lambda | ast.FunctionDef | None:
    """None if its source is gone, or cannot be told from that of another on its line."""
    code = function.__code__
    try:
        tree = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):
        return None
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, (ast.Lambda, ast.FunctionDef)) and node.lineno == code.co_firstlineno
        if getattr(node, "name", "<lambda>") == code.co_name
        if [x.arg for x in (*node.args.posonlyargs, *node.args.args)] == list(code.co_varnames[: code.co_argcount])
    ]
    return found[0] if len(found) == 1 else None


class LiteralWriter:
    """Collects the imports and the definitions that the spelt values need."""

    def __init__(self, tensor_source: Any, taken: set[str]) -> None:
        self.tensor_source, self.taken = tensor_source, set(taken)
        self.imports: set[str] = set()
        self.definitions: list[str] = []
        # The names that the user must define, with what each was.
        self.missing: dict[str, str] = {}
        self.open: list[Any] = []

    def module(self, name: str) -> str:
        self.imports.add(f"import {name}")
        return name

    def new_name(self, wish: str) -> str:
        name = wish if wish.isidentifier() and not keyword.iskeyword(wish) else "argument"
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name

    def left_to_the_user(self, value: Any) -> str:
        name = self.new_name(getattr(value, "__name__", type(value).__name__.lower()))
        self.missing[name] = repr(value).partition("\n")[0][:80]
        return name

    def call(self, function: str, /, *args: Any, **kwargs: Any) -> str:
        named = [f"{name}={self.spell(value)}" for name, value in kwargs.items()]
        return f"{function}({', '.join([*map(self.spell, args), *named])})"

    def spell(self, value: Any) -> str:
        if any(value is outer for outer in self.open):
            return "None"
        self.open.append(value)
        text = self.plain(value) or self.container(value) or self.code(value) or self.instance(value)
        self.open.pop()
        return text

    def plain(self, value: Any) -> str | None:
        if value is None or value is ... or type(value) in (Code, bool, int, float, str, bytes, range):
            return repr(value)
        if type(value) is complex:
            return self.call("complex", value.real, value.imag)
        if isinstance(value, np.generic):
            return self.call(f"{self.module('numpy')}.dtype({value.dtype.name!r}).type", value.item())
        if isinstance(value, np.dtype):
            return self.call(f"{self.module('numpy')}.dtype", value.name)
        if is_tensor(value):
            return str(self.tensor_source(value))
        kind = f"{type(value).__module__}.{type(value).__name__}"
        if kind == "torch.device":
            return self.call(f"{self.module('torch')}.device", str(value))
        if kind == "torch.Generator":
            return f"{self.module('torch')}.Generator({str(value.device)!r}).manual_seed({value.initial_seed()})"
        # A constant of a framework, such as a dtype, prints as its name.
        framework, _, name = str(value).partition(".") if kind.startswith(("torch.", "paddle.")) else ("", "", "")
        if name.isidentifier() and getattr(sys.modules.get(framework), name, None) == value:
            return f"{self.module(framework)}.{name}"
        return None

    def container(self, value: Any) -> str | None:
        if isinstance(value, enum.Enum):
            members = {member.name: member.value for member in type(value)}
            kind = f"{self.module('enum')}.{'IntEnum' if isinstance(value, int) else 'Enum'}"
            return f"{self.code(type(value)) or self.call(kind, type(value).__name__, members)}[{value.name!r}]"
        if isinstance(value, slice):
            return self.call("slice", value.start, value.stop, value.step)
        if isinstance(value, tuple) and (fields := getattr(value, "_fields", None)):
            maker = self.code(type(value)) or self.call(f"{self.module('collections')}.namedtuple", "Record", fields)
            return self.call(maker, *value)
        if isinstance(value, dict):
            items = "{" + ", ".join(f"{self.spell(key)}: {self.spell(x)}" for key, x in value.items()) + "}"
            is_plain = type(value) is dict or hasattr(value, "default_factory") or not home_of(type(value))
            return items if is_plain else f"{self.code(type(value))}(**{items})"
        if isinstance(value, (tuple, list, set, frozenset)):
            items = ", ".join(map(self.spell, value))
            if type(value) is tuple:
                return f"({items}{',' * (len(value) == 1)})"
            return f"[{items}]" if type(value) is list else f"{self.code(type(value)) or 'list'}([{items}])"
        return None

    def code(self, value: Any) -> str | None:
        if isinstance(value, ModuleType):
            return self.module(value.__name__)
        if isinstance(value, functools.partial):
            return self.call(f"{self.module('functools')}.partial", value.func, *value.args, **value.keywords)
        if home := home_of(value) if callable(value) else None:
            return home[1] if home[0] == "builtins" else f"{self.module(home[0])}.{home[1]}"
        if inspect.ismethoddescriptor(value) and hasattr(
            getattr(sys.modules.get("torch"), "Tensor", 0), value.__name__
        ):
            return f"{self.module('torch')}.Tensor.{value.__name__}"
        if inspect.ismethod(value):
            return f"{self.spell(value.__self__)}.{value.__name__}"
        if not isinstance(value, FunctionType) or (node := definition_of(value)) is None:
            return None
        # What it takes from around it becomes the arguments of a function that makes it.
        cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
        known = {**value.__globals__, **{name: cell.cell_contents for name, cell in cells.items()}}
        used = sorted({x.id for x in ast.walk(node) if isinstance(x, ast.Name) and x.id in known} - {value.__name__})
        maker, own = self.new_name(f"make_{value.__name__.strip('<>')}"), ast.unparse(node).replace("\n", "\n    ")
        body = f"return {own}" if isinstance(node, ast.Lambda) else f"{own}\n    return {node.name}"
        self.definitions.append(f"def {maker}({', '.join(used)}):\n    {body}")
        return self.call(maker, *(known[name] for name in used))

    def instance(self, value: Any) -> str:
        """An object of its class with its attributes. For a class that cannot be imported, only those."""
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) and not isinstance(value, type) else ()
        state = {own.name: getattr(value, own.name) for own in fields} | dict(getattr(value, "__dict__", {}))
        is_data = (fields or hasattr(value, "__dict__")) and not isinstance(value, (type, FunctionType))
        if is_data and (kind := self.code(type(value))):
            if (
                source := inspect.getsource(rebuilt).replace(": Any", "").replace(" -> Any", "")
            ) not in self.definitions:
                self.definitions.append(source)
            return self.call("rebuilt", Code(kind), state)
        if is_data and not callable(value):
            defaults = {name: x for name, x in vars(type(value)).items() if not name.startswith("_")}
            state = {name: getattr(value, name) for name in defaults} | state
            return f"{self.module('types')}.SimpleNamespace(**{self.spell(state)})"
        return self.left_to_the_user(value)


def rebuilt(kind: Any, state: Any) -> Any:
    value = kind.__new__(kind)
    for name, item in state.items():
        object.__setattr__(value, name, item)
    return value
