"""Runs one test body on each device."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from typing import Any

import pytest
import torch
from kernel_support import Run

from lastbit import ops


@pytest.fixture(autouse=True)
def _default_mode(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("FLAGS_use_accuracy_compatible_kernel", raising=False)


def _on_cpu(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return function(*arguments, **options)


def _on_host_build(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    with ops.cuda.host_build():
        return function(*arguments, **options)


def _on_gpu(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    result = function(*(each.cuda() if isinstance(each, torch.Tensor) else each for each in arguments), **options)
    return tuple(each.cpu() for each in result) if isinstance(result, tuple) else result.cpu()


def _device(name: str) -> Run:
    if name == "gpu" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if name == "host-build" and not shutil.which(os.environ.get("CXX", "c++")):
        pytest.skip("needs a C++ compiler")
    return {"cpu": _on_cpu, "host-build": _on_host_build, "gpu": _on_gpu}[name]


@pytest.fixture(params=["cpu", "host-build", "gpu"])
def run(request: pytest.FixtureRequest) -> Run:
    return _device(request.param)


@pytest.fixture(params=["host-build", "gpu"])
def run_cuda(request: pytest.FixtureRequest) -> Run:
    return _device(request.param)


@pytest.fixture
def run_host_build() -> Run:
    return _device("host-build")


@pytest.fixture
def run_gpu() -> Run:
    return _device("gpu")
