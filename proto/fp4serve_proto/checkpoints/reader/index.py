"""Groups a checkpoint's tensor names by layer, without reading any tensor."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fp4serve_proto.checkpoints.reader import layouts
from fp4serve_proto.checkpoints.reader.config import ModelConfig
from fp4serve_proto.checkpoints.reader.expert_config import ExpertConfig
from fp4serve_proto.checkpoints.reader.files import CheckpointFiles

ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")
MAX_EXPERTS = 100_000  # This is as many experts as _NUMBERED can match in one layer.

_NUMBERED = re.compile(r"experts\.(0|[1-9][0-9]{0,4})(\..+)")
_NUMBER = re.compile(r"[0-9]+")
_SHARED = re.compile(r"(.+\.(?:shared?_experts?|shared_mlp))\.")
_DRAFT = re.compile(r"mtp|nextn|draft")
_ROUTER_TENSORS = ("experts.e_score_correction_bias",)
_ROTATION = re.compile(r"hadamard|spinquant|quarot|rotation", re.IGNORECASE)
_INPUT_SCALING = re.compile(r"pre_quant_scale|smooth|awq|transform(?!er)")


@dataclass
class LayerKeys:
    """The tensor names of one layer's routed experts, and the checkpoint that they are in."""

    parent: str
    files: CheckpointFiles
    config: ModelConfig
    expert_config: ExpertConfig
    # A template is a name after the parent, with EXPERT for the number. It maps to one full name.
    templates: dict[str, str] = field(default_factory=dict)
    expert_ids: set[int] = field(default_factory=set)

    @property
    def name(self) -> str:
        return f"{self.parent}.experts"

    @property
    def number(self) -> int:
        return layer_number(self.name)

    @property
    def is_draft(self) -> bool:
        """Multi-token prediction layers have a name of their own, or follow the last layer."""
        layers = self.config.model.get("num_hidden_layers")
        return bool(_DRAFT.search(self.name)) or (isinstance(layers, int) and self.number >= layers)

    @functools.cached_property
    def layout(self) -> layouts.CheckpointLayout:
        return layouts.detect(self.templates)

    @property
    def stems(self) -> layouts.Stems:
        gated = self.expert_config.gated
        return {roles: it for roles, it in self.layout.stems.items() if gated or roles != ("gate",)}

    @property
    def unknown(self) -> list[str]:
        known = self.layout.templates
        return [name for template, name in self.templates.items() if template not in known]

    def has(self, suffix: str | None) -> bool:
        """Say whether any projection of any expert has this kind of tensor."""
        stems = self.layout.stems.values()
        return suffix is not None and any(stem + suffix in self.templates for stem in stems)

    def modules(self, stem: str, experts: Sequence[int]) -> list[str]:
        ids = [0] if self.layout.stacked else experts
        return [f"{self.parent}.{stem.format(expert)}" for expert in ids]

    def modules_on_disk(self) -> dict[str, layouts.Roles]:
        """Map each module of the experts that are present to the projections that it holds."""
        ids = sorted(self.expert_ids)
        return {name: roles for roles, it in self.stems.items() for name in self.modules(it, ids)}


def index_layers(
    files: CheckpointFiles, config: ModelConfig, expert_config: ExpertConfig
) -> tuple[list[LayerKeys], list[str]]:
    """Return the layers of routed experts and the shared experts' modules, both in order."""
    layers: dict[str, LayerKeys] = {}
    shared = set()
    for name in files.names():
        if "share" in name and (match := _SHARED.match(name)):
            shared.add(match[1])
        elif (parts := layouts.split_name(name)) and parts[1] not in _ROUTER_TENSORS:
            parent, template = parts
            keys = layers.setdefault(parent, LayerKeys(parent, files, config, expert_config))
            if match := _NUMBERED.fullmatch(template):
                keys.expert_ids.add(int(match[1]))
                template = f"experts.{layouts.EXPERT}{match[2]}"
            elif layouts.EXPERT in template:  # Unquoted, it would pass for a template.
                template = repr(template)
            keys.templates.setdefault(template, name)
    return [layers[parent] for parent in sorted(layers, key=_order)], sorted(shared, key=_order)


def orphan_routers(layers: Iterable[LayerKeys], names: Iterable[str]) -> list[str]:
    """Find tensors that are named like these layers' routers, but have no experts beside them."""
    parents = {keys.parent for keys in layers}
    kinds = {_NUMBER.sub("", parent) for parent in parents}
    return [
        name
        for name in names
        for router in ROUTERS
        if name.endswith(f".{router}")
        and (parent := name.removesuffix(f".{router}")) not in parents
        and _NUMBER.sub("", parent) in kinds
    ]


def find_transform(layers: Iterable[LayerKeys], names: Iterable[str]) -> str | None:
    """Find a tensor outside the experts that may have to be applied to their inputs.

    One rotation can serve the whole model, so it counts anywhere. A scaling counts only if it
    belongs to the module that holds the experts, or is a module of its own there.
    """
    parents = {keys.parent for keys in layers}
    for name in names:
        owner, _, last = name.removesuffix(".weight").rpartition(".")
        is_scaling = owner in parents and _INPUT_SCALING.search(last)
        if (is_scaling or _ROTATION.search(name)) and not layouts.split_name(name):
            return name
    return None


def layer_number(name: str) -> int:
    return next((int(part) for part in name.split(".") if part.isdecimal()), 0)


def _order(name: str) -> tuple[int, str]:
    return layer_number(name), name
