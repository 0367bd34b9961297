"""Users' Python files: references, tasks and candidates."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from lastbit._api.emulate import emulate
from lastbit._worker.imports import SourceLoader, are_in_force, custom_operators, imported_by, imports, operators_since

# Each file's module, and the custom operators that it defined as it ran.
LOADED: dict[str, tuple[ModuleType, dict[str, Any]]] = {}


EMULATION = contextlib.ExitStack()


@functools.cache
def emulate_without_accelerator() -> bool:
    """A Triton file is written for a GPU, and may say so. The emulation lasts as long as the worker."""
    with contextlib.suppress(ImportError):
        if not (importlib.util.find_spec("torch_npu") or importlib.import_module("torch").cuda.is_available()):
            EMULATION.enter_context(emulate())
            return True
    return False


def emulate_for(path: str) -> bool:
    """Returns whether the file is emulated."""
    return any("triton" in imported_by(file) for file in with_helpers(path)) and emulate_without_accelerator()


def load(path: str) -> ModuleType:
    """Runs a file once, and again if another has replaced its operators. It may import the files beside it."""
    path = os.path.abspath(path)
    imports().enter(path)
    emulate_for(path)
    before = custom_operators()
    if path in LOADED:
        module, own = LOADED[path]
        if are_in_force(own) and all(are_in_force(helper.operators) for helper in imports().scope.packages.values()):
            return module
        imports().scope.forget()
    try:
        module = run(path)
        is_misled = imports().scope.claim_shadowed(path)
    except (ImportError, AttributeError):
        if not (is_misled := imports().scope.claim_shadowed(path)):
            raise
    if is_misled:
        imports().scope.forget()
        module = run(path)
    LOADED[path] = module, operators_since(before)
    return module


def run(path: str) -> ModuleType:
    name = f"lastbit_user_{zlib.crc32(path.encode()):x}"
    loader = SourceLoader(name, path)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    if spec is None or not path.lower().endswith(".py"):
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def member(path: str, name: str) -> Any:
    module = load(path)
    if not hasattr(module, name):
        raise AttributeError(f"{path} defines no {name}")
    return getattr(module, name)


@functools.cache
def with_helpers(path: str) -> tuple[str, ...]:
    """A file, and the files beside it that it imports, directly or not."""
    found = [path]
    for file in found:
        beside = (Path(path).with_name(f"{name}.py") for name in sorted(imported_by(file)))
        found += [str(helper) for helper in beside if helper.is_file() and str(helper) not in found]
    return tuple(found)


def framework_of(path: str, usual: str) -> str:
    """The kind of tensors that a file takes: its FRAMEWORK, or else what it imports."""
    imported = [name for name in (usual, "torch", "paddle", "jax", "numpy") if name in imported_by(path)]
    return str(getattr(load(path), "FRAMEWORK", imported[0] if imported else usual))


def device_of(path: str, framework: str) -> str:
    """Where a file's tensors go: its DEVICE, or else an accelerator that the file is evidently for."""
    if framework == "torch" and emulate_for(path):
        return "cpu"
    if framework != "torch" or hasattr(load(path), "DEVICE"):
        return str(getattr(load(path), "DEVICE", "cpu"))
    torch, files = importlib.import_module("torch"), with_helpers(path)
    imported = {name for file in files for name in imported_by(file)}
    # Triton for Ascend needs no import of torch_npu.
    if imported & {"torch_npu", "triton"} and importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
        if torch.npu.is_available():
            return "npu"
    source = Path(path).read_text(errors="replace")
    is_for_gpu = "triton" in imported or "load_inline" in source or "cuda" in source
    return "cuda" if is_for_gpu and torch.cuda.is_available() else "cpu"


def seeded(seed: int, make: Any, *arguments: Any) -> Any:
    """Calls `make` after seeding PyTorch, so that two models get the same parameters."""
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
    return make(*arguments)
