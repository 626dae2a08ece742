import contextlib

import pytest

from fp4serve_client import Client
from fp4serve_server.cli.local import LocalServer


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def started(folder):
    """A server on the store, and a client of it."""

    @contextlib.contextmanager
    def start(device="cpu", *flags):
        flags = ("--store", str(folder), "--log-format", "json", *flags)
        with LocalServer(device, None, *flags) as server, Client(server.address) as client:
            yield server, client

    return start
