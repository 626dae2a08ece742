"""How producers name and arrange a layer's tensors. A new layout is a row of LAYOUTS."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

EXPERT = "{}"  # where an expert's number goes in a name

Stems = Mapping[tuple[str, ...], str]  # from the projections that a matrix holds, to its name


class Suffixes(NamedTuple):
    """What follows a stem in the name of each kind of tensor."""

    weights: str
    bias: str
    scales: str | None = None  # this, and those below, only where the weights are NVFP4
    global_scale: str | None = None
    input_scale: str | None = None


class CheckpointLayout(NamedTuple):
    name: str
    stems: Stems  # without EXPERT, each tensor has the experts along its first dimension
    suffixes: Suffixes
    divides: bool = False  # global and input scales are divisors
    transposed: tuple[bool, ...] = (False,)  # whether matrices are [K, N]: shapes choose of two
    parent: str = r".+?"  # a pattern for the module that the stems are in

    @property
    def quantized(self) -> bool:
        return self.suffixes.scales is not None

    @property
    def stacked(self) -> bool:
        return EXPERT not in self.stems["down",]

    @property
    def tails(self) -> set[str]:
        """Every name that it has a use for, from the stem on."""
        suffixes = [suffix for suffix in self.suffixes if suffix is not None]
        return {stem + suffix for stem in self.stems.values() for suffix in suffixes}


def _per_expert(gate: str, up: str, down: str) -> Stems:
    names = {"gate": gate, "up": up, "down": down}
    return {(role,): f"experts.{EXPERT}.{name}" for role, name in names.items()}


_SEPARATE = (_per_expert("gate_proj", "up_proj", "down_proj"), _per_expert("w1", "w3", "w2"))
_FUSED: Stems = {("gate", "up"): "experts.gate_up_proj", ("down",): "experts.down_proj"}
_UNGATED: Stems = {("up",): "experts.up_proj", ("down",): "experts.down_proj"}
_GRANITE: Stems = {("gate", "up"): "input_linear", ("down",): "output_linear"}

_LINEAR, _PARAMETER = Suffixes(".weight", ".bias"), Suffixes("", "_bias")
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
    """For a tensor of routed experts: their parent module, and the rest of its name."""
    for pattern in _MEMBERS:
        if match := pattern.fullmatch(name):
            return match[1], match[2]
    return None


def recognise(tails: Collection[str]) -> CheckpointLayout:
    """The layout that explains the most names, and of those the one that needs the fewest."""
    return max(LAYOUTS, key=lambda it: (len(it.tails.intersection(tails)), -len(it.tails)))
