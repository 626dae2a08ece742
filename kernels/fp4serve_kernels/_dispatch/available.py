"""A kernel is available on a device if it can run there and has not failed the self-test."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from fp4serve_kernels._backends import candidates, is_named
from fp4serve_kernels._backends.base import KernelConfig, names_of
from fp4serve_kernels._dispatch.cache import DiskCache
from fp4serve_kernels._dispatch.selftest import supervisor
from fp4serve_kernels._dispatch.selftest.supervisor import Outcome, SelfTestResult, layer_test_of
from fp4serve_kernels._operands.problem import FP4
from fp4serve_kernels._operands.weights import Layout
from fp4serve_kernels._utils import devices

_log = logging.getLogger(__name__)


class AvailableKernels(NamedTuple):
    layout: Layout
    variants: tuple[KernelConfig, ...]  # best first
    excluded: Mapping[str, SelfTestResult]  # It has kernels, and the failed tests of layers.
    multiplies_fp4: bool

    @property
    def names(self) -> list[str]:
        return names_of(self.variants)

    def check_layers(self) -> None:
        """Raise unless layers may run, as any of these kernels may be selected for one."""
        tests = map(layer_test_of, self.variants)
        if failed := {test: self.excluded[test] for test in tests if test in self.excluded}:
            raise _refusal("MoE layers did not pass the self-test, so only GEMMs can run", failed)


@functools.cache
def available_kernels(device: torch.device, kernel: str | None) -> AvailableKernels:
    """The first call for a GPU runs the self-test, which may take seconds."""
    offered = candidates(device, kernel)
    return select(offered, supervisor.results(device, offered), kernel)


def retest_kernels(device: torch.device, kernel: str | None) -> dict[str, SelfTestResult]:
    """Run the self-test again, and delete the cached autotuning results."""
    if gpu := devices.gpu_of(device):
        DiskCache(gpu).forget_times()
    return supervisor.results(device, candidates(device, kernel), rerun=True)


def select(
    offered: Sequence[KernelConfig], results: Mapping[str, SelfTestResult], kernel: str | None
) -> AvailableKernels:
    excluded = {v.name: results[v.name] for v in offered if not _trusted(v, results[v.name])}
    for name, result in excluded.items():
        _log.warning("kernel %s is excluded: %s. `fp4serve doctor` tests it again.", name, result)
    trusted = [variant for variant in offered if variant.name not in excluded]

    # The best layout wins, provided that one of its kernels takes 16-bit activations.
    if kernel is None or any(is_named(variant, kernel) for variant in trusted):
        for layout in dict.fromkeys(variant.layout for variant in trusted):
            variants = tuple(variant for variant in trusted if variant.layout == layout)
            types = {variant.operand_dtype for variant in variants}
            if types != {FP4}:
                excluded |= _failed_layers(variants, results)
                return AvailableKernels(layout, variants, excluded, FP4 in types)
    subject = "no kernel can serve" if kernel is None else f"kernel {kernel!r} cannot serve"
    raise _refusal(subject, excluded)


def _failed_layers(
    variants: Sequence[KernelConfig], results: Mapping[str, SelfTestResult]
) -> dict[str, SelfTestResult]:
    failed = {
        test: results[test]
        for variant in variants
        if (test := layer_test_of(variant)) in results and not _trusted(variant, results[test])
    }
    for test, result in failed.items():
        _log.warning("MoE layers are refused by the self-test %s: %s", test, result)
    return failed


def _refusal(subject: str, failed: Mapping[str, SelfTestResult]) -> devices.DeviceError:
    reasons = "".join(f"\n  {name}: {result}" for name, result in failed.items())
    return devices.DeviceError(
        f"{subject} on this GPU. `fp4serve doctor` tests them again.{reasons}"
    )


def _trusted(variant: KernelConfig, result: SelfTestResult) -> bool:
    if result.outcome == Outcome.UNTESTED:
        return variant.backend.validated_on_hardware
    return result.outcome == Outcome.PASSED
