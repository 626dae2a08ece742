"""Finds a mailbox's unanswered calls, and ends them at their deadline.

A GPU's stream wait has no timeout, so both the relay and the client itself keep this watch.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from grpc import StatusCode

from fp4serve_client._bound.commands import Bind
from fp4serve_client._messages import Error
from fp4serve_proto.wire.mailbox import SLOTS, ControlPage, Shape, fence

_SETTLE_SECONDS = 0.1


@dataclass(eq=False)
class OpenCall:
    slot: int
    sequence: int
    shape: Shape
    binding: Bind
    seen_at: float

    @property
    def deadline(self) -> float:
        return self.seen_at + self.binding.timeout


def fail(page: ControlPage, error: Error) -> None:
    page.fail(error.code.value[0], error.message)


class DeadlineWatch:
    def __init__(self, page: ControlPage, bindings: Mapping[int, Bind], grace: float) -> None:
        """The grace lets whoever knows more about a failure report it first."""
        self._page = page
        self._bindings = bindings
        self._grace = grace
        self._calls: dict[int, OpenCall] = {}  # It has the last call that was seen in each slot.
        self._settled = [0] * SLOTS  # These sequence numbers need no second look.

    def is_open(self, call: OpenCall) -> bool:
        page, parts = self._page, call.binding.layer.parts
        if page.sequences[call.slot] != call.sequence or page.failure():
            return False
        return not page.lanes_with_result(call.slot, call.sequence, parts)

    def look(self, now: float) -> list[OpenCall]:
        """Return the calls that are still unanswered."""
        page = self._page
        if failure := page.failure():
            page.fail(*failure)  # A kernel that fails the mailbox wakes only its own slot.
            return []
        found = []
        for slot, sequence in enumerate(page.sequences.tolist()):
            if sequence != self._settled[slot] and (call := self._look_at(slot, sequence, now)):
                found.append(call)
        return found

    def _look_at(self, slot: int, sequence: int, now: float) -> OpenCall | None:
        call = self._calls.get(slot)
        if not call or call.sequence != sequence:
            fence()
            try:
                shape = Shape.unpack(self._page.shapes[slot])
                binding = self._bindings[shape.binding]
            except (KeyError, ValueError):
                message = "something in this process has overwritten a call's header"
                fail(self._page, Error(StatusCode.DATA_LOSS, message))
                return None
            call = self._calls[slot] = OpenCall(slot, sequence, shape, binding, now)
        if not self.is_open(call):
            if now > call.seen_at + _SETTLE_SECONDS and self._page.sequences[slot] == sequence:
                self._page.wake(slot)  # Its server may have died just after it answered.
                self._settled[slot] = sequence
            return None
        if now > call.deadline + self._grace:
            message = f"{call.binding.layer.name}: no answer came in {call.binding.timeout:g} s"
            fail(self._page, Error(StatusCode.DEADLINE_EXCEEDED, message))
            return None
        return call
