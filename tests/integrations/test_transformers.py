"""Compares models from `from_pretrained` with stock transformers on dequantised weights."""

import dataclasses
import json
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from fp4serve_client import Credentials, quantize
from fp4serve_server.cli.local import LocalServer
from tests.integrations.models import DATA, NAMES, PROMPT, Draft, error, logits, tiny_granite
from tests.support.fleet import addresses, part_of, servers, shard
from tests.support.layers import LayerOutput, random_layer, random_routing, through_fp4
from tests.support.server import free_address, refused

pytest.importorskip("transformers")

from fp4serve_client.integrations.transformers import checkpoint_digest, from_pretrained

# The server rounds x, the activation and the result to bfloat16, which is 0.2% to 0.4% each.
CLOSE = 0.01
QWEN, DEEPSEEK, TWO_LAYERS = "mo_qwen3_w4a4", "ct_dsv3_w4a4", "mo_qwen3_w4a16_odd"
LAYER, SECOND_LAYER = "model.layers.0.mlp.experts", "model.layers.1.mlp.experts"
LINEAR = "model.layers.0.self_attn.o_proj"


def expert_parameters(model):
    return [name for name in model.state_dict() if ".experts." in name]


def load(folder, address):
    model, info = from_pretrained(folder, address, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values())
    return model


def with_nvfp4_attention():
    draft = Draft.of(QWEN)
    for key in [key for key in draft.tensors if "self_attn" in key and "_proj" in key]:
        w = quantize(draft.tensors[key])
        draft.tensors[key], draft.tensors[f"{key}_scale"] = w.data, w.scales
        draft.tensors[f"{key}_scale_2"] = torch.tensor(w.global_scale)
        draft.tensors[key.replace("weight", "input_scale")] = torch.tensor(0.01)
    return draft


@pytest.mark.parametrize("name", NAMES)
def test_a_producers_checkpoint_gives_the_dense_models_logits(name, serve, address, tmp_path):
    serve(DATA / name)
    model = load(DATA / name, address)
    assert not expert_parameters(model)
    assert {each.dtype for each in model.parameters()} == {torch.float32}
    assert error(logits(model), Draft.of(name).dense_model(tmp_path)) < CLOSE


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("ct_")])
def test_fp4_activations_give_the_producers_logits(name, device):
    """The producer simulates FP4 in bfloat16, which puts a layer up to 6.8% from the rule."""
    theirs, tensors = load_file(DATA / f"{name}.io.safetensors"), Draft.of(name).tensors
    with LocalServer(device, None, "--model", str(DATA / name), "--activations", "fp4") as server:
        model = from_pretrained(DATA / name, server.address).to(device)
        for path, module in model.named_modules():  # It quantised the other linears' inputs too.
            if (gain := tensors.get(f"{path}.input_global_scale")) is not None:
                module.register_forward_pre_hook(
                    lambda _, inputs, gain=gain: through_fp4(*inputs, 1 / gain).bfloat16()
                )
        ours, expected = logits(model, theirs["io.input_ids"]), theirs["io.logits"][0].float()
    assert (model.dtype, model.device.type) == (torch.bfloat16, device)
    # One code that falls the other way costs its token far more. 16-bit activations give 16%.
    assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.068


@pytest.mark.parametrize("by", ["experts", "layers"])
def test_shards_give_the_dense_models_logits_and_a_missing_one_is_named(
    by, device, tmp_path, monkeypatch
):
    folder = DATA / TWO_LAYERS
    with servers(device, folder, shard(0, by=by), shard(1, by=by)) as started:
        ours = logits(load(folder, addresses(started)))
        monkeypatch.setenv("FP4SERVE_WAIT_SECONDS", "0.5")
        with refused("UNAVAILABLE", "no server holds", started[0].address):
            from_pretrained(folder, addresses(started)[:1])
    assert error(ours, Draft.of(TWO_LAYERS).dense_model(tmp_path)) < CLOSE


def test_a_model_generates_on_its_device_as_its_checkpoint_says(serve, address, device, tmp_path):
    draft = Draft.of(QWEN)
    serve(folder := draft.save(tmp_path / "model"))
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    ours = from_pretrained(folder, address).to(device).generate(PROMPT.to(device))
    expected = draft.dense_model(tmp_path / "dense").generate(PROMPT, max_new_tokens=3)
    assert ours.tolist() == expected.tolist()


@pytest.mark.parametrize("name", [QWEN, "mo_llama4_w4a4"])
def test_a_backward_pass_fails_instead_of_leaving_the_experts_out(name, serve, address):
    serve(DATA / name)
    model = load(DATA / name, address)
    for each in (model, torch.compile(model, backend="eager")):
        output = each(PROMPT, labels=PROMPT)
        assert torch.equal(output.logits[0], logits(model))
        with pytest.raises(RuntimeError, match="run on fp4serve, which computes no gradients"):
            output.loss.backward()


def test_16_bit_experts_are_served_with_quantize(serve, address, tmp_path):
    draft = tiny_granite()
    serve(folder := draft.save(tmp_path / "model"), quantize=True)
    model = load(folder, address)
    assert not expert_parameters(model)
    assert error(logits(model), draft.dense_model(tmp_path / "dense")) < CLOSE


def test_16_bit_experts_that_the_server_skipped_stay_local(serve, address, tmp_path):
    draft = Draft.of(TWO_LAYERS).dequantised(only=SECOND_LAYER)
    folder = draft.save(tmp_path / "model")
    assert list(serve(folder)) == [LAYER]
    model = load(folder, address)
    assert {name.rpartition(".")[0] for name in expert_parameters(model)} == {SECOND_LAYER}
    assert error(logits(model), draft.dense_model(tmp_path / "dense")) < CLOSE


def test_a_checkpoint_with_the_same_experts_in_other_files_is_taken(tmp_path):
    """Each of the other linears is spread over two shards, and one of them has been tuned."""
    draft = Draft.of(DEEPSEEK)
    draft.tensors["lm_head.weight"] *= -2
    folder = draft.save(
        tmp_path / "model",
        lambda key: f"{'experts' if '.experts.' in key else 'scale' in key}.safetensors",
    )
    with servers("cpu", DEEPSEEK, ["--activations", "16bit"]) as (server,):
        ours = logits(load(folder, server.address))
        (folder / "experts.safetensors").unlink()
        with pytest.raises(ValueError, match=r"cannot be compared.*experts\.safetensors"):
            from_pretrained(folder, server.address)
    assert error(ours, draft.dense_model(tmp_path / "dense")) < CLOSE


def test_a_model_refuses_another_checkpoint_at_load_and_after_a_restart(device, tmp_path):
    draft, where = Draft.of(TWO_LAYERS), free_address()
    draft.tensors[f"{SECOND_LAYER}.5.up_proj.weight"][-1, -1] ^= 0x80
    tuned = draft.save(tmp_path / "tuned")
    with servers(device, TWO_LAYERS, ["--listen", where]):
        expected = logits(model := load(DATA / TWO_LAYERS, where))
    with servers(device, tuned, ["--listen", where]):
        with refused("FAILED_PRECONDITION", SECOND_LAYER, "from tuned"):
            logits(model)
        names = [
            f"{each.name} (digest {checkpoint_digest(each)})" for each in (tuned, DATA / TWO_LAYERS)
        ]
        said = re.escape("is from {}, but the model is {}".format(*names))
        with pytest.raises(ValueError, match=f"{SECOND_LAYER} .* {said}"):
            from_pretrained(DATA / TWO_LAYERS, where)
    with servers(device, TWO_LAYERS, ["--listen", where]):
        assert torch.equal(logits(model), expected)


def test_an_upload_must_be_labelled_with_the_checkpoint_and_is_pinned(serve, client, address):
    layer, digest = serve(DATA / QWEN)[LAYER], checkpoint_digest(DATA / QWEN)
    expected = logits(model := load(DATA / QWEN, address))
    for revision in (None, checkpoint_digest(DATA / "ct_qwen3_w4a4")):
        client.put_weights(LAYER, dataclasses.replace(layer, up=layer.gate), revision=revision)
        with pytest.raises(ValueError, match=f"was uploaded .*revision='{digest}'"):
            from_pretrained(DATA / QWEN, address)
        with refused("FAILED_PRECONDITION", "requires version"):
            logits(model)
    client.put_weights(LAYER, layer, revision=digest)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize(
    ("name", "served", "options", "said"),
    [
        (QWEN, {}, {"hidden_act": "gelu"}, "swiglu,"),
        (QWEN, {}, {"hidden_act": "relu"}, "swiglu,"),
        (QWEN, {"limit": 1000}, {}, "swiglu, limit 1000,"),
        (QWEN, {"activation": "geglu_tanh"}, {"hidden_act": "gelu"}, "geglu_tanh,"),
        (QWEN, {"activation": "geglu"}, {"hidden_act": "gelu_new"}, "geglu,"),
        (QWEN, {"activation": "relu2", "gate": None}, {}, "relu2,"),
        ("mo_gptoss_w4a4", {"alpha": 1.7}, {}, "swiglu_oai, limit 7, alpha 1.7,"),
        ("mo_llama4_w4a4", {}, {"hidden_act": "gelu"}, "swiglu,"),
        ("mo_nemotronh_w4a4", {}, {"mlp_hidden_act": "relu"}, "relu2,"),
        (QWEN, {"activation": "geglu"}, {"hidden_act": "gelu"}, None),
        (QWEN, {"activation": "geglu_tanh"}, {"hidden_act": "gelu_new"}, None),
    ],
)
def test_the_activation_must_be_the_modules(name, served, options, said, serve, client, address):
    for key, layer in serve(DATA / name).items():
        changed = dataclasses.replace(layer, **served)
        client.put_weights(key, changed, revision=checkpoint_digest(DATA / name))
    if said is None:
        assert not expert_parameters(from_pretrained(DATA / name, address, **options))
        return
    with pytest.raises(ValueError, match=f"computes {said} but .* another activation function"):
        from_pretrained(DATA / name, address, **options)


def test_modelopt_attention_is_dequantised_and_cache_scales_ignored(serve, address, tmp_path):
    draft = with_nvfp4_attention()
    dense = draft.dense_model(tmp_path / "dense")
    for key in ("k_proj.k_scale", "v_proj.v_scale", "k_scale"):
        draft.tensors[f"model.layers.0.self_attn.{key}"] = torch.tensor(1.0)
    serve(folder := draft.save(tmp_path / "model"))
    model = load(folder, address)
    torch.testing.assert_close(
        model.get_submodule(LINEAR).weight, dense.get_submodule(LINEAR).weight
    )
    assert error(logits(model), dense) < CLOSE


def test_the_text_model_of_a_multimodal_checkpoint_loads(serve, address, tmp_path):
    text = Draft.of("mo_llama4_w4a4")
    config = {"model_type": "llama4", "quantization_config": text.config.pop("quantization_config")}
    tensors = {f"language_model.{key}": tensor for key, tensor in text.tensors.items()}
    serve(folder := Draft(config | {"text_config": text.config}, tensors).save(tmp_path / "model"))
    assert error(logits(load(folder, address)), text.dense_model(tmp_path / "dense")) < CLOSE


def test_draft_experts_with_the_same_number_are_not_taken_for_a_layer(serve, address, tmp_path):
    draft = Draft.of("mo_nemotronh_w4a4")
    dense = draft.dense_model(tmp_path / "dense")
    draft.tensors["mtp.layers.1.mixer.experts.0.up_proj.weight"] = torch.zeros(80, 128)
    serve(folder := draft.save(tmp_path / "model"))
    assert error(logits(load(folder, address)), dense) < CLOSE


@pytest.mark.parametrize("name", [QWEN, "mo_llama4_w4a4"])
def test_other_models_are_unaffected(name, serve, address, tmp_path):
    before = Draft.of(name).dense_model(tmp_path / "before")
    expected, ignored = logits(before), type(before)._keys_to_ignore_on_load_unexpected
    ignored = ignored and set(ignored)
    serve(DATA / name)
    load(DATA / name, address)
    assert torch.equal(logits(before), expected)
    assert torch.equal(logits(Draft.of(name).dense_model(tmp_path / "after")), expected)
    assert type(before)._keys_to_ignore_on_load_unexpected == ignored


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_long_prefill_with_padding_is_sent_in_slices(dtype, serve, client, address):
    layer = serve(DATA / QWEN)[LAYER]
    experts = from_pretrained(DATA / QWEN, address).get_submodule(LAYER)
    x, (ids, weights) = torch.randn(4500, 256).bfloat16().to(dtype), random_routing(4500, 4, 2)
    with refused("RESOURCE_EXHAUSTED"):
        client.moe(LAYER, x.half(), ids, weights)
    padding = torch.rand(ids.shape) < 0.2
    with torch.autocast("cpu", torch.bfloat16):
        out = experts(x, ids.masked_fill(padding, 4), weights)
    assert out.dtype == dtype
    sent = x.bfloat16() if dtype == torch.float32 else x
    LayerOutput(layer, sent, ids.masked_fill(padding, -1), weights, "16bit").check(out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: part_of(layer, 0, 3), "has experts 0 to 2, but the model needs 0 to 5"),
        (lambda layer: dataclasses.replace(layer, first_expert=6), "has experts 6 to 11"),
        (lambda layer: random_layer(7, 160, 80), r"\(7, 80, 160\), but the model needs \(6, 80"),
        (lambda layer: random_layer(6, 160, 96), r"\(6, 96, 160\)"),
        (lambda layer: random_layer(6, 80, 160), r"\(6, 160, 80\)"),
        (lambda layer: dataclasses.replace(layer, router_weight_on_input=True), "on_input=True"),
        (lambda layer: layer.up, "is a weight set"),
    ],
)
def test_a_layer_that_is_not_the_models_is_refused(change, message, serve, client, address):
    client.put_weights(SECOND_LAYER, change(serve(DATA / TWO_LAYERS)[SECOND_LAYER]))
    with pytest.raises(ValueError, match=f"{SECOND_LAYER} on the server .*{message}"):
        from_pretrained(DATA / TWO_LAYERS, address)


def test_a_layer_that_the_server_lacks_is_refused(serve, client, address):
    with pytest.raises(ValueError, match=r"holds no layer of this checkpoint.*--quantize"):
        from_pretrained(DATA / TWO_LAYERS, address)
    serve(DATA / TWO_LAYERS)
    client.delete_weights(SECOND_LAYER)
    with pytest.raises(ValueError, match=f"does not hold {SECOND_LAYER}"):
        from_pretrained(DATA / TWO_LAYERS, address)


FP8 = torch.ones(256, 128).to(torch.float8_e4m3fn)
NO_SCALES = {"weight_scale": None, "weight_scale_2": None}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": FP8, "weight_scale_2": None}, " has weight, weight_scale:"),
        ({"weight": FP8, **NO_SCALES, "weight_scale_inv": torch.ones(2, 1)}, ".*weight_scale_inv"),
        ({"weight": FP8, **NO_SCALES}, ".weight is torch.float8_e4m3fn"),
        ({"weight": None, **NO_SCALES, "qweight": torch.ones(16, 256).int()}, " has qweight"),
        ({"pre_quant_scale": torch.ones(128)}, " has pre_quant_scale"),
        ({"weight_scale": FP8[:, :4]}, ".*block size 16"),
        ({"weight_scale": FP8[:, :8].view(torch.uint8)}, ".*with torch.uint8 scales"),
        ({"weight_scale": (FP8[:, :8].float() * torch.nan).to(FP8.dtype)}, ".weight_scale.* nan"),
        ({"weight_scale_2": torch.tensor(torch.inf)}, ".weight_scale_2 is inf"),
        ({"weight": None, **NO_SCALES}, ".weight$"),
    ],
)
def test_a_linear_that_we_cannot_dequantise_is_refused(changes, message, serve, address, tmp_path):
    serve(DATA / QWEN)
    draft = with_nvfp4_attention()
    tensors = draft.tensors | {f"{LINEAR}.{part}": value for part, value in changes.items()}
    draft.tensors = {key: value for key, value in tensors.items() if value is not None}
    with pytest.raises(ValueError, match=LINEAR + message):
        from_pretrained(draft.save(tmp_path), address)


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "rotations"),
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
    ],
)
def test_a_scheme_that_changes_the_weights_is_refused(scheme, message, address, tmp_path):
    draft = Draft.of(QWEN)
    draft.config["quantization_config"] |= scheme
    with pytest.raises(ValueError, match=message):
        from_pretrained(draft.save(tmp_path), address)


def test_a_folders_only_file_may_have_any_name_but_is_not_the_path(serve, address, tmp_path):
    serve(folder := Draft.of(QWEN).save(tmp_path))
    expected = logits(load(folder, address))
    file = (folder / "model.safetensors").rename(folder / "weights.safetensors")
    assert torch.equal(logits(load(folder, address)), expected)
    with pytest.raises(ValueError, match="is a file: give the checkpoint's folder"):
        from_pretrained(file, address)


def test_an_adapter_is_not_left_out(address, tmp_path):
    (Draft.of(QWEN).save(tmp_path) / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="has an adapter"):
        from_pretrained(tmp_path, address)


def test_transformers_own_parallelism_is_refused(address):
    with pytest.raises(ValueError, match="tp_plan does not work"):
        from_pretrained(DATA / QWEN, address, tp_plan="auto")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_an_idle_plugin_imports_nothing_that_could_fail(engine, monkeypatch):
    """An engine would only log the failure, and would then start without us."""
    monkeypatch.delenv("FP4SERVE_ADDRESS", raising=False)
    program = (
        f"import sys, fp4serve_client.integrations.{engine} as plugin; plugin.register();"
        "assert not {'grpc', 'torch'} & set(sys.modules);"
        "from fp4serve_client import Client;"
        "assert not {'transformers', 'vllm', 'sglang'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_credentials_come_from_an_argument_or_the_environment(monkeypatch, tmp_path):
    (tokens := tmp_path / "tokens").write_text("0123456789abcdef")
    flags = ("--model", str(DATA / QWEN), "--compute-tokens", str(tokens))
    with LocalServer("cpu", None, *flags) as server:
        with refused("UNAUTHENTICATED"):
            from_pretrained(DATA / QWEN, server.address)
        told = from_pretrained(
            DATA / QWEN, server.address, credentials=Credentials(token_file=tokens)
        )
        monkeypatch.setenv("FP4SERVE_CLIENT_TOKEN_FILE", str(tokens))
        assert torch.equal(logits(told), logits(from_pretrained(DATA / QWEN, server.address)))
