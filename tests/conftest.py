import importlib.util

import pytest
import torch

pytest_plugins = ["pytester"]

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
