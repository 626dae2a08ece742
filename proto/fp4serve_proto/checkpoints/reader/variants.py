"""Refuses config keys that alter the experts' function in a way that fp4serve does not compute."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from fp4serve_kernels.runtime import check_activation
from fp4serve_proto.checkpoints.reader.config import ACTIVATION_KEY, ModelConfig
from fp4serve_proto.checkpoints.reader.errors import CheckpointError
from fp4serve_proto.checkpoints.reader.options import StatedActivation
from fp4serve_proto.checkpoints.recipes import CONFIG

_STATABLE = {"swiglu_limit": "limit", "swiglu_alpha": "alpha"}  # --expert-activation has these.
_FLOAT32_ROUNDING = 2**-23

_VARIANT_KEY = re.compile(
    r"glu_|situ_|clamp|soft_?cap|act(ivation)?_(limit|alpha|beta|clip|sparsity)"
    r"|(mlp|ffn|moe|experts?|gate|up)_(output_)?(caps?|capping|clip|limits?|multipliers?)($|_)"
    r"|router_weight_on_input"
)
_OTHER_MODULE_KEY = re.compile(
    r"share|attn|attention|qk|mamba|vision|audio|router(?!_weight_on_input)"
    r"|^(final_|output_|lm_head_)?logit"
)
_EXPERT_SECTION = re.compile(r"mlp|ffn|moe|expert|block|layer|text|llm|language|thinker")


def refuse_variants(config: ModelConfig, computed: StatedActivation | None, known: bool) -> None:
    """`computed` is what would be served, and `known` says that it came from a family's row."""
    used = _parameters(computed) if computed else {}
    for path, key, value in expert_settings(config.model):
        if not _is_variant(key, value, used.get(key)):
            continue
        if known or key not in _STATABLE:
            raise CheckpointError(
                f"{CONFIG} sets {path}, so the experts of this {config.model_types[-1]} model use "
                "a variant of their activation that fp4serve does not compute"
            )
        if computed:
            raise CheckpointError(
                f"{CONFIG} sets {path} to {value!r}, so --expert-activation must state the same "
                f"{_STATABLE[key]}, as in swiglu_oai,limit=7,alpha=1.702"
            )


def expert_settings(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    """Yield the path, the key and the value of everything that may concern the routed experts."""
    for key, value in section.items():
        if _OTHER_MODULE_KEY.search(key):
            continue
        yield prefix + key, key, value
        if _EXPERT_SECTION.search(key):
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, dict):
                    yield from expert_settings(each, f"{prefix}{key}.")


def _parameters(computed: StatedActivation) -> dict[str, float]:
    """Return the value that each of a config's keys has in the function that would be served."""
    whole = check_activation(*computed)
    if whole.name == "swiglu_oai":  # Beta is the 1 that it adds to up.
        return {"swiglu_limit": whole.limit, "swiglu_alpha": whole.alpha, "swiglu_beta": 1.0}
    return {"swiglu_limit": whole.limit} if computed.limit else {}


def _is_variant(key: str, value: Any, used: float | None) -> bool:
    if used and value is not None:
        return not (isinstance(value, int | float) and _is_close(value, used))
    values = value if isinstance(value, list) else [value]
    if ACTIVATION_KEY.fullmatch(key):  # One function is served for every layer.
        return any(each != values[0] for each in values[1:])
    return any(values) and bool(_VARIANT_KEY.search(key))


def _is_close(value: float, used: float) -> bool:
    """Only compare, because a config's integer may be too large for arithmetic with floats."""
    return used * (1 - _FLOAT32_ROUNDING) <= value <= used * (1 + _FLOAT32_ROUNDING)
