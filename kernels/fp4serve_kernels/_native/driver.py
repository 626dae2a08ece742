"""Calls CUDA's driver and NVRTC through the bindings that torch's CUDA wheels bring.

Nothing here needs nvcc or our own library, so a client can use it on a host with no compiler.
"""

import contextlib
import functools
import os
from typing import Any

import torch

from fp4serve_kernels._native.build import SOURCES
from fp4serve_kernels._nvfp4.formats import round_up
from fp4serve_kernels._utils.devices import DeviceError


@functools.cache
def api() -> Any:
    from cuda.bindings import driver

    return driver


def checked(returned: tuple[Any, ...], action: str) -> Any:
    """Return the first value that a function of the bindings gives after its status."""
    if status := returned[0]:
        raise DeviceError(f"{action}: {status.name}")
    return returned[1] if len(returned) > 1 else None


@functools.cache
def _primary_context(index: int) -> Any:
    checked(api().cuInit(0), "starting CUDA")
    return checked(api().cuDevicePrimaryCtxRetain(index), "opening the GPU")


class context_of:
    """Makes torch's context on the device current in this thread, and gives the driver's API.

    It is a class because a generator would cost each eager call several microseconds.
    """

    __slots__ = ("_context",)

    def __init__(self, device: torch.device) -> None:
        self._context = _primary_context(device.index)

    def __enter__(self) -> Any:
        driver = api()
        checked(driver.cuCtxPushCurrent(self._context), "selecting the GPU")
        return driver

    def __exit__(self, *exception: object) -> None:
        api().cuCtxPopCurrent()


def pin(device: torch.device, address: int, size: int) -> None:
    """Let the GPU reach host memory, at the address that it has on the host."""
    with context_of(device) as driver:
        flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
        checked(driver.cuMemHostRegister(address, size, flags), "pinning host memory")


def unpin(device: torch.device, address: int) -> None:
    with context_of(device) as driver:
        checked(driver.cuMemHostUnregister(address), "unpinning host memory")


def compile_cubin(source: str, capability: tuple[int, int]) -> bytes:
    """Compile a file of csrc/. It may include others there, but no header of the toolkit."""
    from cuda.bindings import nvrtc

    created = nvrtc.nvrtcCreateProgram((SOURCES / source).read_bytes(), source.encode(), 0, [], [])
    program = checked(created, "starting NVRTC")
    try:
        options = [b"-std=c++17", b"-arch=sm_%d%d" % capability, b"-I" + bytes(SOURCES)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program), "reading NVRTC's log"))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(f"NVRTC could not compile {source}:\n{log[:-1].decode()}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program), "compiling"))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin), "compiling")
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class DeviceMemory:
    """GPU memory that processes share by a descriptor. It lasts until the last one lets go."""

    def __init__(self, device: torch.device, size: int, descriptor: int | None = None) -> None:
        """Allocate at least `size` bytes, or map that many of another process's."""
        self._device = device
        with context_of(device) as driver, contextlib.ExitStack() as undo:
            kind = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
            if descriptor is None:
                handle, size = self._allocate(driver, size, kind)
                undo.callback(driver.cuMemRelease, handle)
                exported = driver.cuMemExportToShareableHandle(handle, kind, 0)
                self.descriptor = int(checked(exported, "sharing GPU memory"))
                undo.callback(os.close, self.descriptor)
            else:
                imported = driver.cuMemImportFromShareableHandle(descriptor, kind)
                handle = checked(imported, "opening another process's GPU memory")
                undo.callback(driver.cuMemRelease, handle)
            self.size = size
            self.address = int(checked(driver.cuMemAddressReserve(size, 0, 0, 0), "reserving"))
            undo.callback(driver.cuMemAddressFree, self.address, size)
            checked(driver.cuMemMap(self.address, size, 0, handle, 0), "mapping GPU memory")
            undo.callback(driver.cuMemUnmap, self.address, size)
            access = driver.CUmemAccessDesc()
            self._locate(driver, access.location)
            access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            checked(driver.cuMemSetAccess(self.address, size, [access], 1), "reaching GPU memory")
            self._undo = undo.pop_all()

    def read(self, offset: int, size: int) -> bytes:
        data = bytearray(size)
        with context_of(self._device) as driver:
            checked(driver.cuMemcpyDtoH(data, self.address + offset, size), "reading GPU memory")
        return bytes(data)

    def write(self, offset: int, data: bytes) -> None:
        with context_of(self._device) as driver:
            copied = driver.cuMemcpyHtoD(self.address + offset, data, len(data))
            checked(copied, "writing GPU memory")
            checked(driver.cuStreamSynchronize(0), "writing GPU memory")

    def close(self) -> None:
        """Call it when no kernel of this process touches the memory."""
        with context_of(self._device):
            self._undo.close()

    def _allocate(self, driver: Any, size: int, kind: Any) -> tuple[Any, int]:
        wanted = driver.CUmemAllocationProp()
        wanted.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        wanted.requestedHandleTypes = kind
        self._locate(driver, wanted.location)
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        size = round_up(
            size, checked(driver.cuMemGetAllocationGranularity(wanted, minimum), "sizing")
        )
        return checked(driver.cuMemCreate(size, wanted, 0), "allocating GPU memory"), size

    def _locate(self, driver: Any, location: Any) -> None:
        location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = self._device.index
