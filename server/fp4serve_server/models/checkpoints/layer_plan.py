"""Finding every tensor that one layer needs, and checking all that headers can show."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fp4serve_kernels.runtime import MAX_GROUPS
from fp4serve_server.models.checkpoints import shapes
from fp4serve_server.models.checkpoints.config import ModelConfig
from fp4serve_server.models.checkpoints.errors import CheckpointError, ValidationErrors
from fp4serve_server.models.checkpoints.families import ExpertConfig
from fp4serve_server.models.checkpoints.files import CheckpointFiles
from fp4serve_server.models.checkpoints.index import LayerKeys
from fp4serve_server.models.checkpoints.layouts import CheckpointLayout, Stems
from fp4serve_server.models.checkpoints.options import LoadOptions
from fp4serve_server.models.checkpoints.safetensors_file import StoredTensor
from fp4serve_server.models.checkpoints.schemes import Schemes
from fp4serve_server.models.checkpoints.shapes import LayerShape

_USE_16_BITS = "ask for 16-bit activations (--activations 16bit)"
_FOREIGN = {
    r"pre_quant_scale": "AWQ",
    r"svdquant|lora": "SVD or LoRA",
    r"(_blocks|_proj_scales|\.scale)$": "MXFP4",
    r"transform|rotation|hadamard": "rotations",
    r"qweight|qzeros|g_idx|zero_point|weight_shape": "integer quantisation, such as AWQ or GPTQ",
}


class Matrices(NamedTuple):
    """One stem's tensors: an entry for each expert that is served, or none at all."""

    roles: tuple[str, ...]  # the projections along N
    weights: Sequence[StoredTensor]
    bias: Sequence[StoredTensor] = ()
    scales: Sequence[StoredTensor] = ()
    global_scale: Sequence[StoredTensor] = ()
    input_scale: Sequence[
        StoredTensor
    ] = ()  # of gate and up, for every expert, so that shards agree


@dataclass(frozen=True)
class LayerPlan:
    name: str
    layout: CheckpointLayout
    geometry: LayerShape
    experts: range  # those that are served
    computation: ExpertConfig
    activations: str  # "fp4" or "16bit"
    reason: str  # for those
    matrices: Sequence[Matrices]

    @property
    def format(self) -> str:
        if self.layout.quantized:
            return self.layout.name
        return f"{self.matrices[0].weights[0].dtype}, quantised at load"


def listed_as(found: LayerKeys, computation: ExpertConfig) -> list[str]:
    """The names that a config may know the layer by."""
    return [found.parent, found.name, *(name for _, name in _present(found, computation))]


def plan_layer(
    found: LayerKeys,
    files: CheckpointFiles,
    config: ModelConfig,
    schemes: Schemes,
    computation: ExpertConfig,
    options: LoadOptions,
) -> LayerPlan:
    layout, stems = found.layout, _stems(found, computation)
    _check_names(found, computation)
    weight_only = layout.quantized and schemes.check(found.name)
    activations, reason = _choose_activations(found, weight_only, options.activations)

    geometry = shapes.measure(found, _present(found, computation), files, config)
    everyone = range(shapes.count_experts(found, geometry.experts, files, config))
    served = _choose_experts(found.name, everyone, options)
    faults = ValidationErrors()

    def gather(roles: tuple[str, ...], kind: str) -> list[StoredTensor]:
        experts = everyone if kind == "input_scale" and "down" not in roles else served
        tensors = []
        for module in _modules(found, stems[roles], experts):
            name = module + getattr(layout.suffixes, kind)
            with faults.collect():
                if (stored := files.stored(name)) is None:
                    remedy = f": to load without it, {_USE_16_BITS}" * (kind == "input_scale")
                    raise CheckpointError(f"{name} is missing{remedy}")
                shapes.check_tensor(stored, kind, roles, geometry, layout)
                tensors += _unstack(stored, experts, geometry) if layout.stacked else [stored]
        return tensors

    kinds = ["weights", *["scales", "global_scale"] * layout.quantized]
    kinds += ["input_scale"] * (activations == "fp4")
    always_biased = computation.family is not None and computation.family.biases
    matrices = []
    for roles, stem in stems.items():
        biased = always_biased or stem + layout.suffixes.bias in found.tails
        tensors = {kind: gather(roles, kind) for kind in kinds + ["bias"] * biased}
        matrices.append(Matrices(roles, **tensors))
    faults.raise_any(found.name)
    shapes.check_geometry(found.name, geometry, config)
    return LayerPlan(
        found.name, layout, geometry, served, computation, activations, reason, matrices
    )


def _stems(found: LayerKeys, computation: ExpertConfig) -> Stems:
    return {
        r: stem for r, stem in found.layout.stems.items() if computation.gated or r != ("gate",)
    }


def _modules(found: LayerKeys, stem: str, experts: Sequence[int]) -> list[str]:
    return [f"{found.parent}.{stem.format(e)}" for e in ([0] if found.layout.stacked else experts)]


def _present(found: LayerKeys, computation: ExpertConfig) -> list[tuple[tuple[str, ...], str]]:
    """The modules of the experts that are on disk, each after its projections."""
    stems, numbers = _stems(found, computation), sorted(found.numbers)
    return [(roles, name) for roles in stems for name in _modules(found, stems[roles], numbers)]


def _unstack(stored: StoredTensor, experts: range, geometry: LayerShape) -> list[StoredTensor]:
    one_for_all = stored.shape[:1] != (geometry.experts,)
    return [stored if one_for_all else stored.at(expert) for expert in experts]


def _check_names(found: LayerKeys, computation: ExpertConfig) -> None:
    faults = ValidationErrors()
    for name in found.unknown:
        if method := next((m for pattern, m in _FOREIGN.items() if re.search(pattern, name)), None):
            raise CheckpointError(f"{name} belongs to {method}: fp4serve serves only plain NVFP4")
        faults.append(
            f"{name} is an unknown tensor among {found.layout.name} experts, and leaving it out "
            "could change the result"
        )
    faults.raise_any(found.name)

    stems = found.layout.stems
    gates = [stem for roles, stem in stems.items() if "gate" in roles]
    gate = next((name for tail, name in found.tails.items() if tail.startswith(tuple(gates))), None)
    if gate and not computation.gated:
        raise CheckpointError(f"{gate} is a gate, but the config's {computation} takes none")
    if computation.gated and not gates:
        raise CheckpointError(f"{found.name} has no gate, and the config's {computation} needs one")
    if computation.family is None and ("gate", "up") in stems:
        raise CheckpointError(
            f"{gate or found.name} holds gate and up, in an order that is not known for model "
            f"type {computation.model_type!r}: export each expert's projections separately"
        )


def _choose_activations(found: LayerKeys, weight_only: bool, asked: str) -> tuple[str, str]:
    if asked == "16bit":
        return asked, "as asked"
    if not found.layout.quantized:
        reason = "quantising at load gives no input scales"
    elif weight_only:
        reason = "the checkpoint is weight-only"
    elif not found.has(found.layout.suffixes.input_scale):
        reason = "the checkpoint has no input scales"
    else:
        return "fp4", "as asked" if asked == "fp4" else "the checkpoint has input scales"
    if asked == "fp4":
        raise CheckpointError(
            f"--activations fp4 cannot be used for {found.name}, since {reason}: leave the flag "
            f"out, or {_USE_16_BITS}"
        )
    return "16bit", reason


def _choose_experts(name: str, everyone: range, options: LoadOptions) -> range:
    served = options.experts or options.expert_partition.of(everyone, f"experts in {name}")
    if served.stop > everyone.stop:
        raise CheckpointError(
            f"--experts runs to {served[-1]}, but {name} has experts 0-{everyone[-1]}"
        )
    if len(served) > MAX_GROUPS:
        raise CheckpointError(
            f"{name} would have {len(served)} experts, and the limit is {MAX_GROUPS}: share them "
            "between servers with --shards or --experts"
        )
    return served
