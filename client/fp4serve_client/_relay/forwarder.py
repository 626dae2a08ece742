"""Watches the mailboxes, and forwards the calls that no server takes from them directly."""

import functools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from grpc import StatusCode

from fp4serve_client._bound.deadlines import OpenCall, fail
from fp4serve_client._connection import PROBE_TIMEOUT_INTERVALS
from fp4serve_client._messages import Error, Request, errors, requests
from fp4serve_client._relay.controller import Controller
from fp4serve_client._relay.mailbox import RelayedMailbox
from fp4serve_client._transport.base import run
from fp4serve_kernels import NVFP4Tensor
from fp4serve_proto.wire.mailbox import (
    PART_BITS,
    RELAY_LANE,
    SLOTS,
    Shape,
    fence,
    pause_when_idle,
    request_tensors,
)
from fp4serve_proto.wire.memory import tensor_from_buffer

_WATCH_SECONDS = 0.05  # While servers take every call, there are only deadlines to keep.
# Spinning would take the GIL from a call that is being forwarded.
_FORWARDING_PAUSE_SECONDS = 0.001
# With fewer cores, spinning would take one from the caller's own work between its calls.
_HAS_CORE_TO_SPARE = len(os.sched_getaffinity(0)) > 2
_WRITING_PAUSE_SECONDS = 0.00005
_PROBE_SECONDS = 1.0  # The servers of a call that has waited this long are probed.
_PROBES_PER_DEADLINE = 8  # With a short deadline, a replica must still have time to answer.
_MAX_THREADS = 64
_MAX_REQUESTS = 1024  # One step of an engine has a shape for each layer and slot.


@dataclass(eq=False)
class _ForwardedCall:
    mailbox: RelayedMailbox
    call: OpenCall
    is_running: bool = True


class Forwarder:
    """A thread that has forwarded a call looks for the next itself, which saves a hand-off."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._threads = ThreadPoolExecutor(_MAX_THREADS)
        self._polling = threading.Lock()
        # This has the last call of each slot.
        self._forwarded: dict[tuple[RelayedMailbox, int], _ForwardedCall] = {}
        self._active_at = self._probed_at = 0.0

    def run(self, caller: int) -> None:
        """Return once the caller's process has gone, and nothing is left waiting on its GPU."""
        changed = self._controller.changed
        while os.getppid() == caller:
            changed.clear()
            if self._polling.acquire(blocking=False):
                for forwarded in self._poll():
                    self._threads.submit(self._work, forwarded)
                self._polling.release()
            changed.wait(self._pause())
        for mailbox in self._controller.mailboxes.values():
            fail(mailbox.page, errors.closed())

    def _pause(self) -> float:
        if not (pause := pause_when_idle(time.monotonic() - self._active_at)):
            return _FORWARDING_PAUSE_SECONDS
        mailboxes = self._controller.mailboxes.values()
        is_only_watching = all(each.page.failure() or each.is_all_served() for each in mailboxes)
        return _WATCH_SECONDS if is_only_watching else pause

    def _work(self, first: _ForwardedCall) -> None:
        found = [first]
        while found:
            for other in found[1:]:
                self._threads.submit(self._work, other)
            self._forward(found[0])
            self._active_at, found = time.monotonic(), []
            if self._polling.acquire(blocking=False):
                while not (found := self._poll()) and self._may_spin():
                    os.sched_yield()
                self._polling.release()

    def _may_spin(self) -> bool:
        is_busy = not pause_when_idle(time.monotonic() - self._active_at)
        is_forwarding = any(forwarded.is_running for forwarded in self._forwarded.values())
        return _HAS_CORE_TO_SPARE and is_busy and not is_forwarding

    def _poll(self) -> list[_ForwardedCall]:
        now, found = time.monotonic(), []
        for mailbox in self._controller.mailboxes.values():
            for call in mailbox.watch.look(now):
                was_refused = mailbox.refused[call.slot] == call.sequence * SLOTS + call.slot
                if was_refused or not mailbox.is_served(call.binding.id):
                    # A slot's calls go in turn, or an old result could overwrite a new one.
                    last = self._forwarded.get((mailbox, call.slot))
                    if not (last and (last.is_running or last.call is call)):
                        found.append(_ForwardedCall(mailbox, call))
                        self._forwarded[mailbox, call.slot] = found[-1]
                else:
                    self._probe_if_slow(mailbox, call, now)
        return found

    def _probe_if_slow(self, mailbox: RelayedMailbox, call: OpenCall, now: float) -> None:
        interval = min(_PROBE_SECONDS, call.binding.timeout / _PROBES_PER_DEADLINE)
        if now > max(call.seen_at, self._probed_at) + interval:
            self._probed_at = now
            for attachment in filter(None, mailbox.servers[call.binding.id]):
                self._controller.suspects.add(
                    (mailbox, attachment, PROBE_TIMEOUT_INTERVALS * interval)
                )

    def _forward(self, forwarded: _ForwardedCall) -> None:
        mailbox, call = forwarded.mailbox, forwarded.call
        try:
            if _wait_for_request(mailbox, call):
                self._compute(mailbox, call)
                mailbox.page.answer(call.slot, RELAY_LANE, call.sequence << PART_BITS)
        except Exception as cause:
            error = cause if isinstance(cause, Error) else Error(StatusCode.INTERNAL, repr(cause))
            if mailbox.watch.is_open(call):  # If not, its request may have been overwritten.
                message = f"{call.binding.layer.name}: {error.message}"
                fail(mailbox.page, errors.with_message(error, message))
        forwarded.is_running = False

    def _compute(self, mailbox: RelayedMailbox, call: OpenCall) -> None:
        layer, client = call.binding.layer, self._controller.forwarding_client
        request = _request_in(mailbox, call.slot, call.shape)
        timeout = call.deadline - time.monotonic()
        run(client._call_layer(layer.name, request, layer.version, timeout))


@functools.lru_cache(_MAX_REQUESTS)
def _request_in(mailbox: RelayedMailbox, slot: int, shape: Shape) -> Request:
    """Its tensors are views of the slot, so it serves every call of this shape there."""
    layer, areas = mailbox.bindings[shape.binding].layer, mailbox.spec.relay_areas
    if mailbox.payloads:
        payload = mailbox.payloads.view[mailbox.spec.areas.request(slot) :]
    else:
        payload = mailbox.own.view[areas.request(slot) :]
    values, *scales, ids, weights = request_tensors(payload, shape, layer.hidden)
    x = NVFP4Tensor(values, scales[0], layer.input_scale) if scales else values
    size = shape.tokens, layer.hidden
    out = tensor_from_buffer(mailbox.own.view, shape.result_dtype, size, areas.reply(slot, 0))
    request = requests.moe(layer.name, x, ids, weights, None, out)
    request.out_is_scratch = True  # The caller reads it only once we have answered.
    return request


def _wait_for_request(mailbox: RelayedMailbox, call: OpenCall) -> bool:
    """Return False if the call ends first. A GPU mirrors its request when it is woken too soon."""
    while mailbox.page.on_host[call.slot] != call.sequence:
        if not mailbox.watch.is_open(call):
            return False
        if not mailbox.payloads:
            mailbox.page.wake(call.slot)
        time.sleep(_WRITING_PAUSE_SECONDS)
    fence()
    return True
