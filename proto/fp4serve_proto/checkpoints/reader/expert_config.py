"""Works out what a model's experts compute, from its config or else from the user's word."""

from itertools import filterfalse
from typing import Any, NamedTuple

from fp4serve_kernels.runtime import check_activation
from fp4serve_proto.checkpoints.reader.config import ACTIVATION_KEY, ModelConfig
from fp4serve_proto.checkpoints.reader.errors import CheckpointError, as_checkpoint_error
from fp4serve_proto.checkpoints.reader.families import (
    SPELLINGS,
    Family,
    activation_named,
    family_of,
    is_wrapper,
)
from fp4serve_proto.checkpoints.reader.options import StatedActivation
from fp4serve_proto.checkpoints.reader.variants import expert_settings, refuse_variants
from fp4serve_proto.checkpoints.recipes import CONFIG

_FLAG = "--expert-activation"


class ExpertConfig(NamedTuple):
    activation: str
    limit: float | None
    alpha: float | None
    model_type: str
    family: Family
    unknown_type: str | None  # The activation of this model type rests on the user's word.

    @property
    def gated(self) -> bool:
        return check_activation(self.activation, self.limit, self.alpha).gated

    def __str__(self) -> str:
        details = [f"{name} {v:g}" for name in ("limit", "alpha") if (v := getattr(self, name))]
        details += ["router weight on the input"] * self.family.router_weight_on_input
        return ", ".join([self.activation, *details])


def read_expert_config(config: ModelConfig, stated: StatedActivation | None) -> ExpertConfig:
    if not config.model_types:
        raise CheckpointError(f"{CONFIG} has no model_type, which says what the experts compute")
    if stated:
        with as_checkpoint_error(f"{_FLAG}: "):
            check_activation(*stated)
    # Neither type vouches for the other: a new wrapper may alter its language model.
    *outer, model_type = config.model_types
    deciding = [model_type, *filterfalse(is_wrapper, outer)]
    unknown = next(filterfalse(family_of, deciding), None)
    family = _family(config.model_types)
    computed = _from_config(config, family, model_type) if family else stated
    refuse_variants(config, computed, known=family is not None)
    if computed is None or (unknown and not stated):
        raise CheckpointError(
            f"{CONFIG} has model_type {unknown!r}, which fp4serve does not know, and a config does "
            "not always say what its experts compute. Find their function in the model's code, and "
            f"state it, as in {_FLAG} swiglu"
        )
    family = family or Family()
    if not family_of(model_type):
        family = family._replace(interleaved=None)
    found = ExpertConfig(*computed, model_type, family, unknown)
    if stated and _with_defaults(stated) != _with_defaults(computed):
        raise CheckpointError(
            f"{_FLAG} contradicts {CONFIG}, by which the experts of this {model_type} model "
            f"compute {found}: " + ("state that" if unknown else "leave the flag out")
        )
    return found


def _with_defaults(function: StatedActivation) -> str:
    """Six digits hide the rounding to float32, which a default has not been through."""
    name, limit, alpha = check_activation(*function)
    return f"{name} {limit:g} {alpha:g}"


def _family(model_types: tuple[str, ...]) -> Family | None:
    families = [family for family in map(family_of, model_types) if family]
    if families and families[0] != families[-1]:
        raise CheckpointError(
            f"{CONFIG} has model_type {model_types[0]!r} around {model_types[-1]!r}, and their "
            "experts compute different things: correct the one that is wrong"
        )
    return families[0] if families else None


def _from_config(config: ModelConfig, family: Family, model_type: str) -> StatedActivation:
    activation = _activation(config, family, model_type)
    for path, key, value in expert_settings(config.model):
        # Many configs carry a hidden_act that their experts never read.
        is_rival = ACTIVATION_KEY.fullmatch(key) and path not in (family.key, "hidden_act")
        if is_rival and value and activation_named(value) != activation:
            raise _other_activation(path, value, model_type, activation)
    given = {key: config.model.get(key, default) for key, default in family.parameters.items()}
    limit = given.get("swiglu_limit")
    alpha = given.get("swiglu_alpha")
    if activation == "swiglu" and limit == 0:  # This is how a config turns the clamp off.
        limit = None
    with as_checkpoint_error(f"{CONFIG}, at {' or '.join(given)}: "):
        check_activation(activation, limit, alpha)
    return StatedActivation(activation, limit, alpha)


def _activation(config: ModelConfig, family: Family, model_type: str) -> str:
    key = family.key or "hidden_act"
    given = config.model.get(key)
    if given is None or (given, family.activation) == ("swigluoai", "swiglu_oai"):
        return family.activation
    if (named := activation_named(given)) is None:
        raise CheckpointError(
            f"{CONFIG} has {key} {str(given)!r}, an unknown activation: fp4serve computes "
            f"{', '.join(SPELLINGS)}"
        )
    if family.key is None and named != "swiglu":
        raise _other_activation(key, given, model_type, family.activation)
    return named if family.key else family.activation


def _other_activation(key: str, value: Any, model_type: str, activation: str) -> CheckpointError:
    return CheckpointError(
        f"{CONFIG} has {key} {value!r}, but {model_type} models compute {activation}"
    )
