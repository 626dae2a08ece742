"""The Compute stream: payloads and results in chunks, many calls at once."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import grpc
from grpc import StatusCode

from fp4serve_proto import CHUNK_BYTES, framing
from fp4serve_proto.framing import Bytes
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_server.calls import Call
from fp4serve_server.compute import Compute, Request
from fp4serve_server.errors import RequestError
from fp4serve_server.limits import MAX_OPEN_CALLS
from fp4serve_server.metrics import Metrics
from fp4serve_server.payloads import Streamed
from fp4serve_server.statuses import CANCELLED, STOPPING, Status, status_of
from fp4serve_server.transports.session import Session

_Context = grpc.aio.ServicerContext[Any, bytes]
_CLIENT_HAS_GONE = (grpc.aio.BaseError, asyncio.InvalidStateError)  # before gRPC cancels a handler


@dataclass(slots=True)
class _Answer:
    call: Call
    messages: Iterator[bytes]
    left: int  # of the messages
    seconds: float  # spent encoding
    sent: int = 0


class Stream(Session):
    """It stops reading while too much waits to be answered, so a deaf client stalls itself."""

    def __init__(self, compute: Compute, metrics: Metrics) -> None:
        super().__init__(compute, metrics)
        self._arriving: dict[Call, tuple[Request, Streamed]] = {}
        self._sizes: dict[Call, int] = {}  # of those that have arrived, with their results
        self._held_bytes = 0
        self._answers: deque[_Answer] = deque()
        self._can_read, self._can_write = asyncio.Event(), asyncio.Event()
        self._all_read = self._gone = False
        self._fault: Status | None = None

    async def serve(self, context: _Context) -> None:
        reading = asyncio.create_task(self._read(context))
        try:
            await self._write(context)
            if status := self._fault or (None if self._all_read else STOPPING):
                context.set_code(status.code)
                context.set_details(status.message)
        except _CLIENT_HAS_GONE:
            pass
        finally:
            reading.cancel()
            self._gone = True
            while self._answers:
                self._finish(self._answers.popleft())
            self._cancel_all(CANCELLED)

    def drain(self) -> None:
        super().drain()
        self._can_write.set()

    async def _read(self, context: _Context) -> None:
        limit = self._compute.limits.max_call_bytes
        try:
            while isinstance(data := await context.read(), bytes):
                self._receive(data)
                while len(self._sizes) >= MAX_OPEN_CALLS or self._held_bytes > limit:
                    self._can_read.clear()
                    await self._can_read.wait()
        except RequestError as error:
            self._fault = status_of(error)
        except _CLIENT_HAS_GONE:
            pass
        finally:
            self._all_read = True
            self._can_write.set()
        for call, (_, payload) in list(self._arriving.items()):
            message = f"chunk: the stream ended {payload.missing} bytes short of payload_bytes"
            self._compute.cancel(call, Status(StatusCode.INVALID_ARGUMENT, message))

    async def _write(self, context: _Context) -> None:
        """A chunk of each answer in turn, so that a large one holds up no other."""
        while self._calls or not (self._all_read or self._draining):
            if not self._answers:
                self._can_write.clear()
                await self._can_write.wait()
                continue
            answer, began = self._answers.popleft(), time.perf_counter()
            data = next(answer.messages)
            answer.seconds += time.perf_counter() - began
            answer.sent += len(data)
            answer.left -= 1
            if answer.left:
                self._answers.append(answer)
            else:
                self._finish(answer)
            await context.write(data)

    def _parse(self, data: bytes) -> tuple[pb.ComputeRequest, Bytes]:
        return framing.unchunked(pb.ComputeRequest, data)

    def _begin(self, call: Call, start: pb.ComputeRequest, request: Request, chunk: Bytes) -> None:
        compute = self._compute
        if start.payload_offset or start.results_offset or start.results_room:
            raise RequestError("payload_offset, results_offset and results_room need a region")
        call.payload = payload = Streamed(compute.pool, compute.limits, start)
        if len(chunk) < payload.size:
            self._check_unfinished(payload.size)
            compute.watch(call)
        payload.reserve()
        self._arriving[call] = request, payload
        self._continue(call, chunk, call.began)

    def _check_unfinished(self, more: int) -> None:
        """Pausing would not do for these, since only reading on can finish them."""
        total = more + sum(payload.size for _, payload in self._arriving.values())
        limit, count = self._compute.limits.max_call_bytes, len(self._arriving) + 1
        if total > limit or count > MAX_OPEN_CALLS:
            raise RequestError(
                f"payload_bytes: this stream would have {count} unfinished payloads of {total} "
                f"bytes, over the limit of {MAX_OPEN_CALLS} or of {limit}: finish the others first",
                StatusCode.RESOURCE_EXHAUSTED,
            )

    def _continue(self, call: Call, chunk: Bytes, arrived: float) -> None:
        if call not in self._arriving:
            raise RequestError("chunk: the payload is whole already")
        request, payload = self._arriving[call]
        payload.add(chunk)
        if not payload.missing:
            del self._arriving[call]
            self._compute.start(call, request, payload, arrived)
            self._hold(call, payload.size + call.results_bytes)

    def _hold(self, call: Call, size: int) -> None:
        self._held_bytes += size - self._sizes.get(call, 0)
        self._sizes[call] = size

    def _on_end(self, call: Call) -> None:
        began = time.perf_counter()
        self._arriving.pop(call, None)
        self._sizes.setdefault(call, 0)
        size = 0 if call.failure else call.results_bytes
        pieces = [call.results.memory[:size]] if size else []
        messages = framing.chunked(self._compute.answer(call), pieces)
        answer = _Answer(call, messages, -(-size // CHUNK_BYTES) or 1, time.perf_counter() - began)
        if self._gone:
            self._finish(answer)
        else:
            self._answers.append(answer)
            self._can_write.set()

    def _finish(self, answer: _Answer) -> None:
        call = answer.call
        if answer.left:
            call.failure = call.failure or CANCELLED
        self._close_call(call, answer.sent, answer.seconds)
        call.release()
        self._held_bytes -= self._sizes.pop(call)
        self._can_read.set()
