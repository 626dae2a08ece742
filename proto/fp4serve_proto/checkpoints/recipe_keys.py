"""The keys that producers write in a quantisation recipe, and the values that are harmless.

A key is harmless if it describes how the weights were made, concerns only the KV cache, or names a
format that the tensors show too. The readers check the tensors themselves. A key that is missing
from these tables is refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Anything:
    """No value of the key can change what the weights compute."""


@dataclass(frozen=True)
class OneOf:
    words: str  # Spaces separate the harmless values, which are in lower case.


@dataclass(frozen=True)
class Unset:
    feature: str  # Any value but an empty or false one turns this on.


@dataclass(frozen=True)
class Keys:
    rules: Mapping[str, "Rule"]
    may_be_name: bool = False  # A format's name may stand for the object.
    may_be_list: bool = False


@dataclass(frozen=True)
class Named:
    """An object whose keys are the user's own names, for modules or groups."""

    entry: Keys


Rule: TypeAlias = Anything | OneOf | Unset | Keys | Named
Rules: TypeAlias = dict[str, Rule]


def _anything(keys: str) -> Rules:
    return dict.fromkeys(keys.split(), Anything())


# AutoRound writes these beside the model's own keys if the config has no recipe yet.
ROTATIONS: Rules = dict.fromkeys(
    ("rotation_config", "rotation_configs", "spinquant_config", "transform_config"),
    Unset("rotations of the weights' inputs"),
)

_ALGORITHM = OneOf("""
    nvfp4 w4a16_nvfp4 mixed_precision fp8 fp8_block_scales fp8_pb_wo fp8_per_channel_per_token
    mxfp8 mxfp4 w4a16_mxfp4 w4a8_mxfp4_fp8 w4a8_nvfp4_fp8 w8a16
""")
_MODELOPT_LAYER: Rules = _anything("group_size") | {
    "quant_algo": _ALGORITHM,
    "has_zero_point": Unset("zero points"),
    "pre_quant_scale": Unset("AWQ's scaling of the weights' inputs"),
    "lora_rank": Unset("a low-rank correction"),
}
_MODELOPT: Rules = _anything("""
    producer exclude_modules with_input_scale kv_cache_quant_algo kv_cache_quantized_layers
    kv_cache_schema_version kv_cache_deployment_supported
""") | {
    **_MODELOPT_LAYER,
    "moe_quant_algo": _ALGORITHM,
    "quantized_layers": Named(Keys(_MODELOPT_LAYER)),
}

_FORMAT = OneOf("""
    nvfp4-pack-quantized mixed-precision dense float-quantized int-quantized naive-quantized
    pack-quantized mxfp4-pack-quantized mxfp8-quantized
""")
_ARGUMENTS: Rules = _anything("group_size block_structure observer observer_kwargs zp_dtype") | {
    "num_bits": OneOf("2 3 4 5 6 7 8 16"),
    "type": OneOf("float int"),
    "symmetric": OneOf("true false"),
    "strategy": OneOf("tensor_group group tensor channel block token attn_head"),
    "dynamic": OneOf("true false local"),
    "actorder": OneOf("false weight static"),  # The other orders permute the weights' columns.
    "scale_dtype": OneOf(
        "torch.float8_e4m3fn float8_e4m3fn torch.uint8 torch.bfloat16 torch.float16 torch.float32"
    ),
    "sub_block_structure": Unset("codebooks"),
}
# ModelOpt writes these groups too, and puts its own keys in them.
_GROUP: Rules = _anything("targets") | {
    **_MODELOPT_LAYER,
    **dict.fromkeys(("weights", "input_activations", "output_activations"), Keys(_ARGUMENTS)),
    "format": _FORMAT,
}
_SPARSITY: Rules = _anything(
    "targets ignore global_sparsity sparsity_structure registry_requires_subclass"
)
_COMPRESSED_TENSORS: Rules = _anything("""
    version ignore global_compression_ratio run_compressed use_optimized_inference
""") | {
    "config_groups": Named(Keys(_GROUP)),
    "format": _FORMAT,
    "quantization_status": OneOf("compressed decompressed frozen calibration initialized"),
    "kv_cache_scheme": Keys(_ARGUMENTS, may_be_name=True),
    "sparsity_config": Keys(_SPARSITY | {"format": OneOf("dense")}),
    # The other method leaves constants in place of some experts.
    "moe_sparsity_config": Keys(_anything("num_experts") | {"method": OneOf("prune")}),
}

# AutoRound's nvfp4_v2 is left out, because its block scales are E5M3.
_DATA_TYPE = OneOf("""
    nv_fp nv_fp4 nv_fp4_with_static_gs mx_fp mx_fp_rceil mx_fp4 mx_fp8 fp fp8 int float
    bf16 bfloat16 fp16 float16
""")
_AUTOROUND_LAYER: Rules = _anything(
    "bits group_size sym act_bits act_group_size act_sym act_dynamic"
) | {
    **ROTATIONS,
    **dict.fromkeys(("data_type", "act_data_type"), _DATA_TYPE),
    **dict.fromkeys(("super_bits", "super_group_size"), Unset("GGUF's double quantisation")),
}
_AUTOROUND: Rules = _anything("""
    autoround_version provider model_free block_name_to_quantize to_quant_block_names amp batch_size
    dataset disable_opt_rtn enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
    enable_torch_compile gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr nsamples
    scale_dtype seqlen static_kv_dtype static_kv_granularity static_attention_dtype
    static_attention_granularity attention_input_activations quant_block_list supported_types
""") | {
    **_AUTOROUND_LAYER,
    "packing_format": OneOf("auto_round auto_round:llm_compressor auto_round:nv_fp"),
    "extra_config": Named(Keys(_AUTOROUND_LAYER)),
}

_QUARK_STAGE: Rules = _anything("""
    is_dynamic ch_axis group_size block_size symmetric round_method scale_type zero_point_type
    scale_calculation_mode observer_cls is_scale_quant enable_buffer_reuse max_input_numel
""") | {
    "dtype": OneOf("fp4 fp8_e4m3 bfloat16 float16"),
    "qscheme": OneOf("per_group per_tensor per_channel per_block"),
    "scale_format": OneOf("float32 e4m3 e8m0"),
    "mx_element_dtype": Unset("an MX format"),
}
_QUARK_LAYER = Keys(
    _anything("target_device")
    | dict.fromkeys(
        ("weight", "input_tensors", "output_tensors"), Keys(_QUARK_STAGE, may_be_list=True)
    )
    | {"bias": Unset("quantised biases")}
)
_QUARK_EXPORT: Rules = _anything("kv_cache_group min_kv_scale") | {
    "pack_method": OneOf("order reorder"),  # FP4 is packed alike under both.
    "weight_format": OneOf("real_quantized"),
    "weight_merge_groups": Unset("merged weights"),
}
_QUARK: Rules = _anything("exclude quant_mode kv_cache_quant_config kv_cache_post_rope") | {
    "global_quant_config": _QUARK_LAYER,
    "layer_quant_config": Named(_QUARK_LAYER),
    "layer_type_quant_config": Named(_QUARK_LAYER),
    "softmax_quant_spec": Keys(_QUARK_STAGE),
    "algo_config": Unset("algorithms, such as rotations, that may have to run with the model"),
    "export": Keys(_QUARK_EXPORT),
}

# A release whose experts alone were converted keeps the keys of its FP8 original.
_TRANSFORMERS: Rules = _anything("""
    modules_to_not_convert modules_to_convert ignored_layers dequantize weight_block_size
""") | {
    "quant_method": OneOf("""
        modelopt modelopt_fp4 modelopt_fp8 modelopt_mixed compressed-tensors compressed_tensors
        auto-round quark nvfp4 fp8 mxfp8 mxfp4
    """),
    "activation_scheme": OneOf("dynamic static"),
    "fmt": OneOf("e4m3 float8_e4m3fn"),
    "scale_fmt": OneOf("ue8m0 float"),
    "expert_dtype": OneOf("fp4 fp8 nvfp4"),
    "store_dtype": OneOf("fp8 mxfp4"),
}

# Producers borrow each other's keys, so `quant_method` does not choose among the tables.
RECIPE = Keys({**_MODELOPT, **_COMPRESSED_TENSORS, **_AUTOROUND, **_QUARK, **_TRANSFORMERS})
