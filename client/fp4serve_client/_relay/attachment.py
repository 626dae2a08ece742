"""The relay's connection to one server, on behalf of one mailbox."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Sequence

from google.protobuf.message import DecodeError

from fp4serve_client._cluster.endpoint import Endpoint
from fp4serve_client._transport.greeting import greet
from fp4serve_proto.v1 import fp4serve_pb2 as pb
from fp4serve_proto.wire.framing import Deframer, framed

_READ_BYTES = 1 << 16
_ATTACH_SECONDS = 10.0  # Pinning gigabytes takes seconds.

OnEvent = Callable[["Attachment", pb.ComputeResponse | None], None]


def is_on_this_host(info: pb.InfoResponse) -> bool:
    with socket.socket(socket.AF_UNIX) as own, contextlib.suppress(OSError):
        return bool(greet(own, info.mailbox_path, info))
    return False


class Attachment:
    """Its server may write in its lane for as long as the server keeps the socket open.

    So the relay never hangs up on a server, not even on one that has stopped answering.
    """

    closed_at: float | None = None

    def __init__(self, endpoint: Endpoint, lane: int, on_event: OnEvent) -> None:
        """`on_event` gets each of the server's refusals, and None when it leaves."""
        self.endpoint = endpoint
        self.lane = lane
        self.is_attached = False
        self.refusal = ""  # It says why the server would not take the mailbox.
        self._on_event = on_event
        self._socket = socket.socket(socket.AF_UNIX)
        self._has_answered = threading.Event()
        self._sent = pb.Bindings()
        self._outbox = queue.SimpleQueue[bytes]()

    @property
    def is_usable(self) -> bool:
        return self.is_attached and self.closed_at is None

    def attach(self, info: pb.InfoResponse, attach: pb.Attach, descriptors: Sequence[int]) -> None:
        try:
            greet(self._socket, info.mailbox_path, info)
            message = framed(attach.SerializeToString())
            socket.send_fds(self._socket, [message], descriptors, socket.MSG_NOSIGNAL)
        except OSError:
            self._close()
            return
        self._socket.settimeout(None)
        threading.Thread(target=self._read, daemon=True).start()
        self._has_answered.wait(_ATTACH_SECONDS)

    def bind(self, bindings: pb.Bindings) -> None:
        if self.is_usable and bindings != self._sent:
            self._sent = bindings
            self._outbox.put(framed(bindings.SerializeToString()))

    def discard(self) -> None:
        """Give up a mailbox that no call has used."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _write(self) -> None:
        """This has a thread, since a server that is stuck reads nothing."""
        with contextlib.suppress(OSError):
            while message := self._outbox.get():
                self._socket.sendall(message, socket.MSG_NOSIGNAL)

    def _read(self) -> None:
        writer = threading.Thread(target=self._write, daemon=True)
        writer.start()
        deframer = Deframer(_READ_BYTES)
        with contextlib.suppress(DecodeError, OSError, ValueError):
            while data := self._socket.recv(_READ_BYTES):
                for response in map(pb.ComputeResponse.FromString, deframer.feed(data)):
                    if self._has_answered.is_set():
                        self._on_event(self, response)
                    else:
                        self.refusal = response.failure.message
                        self.is_attached = not response.HasField("failure")
                        self._has_answered.set()
        self._outbox.put(b"")
        writer.join()
        self._close()

    def _close(self) -> None:
        self.closed_at = time.monotonic()
        self._socket.close()
        self._has_answered.set()
        self._on_event(self, None)
