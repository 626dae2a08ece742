"""What each model type's experts compute, against transformers' own modules."""

import importlib

import pytest
import torch

from fp4serve_kernels import NVFP4Tensor
from fp4serve_proto.checkpoints.reader.families import FAMILIES
from fp4serve_proto.checkpoints.reader.options import StatedActivation
from tests.support.checkpoints import (
    DATA,
    FIRST,
    PRODUCED,
    Checkpoint,
    dense,
    distance,
    exact_weights,
    expected_layers,
    identity_expert,
    load,
    plan_of,
    refusal,
    run,
)
from tests.support.layers import random_routing

EXPERTS, SIZE = 4, 32  # H equals I, so only values can show a missed transpose.
FLOAT16_ROUNDING = 2**-10  # The activation and each expert's output are rounded.


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def experts_module(config):
    code = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    name = next(name for name in vars(code) if name.endswith("Experts"))
    config._experts_implementation = "eager"
    return getattr(code, name)(config).requires_grad_(False)


def output_of(module, x, ids, weights):
    if not type(module).__name__.startswith("Llama4"):
        return module(x.float(), ids, weights)
    # Llama 4 applies the routing around its experts, in the block that holds them.
    from transformers.models.llama4.modeling_llama4 import Llama4TextMoe

    class Block:
        hidden_dim, experts = x.shape[1], module
        shared_expert = torch.zeros_like

        def router(self, _):
            return torch.zeros(len(x), module.num_experts).scatter(1, ids, weights), None

    return Llama4TextMoe.forward(Block(), x.float())[0]


@pytest.mark.parametrize("model_type", sorted(FAMILIES))
def test_each_family_computes_what_its_code_does(transformers, model_type, tmp_path):
    whole = transformers.CONFIG_MAPPING[model_type]()
    config = whole.get_text_config()
    for key in list(vars(config)):
        if key.endswith(("hidden_size", "intermediate_size")):
            setattr(config, key, SIZE)
        elif key in ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"):
            setattr(config, key, EXPERTS)
    module = experts_module(config)
    for parameter in module.parameters():
        parameter.copy_(exact_weights(*parameter.shape))
    tensors = {f"{FIRST}.{name}": tensor for name, tensor in module.state_dict().items()}
    Checkpoint(tensors).save(tmp_path)
    whole.to_json_file(tmp_path / "config.json", use_diff=False)

    layer = load(tmp_path, quantize=True)[FIRST]
    for size in (1, 6):  # One is within any clamp, and one is well past it.
        inputs = (torch.randn(32, SIZE) * size).half(), *random_routing(32, EXPERTS, 2)
        assert distance(run(layer, *inputs), output_of(module, *inputs)) < FLOAT16_ROUNDING


@pytest.mark.parametrize("name", PRODUCED)
def test_each_checkpoint_computes_what_its_models_code_does(transformers, name):
    module = experts_module(transformers.AutoConfig.from_pretrained(DATA / name))
    tensors, loaded = Checkpoint.copy_of(name).tensors, load(DATA / name)
    for prefix, held in expected_layers(name).items():
        state = {"down_proj": dense(held.down), "up_proj": dense(held.up)}
        if f"{prefix}.down_proj" in tensors:  # Fused tensors are used as they are stored.
            state = {key: _undo_fused(tensors, f"{prefix}.{key}") for key in module.state_dict()}
        elif held.gate:
            state["gate_up_proj"] = torch.cat([dense(held.gate), state.pop("up_proj")], dim=1)
        module.load_state_dict(state)
        x = (torch.randn(32, held.up.shape[-1]) * 20).half()
        inputs = x, *random_routing(32, held.up.shape[0], 2)
        got = run(loaded[prefix], *inputs, "16bit")
        assert distance(got, output_of(module, *inputs)) < FLOAT16_ROUNDING


def _undo_fused(tensors, name):
    if name.endswith("_bias"):
        return tensors[name]
    parts = tensors[name].mT, tensors[f"{name}_weight_scale"].mT, tensors[f"{name}_weight_scale_2"]
    return dense(NVFP4Tensor(*parts)).mT


def with_config(folder, config):
    checkpoint = identity_expert()
    checkpoint.config = config
    return checkpoint.save(folder)


def around(model_type, **keys):
    return {"text_config": {"model_type": model_type, **keys}}


@pytest.mark.parametrize(
    ("model_type", "keys", "computes"),
    [
        ("deepseek_v4", {}, "swiglu, limit 10"),
        ("deepseek_v4", {"swiglu_limit": 4}, "swiglu, limit 4"),
        ("deepseek_v4", {"swiglu_limit": 0}, "swiglu"),
        ("minimax_m3_vl", {"hidden_act": "swigluoai"}, "swiglu_oai, limit 7, alpha 1.702"),
        ("minimax_m3_vl", {"swiglu_alpha": 2, "swiglu_limit": 5}, "swiglu_oai, limit 5, alpha 2"),
        ("gemma4_text", {"hidden_activation": "gelu_pytorch_tanh"}, "geglu_tanh"),
        ("llama4", around("llama4_text"), "swiglu, router weight on the input"),
        ("mixtral", {"hidden_act": "gelu"}, "geglu"),
        ("laguna", {"moe_apply_router_weight_on_input": False}, "swiglu"),
        ("exaone_moe", {"swiglu_limits": [0, None]}, "swiglu"),
        ("exaone_moe", {"swiglu_limits_shared": [16]}, "swiglu"),
        ("llava", around("glm5_next_text"), "swiglu, limit 10"),
        ("minimax_m3", {"swiglu_beta": 1.0}, "swiglu_oai, limit 7, alpha 1.702"),
        ("minimax_m3_vl", {"text_config": {"swiglu_limit": 5}}, "swiglu_oai, limit 5, alpha 1.702"),
        ("deepseek_v41", around("deepseek_v41_text", swiglu_limit=4), "swiglu, limit 4"),
        ("kimi_k2", {"hidden_act": "silu"}, "swiglu"),
        ("kimi_k25", around("kimi_k2"), "swiglu"),
        ("glm4v_moe", around("Glm4vMoe_text"), "swiglu"),
        ("bailing_moe", {"hidden_act": "silu"}, "swiglu"),
        ("gemma4", {"final_logit_softcapping": 30, "attn_logit_softcapping": 50}, "geglu_tanh"),
        ("gemma4", {"vision_config": {"mlp_softcap": 5}}, "geglu_tanh"),
        ("laguna", {"moe_router_logit_softcapping": 30, "mlp_up_softcap": None}, "swiglu"),
        ("lfm2_moe", {"block_ffn_dim_multiplier": 1.5, "expert_capacity": 64}, "swiglu"),
    ],
)
def test_the_config_sets_the_activation(tmp_path, model_type, keys, computes):
    plan = plan_of(with_config(tmp_path, {"model_type": model_type, **keys}))
    assert str(plan.layers[0].expert_config) == computes
    assert not plan.warnings


@pytest.mark.parametrize(
    ("model_type", "keys", "said"),
    [
        (None, {"hidden_act": "silu"}, "no model_type"),
        ("mixtral", {"hidden_act": "xielu"}, "hidden_act 'xielu', an unknown activation"),
        ("mixtral", {"hidden_act": "swigluoai"}, "'swigluoai', an unknown activation"),
        ("kimi_linear", {"hidden_act": "situ"}, "'situ', an unknown activation"),
        ("kimi_linear", {"activation_situ_beta": 4}, "sets activation_situ_beta"),
        ("step3p5", {"hidden_act": "silu", "swiglu_limits": [0, 7]}, "sets swiglu_limits"),
        ("new", {"hidden_act": "silu", "expert_swiglu_limit_list": [4]}, "swiglu_limit_list"),
        ("qwen3_moe", {"swiglu_limit": 7}, "sets swiglu_limit"),
        ("laguna", {"moe_apply_router_weight_on_input": True}, "router_weight_on_input"),
        ("new", {"hidden_act": "silu"}, "model_type 'new', which fp4serve does not know"),
        ("new", {"hidden_act": "silu", "mlp_gate_softcap": 7}, "sets mlp_gate_softcap"),
        ("new", around("qwen3_moe"), "model_type 'new', which"),
        ("qwen3_vl_moe", around("new"), "model_type 'new', which"),
        ("kimi_k25", around("new", hidden_act="silu"), "model_type 'new', which"),
        ("kimi_k25", {"hidden_act": "silu"}, "model_type 'kimi_k25', which"),
        ("llama4", around("jamba"), "model_type 'llama4' around 'jamba'"),
        ("mixtral", {"moe_act": "gelu"}, "moe_act 'gelu', but mixtral models compute swiglu"),
        ("mixtral", {"ffn_config": {"act_fn": "relu"}}, "ffn_config.act_fn 'relu'"),
        ("bailing_moe", {"hidden_act": "gelu"}, "bailing_moe models compute swiglu"),
        ("minimax_m3_vl", {"swiglu_beta": 0}, "sets swiglu_beta"),
        ("deepseek_v4", {"block_configs": [{"swiglu_limit": 4}]}, "block_configs.swiglu_limit"),
        ("gpt_oss", {"hidden_act": "gelu"}, "gpt_oss models compute swiglu_oai"),
        ("deepseek_v4", {"swiglu_limit": "10"}, "swiglu_limit: limit must be a number"),
        ("deepseek_v4", {"swiglu_limit": -1}, "swiglu_limit: limit is -1"),
        ("nemotron_h", {}, "is a gate, but the config's relu2 takes none"),
    ],
)
def test_an_activation_is_never_guessed(tmp_path, model_type, keys, said):
    assert said in refusal(with_config(tmp_path, {"model_type": model_type, **keys}))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"mlp_gate_softcap": 7}, "mlp_gate_softcap"),
        ({"expert_logit_soft_cap": 7}, "expert_logit_soft_cap"),
        ({"ffn_output_clip": 7}, "ffn_output_clip"),
        ({"expert_limits": [0, 7]}, "expert_limits"),
        ({"swiglu_limits": [0, 7]}, "swiglu_limits"),
        ({"mlp_multipliers": [0.5, 2]}, "mlp_multipliers"),
        ({"moe_config": {"up_cap": 7}}, "moe_config.up_cap"),
        ({"expert_act": ["silu", "gelu"]}, "expert_act"),
    ],
)
@pytest.mark.parametrize("model_type", ["qwen3_moe", "new"])
def test_no_type_and_no_flag_excuses_a_variant(tmp_path, model_type, keys, named):
    folder = with_config(tmp_path, {"model_type": model_type, "hidden_act": "silu", **keys})
    assert named in refusal(folder)
    assert named in refusal(folder, expert_activation=StatedActivation("swiglu"))


@pytest.mark.parametrize(
    ("model_type", "keys", "stated", "computes"),
    [
        ("new", {}, ["swiglu"], "swiglu"),
        ("new", {"hidden_act": "silu"}, ["geglu_tanh"], "geglu_tanh"),
        ("new", {"swiglu_limit": 4.1}, ["swiglu", 4.1], "swiglu, limit 4.1"),
        ("new", {"swiglu_limit": 7, "swiglu_alpha": 1.702}, ["swiglu_oai"], "swiglu_oai"),
        ("new", around("llama4_text"), ["swiglu"], "swiglu, router weight on the input"),
        ("qwen3_vl_moe", around("new"), ["swiglu"], "swiglu"),
        ("minimax_m3_vl", {}, ["swiglu_oai"], "swiglu_oai, limit 7, alpha 1.702"),
    ],
)
def test_the_user_states_the_activation(tmp_path, model_type, keys, stated, computes):
    folder = with_config(tmp_path, {"model_type": model_type, **keys})
    plan = plan_of(folder, expert_activation=StatedActivation(*stated))
    assert str(plan.layers[0].expert_config) == computes
    assert ("model type 'new'" in "".join(plan.warnings)) == (model_type != "minimax_m3_vl")


@pytest.mark.parametrize(
    ("model_type", "keys", "stated", "said"),
    [
        ("qwen3_moe", {}, ["geglu"], "compute swiglu: leave the flag out"),
        ("deepseek_v4", {}, ["swiglu"], "compute swiglu, limit 10: leave the flag out"),
        ("minimax_m3_vl", {}, ["swiglu_oai", 7, 2], "alpha 1.702: leave the flag out"),
        ("new", around("gemma4_text"), ["swiglu"], "compute geglu_tanh: state that"),
        ("new", {"swiglu_limit": 7}, ["swiglu"], "must state the same limit"),
        ("new", {"swiglu_limit": 7}, ["swiglu", 10], "must state the same limit"),
        ("new", {"swiglu_alpha": 2}, ["swiglu_oai"], "must state the same alpha"),
        ("new", {}, ["silu"], "--expert-activation: activation is 'silu', not one of swiglu,"),
        ("new", {}, ["geglu", 7], "--expert-activation: limit is 7, but geglu takes none"),
        ("new", {}, ["relu2"], "is a gate"),
    ],
)
def test_a_stated_activation_that_cannot_be_right(tmp_path, model_type, keys, stated, said):
    folder = with_config(tmp_path, {"model_type": model_type, **keys})
    assert said in refusal(folder, expert_activation=StatedActivation(*stated))


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "new"},
        {"model_type": "bailing_moe"},
        {"model_type": "llama4", **around("new")},
    ],
)
def test_the_order_of_fused_halves_is_never_guessed(tmp_path, config):
    checkpoint = Checkpoint.copy_of("mo_llama4_w4a4")
    checkpoint.config = config
    said = refusal(checkpoint.save(tmp_path), expert_activation=StatedActivation("swiglu"))
    assert "in an order that is not known for model type" in said
