"""Opens the Unix socket of the shared-memory transport, and maps the region that it offers."""

import mmap
import os
import socket
from typing import NamedTuple

from google.protobuf.message import DecodeError

from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.framing import Deframer, framed

_GREETING_SECONDS = 5.0
_MAX_GREETING_BYTES = 1 << 16


class _SelfClosingSocket(socket.socket):
    """Closes with its last reference. Any sooner, another thread might be polling it."""

    __del__ = socket.SocketType.close  # A finalizer written in Python could swallow Ctrl-C.


class ControlSocket(NamedTuple):
    socket: socket.socket
    region: mmap.mmap
    busy_poll_seconds: float


def open_control_socket(info: pb.InfoResponse) -> ControlSocket:
    """Connect, or raise OSError.

    On another host the path may be anyone's, so no token or request precedes the greeting.
    """
    connection = _SelfClosingSocket(socket.AF_UNIX)
    connection.settimeout(_GREETING_SECONDS)
    connection.connect(info.socket_path)
    if info.socket_key:
        knock = pb.Knock(socket_key=info.socket_key).SerializeToString()
        connection.sendall(framed(knock), socket.MSG_NOSIGNAL)
    data, descriptors, _, _ = socket.recv_fds(connection, _MAX_GREETING_BYTES, 1)
    connection.setblocking(False)
    try:
        (greeting,) = map(pb.Greeting.FromString, Deframer(_MAX_GREETING_BYTES).feed(data))
    except (DecodeError, ValueError):
        greeting = pb.Greeting()
    if not descriptors:
        raise ConnectionRefusedError(greeting.failure.message or "it offers no region")
    try:
        if greeting.instance != info.instance:
            raise ConnectionRefusedError("it is another server's")
        region = mmap.mmap(descriptors[0], greeting.region_bytes)
    finally:
        os.close(descriptors[0])
    return ControlSocket(connection, region, greeting.busy_poll)
