import pytest
import torch

from fp4serve_client import Client
from fp4serve_proto.checkpoints.reader.loader import read_layer
from fp4serve_proto.checkpoints.reader.options import LoadOptions
from fp4serve_proto.checkpoints.reader.plan import make_plan
from fp4serve_server.cli.local import LocalServer
from tests.integrations.models import PROMPT, logits, logits_without_experts

CLOSE = 0.02  # An engine computes in bfloat16, and the reference in float32.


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


@pytest.fixture
def check(tmp_path):
    """Compares an engine's `tokens` and `logprobs` with stock transformers on a `Draft`."""

    def compare(result, draft, prompt=PROMPT):
        """Returns the reference's best token at each of the engine's steps."""
        dense, steps = draft.dense_model(tmp_path / "dense"), len(result["tokens"])
        generated = torch.tensor([result["tokens"][:-1]], dtype=torch.int64)
        tokens = torch.cat([torch.as_tensor(prompt).view(1, -1), generated], dim=1)
        expected, without = (
            each(dense, tokens)[-steps:].log_softmax(-1)
            for each in (logits, logits_without_experts)
        )
        distance = (torch.tensor(result["logprobs"]) - expected).norm()
        assert distance < CLOSE * (without - expected).norm()
        return expected.argmax(-1).tolist()

    return compare
