import importlib

import pytest

from tests.support.bench_steps import BENCHMARKS


@pytest.fixture
def module(monkeypatch):
    """Imports a module of benchmarks/, whose scripts import each other by bare names."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module
