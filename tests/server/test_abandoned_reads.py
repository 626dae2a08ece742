"""A message that arrives after the server has given up on its RPC must still be freed."""

import threading
import time
from functools import partial

import pytest

from fp4serve_client._messages import uploads
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from tests.support.injection import run_in_children
from tests.support.inputs import random_nvfp4
from tests.support.server import Scrape, memory_of, open_channel, refused, serving, wait_until

MIB = 1 << 20
RPCS = 4
LATE = pb.ComputeRequest(chunk=bytes(60 * MIB)).SerializeToString()
HEADER = next(uploads.put_weights("w", random_nvfp4(8, 32), None)).SerializeToString()

# An RPC that has ended leaves a file, and sends no status until that file has been removed.
LINGERING = """if 1:
    import asyncio, pathlib
    from fp4serve_server.frontend.grpc.handlers import GrpcHandlers

    async def lingering(*arguments, handle=GrpcHandlers._handle):
        response = await handle(*arguments)
        if name := dict(arguments[-1].invocation_metadata()).get("linger"):
            (gate := pathlib.Path({folder!r}, name)).touch()
            while gate.exists():
                await asyncio.sleep(0.01)
        return response
    GrpcHandlers._handle = lingering
"""


@pytest.mark.parametrize(
    ("method", "first", "code", "reason"),
    [
        ("Compute", [], "UNAVAILABLE", "idle stream"),
        ("GroupedGemm", [], "DEADLINE_EXCEEDED", "did not arrive"),
        ("PutWeights", [HEADER], "DEADLINE_EXCEEDED", "did not arrive"),
    ],
    ids=["evicted stream", "stalled call", "stalled upload"],
)
def test_a_late_message_is_freed(monkeypatch, tmp_path, method, first, code, reason):
    def messages(gate):
        yield from first
        wait_until(gate.exists)
        yield LATE
        time.sleep(0.3)  # The end of the message may still be on its way.
        gate.unlink()

    def silence():
        finished.wait(30)
        yield from ()

    def resident():
        client.put_weights("w", random_nvfp4(8, 32))  # which gives back what is only cached
        return memory_of(server, "VmRSS")

    run_in_children(monkeypatch, tmp_path, LINGERING.format(folder=str(tmp_path)))
    finished = threading.Event()
    with (
        serving("cpu", "--stall-seconds=1", f"--max-streams={RPCS}") as server,
        server.client() as client,
        open_channel(server) as channel,
    ):
        before = resident()
        start = partial(channel.stream_stream(f"/fp4serve.v1.Fp4Service/{method}"), timeout=60)
        names = map(str, range(RPCS))
        rpcs = [start(messages(tmp_path / name), metadata=[("linger", name)]) for name in names]
        if method == "Compute":
            wait_until(lambda: Scrape(server).total("admission_used", resource="streams") == RPCS)
            time.sleep(1.1)
            rpcs += [start(silence()) for _ in range(RPCS)]  # Each evicts an idle stream.
        for rpc in rpcs[:RPCS]:
            with refused(code, reason):
                list(rpc)
        finished.set()
        wait_until(lambda: resident() - before < RPCS * len(LATE) // 2, 10)
