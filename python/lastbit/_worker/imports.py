"""Gives each of the user's files its own imports, although one process runs them all.

`old/kernel.py` and `new/kernel.py` may each import a `helper`. So `sys.path`, and the part of `sys.modules` that
is not installed, change whenever code of another file is about to run.
"""

from __future__ import annotations

import ast
import functools
import os
import pkgutil
import site
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

FRAMEWORKS = ("torch", "torch_npu", "triton", "paddle", "numpy")
# These can be loaded only once, wherever they are.
SINGLE = {*FRAMEWORKS, "lastbit", "__main__"}
LIBRARIES = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
FIRST_PATH = list(sys.path)
# With PYTHONPATH, but without the working folder.
INSTALLED = [entry for entry in FIRST_PATH if os.path.abspath(entry) != os.getcwd()]


@functools.cache
def imported_by(path: str) -> frozenset[str]:
    """The top-level names that a source file imports."""
    try:
        nodes = list(ast.walk(ast.parse(Path(path).read_bytes())))
    except (OSError, SyntaxError):
        # Only the files that import this one are to fail.
        return frozenset()
    plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return frozenset(
        name.partition(".")[0] for name in plain + [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom)]
    )


def in_a_library(path: str) -> bool:
    return any(path.startswith(library + os.sep) for library in LIBRARIES)


def places_of(spec: ModuleSpec | None) -> list[str]:
    """A package's folders, or a module's file."""
    return [os.path.abspath(place) for place in spec.submodule_search_locations or [spec.origin or ""]] if spec else []


def take(names: set[str]) -> dict[str, ModuleType]:
    """Removes these top-level modules, and those below them, from `sys.modules`."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}


def custom_operators() -> dict[str, Any]:
    """What `torch.library.custom_op` has defined. A later definition silently replaces one of the same name."""
    return dict(getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {}))


def operators_since(before: dict[str, Any]) -> dict[str, Any]:
    return {name: operator for name, operator in custom_operators().items() if before.get(name) is not operator}


def are_in_force(operators: dict[str, Any]) -> bool:
    return not operators or operators.items() <= custom_operators().items()


class SourceLoader(SourceFileLoader):
    """Cached bytecode would hide an edit that kept the file's size and its second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


@dataclass
class Package(Loader):
    """A top-level module of the user's, and those below it. As a loader, it lends them to another scope."""

    places: list[str]
    modules: dict[str, ModuleType] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)
    # What loading it has put before and after `sys.path`, and the custom operators that it relies on.
    prepended: list[str] = field(default_factory=list)
    appended: list[str] = field(default_factory=list)
    operators: dict[str, Any] = field(default_factory=dict)

    def path_once_loaded(self) -> list[str]:
        return [*self.prepended, *sys.path, *self.appended]

    def exec_module(self, module: ModuleType) -> None:
        sys.modules.update(self.modules)
        sys.path[:] = self.path_once_loaded()


class HelperLoader(SourceLoader):
    """Notes what a module does as it loads, since it is not run again for a scope that borrows it."""

    def __init__(self, name: str, path: str, package: Package) -> None:
        super().__init__(name, path)
        self.package = package

    def exec_module(self, module: ModuleType) -> None:
        path, before, package = list(sys.path), custom_operators(), self.package
        super().exec_module(module)
        end = max((nth for nth, entry in enumerate(sys.path) if entry in path), default=0)
        package.prepended[:0] = [entry for entry in sys.path[:end] if entry not in path]
        package.appended += [entry for entry in sys.path[end:] if entry not in path]
        for name, loaded in imports().scope.packages.items():
            if loaded.operators and name in imported_by(self.path):
                package.operators |= loaded.operators
        package.operators |= operators_since(before)


class Scope:
    """What one file has imported."""

    def __init__(self, file: str | None) -> None:
        folder, name = os.path.split(file or "")
        self.path = [folder, *FIRST_PATH] if folder else list(FIRST_PATH)
        self.beside = {module.name for module in pkgutil.iter_modules([folder] if folder else [])}
        # A file named `flash_attn.py` that imports `flash_attn` means the installed one.
        self.reserved = {*SINGLE, *sys.stdlib_module_names, name.removesuffix(".py")}
        self.packages: dict[str, Package] = {}
        # Installed modules that are out of sight while this scope has its own of the same name.
        self.hidden: dict[str, ModuleType] = {}

    def close(self) -> None:
        for package in self.packages.values():
            package.modules = {}
        for name, module in take(set(self.packages)).items():
            self.packages[name.partition(".")[0]].modules[name] = module
        sys.modules.update(self.hidden)
        self.path = list(sys.path)

    def open(self) -> None:
        self.hidden = take((self.beside - self.reserved) | set(self.packages))
        for package in self.packages.values():
            sys.modules.update(package.modules)
        # Some libraries add to the path as they load, which they do only once.
        sys.path[:] = self.path + [entry for entry in sys.path if entry not in self.path and in_a_library(str(entry))]

    def forget(self) -> None:
        """The open scope's modules will be loaded again."""
        take(set(self.packages))
        self.packages = {}

    def claim_shadowed(self, file: str) -> bool:
        """Hides the installed modules that a file got only because another had imported them first.

        It has put its own copy of them on the path. Returns whether there were any.
        """
        sources = [file, *(source for package in self.packages.values() for source in package.sources)]
        shared = {name for source in sources for name in imported_by(source)} - self.reserved - set(self.packages)
        shadowed = {
            name
            for name in shared & set(sys.modules)
            if (own := PathFinder.find_spec(name))
            and own.origin
            and not in_a_library(own.origin)
            and places_of(own) != places_of(getattr(sys.modules[name], "__spec__", None))
        }
        self.beside |= shadowed
        self.hidden |= take(shadowed)
        return bool(shadowed)

    def can_lend(self, name: str) -> bool:
        """Whether the open scope would get the same code, if it loaded this scope's package again."""
        wanted = self.packages.get(name)
        if wanted is None or name not in wanted.modules or not are_in_force(wanted.operators):
            return False
        path = wanted.path_once_loaded()
        differing = {
            own
            for own, known in self.packages.items()
            if places_of(PathFinder.find_spec(own, None if own == name else path)) != known.places
        }
        common = (package for own, package in self.packages.items() if own not in differing)
        return name not in differing and not any(
            imported_by(source) & differing for package in common for source in package.sources
        )


class Imports:
    """Finds modules as Python does, and notes which are the user's."""

    def __init__(self) -> None:
        self.scope = Scope(None)
        self.scopes: dict[str | None, Scope] = {None: self.scope}
        # The user's files that were imported since this was last emptied.
        self.fresh: list[str] = []
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def enter(self, file: str | None) -> None:
        """From here on, an import is what it would be in this file."""
        file = file and os.path.abspath(file)
        if file not in self.scopes:
            self.scopes[file] = Scope(file)
        scope = self.scopes[file]
        if scope is not self.scope:
            self.scope.close()
            self.scope = scope
            scope.open()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        scope, top = self.scope, name.partition(".")[0]
        installed = PathFinder.find_spec(name, INSTALLED) if name in scope.reserved else None
        if top in SINGLE or (installed and installed.origin):
            return installed if installed and installed.origin else None
        spec = PathFinder.find_spec(name, path, target)
        places = places_of(spec)
        if spec is None or all(map(in_a_library, places)):
            return spec
        if name == top and (name in scope.beside or any(os.path.dirname(place) not in INSTALLED for place in places)):
            # A repository that both sides import may register operators, which it can do only once.
            lender = next(
                (other for other in self.scopes.values() if other is not scope and other.can_lend(name)), None
            )
            scope.packages[name] = lender.packages[name] if lender else Package(places)
            if lender:
                spec.loader = scope.packages[name]
                return spec
        if spec.origin:
            self.fresh.append(os.path.abspath(spec.origin))
        if spec.origin and top in scope.packages and isinstance(spec.loader, SourceFileLoader):
            scope.packages[top].sources.append(spec.origin)
            spec.loader = HelperLoader(name, spec.origin, scope.packages[top])
        return spec


@functools.cache
def imports() -> Imports:
    return Imports()
