"""Tiny checkpoints, edited until vLLM can run them on a CPU."""

import copy
import re

from tests.integrations.models import Draft

QWEN = "mo_qwen3_w4a4"


def qwen():
    """It has a second layer, for a second pipeline stage, whose experts are in another order."""
    draft = Draft.of("ct_qwen3_w4a4")
    for key, tensor in list(draft.tensors.items()):
        if ".layers.0." in key:
            moved = re.sub(r"(?<=experts\.)\d", lambda id_: str(3 - int(id_[0])), key)
            draft.tensors[moved.replace(".layers.0.", ".layers.1.")] = tensor
    draft.config["num_hidden_layers"] = 2
    draft.config["quantization_config"]["ignore"] += ["re:.*self_attn.*", "re:.*mlp.gate$"]
    return draft


def deepseek():
    """Only its routed experts are left in NVFP4, for which vLLM has no CPU kernels."""
    draft = Draft.of("ct_dsv3_w4a4").dequantised(only="shared_experts").dequantised(only="layers.0")
    dense = ["re:.*shared_experts.*", "re:.*layers.0.*", "re:.*self_attn.*"]
    draft.config["quantization_config"]["ignore"] += dense
    draft.config |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # DeepSeek has these.
    return draft


def kimi():
    """Returns DeepSeek under Kimi-Linear's names and without attention, and its reference."""
    reference = deepseek()
    tensors = {}
    for key, tensor in reference.tensors.items():
        if "self_attn.o_proj" in key:
            tensor.zero_()
        if "self_attn" not in key:
            for old, new in {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}.items():
                key = re.sub(rf"(\.experts\.\d\.){old}", rf"\g<1>{new}", key)
            tensors[key.replace("layers.1.mlp", "layers.1.block_sparse_moe")] = tensor
    renamed = {
        "num_experts": "n_routed_experts",
        "num_experts_per_token": "num_experts_per_tok",
        "num_shared_experts": "n_shared_experts",
        "num_expert_group": "n_group",
    }
    config = copy.deepcopy(reference.config)
    config |= {new: config.pop(old) for new, old in renamed.items()}
    config |= {"model_type": "kimi_linear", "architectures": ["KimiLinearForCausalLM"]}
    config |= {"mla_use_nope": True, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    config["layer_types"] = ["full_attention"] * 2
    config["quantization_config"]["ignore"].append("re:.*moe.gate$")
    return Draft(config, tensors), reference
