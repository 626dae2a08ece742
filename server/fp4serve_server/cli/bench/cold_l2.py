"""Calls rotate over idle experts, and then over copies of the weights, to keep L2 cold."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar, cast

import torch

from fp4serve_kernels.runtime import random_nvfp4

_COLD_BYTES = {"cuda": 256 << 20, "cpu": 1}  # On a GPU, this is several times the size of any L2.
_Copy = TypeVar("_Copy")


class WeightSlot(NamedTuple):
    """The weights that one call of a rotation reads."""

    copy: int
    stand_ins: list[int]  # stand_ins[e] takes the rows of expert e.
    sizes: list[int]


def rotation(sizes: Sequence[int], expert_bytes: int, device: torch.device) -> list[WeightSlot]:
    """Return slots that share no weights, and that together hold enough to flush L2.

    The last slot keeps the given routing, so its result is the one to check.
    """
    active = [expert for expert, size in enumerate(sizes) if size]
    idle = [expert for expert, size in enumerate(sizes) if not size]
    spare_sets = len(idle) // len(active)
    sets = [active, *(idle[first::spare_sets][: len(active)] for first in range(spare_sets))]
    slots = []
    for call in range(math.ceil(_COLD_BYTES[device.type] / (len(active) * expert_bytes))):
        copy, turn = divmod(call, len(sets))
        slot = WeightSlot(copy, list(range(len(sizes))), [0] * len(sizes))
        for expert, stand_in in zip(active, sets[turn], strict=True):
            slot.stand_ins[expert] = stand_in
            slot.sizes[stand_in] = sizes[expert]
        slots.append(slot)
    return slots[::-1]


class WeightPool:
    """Random weights, and each candidate's prepared copies, shared by the shapes that they fit."""

    def __init__(self, shapes: Sequence[tuple[int, int, int]], device: torch.device) -> None:
        self.device = device
        self.weights = [random_nvfp4(*shape, device=device) for shape in shapes]
        self._copies: dict[Hashable, object] = {}

    def get(self, key: Hashable, make: Callable[[], _Copy]) -> _Copy:
        if key not in self._copies:
            self._copies[key] = make()
        return cast(_Copy, self._copies[key])

    def int32(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)
