import pytest

from fp4serve_client import Client
from tests.support.inputs import random_nvfp4
from tests.support.server import serving


@pytest.fixture(scope="session")
def server():
    with serving("cpu", "--region-bytes", str(8 << 20)) as running:
        yield running


@pytest.fixture
def w(server):
    """Two experts of shape [24, 32] are resident as "w"."""
    with Client(server.address) as client:
        client.put_weights("w", weights := random_nvfp4(2, 24, 32))
    return weights


@pytest.fixture
def reports():
    return []
