"""These clients follow the .proto alone, and send whatever they are told to."""

import contextlib
import mmap
import os
import queue
import socket

import torch

from fp4serve_client._messages import requests
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.v1.fp4serve_pb2_grpc import Fp4ServiceStub
from fp4serve_proto.wire import codec
from fp4serve_proto.wire.framing import framed
from fp4serve_proto.wire.memory import host_bytes
from tests.support.server import open_channel


def start_of(id, a, weights, sizes):
    """Return the message that starts a grouped GEMM, and its payload."""
    request = requests.grouped_gemm(a, weights, sizes, None)
    return with_payload(id, request)


def with_payload(id, request):
    message, payload = pb.ComputeRequest.FromString(request.message), bytearray()
    for (offset, _), part in zip(request.spec.spans, request.parts, strict=True):
        payload += bytes(offset - len(payload)) + host_bytes(part)
    message.id = id
    return message, bytes(payload)


def change(message, path, value):
    *parents, name = path.split(".")
    for parent in parents:
        message = getattr(message, parent)
    if isinstance(value, list):
        getattr(message, name)[:] = value
    else:
        setattr(message, name, value)


def result_of(answer, results):
    (out,) = (each.out for each in answer.grouped_gemm.results)
    data = torch.frombuffer(bytearray(results[out.offset :]), dtype=codec.torch_dtype(out.dtype))
    return data.view(list(out.shape))


class RawStream(contextlib.AbstractContextManager):
    """It keeps gRPC's default limits."""

    def __init__(self, server):
        self._channel, self._outbox = open_channel(server), queue.SimpleQueue()
        self.replies = Fp4ServiceStub(self._channel).Compute(iter(self._outbox.get, None))
        self.send = self._outbox.put

    def start(self, message, payload):
        self.send(message)
        for start in range(0, len(payload), 1 << 20):
            self.send(pb.ComputeRequest(id=message.id, chunk=payload[start : start + (1 << 20)]))

    def answers(self, count):
        """Return the responses by id, each with its results."""
        found, whole = {}, 0
        while whole < count:
            reply = next(self.replies)
            assert len(reply.chunk) <= 1 << 20
            answer, results = found.setdefault(reply.id, (reply, bytearray()))
            results += reply.chunk
            whole += len(results) == answer.results_bytes
        return found

    def __exit__(self, *exception):
        self.send(None)
        self._channel.close()


def knock(server, key):
    """Return the greeting and the sizes of its regions. A key of None sends no Knock."""
    with socket.socket(socket.AF_UNIX) as door:
        door.connect(server.socket_path)
        if key is not None:
            door.sendall(framed(pb.Knock(socket_key=key).SerializeToString()))
        data, descriptors, _, _ = socket.recv_fds(door, 4096, 1)
    sizes = [os.fstat(each).st_size for each in descriptors]
    for each in descriptors:
        os.close(each)
    return pb.Greeting.FromString(data[4:]), sizes


class RawSocket(contextlib.AbstractContextManager):
    def __init__(self, server):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(server.socket_path)
        self.socket.settimeout(30)
        data, (self.descriptor,), _, _ = socket.recv_fds(self.socket, 4096, 1)
        self.greeting = pb.Greeting.FromString(data[4:])
        self.region = mmap.mmap(self.descriptor, self.greeting.region_bytes)
        self._reader = self.socket.makefile("rb")

    def place(self, message, payload, at=0, results_at=1 << 19, room=1 << 19):
        self.region[at : at + len(payload)] = payload
        message.payload_offset, message.results_offset, message.results_room = at, results_at, room
        return message

    def send(self, message):
        data = message if isinstance(message, bytes) else message.SerializeToString()
        self.socket.sendall(len(data).to_bytes(4, "little") + data)

    def answer(self):
        """Return None once the server has hung up."""
        with contextlib.suppress(ConnectionResetError):
            if length := self._reader.read(4):
                data = self._reader.read(int.from_bytes(length, "little"))
                return pb.ComputeResponse.FromString(data)
        return None

    def __exit__(self, *exception):
        for each in (self._reader, self.socket, self.region):
            each.close()
        os.close(self.descriptor)
