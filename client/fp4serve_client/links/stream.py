"""Calls on one long-lived gRPC stream, which any number of threads or tasks share."""

import asyncio
import contextlib
import itertools
import queue
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass

import grpc
import numpy as np

from fp4serve_client import errors
from fp4serve_client.errors import Error
from fp4serve_client.links.base import Answer, cancellation, reply_of, seconds_left
from fp4serve_client.requests import Request
from fp4serve_proto import CHUNK_BYTES, codec, framing
from fp4serve_proto.v1 import fp4serve_pb2 as pb

_METHOD = "/fp4serve.v1.Fp4Service/Compute"


@dataclass(slots=True)
class _Arriving:
    response: pb.ComputeResponse
    memory: memoryview
    filled: int = 0


class StreamLink:
    """gRPC has a thread that sends, and this has one that receives."""

    def __init__(self, channel: grpc.Channel, address: str) -> None:
        self._address, self._ids = address, itertools.count(1)
        self._waiting: dict[int, Future[Answer]] = {}
        self._outbox: queue.SimpleQueue[bytes | Iterator[bytes] | None] = queue.SimpleQueue()
        self.failure: Error | None = None
        try:
            method: grpc.StreamStreamMultiCallable[bytes, bytes] = channel.stream_stream(_METHOD)
            self._stream = method(self._messages())
        except ValueError:
            raise errors.closed() from None
        threading.Thread(target=self._receive, name="fp4serve stream", daemon=True).start()

    def call(self, request: Request, deadline: float) -> Answer:
        with self._calling(request, deadline) as answer:
            return answer.result(seconds_left(deadline))

    async def call_async(self, request: Request, deadline: float) -> Answer:
        with self._calling(request, deadline) as answer:
            return await asyncio.wait_for(asyncio.wrap_future(answer), seconds_left(deadline))

    def close(self) -> None:
        self._fail(errors.closed())
        self._stream.cancel()

    @contextlib.contextmanager
    def _calling(self, request: Request, deadline: float) -> Iterator[Future[Answer]]:
        message, pieces = request.message, list(_pieces(request))
        message.id, message.timeout = next(self._ids), seconds_left(deadline) or 0
        answer = self._waiting[message.id] = Future()
        try:
            if self.failure:  # it may have come too late for `_fail`
                raise Error(self.failure.code, self.failure.message)
            messages = framing.chunked(message, pieces)
            if request.payload_bytes <= CHUNK_BYTES:
                self._outbox.put(next(messages))
            else:
                self._outbox.put(itertools.takewhile(lambda _: not answer.done(), messages))
            yield answer
        except TimeoutError:
            raise errors.expired() from None
        finally:
            answer.cancel()
            if self._waiting.pop(message.id, None):
                self._outbox.put(cancellation(message.id))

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
            if large and (chunk := next(large[0], None)):
                yield chunk
            elif large:
                large.popleft()

    def _receive(self) -> None:
        arriving: dict[int, _Arriving] = {}
        try:
            for data in self._stream:
                response, chunk = framing.unchunked(pb.ComputeResponse, data)
                if response.HasField("failure"):
                    self._settle(response.id, errors.from_failure(response.failure))
                    continue
                if not (results := arriving.pop(response.id, None)):
                    results = _Arriving(response, np.empty(response.results_bytes, np.uint8).data)
                start, results.filled = results.filled, results.filled + len(chunk)
                results.memory[start : results.filled] = chunk
                if results.filled < len(results.memory):
                    arriving[response.id] = results
                else:
                    answer = ("stream", reply_of(results.response), [results.memory])
                    self._settle(response.id, answer)
            self._fail(errors.unavailable(self._address, "it ended the stream"))
        except grpc.RpcError as error:
            self._fail(errors.from_rpc(error, self._address))
        except Exception as error:  # callers must not be left waiting for this thread
            self._fail(Error(grpc.StatusCode.INTERNAL, f"reading an answer: {error!r}"))
            self._stream.cancel()

    def _settle(self, id: int, outcome: Answer | Error) -> None:
        if answer := self._waiting.pop(id, None):
            with contextlib.suppress(InvalidStateError):  # its caller has just given up
                if isinstance(outcome, Error):
                    answer.set_exception(outcome)
                else:
                    answer.set_result(outcome)

    def _fail(self, error: Error) -> None:
        self.failure = error = self.failure or error
        self._outbox.put(None)
        for id in list(self._waiting):
            self._settle(id, Error(error.code, error.message))


def _pieces(request: Request) -> Iterator[framing.Bytes]:
    end = 0
    for offset, part in request.parts:
        if offset > end:
            yield bytes(offset - end)
        yield codec.host_bytes(part)
        end = offset + part.nbytes
