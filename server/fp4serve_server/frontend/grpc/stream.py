"""The Compute stream: payloads and results in chunks, many calls at once."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import grpc
from grpc import StatusCode

from fp4serve_proto.wire import CHUNK_BYTES, framing
from fp4serve_proto.wire.framing import Bytes
from fp4serve_server.calls.call import Call
from fp4serve_server.errors import RequestError
from fp4serve_server.frontend.grpc.context import Context
from fp4serve_server.frontend.handler import Compute, answer
from fp4serve_server.frontend.session import Session
from fp4serve_server.limits import MAX_OPEN_CALLS
from fp4serve_server.observability.call_log import Caller
from fp4serve_server.observability.metrics import Metrics
from fp4serve_server.status import CANCELLED, FailedError, Status, status_of

_CLIENT_HAS_GONE = (grpc.aio.BaseError, asyncio.InvalidStateError)  # before gRPC cancels a handler


@dataclass(slots=True)
class _Answer:
    call: Call
    messages: Iterator[bytes]
    left: int  # of the messages
    seconds: float  # spent encoding
    nbytes: int = 0  # so far


class Stream(Session):
    """It stops reading while too much waits to be answered, so a deaf client stalls itself."""

    def __init__(self, caller: Caller, compute: Compute, metrics: Metrics) -> None:
        super().__init__(caller, compute, metrics)
        self._arriving: dict[Call, memoryview] = {}  # the part of each payload that is to come
        self._sizes: dict[Call, int] = {}  # of those that have arrived, with their results
        self._held_bytes = 0
        self._answers: deque[_Answer] = deque()
        self._can_read, self._can_write = asyncio.Event(), asyncio.Event()
        self._all_read = self._gone = self._is_writing = False
        self._writes = self._pauses = 0
        self._fault: Status | None = None

    async def serve(self, context: Context) -> None:
        """Raises FailedError, unless it was the client that ended it."""
        reading, writing, watching = (
            asyncio.create_task(each)
            for each in (self._read(context), self._write(context), self._watch_for_stalls())
        )
        try:
            await asyncio.wait([writing, watching], return_when=asyncio.FIRST_COMPLETED)
            if status := self._fault or (None if self._all_read else self._draining):
                raise FailedError(status)
        finally:
            for task in (reading, writing, watching):
                task.cancel()
            self._gone = True
            while self._answers:
                self._finish(self._answers.popleft())
            self._cancel_all(CANCELLED)

    def drain(self, status: Status) -> None:
        super().drain(status)
        self._can_write.set()

    async def _watch_for_stalls(self) -> None:
        """What a stalled call holds is kept from all others. Returns if the client is deaf."""
        seconds = self._compute.limits.stall_seconds
        while True:
            received = {call.id: (call.began, call.received) for call in self._arriving}
            writes, pauses = self._writes if self._is_writing else None, self._pauses
            was_reading = not self._is_full()
            await asyncio.sleep(seconds)
            if self._is_writing and self._writes == writes:
                message = f"the client has read nothing of its answers for {seconds:g} s"
                self._fault = Status(StatusCode.UNAVAILABLE, message)
                return
            if was_reading and self._pauses == pauses:
                self._cancel_stalled(received, seconds)

    def _cancel_stalled(self, received: dict[int, tuple[float, int]], seconds: float) -> None:
        status = Status(StatusCode.DEADLINE_EXCEEDED, f"chunk: none has come for {seconds:g} s")
        for call in list(self._arriving):
            if received.get(call.id) == (call.began, call.received):
                self._compute.cancel(call, status)

    def _is_full(self) -> bool:
        limit = self._compute.limits.max_call_bytes
        return len(self._sizes) >= MAX_OPEN_CALLS or self._held_bytes > limit

    async def _read(self, context: Context) -> None:
        try:
            while isinstance(data := await context.read(), bytes):
                self._receive(*framing.unchunked(data))
                del data  # or an idle stream would keep its last message
                while self._is_full():
                    self._pauses += 1
                    self._can_read.clear()
                    await self._can_read.wait()
        except _CLIENT_HAS_GONE:
            pass
        except Exception as error:
            self._fault = status_of(error)
        finally:
            self._all_read = True
            self._can_write.set()
        for call, rest in list(self._arriving.items()):
            message = f"chunk: the stream ended {len(rest)} bytes short of payload_bytes"
            self._compute.cancel(call, Status(StatusCode.INVALID_ARGUMENT, message))

    async def _write(self, context: Context) -> None:
        """A chunk of each answer in turn, so that a large one holds up no other."""
        try:
            while self._calls or not (self._all_read or self._draining):
                if self._answers:
                    await self._write_next(context)
                else:
                    self._can_write.clear()
                    await self._can_write.wait()
        except _CLIENT_HAS_GONE:
            pass
        except Exception as error:
            self._fault = status_of(error)

    async def _write_next(self, context: Context) -> None:
        began, data = time.perf_counter(), next(self._answers[0].messages)
        turn = self._answers.popleft()
        turn.seconds += time.perf_counter() - began
        turn.nbytes += len(data)
        turn.left -= 1
        if turn.left:
            self._answers.append(turn)
        else:  # once the write has begun
            asyncio.get_running_loop().call_soon(self._finish, turn)
        self._is_writing, self._writes = True, self._writes + 1
        await context.write(data)
        self._is_writing = False

    def _begin(self, call: Call, places: Sequence[int], chunk: Bytes) -> None:
        if any(places):
            raise RequestError("payload_offset, results_offset and results_room need a region")
        if len(chunk) < call.form.payload_bytes:
            self._check_unfinished(call.form.payload_bytes)
            self._compute.watch(call)
        self._arriving[call] = self._compute.reserve(call)
        call.decode = time.perf_counter() - call.began
        self._continue(call, chunk, time.perf_counter())

    def _check_unfinished(self, more: int) -> None:
        """Pausing would not do for these, since only reading on can finish them."""
        total = more + sum(call.form.payload_bytes for call in self._arriving)
        limit, count = self._compute.limits.max_call_bytes, len(self._arriving) + 1
        if total > limit or count > MAX_OPEN_CALLS:
            raise RequestError(
                f"payload_bytes: this stream would have {count} unfinished payloads of {total} "
                f"bytes, over the limit of {MAX_OPEN_CALLS} or of {limit}: finish the others first",
                StatusCode.RESOURCE_EXHAUSTED,
            )

    def _continue(self, call: Call, chunk: Bytes, arrived: float) -> None:
        if (rest := self._arriving.get(call)) is None:
            raise RequestError("chunk: the payload is whole already")
        form, length = call.form, len(chunk)
        if length > CHUNK_BYTES:
            raise RequestError(f"chunk has {length} bytes, over {CHUNK_BYTES}")
        if length > len(rest):
            sent = form.payload_bytes - len(rest) + length
            raise RequestError(
                f"chunk: {sent} bytes were sent, but payload_bytes is {form.payload_bytes}"
            )
        rest[:length] = chunk
        if length < len(rest):
            self._arriving[call] = rest[length:]
            return
        del self._arriving[call]
        self._sizes[call] = size = form.payload_bytes + form.results_bytes
        self._held_bytes += size
        self._compute.start(call, call.payload_memory(), arrived)

    def _on_end(self, call: Call) -> None:
        began = time.perf_counter()
        self._arriving.pop(call, None)
        self._sizes.setdefault(call, 0)
        if call.failure:
            self._compute.release(call)
        results = call.results_memory() if call.span else b""
        messages = framing.chunked(answer(call, self.caller.request_id), call.id, [results])
        count = -(-len(results) // CHUNK_BYTES) or 1
        self._answers.append(_Answer(call, messages, count, time.perf_counter() - began))
        if self._gone:
            self._finish(self._answers.pop())
        else:
            self._can_write.set()

    def _finish(self, sent: _Answer) -> None:
        call = sent.call
        if sent.left:
            call.failure = call.failure or CANCELLED
        self._close_call(call, sent.nbytes, sent.seconds)
        self._held_bytes -= self._sizes.pop(call)
        self._can_read.set()
