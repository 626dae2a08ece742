"""What config.json and hf_quant_config.json say."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from fp4serve_server.models.checkpoints.errors import CheckpointError
from fp4serve_server.models.checkpoints.files import CONFIG, QUANT_CONFIG, CheckpointFiles

Section = dict[str, Any]

NAMES_ACTIVATION = re.compile(r"((moe|expert|mlp|ffn)_)?(hidden_)?act(ivation)?(_fn|_function)?")

_NESTINGS = ("text_config", "llm_config", "language_config")
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_RECIPES = ("quantization_config", "compression_config")
_DRAFT = re.compile(r"mtp|nextn|draft")


@dataclass(frozen=True)
class ModelConfig:
    model: Section  # the language model's keys, over those at the top level
    model_types: tuple[str, ...]  # the whole model's, then the language model's
    quantization: list[tuple[str, Section]]  # each description, after the file that it is in

    def expert_count(self, layer: int) -> int | None:
        own = _of_layer(self.model.get("block_configs"), layer)
        for section in (own if isinstance(own, dict) else {}, self.model):
            for key in _EXPERT_COUNTS:
                if isinstance(count := _of_layer(section.get(key), layer), int) and count > 0:
                    return count
        return None

    @functools.cached_property
    def widths(self) -> set[int]:
        """What H may be: some models' experts work on a narrower, latent state."""
        if not isinstance(self.model.get("hidden_size"), int):
            return set()
        named = (v for k, v in self.model.items() if k.endswith(("hidden_size", "latent_size")))
        return {width for width in named if isinstance(width, int)}

    def is_draft(self, name: str, layer: int) -> bool:
        """Layers that predict further tokens have a name of their own, or follow the last."""
        layers = self.model.get("num_hidden_layers")
        return bool(_DRAFT.search(name)) or (isinstance(layers, int) and layer >= layers)


def read_config(files: CheckpointFiles) -> ModelConfig:
    if (top := files.json(CONFIG)) is None:
        raise CheckpointError(
            f"{files.repo or files.folder} has no {CONFIG}, which says what the experts compute"
        )
    text = next(filter(None, (section(top, key, CONFIG) for key in _NESTINGS)), {})
    types = tuple(str(each["model_type"]) for each in (top, text) if each.get("model_type"))
    quantization = [(CONFIG, section(each, k, CONFIG)) for each in (text, top) for k in _RECIPES]
    own = files.json(QUANT_CONFIG) or {}
    quantization.append((QUANT_CONFIG, section(own, "quantization", QUANT_CONFIG) or own))
    if text:  # an activation outside it is some other module's
        top = {key: value for key, value in top.items() if not NAMES_ACTIVATION.fullmatch(key)}
    return ModelConfig(top | text, types, [each for each in quantization if each[1]])


def section(parent: Section, key: str, file: str) -> Section:
    """Empty if it is absent or null."""
    if not isinstance(found := parent.get(key) or {}, dict):
        raise CheckpointError(f"{file}: {key} must be a JSON object, not {found!r:.40}")
    return found


def _of_layer(value: Any, layer: int) -> Any:
    if isinstance(value, list):
        return value[layer] if layer < len(value) else None
    return value
