"""The self-test's child process. Its arguments are a device, a timeout, and kernel names."""

import json
import os
import signal
import sys
from collections.abc import Sequence

import torch

from fp4serve_kernels._backends import candidates
from fp4serve_kernels._backends.base import KernelConfig
from fp4serve_kernels._dispatch.selftest.cases import TestCase, make_cases
from fp4serve_kernels._dispatch.selftest.supervisor import MARK, SelfTestOutcome, SelfTestResult
from fp4serve_kernels._operands.sample import WrongResultError

_MACHINE_FAULTS = ("out of memory", "busy or unavailable", "uncorrectable")


def main(device_name: str, seconds: str, *names: str) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # The default action ends even a stuck process.
    device = torch.device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    kernels = [[v for v in candidates(device, name) if v.name == name] for name in names]
    cases = make_cases(device, {variants[0].layout for variants in kernels})
    print(MARK, "ready", flush=True)

    for variants in kernels:
        signal.alarm(int(seconds))
        result = check_kernel(variants, cases)
        print(MARK, json.dumps(result), flush=True)
        if result.outcome != SelfTestOutcome.PASSED:
            break  # The kernel may have corrupted memory or the context.
    os._exit(0)


def check_kernel(variants: Sequence[KernelConfig], cases: Sequence[TestCase]) -> SelfTestResult:
    if failure := max(variant.failure for variant in variants):  # The parent was able to load it.
        return SelfTestResult(SelfTestOutcome.UNTESTED, failure)
    for case in cases:
        try:
            for variant in variants:
                case.run(variant)
        except WrongResultError as error:
            return SelfTestResult(SelfTestOutcome.WRONG, str(error))
        except RuntimeError as error:
            message = str(error).partition("\n")[0]
            blameless = any(fault in message for fault in _MACHINE_FAULTS)
            outcome = SelfTestOutcome.UNTESTED if blameless else SelfTestOutcome.CRASHED
            return SelfTestResult(outcome, f"{case.name}: {message}")
    return SelfTestResult(SelfTestOutcome.PASSED)


if __name__ == "__main__":
    main(*sys.argv[1:])
