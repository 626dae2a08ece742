"""The server refuses a recipe's keys unless they are known to be harmless."""

import pytest

from tests.support.checkpoints import FIRST, identity_expert, load, refusal
from tests.support.recipes import CONFIG, HADAMARD, MODELOPT, RECIPE, REFUSED, with_key

FP4 = {"num_bits": 4, "type": "float", "group_size": 16, "dynamic": False}
FP8 = {"num_bits": 8, "type": "float", "dynamic": False}
EXTRAS = {"actorder": None, "block_structure": None, "observer": "minmax", "observer_kwargs": {}}
EXTRAS |= {"symmetric": True, "zp_dtype": None}
FULL_FP4 = FP4 | EXTRAS | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
BLOCK_FP8 = FP8 | EXTRAS | {"strategy": "block", "block_structure": [128, 128]}
QUARK_STAGES = [
    {"dtype": "fp4", "qscheme": "per_group", "group_size": 16, "is_dynamic": False},
    {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_scale_quant": True},
]

# These have the keys of NVIDIA's and Red Hat's releases, and of the other producers' exports.
HARMLESS = {
    "ModelOpt": {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "producer": {"name": "modelopt", "version": "0.46.0"},
        "config_groups": {"a": {"targets": ["Linear"], "weights": FP4, "input_activations": FP4}},
        "ignore": ["lm_head"],
        "kv_cache_scheme": FP8,
    },
    "ModelOpt's own file": {
        "producer": {"name": "modelopt"},
        "quant_method": "modelopt",
        "quantization": {
            "quant_algo": "W4A16_NVFP4",
            "kv_cache_quant_algo": "FP8",
            "group_size": 16,
            "exclude_modules": ["lm_head"],
        },
    },
    "ModelOpt mixed": {
        "quant_algo": "MIXED_PRECISION",
        "kv_cache_scheme": "FP8",
        "quantized_layers": {
            FIRST: {"quant_algo": "NVFP4", "group_size": 16},
            "q_proj": {"quant_algo": "FP8"},
            "o_proj": {"quant_algo": "MXFP8", "group_size": 32},
        },
    },
    "FP8 with converted experts": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head"],
        "moe_quant_algo": "NVFP4",
    },
    "compressed-tensors mixed": {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "config_groups": {
            "a": {"format": "float-quantized", "targets": ["re:.*attn.*"], "weights": BLOCK_FP8},
            "b": {
                "format": "nvfp4-pack-quantized",
                "targets": ["re:.*ffn.*(gate|up|down)_proj$"],
                "weights": FULL_FP4 | {"actorder": "static"},
                "input_activations": FULL_FP4 | {"dynamic": "local"},
                "output_activations": None,
            },
        },
        "global_compression_ratio": None,
        "quantization_status": "compressed",
        "sparsity_config": {},
        "transform_config": {},
        "version": "0.15.1",
    },
    "AutoRound": {
        "quant_method": "auto-round",
        "packing_format": "auto_round:llm_compressor",
        "autoround_version": "0.12.3",
        "iters": 0,
        "bits": 4,
        "group_size": 16,
        "sym": True,
        "data_type": "nv_fp",
        "act_bits": 4,
        "act_group_size": 16,
        "act_sym": True,
        "act_dynamic": True,
        "act_data_type": "nv_fp4_with_static_gs",
        "extra_config": {"lm_head": {"bits": 16, "data_type": "float", "rotation_config": None}},
    },
    "Quark": {
        "quant_method": "quark",
        "global_quant_config": {"weight": QUARK_STAGES, "input_tensors": None, "bias": None},
        "algo_config": None,
        "export": {"pack_method": "reorder", "weight_format": "real_quantized"},
    },
}


@pytest.mark.parametrize(("file", "path", "value"), REFUSED)
def test_the_server_refuses_a_key_by_its_path(tmp_path, file, path, value):
    said = refusal(with_key(tmp_path, file, path, value))
    assert said.startswith(f"{file} has {path} = ")
    assert said.endswith("export the model as plain NVFP4")


def test_each_of_quarks_stages_is_checked(tmp_path):
    path = f"{RECIPE}.global_quant_config.weight"
    said = refusal(with_key(tmp_path, CONFIG, path, [*QUARK_STAGES, {"new": 1}]))
    assert f"{path}[2].new = 1" in said


def test_quantising_at_load_heeds_the_recipe(tmp_path):
    checkpoint = identity_expert()
    checkpoint.drop("_scale")
    checkpoint.tensors = {name: t.repeat(1, 2).float() for name, t in checkpoint.tensors.items()}
    assert load(checkpoint.save(tmp_path), quantize=True)
    checkpoint.config[RECIPE] = {"rotation_config": HADAMARD}
    assert "rotation_config" in refusal(checkpoint.save(tmp_path), quantize=True)


def test_a_vision_towers_recipe_is_not_the_experts(tmp_path):
    path = f"vision_config.{RECIPE}.quant_algo"
    assert list(load(with_key(tmp_path, CONFIG, path, "FP8"))) == [FIRST]


@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.parametrize("file", [CONFIG, MODELOPT])
def test_what_producers_write_loads(tmp_path, name, file):
    checkpoint = identity_expert()
    if file == CONFIG:
        checkpoint.config[RECIPE] = HARMLESS[name]
    else:
        checkpoint.quant_config = HARMLESS[name]
    assert list(load(checkpoint.save(tmp_path))) == [FIRST]
