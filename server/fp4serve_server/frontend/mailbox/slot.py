"""The addresses of a mailbox's slot, as the engine is given them."""

from fp4serve_proto.wire import mailbox
from fp4serve_server.engine.request import Buffer, Inputs, Location, Op, Pipeline, Signal
from fp4serve_server.frontend.handler import Call
from fp4serve_server.frontend.mailbox.memory import AttachedMemory

MAX_SEQUENCE = (1 << 64 - mailbox.PART_BITS) - 1


class Slot:
    skipped = 0  # It is the sequence number of the last call that had no binding here.
    call: Call | None = None  # It is the last one that was started, until it ends.
    answer_value = 0  # of that call

    def __init__(self, memory: AttachedMemory, index: int) -> None:
        page, payloads, areas = memory.control.address, memory.address, memory.areas
        self.index = index
        self.inputs = Inputs(Buffer(payloads + areas.request(index), memory.location))
        self._location = memory.location
        self._lane = lane = memory.lane
        self._reply = payloads + areas.reply(index, lane)
        self._answer = page + mailbox.answer_offset(index, lane)
        self._wakes = page + mailbox.wake_offset(index)
        is_on_gpu = memory.location is Location.DEVICE
        self._near_answer = payloads + areas.answer(index, lane) if is_on_gpu else 0
        self._request_progress = payloads + areas.request_progress(index)
        self._reply_progress = payloads + areas.reply_progress(index)

    def output(self, op: Op, part: int, sequence: int = 0, is_arriving: bool = True) -> Buffer:
        """The defaults describe a call that is yet to come."""
        sequence &= MAX_SEQUENCE
        wake = self._wakes + 4 * part
        signal = Signal(self._answer, sequence << mailbox.PART_BITS | part, wake, self._near_answer)
        output = Buffer(self._reply, self._location, signal)
        if self._location is Location.PINNED and mailbox.is_large(op.rows, op.format.k):
            is_followed = is_arriving and not op.format.scale_bytes  # Packed x is sent whole.
            progress = self._request_progress if is_followed else 0, self._reply_progress
            output.pipeline = Pipeline(*progress, wake, sequence, self._lane)
        return output
