"""Sorting a checkpoint's names into layers, before any shard is opened."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from fp4serve_server.models.checkpoints.layouts import (
    EXPERT,
    CheckpointLayout,
    recognise,
    split_name,
)

ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")  # beside their experts

MAX_EXPERTS = 100_000  # of a layer on disk: as many as _NUMBERED can number

_NUMBERED = re.compile(r"experts\.(0|[1-9][0-9]{0,4})(\..+)")
_NUMBER = re.compile(r"[0-9]+")
_SHARED = re.compile(r"(.+\.(?:shared?_experts?|shared_mlp))\.")
_OF_THE_ROUTER = ("experts.e_score_correction_bias",)


@dataclass
class LayerKeys:
    """The tensors of one layer's routed experts."""

    parent: str
    tails: dict[str, str] = field(default_factory=dict)  # with EXPERT in; to one such full name
    numbers: set[int] = field(default_factory=set)

    @property
    def name(self) -> str:
        """What the layer is served as."""
        return f"{self.parent}.experts"

    @functools.cached_property
    def layout(self) -> CheckpointLayout:
        return recognise(self.tails)

    @property
    def unknown(self) -> list[str]:
        known = self.layout.tails
        return [name for tail, name in self.tails.items() if tail not in known]

    def has(self, suffix: str | None) -> bool:
        """Whether any projection of any expert has this kind of tensor."""
        stems = self.layout.stems.values()
        return suffix is not None and any(stem + suffix in self.tails for stem in stems)


def index_layers(names: Iterable[str]) -> tuple[list[LayerKeys], list[str]]:
    """The layers of routed experts, and the modules that are shared experts, in order."""
    layers: dict[str, LayerKeys] = {}
    shared = set()
    for name in names:
        if "share" in name and (match := _SHARED.match(name)):
            shared.add(match[1])
        elif (parts := split_name(name)) and parts[1] not in _OF_THE_ROUTER:
            parent, tail = parts
            found = layers.get(parent) or layers.setdefault(parent, LayerKeys(parent))
            if match := _NUMBERED.fullmatch(tail):
                found.numbers.add(int(match[1]))
                tail = f"experts.{EXPERT}{match[2]}"
            elif EXPERT in tail:  # as it stands, it would pass for a numbered expert's
                tail = repr(tail)
            found.tails.setdefault(tail, name)
    return [layers[parent] for parent in sorted(layers, key=_order)], sorted(shared, key=_order)


def orphan_routers(layers: Iterable[LayerKeys], names: Iterable[str]) -> list[str]:
    """Those that are named as the layers' routers would be, and have no experts beside them."""
    parents = {found.parent for found in layers}
    kinds = {_NUMBER.sub("", parent) for parent in parents}
    return [
        name
        for name in names
        for router in ROUTERS
        if name.endswith(f".{router}")
        and (parent := name.removesuffix(f".{router}")) not in parents
        and _NUMBER.sub("", parent) in kinds
    ]


def layer_number(name: str) -> int:
    """The first number in a module's path."""
    return next((int(part) for part in name.split(".") if part.isdecimal()), 0)


def _order(name: str) -> tuple[int, str]:
    return layer_number(name), name
