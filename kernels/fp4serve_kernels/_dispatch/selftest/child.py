"""The child process runs the tests that it is given, and prints each result."""

import json
import os
import signal
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import torch

from fp4serve_kernels._backends import candidates
from fp4serve_kernels._backends.base import KernelConfig
from fp4serve_kernels._dispatch.selftest.supervisor import LAYER_ON, MARK, Outcome, SelfTestResult
from fp4serve_kernels._operands.sample import WrongResultError
from fp4serve_kernels._operands.weights import Layout

_MACHINE_FAULTS = ("out of memory", "busy or unavailable", "uncorrectable")


class Case(Protocol):
    name: str

    def run(self, variant: KernelConfig) -> None:
        """Raise WrongResultError if the result is wrong."""


MakeCases = Callable[[torch.device, Collection[Layout]], Sequence[Case]]


def main(
    kernel_cases: MakeCases, layer_cases: MakeCases, device_name: str, seconds: str, *tests: str
) -> None:
    """A test is a kernel's name, with LAYER_ON before it if it is to run layers."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # The default action ends even a stuck process.
    torch.set_num_threads(1)  # The CPU's tensors are too small to gain from more.
    device = torch.device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    names = [test.removeprefix(LAYER_ON) for test in tests]
    kernels = [[v for v in candidates(device, name) if v.name == name] for name in names]
    layouts = {variants[0].layout for variants in kernels}
    makers = [layer_cases if test.startswith(LAYER_ON) else kernel_cases for test in tests]
    cases = {make: make(device, layouts) for make in dict.fromkeys(makers)}
    print(MARK, "ready", flush=True)

    for variants, make in zip(kernels, makers, strict=True):
        signal.alarm(int(seconds))
        result = check_kernel(variants, cases[make])
        print(MARK, json.dumps(result), flush=True)
        if result.outcome != Outcome.PASSED:
            break  # The kernel may have corrupted memory or the context.
    os._exit(0)


def check_kernel(variants: Sequence[KernelConfig], cases: Sequence[Case]) -> SelfTestResult:
    if failure := max(variant.failure for variant in variants):  # It had loaded in the parent.
        return SelfTestResult(Outcome.UNTESTED, failure)
    for case in cases:
        try:
            for variant in variants:
                case.run(variant)
        except WrongResultError as error:
            return SelfTestResult(Outcome.WRONG, str(error))
        except RuntimeError as error:
            message = str(error).partition("\n")[0]
            blameless = any(fault in message for fault in _MACHINE_FAULTS)
            outcome = Outcome.UNTESTED if blameless else Outcome.CRASHED
            return SelfTestResult(outcome, f"{case.name}: {message}")
    return SelfTestResult(Outcome.PASSED)
