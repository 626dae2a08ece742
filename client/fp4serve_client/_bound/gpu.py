"""Queues the kernels that write a call into a slot and read its result, for tensors on a GPU."""

import itertools

import torch
from torch import Tensor

from fp4serve_client._bound.commands import Bind
from fp4serve_client._bound.memory import MailboxMemory
from fp4serve_kernels.runtime import (
    DTYPES,
    CallerKernels,
    CallFields,
    SlotAddresses,
    StreamState,
    placed,
)
from fp4serve_proto.wire import mailbox
from fp4serve_proto.wire.mailbox import SLOTS, Shape

_GRACE_SECONDS = 2.0  # A kernel gives up last, since it cannot say why.

# A graph can be replayed after its client has closed. It then touches nothing but these.
_kept_for_graphs: list[object] = []


class GpuCaller:
    def __init__(self, memory: MailboxMemory, device: torch.device) -> None:
        self._memory = memory
        self._device = device
        self._kernels = CallerKernels(device)
        self._tickets = itertools.count(1)
        self._was_captured = False
        # Each slot has a row, and the last one says whether the mailbox has failed.
        shape = SLOTS + 1, CallerKernels.SLOT_STATE_BYTES
        self._states = torch.zeros(shape, dtype=torch.uint8, device="cpu").to(device)
        self._slots = [self._addresses(slot) for slot in range(SLOTS)]

    def stream_state(self, handle: int | None = None) -> StreamState:
        stream = self._kernels.stream_state(handle)
        self._was_captured |= bool(stream.capture)
        return stream

    def send(
        self, slot: int, binding: Bind, shape: Shape, x: Tensor, ids: Tensor, weights: Tensor
    ) -> object:
        layer = binding.layer
        x, ids, weights = [placed(each, self._device) for each in (x, ids, weights)]
        is_on_host = layer.lanes > 0 and not self._memory.is_on_gpu  # The relay follows no writer.
        is_pipelined = is_on_host and mailbox.is_large(shape.tokens, layer.hidden)
        call = CallFields(
            *shape.layout(layer.hidden),
            shape_value=shape.pack(),
            ticket=next(self._tickets),
            timeout_nanoseconds=int(1e9 * (binding.timeout + _GRACE_SECONDS)),
            values=x.data_ptr(),
            ids=ids.data_ptr(),
            weights=weights.data_ptr(),
            tokens=shape.tokens,
            hidden=layer.hidden,
            top_k=shape.top_k,
            first_expert=layer.experts.start,
            experts=len(layer.experts),
            parts=layer.parts,
            value_type=DTYPES.index(x.dtype),
            weights_type=DTYPES.index(weights.dtype),
            input_scale=layer.input_scale * shape.is_packed,
            is_x_weighted=layer.weights_x_before_packing(shape),
            wide_ids=ids.dtype is torch.int64,
            pipelines_request=is_pipelined and not shape.is_packed,
            pipelines_reply=is_pipelined and layer.parts == 1,
        )
        self._kernels.send(self._slots[slot], call)
        return call

    def receive(self, slot: int, sent: object, out: Tensor) -> None:
        assert isinstance(sent, CallFields)
        self._kernels.receive(self._slots[slot], sent._replace(values=out.data_ptr()))

    def finish_calls(self) -> None:
        torch.cuda.synchronize(self._device)

    def close(self) -> None:
        with torch.inference_mode():
            self._states[SLOTS].fill_(1)
        self.finish_calls()
        self._memory.free_payloads()
        if self._was_captured:
            _kept_for_graphs.append((self._states, self._memory.control))
        else:
            self._memory.control.close()

    def _addresses(self, slot: int) -> SlotAddresses:
        memory = self._memory
        page, payloads, relay = (
            memory.control.address,
            memory.payloads.address,
            memory.relay.address,
        )
        return SlotAddresses(
            state=self._states[slot].data_ptr(),
            has_failed=self._states[SLOTS].data_ptr(),
            header=page + mailbox.HEADER_BYTES * slot,
            answers=page + mailbox.answer_offset(slot),
            wakes=page + mailbox.wake_offset(slot),
            failure=page + mailbox.FAILURE,
            near_answers=payloads + memory.areas.answer(slot) if memory.is_on_gpu else 0,
            request=payloads + memory.areas.request(slot),
            mirror=relay + memory.relay_areas.request(slot) if memory.is_on_gpu else 0,
            replies=payloads + memory.areas.reply(slot, 0),
            relay_reply=relay + memory.relay_areas.reply(slot, 0),
            lane_bytes=memory.areas.reply_bytes,
            request_progress=payloads + memory.areas.request_progress(slot),
            reply_progress=payloads + memory.areas.reply_progress(slot),
        )
