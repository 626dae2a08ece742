import tempfile

import pytest

from tests.support.checkpoints import SECOND, expected_layers, tokens_for
from tests.support.fleet import servers, shard
from tests.support.layers import LayerOutput, random_routing

MODEL = "ct_dsv3_w4a4"


@pytest.fixture(scope="session")
def layer():
    """The model has one layer, SECOND, with eight experts."""
    return expected_layers(MODEL)[SECOND]


@pytest.fixture
def inputs(layer):
    return tokens_for(layer), *random_routing(64, 8, 3)


@pytest.fixture
def call(layer, inputs):
    """Return a function that makes a call with a client, and checks the result."""
    right = LayerOutput(layer, *inputs)
    return lambda client, **options: right.check(client.moe(SECOND, *inputs, **options))


@pytest.fixture(scope="module")
def four(device):
    """Start two shards, and then a replica of each."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ([*shard(ordinal), "--socket", f"{folder}/{ordinal}"] for ordinal in range(4))
        with servers(device, MODEL, *flags) as started:
            yield started
            assert not any("Traceback" in server.log() for server in started)
