"""With the address "local", an engine runs the experts itself, and shares them between ranks."""

import pytest
import torch

from fp4serve_client.integrations._checks import Module, activation_function
from fp4serve_client.integrations._experts import Share
from fp4serve_client.integrations._open import identify, open_model
from tests.integrations.models import DATA, NAMES, Draft, error, logits, tiny_granite
from tests.support.bound import relays
from tests.support.checkpoints import expected_layers
from tests.support.layers import LayerOutput, random_routing

pytest.importorskip("transformers")

from fp4serve_client.integrations.transformers import from_pretrained

CLOSE = 0.01  # x, the activation and the result are each rounded to bfloat16.
MODEL, LAYER = "mo_qwen3_w4a16_odd", "model.layers.1.mlp.experts"
MODULE = Module(LAYER, (6, 80, 160), False, activation_function("swiglu", None, None))


def opened(address, folder=DATA / MODEL):
    return open_model(address, identify(folder, folder.glob("*.safetensors"), False), 64)


@pytest.mark.parametrize("name", NAMES)
def test_a_producers_checkpoint_gives_the_dense_models_logits(name, device, tmp_path):
    before = relays()
    model = from_pretrained(DATA / name, "local", dtype=torch.float32).to(device)
    assert not [key for key in model.state_dict() if ".experts." in key]
    assert relays() <= before
    assert error(logits(model), Draft.of(name).dense_model(tmp_path)) < CLOSE


def test_16_bit_experts_stay_in_the_engine(tmp_path):
    draft = Draft.of(MODEL).dequantised(only=LAYER)
    model = from_pretrained(draft.save(tmp_path / "model"), "local", dtype=torch.float32)
    assert {key.rpartition(".")[0] for key in model.state_dict() if ".experts." in key} == {LAYER}
    assert error(logits(model), draft.dense_model(tmp_path / "dense")) < CLOSE


@pytest.mark.parametrize("where", ["local", "served"])
def test_the_ranks_results_add_up_and_padding_adds_nothing(where, serve, address, device):
    serve(DATA / MODEL)
    model = opened("local" if where == "local" else address)
    x, (ids, weights) = torch.randn(100, 160).bfloat16(), random_routing(100, 6, 1)
    is_padding = torch.rand(100) < 0.3
    expected = LayerOutput(
        expected_layers(MODEL)[LAYER], x, ids.masked_fill(is_padding[:, None], -1), weights
    )
    x, weights = (each.masked_fill(is_padding[:, None], torch.nan) for each in (x, weights))
    ids = ids.masked_fill(is_padding[:, None], 1 << 20)
    results = []
    for rank in range(4):
        experts = model.bind(MODULE, model.find(LAYER), Share(rank, 4))
        experts.place(torch.device(device))
        results.append(
            experts(*(each.to(device).clone() for each in (x, ids, weights, is_padding)))
        )
    expected.check(sum(results))
    assert [bool(each.any()) for each in results] == [True, *[where == "local"] * 3]


def test_an_engine_may_pad_the_intermediate_size_only_if_it_says_so():
    model, padded = opened("local"), MODULE._replace(shape=(6, 128, 160))
    assert model.bind(padded._replace(is_padded=True), LAYER).name == LAYER
    for module in (padded, MODULE._replace(shape=(6, 64, 160), is_padded=True)):
        with pytest.raises(ValueError, match=r"has \(E, I, H\) = \(6, 80, 160\)"):
            model.bind(module, LAYER)


def test_another_activation_is_refused():
    with pytest.raises(ValueError, match=r"computes swiglu, but .* another activation function"):
        from_pretrained(DATA / MODEL, "local", hidden_act="gelu")


def test_a_checkpoint_that_a_server_would_refuse_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no routed experts are NVFP4"):
        from_pretrained(tiny_granite().save(tmp_path / "plain"), "local")
    draft, key = Draft.of(MODEL), f"{LAYER}.2.up_proj.weight_scale_2"
    draft.tensors[key] = torch.tensor(torch.nan)
    with pytest.raises(ValueError, match=f"{key} is nan"):
        from_pretrained(draft.save(tmp_path / "broken"), "local")


def test_an_engines_default_device_and_dtype_change_nothing(device):
    call = [each.to(device) for each in (torch.randn(9, 160).bfloat16(), *random_routing(9, 6, 2))]

    def result():
        experts = opened("local").bind(MODULE, LAYER)
        experts.place(torch.device(device))
        return experts(*call)

    expected = result()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device(device):
            assert torch.equal(result(), expected)
    finally:
        torch.set_default_dtype(torch.float32)
