"""While one call's slow step lasts, the server goes on answering other callers."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from fp4serve_client import Client
from tests.support.injection import run_in_children
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import TRANSPORTS, Scrape, refused, serving, wait_until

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
    pairs = [(random_rows(1, 16), random_nvfp4(1, 16)) for _ in range(1024)]
    with held_at(gates / step, client.gemm_batch, pairs) as running:
        check_others_go_on(server)
    for (a, w), out in zip(pairs, running.result(), strict=True):
        Product(a, w, [1]).check(out)


@pytest.mark.parametrize("transport", ["unary"])
@pytest.mark.parametrize("step", ["copy", "encode"])
def test_a_large_unary_call(server, client, gates, step):
    client.put_weights("w", W)
    a = random_rows(8000, 512)
    with held_at(gates / step, client.grouped_gemm, a, "w", [8000]) as running:
        check_others_go_on(server)
    Product(a[::97], W, [len(a[::97])]).check(running.result()[::97])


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
        with refused("DEADLINE_EXCEEDED"):
            running.result()
        assert grew("admission_used", resource="inflight_bytes") > 0
    wait_until(lambda: grew("admission_used", resource="inflight_bytes") == 0)
    assert grew("rows_total") == 0
