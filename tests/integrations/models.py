"""Edits checkpoints and builds their dense equivalents, sharing no code with any loader."""

import json
import re
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

from fp4serve_kernels import NVFP4Tensor
from tests.support.checkpoints import DATA
from tests.support.reference import E2M1, values

NAMES = sorted(path.parent.name for path in DATA.glob("*/config.json"))
PROMPT = torch.arange(5, 125, 5)[None]

_SCALES = re.compile(r"(weight|input)_(global_)?scale(_2)?$")


@dataclass
class Draft:
    config: dict
    tensors: dict

    @classmethod
    def of(cls, folder):
        config = json.loads((DATA / folder / "config.json").read_text())
        return cls(config, load_file(DATA / folder / "model.safetensors"))

    def save(self, folder, shard_of=None):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        files = {key: shard_of(key) if shard_of else "model.safetensors" for key in self.tensors}
        for file in set(files.values()):
            held = {key: self.tensors[key].clone() for key in files if files[key] == file}
            save_file(held, folder / file, {"format": "pt"})
        if shard_of:
            index = {"metadata": {}, "weight_map": files}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder

    def dequantised(self, only=""):
        """The linears whose names contain `only` become float32."""
        tensors = {}
        for key, tensor in self.tensors.items():
            if only in key and tensor.dtype == torch.uint8:
                tensors[key.removesuffix("_packed")] = self._values(key).float().contiguous()
            elif not (only in key and _SCALES.search(key)):
                tensors[key] = tensor
        return Draft(dict(self.config), tensors)

    def dense_model(self, folder):
        """Load with stock transformers, in float32."""
        from transformers import AutoModelForCausalLM

        dense = self.dequantised()
        dense.config.pop("quantization_config", None)
        model, info = AutoModelForCausalLM.from_pretrained(
            dense.save(folder), dtype=torch.float32, output_loading_info=True
        )
        assert not any(info.values())
        return model.requires_grad_(False)

    def _values(self, key):
        held = self.tensors
        if key.endswith("_packed"):
            stem = key.removesuffix("_packed")
            matrix = NVFP4Tensor(held[key], held[f"{stem}_scale"])
            return values(matrix) / held[f"{stem}_global_scale"]
        if key.endswith(".weight"):
            return values(NVFP4Tensor(held[key], held[f"{key}_scale"])) * held[f"{key}_scale_2"]
        matrices = NVFP4Tensor(held[key].mT, held[f"{key}_weight_scale"].mT)
        return values(matrices).mT * held[f"{key}_weight_scale_2"]


def logits(model, tokens=PROMPT):
    with torch.no_grad():
        return model(tokens.to(model.device)).logits[0].float().cpu()


def logits_without_experts(model, tokens=PROMPT):
    """How far these are from the true ones is the yardstick for an error in the experts."""
    hooks = [
        module.register_forward_hook(lambda module, inputs, out: out * 0)
        for path, module in model.named_modules()
        if path.endswith(".experts")
    ]
    result = logits(model, tokens)
    for hook in hooks:
        hook.remove()
    return result


def error(got, model):
    """The error is a share of all that the experts add to a dense model's logits."""
    expected = logits(model)
    return (got - expected).norm() / (logits_without_experts(model) - expected).norm()


def tiny_granite():
    """The tensors are bfloat16, and have the names that IBM publishes."""
    sizes = {"hidden_size": 64, "intermediate_size": 32, "vocab_size": 128}
    counts = {"num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": 4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    family = {"model_type": "granitemoe", "architectures": ["GraniteMoeForCausalLM"]}
    config = {**family, **sizes, **counts, **heads, "dtype": "bfloat16"}
    shapes = {"model.embed_tokens": (128, 64), "model.norm": (64,), "lm_head": (128, 64)}
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{layer}.self_attn.{name}_proj": (64, 64) for name in "qkvo"}
        shapes |= {f"{layer}.{name}_layernorm": (64,) for name in ("input", "post_attention")}
        moe = {"input_linear": (4, 64, 64), "output_linear": (4, 64, 32), "router.layer": (4, 64)}
        shapes |= {f"{layer}.block_sparse_moe.{name}": shape for name, shape in moe.items()}
    tensors = {
        f"{name}.weight": torch.randn(shape) / (20 if "attn" in name else 8) + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    for key, tensor in tensors.items():
        if tensor.ndim == 3:  # NVFP4 holds these exactly, so --quantize loses nothing.
            codes = E2M1[torch.randint(16, tensor.shape)]
            codes[..., ::16] = 6
            tensors[key] = codes / 16
    return Draft(config, {key: tensor.bfloat16() for key, tensor in tensors.items()})
