"""Writes a call into a slot and reads its result, for tensors on the CPU.

It does what the kernels in csrc/mailbox/caller.cu do, and blocks where a GPU's stream would sleep.
"""

import os
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fp4serve_client._bound.commands import Bind
from fp4serve_client._bound.memory import MailboxMemory
from fp4serve_kernels import quantize
from fp4serve_kernels.runtime import (
    PADDING,
    StreamState,
    count_clipped,
    host_copy,
    is_dense,
    placed,
)
from fp4serve_proto.wire.mailbox import RELAY_LANE, SLOTS, Shape, fence, request_tensors
from fp4serve_proto.wire.memory import tensor_from_buffer
from fp4serve_proto.wire.shared import HostMemory

_SPIN_SECONDS, _PAUSE_SECONDS = 0.002, 0.0002


class CpuCaller:
    def __init__(self, memory: MailboxMemory) -> None:
        assert isinstance(memory.payloads, HostMemory)
        self._memory = memory
        self._page = memory.page
        self._sequences = [0] * SLOTS
        self._payloads, self._relay = memory.payloads.view, memory.relay.view

    def stream_state(self, handle: int | None = None) -> StreamState:
        """Any thread may finish any call, so all count as one stream."""
        return StreamState(0, 0)

    @torch.no_grad()
    def send(
        self, slot: int, stream: StreamState, binding: Bind, shape: Shape, call: Sequence[Tensor]
    ) -> object:
        x, ids, weights = call
        layer, page = binding.layer, self._page
        start = self._memory.areas.request(slot)
        *to_x, to_ids, to_weights = request_tensors(self._payloads[start:], shape, layer.hidden)
        _copy(to_weights, weights)
        clipped = 0
        if shape.is_packed:
            if layer.weights_x_before_packing(shape):
                x = x * to_weights
                to_weights.fill_(1)
            packed = quantize(x, layer.input_scale)
            _copy(to_x[0], packed.data)
            _copy(to_x[1], packed.scales)
            scale = to_weights.new_full([1], layer.input_scale)
            clipped = count_clipped(x[(ids != PADDING).any(1)], scale)
        else:
            _copy(to_x[0], x)
        given, held = placed(ids, ids.device).numpy(), layer.experts
        is_unknown = ((given < held.start) | (given >= held.stop)) & (given != PADDING)
        to_ids.numpy()[:] = np.where(is_unknown, held.start, given)
        to_weights.numpy()[is_unknown] = np.nan

        page.clipped[slot], page.shapes[slot] = clipped, shape.pack()
        sequence = self._sequences[slot] = self._sequences[slot] + 1
        page.on_host[slot] = sequence
        fence()
        page.sequences[slot] = sequence
        return sequence, layer.parts

    def receive(self, slot: int, stream: StreamState, sent: object, out: Tensor) -> None:
        assert isinstance(sent, tuple)
        sequence, parts = sent
        page, began = self._page, time.monotonic()
        while not (failure := page.failure()):
            if lanes := page.lanes_with_result(slot, sequence, parts):
                break
            if time.monotonic() < began + _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(_PAUSE_SECONDS)
        fence()
        if failure or not lanes:
            out.fill_(torch.nan)
        elif lanes == [RELAY_LANE]:
            start = self._memory.relay_areas.reply(slot, 0)
            _copy(out, tensor_from_buffer(self._relay, out.dtype, out.shape, start))
        else:
            dtype = torch.float32 if parts > 1 else out.dtype
            starts = (self._memory.areas.reply(slot, lane) for lane in lanes)
            first, *rest = (
                tensor_from_buffer(self._payloads, dtype, out.shape, it) for it in starts
            )
            if rest:
                with np.errstate(all="ignore"):
                    first = torch.from_numpy(sum(map(Tensor.numpy, rest), first.numpy()))
            _copy(out, first)

    def finish_calls(self) -> None:
        """A call on the CPU has finished when it returns."""

    def close(self) -> None:
        self._memory.free_payloads()
        self._memory.control.close()


def _copy(target: Tensor, source: Tensor) -> None:
    """torch would use every core, and wait milliseconds for the one on which the server polls."""
    if source.dtype is target.dtype and is_dense(source):
        host_copy(target.data_ptr(), source.data_ptr(), target.nbytes)
    else:
        target.copy_(source)
