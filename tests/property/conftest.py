import pytest

from tests.property.trial import QUICK_POCL


@pytest.fixture(autouse=True)
def quick_pocl(monkeypatch):
    for name, value in QUICK_POCL.items():
        monkeypatch.setenv(name, value)
