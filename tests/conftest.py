import importlib.util
import os

import pytest
import torch

pytest_plugins = ["pytester"]

# Triton reads this when it is imported. Where there is a GPU, TRITON_INTERPRET=0 runs the kernels on it.
os.environ.setdefault("TRITON_INTERPRET", "1")

# On a busy machine PyTorch's threads wait milliseconds for each other in every small call.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def load_module():
    def load(path):
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture(scope="session")
def triton_device():
    return "cpu" if os.environ["TRITON_INTERPRET"] == "1" else "cuda"
