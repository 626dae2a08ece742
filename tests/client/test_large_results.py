"""Large results take few page faults, which would cost more than the rest of a call."""

import mmap
import re
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from fp4serve_client import Client
from tests.support.inputs import random_nvfp4
from tests.support.server import TRANSPORTS

pytestmark = pytest.mark.parametrize("transport", TRANSPORTS)

ROW_BYTES = 128 << 10
WARM_UP_ROUNDS = 20  # The heap grows for up to a dozen, as gRPC's threads happen to interleave.

# glibc adapts to what a process has freed, so this needs a new process.
PROGRAM = """
import resource, sys, torch
from pathlib import Path
from fp4serve_client import Client

address, transport, rows, rounds = sys.argv[1:]
a = torch.ones(int(rows), 16, dtype=torch.bfloat16)
with Client(address, transport=transport) as client:
    for _ in range(int(rounds)):
        results = None
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        results = [client.grouped_gemm(a, "wide", [len(a)]) for _ in range(6)]
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before, end=" ")
print()
print(results[0].data_ptr() + results[0].nbytes // 2)
print(Path("/proc/self/smaps").read_text())
"""


def run(server, transport, rows, rounds):
    """Return each round's page faults, an address within a result, and the process's mappings."""
    with Client(server.address) as client:
        client.put_weights("wide", random_nvfp4(ROW_BYTES // 2, 16))
    command = [sys.executable, "-c", PROGRAM, server.address, transport, str(rows), str(rounds)]
    faults, address, mappings = subprocess.check_output(command, text=True).split("\n", 2)
    return list(map(int, faults.split())), int(address), mappings


def test_a_loop_of_calls_reuses_the_pages_of_dropped_results(server, transport):
    faults, _, _ = run(server, transport, rows=16, rounds=2 * WARM_UP_ROUNDS)
    pages_of_one_result = 16 * ROW_BYTES // mmap.PAGESIZE
    assert statistics.median_high(faults[WARM_UP_ROUNDS:]) < pages_of_one_result, faults


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs transparent huge pages"
)
def test_a_result_of_4_mib_asks_for_huge_pages(server, transport):
    _, address, mappings = run(server, transport, rows=32, rounds=1)
    spans = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", mappings, re.MULTILINE | re.DOTALL)
    (flags,) = (flags for start, end, flags in spans if int(start, 16) <= address < int(end, 16))
    assert "hg" in flags.split()
