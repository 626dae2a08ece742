"""Tests what a client may do with shared memory, and that it can harm no other client."""

import asyncio
import contextlib
import fcntl
import os
import random
import signal
import stat
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import grpc
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fp4serve_client import AsyncClient, Client
from fp4serve_client._messages import requests
from fp4serve_client._transport.shm import ShmTransport
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import framing
from fp4serve_server.errors import StartupError
from fp4serve_server.frontend.socket_paths import bind_sockets
from fp4serve_server.limits import MAX_REGIONS
from tests.support.inputs import FP4, random_nvfp4, random_rows
from tests.support.layers import random_call, random_layer
from tests.support.reference import Product
from tests.support.server import Scrape, refused, serving, wait_until
from tests.support.wire import RawSocket, result_of, start_of, with_payload

REGION = 1 << 20
INVALID = grpc.StatusCode.INVALID_ARGUMENT.value[0]


@pytest.fixture(scope="module")
def server(device):
    with serving(device, "--region-bytes", str(REGION)) as running:
        yield running


@pytest.fixture(autouse=True)
def w(server, client):
    """After each test another client is still served, and every other region has been freed."""
    client.put_weights("w", weights := random_nvfp4(2, 24, 32))
    a = random_rows(5, 32)
    yield weights
    Product(a, weights, [2, 3]).check(client.grouped_gemm(a, "w", [2, 3]))
    wait_until(lambda: regions(server) == (1, 1))


@pytest.fixture
def raw(server):
    with RawSocket(server) as opened:
        yield opened


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture
def places(monkeypatch):
    """Collect the offsets in the region at which clients ask for results."""
    found, pack = set(), framing.pack_request_header
    monkeypatch.setattr(framing, "pack_request_header", lambda *a: found.add(a[3]) or pack(*a))
    return found


def regions(server):
    """Count the regions by the server's metric, and by the kernel's maps."""
    mapped = Path(f"/proc/{server.process.pid}/maps").read_text().count("memfd:fp4serve")
    return Scrape(server).total("shared_regions"), mapped


def test_a_call_written_from_the_protocol(raw, client, w):
    assert raw.greeting.region_bytes == REGION
    a = random_rows(4, 32, FP4)
    raw.send(raw.place(*start_of(7, a, "w", [1, 3]), at=48, results_at=REGION - 192, room=191))
    answer = raw.answer()
    assert (answer.id, answer.results_bytes) == (7, 192)
    assert answer.failure.code == grpc.StatusCode.OUT_OF_RANGE.value[0]
    assert not any(raw.region[-192:])
    raw.send(raw.place(*start_of(7, a, "w", [1, 3]), at=48, results_at=REGION - 192, room=192))
    Product(a, w, [1, 3]).check(result_of(raw.answer(), raw.region[-192:]))


NUMBERS = st.builds(
    lambda edge, off: min(edge + off, 2**63 - 1),
    st.sampled_from([0, 256, 1024, REGION - 256, REGION, 2**32, 2**63 - 16, -(2**62)]),
    st.sampled_from([0, 0, 0, 0, 16, -16, 1]),
)


@settings(max_examples=400, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(st.integers(0, 4), NUMBERS, max_size=3))
def test_every_offset_and_length_is_checked(raw, changes):
    at, size, results_at, room, offset = ({0: 0, 1: 512, 2: 4096, 3: 256, 4: 0} | changes).values()
    start, _ = start_of(1, random_rows(4, 32), "w", [1, 3])
    start.payload_offset, start.payload_bytes = at, size
    start.results_offset, start.results_room = results_at, room
    start.grouped_gemm.problems[0].a.offset = offset
    spans = [(at, size, REGION), (results_at, room, REGION), (offset, 256, size)]
    fits = all(i % 16 == 0 and 0 <= i <= i + length <= end for i, length, end in spans)
    raw.send(start)
    answer = raw.answer()
    assert answer.HasField("grouped_gemm") == (fits and room >= 192), answer.failure
    assert answer.failure.code != grpc.StatusCode.INTERNAL.value[0]


@pytest.mark.parametrize(
    ("data", "said"),
    [(b"\3\0\0\0\x1a\xff\xff", "not a valid ComputeRequest"), (b"\xff" * 4, "4294967295 bytes")],
)
def test_what_is_not_a_message_ends_the_connection(raw, data, said):
    raw.socket.sendall(data)
    assert said in raw.answer().failure.message
    assert raw.answer() is None


def test_a_chunk_is_refused(raw):
    start = raw.place(*start_of(1, random_rows(4, 32), "w", [1, 3]))
    start.chunk = b"x"
    raw.send(start)
    assert "payloads lie in the region" in raw.answer().failure.message


def test_the_region_cannot_be_resized_or_sealed_further(raw):
    for size in (0, 2 * REGION):
        with pytest.raises(PermissionError):
            os.ftruncate(raw.descriptor, size)
    with pytest.raises(PermissionError):
        fcntl.fcntl(raw.descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)


def test_a_client_that_scribbles_on_its_calls_spoils_no_other(raw, client):
    layer = random_layer(4, 32, 16)
    client.put_weights("layer", layer)
    given = random_call(8, layer)
    expected = client.moe("layer", *given)
    start, payload = with_payload(1, requests.moe("layer", *given, None))
    raw.place(start, payload)
    noise, done = random.Random(0).randbytes(len(payload)), threading.Event()

    def scribble():
        while not done.wait(0.0001):
            raw.region[: len(payload)] = random.choice([noise, payload, payload])

    (scribbler := threading.Thread(target=scribble)).start()
    codes = set()
    try:
        for _ in range(300):
            raw.send(start)
            torch.testing.assert_close(client.moe("layer", *given), expected)
            codes.add(raw.answer().failure.code)
    finally:
        done.set()
        scribbler.join()
    assert codes == {0, INVALID}


def test_a_client_that_never_reads_is_no_longer_read(raw):
    raw.socket.settimeout(1)
    start = raw.place(*start_of(0, random_rows(1, 32), "x" * 250, [1, 0]))
    with pytest.raises(TimeoutError):  # noqa: PT012
        for start.id in range(100_000):
            raw.send(start)


def test_clients_that_die_with_calls_in_flight(server):
    for _ in range(20):
        with RawSocket(server) as raw:
            start = raw.place(*start_of(0, random_rows(500, 32), "w", [200, 300]))
            for start.id in range(50):
                raw.send(start)
            raw.socket.sendall(b"\x20\0\0\0half a mess")


def test_a_killed_process_leaves_nothing_and_a_forked_one_takes_nothing(server):
    program = f"""if 1:
        import os, signal, time, torch
        from fp4serve_client import Client, Error
        client, a = Client({server.address!r}), torch.ones(1, 32).half()
        kept = client.grouped_gemm(a, "w", [1, 0])
        copy, (wait, go) = kept.clone(), os.pipe()
        if not (child := os.fork()):
            os.read(wait, 1)
            try:
                client.grouped_gemm(a, "w", [1, 0])
            except Error as error:
                print(error.message, torch.equal(kept, copy), flush=True)
            client.close()
            os._exit(0)
        del kept
        for _ in range(3):
            client.grouped_gemm(2 * a, "w", [1, 0])
        os.write(go, b"x")
        os.waitpid(child, 0)
        print(torch.equal(client.grouped_gemm(a, "w", [1, 0]), copy), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    environment = os.environ | {"GRPC_ENABLE_FORK_SUPPORT": "0"}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, env=environment)
    assert done.stdout.endswith(b"make one in each process True\nTrue\n"), done.stderr


def test_results_stay_right_however_many_are_kept_and_outlive_their_client(server, w, reports):
    rows = [random_rows(400, 32) for _ in range(120)]  # The results would fill the region twice.
    with Client(server.address, on_report=reports.append) as other:
        outs = [other.grouped_gemm(a, "w", [400, 0])[1:] for a in rows]
    assert {report.transport for report in reports} == {"shared"}
    for a, out in zip(rows, outs, strict=True):
        Product(a[1:], w, [399, 0]).check(out)


def test_room_comes_back_from_dropped_results_and_abandoned_calls(client, reports, places):
    a = random_rows(2000, 32)
    for _ in range(30):
        client.grouped_gemm(a, "w", [2000, 0])
    assert len(places) <= 2
    for _ in range(30):
        with refused("DEADLINE_EXCEEDED"):
            client.grouped_gemm(a, "w", [2000, 0], timeout=0)
        client.info()
    client.grouped_gemm(a, "w", [2000, 0])
    assert {report.transport for report in reports} == {"shared"}


def test_a_fork_costs_no_room_for_results_that_were_dropped_before_it(client, places):
    a = random_rows(2000, 32)
    for _ in range(5):
        client.grouped_gemm(a, "w", [2000, 0])
        os.waitpid(os.fork() or os._exit(0), 0)
    assert len(places) <= 2


def test_a_full_socket_neither_blocks_a_loop_nor_fails_other_calls(server, w, reports):
    a = random_rows(1, 32)

    async def main():
        async with AsyncClient(server.address, on_report=reports.append) as client:
            await client.grouped_gemm(a, "w", [1, 0])
            server.process.send_signal(signal.SIGSTOP)
            try:
                calls = [client.grouped_gemm(a, "w", [1, 0], timeout=30) for _ in range(1800)]
                patient = asyncio.gather(*calls)
                await asyncio.sleep(0)
                with refused("DEADLINE_EXCEEDED"):
                    await client.grouped_gemm(a, "w", [1, 0], timeout=0.05)
            finally:
                server.process.send_signal(signal.SIGCONT)
            return await patient

    outs = asyncio.run(main())
    Product(a.expand(1800, 32), w, [1800, 0]).check(torch.cat(outs))
    assert {report.transport for report in reports} == {"shared", "stream"}


def test_a_request_that_is_longer_than_the_socket_holds(client, reports):
    client.put_weights(name := "w" * 250, w := random_nvfp4(8, 16))
    a = random_rows(1024, 16)
    for _ in range(2):
        Product(a, w, [1024]).check(torch.cat(client.gemm_batch([(r, name) for r in a.split(1)])))
    assert [report.transport for report in reports] == ["shared"] * 2


def test_such_a_request_does_not_block_a_loop(server, client):
    client.put_weights(name := "w" * 250, w := random_nvfp4(8, 16))
    a = random_rows(1024, 16)

    async def main():
        async with AsyncClient(server.address) as client:
            await client.gemm_batch([(a, name)])
            server.process.send_signal(signal.SIGSTOP)
            try:
                pairs = [(row, name) for row in a.split(1)]
                call = asyncio.create_task(client.gemm_batch(pairs, timeout=30))
                await asyncio.sleep(0)  # A blocked loop would let the call expire here.
            finally:
                server.process.send_signal(signal.SIGCONT)
            return await call

    Product(a, w, [1024]).check(torch.cat(asyncio.run(main())))


def test_what_the_region_cannot_hold_goes_by_the_stream(client, reports, w):
    client.put_weights("wide", wide := random_nvfp4(30_000, 32))
    for rows, name, b in [(20_000, "w", w[0]), (20, "wide", wide), (2, "wide", wide)]:
        a = random_rows(rows, 32)
        Product(a, b, [rows]).check(client.gemm_batch([(a, (name, 0))])[0])
    assert [report.transport for report in reports] == ["stream", "stream", "shared"]


def test_clients_beyond_the_last_region_use_the_stream(server, client, reports):
    a = random_rows(1, 32)
    client.grouped_gemm(a, "w", [1, 0])
    wait_until(lambda: regions(server) == (1, 1))
    with contextlib.ExitStack() as stack:
        for _ in range(MAX_REGIONS - 1):
            stack.enter_context(RawSocket(server))
        with Client(server.address, on_report=reports.append) as late:
            late.grouped_gemm(a, "w", [1, 0])
        with (
            Client(server.address, transport="shared") as insisting,
            refused("FAILED_PRECONDITION", server.socket_path, "no region"),
        ):
            insisting.grouped_gemm(a, "w", [1, 0])
    assert [report.transport for report in reports] == ["shared", "stream"]


def test_a_client_that_is_dropped_lets_go_of_its_region(server):
    Client(server.address).grouped_gemm(random_rows(1, 32), "w", [1, 0])


def test_the_socket_of_another_server_is_not_used(server):
    with pytest.raises(ConnectionRefusedError, match="another server's"):
        ShmTransport(pb.InfoResponse(socket_path=server.socket_path, instance="other"), "", True)


def test_the_socket_is_private_and_has_one_owner(folder):
    path = folder / "new" / "socket"
    with bind_sockets(path):
        assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]
        with pytest.raises(StartupError, match="another server has it"), bind_sockets(path):
            pass
        assert path.is_socket()
    assert not path.exists()


def test_a_path_that_will_not_do(folder):
    (folder / "notes").write_text("kept")
    (folder / "open").mkdir()
    (folder / "open").chmod(0o777)
    for name, said in [("notes", "not a socket"), ("open/s", "chmod o-w"), ("x" * 120, "too long")]:
        with pytest.raises(StartupError, match=said), bind_sockets(folder / name):
            pass
    assert (folder / "notes").read_text() == "kept"
