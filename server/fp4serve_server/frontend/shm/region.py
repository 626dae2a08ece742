"""The memory that the server shares with one client."""

import fcntl
import mmap
import os

import torch

from fp4serve_proto.wire.memory import host_bytes
from fp4serve_server.engine.request import Location
from fp4serve_server.frontend.buffers import HostBuffer

# A mapped file that is cut short kills its reader. The last seal keeps the client from adding more.
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL


class SharedRegion:
    """Making one and closing it take milliseconds, so neither is for the event loop."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._device = device
        self.descriptor = os.memfd_create("fp4serve", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            os.ftruncate(self.descriptor, size)
            fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, _SEALS)
            mapped = torch.frombuffer(mmap.mmap(self.descriptor, size), dtype=torch.uint8)
            location = Location.PINNED if device.type == "cuda" else Location.PAGEABLE
            self.buffer = HostBuffer(host_bytes(mapped), mapped.data_ptr(), location)
            self._call_cuda("cudaHostRegister", size, 0)
        except BaseException:
            os.close(self.descriptor)
            raise

    def close(self) -> None:
        """Call it when no copy touches the region. Its pages last until the client unmaps them."""
        os.close(self.descriptor)
        self._call_cuda("cudaHostUnregister")
        self.buffer.memory.release()
        del self.buffer

    def _call_cuda(self, function: str, *arguments: int) -> None:
        if self._device.type == "cuda":
            with torch.cuda.device(self._device):
                call = getattr(torch.cuda.cudart(), function)
                torch.cuda.check_error(call(self.buffer.address, *arguments))
