import pytest

from fp4serve_client import Client
from fp4serve_proto.v1.fp4serve_pb2_grpc import Fp4ServiceStub
from fp4serve_server.cli.local import LocalServer
from tests.support.server import open_channel


@pytest.fixture(scope="session")
def server(device):
    with LocalServer(device) as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture
def reports():
    return []


@pytest.fixture
def client(server, reports):
    with Client(server.address, on_report=reports.append) as connected:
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
