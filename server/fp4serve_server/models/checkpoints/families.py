"""Works out what a model's experts compute, which `hidden_act` does not always say."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from fp4serve_kernels.runtime import check_activation
from fp4serve_server.models.checkpoints.config import ACTIVATION_KEY, ModelConfig
from fp4serve_server.models.checkpoints.errors import CheckpointError, as_checkpoint_error
from fp4serve_server.models.checkpoints.files import CONFIG


class Family(NamedTuple):
    """The behaviour of a model type's own code."""

    activation: str = "swiglu"  # This is the default.
    key: str | None = "hidden_act"  # This config key, if there is one, overrides the default.
    parameters: Mapping[str, float] = {}  # The code reads these keys, with these defaults.
    interleaved: bool = False  # Fused tensors alternate gate and up.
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

_ACTIVATIONS = {
    "silu": "swiglu",
    "swish": "swiglu",
    "swiglu": "swiglu",
    "gelu": "geglu",
    "gelu_new": "geglu_tanh",
    "gelu_pytorch_tanh": "geglu_tanh",
    "relu2": "relu2",
}
_VARIANT_KEY = re.compile(
    r"glu_|situ_|clamp|act(ivation)?_(limit|alpha|beta|clip|sparsity)|router_weight_on_input"
)
_OTHER_MODULE_KEY = re.compile(r"share|attn|attention|qk|mamba|vision")


class ExpertConfig(NamedTuple):
    activation: str
    limit: float | None
    alpha: float | None
    model_type: str
    family: Family  # A model type that is not known gets the defaults.

    @property
    def is_known(self) -> bool:
        return self.model_type in FAMILIES

    @property
    def gated(self) -> bool:
        return check_activation(self.activation, self.limit, self.alpha).gated

    def __str__(self) -> str:
        details = [f"{name} {v:g}" for name in ("limit", "alpha") if (v := getattr(self, name))]
        details += ["router weight on the input"] * self.family.router_weight_on_input
        return ", ".join([self.activation, *details])


def read_expert_config(config: ModelConfig) -> ExpertConfig:
    if not config.model_types:
        raise CheckpointError(f"{CONFIG} has no model_type, which says what the experts compute")
    types = [name.removesuffix("_text") for name in config.model_types]
    model_type = next((name for name in types if name in FAMILIES), types[-1])
    known = FAMILIES.get(model_type)
    family = known or Family()
    activation = (_known_activation if known else _stated_activation)(config, model_type)
    for key, value in config.model.items():
        is_set = any(value) if isinstance(value, list) else value
        is_variant = _VARIANT_KEY.search(key) and not _OTHER_MODULE_KEY.search(key)
        if is_set and is_variant and key not in family.parameters:
            raise CheckpointError(
                f"{CONFIG} sets {key}, so the experts of this {model_type} model use a variant of "
                "their activation that fp4serve does not compute"
            )
    given = {key: config.model.get(key, default) for key, default in family.parameters.items()}
    limit = given.get("swiglu_limit")
    alpha = given.get("swiglu_alpha")
    if activation == "swiglu" and limit == 0:  # This is how a config turns the clamp off.
        limit = None
    with as_checkpoint_error(f"{CONFIG}, at {' or '.join(given)}: "):
        check_activation(activation, limit, alpha)
    return ExpertConfig(activation, limit, alpha, model_type, family)


def _known_activation(config: ModelConfig, model_type: str) -> str:
    family = FAMILIES[model_type]
    key = family.key or "hidden_act"
    given = config.model.get(key)
    if given is None or (given, family.activation) == ("swigluoai", "swiglu_oai"):
        return family.activation
    named = _named(config, key)
    if family.key is None and named != "swiglu":
        raise CheckpointError(
            f"{CONFIG} has {key} {given!r}, but {model_type} models compute {family.activation}"
        )
    return named if family.key else family.activation


def _stated_activation(config: ModelConfig, model_type: str) -> str:
    """For an unknown model type, the config must name exactly one activation."""
    keys = [k for k, value in config.model.items() if value and ACTIVATION_KEY.fullmatch(k)]
    named = {_named(config, key) for key in keys}
    if len(named) != 1:
        reason = f"{' and '.join(keys)} disagree" if keys else "it has no hidden_act"
        raise CheckpointError(
            f"{CONFIG} does not say which activation the experts use: model type "
            f"{model_type!r} is not a known one, and {reason}"
        )
    return named.pop()


def _named(config: ModelConfig, key: str) -> str:
    spelling = str(config.model[key])
    if spelling not in _ACTIVATIONS:
        raise CheckpointError(
            f"{CONFIG} has {key} {spelling!r}, an unknown activation: fp4serve computes "
            f"{', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[spelling]
