"""Keeping L2 cold: calls rotate over experts, and then over copies of the weights."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

import torch

_COLD_BYTES = {"cuda": 256 << 20, "cpu": 1}  # on a GPU, several times any L2
_Source = TypeVar("_Source")
_Copy = TypeVar("_Copy")


class Place(NamedTuple):
    """Where one call of a rotation reads its weights."""

    copy: int
    experts: dict[int, int]  # the stand-in for each active expert; their order is kept

    def sizes(self, own: Sequence[int]) -> list[int]:
        moved = {stand_in: own[expert] for expert, stand_in in self.experts.items()}
        return [moved.get(expert, 0) for expert in range(len(own))]


def rotation(sizes: Sequence[int], expert_bytes: int, device: torch.device) -> list[Place]:
    """No two calls read the same weights, and together they read enough to flush L2.

    The last has the routing as given, so its result is the one to check.
    """
    active = [expert for expert, size in enumerate(sizes) if size]
    idle = [expert for expert, size in enumerate(sizes) if not size]
    spare_sets = len(idle) // len(active)
    sets = [active, *(idle[first::spare_sets][: len(active)] for first in range(spare_sets))]
    calls = math.ceil(_COLD_BYTES[device.type] / (len(active) * expert_bytes))
    return [
        Place(call // len(sets), dict(zip(active, sets[call % len(sets)], strict=True)))
        for call in reversed(range(calls))
    ]


class Stock(Generic[_Source]):
    """Random weights, and each contender's copies of them, kept for all the shapes that fit."""

    def __init__(self, source: _Source) -> None:
        self.source = source
        self._copies: dict[tuple[Hashable, int], object] = {}

    def copy(self, kind: Hashable, number: int, make: Callable[[_Source], _Copy]) -> _Copy:
        if (kind, number) not in self._copies:
            self._copies[kind, number] = make(self.source)
        return self._copies[kind, number]  # type: ignore[return-value]  # a kind has one type
