"""Takes a mailbox from each client of the mailbox socket."""

import asyncio
import contextlib
import os
import socket
from functools import cached_property, partial

from grpc import StatusCode

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.framing import Deframer, framed
from fp4serve_server.frontend.handler import encode_failure
from fp4serve_server.frontend.mailbox.memory import AttachedMemory
from fp4serve_server.frontend.mailbox.poller import Poller
from fp4serve_server.frontend.mailbox.session import MailboxSession
from fp4serve_server.frontend.parsing import parse
from fp4serve_server.frontend.unix import UnixListener
from fp4serve_server.observability.call_log import Caller, log_call
from fp4serve_server.status import RequestError, Status

_ATTACH_SECONDS = 5
_MAX_ATTACH_BYTES = 256
_MAX_DESCRIPTORS = 3  # It is one too many, so that an excess shows.


class MailboxListener(UnixListener):
    _host_bytes = 0  # The server pins these for its clients, so they are bounded.

    @cached_property
    def _poller(self) -> Poller:
        return Poller(self._handler)

    async def _serve(self, client: socket.socket, caller: Caller) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as held, contextlib.suppress(OSError):
            self._greet(client)
            data, descriptors = await _receive(client)
            for descriptor in descriptors:
                held.callback(os.close, descriptor)
            if not data:  # The client only asked whether this server is on its host.
                return
            try:
                (message,) = Deframer(_MAX_ATTACH_BYTES).feed(data)
                attach = parse(pb.Attach, message)
                self._reserve(0 if attach.device_proof else attach.memory_bytes, held)
                mapping = partial(AttachedMemory, self._device, attach, descriptors)
                memory = await loop.run_in_executor(self._thread, mapping)
            except (OSError, OverflowError, RequestError, RuntimeError, ValueError) as error:
                status = Status(StatusCode.FAILED_PRECONDITION, f"cannot use a mailbox: {error}")
                log_call(caller, "socket", status, 0)
                _respond(client, pb.ComputeResponse(failure=encode_failure(status)))
                return
            try:
                _respond(client, pb.ComputeResponse())
                await self._run(client, MailboxSession(caller, memory, self._handler, self._poller))
            finally:
                await loop.run_in_executor(self._thread, memory.close)

    def _reserve(self, nbytes: int, held: contextlib.ExitStack) -> None:
        limit = self._handler.limits.max_inflight_bytes
        if not 0 <= nbytes <= limit - self._host_bytes:
            raise ValueError(
                f"it takes {nbytes} bytes and other mailboxes take {self._host_bytes}, over the "
                f"limit of {limit}: bind fewer tokens, or raise --max-inflight-bytes"
            )
        self._host_bytes += nbytes
        held.callback(lambda: setattr(self, "_host_bytes", self._host_bytes - nbytes))


async def _receive(client: socket.socket) -> tuple[bytes, list[int]]:
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(client.fileno(), is_readable.set)
    try:
        await asyncio.wait_for(is_readable.wait(), _ATTACH_SECONDS)
    finally:
        loop.remove_reader(client.fileno())
    return socket.recv_fds(client, _MAX_ATTACH_BYTES, _MAX_DESCRIPTORS)[:2]


def _respond(client: socket.socket, response: pb.ComputeResponse) -> None:
    client.send(framed(response.SerializeToString()), socket.MSG_NOSIGNAL)
