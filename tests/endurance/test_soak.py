"""Many calls from several processes, with trouble mixed in. It needs the GPU to itself."""

import collections
import functools
import multiprocessing
import types
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from fp4serve_client import Client
from tests.support.server import TRANSPORTS, Scrape, memory_of, serving, wait_until
from tests.support.soak import soak, versions

pytestmark = [pytest.mark.endurance, pytest.mark.timeout(1800)]

ROUNDS, WARMING_UP, MIB = 10, 3, 1 << 20
SIZES = {"cpu": (2, 400), "cuda": (8, 3000)}  # processes, and the steps of each in a round
SLACK = {"host": 8 * MIB, "gpu allocated": 0, "gpu in use": 8 * MIB, "descriptors": 0}


def at_rest(server, client, device):
    """With the same weights each time. An upload also gives back what is only cached."""
    wait_until(lambda: not any(map(Scrape(server).total, ["admission_used", "shared_regions"])))
    for name, (first, _) in versions().items():
        client.put_weights(name, first)
    free, total = torch.cuda.mem_get_info() if device == "cuda" else (0, 0)
    return {
        "host": memory_of(server, "VmRSS"),
        "gpu allocated": int(Scrape(server).total("gpu_memory_bytes", state="allocated")),
        "gpu in use": total - free,
        "descriptors": len(list(Path(f"/proc/{server.process.pid}/fd").iterdir())),
    }


def test_every_answer_is_right_and_nothing_grows(device, tmp_path):
    (processes, steps), counts, rests = SIZES[device], collections.Counter(), []
    flags = ("--store", str(tmp_path), "--region-bytes", str(4 * MIB))
    with (
        serving(device, *flags) as server,
        Client(server.address) as client,
        ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool,
    ):
        index_of = {
            client.put_weights(name, each).version: index
            for name, both in versions().items()
            for index, each in enumerate(both)
        }
        where = types.SimpleNamespace(address=server.address, socket_path=server.socket_path)
        run = functools.partial(soak, where, index_of, steps=steps)
        for round in range(ROUNDS):
            for each in pool.map(run, range(round * processes, (round + 1) * processes)):
                counts += each
            rests.append(at_rest(server, client, device))
        assert Scrape(server).total("requests_total", status="INTERNAL") == 0

    print(dict(counts), *rests, sep="\n")
    assert counts["right"] >= {"cpu": 7000, "cuda": 200_000}[device]
    assert all(counts[each] for each in [*TRANSPORTS, "cancelled", "refused", "swapped"])
    early, late = rests[WARMING_UP - 1 : WARMING_UP + 1], rests[-2:]
    for name, slack in SLACK.items():
        assert min(each[name] for each in late) <= max(each[name] for each in early) + slack, name
