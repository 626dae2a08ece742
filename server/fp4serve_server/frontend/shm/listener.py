"""Gives each client of the shared-memory socket a region."""

import asyncio
import contextlib
import logging
import socket

from fp4serve_proto.wire.shared import HostMemory
from fp4serve_server.engine.request import Location
from fp4serve_server.frontend.buffers import HostBuffer
from fp4serve_server.frontend.shm.session import ShmSession
from fp4serve_server.frontend.unix import UnixListener
from fp4serve_server.observability.call_log import Caller

_log = logging.getLogger(__name__)


class ShmListener(UnixListener):
    async def _serve(self, client: socket.socket, caller: Caller) -> None:
        loop = asyncio.get_running_loop()
        size = self._greeting.region_bytes
        try:
            region = await loop.run_in_executor(self._thread, HostMemory, self._device, size)
        except (OSError, RuntimeError) as error:
            _log.warning("a client gets no region, and will use the stream: %s", error)
            return
        location = Location.PINNED if self._device.type == "cuda" else Location.PAGEABLE
        buffer = HostBuffer(region.view, region.address, location)
        with contextlib.suppress(OSError):  # The client has gone already.
            self._greet(client, region.descriptor)
            await self._run(client, ShmSession(caller, buffer, self._handler))
        buffer.memory.release()  # The pages are then unmapped on the thread.
        await loop.run_in_executor(self._thread, region.close)
