"""The contents of config.json, and the quantisation recipes in it and beside it."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from fp4serve_proto.checkpoints.reader.errors import CheckpointError, as_checkpoint_error
from fp4serve_proto.checkpoints.reader.files import CheckpointFiles
from fp4serve_proto.checkpoints.recipes import CONFIG, Section, read_recipes

ACTIVATION_KEY = re.compile(r"((moe|expert|mlp|ffn)_)?(hidden_)?act(ivation)?(_fn|_function)?")

_NESTINGS = ("text_config", "llm_config", "language_config")
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_OTHER_MODEL = re.compile(r"vision|visual|audio|sound|speech")


@dataclass(frozen=True)
class ModelConfig:
    model: dict[str, Any]  # The language model's keys override those at the top level.
    model_types: tuple[str, ...]  # The whole model's type comes before the language model's.
    recipes: list[Section]  # These may apply to the language model.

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
    whole = Section(CONFIG, (), top)
    with as_checkpoint_error():
        recipes = read_recipes(lambda file: top if file == CONFIG else files.json(file))
        nesting = next((key for key in _NESTINGS if whole.child(key).entries), None)
    recipes = [each for each in recipes if not _OTHER_MODEL.search(".".join(each.path))]
    text = top[nesting] if nesting else {}
    types = tuple(str(each["model_type"]) for each in (top, text) if each.get("model_type"))
    if text:  # An activation named outside the language model belongs to another module.
        top = {k: v for k, v in top.items() if k != nesting and not ACTIVATION_KEY.fullmatch(k)}
    return ModelConfig(top | text, types, recipes)


def _for_layer(value: Any, layer: int) -> Any:
    if isinstance(value, list):
        return value[layer] if layer < len(value) else None
    return value
