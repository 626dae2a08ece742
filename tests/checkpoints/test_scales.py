"""Global and input scales, and the choice of activations: where other loaders have gone wrong."""

import math

import pytest
import torch

from fp4serve_kernels import NVFP4Tensor, grouped_gemm, prepare
from tests.support.checkpoints import (
    DATA,
    FIRST,
    SECOND,
    Checkpoint,
    identity_expert,
    load,
    plan_of,
    refusal,
    run,
    tokens_for,
)
from tests.support.layers import identity, random_routing

REMEDY = "--activations 16bit"


def output_for(checkpoint, folder, x, weight=1.0):
    layer = load(checkpoint.save(folder))[FIRST]
    inputs = torch.full((1, 16), x).half(), torch.tensor([[0]]), torch.tensor([[weight]])
    return run(layer, *inputs).unique().item()


def choice_of(model, **options):
    layer = plan_of(model, **options).layers[0]
    return layer.activations, layer.activations_reason


@pytest.mark.parametrize(("compressed", "right"), [(True, 4), (False, 64)])
def test_a_global_scale_is_neither_dropped_nor_inverted(tmp_path, compressed, right):
    ones = NVFP4Tensor(torch.full((1, 16, 8), 0x22, dtype=torch.uint8), torch.ones(1, 16, 1), 4.0)
    up = load(identity_expert(compressed, up=ones).save(tmp_path))[FIRST].up
    y = grouped_gemm(torch.ones(1, 16).half(), prepare(up, "cpu"), [1])
    assert y.unique().item() == right


@pytest.mark.parametrize(("compressed", "stored"), [(True, 4.0), (False, 0.25)])
def test_gate_and_up_keep_their_own_global_scales(tmp_path, compressed, stored):
    checkpoint = identity_expert(compressed, up=identity(stored))
    assert output_for(checkpoint, tmp_path, 2.0) == pytest.approx(0.881, rel=0.01)


def test_the_routed_scaling_factor_is_not_applied_again(tmp_path):
    checkpoint = identity_expert()
    checkpoint.config = {"model_type": "deepseek_v3", "routed_scaling_factor": 2.5}
    checkpoint.config["norm_topk_prob"] = True
    assert output_for(checkpoint, tmp_path, 2.0, weight=2.5) == pytest.approx(8.808, rel=0.01)


@pytest.mark.parametrize("activations", ["auto", "fp4"])
def test_an_expert_with_no_input_scale_needs_16_bits(tmp_path, activations):
    checkpoint = Checkpoint.copy_of("mo_qwen3_w4a4")
    checkpoint.drop(name := f"{FIRST}.2.down_proj.input_scale")
    said = refusal(checkpoint.save(tmp_path), activations=activations)
    assert f"{name} is missing" in said
    assert REMEDY in said
    assert load(tmp_path, activations="16bit")[FIRST].input_scale is None


@pytest.mark.parametrize("value", [math.inf, 0.0, 1e-42, math.nan, -1.0])
@pytest.mark.parametrize(
    ("model", "tail"),
    [("ct_qwen3_w4a4", "down_proj.input_global_scale"), ("mo_qwen3_w4a4", "up_proj.input_scale")],
)
def test_an_expert_that_calibration_never_reached(tmp_path, model, tail, value):
    checkpoint = Checkpoint.copy_of(model)
    stored = checkpoint.tensors[f"{FIRST}.3.{tail}"].fill_(value).item()
    said = refusal(checkpoint.save(tmp_path))
    assert f"{FIRST}.3.{tail} is {stored}" in said
    assert REMEDY in said
    layer = load(tmp_path, activations="16bit")[FIRST]
    assert run(layer, tokens_for(layer), *random_routing(64, 4, 4)).isfinite().all()


@pytest.mark.parametrize(
    ("model", "tail", "value"),
    [
        ("ct_qwen3_w4a4", "gate_proj.input_global_scale", 1e-3),
        ("ct_qwen3_w4a4", "down_proj.input_global_scale", 1e20),
        ("mo_qwen3_w4a4", "up_proj.input_scale", 1e30),
        ("mo_qwen3_w4a4", "down_proj.input_scale", 1e10),
    ],
)
def test_an_input_scale_that_is_in_range_but_junk(tmp_path, model, tail, value):
    checkpoint = Checkpoint.copy_of(model)
    checkpoint.tensors[f"{FIRST}.3.{tail}"].fill_(value)
    said = refusal(checkpoint.save(tmp_path))
    assert f"{FIRST}.3.{tail} is about 2**" in said
    assert REMEDY in said


@pytest.mark.parametrize(
    ("asked", "has_cores", "chosen"),
    [
        ("auto", True, ("fp4", "on a GPU with FP4 tensor cores")),
        ("auto", False, ("16bit", "the device has no FP4 tensor cores")),
        ("fp4", False, ("fp4", "as asked")),
        ("16bit", True, ("16bit", "as asked")),
    ],
)
def test_auto_is_fp4_only_with_fp4_tensor_cores(asked, has_cores, chosen):
    model, options = DATA / "mo_qwen3_w4a4", {"has_fp4_tensor_cores": has_cores}
    assert choice_of(model, activations=asked, **options) == chosen
    layer = load(model, activations=asked, **options)[FIRST]
    assert (layer.input_scale is not None) == (chosen[0] == "fp4")


@pytest.mark.parametrize(
    "keys",
    [
        {"with_input_scale": False},
        {"config_groups": {"all": {"targets": ["Linear"], "weights": {"num_bits": 4}}}},
    ],
)
def test_other_ways_to_say_weight_only_under_the_label_nvfp4(tmp_path, keys):
    checkpoint = Checkpoint.copy_of("mo_qwen3_w4a4")
    checkpoint.relabel(**keys)
    assert choice_of(checkpoint.save(tmp_path)) == ("16bit", "the checkpoint is weight-only")


def test_a_weight_only_file_that_is_labelled_w4a4(tmp_path):
    checkpoint = Checkpoint.copy_of("mo_qwen3_w4a16_odd")
    checkpoint.relabel(quant_algo="NVFP4", config_groups=None)
    assert choice_of(checkpoint.save(tmp_path)) == ("16bit", "the checkpoint has no input scales")
    relabelled, original = load(tmp_path)[FIRST], load(DATA / "mo_qwen3_w4a16_odd")[FIRST]
    inputs = tokens_for(original), *random_routing(64, 6, 3)
    assert torch.equal(run(relabelled, *inputs), run(original, *inputs))
    assert run(relabelled, *inputs).any(dim=1).all()
    assert f"fp4 cannot be used for {SECOND}" in refusal(tmp_path, activations="fp4")


def test_the_input_scales_of_a_weight_only_file_are_not_trusted(tmp_path):
    modelopt, compressed = map(Checkpoint.copy_of, ("mo_qwen3_w4a4", "ct_qwen3_w4a4"))
    modelopt.relabel(quant_algo="W4A16_NVFP4")
    groups = compressed.config["quantization_config"]["config_groups"]
    own = {"targets": [r"re:.*experts\.\d+\..*"], "input_activations": None}
    groups["experts"] = groups["group_0"] | own
    for folder in (modelopt.save(tmp_path / "mo"), compressed.save(tmp_path / "ct")):
        assert choice_of(folder) == ("16bit", "the checkpoint is weight-only")
        assert load(folder)[FIRST].input_scale is None
        assert "weight-only" in refusal(folder, activations="fp4")


@pytest.mark.parametrize("projection", ["gate_proj", "up_proj"])
def test_servers_that_share_a_layer_quantise_x_alike(tmp_path, projection):
    checkpoint = Checkpoint.copy_of("ct_dsv3_w4a4")
    checkpoint.tensors[f"{SECOND}.7.{projection}.input_global_scale"].fill_(100)
    whole = load(checkpoint.save(tmp_path))[SECOND]
    part = load(tmp_path, experts=range(2, 5))[SECOND]
    assert part.input_scale.max() == whole.input_scale.max() == 1 / torch.tensor(100.0)
    assert torch.equal(part.down_input_scale, whole.down_input_scale[2:5])
