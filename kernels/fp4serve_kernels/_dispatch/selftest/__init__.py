"""The self-test checks each kernel on the GPU that it will serve on."""

import logging
import threading
from collections.abc import Sequence
from pathlib import Path

import torch

from fp4serve_kernels._backends.base import KernelConfig, names_of
from fp4serve_kernels._dispatch.cache import DiskCache
from fp4serve_kernels._dispatch.selftest import supervisor
from fp4serve_kernels._dispatch.selftest.supervisor import SelfTestOutcome, SelfTestResult
from fp4serve_kernels._utils import devices

_RECORD = "verdicts"

_log = logging.getLogger(__name__)
_lock = threading.Lock()
_in_this_process: dict[Path, dict[str, SelfTestResult]] = {}  # The disk may be read-only.


def results(
    device: torch.device, variants: Sequence[KernelConfig], *, rerun: bool = False
) -> dict[str, SelfTestResult]:
    """Test each kernel that has no cached result. The CPU is tested only with `rerun`."""
    names = names_of(variants)
    gpu = devices.gpu_of(device)
    if not gpu:
        passed = dict.fromkeys(names, SelfTestResult(SelfTestOutcome.PASSED))
        return supervisor.run_selftests(device, names) if rerun else passed

    unloadable = {
        v.name: SelfTestResult(SelfTestOutcome.UNLOADABLE, v.failure) for v in variants if v.failure
    }
    cache = DiskCache(gpu)
    with _lock:
        stored = cache.read(_RECORD, _parse) or {}
        known = _in_this_process[cache.folder] = stored | _in_this_process.get(cache.folder, {})
        if due := [n for n in names if n not in unloadable and (rerun or n not in known)]:
            _log.info("testing %d kernels on %s", len(due), gpu.name)
            known |= supervisor.run_selftests(device, due)
            # "Untested" is the machine's fault and may be fixed, so it is not stored.
            lasting = {n: r for n, r in known.items() if r.outcome != SelfTestOutcome.UNTESTED}
            cache.write(_RECORD, stored | lasting)
    return {name: unloadable.get(name) or known[name] for name in names}


def _parse(record: dict[str, list[str]]) -> dict[str, SelfTestResult]:
    return {name: SelfTestResult.parse(fields) for name, fields in record.items()}
