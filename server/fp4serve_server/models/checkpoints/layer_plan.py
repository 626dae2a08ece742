"""Finds every tensor that one layer needs, and checks all that the headers can show."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fp4serve_kernels.runtime import MAX_GROUPS
from fp4serve_server.models.checkpoints import shapes
from fp4serve_server.models.checkpoints.errors import CheckpointError, ValidationErrors
from fp4serve_server.models.checkpoints.families import ExpertConfig
from fp4serve_server.models.checkpoints.index import LayerKeys
from fp4serve_server.models.checkpoints.layouts import CheckpointLayout
from fp4serve_server.models.checkpoints.options import LoadOptions
from fp4serve_server.models.checkpoints.safetensors_file import StoredTensor
from fp4serve_server.models.checkpoints.schemes import Schemes

_USE_16_BITS = "ask for 16-bit activations (--activations 16bit)"
_ONLY_NVFP4 = "fp4serve serves only plain NVFP4"
_UNSUPPORTED = {
    r"pre_quant_scale": "AWQ",
    r"svdquant|lora": "SVD or LoRA",
    r"(_blocks|_proj_scales|\.scale)$": "MXFP4",
    r"transform|rotation|hadamard": "rotations",
    r"qweight|qzeros|g_idx|zero_point|weight_shape": "integer quantisation, such as AWQ or GPTQ",
}


class Matrices(NamedTuple):
    """One module's tensors. Each field has an entry for every served expert, or is empty."""

    roles: tuple[str, ...]  # These projections are stacked along N.
    weights: Sequence[StoredTensor]
    bias: Sequence[StoredTensor] = ()
    scales: Sequence[StoredTensor] = ()
    global_scale: Sequence[StoredTensor] = ()
    # For gate and up, this covers the experts of every shard, so that the shards agree on it.
    input_scale: Sequence[StoredTensor] = ()


@dataclass(frozen=True)
class LayerPlan:
    name: str
    layout: CheckpointLayout
    shape: shapes.LayerShape
    experts: range  # These are the ones that are served.
    expert_config: ExpertConfig
    activations: str  # "fp4" or "16bit"
    activations_reason: str
    matrices: Sequence[Matrices]

    @property
    def format(self) -> str:
        if self.layout.quantized:
            return self.layout.name
        return f"{self.matrices[0].weights[0].dtype}, quantised at load"


def plan_layer(keys: LayerKeys, schemes: Schemes, options: LoadOptions) -> LayerPlan:
    layout = keys.layout
    expert_config = keys.expert_config
    _check_names(keys, expert_config)
    weight_only = layout.quantized and schemes.check(keys.name)
    activations, reason = _choose_activations(keys, weight_only, options.activations)

    shape = shapes.infer_shape(keys)
    all_experts = range(shapes.count_experts(keys, shape.experts))
    served = _choose_experts(keys.name, all_experts, options)
    faults = ValidationErrors()

    def gather(roles: tuple[str, ...], kind: str) -> list[StoredTensor]:
        experts = all_experts if kind == "input_scale" and "down" not in roles else served
        tensors = []
        for module in keys.modules(keys.stems[roles], experts):
            name = module + getattr(layout.suffixes, kind)
            with faults.collect():
                stored = keys.files.tensor(name)
                if stored is None:
                    remedy = f": to load without it, {_USE_16_BITS}" * (kind == "input_scale")
                    raise CheckpointError(f"{name} is missing{remedy}")
                shapes.check_tensor(stored, kind, roles, shape, layout)
                tensors += _unstack(stored, experts, shape) if layout.stacked else [stored]
        return tensors

    kinds = ["weights", *["scales", "global_scale"] * layout.quantized]
    kinds += ["input_scale"] * (activations == "fp4")
    always_biased = expert_config.family is not None and expert_config.family.biases
    matrices = []
    for roles, stem in keys.stems.items():
        biased = always_biased or stem + layout.suffixes.bias in keys.templates
        tensors = {kind: gather(roles, kind) for kind in kinds + ["bias"] * biased}
        matrices.append(Matrices(roles, **tensors))
    faults.raise_any(keys.name)
    shapes.check_shape(keys.name, shape, keys.config)
    return LayerPlan(keys.name, layout, shape, served, expert_config, activations, reason, matrices)


def _unstack(stored: StoredTensor, experts: range, shape: shapes.LayerShape) -> list[StoredTensor]:
    one_for_all = stored.shape[:1] != (shape.experts,)
    return [stored if one_for_all else stored.select(expert) for expert in experts]


def _check_names(keys: LayerKeys, expert_config: ExpertConfig) -> None:
    faults = ValidationErrors()
    for name in keys.unknown:
        for pattern, method in _UNSUPPORTED.items():
            if re.search(pattern, name):
                raise CheckpointError(f"{name} belongs to {method}: {_ONLY_NVFP4}")
        faults.append(
            f"{name} is an unknown tensor among {keys.layout.name} experts, and leaving it out "
            "could change the result"
        )
    faults.raise_any(keys.name)

    stems = keys.layout.stems
    gates = tuple(stem for roles, stem in stems.items() if "gate" in roles)
    gate = next((name for it, name in keys.templates.items() if it.startswith(gates)), None)
    if gate and not expert_config.gated:
        raise CheckpointError(f"{gate} is a gate, but the config's {expert_config} takes none")
    if expert_config.gated and not gates:
        raise CheckpointError(
            f"{keys.name} has no gate, and the config's {expert_config} needs one"
        )
    if expert_config.family is None and ("gate", "up") in stems:
        raise CheckpointError(
            f"{gate or keys.name} holds gate and up, in an order that is not known for model "
            f"type {expert_config.model_type!r}: export each expert's projections separately"
        )


def _choose_activations(keys: LayerKeys, weight_only: bool, asked: str) -> tuple[str, str]:
    if asked == "16bit":
        return asked, "as asked"
    if not keys.layout.quantized:
        reason = "quantising at load gives no input scales"
    elif weight_only:
        reason = "the checkpoint is weight-only"
    elif not keys.has(keys.layout.suffixes.input_scale):
        reason = "the checkpoint has no input scales"
    else:
        return "fp4", "as asked" if asked == "fp4" else "the checkpoint has input scales"
    if asked == "fp4":
        raise CheckpointError(
            f"--activations fp4 cannot be used for {keys.name}, since {reason}: leave the flag "
            f"out, or {_USE_16_BITS}"
        )
    return "16bit", reason


def _choose_experts(name: str, all_experts: range, options: LoadOptions) -> range:
    served = options.experts or options.expert_partition.of(all_experts, f"experts in {name}")
    if served.stop > all_experts.stop:
        raise CheckpointError(
            f"--experts runs to {served[-1]}, but {name} has experts 0-{all_experts[-1]}"
        )
    if len(served) > MAX_GROUPS:
        raise CheckpointError(
            f"{name} would have {len(served)} experts, and the limit is {MAX_GROUPS}: share them "
            "between servers with --shards or --experts"
        )
    return served
