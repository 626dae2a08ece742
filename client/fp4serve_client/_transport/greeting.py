"""Opens one of a server's unix sockets, and checks whose it is."""

import contextlib
import os
import socket

from google.protobuf.message import DecodeError

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire import framing

_GREETING_SECONDS = 5.0
_MAX_GREETING_BYTES = 1 << 16


def greet(own: socket.socket, path: str, info: pb.InfoResponse) -> tuple[pb.Greeting, list[int]]:
    """Return the greeting and any descriptor, or raise OSError.

    On another host the path may be anyone's, so no token, request or memory precedes this.
    """
    own.settimeout(_GREETING_SECONDS)
    own.connect(path)
    if info.socket_key:
        knock = pb.Knock(socket_key=info.socket_key).SerializeToString()
        own.sendall(framing.framed(knock), socket.MSG_NOSIGNAL)
    data, descriptors, _, _ = socket.recv_fds(own, _MAX_GREETING_BYTES, 1)
    greeting = pb.Greeting()
    with contextlib.suppress(DecodeError, ValueError):
        (greeting,) = map(pb.Greeting.FromString, framing.Deframer(_MAX_GREETING_BYTES).feed(data))
    if greeting.instance == info.instance:
        return greeting, descriptors
    for descriptor in descriptors:
        os.close(descriptor)
    if greeting.instance:
        raise ConnectionRefusedError("it is another server's")
    raise ConnectionRefusedError(greeting.failure.message or "it offers no region")
