"""Keys of a quantisation recipe that every reader has to refuse."""

import functools
import json

from tests.support.checkpoints import Checkpoint

MODEL = "mo_qwen3_w4a4"
CONFIG, MODELOPT, AUTOROUND = "config.json", "hf_quant_config.json", "quantization_config.json"
RECIPE = "quantization_config"
HADAMARD = {"algorithm": "hadamard", "block_size": 32, "allow_online_rotation": True}

# Each row has a file, a key's path in it, and the key's value.
REFUSED = [
    (CONFIG, f"{RECIPE}.rotation_config", HADAMARD),
    (CONFIG, f"{RECIPE}.spinquant_config", {"r1": True}),
    (CONFIG, "rotation_config", HADAMARD),
    (CONFIG, f"{RECIPE}.new", 1),
    (CONFIG, f"{RECIPE}.new", False),
    (CONFIG, f"{RECIPE}.new", None),
    (CONFIG, "compression_config.new", 1),
    (CONFIG, "quantization.new", 1),
    (CONFIG, f"llm_config.{RECIPE}.new", 1),
    (CONFIG, f"thinker_config.text_config.{RECIPE}.new", 1),
    (CONFIG, f"{RECIPE}.quantization.quant_algo", "NVFP4_AWQ"),
    (CONFIG, f"{RECIPE}.quant_method", "fp_quant"),
    (CONFIG, f"{RECIPE}.format", "nvfp4-e5m3-pack-quantized"),
    (CONFIG, f"{RECIPE}.data_type", "nvfp4_v2"),
    (CONFIG, f"{RECIPE}.pre_quant_scale", True),
    (CONFIG, f"{RECIPE}.config_groups.group_0.new", 1),
    (CONFIG, f"{RECIPE}.config_groups.group_0.lora_rank", 32),
    (CONFIG, f"{RECIPE}.config_groups.group_0.weights.new", 1),
    (CONFIG, f"{RECIPE}.config_groups.group_0.weights.actorder", "group"),
    (CONFIG, f"{RECIPE}.config_groups.group_0.input_activations.new", 1),
    (CONFIG, f"{RECIPE}.config_groups.other.output_activations.new", 1),
    (CONFIG, f"{RECIPE}.kv_cache_scheme.new", 1),
    (CONFIG, f"{RECIPE}.sparsity_config.format", "sparse-24-bitmask"),
    (CONFIG, f"{RECIPE}.moe_sparsity_config.method", "novice"),
    (CONFIG, f"{RECIPE}.extra_config.lm_head.rotation_config", HADAMARD),
    (CONFIG, f"{RECIPE}.algo_config", [{"name": "rotation"}]),
    (CONFIG, f"{RECIPE}.global_quant_config.weight.scale_format", "e5m3"),
    (MODELOPT, "new", 1),
    (MODELOPT, "quantization.new", 1),
    (MODELOPT, "quantization.has_zero_point", True),
    (MODELOPT, "quantization.quantized_layers.lm_head.new", 1),
    (MODELOPT, "quantization.quantized_layers.lm_head.quant_algo", "NVFP4_NEW"),
    (AUTOROUND, "rotation_config", HADAMARD),
]


def with_key(folder, file, path, value):
    target = Checkpoint.copy_of(MODEL).save(folder) / file
    document = json.loads(target.read_text()) if target.exists() else {}
    *parents, key = path.split(".")
    functools.reduce(lambda node, name: node.setdefault(name, {}), parents, document)[key] = value
    target.write_text(json.dumps(document))
    return folder
