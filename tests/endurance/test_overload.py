"""Ten times what is admitted, all at once, against a server whose memory is capped."""

import asyncio
import collections
import contextlib
import resource
import signal

import pytest

from fp4serve_client import AsyncClient, Client, Error
from fp4serve_client._messages import requests
from fp4serve_proto.v1.fp4serve_pb2_grpc import Fp4ServiceStub
from tests.support.inputs import random_nvfp4, random_rows
from tests.support.reference import Product
from tests.support.server import TRANSPORTS, Scrape, memory_of, open_channel, restart_peak, serving

pytestmark = pytest.mark.endurance

MIB = 1 << 20
LIMIT, CALL, CLIENTS, WAVES = 64 * MIB, 4 * MIB, 8, 3
CALLS = 10 * LIMIT // CALL
ROOM = 6 * LIMIT  # for the calls, gRPC's buffers, and computing; the load is 10 times the limit
RESERVE = 4 * 2 * CALL  # The heap starts with room for four of the largest messages.


def flood(fault_injector, transport, limit, cap):
    """No admitted call ends before every other has been refused, so no refusal waits for one."""
    w, rows = random_nvfp4(16, 2048), [random_rows(1024, 2048) for _ in range(4)]
    expected, outcomes = [Product(a, w, [1024]) for a in rows], collections.Counter()
    flags = [f"--max-inflight-bytes={limit}", f"--max-message-bytes={2 * CALL}", "--no-batching"]

    async def call(client, index):
        try:
            expected[index].check(await client.grouped_gemm(rows[index], "w", [1024]))
            outcomes["right"] += 1
        except Error as error:
            outcomes["busy" if error.retry_after else str(error)] += 1

    async def wave(server):
        async with contextlib.AsyncExitStack() as stack:
            settings = {"transport": transport, "retry_seconds": 0}
            clients = [AsyncClient(server.address, **settings) for _ in range(CLIENTS)]
            for client in clients:
                await stack.enter_async_context(client)
            with fault_injector.holding():
                calls = [call(clients[n % CLIENTS], n % len(rows)) for n in range(CALLS)]
                running = list(map(asyncio.create_task, calls))
                async with asyncio.timeout(30):
                    while sum(not each.done() for each in running) > await waiting(server):  # noqa: ASYNC110
                        await asyncio.sleep(0.05)
            await asyncio.gather(*running)

    async def waiting(server):
        return (await asyncio.to_thread(Scrape, server)).total("queue_depth") + 1

    with serving("cpu", *flags) as server, Client(server.address, transport="unary") as first:
        first.put_weights("w", w)
        first.grouped_gemm(rows[0], "w", [1024])
        if cap:  # it covers all but what clients share, which is theirs to fill
            most = memory_of(server, "VmData") + ROOM
            resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (most, most))
        before = restart_peak(server)
        for _ in range(WAVES if cap else 1):
            asyncio.run(wave(server))
        growth = memory_of(server, "VmHWM") - before
    print(f"{transport}: {dict(outcomes)}, and the peak rose by {growth / MIB:.0f} MiB")
    return outcomes, growth


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_excess_is_refused_at_once_and_the_rest_are_right(fault_injector, transport):
    outcomes, growth = flood(fault_injector, transport, LIMIT, cap=True)
    assert set(outcomes) == {"right", "busy"}
    assert WAVES <= outcomes["right"] <= WAVES * LIMIT // CALL
    assert RESERVE + growth < ROOM


def test_without_the_limit_that_load_would_not_fit(fault_injector):
    outcomes, growth = flood(fault_injector, "stream", 100 * LIMIT, cap=False)
    assert outcomes == {"right": CALLS}
    assert growth > ROOM


def test_thousands_of_small_calls_at_once_all_get_an_answer_from_the_server():
    request = requests.grouped_gemm(random_rows(1, 32), "w", [1], None).whole()
    with serving("cpu") as server, contextlib.ExitStack() as stack:
        stack.enter_context(Client(server.address)).put_weights("w", random_nvfp4(8, 32))
        stubs = [Fp4ServiceStub(stack.enter_context(open_channel(server))) for _ in range(24)]
        for stub in stubs:
            stub.GroupedGemm(request)
        server.process.send_signal(signal.SIGSTOP)  # so that they arrive together
        calls = [stub.GroupedGemm.future(request) for stub in stubs * 128]
        server.process.send_signal(signal.SIGCONT)
        assert {call.code().name for call in calls} <= {"OK", "RESOURCE_EXHAUSTED"}
