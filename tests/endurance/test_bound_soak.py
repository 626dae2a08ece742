"""Four processes replay graphs of bound calls, while servers and callers are killed."""

import contextlib
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import torch

from tests.support.bound import local_servers, relays, upload
from tests.support.bound_soak import CALLS, COUNTERS, NAMES, WRONG, counters_in
from tests.support.fleet import addresses, kill, servers
from tests.support.server import Scrape, memory_of

pytestmark = [pytest.mark.endurance, pytest.mark.timeout(1800)]

CALLERS, MIB = 4, 1 << 20
TOTAL_CALLS = {"cpu": 6000, "cuda": 1_000_000}
ROUNDS = 8  # A caller is killed in each, and a server in the first few.
SERVER_KILLS = 3
STUCK_SECONDS = 60
SLACK = {"rss": 8 * MIB, "descriptors": 0, "gpu in use": 8 * MIB}


class Caller:
    def __init__(self, pair, device, index, folder):
        path = folder / f"{index}.counters"
        path.write_bytes(bytes(8 * COUNTERS))
        self.counters = counters_in(path)
        given = ",".join(addresses(pair)), device, "host" if index == 1 else "auto", str(path)
        self._command = [sys.executable, "-m", "tests.support.bound_soak", *given]
        self.process = subprocess.Popen(self._command)

    def restart(self):
        kill(self)
        self.process = subprocess.Popen(self._command)


def advance(callers, total):
    """Wait until each caller has made more calls, and all have made `total`. None may be stuck."""
    first = last = [caller.counters[CALLS] for caller in callers]
    moved_at = [time.monotonic()] * len(callers)
    while sum(last) < total or any(old == new for old, new in zip(first, last, strict=True)):
        time.sleep(0.05)
        now, counts = time.monotonic(), [caller.counters[CALLS] for caller in callers]
        moved_at = [at if a == b else now for at, a, b in zip(moved_at, last, counts, strict=True)]
        last = counts
        assert all(caller.process.poll() is None for caller in callers)
        assert not any(caller.counters[WRONG] for caller in callers)
        assert now - min(moved_at) < STUCK_SECONDS


def usage(processes, device):
    free, total = torch.cuda.mem_get_info() if device == "cuda" else (0, 0)
    found = {("gpu", "gpu in use"): total - free}
    for name, pid in processes.items():
        owner = types.SimpleNamespace(process=types.SimpleNamespace(pid=pid))
        found[name, "rss"] = memory_of(owner, "VmRSS")
        found[name, "descriptors"] = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return found


def test_no_call_is_wrong_or_stuck_and_nothing_grows(device, tmp_path):
    with local_servers(device, None, [], []) as first_pair, contextlib.ExitStack() as stack:
        pair = list(first_pair)
        for server in pair:
            upload(server.address, *NAMES)
        callers = [Caller(pair, device, index, tmp_path) for index in range(CALLERS)]
        for caller in callers:
            stack.callback(kill, caller)
        advance(callers, 0)
        usages = []
        for round in range(ROUNDS):
            callers[1 + round % (CALLERS - 1)].restart()
            if round < SERVER_KILLS:
                kill(pair[round % 2])
                flags = first_pair[round % 2].flags
                (pair[round % 2],) = stack.enter_context(servers(device, None, flags))
            advance(callers, TOTAL_CALLS[device] * (round + 1) // ROUNDS)
            (relay,) = relays(callers[0].process.pid)
            pids = {f"server {index}": it.process.pid for index, it in enumerate(pair)}
            usages.append(usage(pids | {"caller": callers[0].process.pid, "relay": relay}, device))
        for server in pair:
            assert Scrape(server).total("requests_total", status="INTERNAL") == 0
            assert "Traceback" not in server.log(), server.log()

    print(f"{sum(caller.counters[CALLS] for caller in callers):,} calls", *usages, sep="\n")
    # Only once each caller has restarted since the last kill are all connections back.
    early, late = usages[-4:-2], usages[-2:]
    for key in usages[0]:
        assert min(it[key] for it in late) <= max(it[key] for it in early) + SLACK[key[1]], key
