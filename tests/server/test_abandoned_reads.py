"""A message that arrives after the server has given up on its RPC must still be freed."""

import ctypes
import time
from functools import partial

import pytest

from fp4serve_client._messages import uploads
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from tests.support.injection import run_in_children
from tests.support.inputs import random_nvfp4
from tests.support.server import Scrape, open_channel, refused, serving, wait_until

MIB = 1 << 20
RPCS = 4
HEADER = next(uploads.put_weights("w", random_nvfp4(8, 32), None)).SerializeToString()

# An RPC that has ended leaves a file, and sends no status until that file has been removed.
# Every RPC also records the bytes that malloc has in use. Resident memory would count free pages.
LINGERING = """if 1:
    import asyncio, ctypes, pathlib
    from fp4serve_server.frontend.grpc.handlers import GrpcHandlers

    class Mallinfo(ctypes.Structure):
        names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
        _fields_ = [(name, ctypes.c_size_t) for name in names.split()]
    mallinfo = ctypes.CFUNCTYPE(Mallinfo)(("mallinfo2", ctypes.CDLL(None)))

    async def lingering(*arguments, handle=GrpcHandlers._handle):
        response = await handle(*arguments)
        heap = mallinfo()
        with pathlib.Path({folder!r}, "in_use").open("a") as log:
            print(heap.uordblks + heap.hblkhd, file=log)
        if name := dict(arguments[-1].invocation_metadata()).get("linger"):
            (gate := pathlib.Path({folder!r}, name)).touch()
            while gate.exists():
                await asyncio.sleep(0.01)
        return response
    GrpcHandlers._handle = lingering
"""

pytestmark = pytest.mark.skipif(
    not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33"
)


@pytest.mark.parametrize(
    ("method", "first", "code", "reason"),
    [
        ("Compute", [], "UNAVAILABLE", "idle stream"),
        ("GroupedGemm", [], "DEADLINE_EXCEEDED", "did not arrive"),
        ("PutWeights", [HEADER], "DEADLINE_EXCEEDED", "did not arrive"),
    ],
    ids=["evicted stream", "stalled call", "stalled upload"],
)
def test_a_late_message_is_freed(monkeypatch, tmp_path, then_silence, method, first, code, reason):
    def messages(gate):
        yield from first
        wait_until(gate.exists)
        yield late
        time.sleep(0.3)  # The end of the message may still be on its way.
        gate.unlink()

    def in_use():
        client.info()
        return int((tmp_path / "in_use").read_text().split()[-1])

    run_in_children(monkeypatch, tmp_path, LINGERING.format(folder=str(tmp_path)))
    late = pb.ComputeRequest(chunk=bytes(60 * MIB)).SerializeToString()
    with (
        serving("cpu", "--stall-seconds=1", f"--max-streams={RPCS}") as server,
        server.client() as client,
        open_channel(server) as channel,
    ):
        before = in_use()
        start = partial(channel.stream_stream(f"/fp4serve.v1.Fp4Service/{method}"), timeout=60)
        names = map(str, range(RPCS))
        rpcs = [start(messages(tmp_path / name), metadata=[("linger", name)]) for name in names]
        if method == "Compute":
            wait_until(lambda: Scrape(server).total("admission_used", resource="streams") == RPCS)
            time.sleep(1.1)
            rpcs += [start(then_silence()) for _ in range(RPCS)]  # Each evicts an idle stream.
        for rpc in rpcs[:RPCS]:
            with refused(code, reason):
                list(rpc)
        channel.close()  # An open connection keeps read buffers of up to a message's size.
        wait_until(lambda: in_use() - before < len(late) // 2, 10)
