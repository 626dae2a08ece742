"""While one call's slow step lasts, the server goes on answering other callers."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from fp4serve_client import Client
from fp4serve_proto.wire.framing import framed
from tests.support.injection import run_in_children
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import TRANSPORTS, Scrape, refused, serving, wait_until
from tests.support.wire import RawSocket, start_of

# A step says that it has been reached, and then lasts for as long as its gate exists.
GATES = """if 1:
    import pathlib, time
    from fp4serve_server.frontend import decode, handler, payloads
    from fp4serve_server.frontend.grpc import unary

    def gate(owner, name, step):
        def gated(*arguments, real=getattr(owner, name), gate=pathlib.Path({folder!r}, step)):
            if gate.exists() and not gate.read_text():
                gate.write_text("reached")
                while gate.exists():
                    time.sleep(0.01)
            return real(*arguments)
        setattr(owner, name, gated)

    gate(decode.RequestDecoder, "decode", "decode")
    gate(handler, "validate_payload", "validate")
    gate(payloads.InlinePayload, "write", "copy")
    gate(unary, "_encode", "encode")
"""
W = random_nvfp4(512, 512)
PAIRS = [(random_rows(1, 16), random_nvfp4(1, 16)) for _ in range(1024)]


@pytest.fixture(scope="module")
def gates(tmp_path_factory):
    return tmp_path_factory.mktemp("gates")


@pytest.fixture(scope="module")
def server(gates):
    with pytest.MonkeyPatch.context() as patch:
        run_in_children(patch, gates, GATES.format(folder=str(gates)))
        with serving("cpu") as running:
            yield running


@contextlib.contextmanager
def held_at(gate, function, *arguments, **named):
    """Run a call in the background, and hold it at a gate while the block lasts."""
    gate.touch()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(function, *arguments, **named)
        try:
            wait_until(gate.read_text)
            yield running
        finally:
            gate.unlink()


def check_others_go_on(server):
    with Client(server.address, transport="stream") as other:
        a = random_rows(4, 512)
        Product(a, W, [4]).check(other.grouped_gemm(a, "w", [4], timeout=10))


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("step", ["decode", "validate"])
def test_a_thousand_tiny_inline_pairs(server, client, gates, step):
    client.put_weights("w", W)
    with held_at(gates / step, client.gemm_batch, PAIRS) as running:
        check_others_go_on(server)
    for (a, w), out in zip(PAIRS, running.result(), strict=True):
        Product(a, w, [1]).check(out)


@pytest.mark.parametrize("transport", ["unary"])
@pytest.mark.parametrize("step", ["copy", "encode"])
def test_a_large_unary_call(server, client, gates, step):
    client.put_weights("w", W)
    a = random_rows(8000, 512)
    with held_at(gates / step, client.grouped_gemm, a, "w", [8000]) as running:
        check_others_go_on(server)
    Product(a[::97], W, [len(a[::97])]).check(running.result()[::97])


@pytest.mark.parametrize("transport", ["unary"])
@pytest.mark.parametrize("step", ["decode", "encode"])
def test_a_unary_call_counts_for_as_long_as_a_thread_has_it(server, client, gates, step):
    def admitted():
        return Scrape(server).total("admission_used", resource="inflight_bytes")

    with held_at(gates / step, client.gemm_batch, PAIRS[:100], timeout=3) as running:
        with refused("DEADLINE_EXCEEDED"):
            running.result()
        time.sleep(0.2)
        assert admitted() > 0
    wait_until(lambda: admitted() == 0)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_call_that_is_being_decoded_is_neither_evicted_nor_lost_to_a_stop(
    monkeypatch, tmp_path, transport
):
    run_in_children(monkeypatch, tmp_path, GATES.format(folder=str(tmp_path)))
    with (
        serving("cpu", "--max-streams=1") as server,
        Client(server.address, transport=transport, retry_seconds=0) as client,
        Client(server.address, transport="stream", retry_seconds=0) as late,
    ):
        with held_at(tmp_path / "decode", client.gemm_batch, PAIRS[:100]) as running:
            if transport == "stream":
                time.sleep(1.1)
                with refused("RESOURCE_EXHAUSTED", "1 of 1 streams"):
                    late.gemm_batch(PAIRS[:1])
            server.process.terminate()
            wait_until(lambda: "stopping" in server.log())
        assert len(running.result()) == 100


def test_a_flood_on_the_socket_is_answered_whole_and_in_order(server, client):
    client.put_weights("w", W)
    with RawSocket(server) as raw:
        start, _ = start_of(0, random_rows(0, 512), "w", [0])
        messages = []
        for start.id in range(600):
            start.grouped_gemm.problems[0].weights_name = "w" if start.id % 7 else "x" * 3000
            messages.append(framed(start.SerializeToString()))
        raw.socket.sendall(b"".join(messages))
        assert [raw.answer().id for _ in messages] == list(range(600))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_call_that_expires_on_a_thread_keeps_its_memory_until_then_and_never_runs(
    server, client, gates
):
    def grew(name, **labels):
        return Scrape(server).total(name, **labels) - before.total(name, **labels)

    client.put_weights("w", W)
    before = Scrape(server)
    call = random_rows(4, 512), W, [4]
    with held_at(gates / "validate", client.grouped_gemm, *call, timeout=1) as running:
        time.sleep(1)  # The server's deadline is later than the client's.
        with refused("DEADLINE_EXCEEDED"):
            running.result()
        assert grew("admission_used", resource="inflight_bytes") > 0
    wait_until(lambda: grew("admission_used", resource="inflight_bytes") == 0)
    assert grew("rows_total") == 0
