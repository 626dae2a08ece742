"""Tiny checkpoints, edited until vLLM can run them on a CPU."""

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
