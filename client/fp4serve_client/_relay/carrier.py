"""Watches the mailboxes, and carries the calls that no server takes from them directly."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from grpc import StatusCode

from fp4serve_client._bound.deadlines import OpenCall, fail
from fp4serve_client._messages import Error, errors
from fp4serve_client._relay.mailbox import RelayedMailbox
from fp4serve_client._relay.planner import Planner
from fp4serve_kernels import NVFP4Tensor
from fp4serve_proto.wire.mailbox import (
    PART_BITS,
    RELAY_LANE,
    SLOTS,
    fence,
    pause_when_idle,
    request_tensors,
)
from fp4serve_proto.wire.memory import tensor_from_buffer

_WATCH_SECONDS = 0.05  # While servers take every call, there are only deadlines to keep.
_SHORT_PAUSE_SECONDS = 0.0002  # Spinning would take the GIL from a call that is being carried.
_PROBE_SECONDS = 1.0  # The servers of a call that has waited this long are probed.
_MAX_THREADS = 64


@dataclass(eq=False)
class _Carried:
    sequence: int
    is_running: bool = True


class Carrier:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._threads = ThreadPoolExecutor(_MAX_THREADS)
        self._carried: dict[tuple[RelayedMailbox, int], _Carried] = {}  # the last one of each slot
        self._active_at = self._probed_at = 0.0

    def run(self, caller: int) -> None:
        """Return once the caller's process has gone, and nothing is left waiting on its GPU."""
        changed = self._planner.changed
        while os.getppid() == caller:
            changed.clear()
            if pause := self._look(time.monotonic()):
                changed.wait(pause)
            else:
                os.sched_yield()
        for mailbox in self._planner.mailboxes.values():
            fail(mailbox.page, errors.closed())

    def _look(self, now: float) -> float:
        """Return how long to sleep."""
        expects_calls = False
        for mailbox in self._planner.mailboxes.values():
            for call in mailbox.watch.look(now):
                was_refused = mailbox.refused[call.slot] == call.sequence * SLOTS + call.slot
                if was_refused or not mailbox.is_served(call.binding.id):
                    self._start(mailbox, call)
                elif now > max(call.seen_at, self._probed_at) + _PROBE_SECONDS:
                    self._probed_at = now
                    servers = filter(None, mailbox.servers[call.binding.id])
                    self._planner.suspects.update((mailbox, link) for link in servers)
            expects_calls |= not (mailbox.is_all_served() or mailbox.page.failure())
        if any(carried.is_running for carried in self._carried.values()):
            self._active_at = now
            return _SHORT_PAUSE_SECONDS
        return pause_when_idle(now - self._active_at) if expects_calls else _WATCH_SECONDS

    def _start(self, mailbox: RelayedMailbox, call: OpenCall) -> None:
        """A slot's calls are carried in turn, or an old result could overwrite a new one."""
        last = self._carried.get((mailbox, call.slot))
        if not (last and (last.is_running or last.sequence == call.sequence)):
            carried = self._carried[mailbox, call.slot] = _Carried(call.sequence)
            self._threads.submit(self._carry, mailbox, call, carried)

    def _carry(self, mailbox: RelayedMailbox, call: OpenCall, carried: _Carried) -> None:
        try:
            if request := _read_request(mailbox, call):
                self._compute(mailbox, call, request)
                mailbox.page.answer(call.slot, RELAY_LANE, call.sequence << PART_BITS)
        except Exception as cause:
            error = cause if isinstance(cause, Error) else Error(StatusCode.INTERNAL, repr(cause))
            if mailbox.watch.is_open(call):  # If not, its request may have been overwritten.
                message = f"{call.binding.layer.name}: {error.message}"
                fail(mailbox.page, errors.with_message(error, message))
        finally:
            carried.is_running = False
            self._planner.changed.set()

    def _compute(self, mailbox: RelayedMailbox, call: OpenCall, request: memoryview) -> None:
        layer, shape = call.binding.layer, call.shape
        x, *scales, ids, weights = request_tensors(request, shape, layer.hidden)
        start = mailbox.spec.relay_areas.reply(call.slot, 0)
        size = shape.tokens, layer.hidden
        self._planner.client.moe(
            layer.name,
            NVFP4Tensor(x, scales[0], layer.input_scale) if scales else x,
            ids,
            weights,
            version=layer.version,
            out=tensor_from_buffer(mailbox.own.view, shape.result_dtype, size, start),
            timeout=call.deadline - time.monotonic(),
        )


def _read_request(mailbox: RelayedMailbox, call: OpenCall) -> memoryview | None:
    """Return None if the call ends first. A GPU mirrors its request when it is woken too soon."""
    if mailbox.payloads:
        return mailbox.payloads.view[mailbox.spec.areas.request(call.slot) :]
    mailbox.page.wake(call.slot)
    while mailbox.page.mirrored[call.slot] != call.sequence:
        if not mailbox.watch.is_open(call):
            return None
        time.sleep(_SHORT_PAUSE_SECONDS)
    fence()
    return mailbox.own.view[mailbox.spec.relay_areas.request(call.slot) :]
