"""Checks and maps the memory of a client's mailbox."""

import contextlib
from collections.abc import Sequence

import torch

from fp4serve_kernels.runtime import DeviceMemory
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import TENSOR_ALIGNMENT, mailbox
from fp4serve_proto.wire.shared import HostMemory
from fp4serve_server.engine.request import Location


class AttachedMemory:
    """Making one and closing it take milliseconds, so neither is for the event loop."""

    def __init__(self, device: torch.device, attach: pb.Attach, descriptors: Sequence[int]) -> None:
        self.areas = mailbox.Areas(attach.request_bytes, attach.reply_bytes, attach.lanes)
        self.lane, self.client = attach.lane, attach.client
        _check(attach, self.areas, len(descriptors))
        is_gpu = device.type == "cuda"
        with contextlib.ExitStack() as undo:
            self.control = HostMemory(device, mailbox.PAGE_BYTES, descriptors[0])
            undo.callback(self.control.close)
            payloads: HostMemory | DeviceMemory
            if proof := attach.device_proof:
                if not is_gpu:
                    raise ValueError("the mailbox is on a GPU, and this server is not")
                payloads = DeviceMemory(device, attach.memory_bytes, descriptors[1])
                undo.callback(payloads.close)
                if payloads.read(self.areas.nbytes, len(proof)) != proof:
                    raise ValueError("this server's GPU does not see what the client wrote")
                self.location = Location.DEVICE
            else:
                payloads = HostMemory(device, attach.memory_bytes, descriptors[1])
                undo.callback(payloads.close)
                self.location = Location.PINNED if is_gpu else Location.PAGEABLE
            self.address = payloads.address
            self.close = undo.pop_all().close


def _check(attach: pb.Attach, areas: mailbox.Areas, descriptors: int) -> None:
    if attach.layout != mailbox.LAYOUT:
        raise ValueError(f"layout is {attach.layout}, and this server's is {mailbox.LAYOUT}")
    if descriptors != 2:
        raise ValueError(f"an Attach carries 2 descriptors, not {descriptors}")
    if not 0 <= attach.lane < areas.lanes <= mailbox.MAX_LANES:
        raise ValueError(f"lane is {attach.lane} of {areas.lanes}: the most is {mailbox.MAX_LANES}")
    if any(size <= 0 or size % TENSOR_ALIGNMENT for size in areas[:2]):
        raise ValueError(f"each area must have a positive multiple of {TENSOR_ALIGNMENT} bytes")
    if (needed := areas.nbytes + len(attach.device_proof)) > attach.memory_bytes:
        raise ValueError(f"memory_bytes is {attach.memory_bytes}, but the slots take {needed}")
