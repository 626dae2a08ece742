"""Calls on one long-lived gRPC stream, which any number of threads or tasks share."""

import asyncio
import contextlib
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator

import grpc
import numpy as np

from fp4serve_client import errors
from fp4serve_client.errors import Error
from fp4serve_client.links import replies
from fp4serve_client.links.deadlines import cancellation, seconds_left
from fp4serve_client.links.replies import Answer, Heard
from fp4serve_client.requests import Request
from fp4serve_proto import CHUNK_BYTES, codec, framing, heads

_METHOD = "/fp4serve.v1.Fp4Service/Compute"

_Deliver = Callable[[Answer | Error], object]


class StreamLink:
    """gRPC has a thread that sends and one that receives, and ours keeps that one receiving."""

    def __init__(self, channel: grpc.Channel, address: str) -> None:
        self._address, self._ids = address, itertools.count(1)
        self._waiting: dict[int, _Deliver] = {}
        self._arriving: dict[int, tuple[Heard, memoryview, int]] = {}  # with the bytes so far
        self._outbox: queue.SimpleQueue[bytes | Iterator[bytes] | None] = queue.SimpleQueue()
        self.failure: Error | None = None
        try:
            method: grpc.StreamStreamMultiCallable[bytes, bool]
            method = channel.stream_stream(_METHOD, response_deserializer=self._hear)
            self._stream = method(self._messages())
        except ValueError:
            raise errors.closed() from None
        threading.Thread(target=self._receive, name="fp4serve stream", daemon=True).start()

    def call(self, request: Request, deadline: float) -> Answer:
        inbox: queue.SimpleQueue[Answer | Error] = queue.SimpleQueue()
        id = self._send(request, deadline, inbox.put)
        try:
            outcome = inbox.get(timeout=seconds_left(deadline))
        except queue.Empty:
            raise errors.expired() from None
        finally:
            self._abandon(id)
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    async def call_async(self, request: Request, deadline: float) -> Answer:
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[Answer | Error]()

        def deliver(outcome: Answer | Error) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(inbox.put_nowait, outcome)

        id = self._send(request, deadline, deliver)
        try:
            async with asyncio.timeout(seconds_left(deadline)):
                outcome = await inbox.get()
        except TimeoutError:
            raise errors.expired() from None
        finally:
            self._abandon(id)
        if isinstance(outcome, Error):
            raise outcome
        return outcome

    def close(self) -> None:
        self._fail(errors.closed())
        self._stream.cancel()

    def _send(self, request: Request, deadline: float, deliver: _Deliver) -> int:
        id, form, end = next(self._ids), request.form, 0
        pieces: list[framing.Bytes] = []
        for (offset, size), part in zip(form.spans, request.parts, strict=True):
            pieces += (bytes(offset - end), codec.host_bytes(part))
            end = offset + size
        first = heads.write_start(id, seconds_left(deadline) or 0) + form.message
        messages = framing.chunked(first, id, pieces)
        self._waiting[id] = deliver
        if self.failure:  # it may have come too late for `_fail`
            self._fail(self.failure)
        elif form.payload_bytes <= CHUNK_BYTES:
            self._outbox.put(next(messages))
        else:
            self._outbox.put(itertools.takewhile(lambda _: id in self._waiting, messages))
        return id

    def _abandon(self, id: int) -> None:
        """Unless it has been answered."""
        if self._waiting.pop(id, None):
            self._outbox.put(cancellation(id))

    def _messages(self) -> Iterator[bytes]:
        """Large payloads go one after another, and whatever is small goes between their chunks."""
        large: deque[Iterator[bytes]] = deque()
        while True:
            for _ in range(self._outbox.qsize() if large else 1):
                if (item := self._outbox.get()) is None:
                    return
                if isinstance(item, bytes):
                    yield item
                else:
                    large.append(item)
                    del item  # or it would keep the caller's tensors
            if large and (chunk := next(large[0], None)):
                yield chunk
            elif large:
                large.popleft()

    def _receive(self) -> None:
        try:
            deque(self._stream, maxlen=0)
            self._fail(errors.unavailable(self._address, "it ended the stream"))
        except grpc.RpcError as error:
            self._fail(errors.from_rpc(error, self._address))

    def _hear(self, data: bytes) -> bool:
        """As the deserialiser, it wakes a caller one thread sooner. None would mean a failure."""
        try:
            self._take(*framing.unchunked(data))
        except Exception as error:
            self._fail(Error(grpc.StatusCode.INTERNAL, f"reading an answer: {error!r}"))
        return True

    def _take(self, message: bytes, chunk: framing.Bytes) -> None:
        id, heard = replies.read(message)
        if failure := heard[0].failure:
            self._settle(id, errors.from_failure(failure))
            return
        if id in self._arriving:
            heard, memory, start = self._arriving.pop(id)
        else:
            memory, start = np.empty(heard[0].results_bytes, np.uint8).data, 0
        memory[start : (end := start + len(chunk))] = chunk
        if end < len(memory):
            self._arriving[id] = heard, memory, end
        else:
            self._settle(id, ("stream", heard, heard[0].tensors(memory)))

    def _settle(self, id: int, outcome: Answer | Error) -> None:
        if deliver := self._waiting.pop(id, None):
            deliver(outcome)

    def _fail(self, error: Error) -> None:
        self.failure = error = self.failure or error
        self._outbox.put(None)
        for id in list(self._waiting):
            self._settle(id, Error(error.code, error.message))
