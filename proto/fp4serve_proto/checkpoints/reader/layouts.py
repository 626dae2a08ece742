"""The ways that producers name and arrange a layer's tensors. A new one is a row of LAYOUTS."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

EXPERT = "{}"  # This marks where an expert's number goes in a name.

Roles = tuple[str, ...]  # These projections are stacked along N in one matrix.
Stems = Mapping[Roles, str]  # It gives each matrix's name.


class Suffixes(NamedTuple):
    """The text after a stem in each kind of tensor's name. Only NVFP4 has the scales."""

    weights: str
    bias: str
    scales: str | None = None
    global_scale: str | None = None
    input_scale: str | None = None


class CheckpointLayout(NamedTuple):
    name: str
    stems: Stems  # Without EXPERT, a tensor stacks the experts along its first dimension.
    suffixes: Suffixes
    divides: bool = False  # Global and input scales are divisors.
    transposed: tuple[bool, ...] = (False,)  # True means [K, N]. Given both, the shapes decide.
    parent: str = r".+?"  # This regex matches the module that holds the stems.

    @property
    def quantized(self) -> bool:
        return self.suffixes.scales is not None

    @property
    def stacked(self) -> bool:
        return EXPERT not in self.stems["down",]

    @property
    def templates(self) -> set[str]:
        suffixes = [suffix for suffix in self.suffixes if suffix is not None]
        return {stem + suffix for stem in self.stems.values() for suffix in suffixes}


def _per_expert(gate: str, up: str, down: str) -> Stems:
    names = {"gate": gate, "up": up, "down": down}
    return {(role,): f"experts.{EXPERT}.{name}" for role, name in names.items()}


_SEPARATE = (_per_expert("gate_proj", "up_proj", "down_proj"), _per_expert("w1", "w3", "w2"))
_FUSED: Stems = {("gate", "up"): "experts.gate_up_proj", ("down",): "experts.down_proj"}
_UNGATED: Stems = {("up",): "experts.up_proj", ("down",): "experts.down_proj"}
_GRANITE: Stems = {("gate", "up"): "input_linear", ("down",): "output_linear"}

_LINEAR = Suffixes(".weight", ".bias")
_PARAMETER = Suffixes("", "_bias")
_MODELOPT = Suffixes(*_LINEAR[:2], ".weight_scale", ".weight_scale_2", ".input_scale")
_MODELOPT_FUSED = Suffixes(*_PARAMETER[:2], "_weight_scale", "_weight_scale_2", "_input_scale")
_COMPRESSED = Suffixes(
    ".weight_packed", ".bias", ".weight_scale", ".weight_global_scale", ".input_global_scale"
)

LAYOUTS = (
    *(CheckpointLayout("ModelOpt", stems, _MODELOPT) for stems in _SEPARATE),
    *(
        CheckpointLayout("compressed-tensors", stems, _COMPRESSED, divides=True)
        for stems in _SEPARATE
    ),
    CheckpointLayout("ModelOpt fused", _FUSED, _MODELOPT_FUSED, transposed=(True,)),
    *(CheckpointLayout("unquantised", stems, _LINEAR) for stems in _SEPARATE),
    CheckpointLayout("unquantised fused", _FUSED, _PARAMETER, transposed=(False, True)),
    CheckpointLayout("unquantised stacked", _UNGATED, _PARAMETER),
    CheckpointLayout("unquantised Granite", _GRANITE, _LINEAR, parent=r".+\.block_sparse_moe"),
)

_MEMBERS = [
    re.compile(rf"({parent})\.(({head})\..*)")
    for parent, head in dict.fromkeys(
        (layout.parent, stem.partition(".")[0])
        for layout in LAYOUTS
        for stem in layout.stems.values()
    )
]


def split_name(name: str) -> tuple[str, str] | None:
    """Split a routed expert's tensor name after its parent module. Other names give None."""
    for pattern in _MEMBERS:
        if match := pattern.fullmatch(name):
            return match[1], match[2]
    return None


def detect(templates: Collection[str]) -> CheckpointLayout:
    """Choose the layout that explains the most names. In a tie, the simplest one wins."""
    names = set(templates)
    return max(LAYOUTS, key=lambda it: (len(it.templates & names), -len(it.templates)))
