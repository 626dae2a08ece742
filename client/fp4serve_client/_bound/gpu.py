"""Queues the kernels that write a call into a slot and read its result, for tensors on a GPU."""

import itertools
from collections.abc import Sequence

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
    new_event,
    placed,
)
from fp4serve_proto.wire import mailbox
from fp4serve_proto.wire.mailbox import SLOTS, Shape

# A replay takes its slots unseen, so an eager call that held one of them would block it.
GRAPH_SLOTS, EAGER_SLOTS = range(2), range(2, SLOTS)

_WORD_BYTES, _TICKET_BITS = 8, CallerKernels.TICKET_BITS
_MAX_TICKET, _MAX_GROUPS = (1 << _TICKET_BITS) - 1, 1 << (64 - 2 * _TICKET_BITS)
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
        with torch.cuda.device(device):
            self._freed = {slot: new_event(timed=False) for slot in EAGER_SLOTS}
        self._group = 0
        self._open_graph_slots: set[int] = set()
        # Each slot has a row. The last has a word for whether the mailbox has failed, and then the
        # owners of each pair of slots.
        shape = SLOTS + 1, CallerKernels.SLOT_STATE_BYTES
        self._states = torch.zeros(shape, dtype=torch.uint8, device="cpu").to(device)
        self._slots = [self._addresses(slot) for slot in range(SLOTS)]

    def stream_state(self, handle: int | None = None) -> StreamState:
        stream = self._kernels.stream_state(handle)
        self._was_captured |= bool(stream.capture)
        return stream

    def send(
        self, slot: int, stream: StreamState, binding: Bind, shape: Shape, call: Sequence[Tensor]
    ) -> object:
        layer = binding.layer
        x, ids, weights = [placed(each, self._device) for each in call]
        is_on_host = layer.lanes > 0 and not self._memory.is_on_gpu  # The relay follows no writer.
        is_pipelined = is_on_host and mailbox.is_large(shape.tokens, layer.hidden)
        shift = _TICKET_BITS * (slot % 2)
        fields = CallFields(
            *shape.layout(layer.hidden),
            shape_value=shape.pack(),
            ticket=(next(self._tickets) % _MAX_TICKET + 1) << shift,
            ticket_mask=_MAX_TICKET << shift,
            group=(self._group_of(slot, stream) % _MAX_GROUPS) << (2 * _TICKET_BITS),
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
        self._kernels.send(self._slots[slot], fields, stream.handle, self._event(slot, stream))
        return fields

    def receive(self, slot: int, stream: StreamState, sent: object, out: Tensor) -> None:
        assert isinstance(sent, CallFields)
        self._open_graph_slots.discard(slot)
        fields = sent._replace(values=out.data_ptr())
        self._kernels.receive(self._slots[slot], fields, stream.handle, self._event(slot, stream))

    def finish_calls(self) -> None:
        torch.cuda.synchronize(self._device)

    def close(self) -> None:
        with torch.inference_mode():
            self._states[SLOTS, :_WORD_BYTES].fill_(1)
        self.finish_calls()
        self._memory.free_payloads()
        if self._was_captured:
            _kept_for_graphs.append((self._states, self._memory.control))
        else:
            self._memory.control.close()

    def _event(self, slot: int, stream: StreamState) -> int:
        """Eager calls take a slot in the host's order, or two streams could wait for each other."""
        return self._freed[slot].cuda_event if slot in EAGER_SLOTS and not stream.capture else 0

    def _group_of(self, slot: int, stream: StreamState) -> int:
        """Graphs are in one group if a call is in flight from one to the next."""
        if slot not in GRAPH_SLOTS:
            return 0
        if self._open_graph_slots <= {slot}:
            self._group = stream.capture
        self._open_graph_slots.add(slot)
        return self._group

    def _addresses(self, slot: int) -> SlotAddresses:
        memory = self._memory
        page, payloads, relay = (
            memory.control.address,
            memory.payloads.address,
            memory.relay.address,
        )
        return SlotAddresses(
            state=self._states[slot].data_ptr(),
            owners=self._states[SLOTS].data_ptr() + _WORD_BYTES * (1 + slot // 2),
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
