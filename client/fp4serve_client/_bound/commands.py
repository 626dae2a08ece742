"""What a client and its relay tell each other, over a socket that only they have."""

import pickle
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from fp4serve_client._transport.channel import Credentials, Transport
from fp4serve_proto.wire.mailbox import Areas, Shape

_MAX_MESSAGE_BYTES = 1 << 17
_MAX_DESCRIPTORS = 3


class RelayConfig(NamedTuple):
    addresses: list[str]
    transport: Transport
    credentials: Credentials


class ServedLayer(NamedTuple):
    name: str
    version: str
    part_versions: tuple[str, ...]  # Each shard has one.
    hidden: int
    experts: range
    input_scale: float  # It is 0 unless x is quantised.
    router_weight_on_input: bool
    lanes: int  # Each server on this host needs one. There are none if any part is elsewhere.

    @property
    def parts(self) -> int:
        """Say how many servers answer a call, of which the relay may be the only one."""
        return len(self.part_versions) if self.lanes else 1

    def weights_x_before_packing(self, shape: Shape) -> bool:
        """Say whether the caller applies the router weight, as the server would have done."""
        return shape.is_packed and self.router_weight_on_input and shape.top_k == 1


class Find(NamedTuple):
    """The reply is a `ServedLayer`."""

    layer: str
    version: str
    timeout: float | None


class Open(NamedTuple):
    """It carries the control page, the payloads and the relay's own memory.

    The reply says whether the mailbox is in use. One on a GPU is not if a server cannot reach it.
    """

    mailbox: int
    areas: Areas
    relay_areas: Areas
    memory_bytes: int
    device_proof: bytes


class Bind(NamedTuple):
    """The reply says whether servers take the layer's calls straight from the mailbox."""

    mailbox: int
    id: int
    layer: ServedLayer
    timeout: float


def send(peer: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    socket.send_fds(peer, [pickle.dumps(message)], descriptors, socket.MSG_NOSIGNAL)


def receive(peer: socket.socket) -> tuple[Any, list[int]]:
    data, descriptors, _, _ = socket.recv_fds(peer, _MAX_MESSAGE_BYTES, _MAX_DESCRIPTORS)
    if not data:
        raise ConnectionResetError("the other process has exited")
    return pickle.loads(data), descriptors
