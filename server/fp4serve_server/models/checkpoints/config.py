"""The contents of config.json and hf_quant_config.json."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from fp4serve_server.models.checkpoints.errors import CheckpointError
from fp4serve_server.models.checkpoints.files import CONFIG, QUANT_CONFIG, CheckpointFiles

Section = dict[str, Any]

ACTIVATION_KEY = re.compile(r"((moe|expert|mlp|ffn)_)?(hidden_)?act(ivation)?(_fn|_function)?")

_NESTINGS = ("text_config", "llm_config", "language_config")
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_RECIPES = ("quantization_config", "compression_config")


@dataclass(frozen=True)
class ModelConfig:
    model: Section  # The language model's keys override those at the top level.
    model_types: tuple[str, ...]  # The whole model's type comes before the language model's.
    quantization: list[tuple[str, Section]]  # (file, recipe)

    def expert_count(self, layer: int) -> int | None:
        own = _for_layer(self.model.get("block_configs"), layer)
        for section in (own if isinstance(own, dict) else {}, self.model):
            for key in _EXPERT_COUNTS:
                count = _for_layer(section.get(key), layer)
                if isinstance(count, int) and count > 0:
                    return count
        return None

    @functools.cached_property
    def widths(self) -> set[int]:
        """Return the possible hidden sizes. Some models' experts work on a narrower latent."""
        if not isinstance(self.model.get("hidden_size"), int):
            return set()
        named = (v for k, v in self.model.items() if k.endswith(("hidden_size", "latent_size")))
        return {width for width in named if isinstance(width, int)}


def read_config(files: CheckpointFiles) -> ModelConfig:
    top = files.json(CONFIG)
    if top is None:
        raise CheckpointError(
            f"{files.repo or files.folder} has no {CONFIG}, which says what the experts compute"
        )
    text = next(filter(None, (section(top, key, CONFIG) for key in _NESTINGS)), {})
    types = tuple(str(each["model_type"]) for each in (top, text) if each.get("model_type"))
    quantization = [(CONFIG, section(each, k, CONFIG)) for each in (text, top) for k in _RECIPES]
    own = files.json(QUANT_CONFIG) or {}
    quantization.append((QUANT_CONFIG, section(own, "quantization", QUANT_CONFIG) or own))
    if text:  # An activation named outside the language model belongs to another module.
        top = {key: value for key, value in top.items() if not ACTIVATION_KEY.fullmatch(key)}
    return ModelConfig(top | text, types, [each for each in quantization if each[1]])


def section(parent: Section, key: str, file: str) -> Section:
    value = parent.get(key) or {}
    if not isinstance(value, dict):
        raise CheckpointError(f"{file}: {key} must be a JSON object, not {value!r:.40}")
    return value


def _for_layer(value: Any, layer: int) -> Any:
    if isinstance(value, list):
        return value[layer] if layer < len(value) else None
    return value
