"""Proving kernels on the GPU that they will serve on, and timing those that pass."""

import logging
import threading
from collections.abc import Sequence
from pathlib import Path

import torch

from fp4serve_kernels._backends import KernelConfig, names_of
from fp4serve_kernels._dispatch.cache import DiskCache
from fp4serve_kernels._dispatch.selftest import supervisor
from fp4serve_kernels._dispatch.selftest.result import SelfTestOutcome, SelfTestResult
from fp4serve_kernels._utils import devices

__all__ = ["SelfTestOutcome", "SelfTestResult", "results"]

_RECORD = "verdicts"

_log = logging.getLogger(__name__)
_one_at_a_time = threading.Lock()
_in_this_process: dict[Path, dict[str, SelfTestResult]] = {}  # for when the cache cannot be written


def results(
    device: torch.device, variants: Sequence[KernelConfig], *, afresh: bool = False
) -> dict[str, SelfTestResult]:
    """Each kernel's, from the cache where it has one. A CPU is tested only when asked afresh."""
    names = names_of(variants)
    if not (gpu := devices.gpu_of(device)):
        passed = dict.fromkeys(names, SelfTestResult(SelfTestOutcome.PASSED))
        return supervisor.run_selftests(device, names) if afresh else passed

    unloadable = {
        v.name: SelfTestResult(SelfTestOutcome.UNLOADABLE, v.failure) for v in variants if v.failure
    }
    records = DiskCache(gpu)
    with _one_at_a_time:
        stored = records.read(_RECORD, _parse) or {}
        known = _in_this_process[records.folder] = stored | _in_this_process.get(records.folder, {})
        if due := [n for n in names if n not in unloadable and (afresh or n not in known)]:
            _log.info("testing %d kernels on %s", len(due), gpu.name)
            known |= supervisor.run_selftests(device, due)
            # Where the trials could not run, the machine is at fault, and may be mended.
            lasting = {
                name: v for name, v in known.items() if v.outcome != SelfTestOutcome.UNTESTED
            }
            records.write(_RECORD, stored | lasting)
    return {name: unloadable.get(name) or known[name] for name in names}


def _parse(record: dict[str, list[str]]) -> dict[str, SelfTestResult]:
    return {
        name: SelfTestResult(SelfTestOutcome(outcome), detail)
        for name, (outcome, detail) in record.items()
    }
