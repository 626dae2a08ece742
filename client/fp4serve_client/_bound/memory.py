"""The memory of a client's mailbox."""

import contextlib
import secrets
from typing import NamedTuple, Self

import torch

from fp4serve_client._bound.commands import Open, ServedLayer
from fp4serve_kernels.runtime import MAX_GROUPS, DeviceMemory
from fp4serve_proto.wire.mailbox import PAGE_BYTES, SLOTS, Areas, ControlPage, Shape
from fp4serve_proto.wire.memory import padded
from fp4serve_proto.wire.shared import HostMemory

_USUAL_TOP_K = 32  # With a larger k, a slice may have fewer tokens than were asked for.
_PROOF_BYTES = 16


class Capacity(NamedTuple):
    """Gives the sizes of one slot's areas."""

    request_bytes: int
    reply_bytes: int
    lanes: int
    result_bytes: int

    @classmethod
    def needed_by(cls, layer: ServedLayer, tokens: int) -> Self:
        shapes = (
            Shape(0, tokens, _USUAL_TOP_K, torch.float16),
            Shape(0, 1, MAX_GROUPS, torch.float16),
        )
        request_bytes = max(shape.layout(layer.hidden).nbytes for shape in shapes)
        result_bytes = padded(2 * tokens * layer.hidden)
        reply_bytes = result_bytes * (2 if layer.parts > 1 else 1)  # Shards reply in float32.
        return cls(padded(request_bytes), reply_bytes, layer.lanes, result_bytes)

    def rounded_up(self) -> Self:
        sizes = {name: size for name, size in self._asdict().items() if name != "lanes"}
        return self._replace(**{name: 1 << (size - 1).bit_length() for name, size in sizes.items()})

    def holds(self, other: Self) -> bool:
        is_alike = bool(self.lanes) == bool(other.lanes)
        return is_alike and all(own >= needed for own, needed in zip(self, other, strict=True))


class MailboxMemory:
    def __init__(self, device: torch.device, capacity: Capacity, is_on_gpu: bool) -> None:
        self.capacity = capacity
        self.is_on_gpu = is_on_gpu
        self.areas = Areas(capacity.request_bytes, capacity.reply_bytes, capacity.lanes)
        # The relay has no CUDA context, so a request on the GPU is mirrored for it when it asks.
        self.relay_areas = Areas(capacity.request_bytes * is_on_gpu, capacity.result_bytes, 1)
        self._proof = secrets.token_bytes(_PROOF_BYTES * is_on_gpu)
        with contextlib.ExitStack() as undo:
            self.payloads: DeviceMemory | HostMemory
            if is_on_gpu:
                self.payloads = DeviceMemory(device, self.areas.nbytes + _PROOF_BYTES)
                undo.callback(self.payloads.close)
                self.payloads.write(self.areas.nbytes, self._proof)
                for slot in range(SLOTS):
                    self.payloads.write(self.areas.answer(slot), bytes(self.areas.request(0)))
            else:
                self.payloads = HostMemory(device, self.areas.nbytes)
                undo.callback(self.payloads.close)
            self.relay = HostMemory(device, self.relay_areas.nbytes)
            undo.callback(self.relay.close)
            self.control = HostMemory(device, PAGE_BYTES)
            self.free_payloads = undo.pop_all().close
        self.page = ControlPage(self.control)
        for slot in range(SLOTS):  # Only a send may make a stream sleep.
            self.page.wake(slot)

    def describe(self, mailbox: int) -> tuple[Open, list[int]]:
        command = Open(mailbox, self.areas, self.relay_areas, self.payloads.size, self._proof)
        return command, [each.descriptor for each in (self.control, self.payloads, self.relay)]
