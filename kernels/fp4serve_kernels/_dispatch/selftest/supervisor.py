"""Runs the self-test in a child process, since a faulty kernel destroys its CUDA context."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import torch

from fp4serve_kernels._backends.base import KernelConfig, names_of
from fp4serve_kernels._dispatch.cache import DiskCache
from fp4serve_kernels._utils import devices

# The child starts its lines with this. It prints one when it is ready, and one for each test.
MARK = "fp4serve self-test:"
LAYER_ON = "layer-on:"  # Before a kernel's name, this asks the child to run layers on that kernel.

CHILD = (sys.executable, "-P", "-m", "fp4serve_kernels._moe.selftest")
START_SECONDS = 180
KERNEL_SECONDS = 30
_EXIT_SECONDS = 10

_SENT_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_log = logging.getLogger(__name__)
_lock = threading.Lock()


class Outcome(StrEnum):
    PASSED = "passed"
    WRONG = "wrong"
    CRASHED = "crashed"
    HUNG = "hung"
    UNLOADABLE = "unloadable"
    UNTESTED = "untested"  # The test could not run, through no fault of the kernel.


class SelfTestResult(NamedTuple):
    outcome: Outcome
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.outcome} ({self.detail})" if self.detail else self.outcome


_in_this_process: dict[Path, dict[str, SelfTestResult]] = {}  # The disk may be read-only.


def layer_test_of(variant: KernelConfig) -> str:
    """Name the test of the layers whose GEMMs run on this kernel.

    The kernels around the GEMMs take the same paths for all the kernels that share this name.
    """
    return f"moe-{variant.backend.name}{'-fused' if variant.fuses_swiglu else ''}"


def results(
    device: torch.device, variants: Sequence[KernelConfig], *, rerun: bool = False
) -> dict[str, SelfTestResult]:
    """Return each kernel's result, and then those of the layers on any kernel that may serve.

    Only tests with no cached result are run. The CPU is tested only with `rerun`.
    """
    names = names_of(variants)
    gpu = devices.gpu_of(device)
    if not gpu:
        passed = dict.fromkeys(names, SelfTestResult(Outcome.PASSED))
        return run_selftests(device, variants, {}) if rerun else passed

    unloadable = {
        v.name: SelfTestResult(Outcome.UNLOADABLE, v.failure) for v in variants if v.failure
    }
    cache = DiskCache(gpu)
    with _lock:
        stored = cache.read("verdicts", _parse) or {}
        known = _in_this_process[cache.folder] = stored | _in_this_process.get(cache.folder, {})
        settled = unloadable if rerun else known | unloadable
        if _due(device, variants, settled):
            kernels = sum(name not in settled for name in names)
            _log.info("testing %d kernels and the MoE layer on %s", kernels, gpu.name)
            known |= run_selftests(device, variants, settled)
            # "Untested" is the machine's fault and may be fixed, so it is not stored.
            lasting = {n: r for n, r in known.items() if r.outcome != Outcome.UNTESTED}
            cache.write("verdicts", stored | lasting)
        found = known | unloadable
    return {name: found[name] for name in (*names, *_layer_tests(variants, found))}


def run_selftests(
    device: torch.device, variants: Sequence[KernelConfig], settled: Mapping[str, SelfTestResult]
) -> dict[str, SelfTestResult]:
    """Run the tests that are not settled, in one child until one fails, and then in a new one."""
    found: dict[str, SelfTestResult] = {}
    while due := _due(device, variants, {**settled, **found}):
        reported = _run_child(device, list(due.values()))
        if reported[-1].outcome == Outcome.UNTESTED:
            _log.warning("kernels cannot be tested on %s: %s", device, reported[-1].detail)
            reported += [reported[-1]] * (len(due) - len(reported))
        found.update(zip(due, reported, strict=False))
    return found


def _due(
    device: torch.device, variants: Sequence[KernelConfig], settled: Mapping[str, SelfTestResult]
) -> dict[str, str]:
    """Map each test that has no result to what the child calls it.

    Layers come last, and a child stops at a failure, so no layer runs on a kernel that has failed.
    The CPU's layer is the reference, so it has no test.
    """
    tests = {name: name for name in names_of(variants)}
    if devices.gpu_of(device):
        tests |= {test: LAYER_ON + name for test, name in _layer_tests(variants, settled).items()}
    return {test: argument for test, argument in tests.items() if test not in settled}


def _layer_tests(
    variants: Sequence[KernelConfig], settled: Mapping[str, SelfTestResult]
) -> dict[str, str]:
    """Map each layer test to the first of its kernels that has not failed, if there is one."""
    tests: dict[str, str] = {}
    for variant in variants:
        result = settled.get(variant.name)
        if result is None or result.outcome in (Outcome.PASSED, Outcome.UNTESTED):
            tests.setdefault(layer_test_of(variant), variant.name)
    return tests


def _run_child(device: torch.device, tests: Sequence[str]) -> list[SelfTestResult]:
    """Return the results up to the first test that does not pass."""
    try:
        status, out, errors = _communicate(device, tests)
    except OSError as error:
        return [SelfTestResult(Outcome.UNTESTED, f"no child process could start: {error}")]
    ending = _describe_exit(status, errors)
    lines = [line.partition(MARK)[2] for line in out.splitlines() if MARK in line]
    if not lines:
        return [SelfTestResult(Outcome.UNTESTED, f"before any test, {ending}")]

    found = [SelfTestResult(Outcome(kind), detail) for kind, detail in map(json.loads, lines[1:])]
    if len(found) == len(tests) or (found and found[-1].outcome != Outcome.PASSED):
        return found
    if status == -signal.SIGALRM:
        return [*found, SelfTestResult(Outcome.HUNG, f"no result within {KERNEL_SECONDS} s")]
    outcome = Outcome.UNTESTED if -status in _SENT_FROM_OUTSIDE else Outcome.CRASHED
    return [*found, SelfTestResult(outcome, ending)]


def _communicate(device: torch.device, tests: Sequence[str]) -> tuple[int, str, str]:
    """The child sets an alarm for each test, so that it ends even if it is orphaned."""
    child = subprocess.Popen(
        [*CHILD, str(device), str(KERNEL_SECONDS), *tests],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        out, errors = child.communicate(timeout=START_SECONDS + len(tests) * KERNEL_SECONDS)
        status = child.returncode
    except subprocess.TimeoutExpired as timeout:
        out, errors = timeout.stdout or b"", timeout.stderr or b""
        status = -signal.SIGALRM
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the driver.
            child.wait(_EXIT_SECONDS)
    return status, out.decode(errors="replace"), errors.decode(errors="replace")


def _describe_exit(status: int, errors: str) -> str:
    if status == -signal.SIGALRM:
        return "the child ran out of time"
    how = f"was killed: {signal.strsignal(-status)}" if status < 0 else f"exited with {status}"
    return ". ".join([f"the child {how}", *errors.strip().splitlines()[-1:]])


def _parse(record: dict[str, list[str]]) -> dict[str, SelfTestResult]:
    return {name: SelfTestResult(Outcome(kind), detail) for name, (kind, detail) in record.items()}
