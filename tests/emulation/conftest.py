import pytest

import lastbit

pytest.importorskip("triton", minversion="3.6")


@pytest.fixture
def emulated():
    with lastbit.emulate("h100"):
        yield
