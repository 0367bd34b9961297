"""Gives the users' files of each folder their own imports, although one process runs them all.

`old/kernel.py` and `new/kernel.py` may each import a `helper`. So `sys.path`, and the part of `sys.modules` that
is not installed, change whenever code of another folder is about to run.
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

    def exec_module(self, module: ModuleType) -> None:
        sys.modules.update(self.modules)


class Scope:
    """What the files of one folder have imported."""

    def __init__(self, folder: str | None) -> None:
        self.folder = folder
        self.path = [folder, *FIRST_PATH] if folder else list(FIRST_PATH)
        self.beside = {module.name for module in pkgutil.iter_modules([folder] if folder else [])}
        # A file named `flash_attn.py` that imports `flash_attn` means the installed one.
        self.reserved = {*SINGLE, *sys.stdlib_module_names}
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
        differing = {
            own for own, known in self.packages.items() if places_of(PathFinder.find_spec(own)) != known.places
        }
        common = (package for own, package in self.packages.items() if own not in differing)
        if name not in self.packages or name in differing or name not in self.packages[name].modules:
            return False
        return not any(imported_by(source) & differing for package in common for source in package.sources)


class Imports:
    """Finds modules as Python does, and notes which are the user's."""

    def __init__(self) -> None:
        self.scope = Scope(None)
        self.scopes = {self.scope.folder: self.scope}
        # The user's files that were imported since this was last emptied.
        self.fresh: list[str] = []
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def enter(self, file: str | None) -> None:
        """From here on, an import is what it would be in this file."""
        folder, name = os.path.split(os.path.abspath(file)) if file else (None, "")
        if folder not in self.scopes:
            self.scopes[folder] = Scope(folder)
        scope = self.scopes[folder]
        scope.reserved.add(name.removesuffix(".py"))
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
            spec.loader = SourceLoader(name, spec.origin)
        return spec


@functools.cache
def imports() -> Imports:
    return Imports()
