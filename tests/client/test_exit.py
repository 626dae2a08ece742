"""A thread that an exit or a fork kills inside gRPC or torch can hang or abort the process."""

import subprocess
import sys

import pytest

from tests.support.server import TRANSPORTS

LEFTOVERS = """
import _thread, asyncio, gc, sys, time, grpc, torch
from fp4serve_client import AsyncClient, Client, Error, quantize

async def call(method, *arguments, **options):
    try:
        result = method(*arguments, **options)
        return await result if asyncio.iscoroutine(result) else result
    except Error as error:
        kept.append(error)  # An uncaught one would keep its frames until the exit too.

async def main(address, transport):
    a, w = torch.ones(1, 32).half(), quantize(torch.ones(1, 8, 32))
    for kind in (Client, AsyncClient):
        client = kind(address, transport=transport)
        for name in ("exit", ""):
            await call(client.put_weights, name, w)
        for name, timeout in [("exit", 20), ("missing", 20), ("exit", 1e-6)]:
            await call(client.grouped_gemm, a, name, [1], timeout=timeout)
        await call(client.close)
        await call(kind(address, transport=transport).grouped_gemm, a, "exit", [1])  # never closed

gc.disable()
kept = []
asyncio.run(main(*sys.argv[1:]))
while _thread._count():
    time.sleep(0.01)
print(*{error.code.name for error in kept} - {"DEADLINE_EXCEEDED"})
kinds = map(type, gc.get_objects())
print(sum(issubclass(kind, grpc.Future) and hasattr(kind, "__del__") for kind in kinds))
"""

# gRPC's threads are slow to get on, as on a busy machine. The last exit handler counts the threads.
LAGGING = """
import atexit, sys
atexit.register(lambda: print(len(sys._current_frames())))

import asyncio, threading, time, torch
from fp4serve_client import AsyncClient, Client, quantize

def lag(frame, event, _):
    if event == "return" and frame.f_code.co_name in ("consume_request_iterator", "channel_spin"):
        time.sleep(0.2)

def done(result):
    return asyncio.run(result) if asyncio.iscoroutine(result) else result

threading.setprofile(lag)
address, kind, ending = sys.argv[1:]
client, w = globals()[kind](address, transport="stream"), quantize(torch.ones(1, 8, 32))
done(client.put_weights("exit", w))
assert done(client.grouped_gemm(torch.ones(1, 32).half(), "exit", [1])).shape == (1, 8)
if ending == "closed":
    done(client.close())
"""


def run(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_no_rpc_is_left_for_the_garbage_collector(server, transport):
    codes, rpcs_left = run(LEFTOVERS, server.address, transport).splitlines()
    assert sorted(codes.split()) == ["INVALID_ARGUMENT", "NOT_FOUND"]
    assert rpcs_left == "0"


@pytest.mark.parametrize("kind", ["Client", "AsyncClient"])
@pytest.mark.parametrize("ending", ["closed", "open"])
def test_no_thread_is_left_for_the_exit_to_kill(server, kind, ending):
    assert run(LAGGING, server.address, kind, ending) == "1\n"
