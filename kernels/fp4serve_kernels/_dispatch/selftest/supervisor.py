"""Runs the self-test in a child process, since a faulty kernel destroys its CUDA context."""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import torch

# The child's lines start with this. It prints one when it is ready, then one for each kernel, and
# stops at the first that fails.
MARK = "fp4serve self-test:"

CHILD = (sys.executable, "-P", "-m", "fp4serve_kernels._dispatch.selftest.child")
START_SECONDS = 180
KERNEL_SECONDS = 30
_EXIT_SECONDS = 10

_SENT_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_log = logging.getLogger(__name__)


class SelfTestOutcome(StrEnum):
    PASSED = "passed"
    WRONG = "wrong"
    CRASHED = "crashed"
    HUNG = "hung"
    UNLOADABLE = "unloadable"
    UNTESTED = "untested"  # The test could not run, through no fault of the kernel.


class SelfTestResult(NamedTuple):
    outcome: SelfTestOutcome
    detail: str = ""

    @staticmethod
    def parse(fields: list[str]) -> "SelfTestResult":
        outcome, detail = fields
        return SelfTestResult(SelfTestOutcome(outcome), detail)

    def __str__(self) -> str:
        return f"{self.outcome} ({self.detail})" if self.detail else self.outcome


def run_selftests(device: torch.device, names: Sequence[str]) -> dict[str, SelfTestResult]:
    """One child tests kernels until one fails, and a new child takes the rest."""
    found: list[SelfTestResult] = []
    while remaining := names[len(found) :]:
        found += _run_child(device, remaining)
        if found[-1].outcome == SelfTestOutcome.UNTESTED:
            _log.warning("kernels cannot be tested on %s: %s", device, found[-1].detail)
            found += [found[-1]] * (len(names) - len(found))
    return dict(zip(names, found, strict=True))


def _run_child(device: torch.device, names: Sequence[str]) -> list[SelfTestResult]:
    """Return the results of a non-empty prefix of `names`."""
    try:
        status, out, errors = _communicate([str(device), str(KERNEL_SECONDS), *names], len(names))
    except OSError as error:
        return [SelfTestResult(SelfTestOutcome.UNTESTED, f"no child process could start: {error}")]
    ending = _describe_exit(status, errors)
    lines = [line.partition(MARK)[2] for line in out.splitlines() if MARK in line]
    if not lines:
        return [SelfTestResult(SelfTestOutcome.UNTESTED, f"before any test, {ending}")]

    found = [SelfTestResult.parse(json.loads(line)) for line in lines[1:]]
    if len(found) == len(names) or (found and found[-1].outcome != SelfTestOutcome.PASSED):
        return found
    if status == -signal.SIGALRM:
        last = SelfTestResult(SelfTestOutcome.HUNG, f"no result within {KERNEL_SECONDS} s")
    elif -status in _SENT_FROM_OUTSIDE:
        last = SelfTestResult(SelfTestOutcome.UNTESTED, ending)
    else:
        last = SelfTestResult(SelfTestOutcome.CRASHED, ending)
    return [*found, last]


def _communicate(arguments: Sequence[str], kernels: int) -> tuple[int, str, str]:
    """The child sets an alarm for each kernel, so that it ends even if it is orphaned."""
    child = subprocess.Popen(
        [*CHILD, *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        out, errors = child.communicate(timeout=START_SECONDS + kernels * KERNEL_SECONDS)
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
