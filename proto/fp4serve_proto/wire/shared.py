"""Host memory that processes share by a descriptor."""

import fcntl
import mmap
import os

import torch

from fp4serve_kernels import runtime
from fp4serve_proto.wire.memory import host_bytes

# A mapped file that is cut short kills its reader. The last seal keeps a peer from adding more.
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL


class HostMemory:
    """Making one and closing it take milliseconds, so neither is for an event loop."""

    def __init__(self, device: torch.device, size: int, descriptor: int | None = None) -> None:
        """Allocate memory, or map another process's. If `device` is a GPU, it can then reach it."""
        self.size = size
        self._gpu = device if device.type == "cuda" else None
        self.descriptor = _create(size) if descriptor is None else os.dup(descriptor)
        try:
            is_sealed = fcntl.fcntl(self.descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
            if not is_sealed:
                raise ValueError("shared memory must be a memfd that is sealed against shrinking")
            self.mapping = mmap.mmap(self.descriptor, size)
            mapped = torch.frombuffer(self.mapping, dtype=torch.uint8)
            self.view, self.address = host_bytes(mapped), mapped.data_ptr()
            if self._gpu:
                runtime.pin(self._gpu, self.address, size)
        except BaseException:
            os.close(self.descriptor)
            raise

    def close(self) -> None:
        """Call it when no GPU touches the memory. It is unmapped once its last view has gone."""
        os.close(self.descriptor)
        if self._gpu:
            runtime.unpin(self._gpu, self.address)
        del self.view, self.mapping


def _create(size: int) -> int:
    descriptor = os.memfd_create("fp4serve", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(descriptor, size)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, _SEALS)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
