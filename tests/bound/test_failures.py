"""Whichever process dies or hangs, a call ends: with the right result, or with NaN and an error."""

import gc
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from fp4serve_client import Client, Error
from fp4serve_proto.wire.mailbox import RELAY_LANE, SLOTS
from tests.support.bound import (
    captured,
    in_process,
    layers,
    local_servers,
    padded_call,
    relays,
    upload,
)
from tests.support.fleet import addresses, calls_to, frozen, kill, servers
from tests.support.server import Scrape, refused, wait_until

pytestmark = [pytest.mark.shards, pytest.mark.timeout(180)]

CALL_TIMEOUT = 2


@pytest.fixture
def server(device):
    with local_servers(device, None, []) as (started,):
        upload(started.address, "plain")
        yield started


@pytest.fixture(scope="module")
def lasting(device):
    """No test kills this one."""
    with local_servers(device, None, []) as (started,):
        upload(started.address, "plain")
        yield started


def replayer(experts, device):
    """Return a function that starts a call with new inputs, by a graph if there is a GPU.

    That function returns another, which waits for the result and says whether it is right.
    """
    static = padded_call(5, device)
    graph, out = captured(lambda: experts(*static)) if device != "cpu" else (None, None)

    def start():
        call = padded_call(5, device)
        expected = in_process("plain", *call).cpu()
        if graph:
            for tensor, new in zip(static, call, strict=True):
                tensor.copy_(new)
            graph.replay()
        pending = None if graph else experts.send(*call)

        def finish():
            result = (out if graph else pending.wait()).cpu()
            assert torch.equal(result, expected) or result.isnan().all()
            return torch.equal(result, expected)

        return finish

    assert start()()
    return start


def mailboxes_of(server):
    return Scrape(server).total("shared_regions")


def is_direct(client):
    """Say whether each slot's last call was answered by a server, and not by the relay."""
    (mailbox,) = client._binder._relay._mailboxes
    page = mailbox.memory.page
    used = [(slot, sequence) for slot, sequence in enumerate(page.sequences) if sequence]
    return all(page.lanes_with_result(*each, 1) != [RELAY_LANE] for each in used)


def assert_fails_at_once(start):
    began = time.monotonic()
    assert not any(start()() for _ in range(2 * SLOTS))
    assert time.monotonic() - began < CALL_TIMEOUT


@pytest.mark.parametrize("transport", ["auto", "stream"])
def test_a_call_waits_for_a_restart(device, server, transport):
    with Client(server.address, transport=transport, retry_seconds=0) as client:
        start = replayer(client.bind("plain", device=device), device)
        kill(server)
        finish = start()
        with servers(device, None, server.flags):
            assert finish()
            assert all(start()() for _ in range(5))
            client.check()
            if transport == "auto":  # Calls then go straight to the new server again.
                wait_until(lambda: start()() and is_direct(client))


@pytest.mark.parametrize("fate", ["killed", "frozen", "stopped", "emptied"])
def test_a_replica_takes_over(device, fate):
    with local_servers(device, None, [], []) as pair, Client(addresses(pair)) as client:
        for each in pair:
            upload(each.address, "plain")
        start = replayer(client.bind("plain", device=device, call_timeout=3.4), device)
        serving, replica = sorted(pair, key=calls_to, reverse=True)
        assert calls_to(replica) == 0
        signals = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP, "stopped": signal.SIGTERM}
        if fate == "emptied":
            with Client(serving.address) as own:
                own.delete_weights("plain")
        else:
            serving.process.send_signal(signals[fate])
        assert all(start()() for _ in range(20))
        serving.process.send_signal(signal.SIGCONT)  # Its answer is now a stale one.
        assert all(start()() for _ in range(50))
        client.check()
        assert calls_to(replica) >= 20
        wait_until(lambda: start()() and is_direct(client))


def test_a_stale_answer_is_never_taken_for_a_new_one(device, lasting):
    with Client(lasting.address) as client:
        experts = client.bind("plain", device=device)
        start = replayer(experts, device)
        with frozen(lasting):
            finish = start()
            time.sleep(0.1)
            page = experts._routes[torch.empty(0, device=device).device].mailbox.memory.page
            for slot in range(SLOTS):  # The slot's lane still has the last call's answer.
                page.wake(slot)
            time.sleep(0.1)
        assert finish()
        client.check()


@pytest.mark.parametrize("transport", ["auto", "stream"])
def test_a_call_to_a_dead_server_ends_as_nan_by_its_deadline(device, server, transport):
    with Client(server.address, transport=transport) as client:
        experts = client.bind("plain", device=device, call_timeout=CALL_TIMEOUT)
        start = replayer(experts, device)
        kill(server)
        began = time.monotonic()
        assert not start()()
        assert time.monotonic() - began < 2 * CALL_TIMEOUT
        with refused("UNAVAILABLE", "plain: ", server.address):
            client.check()
        assert_fails_at_once(start)
    with refused("UNAVAILABLE"):
        client.check()


@pytest.mark.parametrize("with_relay", [False, True], ids=["alone", "with-the-relay"])
def test_a_call_to_a_frozen_server_ends_as_nan_by_its_deadline(device, lasting, with_relay):
    with Client(lasting.address) as client:
        start = replayer(client.bind("plain", device=device, call_timeout=CALL_TIMEOUT), device)
        if with_relay:
            os.kill(*relays(), signal.SIGSTOP)
        with frozen(lasting):
            began = time.monotonic()
            assert not start()()
            assert CALL_TIMEOUT <= time.monotonic() - began < 3 * CALL_TIMEOUT
            with refused("DEADLINE_EXCEEDED", "plain: "):
                client.check()
        assert_fails_at_once(start)


@pytest.mark.parametrize("transport", ["auto", "stream"])
def test_a_call_ends_when_the_relay_dies(device, lasting, transport):
    with Client(lasting.address, transport=transport) as client:
        start = replayer(client.bind("plain", device=device), device)
        with frozen(lasting):
            finish = start()
            os.kill(*relays(), signal.SIGKILL)
            assert not finish()
        with refused("UNAVAILABLE", "relay has exited"):
            client.check()
        assert_fails_at_once(start)


@pytest.mark.parametrize(
    ("change", "code"), [("put", "FAILED_PRECONDITION"), ("delete", "NOT_FOUND")]
)
def test_a_bound_layer_keeps_its_version(device, lasting, change, code):
    with Client(lasting.address) as client:
        stored = client.put_weights("changing", layers()["plain"])
        experts = client.bind("changing", device=device)
        assert experts.version == stored.version
        start = replayer(experts, device)
        if change == "put":
            client.put_weights("changing", layers()["other"])
        else:
            client.delete_weights("changing")
        assert not start()()
        with refused(code, "changing"):
            client.check()


def test_a_caller_that_scribbles_harms_only_itself(device, lasting):
    with Client(lasting.address) as good, Client(lasting.address) as bad:
        start = replayer(good.bind("plain", device=device), device)
        experts = bad.bind("plain", max_tokens=16, device="cpu")
        mailbox = experts._routes[torch.device("cpu")].mailbox
        experts(*padded_call(16, "cpu"))
        page = mailbox.memory.page
        payloads = torch.frombuffer(mailbox.memory.payloads.mapping, dtype=torch.uint8)
        shape = max(page.shapes)
        for step in range(300):
            payloads.random_()
            slot = step % SLOTS
            page.shapes[slot] = shape ^ (step % 3 and 1 << step % 64)
            page.clipped[slot] = 2**64 - 1 - step
            page.answers[slot][0] = (page.sequences[slot] << 8) % 2**64
            sequence = int(torch.randint(2**63 - 1, ())) * 2 if step % 2 else step
            page.on_host[slot] = sequence * (step % 5 > 0)
            page.sequences[slot] = sequence
            assert start()()
        good.check()
        with pytest.raises(Error):
            bad.check()


_CALLER = """
import sys
from fp4serve_client import Client
from tests.support.bound import padded_call
experts = Client(sys.argv[1]).bind("plain", device=sys.argv[2])
call = padded_call(5, sys.argv[2])
print(flush=True)
while True:
    experts(*call).cpu()
"""


def test_a_killed_caller_leaves_nothing_behind(device, lasting):
    command = [sys.executable, "-c", _CALLER, lasting.address, device]
    with Client(lasting.address) as client:
        start = replayer(client.bind("plain", device=device), device)
        wait_until(lambda: mailboxes_of(lasting) == 1)
        with subprocess.Popen(command, stdout=subprocess.PIPE) as caller:
            caller.stdout.readline()
            assert start()()
            assert relays(caller.pid)
            caller.kill()
        wait_until(lambda: not relays(caller.pid) and mailboxes_of(lasting) == 1)
        assert start()()
        client.check()
    wait_until(lambda: not Scrape(lasting).total("admission_used", resource="inflight_bytes"))


def _shared_mappings():
    return Path("/proc/self/maps").read_text().count("memfd:fp4serve")


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_a_client_takes_its_relay_and_its_memory_with_it(device, lasting, ending):
    gc.collect()
    before = _shared_mappings()
    client = Client(lasting.address)
    experts, call = client.bind("plain", device=device), padded_call(5, device)
    out = experts(*call)
    assert len(relays()) == 1
    if ending == "closed":
        client.close()
        client.check()
        with refused("CANCELLED", "closed"):
            experts(*call)
    del client, experts
    gc.collect()
    assert torch.equal(out, in_process("plain", *call))
    assert not relays()
    assert _shared_mappings() == before
    wait_until(lambda: not mailboxes_of(lasting))


def test_closing_raises_in_a_thread_that_is_waiting(lasting):
    with Client(lasting.address) as client, ThreadPoolExecutor(1) as pool:
        experts = client.bind("plain", device="cpu")
        with frozen(lasting):
            waiting = pool.submit(experts.send(*padded_call(5, "cpu")).wait)
            time.sleep(0.1)
            client.close()
            with refused("CANCELLED", "closed"):
                waiting.result(10)


def test_a_mailbox_that_finds_no_room_is_relayed_until_there_is_some():
    with (
        local_servers("cpu", None, ["--max-inflight-bytes", "4MiB"]) as (server,),
        Client(server.address) as first,
        Client(server.address) as second,
        Client(server.address, transport="shared") as strict,
    ):
        upload(server.address, "plain")
        assert first.bind("plain", max_tokens=600, device="cpu").path == "host"
        experts = second.bind("plain", max_tokens=600, device="cpu")
        assert experts.path == "relay"
        start = replayer(experts, "cpu")
        with refused("FAILED_PRECONDITION", "bind fewer tokens"):
            strict.bind("plain", max_tokens=600, device="cpu")
        strict.close()
        first.close()
        wait_until(lambda: start()() and is_direct(second))


def test_a_graph_that_outlives_its_client_gives_nan(device, lasting):
    if device == "cpu":
        pytest.skip("needs a CUDA GPU")
    with Client(lasting.address) as client:
        start = replayer(client.bind("plain"), device)
    assert_fails_at_once(start)


def test_a_forked_child_cannot_use_its_parents_layer(lasting):
    with Client(lasting.address) as client:
        experts, call = client.bind("plain", device="cpu"), padded_call(5, "cpu")
        if not (child := os.fork()):
            try:
                with refused("FAILED_PRECONDITION", "fork"):
                    experts(*call)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert not experts(*call).isnan().any()
