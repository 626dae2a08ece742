"""A model from `from_pretrained` can be compiled whole, or captured in a CUDA graph."""

import dataclasses

import pytest
import torch

from tests.integrations.models import DATA, PROMPT, logits
from tests.support.bound import captured
from tests.support.layers import random_routing
from tests.support.server import refused

pytest.importorskip("transformers")

from fp4serve_client.integrations.transformers import checkpoint_digest, from_pretrained

MODEL = DATA / "mo_qwen3_w4a16_odd"
LAYER = "model.layers.0.mlp.experts"


@pytest.fixture(params=["served", "local"])
def model(request, serve, address, device):
    torch.compiler.reset()
    serve(MODEL)
    return from_pretrained(MODEL, "local" if request.param == "local" else address).to(device)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_model_compiles_to_one_graph(has_gradients, model):
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.set_grad_enabled(has_gradients):
        output = compiled(PROMPT.to(model.device), use_cache=False).logits[0]
    assert torch.equal(output.float().cpu(), logits(model))
    if has_gradients:
        with pytest.raises(RuntimeError, match="computes no gradients"):
            output.sum().backward()


def test_training_only_a_router_fails_too(model):
    model.requires_grad_(False).get_submodule("model.layers.1.mlp.gate").requires_grad_(True)
    with pytest.raises(RuntimeError, match="computes no gradients"):
        model(PROMPT.to(model.device)).logits.sum().backward()


@pytest.mark.cxx
def test_a_failed_call_raises_from_compiled_code(serve, client, address, device):
    """On a GPU, Inductor replays a CUDA graph from the third call on."""
    torch.compiler.reset()
    layer = serve(MODEL)[LAYER]
    model = from_pretrained(MODEL, address).to(device)
    blocks = [block.mlp for block in model.model.layers]
    compiled = torch.compile(lambda x: blocks[1](blocks[0](x)), mode="reduce-overhead")
    x = torch.randn(1, 5, model.config.hidden_size, device=device, dtype=model.dtype)
    with torch.no_grad():
        expected = compiled(x).clone()
        for _ in range(4):
            assert torch.equal(compiled(x), expected)
        client.put_weights(LAYER, dataclasses.replace(layer, up=layer.gate))
        with refused("FAILED_PRECONDITION", LAYER):
            compiled(x)
        client.put_weights(LAYER, layer, revision=checkpoint_digest(MODEL))
        torch.testing.assert_close(compiled(x), expected, atol=1e-3, rtol=2e-2)


def test_an_eager_pass_reconnects_a_model_that_is_compiled_whole(serve, client, address, device):
    torch.compiler.reset()
    layer = serve(MODEL)[LAYER]
    model = from_pretrained(MODEL, address).to(device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    expected = logits(compiled)
    client.delete_weights(LAYER)
    with refused("NOT_FOUND", LAYER):
        logits(compiled)
    client.put_weights(LAYER, layer)
    assert torch.equal(logits(model), expected)
    assert torch.equal(logits(compiled), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], scope="session")
def test_a_cuda_graph_holds_the_calls(model):
    experts = model.get_submodule("model.layers.1.mlp.experts")
    x = torch.randn(3, model.config.hidden_size, device="cuda")
    routing = [each.cuda() for each in random_routing(3, 6, 2)]
    with torch.no_grad():
        graph, result = captured(lambda: experts(x, *routing))
        x.normal_()
        graph.replay()
        assert torch.equal(result, experts(x, *routing))
