"""Lends a mailbox's slot to each call, or to each slice of a long one, until it is waited for."""

import threading
from dataclasses import dataclass

import torch
from grpc import StatusCode
from torch import Tensor

from fp4serve_client._bound.commands import Bind
from fp4serve_client._bound.cpu import CpuCaller
from fp4serve_client._bound.deadlines import DeadlineWatch, fail
from fp4serve_client._bound.gpu import GpuCaller
from fp4serve_client._bound.memory import Capacity, MailboxMemory
from fp4serve_client._messages import Error, errors
from fp4serve_proto.wire.mailbox import SLOTS, Shape

Stream = tuple[int, int]  # It has a stream's handle, and the id of the graph that it is capturing.

_GRACE_SECONDS = 1.0  # The relay should have ended the call by then.
_SLOT_WAIT_SECONDS = 1.0
# A kernel reports only a code.
_CAUSES = {
    StatusCode.DEADLINE_EXCEEDED: "a call on the GPU got no answer, or no slot, in time",
    StatusCode.FAILED_PRECONDITION: "the GPU ran a wait() without its send()",
}


@dataclass(eq=False)
class Transfer:
    """One call. Its result is allocated when the first slice is received."""

    shape: torch.Size
    dtype: torch.dtype
    streams: set[Stream]  # Its kernels have been queued on these.
    result: Tensor | None = None


@dataclass(eq=False)
class _Slice:
    transfer: Transfer
    rows: slice
    stream: Stream
    sent: object = None  # It is None while a thread is sending or receiving the slice.


class Mailbox:
    """Threads may share one."""

    def __init__(self, number: int, device: torch.device, capacity: Capacity, on_gpu: bool) -> None:
        self.number = number
        self.device = device
        self.memory = memory = MailboxMemory(device, capacity, on_gpu)
        self.bindings: dict[int, Bind] = {}
        self.watch = DeadlineWatch(memory.page, self.bindings, _GRACE_SECONDS)
        self._caller = GpuCaller(memory, device) if device.type == "cuda" else CpuCaller(memory)
        self._changed = threading.Condition()
        self._busy: dict[int, _Slice] = {}  # by slot, oldest first
        self._free = dict.fromkeys(range(SLOTS), 0)  # Each has its last stream. Oldest first.
        self._is_closed = False

    def send(
        self, binding: Bind, max_tokens: int, x: Tensor, ids: Tensor, weights: Tensor
    ) -> Transfer:
        layer, stream = binding.layer, self._caller.current_stream()
        # Packed x makes a layer round to bfloat16, so float16 would get other bits that way.
        is_packed = layer.input_scale and x.dtype is torch.bfloat16
        shape = Shape(binding.id, 0, ids.shape[1], torch.uint8 if is_packed else x.dtype)
        step = max(1, min(max_tokens, len(x)))
        while shape._replace(tokens=step).layout(layer.hidden).nbytes > self.memory.areas[0]:
            step //= 2
        transfer = Transfer(x.shape, x.dtype, {stream})
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            part = [each if step == len(x) else each[rows] for each in (x, ids, weights)]
            piece = _Slice(transfer, rows, stream)
            slot = self._take_slot(piece)
            try:
                sent = self._caller.send(slot, binding, shape._replace(tokens=len(part[0])), *part)
            except BaseException:
                self._release(slot)
                raise
            with self._changed:
                piece.sent = sent
                self._changed.notify_all()
        return transfer

    def wait(self, transfer: Transfer) -> Tensor:
        current = self._caller.current_stream()
        result = self._result_of(transfer)
        for stream, capture in list(transfer.streams):
            if stream != current[0] and capture == current[1]:
                self._caller.order_after(stream, result)
        transfer.streams = {current}
        while True:
            with self._changed:
                own = [slot for slot, it in self._busy.items() if it.transfer is transfer]
                if not own:
                    return result
                if not (claimed := self._claim(own[0])):
                    self._changed.wait()  # Another thread needed the slot, and is receiving it.
                    continue
            self._receive(own[0], claimed)

    def error(self) -> Error | None:
        if not (failure := self.memory.page.failure()):
            return None
        error = errors.from_code(*failure)
        return errors.with_message(error, error.message or _CAUSES.get(error.code, "a call failed"))

    def finish_calls(self) -> None:
        """Refuse new calls, and wait for those that have been queued."""
        with self._changed:
            self._is_closed = True
        self._caller.finish_calls()

    def close(self) -> None:
        """Free the memory. Any later replay gives NaN."""
        fail(self.memory.page, errors.closed())
        with self._changed:
            self._changed.wait_for(lambda: all(it.sent for it in self._busy.values()), 1)
        self._caller.close()

    def _take_slot(self, piece: _Slice) -> int:
        """If none is free, an earlier slice on the same stream is received ahead of its wait."""
        while True:
            with self._changed:
                self._check_open()
                if self._free:
                    # Streams keep to their own slots, so that they do not take turns.
                    own = (slot for slot, last in self._free.items() if last == piece.stream[0])
                    slot = next(own, next(iter(self._free)))
                    del self._free[slot]
                    self._busy[slot] = piece
                    return slot
                earlier = [slot for slot, it in self._busy.items() if it.stream == piece.stream]
                if not (claimed := earlier and self._claim(earlier[0])):
                    if not self._changed.wait(None if earlier else _SLOT_WAIT_SECONDS):
                        raise Error(
                            StatusCode.RESOURCE_EXHAUSTED,
                            f"{SLOTS} calls are in flight on other streams: wait() for one first",
                        )
                    continue
            self._receive(earlier[0], claimed)

    def _claim(self, slot: int) -> object:
        self._check_open()
        piece = self._busy[slot]
        sent, piece.sent = piece.sent, None
        return sent

    def _receive(self, slot: int, sent: object) -> None:
        piece = self._busy[slot]
        try:
            result = self._result_of(piece.transfer)
            is_whole = piece.rows.stop - piece.rows.start >= len(result)
            self._caller.receive(slot, sent, result if is_whole else result[piece.rows])
        except BaseException:  # After Ctrl-C, the call can still be waited for.
            with self._changed:
                piece.sent = sent
                self._changed.notify_all()
            raise
        self._release(slot)

    def _result_of(self, transfer: Transfer) -> Tensor:
        with self._changed:
            if transfer.result is None:
                with torch.inference_mode(False):  # A thread in either mode may have to fill it.
                    shape, dtype = transfer.shape, transfer.dtype
                    transfer.result = torch.empty(shape, dtype=dtype, device=self.device)
            return transfer.result

    def _release(self, slot: int) -> None:
        with self._changed:
            self._free[slot] = self._busy.pop(slot).stream[0]
            self._changed.notify_all()

    def _check_open(self) -> None:
        if self._is_closed:
            raise errors.closed()
