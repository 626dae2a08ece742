"""The process that runs trials. It takes a device, the seconds for each kernel, and kernels."""

import json
import os
import signal
import sys
from collections.abc import Sequence

import torch

from fp4serve_kernels._backends import KernelConfig, candidates
from fp4serve_kernels._dispatch.selftest.cases import TestCase, make_cases
from fp4serve_kernels._dispatch.selftest.result import SelfTestOutcome, SelfTestResult
from fp4serve_kernels._dispatch.selftest.supervisor import MARK
from fp4serve_kernels._operands.sample import WrongResultError

_FAULTS_OF_THE_MACHINE = ("out of memory", "busy or unavailable", "uncorrectable")


def main(device_name: str, seconds: str, *names: str) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which ends a process wherever it is stuck
    device = torch.device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    kernels = [[v for v in candidates(device, name) if v.name == name] for name in names]
    trials = make_cases(device, {variants[0].layout for variants in kernels})
    print(MARK, "ready", flush=True)

    for variants in kernels:
        signal.alarm(int(seconds))
        verdict = judge(variants, trials)
        print(MARK, json.dumps(verdict), flush=True)
        if verdict.outcome != SelfTestOutcome.PASSED:
            break  # it may have spoilt memory, or the context
    os._exit(0)


def judge(variants: Sequence[KernelConfig], trials: Sequence[TestCase]) -> SelfTestResult:
    if failure := max(variant.failure for variant in variants):  # the parent could load it
        return SelfTestResult(SelfTestOutcome.UNTESTED, failure)
    for trial in trials:
        try:
            for variant in variants:
                trial.run(variant)
        except WrongResultError as error:
            return SelfTestResult(SelfTestOutcome.WRONG, str(error))
        except RuntimeError as error:
            said = str(error).partition("\n")[0]
            blameless = any(fault in said for fault in _FAULTS_OF_THE_MACHINE)
            return SelfTestResult(
                SelfTestOutcome.UNTESTED if blameless else SelfTestOutcome.CRASHED,
                f"{trial.name}: {said}",
            )
    return SelfTestResult(SelfTestOutcome.PASSED)


if __name__ == "__main__":
    main(*sys.argv[1:])
