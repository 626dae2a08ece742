import pytest

from fp4serve_client import Client
from fp4serve_server.cli.local import LocalServer
from fp4serve_server.models.checkpoints.loader import read_layer
from fp4serve_server.models.checkpoints.options import LoadOptions
from fp4serve_server.models.checkpoints.plan import make_plan


@pytest.fixture(scope="session")
def address(device):
    """The server's layers compute what dense ones do, and it takes only small calls."""
    flags = ("--activations", "16bit", "--max-call-bytes", str(2 << 20))
    with LocalServer(device, None, *flags) as server:
        yield server.address
        assert "Traceback" not in server.log()


@pytest.fixture
def client(address):
    with Client(address) as connected:
        yield connected
        for weights in connected.list_weights():
            connected.delete_weights(weights.name)


@pytest.fixture
def serve(client):
    """Uploads what `serve --model` would load, which saves starting a server each time."""

    def upload(folder, **options):
        plan = make_plan(str(folder), LoadOptions(**options))
        plan.faults.raise_any(str(folder))
        layers = {each.name: read_layer(each) for each in plan.layers}
        for name, layer in layers.items():
            client.put_weights(name, layer, revision=plan.files.identity.digest)
        return layers

    return upload
