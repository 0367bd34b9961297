"""Users' Python files: references, tasks and candidates."""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any


@functools.cache
def load(path: str) -> ModuleType:
    """Runs a file once. It may import the files beside it."""
    name = f"lastbit_user_{zlib.crc32(path.encode()):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(Path(path).parent))
    spec.loader.exec_module(module)
    return module


def member(path: str, name: str) -> Any:
    module = load(path)
    if not hasattr(module, name):
        raise AttributeError(f"{path} defines no {name}")
    return getattr(module, name)


@functools.cache
def imports_of(path: str) -> frozenset[str]:
    nodes = list(ast.walk(ast.parse(Path(path).read_bytes())))
    plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return frozenset(
        name.partition(".")[0] for name in plain + [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom)]
    )


def framework_of(path: str, usual: str) -> str:
    """The kind of tensors that a file takes: its FRAMEWORK, or else what it imports."""
    imported = [name for name in (usual, "torch", "paddle", "numpy") if name in imports_of(path)]
    return str(getattr(load(path), "FRAMEWORK", imported[0] if imported else usual))


def device_of(path: str, framework: str) -> str:
    """Where a file's tensors go: its DEVICE, or else an accelerator that the file is evidently for."""
    if framework != "torch" or hasattr(load(path), "DEVICE"):
        return str(getattr(load(path), "DEVICE", "cpu"))
    torch, source = importlib.import_module("torch"), Path(path).read_text(errors="replace")
    if "torch_npu" in imports_of(path) and torch.npu.is_available():
        return "npu"
    is_for_gpu = "triton" in imports_of(path) or "load_inline" in source or "cuda" in source
    return "cuda" if is_for_gpu and torch.cuda.is_available() else "cpu"


def seeded(seed: int, make: Any, *arguments: Any) -> Any:
    """Calls `make` after seeding PyTorch, so that two models get the same parameters."""
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
    return make(*arguments)
