"""Which kernels serve a device: those that can run there, and have passed on it."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fp4serve_kernels._backends import (
    Variant,
    candidates,
    is_named,
    names_of,
)
from fp4serve_kernels._choice import qualification
from fp4serve_kernels._choice.qualification import Outcome, Verdict
from fp4serve_kernels._machine.errors import DeviceError
from fp4serve_kernels._operands.problem import FP4
from fp4serve_kernels._operands.weights import Layout

_log = logging.getLogger(__name__)


class Lineup(NamedTuple):
    layout: Layout  # that all of the variants read
    variants: tuple[Variant, ...]  # best first
    excluded: Mapping[str, Verdict]
    multiplies_fp4: bool

    @property
    def names(self) -> list[str]:
        return names_of(self.variants)


@functools.cache
def lineup(device: torch.device, kernel: str | None) -> Lineup:
    """The first call for a GPU may take seconds: see qualification/."""
    offered = candidates(device, kernel)
    return select(offered, qualification.verdicts(device, offered), kernel)


def select(
    offered: Sequence[Variant], verdicts: Mapping[str, Verdict], kernel: str | None = None
) -> Lineup:
    excluded = {v.name: verdicts[v.name] for v in offered if not _trusted(v, verdicts[v.name])}
    for name, verdict in excluded.items():
        _log.warning("kernel %s is excluded: %s. `fp4serve doctor` tests it again.", name, verdict)
    trusted = [variant for variant in offered if variant.name not in excluded]

    if kernel is None or any(is_named(variant, kernel) for variant in trusted):
        for layout in dict.fromkeys(variant.layout for variant in trusted):
            variants = tuple(variant for variant in trusted if variant.layout == layout)
            types = {variant.operand_dtype for variant in variants}
            if types != {FP4}:
                return Lineup(layout, variants, excluded, FP4 in types)
    reasons = "".join(f"\n  {name}: {verdict}" for name, verdict in excluded.items())
    subject = "no kernel can serve" if kernel is None else f"kernel {kernel!r} cannot serve"
    raise DeviceError(f"{subject} on this GPU. `fp4serve doctor` tests them again.{reasons}")


def _trusted(variant: Variant, verdict: Verdict) -> bool:
    if verdict.outcome == Outcome.UNTESTED:
        return variant.backend.has_met_hardware
    return verdict.outcome == Outcome.PASSED
