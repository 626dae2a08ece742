"""What each known model type's experts compute, which `hidden_act` does not always say."""

from collections.abc import Mapping
from typing import NamedTuple


class Family(NamedTuple):
    """The behaviour of a model type's own code."""

    activation: str = "swiglu"  # This is the default.
    key: str | None = "hidden_act"  # This config key, if there is one, overrides the default.
    parameters: Mapping[str, float] = {}  # The code reads these keys, with these defaults.
    interleaved: bool | None = False  # Fused tensors alternate gate and up. None is unknown.
    biases: bool = False
    router_weight_on_input: bool = False


_PLAIN = """
    afmoe axk1 axk2 cohere2_moe deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 dots1
    ernie4_5_moe exaone_moe flex_olmo glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa granitemoe
    granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3 jamba kimi_linear
    laguna mellum mimo_v2_flash minimax minimax_m2 mistral4 mixtral olmoe phimoe
    qwen2_moe qwen3_5_moe qwen3_moe qwen3_next qwen3_vl_moe qwen4_exp solar_open zaya
"""
_CLAMPED = {"swiglu_limit": 10.0}
_OAI = Family("swiglu_oai", None, {"swiglu_limit": 7.0, "swiglu_alpha": 1.702})
_GEMMA = Family("geglu_tanh", "hidden_activation")

# A key is a model type without "_text". Tests compare each row with transformers' experts.
FAMILIES = dict.fromkeys(_PLAIN.split(), Family()) | {
    "deepseek_v4": Family(parameters=_CLAMPED),
    "diffusion_gemma": _GEMMA,
    "gemma4": _GEMMA,
    "glm5_next": Family(key=None, parameters=_CLAMPED),
    "gpt_oss": _OAI._replace(interleaved=True, biases=True),
    "hy_v4": Family(key=None, parameters=_CLAMPED),
    "lfm2_moe": Family(key=None),
    "llama4": Family(router_weight_on_input=True),
    "minimax_m3_vl": _OAI,
    "nemotron_h": Family("relu2", "mlp_hidden_act"),
    "openai_privacy_filter": _OAI._replace(biases=True),
}

# These types run the code of a row above, under another name.
ALIASES = {
    "AXK1": "axk1",
    "Glm4vMoe": "glm4v_moe",
    "deepseek_v41": "deepseek_v4",
    "kimi_k2": "deepseek_v3",
    "mimo_v2": "mimo_v2_flash",
    "minimax_m3": "minimax_m3_vl",
    "nemotron_h_puzzle": "nemotron_h",
}

# vLLM computes plain SwiGLU for these, whatever the config names, from separate projections.
_SEPARATE = """
    bailing_hybrid bailing_moe longcat_flash pangu_ultra_moe param2moe sarvam_mla sarvam_moe
"""

# These multimodal types build their language model from its own config, and leave it as it is.
_WRAPPERS = """
    NemotronH_Nano_Omni_Reasoning_V3 NemotronH_Nano_VL_V2 NemotronH_Omni_Reasoning_V3
    NemotronH_Super_Omni_Reasoning_V3 bailing_moe_v3_vl deepseek_vl_v2 interns1 internvl
    internvl_chat kimi_k25 kimi_k3 kimi_vl llava mistral3
"""

_ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "swiglu": "swiglu",
    "gelu": "geglu",
    "gelu_new": "geglu_tanh",
    "gelu_pytorch_tanh": "geglu_tanh",
    "relu2": "relu2",
}
SPELLINGS = tuple(_ACTIVATIONS)


def family_of(model_type: str) -> Family | None:
    name = model_type.removesuffix("_text")
    if name in _SEPARATE.split():
        return Family(key=None, interleaved=None)
    return FAMILIES.get(ALIASES.get(name, name))


def activation_named(spelling: object) -> str | None:
    """Return the function that a config means by a name."""
    return _ACTIVATIONS.get(str(spelling))


def is_wrapper(model_type: str) -> bool:
    return model_type in _WRAPPERS.split()
