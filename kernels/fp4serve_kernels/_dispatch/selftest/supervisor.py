"""Runs the self-test in a child process, since a faulty kernel destroys its CUDA context."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import torch

from fp4serve_kernels._backends.base import KernelConfig, names_of
from fp4serve_kernels._dispatch.cache import DiskCache
from fp4serve_kernels._utils import devices

# The child starts its lines with this. It prints one when it is ready, and one for each kernel.
MARK = "fp4serve self-test:"

CHILD = (sys.executable, "-P", "-m", "fp4serve_kernels._dispatch.selftest.child")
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


def results(
    device: torch.device, variants: Sequence[KernelConfig], *, rerun: bool = False
) -> dict[str, SelfTestResult]:
    """Test each kernel that has no cached result. The CPU is tested only with `rerun`."""
    names = names_of(variants)
    gpu = devices.gpu_of(device)
    if not gpu:
        passed = dict.fromkeys(names, SelfTestResult(Outcome.PASSED))
        return run_selftests(device, names) if rerun else passed

    unloadable = {
        v.name: SelfTestResult(Outcome.UNLOADABLE, v.failure) for v in variants if v.failure
    }
    cache = DiskCache(gpu)
    with _lock:
        stored = cache.read("verdicts", _parse) or {}
        known = _in_this_process[cache.folder] = stored | _in_this_process.get(cache.folder, {})
        if due := [n for n in names if n not in unloadable and (rerun or n not in known)]:
            _log.info("testing %d kernels on %s", len(due), gpu.name)
            known |= run_selftests(device, due)
            # "Untested" is the machine's fault and may be fixed, so it is not stored.
            lasting = {n: r for n, r in known.items() if r.outcome != Outcome.UNTESTED}
            cache.write("verdicts", stored | lasting)
    return {name: unloadable.get(name) or known[name] for name in names}


def run_selftests(device: torch.device, names: Sequence[str]) -> dict[str, SelfTestResult]:
    """One child tests kernels until one fails, and a new child takes the rest."""
    found: list[SelfTestResult] = []
    while remaining := names[len(found) :]:
        found += _run_child(device, remaining)
        if found[-1].outcome == Outcome.UNTESTED:
            _log.warning("kernels cannot be tested on %s: %s", device, found[-1].detail)
            found += [found[-1]] * (len(names) - len(found))
    return dict(zip(names, found, strict=True))


def _run_child(device: torch.device, names: Sequence[str]) -> list[SelfTestResult]:
    """Return the results up to the first kernel that does not pass."""
    try:
        status, out, errors = _communicate(device, names)
    except OSError as error:
        return [SelfTestResult(Outcome.UNTESTED, f"no child process could start: {error}")]
    ending = _describe_exit(status, errors)
    lines = [line.partition(MARK)[2] for line in out.splitlines() if MARK in line]
    if not lines:
        return [SelfTestResult(Outcome.UNTESTED, f"before any test, {ending}")]

    found = [SelfTestResult(Outcome(kind), detail) for kind, detail in map(json.loads, lines[1:])]
    if len(found) == len(names) or (found and found[-1].outcome != Outcome.PASSED):
        return found
    if status == -signal.SIGALRM:
        return [*found, SelfTestResult(Outcome.HUNG, f"no result within {KERNEL_SECONDS} s")]
    outcome = Outcome.UNTESTED if -status in _SENT_FROM_OUTSIDE else Outcome.CRASHED
    return [*found, SelfTestResult(outcome, ending)]


def _communicate(device: torch.device, names: Sequence[str]) -> tuple[int, str, str]:
    """The child sets an alarm for each kernel, so that it ends even if it is orphaned."""
    child = subprocess.Popen(
        [*CHILD, str(device), str(KERNEL_SECONDS), *names],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        out, errors = child.communicate(timeout=START_SECONDS + len(names) * KERNEL_SECONDS)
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
