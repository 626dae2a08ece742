"""Writes a random ModelOpt NVFP4 checkpoint that has the dimensions of Qwen3-30B-A3B.

Its attention and experts each add little to a token. Tokens then stay unlike each other, so the
router spreads them, and one changed route does not change every later one.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from safetensors.torch import save_file
from torch import Tensor

HIDDEN, EXPERTS, TOP_K, INTERMEDIATE = 2048, 128, 8, 768
HEADS, KV_HEADS, HEAD_DIM, VOCABULARY = 32, 4, 128, 8192

_CODE_RMS = 2.926  # of the 16 e2m1 values
_SCALE_BYTES, _SCALE_RMS = (0x70, 0x7F), 276.0  # These are e4m3's 128 to 448.
_WRITERS = 8


def write(folder: Path, layers: int) -> Path:
    """A layer is the same whatever the number of layers."""

    def save(index: int) -> dict[str, str]:
        random = np.random.default_rng(index + 1)
        tensors = _layer(random, f"model.layers.{index}.") if index >= 0 else _ends(random)
        file = f"model-{index + 2:05}-of-{layers + 1:05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        return dict.fromkeys(tensors, file)

    folder.mkdir()
    with ThreadPoolExecutor(_WRITERS) as pool:
        files = {key: it for part in pool.map(save, range(-1, layers)) for key, it in part.items()}
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(_config(layers)))
    return folder


def _dense(random: Generator, rows: int, columns: int, gain: float = 1.0) -> Tensor:
    """It takes inputs of RMS 1 to outputs of RMS `gain`."""
    values = random.standard_normal((rows, columns), np.float32) * (gain / columns**0.5)
    return torch.from_numpy(values).bfloat16()


def _ones(size: int) -> Tensor:
    return torch.ones(size, dtype=torch.bfloat16)


def _ends(random: Generator) -> dict[str, Tensor]:
    return {
        "model.embed_tokens.weight": _dense(random, VOCABULARY, HIDDEN, HIDDEN**0.5),
        "model.norm.weight": _ones(HIDDEN),
        "lm_head.weight": _dense(random, VOCABULARY, HIDDEN, 3.0),
    }


def _layer(random: Generator, prefix: str) -> dict[str, Tensor]:
    tensors = {
        "input_layernorm.weight": _ones(HIDDEN),
        "post_attention_layernorm.weight": _ones(HIDDEN),
        "self_attn.q_norm.weight": _ones(HEAD_DIM),
        "self_attn.k_norm.weight": _ones(HEAD_DIM),
        "self_attn.q_proj.weight": _dense(random, HEADS * HEAD_DIM, HIDDEN),
        "self_attn.k_proj.weight": _dense(random, KV_HEADS * HEAD_DIM, HIDDEN),
        "self_attn.v_proj.weight": _dense(random, KV_HEADS * HEAD_DIM, HIDDEN),
        "self_attn.o_proj.weight": _dense(random, HIDDEN, HEADS * HEAD_DIM, 0.1),
        "mlp.gate.weight": _dense(random, EXPERTS, HIDDEN),
    }
    gains = random.uniform(0.8, 1.2, EXPERTS)  # Marlin needs gate and up to share a global scale.
    for name, n, k, gain in [
        ("gate", INTERMEDIATE, HIDDEN, 1.0),
        ("up", INTERMEDIATE, HIDDEN, 1.0),
        ("down", HIDDEN, INTERMEDIATE, 0.2),
    ]:
        codes = random.integers(2**64, size=(EXPERTS, n, k // 16), dtype=np.uint64).view(np.uint8)
        scales = random.integers(*_SCALE_BYTES, (EXPERTS, n, k // 16), dtype=np.uint8)
        stacks = {
            "weight": torch.from_numpy(codes),
            "weight_scale": torch.from_numpy(scales).view(torch.float8_e4m3fn),
            "weight_scale_2": torch.tensor(
                gain * gains / (_CODE_RMS * _SCALE_RMS * k**0.5)
            ).float(),
            "input_scale": torch.full((EXPERTS,), 16 / 2688),
        }
        for key, stack in stacks.items():
            tensors |= {f"mlp.experts.{e}.{name}_proj.{key}": it for e, it in enumerate(stack)}
    return {prefix + key: tensor for key, tensor in tensors.items()}


def _config(layers: int) -> dict[str, object]:
    unquantised = ["lm_head", "model.embed_tokens"]
    for index in range(layers):
        unquantised += [f"model.layers.{index}.mlp.gate", f"model.layers.{index}.self_attn*"]
    fp4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "bos_token_id": 1,
        "eos_token_id": 2,
        "head_dim": HEAD_DIM,
        "hidden_act": "silu",
        "hidden_size": HIDDEN,
        "max_position_embeddings": 40960,
        "moe_intermediate_size": INTERMEDIATE,
        "norm_topk_prob": True,
        "num_attention_heads": HEADS,
        "num_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        "num_hidden_layers": layers,
        "num_key_value_heads": KV_HEADS,
        "rope_parameters": {"rope_theta": 1e6, "rope_type": "default"},
        "vocab_size": VOCABULARY,
        "quantization_config": {
            "config_groups": {
                "group_0": {"input_activations": fp4, "weights": fp4, "targets": ["Linear"]}
            },
            "ignore": unquantised,
            "quant_algo": "NVFP4",
            "quant_method": "modelopt",
            "producer": {"name": "modelopt", "version": "0.47.0"},
        },
    }
