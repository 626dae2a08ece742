"""Calls on one long-lived gRPC stream, which any number of threads or tasks share."""

import asyncio
import contextlib
import copy
import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator

import grpc
import numpy as np

from fp4serve_client._links.credentials import Credentials, metadata
from fp4serve_client._links.deadlines import cancellation, seconds_left
from fp4serve_client._messages import errors, replies
from fp4serve_client._messages.errors import Error
from fp4serve_client._messages.replies import Answer, Heard, Meanwhile, Reply
from fp4serve_client._messages.requests import Form, Request
from fp4serve_proto.wire import CHUNK_BYTES, framing
from fp4serve_proto.wire.memory import host_bytes

_METHOD = "/fp4serve.v1.Fp4Service/Compute"

_Deliver = Callable[[Answer | Error], object]
_Outgoing = tuple[int, bytes] | Iterator[bytes]  # a call's id and its one message, or its many


class _Results:
    """A reply's tensors, which its chunks fill."""

    def __init__(self, reply: Reply) -> None:
        self.reply, self.unfilled = reply, np.empty(reply.results_bytes, np.uint8).data
        self.tensors = reply.tensors(self.unfilled)


class _Call:
    expected: _Results | None = None  # set by the thread that sends, perhaps too late
    arriving: tuple[Heard, _Results] | None = None

    def __init__(self, form: Form, deliver: _Deliver) -> None:
        self.form, self.deliver = form, deliver

    def results_for(self, reply: Reply) -> _Results:
        self.form.last_reply, expected = reply, self.expected
        return expected if expected and expected.reply is reply else _Results(reply)


class StreamLink:
    """gRPC has a thread that sends and one that receives, and ours keeps that one receiving."""

    def __init__(self, channel: grpc.Channel, address: str, credentials: Credentials) -> None:
        self._address, self._ids = address, itertools.count(1)
        self._waiting: dict[int, _Call] = {}
        self._outbox: queue.SimpleQueue[_Outgoing | None] = queue.SimpleQueue()
        self.failure: Error | None = None
        try:
            method: grpc.StreamStreamMultiCallable[bytes, bool]
            method = channel.stream_stream(_METHOD, response_deserializer=self._hear)
            self._stream = method(self._messages(), metadata=metadata(credentials))
        except ValueError:
            raise errors.closed() from None
        threading.Thread(target=self._receive, name="fp4serve stream", daemon=True).start()

    def call(self, request: Request, deadline: float, meanwhile: Meanwhile) -> Answer:
        inbox: queue.SimpleQueue[Answer | Error] = queue.SimpleQueue()
        id = self._send(request, deadline, inbox.put)
        try:
            if meanwhile:
                meanwhile()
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
        is_small = form.payload_bytes <= CHUNK_BYTES
        bytes_of = host_bytes
        pieces: list[framing.Bytes] = []
        for (offset, size), part in zip(form.spans, request.parts, strict=True):
            pieces += (bytes(offset - end), bytes_of(part))
            end = offset + size
        first = framing.pack_request_header(id, seconds_left(deadline) or 0) + form.message
        self._waiting[id] = _Call(form, deliver)
        if self.failure:  # it may have come too late for `_fail`
            self._fail(self.failure)
        elif is_small:
            self._outbox.put((id, framing.with_chunk(first, pieces)))
        else:
            messages = framing.chunked(first, id, pieces)
            self._outbox.put(itertools.takewhile(lambda _: id in self._waiting, messages))
        return id

    def _abandon(self, id: int) -> None:
        """Unless it has been answered."""
        if self._waiting.pop(id, None):
            self._outbox.put((id, cancellation(id)))

    def _messages(self) -> Iterator[bytes]:
        """Large payloads go one after another, and whatever is small goes between their chunks."""
        large: deque[Iterator[bytes]] = deque()
        while True:
            for _ in range(self._outbox.qsize() if large else 1):
                if (item := self._outbox.get()) is None:
                    return
                if isinstance(item, tuple):
                    yield item[1]
                    self._expect(item[0])
                else:
                    large.append(item)
                    del item  # or it would keep the caller's tensors
            if large and (chunk := next(large[0], None)):
                yield chunk
            elif large:
                large.popleft()

    def _expect(self, id: int) -> None:
        """Makes small results while the server works, as the last call of this form had them."""
        call = self._waiting.get(id)
        if call and (last := call.form.last_reply) and last.results_bytes <= CHUNK_BYTES:
            results = _Results(last)
            np.asarray(results.unfilled).fill(0)  # which brings its pages into the cache
            call.expected = results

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
        elif call := self._waiting.get(id):  # otherwise it has been abandoned
            heard, results = call.arriving = call.arriving or (heard, call.results_for(heard[0]))
            results.unfilled[: len(chunk)] = chunk
            results.unfilled = results.unfilled[len(chunk) :]
            if not results.unfilled:
                self._settle(id, ("stream", heard, results.tensors))

    def _settle(self, id: int, outcome: Answer | Error) -> None:
        if call := self._waiting.pop(id, None):
            call.deliver(outcome)

    def _fail(self, error: Error) -> None:
        self.failure = error = self.failure or error
        self._outbox.put(None)
        for id in list(self._waiting):
            self._settle(id, copy.copy(error))
