import pytest

from compiler import runtime


@pytest.fixture(scope="module")
def device():
    found = runtime.probe(["cuda"]).devices
    if not found:
        pytest.skip("no CUDA device")
    return found[0]
