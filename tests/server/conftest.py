import threading

import pytest

from fp4serve_client import Client
from fp4serve_proto.v1.fp4serve_pb2_grpc import Fp4ServiceStub
from tests.support.injection import with_fp4_by_default
from tests.support.server import open_channel, serving


@pytest.fixture(scope="session")
def server(device):
    with with_fp4_by_default(serving(device)) as running:
        yield running


@pytest.fixture
def transport():
    """A module or a test may be parametrised on it."""
    return "auto"


@pytest.fixture
def reports():
    return []


@pytest.fixture
def client(server, transport, reports):
    with Client(server.address, transport=transport, on_report=reports.append) as connected:
        yield connected
        for weights in connected.list_weights():
            connected.delete_weights(weights.name)


@pytest.fixture
def channel(server):
    with open_channel(server) as opened:
        yield opened


@pytest.fixture
def stub(channel):
    return Fp4ServiceStub(channel)


@pytest.fixture
def then_silence():
    release = threading.Event()

    def messages(*first):
        yield from first
        release.wait(30)

    yield messages
    release.set()
