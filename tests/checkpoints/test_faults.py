"""Damaged and unsupported checkpoints are refused, by the names that they have on disk."""

import json
import os

import pytest
import torch

from fp4serve_proto.checkpoints.reader.errors import CheckpointError
from fp4serve_proto.checkpoints.reader.loader import read_layer
from tests.support.checkpoints import (
    FIRST,
    INDEX,
    SECOND,
    Checkpoint,
    by_layer,
    load,
    plan_of,
    refusal,
)

MO, CT, FUSED, ODD = "mo_qwen3_w4a4", "ct_qwen3_w4a4", "mo_gptoss_w4a4", "mo_qwen3_w4a16_odd"
SHARD = by_layer(SECOND)


def with_byte(value):
    def change(scales):
        scales.view(torch.uint8)[..., 2, 1] = value
        return scales

    return change


def filled(value):
    return lambda tensor: tensor.fill_(value)


@pytest.mark.parametrize(
    ("model", "tail", "change", "said"),
    [
        (MO, "0.up_proj.weight", lambda t: t[:-16], " has shape [240, 128], but"),
        (MO, "3.down_proj.weight", torch.flatten, " has shape [32768], not a matrix"),
        (MO, "1.up_proj.weight", torch.Tensor.bfloat16, " has dtype BF16, not U8"),
        (MO, "1.up_proj.weight_scale", torch.Tensor.float, " has dtype F32, not F8_E4M3"),
        (MO, "1.up_proj.weight_scale", torch.t, " has shape [16, 256]"),
        (MO, "1.up_proj.weight_scale", lambda t: t[:, ::2], " has block size 32"),
        (CT, "1.up_proj.weight_scale", lambda t: t[:, ::2].view(torch.uint8), " is MXFP4"),
        (MO, "2.gate_proj.weight_scale", with_byte(0x7F), "[2, 1] is nan"),
        (CT, "2.down_proj.weight_scale", with_byte(0xB8), "[2, 1] is -1.0"),
        (MO, "2.up_proj.weight_scale_2", filled(torch.nan), " is nan"),
        (MO, "2.up_proj.weight_scale_2", filled(torch.inf), " is inf"),
        (MO, "2.up_proj.weight_scale_2", filled(-2), " is -2.0"),
        (MO, "2.up_proj.weight_scale_2", lambda t: t.expand(2), " has shape [2]"),
        (CT, "2.up_proj.weight_global_scale", filled(0), " is 0.0"),
        (CT, "2.up_proj.weight_global_scale", filled(1e-42), " is 1.0005"),
        (CT, "2.up_proj.weight_global_scale", filled(torch.inf), " is inf"),
        (CT, "2.up_proj.input_global_scale", torch.Tensor.long, " has dtype I64"),
        (FUSED, "down_proj_weight_scale", lambda t: t.mT, " has shape [4, 160, 6]"),
        (FUSED, "down_proj_weight_scale", lambda t: t[:, ::2], " has block size 32"),
        (FUSED, "gate_up_proj_weight_scale", with_byte(0x7F), "[3][2, 1] is nan"),
        (FUSED, "down_proj", lambda t: t[:3], " has shape [3, 48, 160]"),
        (FUSED, "gate_up_proj", lambda t: t[:3], " has shape [3, 80, 192]"),
        (FUSED, "gate_up_proj", lambda t: t[..., :-2], " has shape [4, 80, 190]"),
        (FUSED, "down_proj_bias", filled(torch.inf), "[0][0] is inf"),
        (FUSED, "down_proj_bias", lambda t: t[0], " has shape [160]"),
    ],
)
def test_a_wrong_tensor(tmp_path, model, tail, change, said):
    checkpoint, name = Checkpoint.copy_of(model), f"{FIRST}.{tail}"
    checkpoint.tensors[name] = change(checkpoint.tensors[name])
    faults = refusal(checkpoint.save(tmp_path))
    assert name + said in faults
    assert all(fault.startswith(name) for fault in faults.splitlines())


@pytest.mark.parametrize(
    ("model", "dropped", "said"),
    [
        (MO, ["2.up_proj.weight_scale_2"], f"{FIRST}.2.up_proj.weight_scale_2 is missing"),
        (MO, ["weight_scale_2"], f"{FIRST}.0.gate_proj.weight_scale_2 is missing"),
        (MO, ["gate_proj"], f"{FIRST}.0.gate_proj.weight is missing"),
        (MO, ["_scale"], f"{FIRST} has packed weights, but all their scales are missing"),
        (CT, ["0.down_proj.weight_packed"], f"{FIRST}.0.down_proj.weight_packed is missing"),
        (CT, ["weight_packed", "weight_scale"], "all of them are missing"),
        (CT, ["experts.1."], f"{FIRST}.1 is missing"),
        (CT, ["experts.3."], f"{FIRST}.3 is missing"),
        (CT, ["experts.3.", "mlp.gate."], f"{FIRST}.3 is missing"),
        (CT, ["experts."], "no routed experts"),
        (FUSED, ["_bias"], f"{SECOND}.down_proj_bias is missing"),
    ],
)
def test_missing_tensors(tmp_path, model, dropped, said):
    checkpoint = Checkpoint.copy_of(model)
    for fragment in dropped:
        checkpoint.drop(fragment)
    assert said in refusal(checkpoint.save(tmp_path))


@pytest.mark.parametrize(
    ("model", "tail", "said"),
    [
        (MO, "1.up_proj.pre_quant_scale", "belongs to AWQ"),
        (MO, "1.up_proj.svdquant_lora_a", "belongs to SVD"),
        (CT, "1.down_proj.R4_input_transform.weight", "belongs to rotations"),
        (CT, "1.down_proj.weight_zero_point", "belongs to integer quantisation"),
        (MO, "1.norm.weight", "is an unknown tensor"),
        (MO, "01.up_proj.weight", "is an unknown tensor"),
        (MO, "{}.up_proj.weight", "is an unknown tensor"),
        (MO, "1.w1.weight", "is an unknown tensor"),
        (FUSED, "per_expert_gain", "is an unknown tensor"),
        (FUSED, "", "is an unknown tensor"),
    ],
)
def test_a_tensor_that_would_be_ignored(tmp_path, model, tail, said):
    checkpoint = Checkpoint.copy_of(model)
    checkpoint.tensors[f"{FIRST}.{tail}"] = torch.ones(256)
    assert f"{FIRST}.{tail} {said}" in refusal(checkpoint.save(tmp_path))


@pytest.mark.parametrize(
    "name",
    [
        "model.spinquant_R1",
        "model.layers.0.mlp.hadamard_matrix",
        "model.layers.0.mlp.pre_quant_scale",
        "model.layers.0.mlp.experts_input_transform.weight",
    ],
)
def test_a_transform_outside_the_experts(tmp_path, name):
    checkpoint = Checkpoint.copy_of(MO)
    checkpoint.tensors["model.layers.0.self_attn.o_proj.pre_quant_scale"] = torch.ones(256)
    assert load(checkpoint.save(tmp_path))
    checkpoint.tensors[name] = torch.ones(256)
    assert f"{name} looks like a rotation or a scaling" in refusal(checkpoint.save(tmp_path))


def test_a_bias_that_only_one_expert_has(tmp_path):
    checkpoint = Checkpoint.copy_of(CT)
    checkpoint.tensors[f"{FIRST}.1.up_proj.bias"] = torch.ones(256)
    assert f"{FIRST}.0.up_proj.bias is missing" in refusal(checkpoint.save(tmp_path))


@pytest.mark.parametrize("quantize", [False, True])
def test_stock_gpt_oss_is_mxfp4(tmp_path, quantize):
    checkpoint = Checkpoint.copy_of(FUSED)
    checkpoint.drop("_scale")
    for name in [name for name in checkpoint.tensors if name.endswith("_proj")]:
        checkpoint.tensors[f"{name}_blocks"] = checkpoint.tensors.pop(name)
    assert "_proj_blocks belongs to MXFP4" in refusal(checkpoint.save(tmp_path), quantize=quantize)


@pytest.mark.parametrize(
    ("model", "path", "value", "said"),
    [
        (MO, "quant_algo", "NVFP4_AWQ", "quantization_config.quant_algo = 'NVFP4_AWQ'"),
        (MO, "quant_algo", "NVFP4_SVD", "NVFP4_SVD"),
        (MO, "quant_algo", "W4A8_NVFP4_FP8", "W4A8"),
        (MO, "group_size", 32, "quantization_config.group_size = 32"),
        (MO, "group_size", "16", "group_size = '16'"),
        (MO, "config_groups/group_0/input_activations/num_bits", 8, "num_bits = 8"),
        (MO, "quantized_layers", {f"{FIRST}.3.up_proj": {"quant_algo": "NVFP4_AWQ"}}, "AWQ"),
        (MO, "quantized_layers", ["all"], "quantized_layers must be a JSON object"),
        (CT, "transform_config", {"config_groups": {"u": {"type": "hadamard"}}}, "rotations"),
        (CT, "format", "mxfp4-pack-quantized", "mxfp4"),
        (CT, "config_groups/group_0/weights/group_size", 32, "weights.group_size = 32"),
        (CT, "config_groups/group_0/weights/type", "int", "weights.type = 'int'"),
        (CT, "config_groups/group_0/weights/symmetric", False, "weights.symmetric = False"),
        (CT, "config_groups/group_0/weights/strategy", "block", "weights.strategy = 'block'"),
        (CT, "config_groups/group_0/weights/scale_dtype", "torch.uint8", "weights.scale_dtype"),
        (CT, "config_groups/group_0/weights/block_structure", [8, 8], "weights.block_structure"),
        (CT, "config_groups/group_0/output_activations", {"num_bits": 8}, "output_activations"),
        (CT, "config_groups/group_0/input_activations/num_bits", 8, "activations.num_bits = 8"),
        (CT, "config_groups/group_0/targets", ["re:(.*"], "has a target '(.*'"),
        (CT, "config_groups/group_0/targets", ["re:a{99999999999999999999}"], "is no pattern"),
    ],
)
def test_a_recipe_that_is_not_plain_nvfp4(tmp_path, model, path, value, said):
    checkpoint = Checkpoint.copy_of(model)
    section, (*parents, key) = checkpoint.config["quantization_config"], path.split("/")
    for parent in parents:
        section = section[parent]
    section[key] = value
    assert said in refusal(checkpoint.save(tmp_path))


def test_a_recipe_under_its_older_key(tmp_path):
    checkpoint = Checkpoint.copy_of(CT)
    recipe = checkpoint.config["compression_config"] = checkpoint.config.pop("quantization_config")
    recipe["transform_config"] = {"config_groups": {"u": {"type": "hadamard"}}}
    assert "rotations" in refusal(checkpoint.save(tmp_path))


def test_a_group_for_other_modules_does_not_hide_the_experts_own(tmp_path):
    checkpoint = Checkpoint.copy_of(CT)
    groups = checkpoint.config["quantization_config"]["config_groups"]
    groups["group_0"]["input_activations"]["num_bits"] = 8
    groups["dense"] = {"targets": ["re:.*mlp$"], "weights": {"num_bits": 8}}
    assert "group_0.input_activations.num_bits = 8" in refusal(checkpoint.save(tmp_path))


def test_a_group_counts_though_its_targets_are_not_the_names_on_disk(tmp_path):
    checkpoint = Checkpoint.copy_of(CT)
    group = checkpoint.config["quantization_config"]["config_groups"]["group_0"]
    group["targets"] = ["Qwen3MoeExperts"]
    assert load(checkpoint.save(tmp_path))
    group["input_activations"]["num_bits"] = 8
    assert "group_0.input_activations.num_bits = 8" in refusal(checkpoint.save(tmp_path))


def test_a_layer_that_has_lost_all_of_its_experts(tmp_path):
    checkpoint = Checkpoint.copy_of(ODD)
    checkpoint.drop(SECOND)
    assert "model.layers.1.mlp.gate.weight is a router" in refusal(checkpoint.save(tmp_path))
    plan = plan_of(tmp_path, layers=[range(1), range(7, 9)])
    assert plan.warnings == ["--layers has 7-8, where there are no routed experts"]


def test_a_global_scale_of_zero_is_only_for_weights_of_zero(tmp_path):
    checkpoint = Checkpoint.copy_of(MO)
    checkpoint.tensors[f"{FIRST}.1.up_proj.weight_scale_2"].zero_()
    assert f"{FIRST}.1.up_proj.weight_scale_2 is 0" in refusal(checkpoint.save(tmp_path))
    checkpoint.tensors[f"{FIRST}.1.up_proj.weight"].fill_(0x80)
    assert not load(checkpoint.save(tmp_path))[FIRST].up[1].dequantize().any()


@pytest.mark.parametrize("limit", [True, 10**400, "7"], ids=["true", "huge", "text"])
def test_a_limit_that_is_no_number(tmp_path, limit):
    checkpoint = Checkpoint.copy_of(FUSED)
    checkpoint.config["swiglu_limit"] = limit
    assert "at swiglu_limit" in refusal(checkpoint.save(tmp_path))


def test_an_activation_outside_the_text_config_is_not_the_experts(tmp_path):
    checkpoint = Checkpoint.copy_of(MO)
    del checkpoint.config["hidden_act"]
    checkpoint.config = {"hidden_act": "gelu", "text_config": checkpoint.config}
    assert load(checkpoint.save(tmp_path))[FIRST].activation == "swiglu"


def test_modelopts_own_file_counts_too(tmp_path):
    checkpoint = Checkpoint.copy_of(MO)
    del checkpoint.config["quantization_config"]
    checkpoint.quant_config["quantization"]["quant_algo"] = "NVFP4_AWQ"
    said = refusal(checkpoint.save(tmp_path))
    assert "hf_quant_config.json has quantization.quant_algo = 'NVFP4_AWQ'" in said


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"hidden_size": 512}, "H = 256, but config.json has hidden_size 512"),
        ({"num_local_experts": 2}, "has 4 experts, but config.json has 2"),
    ],
)
def test_another_models_config(tmp_path, keys, said):
    checkpoint = Checkpoint.copy_of(MO)
    checkpoint.drop("mlp.gate.")
    checkpoint.config |= keys
    assert said in refusal(checkpoint.save(tmp_path))


@pytest.mark.parametrize(
    ("file", "change", "said"),
    [
        (SHARD, None, " is missing"),
        (SHARD, lambda held: held[:-1], " is cut off"),
        (SHARD, lambda held: held[:100], " is cut off: it has 100 bytes"),
        (SHARD, lambda held: b"", " is cut off"),
        (SHARD, lambda held: held + b"more", " has a damaged header"),
        (SHARD, lambda held: held[:8] + b"[" + held[9:], " has a damaged header"),
        (SHARD, lambda held: held.replace(b'"F32"', b'"F64"'), " has a damaged header"),
        (SHARD, lambda held: b"<!DOCTYPE html>", " is not a safetensors file"),
        (SHARD, lambda held: b"version 1\noid sha256:00", " is only a Git LFS pointer"),
        ("config.json", None, ", which says what the experts compute"),
        ("config.json", lambda held: held[:-1], " is not valid JSON"),
        ("config.json", lambda held: b"\xff" + held, " is not valid JSON"),
        ("hf_quant_config.json", lambda held: b"[]", " must hold a JSON object"),
        (INDEX, None, ", and 3 other safetensors files"),
        (INDEX, lambda held: b"", " is not valid JSON"),
        (INDEX, lambda held: b"{}", " needs a weight_map"),
    ],
)
def test_a_damaged_file(tmp_path, file, change, said):
    path = Checkpoint.copy_of(ODD).save(tmp_path, by_layer) / file
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    assert file + said in refusal(tmp_path)


@pytest.mark.parametrize(
    ("tail", "shard", "said"),
    [
        ("0.up_proj.weight", by_layer(FIRST), f"{SHARD} holds {{}}, but {INDEX} puts it in"),
        ("0.up_proj.weight", None, f"{SHARD} holds {{}}, but {INDEX} does not list it"),
        ("0.up_proj.bias", SHARD, f"{{}} is missing from {SHARD}, where {INDEX} puts it"),
        ("0.up_proj.weight", f"../{SHARD}", "which is outside"),
        ("0.up_proj.weight", f"/{SHARD}", "which is outside"),
    ],
)
def test_an_index_that_disagrees_with_its_shards(tmp_path, tail, shard, said):
    path, name = Checkpoint.copy_of(ODD).save(tmp_path, by_layer) / INDEX, f"{SECOND}.{tail}"
    listed = json.loads(path.read_text())["weight_map"] | {name: shard}
    path.write_text(json.dumps({"weight_map": {k: file for k, file in listed.items() if file}}))
    assert said.format(name) in refusal(tmp_path)


def test_one_shard_is_not_taken_for_the_model(tmp_path):
    (Checkpoint.copy_of(ODD).save(tmp_path, by_layer) / INDEX).unlink()
    assert "is one shard of several" in refusal(tmp_path / SHARD)


def test_a_file_that_is_cut_off_after_it_was_planned(tmp_path):
    (layer,) = plan_of(Checkpoint.copy_of(MO).save(tmp_path)).layers
    os.truncate(tmp_path / "model.safetensors", 800_000)
    with pytest.raises(CheckpointError, match=r"was cut off while model\.layers\.0"):
        read_layer(layer)
