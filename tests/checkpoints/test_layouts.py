"""The names, files and mixtures that checkpoints come in, and the parts that can be taken."""

import json

import pytest
import torch

from fp4serve_proto.checkpoints.reader.loader import read_layer
from tests.support.checkpoints import (
    DATA,
    FIRST,
    INDEX,
    PRODUCED,
    ROLES,
    SECOND,
    Checkpoint,
    by_layer,
    dense,
    exact_weights,
    load,
    per_expert,
    plan_of,
    refusal,
    run,
    same_weights,
    tokens_for,
)
from tests.support.layers import random_layer, random_routing

ODD = "mo_qwen3_w4a16_odd"


def tensors_of(prefix, layer):
    return per_expert(prefix, **{role: getattr(layer, role) for role in ROLES})


def unquantised(prefix, dtype=torch.bfloat16, experts=6, hidden=160):
    shapes = {"gate": (32, hidden), "up": (32, hidden), "down": (hidden, 32)}
    return {
        f"{prefix}.{expert}.{role}_proj.weight": exact_weights(*shape).to(dtype)
        for expert in range(experts)
        for role, shape in shapes.items()
    }


@pytest.mark.parametrize("name", ["mo_qwen3_w4a4", "ct_qwen3_w4a4"])
@pytest.mark.parametrize(
    "prefix",
    [
        "model.language_model.layers.0.mlp.experts",
        "language_model.model.layers.0.block_sparse_moe.experts",
        "layers.0.ffn.experts",
        "model.language_model.layers.0.experts",
    ],
)
def test_other_prefixes_and_projection_names(tmp_path, name, prefix):
    checkpoint = Checkpoint.copy_of(name)
    for old, new in {FIRST: prefix, "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}.items():
        checkpoint.rename(old, new)
    checkpoint.tensors[f"{prefix}.e_score_correction_bias"] = torch.zeros(4)
    checkpoint.config = {"model_type": "internvl", "text_config": checkpoint.config}
    assert same_weights(load(checkpoint.save(tmp_path))[prefix], load(DATA / name)[FIRST])


@pytest.mark.parametrize("witness", ["router", "block_configs"])
def test_sizes_differ_by_layer_and_numbers_sort_as_numbers(tmp_path, witness):
    made = {2: random_layer(12, 32, 16), 10: random_layer(3, 32, 48)}
    checkpoint = Checkpoint({}, {"model_type": "qwen3_moe", "num_experts": 12, "hidden_size": 32})
    for number, layer in made.items():
        checkpoint.tensors |= tensors_of(f"model.layers.{number}.mlp.experts", layer)
    if witness == "router":
        checkpoint.tensors["model.layers.10.mlp.gate.weight"] = torch.zeros(3, 32)
    else:
        checkpoint.config["block_configs"] = [{}] * 10 + [{"n_routed_experts": 3}]
    loaded = load(checkpoint.save(tmp_path))
    assert list(loaded) == [f"model.layers.{number}.mlp.experts" for number in made]
    assert all(map(same_weights, loaded.values(), made.values()))


def test_compressed_tensors_biases(tmp_path):
    checkpoint = Checkpoint.copy_of("ct_qwen3_w4a4")
    checkpoint.config["model_type"] = "gpt_oss"
    biases = {role: torch.randn(4, 256).bfloat16() for role in ROLES}
    for role, bias in biases.items():
        checkpoint.tensors |= {f"{FIRST}.{e}.{role}_proj.bias": bias[e] for e in range(4)}
    layer = load(checkpoint.save(tmp_path))[FIRST]
    assert same_weights(layer, load(DATA / "ct_qwen3_w4a4")[FIRST])
    assert all(torch.equal(getattr(layer, f"{r}_bias"), biases[r].float()) for r in ROLES)


def test_fused_scales_may_be_one_for_each_expert(tmp_path):
    checkpoint = Checkpoint.copy_of("mo_llama4_w4a4")
    (prefix,), scales = PRODUCED["mo_llama4_w4a4"][0], torch.tensor([1.0, 2, 3, 4])
    for kind in ("weight_scale_2", "input_scale"):
        checkpoint.tensors[f"{prefix}.down_proj_{kind}"] = scales
    layer = load(checkpoint.save(tmp_path), experts=range(1, 3))[prefix]
    assert layer.down.global_scale.tolist() == layer.down_input_scale.tolist() == [2, 3]


def test_a_layer_may_be_spread_over_shards(tmp_path):
    Checkpoint.copy_of(ODD).save(tmp_path, lambda name: f"part{len(name) % 4}.safetensors")
    for path in (tmp_path, tmp_path / "part1.safetensors", DATA / ODD / "model.safetensors"):
        loaded = load(path)
        assert all(same_weights(loaded[name], layer) for name, layer in load(DATA / ODD).items())


def test_only_the_shards_of_the_chosen_layers_are_needed(tmp_path):
    Checkpoint.copy_of(ODD).save(tmp_path, by_layer)
    for other in (FIRST, "lm_head"):
        (tmp_path / by_layer(other)).unlink()
    assert list(load(tmp_path, layers=[range(1, 30)])) == [SECOND]
    assert plan_of(tmp_path, layers=[range(1, 30)]).skipped == {FIRST: "not in --layers"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(tmp_path, encoding):
    Checkpoint.copy_of("mo_gptoss_w4a4").save(tmp_path, by_layer)
    for file in ("config.json", "hf_quant_config.json", INDEX):
        text = json.dumps(json.loads((tmp_path / file).read_text()), indent=2)
        (tmp_path / file).write_text(text, encoding, newline="\r\n")
    assert load(tmp_path)[SECOND].activation == "swiglu_oai"


@pytest.mark.parametrize("name", PRODUCED)
def test_a_part_of_the_experts_keeps_its_ids(name):
    parts = load(DATA / name, experts=range(1, 3))
    for prefix, whole in load(DATA / name).items():
        inputs = tokens_for(whole, 16), *random_routing(16, 2, 2, first=1)
        assert parts[prefix].up.shape[0] == 2
        assert torch.equal(run(parts[prefix], *inputs), run(whole, *inputs))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"layers": [range(1), range(2, 9)]}, "--layers matches no layer"),
        ({"experts": range(4, 9)}, f"--experts runs to 8, but {SECOND} has experts 0-7"),
    ],
)
def test_a_selection_must_be_there(options, said):
    assert said in refusal(DATA / "ct_dsv3_w4a4", **options)


@pytest.mark.parametrize("quantize", [False, True])
def test_shared_and_draft_experts_are_left_to_the_client(tmp_path, quantize):
    nemotron = plan_of(DATA / "mo_nemotronh_w4a4", quantize=quantize)
    assert "left to the client" in nemotron.skipped["backbone.layers.1.mixer.shared_experts"]

    checkpoint = Checkpoint.copy_of(ODD)
    drafts = ["mtp.layers.0.mlp.experts", "model.layers.2.mlp.experts"]
    checkpoint.tensors |= unquantised(drafts[0]) | unquantised(drafts[1])
    plan = plan_of(checkpoint.save(tmp_path), quantize=quantize)
    assert [layer.name for layer in plan.layers] == [FIRST, SECOND]
    assert all("left to the client" in plan.skipped[name] for name in drafts)


def test_each_layer_of_a_mixed_checkpoint_is_judged_by_its_tensors(tmp_path):
    checkpoint = Checkpoint.copy_of(ODD)
    bf16, fp8, block_fp8 = (f"model.layers.{number}.mlp.experts" for number in (2, 3, 4))
    checkpoint.tensors |= unquantised(bf16)
    for prefix, scale in {fp8: "_scale", block_fp8: "_scale_inv"}.items():
        weights = unquantised(prefix, torch.float8_e4m3fn)
        checkpoint.tensors |= weights | {name + scale: torch.ones(1, 1) for name in weights}
    table = {FIRST: {"quant_algo": "W4A16_NVFP4", "group_size": 16}, fp8: {"quant_algo": "FP8"}}
    checkpoint.relabel(quant_algo="MIXED_PRECISION", quantized_layers=table)
    checkpoint.config |= {"num_hidden_layers": 5, "quantization_config": {"quant_method": "fp8"}}

    plan = plan_of(checkpoint.save(tmp_path))
    assert [layer.name for layer in plan.layers] == [FIRST, SECOND]
    assert ["weight-only" in layer.activations_reason for layer in plan.layers] == [True, False]
    assert "--quantize" in plan.skipped[bf16]
    assert plan.skipped[fp8] == plan.skipped[block_fp8] == "FP8, not NVFP4"
    assert list(load(tmp_path, quantize=True)) == [FIRST, SECOND, bf16]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("layout", ["separate", "fused", "transposed", "interleaved", "granite"])
@pytest.mark.parametrize("inner", [16, 32])  # N equals K for gate and up, then for down.
def test_quantising_at_load(tmp_path, device, layout, inner, dtype):
    sizes = 2.0 ** torch.arange(9).view(3, 3, 1, 1)  # Each matrix needs its own global scale.
    gate, up = exact_weights(2, 3, inner, 32) * sizes[:2]
    down = exact_weights(3, 32, inner) * sizes[2]
    fused = torch.stack([gate, up], 2 if layout == "interleaved" else 1).flatten(1, 2)
    right = dict(zip(ROLES, (gate, up, down), strict=True))
    tensors = {"experts.gate_up_proj": fused.mT, "experts.down_proj": down.mT}
    model_type = "llama4"
    if layout == "separate":
        tensors = {f"experts.{e}.{r}_proj.weight": right[r][e] for r in ROLES for e in range(3)}
    elif layout == "fused":
        tensors = {name: tensor.mT for name, tensor in tensors.items()}
    elif layout == "interleaved":
        tensors |= {f"{name}_bias": tensor[:, 0] for name, tensor in tensors.items()}
        model_type = "gpt_oss"
    elif layout == "granite":
        tensors = {"input_linear.weight": fused, "output_linear.weight": down}
    parent = "model.layers.0.block_sparse_moe"
    tensors = {f"{parent}.{name}": tensor.to(dtype) for name, tensor in tensors.items()}
    Checkpoint(tensors, {"model_type": model_type}).save(tmp_path)

    (plan,) = plan_of(tmp_path, quantize=True, experts=range(1, 3)).layers
    assert (plan.name, plan.activations) == (f"{parent}.experts", "16bit")
    layer = read_layer(plan, torch.device(device))
    for role, size in zip(ROLES, sizes, strict=True):
        w = getattr(layer, role)
        assert w.device.type == "cpu"
        assert torch.equal(dense(w), right[role][1:].double())
        assert torch.equal(w.global_scale, size.flatten()[1:] / 8192)


def test_what_quantising_refuses(tmp_path):
    checkpoint = Checkpoint(unquantised(FIRST))
    said = refusal(checkpoint.save(tmp_path))
    assert "nothing to serve" in said
    assert "--quantize" in said
    assert "--activations fp4 cannot" in refusal(tmp_path, quantize=True, activations="fp4")

    for value in (torch.nan, torch.inf, -torch.inf):
        checkpoint.tensors[name := f"{FIRST}.4.up_proj.weight"][3, 17] = value
        assert f"{name}[3, 17] is {value}" in refusal(checkpoint.save(tmp_path), quantize=True)

    Checkpoint(unquantised(FIRST, hidden=40)).save(tmp_path)
    assert "H = 40, and NVFP4 needs multiples of 16" in refusal(tmp_path, quantize=True)
