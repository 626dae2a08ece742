"""Which kernels serve a device: those that can run there, and have passed on it."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fp4serve_kernels._backends import (
    KernelConfig,
    candidates,
    is_named,
    names_of,
)
from fp4serve_kernels._dispatch import selftest
from fp4serve_kernels._dispatch.selftest import SelfTestOutcome, SelfTestResult
from fp4serve_kernels._operands.problem import FP4
from fp4serve_kernels._operands.weights import Layout
from fp4serve_kernels._utils.errors import DeviceError

_log = logging.getLogger(__name__)


class AvailableKernels(NamedTuple):
    layout: Layout  # that all of the variants read
    variants: tuple[KernelConfig, ...]  # best first
    excluded: Mapping[str, SelfTestResult]
    multiplies_fp4: bool

    @property
    def names(self) -> list[str]:
        return names_of(self.variants)


@functools.cache
def available_kernels(device: torch.device, kernel: str | None) -> AvailableKernels:
    """The first call for a GPU may take seconds: see selftest/."""
    offered = candidates(device, kernel)
    return select(offered, selftest.results(device, offered), kernel)


def select(
    offered: Sequence[KernelConfig],
    verdicts: Mapping[str, SelfTestResult],
    kernel: str | None = None,
) -> AvailableKernels:
    excluded = {v.name: verdicts[v.name] for v in offered if not _trusted(v, verdicts[v.name])}
    for name, verdict in excluded.items():
        _log.warning("kernel %s is excluded: %s. `fp4serve doctor` tests it again.", name, verdict)
    trusted = [variant for variant in offered if variant.name not in excluded]

    if kernel is None or any(is_named(variant, kernel) for variant in trusted):
        for layout in dict.fromkeys(variant.layout for variant in trusted):
            variants = tuple(variant for variant in trusted if variant.layout == layout)
            types = {variant.operand_dtype for variant in variants}
            if types != {FP4}:
                return AvailableKernels(layout, variants, excluded, FP4 in types)
    reasons = "".join(f"\n  {name}: {verdict}" for name, verdict in excluded.items())
    subject = "no kernel can serve" if kernel is None else f"kernel {kernel!r} cannot serve"
    raise DeviceError(f"{subject} on this GPU. `fp4serve doctor` tests them again.{reasons}")


def _trusted(variant: KernelConfig, verdict: SelfTestResult) -> bool:
    if verdict.outcome == SelfTestOutcome.UNTESTED:
        return variant.backend.validated_on_hardware
    return verdict.outcome == SelfTestOutcome.PASSED
